-- gpt-oss: attention with sinks, over a sliding window in every other layer, and experts with a clamped activation.
local families = require "tide.models.family"
local parts = require "tide.models.parts"
local rope = require "tide.formats.rope"

local LAYER = "model.layers.*."
local EXPERTS, LIMIT = LAYER .. "mlp.experts.", 7

---@param gate tide.Tensor
---@param up tide.Tensor
---@return tide.Tensor
local function activation(gate, up)
  gate = gate:clamp(nil, LIMIT)
  return gate * (1.702 * gate):sigmoid() * (up:clamp(-LIMIT, LIMIT) + 1)
end

---The files have the outputs last, with those of the gate and of the up projection in turn.
---@param name string
---@return tide.NameRule
local function interleaved(name)
  return function(tensor)
    local view = tensor:reshape {#tensor, 2, tensor:size(2) / 2, unpack(tensor:shape(), 3)}
    if tensor:rank() == 2 then
      return {{name = name, view = view:transpose(), shape = tensor:shape()}}
    end
    return {{name = name, view = view:transpose(2, 4), shape = tensor:transpose():shape()}}
  end
end

return families.define("gpt_oss", {
  class = "GptOss",
  mxfp4 = true,
  keys = {
    window = {"size", "sliding_window"}, activation = false,
    layer_types = {"layers", "layer_types", of = {"sliding_attention", "full_attention"}},
    experts = {"size", "num_local_experts"}, top = {"size", "num_experts_per_tok"},
    balanced = {"flag", "output_router_logits"}, balance = {"number", "router_aux_loss_coef"},
  },
  defaults = {
    window = 128, rope_base = 150000, attention_bias = true, experts = 8, top = 2, balanced = true, balance = 0.001,
  },
  assumed = {
    vocab_size = 201088, hidden_size = 2880, intermediate_size = 2880, num_hidden_layers = 36, num_attention_heads = 64,
    head_dim = 64, num_key_value_heads = 8, sliding_window = 128, rms_norm_eps = 1e-5,
    num_experts_per_tok = 4, router_aux_loss_coef = 0.001, attention_bias = true, rope_theta = 150000,
  },
  fixed = {swiglu_limit = "7"},
  names = {
    ["blocks.*.mixer.sinks"] = LAYER .. "self_attn.sinks",
    ["blocks.*.Experts.router"] = LAYER .. "mlp.router",
    ["blocks.*.Experts.gate_up"] = interleaved(EXPERTS .. "gate_up_proj"),
    ["blocks.*.Experts.gate_up_bias"] = interleaved(EXPERTS .. "gate_up_proj_bias"),
    ["blocks.*.Experts.down"] = {EXPERTS .. "down_proj", view = function(weight) return weight:transpose() end},
    ["blocks.*.Experts.down_bias"] = EXPERTS .. "down_proj_bias",
  },
  configure = function(config)
    config.layer_types = config.layer_types or parts.every(config, 2, "full_attention", "sliding_attention")
  end,
  block = function(config, layer)
    return parts.block(config, {
      mixer = parts.attention(config, layer, {sinks = true}),
      feed_forward = parts.experts(config, {activation = activation, bias = true}),
    })
  end,
  read = function(settings, config)
    config.experts = config.experts or settings:size("num_experts", 128)
    if not (settings:inside("rope_scaling") or settings:inside("rope_parameters")) then
      config.rope_scaling = {kind = "yarn", factor = 32, original_context = 4096, rounded = false}
    end
  end,
  write = function(_, stored)
    stored.rope_scaling, stored.num_experts = stored.rope_scaling or rope.write(), nil -- none would mean that YaRN
  end,
})
