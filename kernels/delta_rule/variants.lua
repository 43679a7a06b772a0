local tide = require "tide"
local randn, both_ways = ...

for _, case in ipairs {
  {op = tide.delta_rule, update = tide.delta_rule_update, dtype = "bf16", size = 128},
  {op = tide.linear_attention, update = tide.linear_attention_update, dtype = "f32", size = 136},
} do
  local x, state = randn({1, 256, 2, case.size}, case.dtype), tide.zeros {1, 2, case.size, case.size}
  local decay, token = randn {1, 256, 2, case.size}, x:detach():select(2, 1)
  both_ways(case.op(x, x, x, {decay = decay}))
  case.update(token, token, token, state, {decay = decay:detach():select(2, 1)})
end

-- Hopper's, with one slice of the state in a block and with two.
for _, case in ipairs {{"f16", 1, 64}, {"bf16", 80, 128}} do
  local x, gate = randn({1, 64, case[2], case[3]}, case[1]), randn {1, 64, case[2]}
  both_ways(tide.delta_rule(x, x, x, {beta = gate, decay = gate, unit = true}))
end
