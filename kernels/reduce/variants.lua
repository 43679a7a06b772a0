local tide = require "tide"
local randn, both_ways = ...

for _, dtype in ipairs {"bf16", "f64"} do
  both_ways(randn({4096, 384}, dtype):max(1))
  both_ways(randn({4096, 384}, dtype):std(1):prod())
end
tide.arange(8):argmax()
