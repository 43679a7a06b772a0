-- Mistral: Llama's block, attending over a sliding window if it has one.
local families = require "tide.models.family"

local Mistral = families.define("mistral", {
  class = "Mistral",
  keys = {
    window = {"size", "sliding_window"}, attention_bias = false,
    layer_types = {"layers", "layer_types", of = {"full_attention", "sliding_attention"}},
  },
  assumed = {
    vocab_size = 32000, hidden_size = 4096, intermediate_size = 14336, num_hidden_layers = 32, num_attention_heads = 32,
    num_key_value_heads = 8, sliding_window = 4096,
  },
})
families.by_name.ministral = Mistral.family -- what transformers saves one with `layer_types` as

return Mistral
