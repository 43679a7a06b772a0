-- Qwen2 and Qwen2.5: Llama's block, with biases on q, k and v. Later layers may have a sliding window.
local families = require "tide.models.family"
local parts = require "tide.models.parts"

return families.define("qwen2", {
  class = "Qwen2",
  keys = {
    window = {"size", "sliding_window"}, attention_bias = false,
    layer_types = {"layers", "layer_types", of = {"full_attention", "sliding_attention"}},
  },
  defaults = {rope_base = 1000000, eps = 1e-6},
  assumed = {
    vocab_size = 151936, hidden_size = 4096, intermediate_size = 22016, num_hidden_layers = 32,
    num_attention_heads = 32, num_key_value_heads = 32, sliding_window = 4096,
  },
  block = function(config, layer)
    local attention = parts.attention(config, layer, {bias = true, out_bias = false})
    return parts.block(config, {mixer = attention, feed_forward = parts.mlp(config)})
  end,
  read = function(settings, config)
    config.window = settings:flag("use_sliding_window", false) and config.window or nil
    if config.window and not config.layer_types then
      local full = settings:number("max_window_layers", 28)
      config.layer_types = parts.by_layer(config, function(layer)
        return layer <= full and "full_attention" or "sliding_attention"
      end)
    end
  end,
  write = function(config, stored)
    stored.use_sliding_window = config.window ~= nil
    stored.max_window_layers = config.window and 0 or stored.max_window_layers -- any `layer_types` comes first
  end,
})
