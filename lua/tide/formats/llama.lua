-- Llama as transformers stores it.
local check = require "tide.check"
local json = require "tide.json"

local LAYERS = {tokens = "embed_tokens", norm = "norm"}
local BLOCK_LAYERS = {
  attention_norm = {"input_layernorm"}, mlp_norm = {"post_attention_layernorm"},
  ["attention.qkv"] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
  ["attention.out"] = {"self_attn.o_proj"}, gate_up = {"mlp.gate_proj", "mlp.up_proj"}, down = {"mlp.down_proj"},
}
-- For each rope_type, tide's names for its keys.
local ROPE_KEYS = {
  default = {},
  dynamic = {}, -- it differs from the default only past max_position_embeddings, which becomes the context
  linear = {factor = "factor"},
  llama3 = {
    factor = "factor", low_freq_factor = "low_turns", high_freq_factor = "high_turns",
    original_max_position_embeddings = "original_context",
  },
}

---@type tide.ModelFormat
local format = {
  class = "Llama",
  model_type = "llama",
  architecture = "LlamaForCausalLM",
  prefix = "model.",
  ignored = {"rotary_emb%.inv_freq$"},
}

---@param settings tide.Settings
---@return number base
---@return tide.RopeScaling?
---@return boolean? dynamic
local function read_rope(settings)
  local base = settings:number("rope_theta", 10000)
  local rope = settings:inside("rope_scaling") or settings:inside("rope_parameters")
  if not rope then
    return base, nil
  end
  rope:fixed {partial_rotary_factor = "1"}
  local type_key = rope:get("rope_type") == nil and "type" or "rope_type"
  local keys, scaling = rope:choice(type_key, "default", ROPE_KEYS), {kind = rope:get(type_key)}
  if rope:get("factor") and not scaling.kind then -- other keys that the type has no use for are passed over
    rope.refuse("factor is not supported without a rope_type")
  end
  for _, key in ipairs(check.sorted_keys(keys)) do
    local value = rope:number(key)
    if key == "original_max_position_embeddings" then
      value = settings:size(key, value or settings:size("max_position_embeddings", 2048))
    end
    scaling[keys[key]] = value or rope.refuse("%s is missing", key)
  end
  return rope:number("rope_theta", base), next(keys) and scaling, scaling.kind == "dynamic"
end

---@param settings tide.Settings
---@return tide.LlamaConfig
function format.read_config(settings)
  settings:fixed {partial_rotary_factor = "1", rope_interleaved = "false"}
  settings:choice("hidden_act", "silu", {silu = true, swish = true})
  local base, scaling, dynamic = read_rope(settings)
  return {
    vocab = settings:size("vocab_size", 32000),
    context = settings:size("max_position_embeddings", dynamic and 2048 or nil),
    layers = settings:size("num_hidden_layers", 32),
    heads = settings:size("num_attention_heads", 32),
    kv_heads = settings:size("num_key_value_heads"),
    head_size = settings:size("head_dim"),
    width = settings:size("hidden_size", 4096),
    hidden = settings:size("intermediate_size", 11008),
    eps = settings:number("rms_norm_eps", 1e-6),
    attention_dropout = settings:number("attention_dropout", 0, 1),
    tied = settings:flag("tie_word_embeddings", false),
    attention_bias = settings:flag("attention_bias", false) or nil, -- nil, as in the configs of stored checkpoints
    mlp_bias = settings:flag("mlp_bias", false) or nil,
    rope_base = base,
    rope_scaling = scaling,
  }
end

---@param scaling? tide.RopeScaling
---@param kept table
---@return table?
local function write_rope(scaling, kept)
  local stored = next(json.is_object(kept.rope_scaling) and kept.rope_scaling or {}) and kept.rope_scaling
    or kept.rope_parameters
  kept.rope_scaling, kept.rope_parameters, kept.original_max_position_embeddings = nil, nil, nil
  if not scaling then
    local dynamic = json.is_object(stored) and (stored.rope_type == "dynamic" or stored.type == "dynamic")
    return dynamic and {rope_type = "dynamic", factor = stored.factor} or nil
  end
  local rope = {rope_type = scaling.kind} ---@type table<string, any>
  for key, name in pairs(ROPE_KEYS[scaling.kind]) do
    rope[key] = key:find("factor$") and json.float(scaling[name]) or scaling[name]
  end
  return rope
end

---@param config tide.LlamaConfig
---@param kept table
---@return table
function format.write_config(config, kept)
  check.that(config.width % config.heads == 0, "models.save", "width", "a multiple of the heads for transformers",
    config.width)
  kept.max_position_embeddings = nil -- the config may have no context
  return { -- the older keys for rotary, which transformers 4 and 5 both read
    vocab_size = config.vocab, max_position_embeddings = config.context, num_hidden_layers = config.layers,
    num_attention_heads = config.heads, num_key_value_heads = config.kv_heads, head_dim = config.head_size,
    hidden_size = config.width, intermediate_size = config.hidden, hidden_act = "silu",
    rms_norm_eps = json.float(config.eps), attention_dropout = json.float(config.attention_dropout or 0),
    tie_word_embeddings = config.tied, rope_theta = json.float(config.rope_base),
    attention_bias = config.attention_bias == true, mlp_bias = config.mlp_bias == true,
    rope_scaling = write_rope(config.rope_scaling, kept),
  }
end

---@param layer string
---@param field string
---@param block? integer
---@param config tide.LlamaConfig
---@return tide.StoredPart[]
function format.parts(layer, field, block, config)
  check.that(not config.qk_norm, "models.save", "qk_norm", "off, as transformers' Llama has none; use tide.save", true)
  if not block then
    return {{name = LAYERS[layer] .. "." .. field}}
  end
  local queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
  local rows = ({["attention.qkv"] = {queries, keys, keys}, gate_up = {config.hidden, config.hidden}})[layer]
  local parts = {}
  for i, name in ipairs(BLOCK_LAYERS[layer]) do
    parts[i] = {name = ("layers.%d.%s.%s"):format(block - 1, name, field), rows = rows and rows[i]}
  end
  return parts
end

return format
