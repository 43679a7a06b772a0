-- Gradients that depend only on where elements lie: broadcasts, slices, and views of a tensor that was written to.
local dtypes = require "tide.dtypes"
local native = require "tide.native"

local kernels = native.kernels

local strided = {}

---@class tide.Slice
---@field shape integer[] of the whole
---@field dim integer
---@field first integer
---@field count integer
---@field step integer

---@alias tide.Geometry {shape: integer[], strides: integer[], offset: integer}

---@param shape integer[]
---@param like tide.Tensor
---@return tide.Tensor # of like's dtype, on its device
function strided.zeros(shape, like)
  local zeros = kernels.empty(shape, like:dtype(), like:device())
  kernels.copy(0, zeros)
  return zeros
end

---@param grad tide.Tensor
---@param shape integer[] which broadcasts to the gradient's
---@return tide.Tensor
function strided.sum_to(grad, shape)
  local sizes, dims = grad:shape(), {}
  for dim, size in ipairs(sizes) do
    if size ~= (shape[dim - #sizes + #shape] or 1) then
      dims[#dims + 1] = dim
    end
  end
  if #dims > 0 then
    grad = kernels.sum(grad, dims, {dtype = dtypes.accumulator[grad:dtype()]})
  end
  return kernels.reshape(grad, shape)
end

---@param x tide.Tensor
---@param base tide.Tensor
---@return tide.Geometry
local function geometry_in(x, base)
  return {shape = x:shape(), strides = x:strides(), offset = math.max(native.offset(x) - native.offset(base), 0)}
end

---Lays out a zeroed gradient of the base as the base is, and gives it with the view's place in it.
---@param node {base: tide.Geometry, view: tide.Geometry}
---@param like tide.Tensor
---@return tide.Tensor base
---@return tide.Tensor view with no element repeated
local function mirror(node, like)
  local span, shape = 1, {}
  for dim, size in ipairs(node.base.shape) do
    span = span + math.max(size - 1, 0) * node.base.strides[dim]
  end
  for dim, size in ipairs(node.view.shape) do
    shape[dim] = node.view.strides[dim] == 0 and math.min(size, 1) or size
  end
  local flat = strided.zeros({span}, like)
  return kernels.as_strided(flat, node.base.shape, node.base.strides),
    kernels.as_strided(flat, shape, node.view.strides, node.view.offset)
end

---@param node {base: tide.Geometry, view: tide.Geometry}
---@param grad tide.Tensor of the view
---@return tide.Tensor # of the base
local function view_backward(node, grad)
  local base, view = mirror(node, grad)
  kernels.copy(strided.sum_to(grad, view:shape()), view)
  return base
end

---@param base_node tide.Node
---@param base tide.Tensor
---@param view tide.Tensor
---@return tide.Node
function strided.view_node(base_node, base, view)
  return {base_node, backward = view_backward, base = geometry_in(base, base), view = geometry_in(view, base)}
end

---@param node {base: tide.Geometry, view: tide.Geometry, shape: integer[]}
---@param grad tide.Tensor of the base, after the write
---@return tide.Tensor # of the base before it
---@return tide.Tensor # of what was written
local function overwrite_backward(node, grad)
  local base, view = mirror(node, grad)
  kernels.copy(grad, base)
  local written = strided.sum_to(kernels.clone(view), node.shape)
  kernels.copy(0, view)
  return base, written
end

---@param base tide.Tensor
---@param view tide.Tensor the part of it that is written
---@param shape integer[] of what is written, before broadcasting
---@return tide.Node # for inputs (base, what is written)
function strided.overwrite_node(base, view, shape)
  return {backward = overwrite_backward, base = geometry_in(base, base), view = geometry_in(view, base), shape = shape}
end

---@alias tide.SliceGradient {slice: tide.Slice, grad: tide.Tensor}

---The whole as a view, if the slices cover it and their gradients already lie side by side in one buffer.
---@param parts tide.SliceGradient[]
---@return tide.Tensor?
local function joined_in_place(parts)
  local by_first, whole = {}, parts[1].slice
  for _, part in ipairs(parts) do
    if part.slice.dim ~= whole.dim or part.slice.step ~= 1 or part.grad:numel() == 0 or by_first[part.slice.first] then
      return nil
    end
    by_first[part.slice.first] = part
  end
  local head, dim = by_first[1], whole.dim
  local second = head and by_first[head.slice.count + 1]
  if not second then
    return nil
  end
  local strides, origin, first = head.grad:strides(), native.offset(head.grad), 1
  strides[dim] = (native.offset(second.grad) - origin) / head.slice.count
  for _ = 1, #parts do
    local grad = by_first[first] and by_first[first].grad
    local offset = origin + (first - 1) * strides[dim]
    if not (grad and native.shares_storage(grad, head.grad) and native.offset(grad) == offset) then
      return nil
    end
    for other, stride in ipairs(grad:strides()) do
      if grad:size(other) > 1 and stride ~= strides[other] then
        return nil
      end
    end
    first = first + grad:size(dim)
  end
  local covers = first == whole.shape[dim] + 1 and strides[dim] >= 0 and strides[dim] % 1 == 0
  return covers and kernels.as_strided(head.grad, whole.shape, strides) or nil
end

---The gradient of a tensor from those of its slices: one buffer for all, where each would otherwise fill its own.
---@param parts tide.SliceGradient[]
---@return tide.Tensor
function strided.join_slices(parts)
  local whole = joined_in_place(parts)
  if whole then
    return whole
  end
  whole = strided.zeros(parts[1].slice.shape, parts[1].grad)
  for _, part in ipairs(parts) do
    local slice = part.slice
    local place = kernels.narrow(whole, slice.dim, slice.first, slice.count, slice.step)
    kernels.add(place, part.grad, place)
    native.release(place)
  end
  return whole
end

return strided
