-- Products of grouped rows, with their gradients. A product that gathers tokens has a gradient that sums for each
-- token, and the other way round.
local autograd = require "tide.autograd"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local util = require "tide.util"

local kernels, needs, release = native.kernels, engine.needs, native.release

local MOST_GATHERING_COLUMNS = 1280

local grouped = {}

---Where the rows of a grouped product lie. With `tokens` and `places`, one of its sides has a row for each token, and
---the other a row for each choice of an expert.
---@class tide.Groups
---@field offsets tide.Tensor
---@field tokens? tide.Tensor i32 [T*top]: each row's token
---@field places? tide.Tensor i32 [T,top]: each choice's row

---A kernel gathers a row again for each tile of columns, so a wide product is faster on a copy.
---@param columns integer of the product
---@return boolean
function grouped.gathers(columns)
  return columns <= MOST_GATHERING_COLUMNS
end

---@param x tide.Tensor
---@param weight tide.Tensor
---@param bias? tide.Tensor
---@param groups tide.Groups
---@param gathers boolean whether x is the side of the tokens, if there is one
---@return tide.Tensor
function grouped.multiply(x, weight, bias, groups, gathers)
  local y = kernels.grouped_linear_forward(x, weight, groups.offsets, gathers and groups.tokens or nil, {bias = bias})
  if gathers or not groups.places then
    return y
  end
  local sums = kernels.experts_combine(y, groups.places)
  release(y)
  return sums
end

---Adds each group's left^T right to an input's gradient, which is written once if it has no `.grad` to go to.
---@param node tide.Node
---@param input integer
---@param left tide.Tensor
---@param right tide.Tensor
---@param options table the picks of either side, for the kernel
---@return tide.Tensor?
function grouped.weight_gradient(node, input, left, right, options)
  local offsets = node.saved.offsets
  if engine.gradient_dtype(node[input]) == left:dtype() and dtypes.accumulator[left:dtype()] ~= left:dtype() then
    return (kernels.grouped_outer(left, right, offsets, options))
  end
  local shape = {offsets:numel() - 1, left:size(2), right:size(2)}
  local sums, result = engine.accumulator(node, input, shape, dtypes.accumulator[left:dtype()], left:device())
  options.into = sums
  kernels.grouped_outer(left, right, offsets, options)
  return result
end

---@param grad tide.Tensor [rows,out]
---@param offsets tide.Tensor
---@return tide.Tensor # [groups,out]
local function bias_gradient(grad, offsets)
  local ones = native.from_table(1, grad:dtype(), grad:device()):expand {grad:size(1), 1}
  return kernels.grouped_outer(grad, ones, offsets, {dtype = dtypes.accumulator[grad:dtype()]}):squeeze(3)
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? weight
---@return tide.Tensor? bias
local function product_backward(node, grad)
  local saved, grads = node.saved --[[@as table]], {}
  if needs(node, 2) then
    local copies = node.gathers and saved.tokens and not grouped.gathers(grad:size(2))
    local x = copies and kernels.index_select(saved.x, 1, saved.tokens) or native.alias(saved.x)
    local picks = {[node.gathers and "right_picks" or "left_picks"] = not copies and saved.tokens or nil}
    grads[2] = grouped.weight_gradient(node, 2, grad, x, picks)
    release(x)
  end
  if needs(node, 1) then
    grads[1] = grouped.multiply(grad, kernels.transpose(saved.weight), nil, saved, not node.gathers)
  end
  return grads[1], grads[2], needs(node, 3) and bias_gradient(grad, saved.offsets) or nil
end

---Gives a result of `multiply` its gradients. One that is summed for each token has no bias.
---@param y tide.Tensor
---@param x tide.Tensor
---@param weight tide.Tensor
---@param bias? tide.Tensor
---@param groups tide.Groups
---@param gathers boolean
---@return tide.Tensor y
function grouped.record(y, x, weight, bias, groups, gathers)
  if autograd.tracks(x, weight, bias) then
    local saved = util.merged(groups, {x = autograd.tracks(weight) and x, weight = autograd.tracks(x) and weight})
    local name = groups.tokens and "experts" or "grouped_linear"
    autograd.record(y, {name = name, backward = product_backward, saved = saved, gathers = gathers}, x, weight, bias)
  end
  return y
end

---@param x tide.Tensor
---@param weight tide.Tensor
---@param bias? tide.Tensor
---@param groups tide.Groups
---@param gathers boolean
---@return tide.Tensor # `multiply`, with gradients
function grouped.product(x, weight, bias, groups, gathers)
  return (grouped.record(grouped.multiply(x, weight, bias, groups, gathers), x, weight, bias, groups, gathers))
end

return grouped
