local tide = require "tide"
local randn, both_ways = ...

for _, dtype in ipairs {"bf16", "f64"} do
  both_ways(randn({4096, 384}, dtype):cumsum(1))
end
tide.arange(8):reshape(4, 2):cumsum()
