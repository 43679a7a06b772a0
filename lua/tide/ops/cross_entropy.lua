-- The loss of a classifier.
local autograd = require "tide.autograd"
local native = require "tide.native"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@class tide.CrossEntropyOptions
---@field ignore? integer a target whose rows do not count; by default -100
---@field reduction? "mean"|"sum"|"none" by default the mean over the rows that count, or 0 if none does
---@field overwrite? boolean lets backward write the gradient over the logits

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function cross_entropy_backward(node, grad)
  local logits, targets, statistics = unpack(node.saved)
  local options = {ignore = node.ignore, reduction = node.reduction, into = node.overwrite and logits or nil}
  return kernels.cross_entropy_backward(grad, logits, targets, statistics, options)
end

---The negative log-probability of each target under the softmax of its logits; by default, their mean.
---
---Example:
---    local logits = tide.randn({4, 10}, {requires_grad = true})
---    tide.cross_entropy(logits, tide.arange(4)):backward()
---@param logits tide.Tensor [...,classes]
---@param targets tide.Tensor [...], class ids from 0
---@param options? tide.CrossEntropyOptions
---@return tide.Tensor # f32, or f64 for f64 logits
function ops.cross_entropy(logits, targets, options)
  local loss, statistics = kernels.cross_entropy_forward(logits, targets, options)
  if autograd.tracks(logits) then
    options = options or {}
    autograd.record(loss, {
      name = "cross_entropy", backward = cross_entropy_backward, saved = {logits, targets, statistics},
      ignore = options.ignore, reduction = options.reduction, overwrite = options.overwrite and logits:is_contiguous(),
    }, logits)
  end
  return loss
end

return {ops = ops}
