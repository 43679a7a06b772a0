-- The cost of one tiny op called from Lua: tide examples/bench/overhead.lua
local tide = require "tide"

local a, b = tide.ones {8}, tide.ones {8}
local result = tide.bench(function()
  return a + b
end, {mode = "clock", samples = 7, calls = 20000})
print(("%.2f microseconds for an add on %s"):format(result.seconds * 1e6, a:device()))
