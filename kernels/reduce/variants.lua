local tide = require "tide"
local randn, both_ways = ...

for _, dtype in ipairs {"bf16", "f64"} do
  both_ways(randn({4096, 384}, dtype):max(1))
  both_ways(randn({4096, 384}, dtype):std(2):prod())
end
randn({8, 65536}, "f16"):logsumexp(2)
tide.arange(8):argmax()
