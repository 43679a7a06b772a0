-- Qwen3.5: three layers of the gated delta rule to one of attention, which has an output gate and partial rotary.
local families = require "tide.models.family"
local json = require "tide.json"
local names = require "tide.formats.names"
local parts = require "tide.models.parts"
local rope = require "tide.formats.rope"
local tide = require "tide"
local util = require "tide.util"

local DELTA, FULL, LINEAR = "model.layers.*.linear_attn.", "full_attention", "linear_attention"

---@param config table
---@param layer integer
---@return tide.Module
local function mixer(config, layer)
  if config.layer_types[layer] == FULL then
    return parts.attention(config, layer, {gate = true})
  end
  return tide.nn.GatedDeltaNet(parts.options(config, {
    heads = config.delta_heads, key_heads = config.delta_key_heads, head_size = config.delta_head_size,
    key_size = config.delta_key_size, conv_width = config.conv_width, eps = config.eps,
  }))
end

local Qwen3_5 = families.define("qwen3_5", {
  class = "Qwen3_5",
  model_type = "qwen3_5_text",
  keys = {
    layer_types = {"layers", "layer_types", of = {LINEAR, FULL}},
    delta_heads = {"size", "linear_num_value_heads"}, delta_key_heads = {"size", "linear_num_key_heads"},
    delta_head_size = {"size", "linear_value_head_dim"}, delta_key_size = {"size", "linear_key_head_dim"},
    conv_width = {"size", "linear_conv_kernel_dim"}, rope_base = rope.key {partial = true}, rope_fraction = {"number"},
    activation = false,
  },
  always = {qk_norm = true, zero_centered = true},
  defaults = {rope_base = 10000000, rope_fraction = 0.25, eps = 1e-6, conv_width = 4},
  assumed = {
    vocab_size = 248320, hidden_size = 4096, intermediate_size = 12288, num_hidden_layers = 32,
    num_attention_heads = 16, num_key_value_heads = 4, head_dim = 256, partial_rotary_factor = 0.25,
    linear_num_value_heads = 32, linear_num_key_heads = 16, linear_value_head_dim = 128, linear_key_head_dim = 128,
  },
  fixed = {hidden_act = '"silu"', attn_output_gate = "true"},
  ignored = {next_tokens = "^mtp%."},
  names = {
    ["blocks.*.GatedDeltaNet.qkv_gate"] = {DELTA .. "in_proj_qkv", DELTA .. "in_proj_z"},
    ["blocks.*.GatedDeltaNet.beta_step"] = {DELTA .. "in_proj_b", DELTA .. "in_proj_a"},
    ["blocks.*.GatedDeltaNet.conv.weight"] = names.filters(DELTA .. "conv1d.weight"),
    ["blocks.*.GatedDeltaNet.step_bias"] = DELTA .. "dt_bias",
    ["blocks.*.GatedDeltaNet.log_rate"] = DELTA .. "A_log",
    ["blocks.*.GatedDeltaNet.norm"] = DELTA .. "norm",
    ["blocks.*.GatedDeltaNet.out"] = DELTA .. "out_proj",
  },
  configure = function(config)
    config.layer_types = config.layer_types or parts.every(config, 4, FULL, LINEAR)
    config.delta_heads = config.delta_heads or config.heads
    config.delta_key_heads = config.delta_key_heads or config.delta_heads
    config.delta_head_size = config.delta_head_size or math.ceil(config.width / config.delta_heads)
    config.delta_key_size = config.delta_key_size or config.delta_head_size
  end,
  block = function(config, layer)
    return parts.block(config, {mixer = mixer(config, layer), feed_forward = parts.mlp(config)})
  end,
  read = function(settings, config)
    config.layer_types = config.layer_types
      or parts.every(config, settings:size("full_attention_interval", 4), FULL, LINEAR)
  end,
  write = function(config, stored) -- only transformers 5 has this family
    stored.rope_parameters = util.merged(stored.rope_scaling or rope.write(),
      {rope_theta = stored.rope_theta, partial_rotary_factor = json.float(config.rope_fraction)})
    stored.rope_scaling, stored.rope_theta, stored.mtp_num_hidden_layers = nil, nil, nil
  end,
})
Qwen3_5.family.mixer = mixer

return Qwen3_5
