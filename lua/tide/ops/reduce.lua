-- Reductions. `dim` is a dimension, a list of them, or nil for all; `keepdim` leaves them in with size 1.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local trace = require "tide.trace"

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

---Lets the options stand where `dim` is left out.
---@param dim any
---@param options any
---@return any dim
---@return any options
local function dim_and_options(dim, options)
  if options == nil and type(dim) == "table" and dim[1] == nil then
    return nil, dim
  end
  return dim, options
end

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

---@param name string
---@param gradient? fun(grad: tide.Tensor, node: tide.Node): tide.Tensor the gradient of x, or one that broadcasts to it
---@param saves? boolean whether that reads x
---@return tide.Reduction
local function reduction(name, gradient, saves)
  local kernel = kernels[name]
  return function(x, dim, options)
    dim, options = dim_and_options(dim, options)
    local result, indices = kernel(x, dim, options)
    if gradient and tracks(x) then
      local kept, count, dims = kept_shape(x, dim)
      autograd.record(result, {
        name = name, backward = reduction_backward, gradient = gradient, saved = saves and {x} or nil,
        shape = x:shape(), kept = kept, count = count, dims = dims,
      }, x)
    end
    if indices then
      return result, indices
    end
    return result
  end
end

---Equal extremes share the gradient.
---@param grad tide.Tensor
---@param node tide.Node
---@return tide.Tensor
local function extreme_gradient(grad, node)
  local x = node.saved[1]
  local hits = x:eq(kernels[node.name](x, node.dims, KEEP)):logical_or(x:isnan())
  return hits:where(grad / hits:sum(node.dims, KEEP), 0)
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
ops.prod = reduction("prod", product_gradient, true)
---The largest value over dim: one dimension, a list, or by default all. NaN beats every number.
---@type tide.Extreme
ops.max = reduction("max", extreme_gradient, true)
---The smallest value over dim: one dimension, a list, or by default all. NaN beats every number.
---@type tide.Extreme
ops.min = reduction("min", extreme_gradient, true)
---The first place of the largest value, from 0, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.argmax = reduction "argmax"
---The first place of the smallest value, from 0, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.argmin = reduction "argmin"

---Makes a reduction from one that keeps its dimensions.
---@param name string
---@param read_options fun(name: string, options: table?): table
---@param reduce fun(x: tide.Tensor, dims: integer[], count: integer, options: table): tide.Tensor
---@return tide.Reduction
local function composed(name, read_options, reduce)
  return function(x, dim, options)
    check.tensor(name, "x", x)
    dim, options = dim_and_options(dim, options)
    options = read_options(name, options)
    local _, count, dims = kept_shape(x, dim)
    local result = reduce(x, dims, count, options)
    if not options.keepdim then
      table.sort(dims)
      for i = #dims, 1, -1 do
        result = result:squeeze(dims[i])
      end
    end
    return result
  end
end

---@param x tide.Tensor
---@param dims integer[]
---@return tide.Tensor # kept, and x itself for no dimensions
local function sum_over(x, dims)
  return dims[1] and x:sum(dims, KEEP) or x
end

---@param x tide.Tensor
---@return tide.Dtype
local function floating_dtype(x)
  return dtypes.accumulator[x:dtype()] and x:dtype() or "f32"
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function squares_backward(node, grad)
  local x, means, roots = unpack(node.saved, 1, 3)
  local slopes = kernels.div_backward_x(roots and node.divisor or node.divisor / 2, grad:to("f64"))
  if roots then -- a root has no derivative at 0, and 0 is the smallest of its subgradients
    slopes = roots:eq(0):where(0, kernels.div_backward_x(roots, slopes))
  end
  local x_grad = kernels.empty(x:shape(), x:dtype(), x:device())
  kernels.deviation_backward(x, means or 0, slopes, x_grad)
  return x_grad
end

---@param name string
---@param centred boolean whether the squares are of the distances from the mean, and are averaged
---@param root boolean
---@return tide.Reduction
local function squares(name, centred, root)
  return composed(name, centred and spread_options or keep_options, function(x, dims, count, options)
    local divisor = centred and math.max(count - (options.correction or 1), 0) or 1
    local settings = {keepdim = true, centred = centred, divisor = divisor, root = root}
    local exact, means = kernels.sum_squares(x, dims, settings)
    local result = kernels.clone(exact, floating_dtype(x))
    if tracks(x) then
      local saved = {centred and kernels.clone(x) or x, means or false, root and exact} -- so `x:div_(x:std())` works
      autograd.record(result, {name = name, backward = squares_backward, saved = saved, divisor = divisor}, x)
    end
    return result
  end)
end

---The variance, `(x - x:mean()):square():sum() / (count - correction)`, over dim: one dimension, a list, or by default
---all.
---@type tide.Spread
ops.var = squares("var", true, false)
---The standard deviation, `x:var():sqrt()`, over dim: one dimension, a list, or by default all.
---@type tide.Spread
ops.std = squares("std", true, true)
---The Euclidean length, `x:square():sum():sqrt()`, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.norm = squares("norm", false, true)
---The logarithm of the sum of exp(x), without overflow, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.logsumexp = composed("logsumexp", keep_options, function(x, dims, count)
  local dtype = floating_dtype(x)
  x = x:to(dtypes.accumulator[dtype])
  local largest = count > 0 and kernels.max(x, dims, KEEP) or sum_over(x:detach(), dims):log()
  local sums = sum_over((x - largest:isfinite():where(largest, 0)):exp(), dims)
  return (sums:clamp(1):log() + largest):to(dtype) -- only a row of -inf sums to less, and it gets no gradient
end)

for name, read_options in pairs {sum = sum_options, mean = sum_options, max = keep_options, min = keep_options,
  var = spread_options, std = spread_options, norm = keep_options, logsumexp = keep_options} do
  trace.methods[name] = function(x, dim, options)
    dim, options = dim_and_options(dim, options)
    return trace.reduce(name, x, dim, read_options(name, options))
  end
end

---Whether any value is other than 0, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.any = composed("any", keep_options, function(x, dims)
  return sum_over(x:ne(0), dims):gt(0)
end)
---Whether every value is other than 0, over dim: one dimension, a list, or by default all.
---@type tide.Reduce
ops.all = composed("all", keep_options, function(x, dims)
  return sum_over(x:eq(0), dims):eq(0)
end)

return {ops = ops}
