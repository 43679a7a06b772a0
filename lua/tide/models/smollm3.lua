-- SmolLM3: Llama's block, with no rotary positions in every fourth layer.
local families = require "tide.models.family"
local parts = require "tide.models.parts"

return families.define("smollm3", {
  class = "SmolLM3",
  keys = {
    mlp_bias = {"flag", "mlp_bias"}, window = {"size", "sliding_window"},
    rotary_layers = {"layers", "no_rope_layers", of = {0, 1}}, -- despite that name, 1 has rotary
    layer_types = {"layers", "layer_types", of = {"full_attention", "sliding_attention"}},
  },
  defaults = {rope_base = 2000000, eps = 1e-6},
  assumed = {
    vocab_size = 128256, hidden_size = 2048, intermediate_size = 11008, num_hidden_layers = 36,
    num_attention_heads = 16, num_key_value_heads = 4, rope_theta = 2000000, tie_word_embeddings = true,
    pad_token_id = 128004,
  },
  configure = function(config)
    config.rotary_layers = config.rotary_layers or parts.every(config, 4, 0, 1)
    config.layer_types = config.layer_types or parts.by_layer(config, function(layer)
      return config.window and config.rotary_layers[layer] == 0 and "sliding_attention" or "full_attention"
    end)
  end,
  block = function(config, layer)
    local attention = parts.attention(config, layer, config.rotary_layers[layer] == 0 and {rotary = false} or nil)
    return parts.block(config, {mixer = attention, feed_forward = parts.mlp(config)})
  end,
  read = function(settings, config)
    config.rotary_layers = config.rotary_layers or parts.every(config, settings:size("no_rope_layer_interval", 4), 0, 1)
    config.window = (config.layer_types or settings:flag("use_sliding_window", false)) and config.window or nil
  end,
  write = function(config, stored)
    stored.use_sliding_window = config.window ~= nil
  end,
})
