-- The cost of one tiny op called from Lua: tide examples/bench/overhead.lua
local tide = require "tide"

local CALLS, BATCHES = 20000, 7
local a, b, times = tide.ones {8}, tide.ones {8}, {}
for i = 1, BATCHES do
  tide.synchronize()
  local start = tide.clock()
  for _ = 1, CALLS do
    local _ = a + b
  end
  tide.synchronize()
  times[i] = (tide.clock() - start) / CALLS
end
table.sort(times)
print(("%.2f microseconds for an add on %s"):format(times[math.ceil(BATCHES / 2)] * 1e6, a:device()))
