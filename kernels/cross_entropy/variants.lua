local tide = require "tide"
local randn, both_ways = ...

local ids = tide.randint(0, 65, {4096})
for _, case in ipairs {{65, "f32"}, {50257, "bf16"}} do
  both_ways(tide.cross_entropy(randn({4096, case[1]}, case[2]), ids))
end
for _, classes in ipairs {65, 50257} do
  both_ways(tide.linear_cross_entropy(randn({4096, 64}, "bf16"), randn({classes, 64}, "bf16"), ids))
end
local bent = {label_smoothing = 0.1, softcap = 30}
both_ways(tide.cross_entropy(randn({4096, 50257}, "bf16"), ids, bent))
both_ways(tide.linear_cross_entropy(randn({4096, 64}, "bf16"), randn({50257, 64}, "bf16"), ids, bent))
both_ways(tide.linear_cross_entropy(randn({4096, 64}, "bf16"), randn({50257, 64}, "bf16"), ids, {softcap = 30}))
tide.kernels.cross_entropy_forward_ids(ids, 65)
