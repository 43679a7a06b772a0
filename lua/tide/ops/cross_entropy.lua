-- The loss of a classifier.
local autograd = require "tide.autograd"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local util = require "tide.util"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@class tide.LossOptions
---@field ignore? integer a target whose rows do not count; by default -100
---@field reduction? "mean"|"sum"|"none" by default the mean over the rows that count, or 0 if none does
---@field label_smoothing? number the share of each target, from 0 to 1, that is spread over all classes
---@field softcap? number first makes each logit `softcap * tanh(logit / softcap)`

---@class tide.CrossEntropyOptions: tide.LossOptions
---@field overwrite? boolean lets backward write the gradient over contiguous logits, which saves memory and
---  destroys them

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function cross_entropy_backward(node, grad)
  local logits, targets, statistics = unpack(node.saved)
  local options = util.merged(node.options, {into = node.overwrite and logits or nil})
  options.overwrite = nil
  return kernels.cross_entropy_backward(grad, logits, targets, statistics, options)
end

---The negative log-probability of each target under the softmax of its logits; by default, their mean. In simple ops,
---`-logits:log_softmax():pick(targets):mean()`.
---
---Example:
---    local logits = tide.randn({4, 10}, {requires_grad = true})
---    local loss = tide.cross_entropy(logits, tide.arange(4))
---    assert(loss:allclose(-logits:log_softmax():pick(tide.arange(4)):mean()))
---    loss:backward()
---@param logits tide.Tensor [...,classes]
---@param targets tide.Tensor [...], class ids from 0
---@param options? tide.CrossEntropyOptions
---@return tide.Tensor # f32, or f64 for f64 logits
function ops.cross_entropy(logits, targets, options)
  local loss, statistics = kernels.cross_entropy_forward(logits, targets, options)
  if autograd.tracks(logits) then
    options = util.merged(options)
    autograd.record(loss, {
      name = "cross_entropy", backward = cross_entropy_backward, saved = {logits, targets, statistics},
      options = options, overwrite = options.overwrite and logits:is_contiguous(),
    }, logits)
  end
  return loss
end

---@class tide.LinearCrossEntropyOptions: tide.LossOptions
---@field chunk? integer the rows whose logits exist at once; by default about 1 GiB of them

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? weight
local function linear_cross_entropy_backward(node, grad)
  local factor, x_sums, weight_sums = unpack(node.saved, 1, 3)
  local scale = kernels.mul(grad, factor)
  local x_grad = x_sums and kernels.empty(x_sums:shape(), node[1].dtype, x_sums:device())
  if x_grad then
    kernels.mul(x_sums, scale, x_grad)
  end
  return x_grad, weight_sums and kernels.mul(weight_sums, scale)
end

---Each row's gradient is known only in backward, so that makes the logits again.
---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? weight
local function unreduced_backward(node, grad)
  local x, weight, targets, statistics = unpack(node.saved)
  return select(3, kernels.linear_cross_entropy_forward(x, weight, targets, engine.needs(node, 1),
    engine.needs(node, 2), grad, statistics, node.options))
end

---`cross_entropy(linear(x, weight), targets)`, in less time and memory: the logits exist only a chunk of rows at a
---time, and their gradient is made while they are in the cache. With no reduction, backward computes them again.
---
---Example:
---    local weight = tide.randn({10, 8}, {requires_grad = true})
---    tide.linear_cross_entropy(tide.randn {4, 8}, weight, tide.arange(4)):backward()
---@param x tide.Tensor [...,width]
---@param weight tide.Tensor [classes,width]
---@param targets tide.Tensor [...], class ids from 0
---@param options? tide.LinearCrossEntropyOptions
---@return tide.Tensor # f32, or f64 for f64 inputs
function ops.linear_cross_entropy(x, weight, targets, options)
  local reduced = type(options) ~= "table" or options.reduction ~= "none"
  local loss, factor, x_sums, weight_sums = kernels.linear_cross_entropy_forward(x, weight, targets,
    reduced and autograd.tracks(x), reduced and autograd.tracks(weight), nil, nil, options)
  if not reduced and autograd.tracks(x, weight) then
    local node = {name = "linear_cross_entropy", backward = unreduced_backward, options = util.merged(options)}
    node.saved = {x, weight, targets, factor}
    autograd.record(loss, node, x, weight)
  elseif x_sums or weight_sums then
    local node = {name = "linear_cross_entropy", backward = linear_cross_entropy_backward}
    node.saved = {factor, x_sums, weight_sums}
    autograd.record(loss, node, x, weight)
    native.release(x_sums)
    native.release(weight_sums)
  end
  return loss
end

return {ops = ops}
