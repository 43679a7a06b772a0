local tide = require "tide"
local randn, both_ways = ...

for _, case in ipairs {{"bf16", 64}, {"bf16", 128, true}, {"f16", 256}, {"f32", 64, true}} do
  local x = randn({1, 4096, 2, case[2]}, case[1])
  both_ways(tide.linear_attention(x, x, x, {decay = case[3] and randn {1, 4096, 2}}))
end
