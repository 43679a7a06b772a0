-- LFM2: gated short convolutions, with attention in some of the layers.
local families = require "tide.models.family"
local json = require "tide.json"
local names = require "tide.formats.names"
local parts = require "tide.models.parts"
local tide = require "tide"

local LAYER = "model.layers.*."

---@param settings tide.Settings
---@return integer # the MLP's width, which config.json may give before a rule of Llama's first version
local function read_hidden(settings)
  local hidden = settings:size("block_ff_dim", settings:size("intermediate_size", 12288))
  if not settings:flag("block_auto_adjust_ff_dim", true) then
    return hidden
  end
  local factor, multiple = settings:number("block_ffn_dim_multiplier"), settings:size("block_multiple_of", 256)
  hidden = math.floor(2 * hidden / 3)
  return factor and multiple * math.ceil(math.floor(factor * hidden) / multiple) or hidden
end

return families.define("lfm2", {
  class = "Lfm2",
  keys = {
    eps = {"number", "norm_eps"}, layer_types = {"layers", "layer_types", of = {"conv", "full_attention"}},
    conv_width = {"size", "conv_L_cache"}, conv_bias = {"flag", "conv_bias"},
    activation = false, attention_bias = false, attention_dropout = false,
  },
  always = {qk_norm = true},
  defaults = {rope_base = 1000000, conv_width = 3},
  assumed = {
    vocab_size = 65536, hidden_size = 2560, num_hidden_layers = 32, num_attention_heads = 32, num_key_value_heads = 8,
    rope_theta = 1000000, tie_word_embeddings = true, pad_token_id = 0, block_ffn_dim_multiplier = 1,
  },
  names = {
    norm = "model.embedding_norm",
    ["blocks.*.mixer_norm"] = LAYER .. "operator_norm",
    ["blocks.*.mixer.q_norm"] = LAYER .. "self_attn.q_layernorm",
    ["blocks.*.mixer.k_norm"] = LAYER .. "self_attn.k_layernorm",
    ["blocks.*.mixer.out"] = LAYER .. "self_attn.out_proj",
    ["blocks.*.ShortConv.input"] = LAYER .. "conv.in_proj",
    ["blocks.*.ShortConv.conv.weight"] = names.filters(LAYER .. "conv.conv.weight"),
    ["blocks.*.ShortConv.conv"] = LAYER .. "conv.conv",
    ["blocks.*.ShortConv.out"] = LAYER .. "conv.out_proj",
    ["blocks.*.feed_forward_norm"] = LAYER .. "ffn_norm",
    ["blocks.*.feed_forward.gate_up"] = {LAYER .. "feed_forward.w1", LAYER .. "feed_forward.w3"},
    ["blocks.*.feed_forward.down"] = LAYER .. "feed_forward.w2",
  },
  configure = function(config)
    config.layer_types = config.layer_types or parts.every(config, 3, "full_attention", "conv")
  end,
  block = function(config, layer)
    local mixer = config.layer_types[layer] == "full_attention" and parts.attention(config, layer)
      or tide.nn.ShortConv(parts.options(config, {conv_width = config.conv_width, bias = config.conv_bias}))
    return parts.block(config, {mixer = mixer, feed_forward = parts.mlp(config)})
  end,
  read = function(settings, config)
    config.hidden, config.tied = read_hidden(settings), settings:flag("tie_embedding", config.tied)
    local listed, attends = settings:checked("full_attn_idxs", nil, "a list", json.is_array), {}
    for _, layer in ipairs(listed or {}) do
      attends[tostring(layer)] = true
    end
    config.layer_types = config.layer_types or parts.by_layer(config, function(layer)
      return (not listed or attends[tostring(layer - 1)]) and "full_attention" or "conv"
    end)
  end,
  write = function(_, stored)
    stored.block_auto_adjust_ff_dim, stored.block_ff_dim = false, stored.intermediate_size
    stored.tie_embedding, stored.full_attn_idxs = nil, nil
  end,
})
