-- A CUDA kernel in a Lua string, tuned for the card and joined to autograd: softmax over the last dimension.
--   tide examples/kernel.lua
local tide = require "tide"

if tide.default_device() ~= "cuda" then
  io.stderr:write("examples/kernel.lua needs a GPU\n")
  os.exit(1)
end

local configurations = {{THREADS = 32}, {THREADS = 128}, {THREADS = 256}, {THREADS = 1024}}

local function block_for_each_row(values)
  return values.rows
end

local forward = tide.kernel {
  name = "softmax_forward",
  arguments = "const T x[...rows, columns], new T y[...rows, columns]",
  blocks = block_for_each_row,
  configurations = configurations,
  source = [[
    const i64 first = blockIdx.x * columns + threadIdx.x, end = (blockIdx.x + 1) * columns;
    f32 largest = -INFINITY, sum = 0;
    for (i64 i = first; i < end; i += THREADS) largest = fmax(largest, convert<f32>(x[i]));
    largest = team_max<THREADS>(largest);
    for (i64 i = first; i < end; i += THREADS) sum += exp(convert<f32>(x[i]) - largest);
    sum = team_sum<THREADS>(sum);
    for (i64 i = first; i < end; i += THREADS) y[i] = convert<T>(exp(convert<f32>(x[i]) - largest) / sum);
  ]],
}

local backward = tide.kernel {
  name = "softmax_backward",
  arguments = "const T y[...rows, columns], const T y_grad[...rows, columns], new T x_grad[...rows, columns]",
  blocks = block_for_each_row,
  configurations = configurations,
  source = [[
    const i64 first = blockIdx.x * columns + threadIdx.x, end = (blockIdx.x + 1) * columns;
    f32 dot = 0;
    for (i64 i = first; i < end; i += THREADS) dot += convert<f32>(y[i]) * convert<f32>(y_grad[i]);
    dot = team_sum<THREADS>(dot);
    for (i64 i = first; i < end; i += THREADS)
      x_grad[i] = convert<T>(convert<f32>(y[i]) * (convert<f32>(y_grad[i]) - dot));
  ]],
}

local softmax = tide.Function {
  name = "softmax",
  forward = function(saved, x)
    saved.y = forward(x)
    return saved.y
  end,
  backward = function(saved, grad)
    return backward(saved.y, grad)
  end,
}

for _, columns in ipairs {50, 5000} do
  local x, grad = tide.randn({8, 512, columns}, {requires_grad = true}), tide.randn {8, 512, columns}
  local ours, tides = softmax(x), x:softmax(-1)
  local gradient_error = tide.grad(ours, x, {grads = grad}) - tide.grad(tides, x, {grads = grad})
  print(("%4d columns: %4d threads; values differ from tide's by %.1e, and gradients by %.1e"):format(columns,
    forward.configuration.THREADS, (ours - tides):abs():max():item(), gradient_error:abs():max():item()))
end
