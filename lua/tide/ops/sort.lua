-- Sorting. Equal values keep their order, NaN counts as largest, and indices count from 0.
local check = require "tide.check"
local native = require "tide.native"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

local sort_options = check.options "ops.sort"
local topk_options = check.options "ops.topk"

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

---@param x tide.Tensor
---@param dim integer
---@param order tide.Tensor
---@param options {return_indices: boolean?}
---@return tide.Tensor values
---@return tide.Tensor? indices
local function taken(x, dim, order, options)
  if options.return_indices then
    return x:gather(dim, order), order:contiguous()
  end
  return x:gather(dim, order)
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
  local along = type(dim) ~= "table" and dim or -1
  options = sort_options("sort", type(dim) == "table" and dim or options)
  return taken(x, along, kernels.argsort(x, along, {descending = options.descending}), options)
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
  local order = kernels.argsort(x, along, {descending = options.largest ~= false})
  return taken(x, along, order:narrow(along, 1, k), options)
end

return {ops = ops}
