-- Functions of vectors and of distributions, in simple ops. Half precision is widened to f32 on the way.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local trace = require "tide.trace"
local util = require "tide.util"

---@class tide.Ops
local ops = {}

local KEEP = {keepdim = true}

---@param name string the function
---@param argument string
---@param x any
---@return tide.Tensor
local function widened(name, argument, x)
  local wide = (native.is_tensor(x) or trace.is_value(x)) and dtypes.accumulator[x:dtype()]
  check.that(wide, name, argument, "a floating-point tensor", x)
  return (x:to(wide))
end

---The product of each element of a with each of b.
---@param a tide.Tensor [m]
---@param b tide.Tensor [n]
---@return tide.Tensor # [m,n]
function ops.outer(a, b)
  check.that(native.is_tensor(a) and a:rank() == 1, "outer", "a", "a vector", a)
  check.that(native.is_tensor(b) and b:rank() == 1, "outer", "b", "a vector", b)
  return a:unsqueeze(2) * b
end

local normalize_options = check.options "ops.normalize"

---x divided by its p-norm over dim, or by eps if that is larger.
---@param x tide.Tensor
---@param dim? tide.Dims by default -1
---@param options? {p: number?, eps: number?} by default 2 and 1e-12; p is above 0, and may be `math.huge`
---@return tide.Tensor
function ops.normalize(x, dim, options)
  dim, options = util.with_options(dim, options)
  dim, options = dim or -1, normalize_options("normalize", options)
  local wide, p = widened("normalize", "x", x), options.p or 2
  check.that(p > 0, "normalize", "p", "above 0", p)
  local length = (p == 2 or x:numel() == 0) and wide:norm(dim, KEEP) or wide:abs():max(dim, KEEP)
  if p ~= 2 and p < math.huge then -- over the largest, so that no power overflows
    local scale = length:gt(0):logical_and(length:isfinite()):where(length:detach(), 1)
    length = ((wide:abs() / scale) ^ p):sum(dim, KEEP) ^ (1 / p) * scale
  end
  return ((wide / length:clamp(check.number("normalize", "eps", options.eps or 1e-12, 0))):to(x:dtype()))
end

local kl_options = check.options "ops.kl_div"
local REDUCTIONS = {batchmean = true, mean = true, none = true, sum = true}

---`target * (log(target) - input)`, which is 0 where the target is; by default its mean over all elements. The mean
---Kullback-Leibler divergence of a batch of rows is `reduction = "batchmean"`: the sum over the first dimension's size.
---@param input tide.Tensor log-probabilities
---@param target tide.Tensor probabilities, or with `log_target` their logarithms
---@param options? {reduction: "mean"|"batchmean"|"sum"|"none"|nil, log_target: boolean?}
---@return tide.Tensor # f32, or f64 for f64 inputs
function ops.kl_div(input, target, options)
  options = kl_options("kl_div", options)
  input, target = widened("kl_div", "input", input), widened("kl_div", "target", target)
  local reduction = options.reduction or "mean"
  check.choice("kl_div", "reduction", reduction, REDUCTIONS)
  local weights = options.log_target and target:exp() or target
  local terms = weights:eq(0):where(0, weights * ((options.log_target and target or target:log()) - input))
  if reduction == "none" then
    return terms
  end
  return reduction == "mean" and terms:mean()
    or reduction == "batchmean" and input:rank() > 0 and terms:sum() / input:size(1) or terms:sum()
end
trace.methods.kl_div = ops.kl_div

return {ops = ops}
