-- Softmax and its logarithm.
local autograd = require "tide.autograd"
local native = require "tide.native"
local trace = require "tide.trace"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function softmax_backward(node, grad)
  return kernels[node.name .. "_backward"](grad, node.saved[1], node.dim)
end

---@param name string
---@return fun(x: tide.Tensor, dim: integer?): tide.Tensor # along dim, by default the last
local function normalizer(name)
  local kernel = kernels[name .. "_forward"]
  trace.methods[name] = function(x, dim) return trace.reduce(name, x, dim or -1, {keepdim = true}) end
  return function(x, dim)
    if trace.is_value(x) then
      return trace.methods[name](x, dim)
    end
    local y = kernel(x, dim)
    if autograd.tracks(x) then
      autograd.record(y, {name = name, backward = softmax_backward, saved = {y}, dim = dim}, x)
    end
    return y
  end
end

---exp(x) divided by its sum along dim, by default the last, without overflow. A row of only -inf gives zeros.
---
---Example:
---    local x = tide.randn {2, 3}
---    assert(x:softmax():allclose(x:exp() / x:exp():sum(-1, {keepdim = true})))
ops.softmax = normalizer "softmax"
---The logarithm of `softmax` along dim, by default the last: `x - x:logsumexp(dim, {keepdim = true})`.
ops.log_softmax = normalizer "log_softmax"

return {ops = ops}
