local tide = require "tide"
local randn, both_ways = ...

for _, case in ipairs {{"bf16", 4096, 64}, {"bf16", 256, 128, true}, {"f16", 4096, 256}, {"f32", 4096, 64, true}} do
  local dtype, length, size, decays = unpack(case)
  local x = randn({1, length, 2, size}, dtype)
  both_ways(tide.linear_attention(x, x, x, {decay = decays and randn {1, length, 2}}))
end
