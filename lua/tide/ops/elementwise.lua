-- Arithmetic, comparisons and activations. Tensors broadcast, and a number may stand for any operand but one.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local native = require "tide.native"

local kernels, tracks, needs, sum_to = native.kernels, autograd.tracks, engine.needs, autograd.sum_to

---@class tide.Ops
local ops = {}

---@alias tide.Operand tide.Tensor|number
---@alias tide.Unary fun(x: tide.Tensor): tide.Tensor
---@alias tide.Binary fun(x: tide.Operand, y: tide.Operand): tide.Tensor
---@alias tide.Partial fun(grad: tide.Tensor, x: tide.Operand, y: tide.Operand): tide.Tensor

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function curve_backward(node, grad)
  return kernels[node.name .. "_backward"](node.saved[1], grad)
end

---@param name string a kernel with a `_backward` beside it
---@return tide.Unary
local function curve(name)
  local kernel = kernels[name]
  return function(x)
    local y = kernel(x)
    return tracks(x) and autograd.record(y, {name = name, backward = curve_backward, saved = {x}}, x) or y
  end
end

ops.abs, ops.square, ops.sqrt, ops.rsqrt = curve "abs", curve "square", curve "sqrt", curve "rsqrt"
ops.exp, ops.expm1, ops.reciprocal, ops.erf = curve "exp", curve "expm1", curve "reciprocal", curve "erf"
ops.log, ops.log2, ops.log10, ops.log1p = curve "log", curve "log2", curve "log10", curve "log1p"
ops.sin, ops.cos, ops.tan = curve "sin", curve "cos", curve "tan"
ops.asin, ops.acos, ops.atan = curve "asin", curve "acos", curve "atan"
ops.sinh, ops.cosh, ops.tanh = curve "sinh", curve "cosh", curve "tanh"
ops.relu, ops.elu, ops.silu = curve "relu", curve "elu", curve "silu"
ops.sigmoid, ops.softplus = curve "sigmoid", curve "softplus"

local gelus = {none = curve "gelu", tanh = curve "gelu_tanh"}
local gelu_options = check.options {approximate = "string"}

---@param x tide.Tensor
---@param options? {approximate: "none"|"tanh"|nil}
---@return tide.Tensor
function ops.gelu(x, options)
  return (check.choice("gelu", "approximate", gelu_options("gelu", options).approximate or "none", gelus)(x))
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? y
local function binary_backward(node, grad)
  local x, y = node.saved[1], node.saved[2]
  return needs(node, 1) and sum_to(node.by_x(grad, x, y), node.x_shape) or nil,
    needs(node, 2) and sum_to(node.by_y(grad, x, y), node.y_shape) or nil
end

---@param name string
---@param by_x tide.Partial the gradient of x, before it is summed over a broadcast
---@param by_y? tide.Partial
---@param saves "nothing"|"other"|"both" what each of those reads
---@return tide.Binary
local function binary(name, by_x, by_y, saves)
  local kernel = kernels[name]
  return function(x, y)
    local result = kernel(x, y)
    if not tracks(x, y) then
      return result
    end
    local keeps_x = saves == "both" or saves == "other" and tracks(y)
    local keeps_y = saves == "both" or saves == "other" and tracks(x)
    return autograd.record(result, {
      name = name, backward = binary_backward, by_x = by_x, by_y = by_y, saved = {keeps_x and x, keeps_y and y},
      x_shape = autograd.shape_if_broadcast(x, result), y_shape = autograd.shape_if_broadcast(y, result),
    }, x, by_y and y)
  end
end

---@type table<string, tide.Partial>
local partials = {
  same = function(grad) return grad end,
  negated = function(grad) return kernels.neg(grad) end,
  times_y = function(grad, _, y) return kernels.mul(grad, y) end,
  times_x = function(grad, x) return kernels.mul(grad, x) end,
  over_y = function(grad, _, y) return kernels.div(grad, y) end,
  divisor = function(grad, x, y) return kernels.div_backward_y(x, y, grad) end,
  modulus = function(grad, x, y) return kernels.mul(kernels.neg(grad), kernels.floor_divide(x, y)) end,
  base = function(grad, x, y) return kernels.pow_backward_x(x, y, grad) end,
  exponent = function(grad, x, y) return kernels.pow_backward_y(x, y, grad) end,
  rise = function(grad, x, y) return kernels.atan2_backward(x, y, grad) end,
  run = function(grad, x, y) return kernels.atan2_backward(y, x, kernels.neg(grad)) end,
  x_larger = function(grad, x, y) return kernels.maximum_backward(x, y, grad) end,
  y_larger = function(grad, x, y) return kernels.maximum_backward(y, x, grad) end,
  leaky = function(grad, x, y) return kernels.leaky_relu_backward(x, y, grad) end,
}

ops.add = binary("add", partials.same, partials.same, "nothing")
ops.sub = binary("sub", partials.same, partials.negated, "nothing")
ops.mul = binary("mul", partials.times_y, partials.times_x, "other")
ops.div = binary("div", partials.over_y, partials.divisor, "both")
ops.mod = binary("mod", partials.same, partials.modulus, "both")
ops.atan2 = binary("atan2", partials.rise, partials.run, "both")
ops.maximum = binary("maximum", partials.x_larger, partials.y_larger, "both")
ops.minimum = binary("minimum", partials.y_larger, partials.x_larger, "both")

local pow = binary("pow", partials.base, partials.exponent, "both")
local leaky_relu = binary("leaky_relu", partials.leaky, nil, "both")

---@param x tide.Operand
---@param y tide.Operand a negative number makes an integer x f32
---@return tide.Tensor
function ops.pow(x, y)
  if type(y) == "number" and y < 0 and native.is_tensor(x) then
    ---@cast x tide.Tensor
    x = dtypes.accumulator[x:dtype()] and x or kernels.clone(x, "f32")
  end
  return pow(x, y)
end

---@param x tide.Tensor
---@param slope? number below 0; by default 0.01
---@return tide.Tensor
function ops.leaky_relu(x, slope)
  return leaky_relu(x, check.number("leaky_relu", "slope", slope or 0.01))
end

---@param _ tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function neg_backward(_, grad)
  return kernels.neg(grad)
end

---@param x tide.Tensor
---@return tide.Tensor
function ops.neg(x)
  local y = kernels.neg(x)
  return tracks(x) and autograd.record(y, {backward = neg_backward}, x) or y
end

---@param name string a kernel whose result is constant piecewise, and so carries no gradient
---@return tide.Unary
local function step_function(name)
  local kernel = kernels[name]
  return function(x)
    return kernel(x)
  end
end

---@param name string likewise, of two operands
---@return tide.Binary
local function relation(name)
  local kernel = kernels[name]
  return function(x, y)
    return kernel(x, y)
  end
end

ops.sign, ops.floor, ops.ceil = step_function "sign", step_function "floor", step_function "ceil"
ops.round, ops.trunc, ops.logical_not = step_function "round", step_function "trunc", step_function "logical_not"
ops.isnan, ops.isinf, ops.isfinite = step_function "isnan", step_function "isinf", step_function "isfinite"
ops.eq, ops.ne, ops.floor_divide = relation "eq", relation "ne", relation "floor_divide"
ops.lt, ops.le, ops.gt, ops.ge = relation "lt", relation "le", relation "gt", relation "ge"
ops.logical_and, ops.logical_or, ops.logical_xor = relation "logical_and", relation "logical_or", relation "logical_xor"

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? y
local function where_backward(node, grad)
  return needs(node, 1) and sum_to(kernels.where(node.saved[1], grad, 0), node.x_shape) or nil,
    needs(node, 2) and sum_to(kernels.where(node.saved[1], 0, grad), node.y_shape) or nil
end

---@param condition tide.Tensor bool
---@param x tide.Operand where it is true
---@param y tide.Operand where it is false
---@return tide.Tensor
function ops.where(condition, x, y)
  check.tensor("where", "condition", condition)
  check.that(type(x) == "number" or native.is_tensor(x), "where", "x", "a tensor or a number", x)
  check.that(type(y) == "number" or native.is_tensor(y), "where", "y", "a tensor or a number", y)
  local result = kernels.where(condition, x, y)
  if tracks(x, y) then
    autograd.record(result, {
      name = "where", backward = where_backward, saved = {condition},
      x_shape = autograd.shape_if_broadcast(x, result), y_shape = autograd.shape_if_broadcast(y, result),
    }, x, y)
  end
  return result
end

---@param x tide.Tensor
---@param mask tide.Tensor bool
---@param value tide.Operand
---@return tide.Tensor # x, with the value where the mask is true
function ops.masked_fill(x, mask, value)
  check.tensor("masked_fill", "x", x)
  check.tensor("masked_fill", "mask", mask)
  return (ops.where(mask, value, x):to(x:dtype()))
end

---A value on a bound keeps its whole gradient.
---@param x tide.Tensor
---@param low? tide.Operand
---@param high? tide.Operand
---@return tide.Tensor
function ops.clamp(x, low, high)
  check.tensor("clamp", "x", x)
  check.that(low or high, "clamp", "low or high", "given", nil)
  if low ~= nil then
    x = tracks(x, low) and ops.where(kernels.lt(x, low), low, x) or kernels.maximum(x, low)
  end
  if high ~= nil then
    x = tracks(x, high) and ops.where(kernels.gt(x, high), high, x) or kernels.minimum(x, high)
  end
  return x
end

local allclose_options = check.options {rtol = "number", atol = "number", equal_nan = "boolean"}

---Whether |a - b| <= atol + rtol |b| everywhere. The two may differ in dtype and device.
---@param a tide.Tensor
---@param b tide.Operand
---@param options? {rtol: number?, atol: number?, equal_nan: boolean?} by default 1e-5, 1e-8 and false
---@return boolean
function ops.allclose(a, b, options)
  options = allclose_options("allclose", options)
  check.tensor("allclose", "a", a)
  check.that(type(b) == "number" or native.is_tensor(b), "allclose", "b", "a tensor or a number", b)
  local x = kernels.clone(a, "f64")
  local y = type(b) == "number" and native.from_table(b, "f64", a:device())
    or kernels.clone(b --[[@as tide.Tensor]], "f64", a:device())
  local close = (x - y):abs():le(y:abs() * (options.rtol or 1e-5) + (options.atol or 1e-8)):logical_and(y:isfinite())
  close = close:logical_or(x:eq(y))
  if options.equal_nan then
    close = close:logical_or(x:isnan():logical_and(y:isnan()))
  end
  return close:all():item() == true
end

return {ops = ops}
