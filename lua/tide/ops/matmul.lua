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
local function outer_products(node, input, left, right)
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
    return a_grad, outer_products(node, 2, a, grad)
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

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? weight
---@return tide.Tensor? bias
local function linear_backward(node, grad)
  local x, weight, before_gelu = unpack(node.saved, 1, 3)
  local sums, bias_grad = engine.accumulator(node, 3, {grad:size(-1)}, dtypes.accumulator[grad:dtype()], grad:device())
  if before_gelu then
    grad = kernels.linear_gelu_backward(grad, before_gelu, sums)
  elseif sums then
    local rows = as_matrix(grad)
    kernels.sum_into(sums, rows, 1)
    native.release(rows)
  end
  local weight_grad = needs(node, 2) and outer_products(node, 2, grad, x) or nil
  local x_grad = needs(node, 1) and kernels.linear_forward(grad, transpose(weight)) or nil
  native.release(before_gelu and grad)
  return x_grad, weight_grad, bias_grad
end

local linear_options = check.options {activation = "string"}
local ACTIVATIONS = {gelu_tanh = true}

---x weight^T + bias
---@param x tide.Tensor [...,in]
---@param weight tide.Tensor [out,in]
---@param bias? tide.Tensor [out]
---@param options? {activation: "gelu_tanh"?} applied to the result, inside the product's kernel where that is faster
---@return tide.Tensor # [...,out]
function ops.linear(x, weight, bias, options)
  local tracked, activation = autograd.tracks(x, weight, bias), linear_options("linear", options).activation
  local y, before_gelu
  if activation and check.choice("linear", "activation", activation, ACTIVATIONS) then
    y, before_gelu = kernels.linear_gelu_forward(x, weight, bias, tracked)
    if not y then
      return ops.linear(x, weight, bias):gelu {approximate = "tanh"}
    end
  end
  y = y or kernels.linear_forward(x, weight, bias)
  if tracked then
    local saved = {autograd.tracks(weight) and x, autograd.tracks(x) and weight, before_gelu}
    autograd.record(y, {name = "linear", backward = linear_backward, saved = saved}, x, weight, bias)
    native.release(before_gelu)
  end
  return y
end

return {ops = ops}
