-- TIDE_FUZZ_SEED chooses other programs, and TIDE_FUZZ_SCALE multiplies their number.
local support = require "spec.support"

local SEED, SCALE = tonumber(os.getenv "TIDE_FUZZ_SEED" or 1), tonumber(os.getenv "TIDE_FUZZ_SCALE" or 1)
local PROGRAMS = {cpu = 2000, cuda = 20} -- on the GPU each compiles kernels of its own
local COMMAND = "OMP_NUM_THREADS=1 TIDE_PLAN=cpu $TIDE --device %s spec/fixtures/compare_plans.lua %d %d"

describe("a random program", function()
  -- Each trace ends in a collection, which is far quicker in a process of its own.
  support.on_both("gives the same planned and not", function(device)
    local half = math.ceil(PROGRAMS[device] * SCALE / 2)
    local first, second = SEED * 1e6, SEED * 1e6 + half
    local output = support.shell(("(%s & %s; wait)"):format(COMMAND:format(device, first, half),
      COMMAND:format(device, second, half)))
    assert.equal((half .. " agree\n"):rep(2), output)
  end)
end)
