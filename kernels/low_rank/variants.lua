local tide = require "tide"
local randn = ...

for dtype, rank in pairs {bf16 = 16, f16 = 32} do
  tide.kernels.low_rank_backward(randn({256, 64}, dtype), randn({256, rank}, dtype), randn({64, rank}, dtype),
    tide.zeros {64, rank}, {0}, {64}, 2)
end
