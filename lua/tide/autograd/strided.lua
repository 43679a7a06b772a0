-- Gradients that depend only on where elements lie: broadcasts, slices, and views of a tensor that was written to.
local dtypes = require "tide.dtypes"
local native = require "tide.native"

local kernels = native.kernels

local strided = {}

local MAX_RANK = 8

---@alias tide.Geometry {shape: integer[], strides: integer[], offset: integer}

---A range of one dimension, or else any `view` of a contiguous tensor.
---@class tide.Slice
---@field shape integer[] of the whole
---@field dim? integer
---@field first? integer
---@field count? integer
---@field step? integer
---@field view? tide.Geometry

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

---@param whole tide.Tensor laid out as the view's base is
---@param view tide.Geometry
---@return tide.Tensor # the view's place in it, with no element repeated
local function place_in(whole, view)
  local shape = {}
  for dim, size in ipairs(view.shape) do
    shape[dim] = view.strides[dim] == 0 and math.min(size, 1) or size
  end
  return kernels.as_strided(whole, shape, view.strides, view.offset)
end

---@param base tide.Geometry
---@param like tide.Tensor
---@return tide.Tensor # zeros, laid out as the base is
local function mirror(base, like)
  local span = 1
  for dim, size in ipairs(base.shape) do
    span = span + math.max(size - 1, 0) * base.strides[dim]
  end
  local flat = strided.zeros({span}, like)
  local zeros = kernels.as_strided(flat, base.shape, base.strides)
  native.release(flat)
  return zeros
end

---@param node {base: tide.Geometry, view: tide.Geometry}
---@param grad tide.Tensor of the view
---@return tide.Tensor # of the base
local function view_backward(node, grad)
  local base = mirror(node.base, grad)
  local view = place_in(base, node.view)
  kernels.copy(strided.sum_to(grad, view:shape()), view)
  return base
end

---@param base_node tide.Node
---@param base tide.Tensor
---@param view tide.Tensor
---@return tide.Node
function strided.view_node(base_node, base, view)
  if base:is_contiguous() then
    return {base_node, slice = {shape = base:shape(), view = geometry_in(view, base)}}
  end
  return {base_node, backward = view_backward, base = geometry_in(base, base), view = geometry_in(view, base)}
end

---Clears the written part of the gradient in place where it can, so that a write costs only its own size.
---@param node {base: tide.Geometry, view: tide.Geometry, shape: integer[], contiguous: boolean}
---@param grad tide.Tensor of the base, after the write
---@return tide.Tensor # of the base before it
---@return tide.Tensor # of what was written
local function overwrite_backward(node, grad)
  local base = grad
  if not (node.contiguous and native.owns_storage(grad)) then
    base = mirror(node.base, grad)
    kernels.copy(grad, base)
  end
  local view = place_in(base, node.view)
  local written = strided.sum_to(kernels.clone(view), node.shape)
  kernels.copy(0, view)
  native.release(view)
  return base, written
end

---@param base tide.Tensor
---@param view tide.Tensor the part of it that is written
---@param shape integer[] of what is written, before broadcasting
---@return tide.Node # for inputs (base, what is written)
function strided.overwrite_node(base, view, shape)
  return {
    backward = overwrite_backward, base = geometry_in(base, base), view = geometry_in(view, base), shape = shape,
    contiguous = base:is_contiguous(),
  }
end

---@alias tide.SliceGradient {slice: tide.Slice, grad: tide.Tensor}

---Tiles lie one after another, or take turns if they have a step.
---@param parts tide.SliceGradient[]
---@return tide.SliceGradient[]? # in order, if they cover the whole with no gap or overlap
local function tiling(parts)
  local by_first, ordered, head, first, covered = {}, {}, parts[1].slice, 1, 0
  for _, part in ipairs(parts) do
    local slice = part.slice
    local fits = slice.step == 1 or slice.step == #parts and slice.count == head.count
    if not fits or slice.dim ~= head.dim or slice.step ~= head.step or part.grad:numel() == 0 then
      return nil
    end
    by_first[slice.first], covered = part, covered + slice.count
  end
  while by_first[first] do
    ordered[#ordered + 1], first = by_first[first], first + (head.step == 1 and by_first[first].slice.count or 1)
  end
  return #ordered == #parts and covered == head.shape[head.dim] and ordered or nil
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

---@param tiles tide.SliceGradient[]
---@return tide.Tensor
local function concatenated(tiles)
  local grads, head = {}, tiles[1].slice
  local shape = tiles[1].grad:shape()
  table.insert(shape, head.dim + 1, 1)
  for i, tile in ipairs(tiles) do
    grads[i] = head.step == 1 and tile.grad or kernels.reshape(tile.grad, shape)
  end
  local joined = kernels.cat(grads, head.step == 1 and head.dim or head.dim + 1)
  local whole = kernels.reshape(joined, head.shape)
  native.release(joined)
  for i = 1, head.step == 1 and 0 or #grads do
    native.release(grads[i])
  end
  return whole
end

---Adds each part to its place.
---@param whole tide.Tensor contiguous
---@param parts tide.SliceGradient[]
function strided.add_slices(whole, parts)
  for _, part in ipairs(parts) do
    local slice = part.slice
    local place = slice.view and place_in(whole, slice.view)
      or kernels.narrow(whole, slice.dim, slice.first, slice.count, slice.step)
    kernels.add(place, slice.view and strided.sum_to(part.grad, place:shape()) or part.grad, place)
    native.release(place)
  end
end

---The gradient of a tensor from those of its slices: one buffer for all, where each would otherwise fill its own.
---@param parts tide.SliceGradient[]
---@return tide.Tensor
function strided.join_slices(parts)
  local tiles, head = tiling(parts), parts[1].slice
  if tiles and not tiles[2] then
    return native.alias(tiles[1].grad)
  elseif tiles and head.step == 1 then
    return joined_in_place(tiles) or concatenated(tiles)
  elseif tiles and #head.shape < MAX_RANK then
    return concatenated(tiles)
  end
  local whole = strided.zeros(head.shape, parts[1].grad)
  strided.add_slices(whole, parts)
  return whole
end

return strided
