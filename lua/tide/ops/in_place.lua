-- Ops that change a tensor in place. When gradients are recorded, the write becomes part of the history of the tensor
-- and of every view that shares its elements.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local elementwise = require("tide.ops.elementwise").ops
local native = require "tide.native"
local strided = require "tide.autograd.strided"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---Whether a write must be recorded. Refuses one that would lose a leaf's value.
---@param name string the function
---@param x tide.Tensor
---@param value any
---@return boolean
local function is_tracked_write(name, x, value)
  check.tensor(name, "x", x)
  local base = autograd.peek(x).base or x
  local node = autograd.tracks(base) and autograd.node_of(base)
  if node and node.leaf then
    check.fail("%s: x requires a gradient, or is a view of a tensor that does; change it inside tide.no_grad", name)
  end
  return autograd.tracks(base, value)
end

---@param node {shape: integer[]?}
---@param grad tide.Tensor
---@return tide.Tensor
local function replace_backward(node, grad)
  return autograd.sum_to(grad, node.shape)
end

---Writes the source's values into x.
---@param x tide.Tensor
---@param source tide.Tensor|number broadcast to x's shape, and converted to its dtype and device
---@return tide.Tensor x
function ops.copy_(x, source)
  local tracked = is_tracked_write("copy_", x, source)
  check.that(type(source) == "number" or native.is_tensor(source), "copy_", "source", "a tensor or a number", source)
  if type(source) ~= "number" then
    source = source:to(x:device())
  end
  kernels.copy(source, x)
  local base = autograd.peek(x).base
  if tracked and base then
    local shape = type(source) == "number" and {} or native.shape(source --[[@as tide.Tensor]])
    autograd.record(base, strided.overwrite_node(base, x, shape), base, source)
  elseif tracked then
    autograd.record(x, {backward = replace_backward, shape = autograd.shape_if_broadcast(source, x)}, source)
  end
  return x
end

---Sets every element of x to the value.
---@param x tide.Tensor
---@param value number|boolean|tide.Tensor
---@return tide.Tensor x
function ops.fill_(x, value)
  check.that(value ~= nil, "fill_", "value", "a number or a boolean", value)
  if type(value) == "boolean" then
    value = value and 1 or 0
  end
  return (ops.copy_(x, value))
end

---Sets every element of x to 0.
---@param x tide.Tensor
---@return tide.Tensor x
function ops.zero_(x)
  return (ops.copy_(x, 0))
end

---An op may save its operands, which a write to x is about to change.
---@param x tide.Tensor
---@param operand any
---@return any
local function apart_from(x, operand)
  return native.is_tensor(operand) and native.shares_storage(x, operand) and operand:clone() or operand
end

---@param name string an elementwise op of two operands
---@return fun(x: tide.Tensor, y: tide.Operand): tide.Tensor
local function in_place(name)
  local kernel, op, public_name = kernels[name], elementwise[name], name .. "_"
  return function(x, y)
    if not is_tracked_write(public_name, x, y) then
      kernel(x, y, x)
      return x
    end
    check.that(dtypes.accumulator[x:dtype()], public_name, "x", "floating point, as y is", x)
    return (ops.copy_(x, op(x:clone(), apart_from(x, y))))
  end
end

---Adds y to x in place, and gives x.
ops.add_ = in_place "add"
---Subtracts y from x in place, and gives x.
ops.sub_ = in_place "sub"
---Multiplies x by y in place, and gives x.
ops.mul_ = in_place "mul"
---Divides x by y in place, and gives x.
ops.div_ = in_place "div"

---`lerp`, in place, as for a moving average.
---@param x tide.Tensor
---@param y tide.Operand
---@param weight tide.Operand
---@return tide.Tensor x
function ops.lerp_(x, y, weight)
  if not is_tracked_write("lerp_", x, y) and not autograd.tracks(weight) then
    kernels.lerp(x, y, weight, x)
    return x
  end
  check.that(dtypes.accumulator[x:dtype()], "lerp_", "x", "floating point", x)
  return (ops.copy_(x, x:clone():lerp(apart_from(x, y), apart_from(x, weight))))
end

---`clamp`, in place.
---@param x tide.Tensor
---@param low? number
---@param high? number
---@return tide.Tensor x
function ops.clamp_(x, low, high)
  check.tensor("clamp_", "x", x)
  return (ops.copy_(x, x:clamp(low, high)))
end

---Sets x to the value where the mask is true.
---@param x tide.Tensor
---@param mask tide.Tensor bool
---@param value tide.Operand
---@return tide.Tensor x
function ops.masked_fill_(x, mask, value)
  check.tensor("masked_fill_", "x", x)
  return (ops.copy_(x, x:masked_fill(mask, value)))
end

---@param x tide.Tensor
---@return string # equal for handles on the same elements
local function place_of(x)
  return native.storage_id(x) .. "+" .. native.offset(x) .. check.shape_text(x:shape()) .. check.shape_text(x:strides())
end

---@param a tide.Tensor
---@param b tide.Tensor
---@return boolean
local function same_values(a, b)
  b = b:to(a:device())
  return place_of(a) == place_of(b) or a:eq(b):logical_or(a:isnan():logical_and(b:isnan())):all():item()
end

---Makes the copies of a `load_state` as if all at once. Targets that are tied must be given the same values.
---@param copies {name: string, target: tide.Tensor, source: tide.Tensor}[]
local function load_together(copies)
  local by_place, written = {}, {}
  for _, copy in ipairs(copies) do
    local place = place_of(copy.target)
    local first = by_place[place] or copy
    if not same_values(first.source:detach(), copy.source:detach()) then
      check.fail("load_state: %s and %s are tied, but are given different values", first.name, copy.name)
    end
    by_place[place], written[native.storage_id(copy.target)] = first, true
  end
  for place, copy in pairs(by_place) do
    if written[native.storage_id(copy.source)] and place_of(copy.source) ~= place then
      copy.source = kernels.clone(copy.source)
    end
  end
  for _, copy in ipairs(copies) do
    if by_place[place_of(copy.target)] == copy then
      kernels.copy(copy.source:detach():to(copy.target:device()), copy.target)
    end
  end
end

return {ops = ops, load_together = load_together}
