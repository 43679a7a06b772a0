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

---@param parts tide.SliceGradient[]
---@return tide.SliceGradient[]? # in order, if they cover the whole with no gap or overlap
local function tiling(parts)
  local by_first, ordered, whole, first = {}, {}, parts[1].slice, 1
  for _, part in ipairs(parts) do
    if part.slice.dim ~= whole.dim or part.slice.step ~= 1 or part.grad:numel() == 0 then
      return nil
    end
    by_first[part.slice.first] = part
  end
  while by_first[first] do
    ordered[#ordered + 1], first = by_first[first], first + by_first[first].slice.count
  end
  return #ordered == #parts and first == whole.shape[whole.dim] + 1 and ordered or nil
end

---The whole as a view, if the gradients of two or more tiles already lie side by side in one buffer.
---@param tiles tide.SliceGradient[]
---@return tide.Tensor?
local function joined_in_place(tiles)
  local head, whole = tiles[1], tiles[1].slice
  local strides, origin = head.grad:strides(), native.offset(head.grad)
  local step = (native.offset(tiles[2].grad) - origin) / head.slice.count
  strides[whole.dim] = step
  for _, tile in ipairs(tiles) do
    local grad = tile.grad
    if not native.shares_storage(grad, head.grad) or native.offset(grad) ~= origin + (tile.slice.first - 1) * step then
      return nil
    end
    for dim, stride in ipairs(grad:strides()) do
      if grad:size(dim) > 1 and stride ~= strides[dim] then
        return nil
      end
    end
  end
  return step >= 0 and step % 1 == 0 and kernels.as_strided(head.grad, whole.shape, strides) or nil
end

---The gradient of a tensor from those of its slices: one buffer for all, where each would otherwise fill its own.
---@param parts tide.SliceGradient[]
---@return tide.Tensor
function strided.join_slices(parts)
  local tiles, shape, like = tiling(parts), parts[1].slice.shape, parts[1].grad
  local whole = tiles and tiles[2] and joined_in_place(tiles)
  if whole then
    return whole
  end
  whole = tiles and kernels.empty(shape, like:dtype(), like:device()) or strided.zeros(shape, like)
  for _, part in ipairs(parts) do
    local slice = part.slice
    local place = kernels.narrow(whole, slice.dim, slice.first, slice.count, slice.step)
    if tiles then
      kernels.copy(part.grad, place)
    else
      kernels.add(place, part.grad, place)
    end
    native.release(place)
  end
  return whole
end

return strided
