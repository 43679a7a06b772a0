local tide = require "tide"
local randn = ...

for _, inputs in ipairs {512, 8192} do
  tide.linear(randn({inputs == 512 and 2 or 1, inputs}, "bf16"), randn({64, inputs}, "bf16"))
end

if tide.gpu().architecture == 90 then
  tide.linear(randn({64, 256}, "bf16"), randn({16384, 256}, "bf16"), randn({16384}, "bf16"))
  for _, rows in ipairs {1, 256} do -- the two halves of a norm
    local a, wide = randn({rows, 2048}, "bf16"), randn({8192, 2048}, "bf16"):transpose()
    local squares = tide.zeros({32, rows}, {dtype = "f64"})
    tide.kernels.product(a, wide:narrow(2, 1, 2048), {randn {rows, 2048}, a:clone()}, {
      squares = squares, inputs = {randn {rows, 2048}, randn {2048}},
      body = "OUTPUT(0, INPUT(0, f32) + INPUT(1, f32)) OUTPUT(1, INPUT(2, f32))",
    })
    tide.kernels.product(a, wide, {randn({rows, 8192}, "bf16")},
      {b2 = wide, a_squares = squares, body = "OUTPUT(0, INPUT(0, f32) * INPUT(1, f32))"})
  end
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
