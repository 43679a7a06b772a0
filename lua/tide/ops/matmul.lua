-- Matrix products.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local native = require "tide.native"

local kernels, needs, transpose = native.kernels, engine.needs, native.kernels.transpose

---@class tide.Ops
local ops = {}

---@param x tide.Tensor
---@return tide.Tensor # [everything else,last]
local function as_matrix(x)
  local shape, rows = x:shape(), 1
  for dim = 1, #shape - 1 do
    rows = rows * shape[dim]
  end
  return kernels.reshape(x, {rows, shape[#shape]})
end

---Adds left^T right, summed over all their rows, to an input's gradient.
---@param node tide.Node
---@param input integer
---@param left tide.Tensor
---@param right tide.Tensor
---@return tide.Tensor?
local function weight_gradient(node, input, left, right)
  local shape, dtype = {left:size(-1), right:size(-1)}, dtypes.accumulator[left:dtype()]
  local sums, result = engine.accumulator(node, input, shape, dtype, left:device())
  local rows, others = as_matrix(left), as_matrix(right)
  local columns = transpose(rows)
  kernels.matmul(columns, others, {into = sums})
  for _, view in ipairs {rows, others, columns} do
    native.release(view) -- or they would keep large activations until the next collection
  end
  return result
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? a
---@return tide.Tensor? b
local function matmul_backward(node, grad)
  local a, b = node.saved[1], node.saved[2]
  local a_grad = needs(node, 1) and autograd.sum_to(kernels.matmul(grad, transpose(b)), node.a_shape) or nil
  if needs(node, 2) and #node.b_shape == 2 then
    return a_grad, weight_gradient(node, 2, a, grad)
  end
  return a_grad, needs(node, 2) and autograd.sum_to(kernels.matmul(transpose(a), grad), node.b_shape) or nil
end

---The matrix product. Leading dimensions broadcast, and a vector is a row on the left or a column on the right.
---@param a tide.Tensor [...,m,k] or [k]
---@param b tide.Tensor [...,k,n] or [k]
---@return tide.Tensor
function ops.matmul(a, b)
  check.tensor("matmul", "a", a)
  check.tensor("matmul", "b", b)
  if b:rank() == 1 then
    return (ops.matmul(a, b:unsqueeze(2)):squeeze(-1))
  elseif a:rank() == 1 then
    return (ops.matmul(a:unsqueeze(1), b):squeeze(-2))
  end
  local c = kernels.matmul(a, b)
  if autograd.tracks(a, b) then
    local saved = {autograd.tracks(b) and a, autograd.tracks(a) and b}
    local node = {name = "matmul", backward = matmul_backward, saved = saved, a_shape = a:shape(), b_shape = b:shape()}
    autograd.record(c, node, a, b)
  end
  return c
end

---Adds the sum of all grad's rows to an input's gradient.
---@param node tide.Node
---@param input integer
---@param grad tide.Tensor
---@return tide.Tensor?
local function bias_gradient(node, input, grad)
  local dtype = dtypes.accumulator[grad:dtype()]
  local sums, result = engine.accumulator(node, input, {grad:size(-1)}, dtype, grad:device())
  if sums then
    local rows = as_matrix(grad)
    kernels.sum_into(sums, rows, 1)
    native.release(rows)
  end
  return result
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? weight
---@return tide.Tensor? bias
local function linear_backward(node, grad)
  local x, weight, bias_grad = node.saved[1], node.saved[2], bias_gradient(node, 3, grad)
  local weight_grad = needs(node, 2) and weight_gradient(node, 2, grad, x) or nil
  return needs(node, 1) and kernels.linear_forward(grad, transpose(weight)) or nil, weight_grad, bias_grad
end

---x weight^T + bias. In plain ops:
---
---    x:matmul(weight:transpose()) + bias
---@param x tide.Tensor [...,in]
---@param weight tide.Tensor [out,in]
---@param bias? tide.Tensor [out]
---@return tide.Tensor # [...,out]
function ops.linear(x, weight, bias)
  local y = kernels.linear_forward(x, weight, bias)
  if autograd.tracks(x, weight, bias) then
    local saved = {autograd.tracks(weight) and x, autograd.tracks(x) and weight}
    autograd.record(y, {name = "linear", backward = linear_backward, saved = saved}, x, weight, bias)
  end
  return y
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor[] # of x, up, up_bias, down and down_bias
local function gelu_mlp_backward(node, grad)
  local x, up, hidden, derivative, down = unpack(node.saved, 1, 5)
  local grads = {[5] = bias_gradient(node, 5, grad)}
  grads[4] = needs(node, 4) and weight_gradient(node, 4, grad, hidden) or nil
  if needs(node, 1) or needs(node, 2) or needs(node, 3) then
    local sums, bias_grad = engine.accumulator(node, 3, {derivative:size(-1)}, "f32", grad:device())
    local hidden_grad = kernels.gelu_mlp_backward(grad, down, derivative, sums)
    grads[3], grads[2] = bias_grad, needs(node, 2) and weight_gradient(node, 2, hidden_grad, x) or nil
    grads[1] = needs(node, 1) and kernels.linear_forward(hidden_grad, transpose(up)) or nil
    native.release(hidden_grad)
  end
  return grads
end

---A feed-forward block of two layers. On Hopper, for many rows of half precision, the GELU and its gradient are part of
---the products' kernels. In plain ops:
---
---    x:linear(up, up_bias):gelu {approximate = "tanh"}:linear(down, down_bias)
---@param x tide.Tensor [...,in]
---@param up tide.Tensor [hidden,in]
---@param up_bias? tide.Tensor [hidden]
---@param down tide.Tensor [out,hidden]
---@param down_bias? tide.Tensor [out]
---@return tide.Tensor # [...,out]
function ops.gelu_mlp(x, up, up_bias, down, down_bias)
  local up_tracked = autograd.tracks(x, up, up_bias)
  local hidden, derivative = kernels.gelu_mlp_forward(x, up, up_bias, down, down_bias, up_tracked)
  if not hidden then
    return (ops.linear(ops.linear(x, up, up_bias):gelu {approximate = "tanh"}, down, down_bias))
  end
  local y = kernels.linear_forward(hidden, down, down_bias)
  if up_tracked or autograd.tracks(down, down_bias) then
    local saved = {autograd.tracks(up) and x, up, autograd.tracks(down) and hidden, derivative or false, down}
    local node = {name = "gelu_mlp", backward = gelu_mlp_backward, returns_list = true, saved = saved}
    autograd.record(y, node, x, up, up_bias, down, down_bias)
  end
  native.release(hidden)
  native.release(derivative)
  return y
end

return {ops = ops, as_matrix = as_matrix, bias_gradient = bias_gradient}
