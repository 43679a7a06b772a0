-- The layer of tide.causal_conv1d.
local check = require "tide.check"
local module = require "tide.nn.module"
local tide = require "tide"

local check_options = check.options "CausalConv1d:init"

---A short causal filter for each channel. Its weights stay f32 in a half-precision model.
local CausalConv1d = module.new_class("CausalConv1d")

---Values start uniform within 1 / sqrt(width).
---@param channels integer
---@param width integer
---@param options? {bias: boolean?, activation: "silu"?} it has a bias by default
function CausalConv1d:init(channels, width, options)
  options = check_options("CausalConv1d", options)
  check.integer("CausalConv1d", "channels", channels, 1)
  check.integer("CausalConv1d", "width", width, 1)
  self.activation = options.activation
    and check.choice("CausalConv1d", "activation", options.activation, {silu = "silu"})
  ---@param shape integer[]
  ---@return tide.Tensor
  local function uniform(shape)
    return (tide.rand(shape) * 2 - 1) / math.sqrt(width)
  end
  self.weight = module.new_parameter({channels, width}, uniform, {f32 = true})
  if options.bias ~= false then
    self.bias = module.new_parameter({channels}, uniform, {f32 = true})
  end
end

---@param x tide.Tensor [B,L,C], or packed [total,C]
---@param options? tide.CausalConv1dOptions such as offsets or a state
---@return tide.Tensor ... as from tide.causal_conv1d
function CausalConv1d:forward(x, options)
  local merged = check.with_defaults("forward", {bias = self.bias, activation = self.activation}, options)
  return tide.causal_conv1d(x, self.weight, merged)
end

---One step of decoding, inside tide.no_grad.
---@param x tide.Tensor [B,C]
---@param state tide.Tensor [B,width-1,C], changed in place
---@param options? tide.CausalConv1dUpdateOptions such as lengths
---@return tide.Tensor # [B,C]
function CausalConv1d:update(x, state, options)
  local merged = check.with_defaults("update", {bias = self.bias, activation = self.activation}, options)
  return tide.causal_conv1d_update(x, state, self.weight, merged)
end

return CausalConv1d
