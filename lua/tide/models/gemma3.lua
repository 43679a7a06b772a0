-- Gemma 3: five layers over a sliding window to one over all, each kind with its own rotary. Each branch has a norm on
-- both sides.
local check = require "tide.check"
local families = require "tide.models.family"
local json = require "tide.json"
local parts = require "tide.models.parts"
local rope = require "tide.formats.rope"
local util = require "tide.util"

local LAYER, FULL, SLIDING = "model.layers.*.", "full_attention", "sliding_attention"

---@param settings tide.Settings
---@param config table
local function read_rope(settings, config)
  local both = settings:inside("rope_parameters")
  if both and (both:get("rope_type") or both:get("rope_theta")) then
    both.refuse("each kind of layer must have settings of its own, as full_attention and sliding_attention")
  end
  local own = both and both:inside(FULL)
  local base = own and own:number("rope_theta") or settings:number("rope_theta", 1000000)
  local full = rope.read(settings, settings:inside("rope_scaling") or own, base)
  local near = rope.read(settings, both and both:inside(SLIDING), settings:number("rope_local_base_freq", 10000))
  if full.fraction ~= 1 or near.fraction ~= 1 then
    settings.refuse("partial_rotary_factor is supported only with the rope_type proportional")
  elseif (full.scaling or {}).rounded == false or (near.scaling or {}).rounded == false then
    settings.refuse("truncate is false, which transformers passes over for this model_type")
  end
  config.rope_base, config.rope_scaling = full.base, full.scaling
  config.window_rope_base, config.window_rope_scaling = near.base, near.scaling
end

---@param config table
---@param stored table
local function write_rope(config, stored)
  for _, key in ipairs {"rope_scaling", "window_rope_scaling"} do
    check.that((config[key] or {}).rounded ~= false, "models.save", key .. ".rounded", "on for transformers", false)
  end
  stored.rope_theta, stored.rope_local_base_freq = json.float(config.rope_base), json.float(config.window_rope_base)
  stored.rope_scaling = config.rope_scaling and rope.write(config.rope_scaling) -- these three for transformers 4
  stored.rope_parameters = {
    full_attention = util.merged(rope.write(config.rope_scaling), {rope_theta = stored.rope_theta}),
    sliding_attention = util.merged(rope.write(config.window_rope_scaling), {rope_theta = stored.rope_local_base_freq}),
  }
end

return families.define("gemma3", {
  class = "Gemma3",
  model_type = "gemma3_text",
  tower_prefix = "model.language_model.",
  keys = {
    activation = {"activation", "hidden_activation"}, window = {"size", "sliding_window"},
    layer_types = {"layers", "layer_types", of = {SLIDING, FULL}},
    rope_base = {"number", read = read_rope, write = write_rope}, window_rope_base = {"number"},
    window_rope_scaling = {"table"}, query_divisor = {"size", "query_pre_attn_scalar"},
    logit_cap = {"number", "final_logit_softcapping"},
  },
  always = {qk_norm = true, zero_centered = true, scaled_embedding = true},
  defaults = {activation = "gelu_tanh", window = 512, rope_base = 1000000, window_rope_base = 10000, eps = 1e-6},
  assumed = {
    vocab_size = 262208, hidden_size = 2304, intermediate_size = 9216, num_hidden_layers = 26, num_attention_heads = 8,
    num_key_value_heads = 4, head_dim = 256, hidden_activation = "gelu_pytorch_tanh", tie_word_embeddings = true,
    query_pre_attn_scalar = 256, sliding_window = 4096, pad_token_id = 0,
  },
  fixed = {use_bidirectional_attention = "false", attn_logit_softcapping = "null"},
  names = {
    ["blocks.*.mixer_output_norm"] = LAYER .. "post_attention_layernorm",
    ["blocks.*.feed_forward_norm"] = LAYER .. "pre_feedforward_layernorm",
    ["blocks.*.feed_forward_output_norm"] = LAYER .. "post_feedforward_layernorm",
  },
  configure = function(config)
    config.layer_types = config.layer_types or parts.every(config, 6, FULL, SLIDING)
    config.query_divisor = config.query_divisor or config.head_size or math.ceil(config.width / config.heads)
  end,
  block = function(config, layer)
    local attention = parts.attention(config, layer, {
      scale = config.query_divisor ^ -0.5,
      rotary = config.layer_types[layer] == SLIDING
        and {base = config.window_rope_base, scaling = config.window_rope_scaling} or nil,
    })
    return parts.block(config, {mixer = attention, feed_forward = parts.mlp(config), output_norms = true})
  end,
  read = function(settings, config)
    local period = config.query_divisor and settings:size("sliding_window_pattern") or 6 -- Gemma 4 has neither key
    config.layer_types = config.layer_types or parts.every(config, period, FULL, SLIDING)
  end,
})
