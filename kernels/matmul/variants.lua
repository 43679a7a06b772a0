local tide = require "tide"
local randn = ...

for _, inputs in ipairs {512, 8192} do
  tide.linear(randn({inputs == 512 and 2 or 1, inputs}, "bf16"), randn({64, inputs}, "bf16"))
end

if tide.gpu().architecture == 90 then
  tide.linear(randn({64, 256}, "bf16"), randn({16384, 256}, "bf16"), randn({16384}, "bf16"))
  local x, weights = randn({256, 256}, "bf16"), randn({2, 256, 256}, "bf16")
  local offsets, rows = tide.zeros({3}, {dtype = "i32"}), tide.zeros({256}, {dtype = "i32"})
  tide.kernels.product(x, weights, {x:clone()},
    {b2 = weights, offsets = offsets, a_rows = rows, body = "OUTPUT(0, INPUT(0, f32) * INPUT(1, f32))", columns = 256})
  tide.kernels.product(x, x, {x:clone()}, {next_a = x, next_b = x, columns = 256})
  tide.kernels.product(x, x, {x:clone()}, {body = "OUTPUT(0, tanh(INPUT(0, f32)))", costly = true, columns = 256})
  tide.kernels.product(x, x, {x:clone()}, {inputs = {randn {64, 32}, randn {64, 64}}, swap = 32, columns = 256,
    body = "OUTPUT(0, INPUT(0, f32) * INPUT(2, f32) + INPUT(1, f32) * INPUT(3, f32))"})
  tide.kernels.product(x:transpose(), x, {randn {2, 256, 256}}, {offsets = offsets, b_rows = rows, columns = 256})
  tide.kernels.matmul(randn({8192, 2048}, "bf16"):transpose(), randn({8192, 1024}, "bf16"),
    {dtype = "f32", a_sums = randn {2048}})
end
