-- Reductions. `dim` is a dimension, a list of them, or nil for all; `keepdim` leaves them in with size 1.
local autograd = require "tide.autograd"
local check = require "tide.check"
local native = require "tide.native"
local trace = require "tide.trace"
local util = require "tide.util"

local kernels, tracks = native.kernels, autograd.tracks

---@class tide.Ops
local ops = {}

---@alias tide.Dims integer|table|nil a dimension, a list of them, or the options in their place
---@alias tide.Reduction fun(x: tide.Tensor, dim: tide.Dims, options: table?): tide.Tensor, tide.Tensor?

---@class tide.ReduceOptions
---@field keepdim? boolean leaves the reduced dimensions in, with size 1; by default false

---@class tide.SumOptions: tide.ReduceOptions
---@field dtype? tide.Dtype of the result

---@class tide.ExtremeOptions: tide.ReduceOptions
---@field return_indices? boolean also return the first place of the extreme, from 0

---@class tide.SpreadOptions: tide.ReduceOptions
---@field correction? number is taken from the count; by default 1

---@alias tide.Reduce fun(x: tide.Tensor, dim?: tide.Dims, options?: tide.ReduceOptions): tide.Tensor
---@alias tide.Sum fun(x: tide.Tensor, dim?: tide.Dims, options?: tide.SumOptions): tide.Tensor
---@alias tide.Extreme fun(x: tide.Tensor, dim?: tide.Dims, options?: tide.ExtremeOptions): tide.Tensor, tide.Tensor?
---@alias tide.Spread fun(x: tide.Tensor, dim?: tide.Dims, options?: tide.SpreadOptions): tide.Tensor

local KEEP = {keepdim = true}
local keep_options = check.options "tide.ReduceOptions"
local sum_options = check.options "tide.SumOptions"
local spread_options = check.options "tide.SpreadOptions"

---@param x tide.Tensor
---@param dim tide.Dims
---@return integer[] shape x's, with the reduced dimensions of size 1
---@return integer count of elements behind each result
---@return integer[] dims
local function kept_shape(x, dim)
  local shape, count, dims = x:shape(), 1, {}
  if type(dim) == "table" then
    for i = 1, #dim do
      dims[i] = native.dimension(x, dim[i], "reduce")
    end
  elseif dim ~= nil then
    dims[1] = native.dimension(x, dim, "reduce")
  else
    for i = 1, #shape do
      dims[i] = i
    end
  end
  for _, reduced in ipairs(dims) do
    count = count * shape[reduced]
    shape[reduced] = 1
  end
  return shape, count, dims
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function reduction_backward(node, grad)
  return kernels.expand(node.gradient(kernels.reshape(grad, node.kept), node), node.shape)
end

local TRACED_OPTIONS = {
  sum = sum_options, mean = sum_options, max = keep_options, min = keep_options, norm = keep_options,
  logsumexp = keep_options, var = spread_options, std = spread_options,
}

---@param name string
---@param gradient? fun(grad: tide.Tensor, node: tide.Node): tide.Tensor the gradient of x, or one that broadcasts to it
---@param saves? "x"|"copy" what that reads; a copy lets x change, as in `x:div_(x:std())`
---@return tide.Reduction
local function reduction(name, gradient, saves)
  local kernel, traced_options = kernels[name], TRACED_OPTIONS[name]
  ---@type tide.Reduction
  local function op(x, dim, options)
    dim, options = util.with_options(dim, options)
    if traced_options and trace.is_value(x) then
      return trace.reduce(name, x, dim, traced_options(name, options))
    end
    local result, indices = kernel(x, dim, options)
    if gradient and tracks(x) then
      local kept, count, dims = kept_shape(x, dim)
      autograd.record(result, {
        name = name, backward = reduction_backward, gradient = gradient, shape = x:shape(), kept = kept, count = count,
        dims = dims, saved = saves and {saves == "copy" and kernels.clone(x) or x},
        correction = traced_options == spread_options and (options and options.correction or 1) or nil,
      }, x)
    end
    if indices then
      return result, indices
    end
    return result
  end
  trace.methods[name] = traced_options and op
  return op
end

---@param grad tide.Tensor
---@param node tide.Node
---@return tide.Tensor
local function derived_gradient(grad, node)
  return require "tide.fuse.reduction_gradient"(node.name, node.saved[1], grad, node.dims, node.correction)
end

---The product of the others, found without dividing by a zero, and in f64, as the product of all may not fit.
---@param grad tide.Tensor
---@param node tide.Node
---@return tide.Tensor
local function product_gradient(grad, node)
  local zeros = node.saved[1]:eq(0)
  local factors = zeros:where(1, node.saved[1])
  local product = kernels.mul_backward(factors:prod(node.dims, {keepdim = true, dtype = "f64"}), grad)
  kernels.div_backward_x(factors, product, factors)
  return zeros:sum(node.dims, KEEP):gt(zeros):where(0, factors)
end

---The sum over dim: one dimension, a list, or by default all. Integers and booleans sum to i64.
---
---Example:
---    local x = tide.ones {2, 3}
---    print(x:sum(), x:sum(-1, {keepdim = true}))
---@type tide.Sum
ops.sum = reduction("sum", function(grad)
  return grad
end)
---The mean over dim: one dimension, a list, or by default all. Integers and booleans give f32.
---@type tide.Sum
ops.mean = reduction("mean", function(grad, node)
  return kernels.div(grad, node.count)
end)
---The product over dim: one dimension, a list, or by default all. Integers and booleans give i64.
---@type tide.Sum
ops.prod = reduction("prod", product_gradient, "x")
---The largest value over dim: one dimension, a list, or by default all. NaN beats every number.
---@type tide.Extreme
ops.max = reduction("max", derived_gradient, "x")
---The smallest value over dim: one dimension, a list, or by default all. NaN beats every number.
---@type tide.Extreme
ops.min = reduction("min", derived_gradient, "x")
---The first place of the largest value, from 0, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.argmax = reduction "argmax"
---The first place of the smallest value, from 0, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.argmin = reduction "argmin"
---The variance, `(x - x:mean()):square():sum() / (count - correction)`, over dim: one dimension, a list, or by default
---all.
---@type tide.Spread
ops.var = reduction("var", derived_gradient, "copy")
---The standard deviation, `x:var():sqrt()`, over dim: one dimension, a list, or by default all.
---@type tide.Spread
ops.std = reduction("std", derived_gradient, "copy")
---The Euclidean length, `x:square():sum():sqrt()`, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.norm = reduction("norm", derived_gradient, "x")
---The logarithm of the sum of exp(x), without overflow, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.logsumexp = reduction("logsumexp", derived_gradient, "copy")

---@param name string
---@param test "eq"|"ne" of each element with 0, and then of the count of those that pass
---@return tide.Reduction
local function quantifier(name, test)
  return function(x, dim, options)
    check.tensor(name, "x", x)
    dim, options = util.with_options(dim, options)
    local _, _, dims = kept_shape(x, dim)
    return kernels[test](kernels.sum(kernels[test](x, 0), dims, keep_options(name, options)), 0)
  end
end

---Whether any value is other than 0, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.any = quantifier("any", "ne")
---Whether every value is other than 0, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.all = quantifier("all", "eq")

return {ops = ops}
