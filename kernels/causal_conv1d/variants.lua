local tide = require "tide"
local randn, both_ways = ...

for _, case in ipairs {{"bf16", 4}, {"f16", 3}, {"f32", 4}} do
  local dtype, width = unpack(case)
  for _, x in ipairs {randn({2, 64, 64}, dtype), randn({2, 64, 64}, dtype):transpose(2, 3)} do
    local weight, state = randn {64, width}, randn({2, width - 1, 64}, dtype)
    both_ways(tide.causal_conv1d(x, weight, {activation = "silu"}))
    both_ways(tide.causal_conv1d(x, weight, {activation = "silu", state = state, return_state = true}))
  end
end
both_ways(tide.causal_conv1d(randn({2, 9, 3}, "f64"), randn {3, 5}))
tide.causal_conv1d_update(tide.ones {2, 8}, tide.ones {2, 3, 8}, tide.ones {8, 4})
