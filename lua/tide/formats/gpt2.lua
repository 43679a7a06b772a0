-- GPT as transformers stores its GPT-2.
local json = require "tide.json"

local ACTIVATIONS = {
  gelu_new = "gelu_tanh", gelu_pytorch_tanh = "gelu_tanh", gelu_python_tanh = "gelu_tanh", gelu_fast = "gelu_tanh",
  gelu_accurate = "gelu_tanh", gelu = "gelu", gelu_python = "gelu", relu = "relu", silu = "silu", swish = "silu",
  tanh = "tanh",
}
local LAYERS = {tokens = "wte", positions = "wpe", norm = "ln_f"}
local BLOCK_LAYERS = {
  attention_norm = "ln_1", ["attention.qkv"] = "attn.c_attn", ["attention.out"] = "attn.c_proj", mlp_norm = "ln_2",
  ["mlp.up"] = "mlp.c_fc", ["mlp.down"] = "mlp.c_proj",
}

---@type tide.ModelFormat
local format = {
  class = "GPT",
  model_type = "gpt2",
  architecture = "GPT2LMHeadModel",
  prefix = "transformer.",
  ignored = {"%.attn%.bias$", "%.attn%.masked_bias$"}, -- the causal mask
  stored_config = {bias = true},
}

---@param settings tide.Settings
---@return tide.GPTConfig
function format.read_config(settings)
  settings:fixed {scale_attn_weights = "true", scale_attn_by_inverse_layer_idx = "false", add_cross_attention = "false"}
  return {
    vocab = settings:size("vocab_size", 50257),
    context = settings:size("max_position_embeddings", settings:size("n_positions", 1024)),
    layers = settings:size("num_hidden_layers", settings:size("n_layer", 12)),
    heads = settings:size("num_attention_heads", settings:size("n_head", 12)),
    width = settings:size("hidden_size", settings:size("n_embd", 768)),
    hidden = settings:size("n_inner"),
    activation = settings:choice("activation_function", "gelu_new", ACTIVATIONS),
    eps = settings:number("layer_norm_epsilon", 1e-5),
    dropout = settings:number("resid_pdrop", 0.1, 1),
    attention_dropout = settings:number("attn_pdrop", 0.1, 1),
    embedding_dropout = settings:number("embd_pdrop", 0.1, 1),
    tied = settings:flag("tie_word_embeddings", true),
  }
end

---@param config tide.GPTConfig
---@param kept table
---@return table
function format.write_config(config, kept)
  local dropout, float = config.dropout or 0, json.float
  kept.max_position_embeddings, kept.num_hidden_layers, kept.num_attention_heads, kept.hidden_size = nil, nil, nil, nil
  return {
    vocab_size = config.vocab, n_positions = config.context, n_layer = config.layers, n_head = config.heads,
    n_embd = config.width, n_inner = config.hidden, tie_word_embeddings = config.tied,
    activation_function = config.activation == "gelu_tanh" and "gelu_new" or config.activation,
    layer_norm_epsilon = float(config.eps), resid_pdrop = float(dropout),
    attn_pdrop = float(config.attention_dropout or dropout), embd_pdrop = float(config.embedding_dropout or dropout),
  }
end

---@param layer string
---@param field string
---@param block? integer
---@return tide.StoredPart[]
function format.parts(layer, field, block)
  if not block then
    return {{name = LAYERS[layer] .. "." .. field}}
  end
  local transposed = field == "weight" and not layer:find("norm")
  return {{name = ("h.%d.%s.%s"):format(block - 1, BLOCK_LAYERS[layer], field), transposed = transposed}}
end

return format
