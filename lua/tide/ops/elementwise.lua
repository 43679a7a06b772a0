-- Arithmetic, comparisons and activations. Tensors broadcast, and a number may stand for any operand but one. Given a
-- traced value, each of these adds to its graph instead of computing.
local autograd = require "tide.autograd"
local check = require "tide.check"
local derivatives = require "tide.trace.derivatives"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local trace = require "tide.trace"

local kernels, tracks, is_traced = native.kernels, autograd.tracks, trace.is_value
local shape_if_broadcast = autograd.shape_if_broadcast

---@class tide.Ops
local ops = {}

---@alias tide.Operand tide.Tensor|number

---@param node tide.Node
---@param grad tide.Tensor
---@param input integer
---@param shape? integer[] the input's, if it was broadcast
---@return tide.Tensor?
local function partial(node, grad, input, shape)
  local by, saved = derivatives[node.name][input], assert(node.saved)
  return engine.needs(node, input) and autograd.sum_to(by(kernels, grad, saved[1], saved[2], saved[3]), shape) or nil
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? y
---@return tide.Tensor? z
local function backward(node, grad)
  return partial(node, grad, 1, node.x_shape), partial(node, grad, 2, node.y_shape),
    partial(node, grad, 3, node.z_shape)
end

---@param name string a line of kernels/elementwise/functions.h
---@return function # the differentiable op
local function define(name)
  local kernel, inputs, derivative = kernels[name], native.elementwise[name].inputs, derivatives[name]
  local reads = derivative and derivative.reads
  return function(x, y, z)
    if inputs < 3 then -- the kernel would take one more for its target
      z = nil
      if inputs < 2 then
        y = nil
      end
    end
    if is_traced(x) or is_traced(y) or is_traced(z) then
      return trace.apply(name, x, y, z)
    end
    local result = kernel(x, y, z)
    if not (derivative and tracks(x, y, z)) then
      return result
    end
    local keeps_x = reads == "all" or reads == "first" or reads == "other" and tracks(y)
    local keeps_y = reads == "all" or reads == "other" and tracks(x)
    return autograd.record(result, {
      name = name, backward = backward, saved = {keeps_x and x, keeps_y and y, reads == "all" and z or nil},
      x_shape = shape_if_broadcast(x, result), y_shape = shape_if_broadcast(y, result),
      z_shape = shape_if_broadcast(z, result),
    }, x, y, z)
  end
end

---Every function of the table, by its name there.
---@type table<string, function>
local defined = setmetatable({}, {
  __index = function(all, name)
    all[name] = define(name)
    return all[name]
  end,
})

for name, about in pairs(native.elementwise) do
  ops[name] = about.help and defined[name]
end

---@param value any
---@return boolean # whether it is a tensor, or stands for one
local function is_tensor(value)
  return native.is_tensor(value) or is_traced(value)
end

local gelus = {none = defined.gelu, tanh = defined.gelu_tanh}
local gelu_options = check.options "ops.gelu"

---x times the normal distribution's integral up to x; or, with `approximate = "tanh"`, its usual approximation.
---@param x tide.Tensor
---@param options? {approximate: "none"|"tanh"|nil}
---@return tide.Tensor
function ops.gelu(x, options)
  return (check.choice("gelu", "approximate", gelu_options("gelu", options).approximate or "none", gelus)(x))
end

---x to the power y, which `x ^ y` also gives.
---@param x tide.Operand
---@param y tide.Operand a negative number makes an integer x f32
---@return tide.Tensor
function ops.pow(x, y)
  if type(y) == "number" and y < 0 and is_tensor(x) then
    ---@cast x tide.Tensor
    x = dtypes.accumulator[x:dtype()] and x or x:to("f32")
  end
  return (defined.pow(x, y))
end

---x where it is positive, and `slope * x` elsewhere.
---@param x tide.Tensor
---@param slope? number below 0; by default 0.01
---@return tide.Tensor
function ops.leaky_relu(x, slope)
  return (defined.leaky_relu(x, check.number("leaky_relu", "slope", slope or 0.01)))
end

---Chooses between x and y, element by element.
---@param condition tide.Tensor bool
---@param x tide.Operand where it is true
---@param y tide.Operand where it is false
---@return tide.Tensor
function ops.where(condition, x, y)
  check.that(is_tensor(condition), "where", "condition", "a tensor", condition)
  check.that(type(x) == "number" or is_tensor(x), "where", "x", "a tensor or a number", x)
  check.that(type(y) == "number" or is_tensor(y), "where", "y", "a tensor or a number", y)
  return (defined.where(condition, x, y))
end

---Replaces the elements that a mask picks, and keeps the dtype.
---@param x tide.Tensor
---@param mask tide.Tensor bool
---@param value tide.Operand
---@return tide.Tensor # x, with the value where the mask is true
function ops.masked_fill(x, mask, value)
  check.that(is_tensor(x), "masked_fill", "x", "a tensor", x)
  check.that(is_tensor(mask), "masked_fill", "mask", "a tensor", mask)
  return (ops.where(mask, value, x):to(x:dtype()))
end

---Keeps x between bounds. A value on a bound keeps its whole gradient.
---@param x tide.Tensor
---@param low? tide.Operand
---@param high? tide.Operand
---@return tide.Tensor
function ops.clamp(x, low, high)
  check.that(is_tensor(x), "clamp", "x", "a tensor", x)
  check.that(low or high, "clamp", "low or high", "given", nil)
  if low ~= nil then -- `where` saves a mask and not x, which clamp_ is about to change
    x = tracks(x, low) and ops.where(ops.lt(x, low), low, x) or defined.at_least(x, low)
  end
  if high ~= nil then
    x = tracks(x, high) and ops.where(ops.gt(x, high), high, x) or defined.at_most(x, high)
  end
  return x
end

local nan_options = check.options "ops.nan_to_num"

---Replaces NaN and the infinities, which get no gradient.
---@param x tide.Tensor
---@param options? {nan: number?, posinf: number?, neginf: number?} by default 0, and the dtype's finite extremes
---@return tide.Tensor
function ops.nan_to_num(x, options)
  options = nan_options("nan_to_num", options)
  check.that(is_tensor(x), "nan_to_num", "x", "a tensor", x)
  if not dtypes.accumulator[x:dtype()] then
    return is_traced(x) and x or x:clone()
  end
  local least = dtypes.traits[x:dtype()].least
  local y = ops.where(ops.isnan(x), options.nan or 0, x)
  if x:dtype() == "f8e4m3" then -- it has no infinity, and its largest value would be taken for one
    return y
  end
  y = ops.where(ops.eq(x, math.huge), options.posinf or -least, y)
  return (ops.where(ops.eq(x, -math.huge), options.neginf or least, y))
end

for name, op in pairs(ops) do
  trace.methods[name] = op
end

local allclose_options = check.options "ops.allclose"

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

return {ops = ops, defined = defined}
