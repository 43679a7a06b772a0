-- Products of 8-bit floats, each matrix with one scale.
local autograd = require "tide.autograd"
local check = require "tide.check"
local engine = require "tide.autograd.engine"
local matmul = require "tide.ops.matmul"
local native = require "tide.native"
local watch = require "tide.watch"

local kernels, needs, release = native.kernels, engine.needs, native.release

---@class tide.Ops
local ops = {}

local WIDE = {f32 = true, f16 = true, bf16 = true}
local INPUT, WEIGHT, GRADIENT = 1, 2, 3
local product_options = check.options "tide.ScaledMatmulOptions"

---@class tide.ScaledMatmulOptions
---@field a_scale? tide.Tensor f32, with no dimensions; by default 1
---@field b_scale? tide.Tensor likewise
---@field bias? tide.Tensor [n]
---@field dtype? tide.Dtype of the result: f32, f16, or by default bf16
---@field fast? boolean lets the tensor cores keep whole sums, which on Hopper then have fewer bits than f32

---@param name string
---@param ... any
local function refuse_gradients(name, ...)
  if autograd.tracks(...) then
    check.fail("%s: an argument requires a gradient, but gets none; detach it, or use tide.fp8_linear", name)
  end
end

---Converts to an 8-bit float, after dividing by the least power of two that brings all of x within its range; for
---f8e5m2, a power of 16. If x has a NaN or an infinity, the scale and all the values are NaN. It has no gradient.
---
---Example:
---    local values, scale = tide.tensor {1000, 3}:quantize "f8e4m3"
---    assert((values:to "f32" * scale):allclose(tide.tensor {1024, 3}))
---@param x tide.Tensor f32, f16 or bf16
---@param dtype "f8e4m3"|"f8e5m2"
---@return tide.Tensor values of x's shape
---@return tide.Tensor scale f32, with no dimensions
function ops.quantize(x, dtype)
  check.tensor("quantize", "x", x)
  refuse_gradients("quantize", x)
  local matrix = x:rank() > 0 and matmul.as_matrix(x) or kernels.reshape(x, {1, 1})
  local scale, padded = kernels.quantize(matrix, dtype, {by_rows = true})
  local values = padded:size(2) > matrix:size(2) and kernels.narrow(padded, 2, 1, matrix:size(2)) or padded
  return kernels.reshape(values, x:shape()), scale
end

---a b a_scale b_scale + bias, summed in f32. On the GPU it needs sm_89 or later, and copies an operand unless k and n
---are multiples of 16 and the operand is dense along k, as `weight:transpose()` is. It has no gradient.
---
---Example: no-run
---    local x, x_scale = tide.randn {64, 32}:quantize "f8e4m3"
---    local weight, weight_scale = tide.randn {16, 32}:quantize "f8e4m3"
---    local y = tide.scaled_matmul(x, weight:transpose(), {a_scale = x_scale, b_scale = weight_scale})
---@param a tide.Tensor [m,k], f8e4m3 or f8e5m2
---@param b tide.Tensor [k,n]; one of the two must be f8e4m3
---@param options? tide.ScaledMatmulOptions
---@return tide.Tensor # [m,n]
function ops.scaled_matmul(a, b, options)
  options = product_options("scaled_matmul", options)
  refuse_gradients("scaled_matmul", a, b, options.bias)
  refuse_gradients("scaled_matmul", options.a_scale, options.b_scale)
  return (kernels.scaled_matmul(a, b, options))
end

---@type table<tide.Tensor, {device: tide.Device, [integer]: tide.Tensor}> by the weight
local histories = setmetatable({}, {__mode = "k"})

---The last scales of a layer's three matrices, from which the kernel guesses the next. They change no result.
---@param weight tide.Tensor
---@return tide.Tensor[] # none, for a weight that will not be seen again
local function histories_of(weight)
  if not autograd.peek(weight).parameter then
    return {}
  end
  local own, device = watch.read(histories, weight), weight:device()
  if own and own.device == device then
    return own
  end
  local all = kernels.empty({GRADIENT, 3}, "i32", device)
  kernels.copy(0, all)
  own = {device = device}
  for i = INPUT, GRADIENT do
    own[i] = kernels.select(all, 1, i)
  end
  return watch.write(histories, weight, own)
end

---@param x tide.Tensor [...,last]
---@param dtype tide.Dtype
---@param history? tide.Tensor
---@param by_rows any
---@param by_columns any
---@return tide.Tensor scale
---@return tide.Tensor rows [everything else,last], if they are wanted
---@return tide.Tensor columns likewise, transposed
local function cast(x, dtype, history, by_rows, by_columns)
  local matrix = matmul.as_matrix(x)
  local scale, rows, columns = kernels.quantize(matrix, dtype,
    {history = history, by_rows = not not by_rows, by_columns = not not by_columns})
  release(matrix)
  return scale, rows, columns
end

---a b^T. It releases a, and every handle of its own, or they would keep large activations until the next collection.
---@param a tide.Tensor
---@param b tide.Tensor
---@param options table
---@param shape? integer[] of the result, unless it is added `into` another tensor
---@return tide.Tensor?
local function multiply(a, b, options, shape)
  local columns = kernels.transpose(b)
  local product = kernels.scaled_matmul(a, columns, options)
  local result = shape and kernels.reshape(product, shape)
  release(a)
  release(columns)
  release(product)
  return result
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? weight
---@return tide.Tensor? bias
local function backward(node, grad)
  local saved, bias_grad = assert(node.saved), matmul.bias_gradient(node, 3, grad)
  if not (needs(node, 1) or needs(node, 2)) then
    return nil, nil, bias_grad
  end
  local scale, rows, columns = cast(grad, "f8e5m2", node.history, needs(node, 1), needs(node, 2))
  local sums, weight_grad = engine.accumulator(node, 2, node.weight_shape, "f32", grad:device())
  if sums then -- over all the tokens, which are too many for the fast sums
    multiply(columns, saved.x, {a_scale = scale, b_scale = saved.x_scale, into = sums})
  end
  local options = {a_scale = scale, b_scale = saved.weight_scale, dtype = grad:dtype(), fast = true}
  return rows and multiply(rows, saved.weight, options, node.x_shape), weight_grad, bias_grad
end

---`linear`, with all three of its products in 8-bit floats: x and the weight are quantized to f8e4m3, and the result's
---gradient to f8e5m2. Backward keeps only those copies. See `tide.nn.fp8`.
---@param x tide.Tensor [...,in], f32, f16 or bf16
---@param weight tide.Tensor [out,in], of the same dtype
---@param bias? tide.Tensor [out]
---@return tide.Tensor # [...,out], of that dtype
function ops.fp8_linear(x, weight, bias)
  local name = "fp8_linear"
  check.that(native.is_tensor(x) and WIDE[x:dtype()] and x:rank() > 0, name, "x", "[...,in] of f32, f16 or bf16", x)
  local fits = native.is_tensor(weight) and weight:rank() == 2 and weight:size(2) == x:size(-1)
  if not (fits and weight:dtype() == x:dtype()) then
    check.that(false, name, "weight", ("%s [out,%d]"):format(x:dtype(), x:size(-1)), weight)
  end
  local history, shape = histories_of(weight), x:shape()
  local weight_scale, weight_rows, weight_columns = cast(weight, "f8e4m3", history[WEIGHT], true, autograd.tracks(x))
  local x_scale, x_rows, x_columns = cast(x, "f8e4m3", history[INPUT], true, autograd.tracks(weight))
  shape[#shape] = weight:size(1)
  local options = {a_scale = x_scale, b_scale = weight_scale, bias = bias, dtype = x:dtype(), fast = true}
  local y = assert(multiply(x_rows, weight_rows, options, shape))
  if autograd.tracks(x, weight, bias) then
    autograd.record(y, {
      name = name, backward = backward, x_shape = x:shape(), weight_shape = weight:shape(), history = history[GRADIENT],
      saved = {x = x_columns, x_scale = x_scale, weight = weight_columns, weight_scale = weight_scale},
    }, x, weight, bias)
  end
  release(weight_rows)
  release(weight_columns)
  release(x_columns)
  return y
end

return {ops = ops}
