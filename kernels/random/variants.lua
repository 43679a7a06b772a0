local tide = require "tide"
local randn, both_ways = ...

for _, dtype in ipairs {"bf16", "f64"} do
  both_ways(randn({4096, 384}, dtype):dropout(0.1))
end
tide.rand {4, 9}:multinomial(2)
tide.randint(0, 2, {4}, {dtype = "bool"})
tide.capture(function(x) return x:dropout(0.1):relu() end)(randn({64, 384}, "bf16"):detach())
