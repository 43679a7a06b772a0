-- Layers.
local experts = require "tide.nn.experts"
local module = require "tide.nn.module"
local util = require "tide.util"

---@class tide.nn
local nn = util.merged(require "tide.nn.basic")

nn.Module, nn.parameter, nn.new_parameter = module.new_class, module.parameter, module.new_parameter
nn.Block = require "tide.nn.block"
nn.CausalConv1d = require "tide.nn.causal_conv1d"
nn.Experts, nn.router_loss = experts.Experts, experts.router_loss
nn.fp8 = require "tide.nn.fp8"
nn.GatedMLP = require("tide.nn.gated_mlp").GatedMLP
nn.Mamba2 = require "tide.nn.mamba2"
nn.ShortConv = require "tide.nn.short_conv"
nn.Rotary = require "tide.nn.rotary"
nn.Attention = require "tide.nn.attention"
nn.LinearAttention = require "tide.nn.linear_attention"
nn.GatedDeltaNet = require "tide.nn.gated_delta_net"
nn.MLP = require "tide.nn.mlp"

module.guard_methods(nn)

return nn
