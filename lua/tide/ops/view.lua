-- Views, which share their elements with the tensor that they come from, and the ops that join tensors.
local autograd = require "tide.autograd"
local check = require "tide.check"
local native = require "tide.native"

local kernels, tracks, mark_view, dimension = native.kernels, autograd.tracks, autograd.mark_view, native.dimension

---@class tide.Ops
local ops = {}
---@class tide.Functions
local functions = {}

---@param node {kernel: function, first: any, second: any}
---@param grad tide.Tensor
---@return tide.Tensor
local function view_backward(node, grad)
  return node.kernel(grad, node.first, node.second)
end

---Records a view whose gradient is `kernel(grad, first, second)`.
---@param view tide.Tensor
---@param x tide.Tensor
---@param kernel function
---@param first any
---@param second? any
---@return tide.Tensor view
local function record_view(view, x, kernel, first, second)
  return autograd.record(view, {backward = view_backward, kernel = kernel, first = first, second = second}, x)
end

---@param first any
---@param ... any
---@return tide.Sizes # one value, whether the sizes were given as a list or as separate numbers
local function list_of(first, ...)
  return select("#", ...) == 0 and first or {first, ...}
end

---A view where there is one, and else a copy. One size may be -1, for whatever is left.
---
---Example:
---    local x = tide.arange(6):reshape {2, -1}
---@param x tide.Tensor
---@param ... integer[]|integer the shape
---@return tide.Tensor
function ops.reshape(x, ...)
  local y = kernels.reshape(x, list_of(...))
  if native.shares_storage(x, y) then
    mark_view(y, x)
  end
  return tracks(x) and record_view(y, x, kernels.reshape, x:shape()) or y
end

---A view with two dimensions swapped.
---@param x tide.Tensor
---@param dim? integer by default -2
---@param other? integer by default -1
---@return tide.Tensor
function ops.transpose(x, dim, other)
  local y = mark_view(kernels.transpose(x, dim, other), x)
  return tracks(x) and record_view(y, x, kernels.transpose, dim, other) or y
end

---A view with the dimensions in another order.
---@param x tide.Tensor
---@param ... integer[]|integer for each dimension of the result, the one of x that it is
---@return tide.Tensor
function ops.permute(x, ...)
  local dims = list_of(...)
  local y = mark_view(kernels.permute(x, dims), x)
  if not tracks(x) then
    return y
  end
  local inverse = {}
  if type(dims) ~= "table" then
    dims = {dims}
  end
  for i, dim in ipairs(dims) do
    inverse[dimension(x, dim, "permute")] = i
  end
  return record_view(y, x, kernels.permute, inverse)
end

---@param x tide.Tensor
---@param dim? integer by default 1
---@return tide.Tensor # a copy, with that dimension reversed
function ops.flip(x, dim)
  local y = kernels.flip(x, dim)
  return tracks(x) and record_view(y, x, kernels.flip, dim) or y
end

---Repeats x along new dimensions and those of size 1, without copying. A size of -1 keeps x's own.
---@param x tide.Tensor
---@param ... integer[]|integer the shape
---@return tide.Tensor
function ops.expand(x, ...)
  local y = mark_view(kernels.expand(x, list_of(...)), x)
  return tracks(x) and record_view(y, x, autograd.sum_to, x:shape()) or y
end

---A view of part of one dimension, from a position that counts from 1.
---@param x tide.Tensor
---@param dim integer
---@param first integer
---@param count integer
---@param step? integer
---@return tide.Tensor # `count` entries along dim
function ops.narrow(x, dim, first, count, step)
  local y = mark_view(kernels.narrow(x, dim, first, count, step), x)
  if not tracks(x) then
    return y
  end
  local shape, along = x:shape(), dimension(x, dim, "narrow")
  first = first < 0 and first + shape[along] + 1 or first
  return autograd.record(y, {slice = {shape = shape, dim = along, first = first, count = count, step = step or 1}}, x)
end

---A view of the positions from first to last along dim. Negative ones count from the end.
---@param x tide.Tensor
---@param dim integer
---@param first? integer by default 1
---@param last? integer included; by default -1
---@param step? integer
---@return tide.Tensor # empty if last comes before first
function ops.slice(x, dim, first, last, step)
  check.tensor("slice", "x", x)
  local size = x:size(dimension(x, dim, "slice"))
  first = check.integer("slice", "first", first or 1)
  last = check.integer("slice", "last", last or -1)
  step = check.integer("slice", "step", step or 1, 1)
  if last > size or last < -size - 1 then
    check.fail("slice: last is %d, out of range: dimension %d has %d", last, dim, size)
  end
  local length = (last < 0 and last + size + 1 or last) - (first < 0 and first + size + 1 or first) + 1
  return (ops.narrow(x, dim, first, math.max(math.ceil(length / step), 0), step))
end

---A view of one position along dim.
---@param x tide.Tensor
---@param dim integer
---@param position integer
---@return tide.Tensor # without that dimension
function ops.select(x, dim, position)
  local y = kernels.select(x, dim, position)
  return tracks(x) and ops.reshape(ops.narrow(x, dim, position, 1), y:shape()) or mark_view(y, x)
end

---@param x tide.Tensor
---@param dim integer its place in the result
---@return tide.Tensor # with a new dimension of size 1
function ops.unsqueeze(x, dim)
  check.tensor("unsqueeze", "x", x)
  local shape = x:shape()
  if check.integer("unsqueeze", "dim", dim) == 0 or math.abs(dim) > #shape + 1 then
    check.fail("unsqueeze: dim must be from 1 to %d, or negative from the end, got %d", #shape + 1, dim)
  end
  table.insert(shape, dim < 0 and dim + #shape + 2 or dim, 1)
  return (ops.reshape(x, shape))
end

---A view without a dimension of size 1.
---@param x tide.Tensor
---@param dim? integer by default every one of size 1
---@return tide.Tensor
function ops.squeeze(x, dim)
  check.tensor("squeeze", "x", x)
  local chosen, shape = dim ~= nil and dimension(x, dim, "squeeze"), {}
  if chosen and x:size(chosen) ~= 1 then
    check.fail("squeeze: dimension %d of x %s does not have size 1", chosen, check.shape_text(x:shape()))
  end
  for i, size in ipairs(x:shape()) do
    if size ~= 1 or chosen and i ~= chosen then
      shape[#shape + 1] = size
    end
  end
  return (ops.reshape(x, shape))
end

---Merges the dimensions from first to last.
---@param x tide.Tensor
---@param first? integer by default 1
---@param last? integer by default -1
---@return tide.Tensor
function ops.flatten(x, first, last)
  check.tensor("flatten", "x", x)
  if x:rank() == 0 then
    return (ops.reshape(x, {1}))
  end
  local shape, from, to = x:shape(), dimension(x, first or 1, "flatten"), dimension(x, last or -1, "flatten")
  check.that(from <= to, "flatten", "last", "no earlier than first", last)
  for _ = from + 1, to do
    shape[from] = shape[from] * table.remove(shape, from + 1)
  end
  return (ops.reshape(x, shape))
end

---Cuts x into parts along dim.
---
---Example:
---    local q, k, v = unpack(tide.randn {2, 12}:split(4, -1))
---@param x tide.Tensor
---@param sizes integer|integer[] of each part; one number gives equal parts, the last perhaps smaller
---@param dim? integer by default 1
---@return tide.Tensor[] views
function ops.split(x, sizes, dim)
  local along = dimension(x, dim or 1, "split")
  local total, parts, first = x:size(along), {}, 1
  if type(sizes) ~= "table" then
    local size = check.integer("split", "sizes", sizes, 1)
    sizes = {}
    for start = 0, total - 1, size do
      sizes[#sizes + 1] = math.min(size, total - start)
    end
  end
  for i, size in ipairs(sizes) do
    parts[i] = first + check.integer("split", "a size", size, 0) <= total + 1 and ops.narrow(x, along, first, size)
    first = first + size
  end
  if first ~= total + 1 then
    check.fail("split: sizes add up to %d, but dimension %d of x has %d", first - 1, along, total)
  end
  return parts
end

---@param x tide.Tensor
---@param dim? integer by default 1
---@return tide.Tensor[] # a view of each entry along it
function ops.unbind(x, dim)
  local along, parts = dimension(x, dim or 1, "unbind"), {}
  for i = 1, x:size(along) do
    parts[i] = ops.select(x, along, i)
  end
  return parts
end

---@param node {dim: integer, sizes: integer[]}
---@param grad tide.Tensor
---@return tide.Tensor[]
local function cat_backward(node, grad)
  local grads, first = {}, 1
  for i, size in ipairs(node.sizes) do
    grads[i], first = kernels.narrow(grad, node.dim, first, size), first + size
  end
  return grads
end

---Joins tensors along a dimension that they have.
---
---Example:
---    local x = tide.cat({tide.ones {2, 3}, tide.zeros {2, 1}}, 2)
---@param tensors tide.Tensor[]
---@param dim? integer by default 1
---@return tide.Tensor
function functions.cat(tensors, dim)
  local joined, sizes, tracked = kernels.cat(tensors, dim), {}, false
  check.list("cat", "tensors", tensors)
  for i, x in ipairs(tensors) do
    sizes[i], tracked = x:size(dim or 1), tracked or tracks(x)
  end
  if tracked then
    local node = {backward = cat_backward, returns_list = true, dim = dim or 1, sizes = sizes}
    autograd.record_many({joined}, node, tensors, #tensors)
  end
  return joined
end

---Joins tensors of one shape along a new dimension.
---@param tensors tide.Tensor[]
---@param dim? integer its place in the result; by default 1
---@return tide.Tensor
function functions.stack(tensors, dim)
  check.that(type(tensors) == "table", "stack", "tensors", "a list of tensors", tensors)
  check.list("stack", "tensors", tensors)
  local parts = {}
  for i = 1, #tensors do
    check.tensor("stack", "tensor " .. i, tensors[i])
    check.that(native.same_shape(tensors[i], tensors[1]), "stack", "tensor " .. i,
      "of the first one's shape, " .. check.shape_text(tensors[1]:shape()), tensors[i])
    parts[i] = ops.unsqueeze(tensors[i], dim or 1)
  end
  return (functions.cat(parts, dim))
end

return {ops = ops, functions = functions}
