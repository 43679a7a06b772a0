-- New tensors, and conversions.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local random = require("tide.ops.random").functions

local kernels = native.kernels

---@class tide.Ops
local ops = {}
---@class tide.Functions
local functions = {}

---@class tide.CreateOptions
---@field dtype? tide.Dtype f64, f32, f16, bf16, f8e4m3, f8e5m2, i64, i32, u8 or bool; by default f32, unless stated
---@field device? tide.Device "cpu" or "cuda"; by default `tide.default_device()`
---@field requires_grad? boolean whether `backward` gives it a `.grad`; by default false

local create_options = check.options "tide.CreateOptions"
local to_options = check.options "ops.to"

---@param x tide.Tensor
---@param options tide.CreateOptions
---@return tide.Tensor x
local function finished(x, options)
  if options.requires_grad then
    autograd.set_requires_grad(x, true)
  end
  return x
end

---A tensor of the given values.
---
---Example:
---    local x = tide.tensor({{1, 2}, {3, 4}}, {requires_grad = true})
---    local ids = tide.tensor({0, 2}, {dtype = "i64"})
---@param values number|boolean|table nested lists with no gaps or named keys; booleans give bool, and numbers f32
---@param options? tide.CreateOptions
---@return tide.Tensor
function functions.tensor(values, options)
  options = create_options("tensor", options)
  return finished(native.from_table(values, options.dtype, options.device), options)
end

---@param shape integer|integer[]
---@param options? tide.CreateOptions
---@return tide.Tensor # whose values are not set
function functions.empty(shape, options)
  options = create_options("empty", options)
  return finished(kernels.empty(shape, options.dtype, options.device), options)
end

---A tensor with every element equal to the value; bool for a boolean.
---@param shape integer|integer[]
---@param value number|boolean
---@param options? tide.CreateOptions
---@return tide.Tensor
function functions.full(shape, value, options)
  options = create_options("full", options)
  check.that(type(value) == "number" or type(value) == "boolean", "full", "value", "a number or a boolean", value)
  local x = kernels.empty(shape, options.dtype or type(value) == "boolean" and "bool" or nil, options.device)
  if type(value) == "boolean" then
    value = value and 1 or 0
  end
  kernels.copy(value, x)
  return finished(x, options)
end

---@param value number
---@return fun(shape: integer|integer[], options: tide.CreateOptions?): tide.Tensor
local function filled_with(value)
  return function(shape, options)
    return (functions.full(shape, value, options))
  end
end

---A tensor of zeros.
---
---Example:
---    local x = tide.zeros({2, 3}, {dtype = "bf16"})
functions.zeros = filled_with(0)
---A tensor of ones.
functions.ones = filled_with(1)

---A tensor with x's shape and, unless the options say otherwise, its dtype and device.
---@param x tide.Tensor
---@param value number|boolean
---@param options? tide.CreateOptions
---@return tide.Tensor
function functions.full_like(x, value, options)
  options = create_options("full_like", options)
  check.tensor("full_like", "x", x)
  local like = {dtype = options.dtype or x:dtype(), device = options.device or x:device()}
  return finished(functions.full(x:shape(), value, like), options)
end

---@param value number
---@return fun(x: tide.Tensor, options: tide.CreateOptions?): tide.Tensor
local function like_filled_with(value)
  return function(x, options)
    return (functions.full_like(x, value, options))
  end
end

---Zeros with x's shape and, unless the options say otherwise, its dtype and device.
functions.zeros_like = like_filled_with(0)
---Ones with x's shape and, unless the options say otherwise, its dtype and device.
functions.ones_like = like_filled_with(1)

---@param name "rand"|"randn"
---@return fun(x: tide.Tensor, options: tide.RandomOptions?): tide.Tensor
local function drawn_like(name)
  return function(x, options)
    check.tensor(name .. "_like", "x", x)
    options = check.with_defaults(name .. "_like", {dtype = x:dtype(), device = x:device()}, options)
    return (random[name](x:shape(), options))
  end
end

---`rand` with x's shape and, unless the options say otherwise, its dtype and device.
functions.rand_like = drawn_like "rand"
---`randn` with x's shape and, unless the options say otherwise, its dtype and device.
functions.randn_like = drawn_like "randn"

---@param count integer
---@param start number
---@param step number
---@param dtype tide.Dtype
---@param options tide.CreateOptions
---@return tide.Tensor
local function ramp(count, start, step, dtype, options)
  local x = kernels.empty({count}, options.dtype or dtype, options.device)
  kernels.ramp(start, step, x)
  return finished(x, options)
end

---`arange([start,] stop [, step] [, options])`: from start (0) up to but not including stop. Whole numbers give i64.
---
---Example:
---    print(tide.arange(4), tide.arange(0, 1, 0.25))
---@param ... number|tide.CreateOptions
---@return tide.Tensor
function functions.arange(...)
  local bounds = {...}
  local options = create_options("arange", type(bounds[#bounds]) == "table" and table.remove(bounds) or nil)
  check.that(#bounds <= 3, "arange", "the options", "a table", bounds[4])
  local start = check.number("arange", "start", #bounds > 1 and bounds[1] or 0)
  local stop = check.number("arange", "stop", bounds[math.min(#bounds, 2)])
  local step = check.number("arange", "step", bounds[3] or 1)
  check.that(step ~= 0, "arange", "step", "other than 0", step)
  local whole = start % 1 == 0 and stop % 1 == 0 and step % 1 == 0
  return (ramp(math.max(math.ceil((stop - start) / step), 0), start, step, whole and "i64" or "f32", options))
end

---Evenly spaced values from first to last.
---@param first number
---@param last number included
---@param count integer
---@param options? tide.CreateOptions
---@return tide.Tensor
function functions.linspace(first, last, count, options)
  local span = check.number("linspace", "last", last) - check.number("linspace", "first", first)
  check.integer("linspace", "count", count, 0)
  return (ramp(count, first, span / math.max(count - 1, 1), "f32", create_options("linspace", options)))
end

---@param size integer
---@param options? tide.CreateOptions
---@return tide.Tensor # the identity matrix
function functions.eye(size, options)
  options = create_options("eye", options)
  check.integer("eye", "size", size, 0)
  local x = functions.zeros({size, size}, {dtype = options.dtype, device = options.device})
  kernels.copy(1, kernels.as_strided(x, {size}, {size + 1}))
  return finished(x, options)
end

---@param node {device: tide.Device}
---@param grad tide.Tensor
---@return tide.Tensor # the engine converts the dtype
local function copy_backward(node, grad)
  return grad:device() == node.device and grad or kernels.clone(grad, nil, node.device)
end

---@param x tide.Tensor
---@param dtype? tide.Dtype
---@param device? tide.Device
---@return tide.Tensor
local function copied(x, dtype, device)
  local copy = kernels.clone(x, dtype, device)
  return autograd.tracks(x) and autograd.record(copy, {backward = copy_backward, device = x:device()}, x) or copy
end

---@param x tide.Tensor
---@return tide.Tensor # a contiguous copy
function ops.clone(x)
  return copied(x)
end

---@param x tide.Tensor
---@return tide.Tensor # x itself if it is contiguous, or else a copy
function ops.contiguous(x)
  check.tensor("contiguous", "x", x)
  return x:is_contiguous() and x or copied(x)
end

---Reads the arguments of `to`.
---@param ... string|{dtype: tide.Dtype?, device: tide.Device?}
---@return tide.Dtype?
---@return tide.Device?
local function destination(...)
  local dtype, device
  for i = 1, math.max(select("#", ...), 1) do
    local target = select(i, ...)
    if type(target) == "table" then
      dtype, device = to_options("to", target).dtype or dtype, target.device or device
    elseif target == "cpu" or target == "cuda" then
      device = target
    elseif dtypes.bytes[target] then
      dtype = target
    elseif type(target) == "string" and target:find("^cuda:") then
      check.fail('to: a process uses one GPU, "cuda"; choose it with CUDA_VISIBLE_DEVICES, not as %q', target)
    else
      check.that(false, "to", "the target", "cpu, cuda, " .. dtypes.listed(dtypes.bytes), target)
    end
  end
  return dtype, device
end

---Converts to a dtype, a device, or both: `x:to("bf16", "cuda")`. Gives x itself if it is that already.
---
---Example:
---    local half = tide.ones {3}:to("bf16")
---@param x tide.Tensor
---@param ... string|{dtype: tide.Dtype?, device: tide.Device?}
---@return tide.Tensor
function ops.to(x, ...)
  check.tensor("to", "x", x)
  local dtype, device = destination(...)
  local unchanged = (dtype or x:dtype()) == x:dtype() and (device or x:device()) == x:device()
  return unchanged and x or copied(x, dtype, device)
end

---The same elements with no history.
---@type fun(x: tide.Tensor): tide.Tensor
ops.detach = native.alias

return {ops = ops, functions = functions, destination = destination}
