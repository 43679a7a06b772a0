-- Padding, rolling, repeating and diagonals, which are made of views and joins.
local autograd = require "tide.autograd"
local check = require "tide.check"
local create = require("tide.ops.create").functions
local native = require "tide.native"
local view = require("tide.ops.view").functions

local kernels, dimension = native.kernels, native.dimension

---@class tide.Ops
local ops = {}

---@param x tide.Tensor
---@param dim integer
---@param size integer
---@return integer[] # x's shape, with that size along dim
local function resized(x, dim, size)
  local shape = x:shape()
  shape[dim] = size
  return shape
end

---For each mode, the `count` entries that go before x along dim, or else after it.
---@type table<string, fun(x: tide.Tensor, dim: integer, count: integer, before: boolean, value: any): tide.Tensor>
local borders = {
  constant = function(x, dim, count, _, value)
    return create.full({}, value, {dtype = x:dtype(), device = x:device()}):expand(resized(x, dim, count))
  end,
  replicate = function(x, dim, count, before)
    return x:narrow(dim, before and 1 or -1, 1):expand(resized(x, dim, count))
  end,
  reflect = function(x, dim, count, before)
    return x:narrow(dim, before and 2 or -count - 1, count):flip(dim)
  end,
  circular = function(x, dim, count, before)
    return x:narrow(dim, before and -count or 1, count)
  end,
}
local pad_options = check.options "ops.pad"

---A copy of x with entries added at the ends of its last dimensions, or taken off for a negative width. The default
---mode adds a constant value.
---
---Example:
---    print(tide.ones {2, 3}:pad {1, 0}, tide.arange(4):pad({2, 2}, {mode = "reflect"}))
---@param x tide.Tensor
---@param widths integer[] before and after the last dimension, then the one before it, and so on
---@param options? {mode: "constant"|"reflect"|"replicate"|"circular"|nil, value: number|boolean|nil} by default 0
---@return tide.Tensor
function ops.pad(x, widths, options)
  options = pad_options("pad", options)
  check.tensor("pad", "x", x)
  local mode, y = options.mode or "constant", x
  local border = check.choice("pad", "mode", mode, borders)
  check.that(mode == "constant" or (options.value or 0) == 0, "pad", "mode", '"constant" to take a value', mode)
  check.that(type(widths) == "table" and #widths % 2 == 0 and #widths <= 2 * x:rank(), "pad", "widths",
    "a list of two numbers each for up to " .. x:rank() .. " dimensions", widths)
  check.list("pad", "widths", widths)
  for i = 1, #widths / 2 do
    local dim, size = x:rank() + 1 - i, x:size(-i)
    local before = check.integer("pad", "a width", widths[2 * i - 1])
    local after = check.integer("pad", "a width", widths[2 * i])
    local kept = size + math.min(before, 0) + math.min(after, 0)
    local most = ({circular = kept, reflect = size - 1, replicate = size == 0 and 0})[mode]
    if kept < 0 or most and math.max(before, after) > math.max(most, 0) then
      check.fail("pad: dimension %d of x has %d, too few for %s widths of %d and %d", dim, size, mode, before, after)
    end
    local parts = {kept < size and y:narrow(dim, kept > 0 and 1 - math.min(before, 0) or 1, kept) or y}
    local source = mode == "circular" and parts[1] or y
    parts[2] = after > 0 and border(source, dim, after, false, options.value or 0) or nil
    if before > 0 then
      table.insert(parts, 1, border(source, dim, before, true, options.value or 0))
    end
    y = (parts[2] or kept < size) and view.cat(parts, dim) or y
  end
  return y == x and x:clone() or y
end

---A copy of x moved towards the end of a dimension; what falls off comes back at its start.
---@param x tide.Tensor
---@param shift integer|integer[]
---@param dim? integer|integer[] one for each shift; by default x is rolled as if flattened
---@return tide.Tensor
function ops.roll(x, shift, dim)
  check.tensor("roll", "x", x)
  if dim == nil then
    return (ops.roll(x:flatten(), shift, 1):reshape(x:shape()))
  end
  local shifts, dims = type(shift) == "table" and shift or {shift}, type(dim) == "table" and dim or {dim}
  check.that(#shifts == #dims and #dims > 0, "roll", "shift", "an integer for each dim", shift)
  for i, along in ipairs(dims --[=[@as integer[]]=]) do
    local size = x:size(dimension(x, along, "roll"))
    local moved = check.integer("roll", "shift", shifts[i]) % math.max(size, 1)
    x = moved == 0 and x:clone() or view.cat({x:slice(along, -moved), x:narrow(along, 1, size - moved)}, along)
  end
  return x
end

local repeat_options = check.options "ops.repeat_interleave"

---A copy of x with each entry along dim repeated where it stands.
---
---Example:
---    print(tide.arange(3):repeat_interleave(2), tide.eye(2):repeat_interleave({3, 1}, 1))
---@param x tide.Tensor
---@param count integer|tide.Index for all entries, or for each
---@param dim? integer by default x is flattened
---@param options? {output_size: integer?} the sum of the counts, without which finding it waits for the GPU
---@return tide.Tensor
function ops.repeat_interleave(x, count, dim, options)
  check.tensor("repeat_interleave", "x", x)
  if dim == nil or type(dim) == "table" and options == nil then
    return (ops.repeat_interleave(x:flatten(), count, 1, dim --[[@as table?]] or options))
  end
  local total = repeat_options("repeat_interleave", options).output_size
  dim = dimension(x, dim, "repeat_interleave")
  local size, like = x:size(dim), {dtype = "i64", device = x:device()}
  if type(count) == "number" then
    local shape = resized(x, dim, size * check.integer("repeat_interleave", "count", count, 0))
    check.that(shape[dim] == (total or shape[dim]), "repeat_interleave", "output_size", "the sum of the counts", total)
    local runs = x:flatten(1, dim):unsqueeze(2)
    return (runs:expand(resized(runs, 2, count)):clone():reshape(shape))
  end
  local counts = type(count) == "table" and create.tensor(count, like) or count --[[@as tide.Tensor]]
  local fits = native.is_tensor(counts) and counts:dtype():find("^[iu]") and counts:rank() <= 1
  check.that(fits and (counts:numel() == 1 or counts:numel() == size), "repeat_interleave", "count",
    "an integer, or one for each of the " .. size .. " entries", count)
  counts = counts:expand {size}
  if not total then
    check.that(not counts:lt(0):any():item(), "repeat_interleave", "count", "at least 0 everywhere", counts)
    total = counts:sum():item() --[[@as integer]]
  end
  -- Each entry marks where its run ends. A negative count, or a wrong total, is then an index out of range.
  local marks = create.zeros({check.integer("repeat_interleave", "output_size", total, 0) + 1}, like)
  marks = marks:index_put(1, counts:lt(0):where(counts, counts:cumsum()), 1, {add = true})
  return (x:index_select(dim, marks:cumsum():narrow(1, 1, total)))
end

---@param x tide.Tensor
---@param at {offset: integer, rows: integer, columns: integer}
---@return tide.Tensor # with no history
local function diagonal_view(x, at)
  local shape, strides, all = {}, {}, x:strides()
  for dim, size in ipairs(x:shape()) do
    if dim ~= at.rows and dim ~= at.columns then
      shape[#shape + 1], strides[#shape + 1] = size, all[dim]
    end
  end
  local down, across = math.max(-at.offset, 0), math.max(at.offset, 0)
  local length = math.max(math.min(x:size(at.rows) - down, x:size(at.columns) - across), 0)
  shape[#shape + 1], strides[#shape + 1] = length, all[at.rows] + all[at.columns]
  return kernels.as_strided(x, shape, strides, length > 0 and down * all[at.rows] + across * all[at.columns] or 0)
end

---@param node {shape: integer[], offset: integer, rows: integer, columns: integer}
---@param grad tide.Tensor
---@return tide.Tensor
local function diagonal_backward(node, grad)
  local whole = create.zeros(node.shape, {dtype = grad:dtype(), device = grad:device()})
  kernels.copy(grad, diagonal_view(whole, node))
  return whole
end

---A view of a diagonal of two dimensions, which gives way to a last dimension along it.
---@param x tide.Tensor
---@param offset? integer how far above the main one
---@param dim? integer of the rows; by default 1
---@param other? integer of the columns; by default 2
---@return tide.Tensor
function ops.diagonal(x, offset, dim, other)
  check.that(native.is_tensor(x) and x:rank() >= 2, "diagonal", "x", "a tensor of 2 or more dimensions", x)
  local node = {
    backward = diagonal_backward, shape = x:shape(), offset = check.integer("diagonal", "offset", offset or 0),
    rows = dimension(x, dim or 1, "diagonal"), columns = dimension(x, other or 2, "diagonal"),
  }
  check.that(node.rows ~= node.columns, "diagonal", "other", "another dimension than dim", other or 2)
  local y = autograd.mark_view(diagonal_view(x, node), x)
  return autograd.tracks(x) and autograd.record(y, node, x) or y
end

---A square matrix with a vector on a diagonal and 0 elsewhere; or a copy of that diagonal of a matrix.
---@param x tide.Tensor
---@param offset? integer how far above the main one
---@return tide.Tensor
function ops.diag(x, offset)
  check.that(native.is_tensor(x) and (x:rank() == 1 or x:rank() == 2), "diag", "x", "a vector or a matrix", x)
  local size = x:size(1) + math.abs(check.integer("diag", "offset", offset or 0))
  if x:rank() == 2 then
    return (ops.diagonal(x, offset):clone())
  end
  local matrix = create.zeros({size, size}, {dtype = x:dtype(), device = x:device()})
  ops.diagonal(matrix, offset):copy_(x)
  return matrix
end

return {ops = ops}
