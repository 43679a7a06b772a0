-- Sorting, and what rests on it. Equal values keep their order, NaN counts as largest, and indices count from 0.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local util = require "tide.util"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

local sort_options = check.options "ops.sort"
local topk_options = check.options "ops.topk"
local quantile_options = check.options "ops.quantile"
local bincount_options = check.options "ops.bincount"

---The indices, from 0, that would sort x along dim.
---@param x tide.Tensor
---@param dim? integer|table by default -1
---@param options? {descending: boolean?}
---@return tide.Tensor # i64
function ops.argsort(x, dim, options)
  if type(dim) == "table" then
    return kernels.argsort(x, nil, dim)
  end
  return kernels.argsort(x, dim, options)
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function sort_backward(node, grad)
  local spread = kernels.empty(node.shape, grad:dtype(), grad:device())
  if grad:numel() < spread:numel() then
    spread:fill_(0)
  end
  kernels.scatter(spread, node.dim, node.saved[1], grad) -- no index repeats, so nothing needs adding
  return spread
end

---@param name string
---@param x tide.Tensor
---@param dim integer
---@param k integer
---@param descending? boolean
---@param return_indices? boolean
---@return tide.Tensor values the first k in order
---@return tide.Tensor? indices
local function first_sorted(name, x, dim, k, descending, return_indices)
  local tracked = autograd.tracks(x)
  local values, indices = kernels.sort(x, dim, k, {descending = descending, return_indices = return_indices or tracked})
  if tracked then
    local own = return_indices and k < x:size(dim) and indices:clone() or indices -- topk's caller may change them
    autograd.record(values, {name = name, backward = sort_backward, dim = dim, shape = x:shape(), saved = {own}}, x)
  end
  if return_indices then
    return values, indices
  end
  return values
end

---The values in ascending order along dim. Equal values keep their order, and NaN counts as largest.
---
---Example:
---    local values, indices = tide.tensor {3, 1, 2}:sort {descending = true, return_indices = true}
---@param x tide.Tensor
---@param dim? integer|table by default -1
---@param options? {descending: boolean?, return_indices: boolean?}
---@return tide.Tensor values
---@return tide.Tensor? indices
function ops.sort(x, dim, options)
  local along = native.dimension(x, type(dim) ~= "table" and dim or -1, "sort")
  options = sort_options("sort", type(dim) == "table" and dim or options)
  return first_sorted("sort", x, along, x:size(along), options.descending, options.return_indices)
end

---The k largest values, the largest first; or the smallest.
---
---Example:
---    local values, indices = tide.tensor {3, 1, 2}:topk(2, {return_indices = true})
---@param x tide.Tensor
---@param k integer
---@param dim? integer|table by default -1
---@param options? {largest: boolean?, return_indices: boolean?}
---@return tide.Tensor values
---@return tide.Tensor? indices
function ops.topk(x, k, dim, options)
  local along = native.dimension(x, type(dim) ~= "table" and dim or -1, "topk")
  options = topk_options("topk", type(dim) == "table" and dim or options)
  if check.integer("topk", "k", k, 0) > x:size(along) then
    check.fail("topk: k is %d, but dimension %d of x %s is smaller", k, along, check.shape_text(x:shape()))
  end
  return first_sorted("topk", x, along, k, options.largest ~= false, options.return_indices)
end

---Where each value belongs in ascending rows: how many elements are below it, or with `right`, no higher than it.
---
---Example:
---    print(tide.tensor {1, 3, 3, 7}:searchsorted {0, 3, 9})
---@param sorted tide.Tensor one row for all the values, or [...,length]
---@param values tide.Tensor|number|number[] of any shape for one row, and otherwise [...,count]
---@param options? {right: boolean?}
---@return tide.Tensor # i64, of the shape of values
function ops.searchsorted(sorted, values, options)
  check.tensor("searchsorted", "sorted", sorted)
  if type(values) == "number" or type(values) == "table" then -- rounded as the elements were, so that 0.1 finds 0.1
    values = native.from_table(values, dtypes.accumulator[sorted:dtype()] and sorted:dtype() or "f64", sorted:device())
  end
  return (kernels.searchsorted(sorted, values, options))
end

-- From a place between two elements to the one whose value is wanted.
local INTERPOLATIONS = {
  linear = function(place) return place end,
  lower = function(place) return place:floor() end,
  higher = function(place) return place:ceil() end,
  nearest = function(place) return place:round() end,
  midpoint = function(place) return (place:floor() + place:ceil()) / 2 end,
}

---The value that a share q of the elements lie below: 0.5 gives the median. A NaN among them makes it NaN.
---
---Example:
---    print(tide.randn {4, 100}:quantile({0.25, 0.5, 0.75}, 2))
---@param x tide.Tensor floating point
---@param q number|number[]|tide.Tensor from 0 to 1; several add a first dimension to the result
---@param dim? integer|table by default all
---@param options? {keepdim: boolean?, interpolation: "linear"|"lower"|"higher"|"nearest"|"midpoint"?}
---@return tide.Tensor
function ops.quantile(x, q, dim, options)
  local usable = native.is_tensor(x) and dtypes.accumulator[x:dtype()] and x:numel() > 0
  check.that(usable, "quantile", "x", "a floating-point tensor with elements", x)
  if options == nil and type(dim) == "table" then
    dim, options = nil, dim
  end
  options = quantile_options("quantile", options)
  local interpolate = INTERPOLATIONS[options.interpolation or "linear"]
  local known = "linear, lower, higher, nearest or midpoint"
  check.that(interpolate, "quantile", "interpolation", known, options.interpolation)
  if not native.is_tensor(q) then
    for _, share in ipairs(type(q) == "table" and q or {q or false}) do
      check.number("quantile", "q", share, 0, 1)
    end
    q = native.from_table(q, "f64", x:device())
  end
  ---@cast q tide.Tensor
  ---@cast dim integer?
  check.that(q:rank() <= 1 and q:device() == x:device(), "quantile", "q", "a number or a list, on x's device", q)
  local along, shape = dim and native.dimension(x, dim, "quantile"), q:shape()
  for other, size in ipairs(x:shape()) do
    shape[#shape + 1] = along and other ~= along and size or options.keepdim and 1 or nil
  end
  local lines = along and x:unsqueeze(-1):transpose(along, -1) or x
  local length = along and x:size(along) or x:numel()
  local ordered = ops.sort(lines:reshape {-1, length})
  local place = interpolate(q:to "f64":reshape {q:numel()} * (length - 1))
  local wide = dtypes.accumulator[x:dtype()]
  local below = ordered:index_select(2, place:floor():to "i64"):to(wide)
  local above = ordered:index_select(2, place:ceil():to "i64"):to(wide)
  local share = (place - place:floor()):to(wide)
  local gap = above - below -- exact between equals, but no use where it is infinite
  local mixed = gap:isfinite():where(below + gap * share, share:eq(0):where(below, below * (1 - share) + above * share))
  mixed = ordered:narrow(2, length, 1):isnan():where(0 / 0, mixed)
  return (mixed:to(x:dtype()):transpose():contiguous():reshape(shape))
end

---How often each id occurs, counting from 0; or the sum of its weights. Unless it is given a `length`, which every id
---must be below, it waits for the GPU to find the highest.
---
---Example:
---    print(tide.tensor({0, 2, 2}, {dtype = "i64"}):bincount {length = 4})
---@param ids tide.Tensor of any shape
---@param weights? tide.Tensor|table of the same shape
---@param options? {minlength: integer?, length: integer?}
---@return tide.Tensor # [length]: i64, or of the dtype of floating-point weights
function ops.bincount(ids, weights, options)
  local integers = native.is_tensor(ids) and not dtypes.accumulator[ids:dtype()] and ids:dtype() ~= "bool"
  check.that(integers, "bincount", "ids", "a tensor of integers", ids)
  weights, options = util.with_options(weights, options)
  options = bincount_options("bincount", options)
  local dtype, length = "i64", options.length and check.integer("bincount", "length", options.length, 0)
  if weights ~= nil then
    local shape = check.shape_text(ids:shape())
    local fits = native.is_tensor(weights) and check.shape_text(weights:shape()) == shape
    check.that(fits and weights:device() == ids:device(), "bincount", "weights", shape .. ", beside ids", weights)
    dtype = dtypes.accumulator[weights:dtype()] and weights:dtype() or dtype
  end
  if not length and native.inside_capture() then
    check.fail("bincount: inside a captured function it needs the option length, as ids cannot be read there")
  elseif not length and ids:numel() > 0 then
    check.integer("bincount", "an id", ids:min():item(), 0)
    length = ids:max():item() + 1
  end
  length = math.max(length or 0, check.integer("bincount", "minlength", options.minlength or 0, 0))
  local zeros = native.from_table(0, dtype, ids:device()):expand {length}
  return (zeros:index_put(1, ids, weights or 1, {add = true}))
end

return {ops = ops}
