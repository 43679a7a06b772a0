local tide = require "tide"
local randn, both_ways = ...

for _, case in ipairs {{"delta_rule", "bf16", 128}, {"linear_attention", "f32", 136}} do
  local x, state = randn({1, 256, 2, case[3]}, case[2]), tide.zeros {1, 2, case[3], case[3]}
  local decay, token = randn {1, 256, 2, case[3]}, x:detach():select(2, 1)
  both_ways(tide[case[1]](x, x, x, {decay = decay}))
  tide[case[1] .. "_update"](token, token, token, state, {decay = decay:detach():select(2, 1)})
end
