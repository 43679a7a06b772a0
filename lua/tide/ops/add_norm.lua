-- Dropout, a residual sum and LayerNorm or RMSNorm, as one op.
local autograd = require "tide.autograd"
local engine = require "tide.autograd.engine"
local generator = require "tide.generator"
local native = require "tide.native"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@class tide.AddNormOptions
---@field kind? "layer"|"rms" by default "layer"
---@field eps? number by default 1e-5
---@field bias? tide.Tensor [width]
---@field dropout? number a probability, applied to x
---@field residual? tide.Tensor of x's shape
---@field residual_dtype? tide.Dtype of the sum; by default the residual's, or else x's
---@field return_sum? boolean
---@field return_mask? boolean true where dropout kept x
---@field generator? tide.Generator

local NO_OPTIONS = {}

---@param node tide.Node
---@param grad? tide.Tensor of y
---@param grad_sum? tide.Tensor
---@return tide.Tensor x
---@return tide.Tensor? weight
---@return tide.Tensor? bias
---@return tide.Tensor? residual
local function add_norm_backward(node, grad, grad_sum)
  local saved = assert(node.saved)
  local width, real, device = {saved.sum:size(-1)}, saved.statistics:dtype(), saved.sum:device()
  local weight_sums, weight_grad = engine.accumulator(node, 2, width, real, device)
  local bias_sums, bias_grad = engine.accumulator(node, 3, width, real, device)
  grad = grad or kernels.expand(native.from_table(0, node.x_dtype, device), saved.sum:shape())
  local x_grad, residual_grad = kernels.add_norm_backward(grad, saved.sum, saved.statistics, saved.weight, saved.key, {
    kind = node.kind, dropout = node.dropout, grad_sum = grad_sum, weight_grad = weight_sums, bias_grad = bias_sums,
    residual_dtype = engine.needs(node, 4) and node[4].dtype or nil,
  })
  return x_grad, weight_grad, bias_grad, residual_grad
end

---sum = dropout(x) + residual, and y = norm(sum) * weight + bias, over the last dimension.
---@param x tide.Tensor [...,width]
---@param weight? tide.Tensor [width], of any floating-point dtype
---@param options? tide.AddNormOptions
---@return tide.Tensor y of x's dtype
---@return tide.Tensor ... the sum and the mask, those that are asked for
function ops.add_norm(x, weight, options)
  local given = type(options) == "table" and options or NO_OPTIONS
  local key = generator.dropout_key("add_norm", x, options)
  local tracked = autograd.tracks(x, weight, given.bias, given.residual)
  local y, statistics, sum = kernels.add_norm_forward(x, weight, key, tracked, options)
  local results = {y}
  if given.return_sum then
    results[2] = sum
  end
  if tracked then
    autograd.record_many(results, {
      name = "add_norm", backward = add_norm_backward, kind = given.kind, dropout = given.dropout, x_dtype = x:dtype(),
      saved = {sum = sum, statistics = statistics, weight = weight, key = key},
    }, {x, weight, given.bias, given.residual}, 4)
  end
  if given.return_mask then
    local ones = kernels.expand(native.from_table(1, "f32", x:device()), x:shape())
    results[#results + 1] = kernels.dropout(ones, given.dropout or 0, key):ne(0)
  end
  return unpack(results)
end

return {ops = ops}
