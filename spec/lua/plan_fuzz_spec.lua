-- TIDE_FUZZ_SEED chooses other programs, and TIDE_FUZZ_SCALE multiplies their number.
local plan = require "tide.plan"
local random_program = require "spec.fixtures.random_program"
local support = require "spec.support"
local tide = require "tide"

local SEED, SCALE = tonumber(os.getenv "TIDE_FUZZ_SEED" or 1), tonumber(os.getenv "TIDE_FUZZ_SCALE" or 1)
local PROGRAMS, CALLS = {cpu = 40, cuda = 6}, 4 -- on the GPU each compiles kernels of its own

local function plain(fn)
  return function(x) return fn(x:clone()) end
end

local function distance(a, b)
  assert.same(b:shape(), a:shape())
  return a:numel() == 0 and 0 or (a - b):abs():max():item()
end

local function each_seed(device, check)
  local before = plan.on_cpu
  plan.on_cpu = true
  for seed = SEED * 1e6, SEED * 1e6 + math.ceil(PROGRAMS[device] * SCALE) - 1 do
    local ok, problem = pcall(check, seed)
    if not ok then
      plan.on_cpu = before
      error(("seed %d: %s"):format(seed, tostring(problem)))
    end
  end
  plan.on_cpu = before
end

describe("a random program", function()
  support.on_both("gives the same planned and not", function(device)
    each_seed(device, function(seed)
      local function capture(fn) return tide.capture(fn, {fuse = seed % 8 > 0}) end
      local planned = random_program(seed, {"f64"}, true, capture, CALLS)
      for what, expected in pairs(random_program(seed, {"f64"}, true, plain, CALLS)) do
        local apart = distance(assert(planned[what], what), expected)
        assert(apart <= 1e-7 * (1 + distance(expected, expected * 0)), what .. " is off by " .. apart)
      end
    end)
  end)

  support.on_both("in mixed precision is about as near to f64 planned as not", function(device)
    each_seed(device, function(seed)
      local dtypes = {"f32", "f32", "bf16", "f64"}
      local planned = random_program(seed, dtypes, false, tide.capture, CALLS)
      local unplanned = random_program(seed, dtypes, false, plain, CALLS)
      for what, rounded in pairs(unplanned) do
        local apart = distance(assert(planned[what], what), rounded)
        assert(apart <= 0.1 * (1 + distance(rounded, rounded * 0)), what .. " is off by " .. apart)
      end
    end)
  end)
end)
