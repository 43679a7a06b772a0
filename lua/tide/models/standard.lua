-- What a family is unless it says otherwise: Llama's design in nn.Block, stored as transformers stores Llama.
local parts = require "tide.models.parts"
local rope = require "tide.formats.rope"

local LAYER = "model.layers.*."

---@type tide.FamilyDefinition
return {
  prefix = "model.",
  ignored = {rotary = "rotary_emb%.inv_freq$"},
  fixed = {rope_interleaved = "false"},
  defaults = {rope_base = 10000},
  assumed = {rms_norm_eps = 1e-6},
  keys = {
    vocab = {"size", "vocab_size"}, context = {"size", "max_position_embeddings"}, width = {"size", "hidden_size"},
    layers = {"size", "num_hidden_layers"}, hidden = {"size", "intermediate_size"}, eps = {"number", "rms_norm_eps"},
    heads = {"size", "num_attention_heads"}, kv_heads = {"size", "num_key_value_heads"},
    head_size = {"size", "head_dim"}, tied = {"flag", "tie_word_embeddings"}, activation = {"activation", "hidden_act"},
    attention_bias = {"flag", "attention_bias"}, attention_dropout = {"probability", "attention_dropout"},
    pad_token = {"token", "pad_token_id"}, rope_base = rope.key(), rope_scaling = {"table"},
  },
  names = {
    tokens = "model.embed_tokens", norm = "model.norm", output = "lm_head",
    ["blocks.*.mixer_norm"] = LAYER .. "input_layernorm",
    ["blocks.*.mixer.qkv"] = {LAYER .. "self_attn.q_proj", LAYER .. "self_attn.k_proj", LAYER .. "self_attn.v_proj"},
    ["blocks.*.mixer.q_norm"] = LAYER .. "self_attn.q_norm",
    ["blocks.*.mixer.k_norm"] = LAYER .. "self_attn.k_norm",
    ["blocks.*.mixer.out"] = LAYER .. "self_attn.o_proj",
    ["blocks.*.feed_forward_norm"] = LAYER .. "post_attention_layernorm",
    ["blocks.*.feed_forward.gate_up"] = {LAYER .. "mlp.gate_proj", LAYER .. "mlp.up_proj"},
    ["blocks.*.feed_forward.down"] = LAYER .. "mlp.down_proj",
  },
  block = function(config, layer)
    return parts.block(config, {mixer = parts.attention(config, layer), feed_forward = parts.mlp(config)})
  end,
}
