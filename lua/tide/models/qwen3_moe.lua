-- Qwen3's attention, with a mixture of experts in all blocks or some.
local families = require "tide.models.family"
local json = require "tide.json"
local names = require "tide.formats.names"
local parts = require "tide.models.parts"

local MLP = "model.layers.*.mlp."

return families.define("qwen3_moe", {
  class = "Qwen3Moe",
  keys = {
    window = {"size", "sliding_window"}, experts = {"size", "num_experts"}, top = {"size", "num_experts_per_tok"},
    expert_hidden = {"size", "moe_intermediate_size"}, normalize = {"flag", "norm_topk_prob"},
    balanced = {"flag", "output_router_logits"}, balance = {"number", "router_aux_loss_coef"},
    feed_forward_types = {"layers", of = {"experts", "dense"}},
  },
  always = {qk_norm = true},
  defaults = {
    rope_base = 1000000, eps = 1e-6, experts = 8, top = 2, normalize = true, balanced = true, balance = 0.001,
  },
  assumed = {
    vocab_size = 151936, hidden_size = 2048, intermediate_size = 6144, num_hidden_layers = 24, num_attention_heads = 32,
    num_key_value_heads = 4, sliding_window = 4096, num_experts_per_tok = 8, moe_intermediate_size = 768,
    router_aux_loss_coef = 0.001,
  },
  names = {
    ["blocks.*.Experts.router"] = MLP .. "gate",
    ["blocks.*.Experts.gate_up"] = names.experts(MLP .. "experts.gate_up_proj",
      {MLP .. "experts.%d.gate_proj.weight", MLP .. "experts.%d.up_proj.weight"}, "each"),
    ["blocks.*.Experts.down"] = names.experts(MLP .. "experts.down_proj", {MLP .. "experts.%d.down_proj.weight"},
      "each"),
  },
  configure = function(config)
    config.expert_hidden = config.expert_hidden or config.hidden
  end,
  block = function(config, layer)
    local dense = config.feed_forward_types and config.feed_forward_types[layer] == "dense"
    local attention = parts.attention(config, layer)
    return parts.block(config, {mixer = attention, feed_forward = (dense and parts.mlp or parts.experts)(config)})
  end,
  read = function(settings, config)
    config.window = settings:flag("use_sliding_window", false) and config.window or nil
    config.experts = config.experts or settings:size("num_local_experts", 128)
    local step, dense = settings:size("decoder_sparse_step", 1), {}
    for _, layer in ipairs(settings:checked("mlp_only_layers", {}, "a list", json.is_array)) do
      dense[tostring(layer)] = true
    end
    config.feed_forward_types = (step > 1 or next(dense)) and parts.by_layer(config, function(layer)
      return (dense[tostring(layer - 1)] or layer % step ~= 0) and "dense" or "experts"
    end) or nil
  end,
  write = function(config, stored)
    stored.use_sliding_window, stored.num_local_experts = config.window ~= nil, nil
    stored.decoder_sparse_step, stored.mlp_only_layers = 1, json.array {}
    for layer, kind in ipairs(config.feed_forward_types or {}) do
      stored.mlp_only_layers[#stored.mlp_only_layers + 1] = kind == "dense" and layer - 1 or nil
    end
  end,
})
