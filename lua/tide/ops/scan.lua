-- Running sums and products.
local autograd = require "tide.autograd"
local native = require "tide.native"
local util = require "tide.util"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@class tide.ScanNode: tide.Node
---@field dim? integer
---@field reverse? boolean

---@param node tide.ScanNode
---@param grad tide.Tensor
---@return tide.Tensor
local function cumsum_backward(node, grad)
  return kernels.cumsum(grad, node.dim, {reverse = not node.reverse})
end

---A factor's slope is each later product without it. Division gives that, except at a line's first zero, which is
---left out instead; past that zero, every slope is 0. It works in f64, where the products are less apt to underflow.
---@param node tide.ScanNode
---@param grad tide.Tensor
---@return tide.Tensor
local function cumprod_backward(node, grad)
  local x, onwards = kernels.clone(node.saved[1], "f64"), {reverse = node.reverse}
  local is_zero = x:eq(0)
  local zeros = kernels.cumsum(is_zero, node.dim, onwards)
  local before_zero, at_zero = zeros:eq(0), is_zero:where(zeros, 0):eq(1)
  local terms = grad:eq(0):where(0, kernels.cumprod(at_zero:where(1, x), node.dim, onwards) * grad)
  local divided = cumsum_backward(node, before_zero:where(terms, 0)) / x
  return (before_zero:where(divided, at_zero:where(cumsum_backward(node, terms), 0)):to(grad:dtype()))
end

---@param name "cumsum"|"cumprod"
---@param backward function
---@return fun(x: tide.Tensor, dim: integer?, options: {reverse: boolean?}?): tide.Tensor
local function scan(name, backward)
  return function(x, dim, options)
    dim, options = util.with_options(dim, options)
    local y = kernels[name](x, dim, options)
    if autograd.tracks(x) then
      autograd.record(y, {
        name = name, backward = backward, dim = dim, reverse = options and options.reverse,
        saved = name == "cumprod" and {x} or nil,
      }, x)
    end
    return y
  end
end

---The running sum along dim, by default -1; with `reverse`, from the end. Integers give i64.
ops.cumsum = scan("cumsum", cumsum_backward)
---The running product along dim, by default -1; with `reverse`, from the end. Integers give i64.
ops.cumprod = scan("cumprod", cumprod_backward)

return {ops = ops}
