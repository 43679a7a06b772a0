-- Gemma 4: Gemma 3's design, with larger heads in the layers that see everything. It may also have an embedding for
-- each layer, last layers that reuse the keys of earlier ones, keys as values, and experts beside the MLP.
local Gemma3 = require "tide.models.gemma3"
local by_head = require("tide.sequences").by_head
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local families = require "tide.models.family"
local gated_mlp = require "tide.nn.gated_mlp"
local json = require "tide.json"
local parts = require "tide.models.parts"
local tide = require "tide"
local util = require "tide.util"

local nn, LAYER, PLAIN, F32 = tide.nn, "model.layers.*.", {bias = false, std = 0.02}, {f32 = true}
local PROPORTIONAL = {kind = "proportional", factor = 1, fraction = 0.25}

local scaled = tide.fuse(function(x, factor)
  return (x * factor):to(x:dtype())
end)

local unit = tide.fuse(function(x, eps)
  local wide = x:to(dtypes.accumulator[x:dtype()])
  return (wide * (wide:square():mean(-1, {keepdim = true}) + eps):rsqrt()):to(x:dtype())
end)

local Attention = nn.Module("Gemma4Attention", nn.Attention)

---@param options tide.AttentionConfig
---@param count integer of q, k and v, how many it projects
function Attention:init(options, count)
  nn.Attention.init(self, options)
  local sizes = {unpack(self.qkv.sizes, 1, count)}
  self.projected = sizes -- here too, as `qkv` may be replaced
  if count < 3 then
    self.qkv = nn.Linear(self.width, sizes[1] + (sizes[2] or 0), {bias = options.bias, std = options.std})
    self.qkv.sizes, self.k_norm = sizes, count > 1 and self.k_norm or nil
  end
end

---@param x tide.Tensor
---@param options tide.MixerOptions with the positions, if there is a cache
---@param shared table the latest keys and values, or cache, of this kind of layer
---@return tide.Tensor
function Attention:forward(x, options, shared)
  local heads, places = {}, {positions = options.positions}
  for i, part in ipairs(self.qkv(x):split(self.projected, -1)) do
    heads[i] = by_head(part, self.head_size)
  end
  local q, k, v = self.rotary(self.q_norm(heads[1]), places), nil, nil
  if self.k_norm then
    k, v = self.rotary(self.k_norm(heads[2]), places), unit(heads[3] or heads[2], self.k_norm.eps)
    shared.k, shared.v, shared.cache = k, v, options.cache
  elseif shared.cache then
    options = util.merged(options, {cache = shared.cache})
  else
    k, v = shared.k, shared.v
  end
  return self.out(self:attend(q, k, v, options):flatten(-2))
end

local Experts = nn.Module("Gemma4Experts", nn.Experts)

---@param x tide.Tensor
---@return tide.Tensor chosen
---@return tide.Tensor weights
---@return tide.Tensor logits
function Experts:route(x)
  local chosen, weights, logits = nn.Experts.route(self, x)
  return chosen, weights * self.scales:index_select(1, chosen:flatten()):reshape(chosen:shape()), logits
end

local Block = nn.Module("Gemma4Block", nn.Block)

---@param like tide.CacheLike
---@return table?
function Block:new_cache(like)
  return self.mixer.k_norm and nn.Block.new_cache(self, like)
end

---@param x tide.Tensor
---@param residual? tide.Tensor
---@param layout table from `embed`
---@param cache? table
---@return tide.Tensor branch
---@return tide.Tensor residual
function Block:forward(x, residual, layout, cache)
  x, residual = self.mixer_norm(x, self.joining(x, residual))
  x = self.mixer_output_norm(self.mixer(x, self.mixing(layout, cache), self.shares and layout.shared[self.kind] or {}))
  x, residual = self.feed_forward_norm(x, self.joining(x, residual))
  x = self.feed_forward(x)
  if self.experts then
    local routed = (self.router_norm(residual) * x:size(-1) ^ -0.5):to(x:dtype())
    local mixed = self.experts(self.experts_norm(residual):to(x:dtype()), routed)
    x = self.dense_output_norm(x) + self.experts_output_norm(mixed)
  end
  x = self.feed_forward_output_norm(x)
  if self.layer_gate then
    residual = residual + x
    x = self.gated(self.layer_gate(residual:to(x:dtype())), layout.by_layer[self.layer])
    x = self.layer_norm(self.layer_out(x))
  end
  return scaled(x, self.scale), scaled(residual, self.scale)
end

---@param config table
---@param layer integer
---@return tide.Module
local function attention(config, layer)
  local full, own = config.layer_types[layer] == "full_attention", config.layers - config.shared_layers
  local options = {scale = 1, rotary = {base = config.window_rope_base, scaling = config.window_rope_scaling}}
  if full then
    options = {scale = 1, head_size = config.full_head_size, kv_heads = config.full_kv_heads}
  end
  return parts.attention(config, layer, options, function(all)
    return Attention(all, layer > own and 1 or full and config.keys_as_values and 2 or 3)
  end)
end

---@param config table
---@param layer integer
---@return tide.Module
local function new_block(config, layer)
  local own, width, kind = config.layers - config.shared_layers, config.width, config.layer_types[layer]
  local mlp = parts.mlp(config, {hidden = (layer > own and config.double_hidden and 2 or 1) * config.hidden})
  local block = parts.block(config, {mixer = attention(config, layer), feed_forward = mlp, output_norms = true}, Block)
  local source = own
  while source > 0 and config.layer_types[source] ~= kind do
    source = source - 1
  end
  check.that(source > 0, "Gemma4", "shared_layers", "few enough to leave an earlier layer of each kind",
    config.shared_layers)
  block.layer, block.kind, block.shares = layer, kind, own < config.layers and (layer > own or layer == source)
  block.scale = nn.new_parameter({1}, tide.ones, F32)
  block.scale.requires_grad = false
  if config.experts then
    block.experts = parts.experts(config, nil, Experts)
    block.experts.scales = nn.new_parameter({config.experts}, tide.ones, F32)
    for _, name in ipairs {"router_norm", "experts_norm", "experts_output_norm", "dense_output_norm"} do
      block[name] = nn.RMSNorm(width, {eps = config.eps})
    end
  end
  if config.layer_width > 0 then
    block.layer_gate = nn.Linear(width, config.layer_width, PLAIN)
    block.layer_out = nn.Linear(config.layer_width, width, PLAIN)
    block.layer_norm, block.gated = nn.RMSNorm(width, {eps = config.eps}), gated_mlp.ACTIVATIONS[config.activation]
  end
  return block
end

---The sizes of the layers that see everything, which transformers writes for each of them.
---@param settings tide.Settings
---@param config table
local function read_full_layers(settings, config)
  if settings.values.per_layer_config == nil then
    config.full_head_size = settings:size("global_head_dim", 512)
    config.full_kv_heads = config.keys_as_values and settings:size("num_global_key_value_heads") or nil
    return
  end
  local all, by_layer, sizes = settings:inside("per_layer_config"), {}, nil
  for key in pairs(all and all.values or {}) do
    by_layer[(tonumber(key) or -2) + 1] = all and all:inside(key)
  end
  for layer, kind in ipairs(config.layer_types) do
    local own = by_layer[layer]
    local text, full = json.encode("models.load", own and own.values or {}), kind == "full_attention"
    sizes = sizes or full and text
    if text ~= (full and sizes or "{}") or text:gsub('"head_dim"', ""):gsub('"num_key_value_heads"', ""):find('"') then
      settings.refuse("per_layer_config may only give all full_attention layers one head_dim and num_key_value_heads")
    elseif own then
      config.full_head_size, config.full_kv_heads = own:size("head_dim"), own:size("num_key_value_heads")
    end
  end
end

local Gemma4 = families.define("gemma4", {
  class = "Gemma4",
  model_type = "gemma4_text",
  like = "gemma3",
  keys = {
    query_divisor = false, full_head_size = {"size"}, full_kv_heads = {"size"},
    keys_as_values = {"flag", "attention_k_eq_v"}, shared_layers = {"count", "num_kv_shared_layers"},
    double_hidden = {"flag", "use_double_wide_mlp"}, layer_width = {"count", "hidden_size_per_layer_input"},
    layer_vocab = {"count", "vocab_size_per_layer_input"}, experts = {"size", "num_experts"},
    top = {"size", "top_k_experts"}, expert_hidden = {"size", "moe_intermediate_size"},
  },
  always = {zero_centered = false},
  defaults = {shared_layers = 0, layer_width = 0},
  assumed = {
    vocab_size = 262144, num_hidden_layers = 30, sliding_window = 512, hidden_size_per_layer_input = 256,
    vocab_size_per_layer_input = 262144,
  },
  fixed = {use_bidirectional_attention = '"vision"', attn_logit_softcapping = false},
  ignored = {
    unshared = function(name, config)
      local layer = name:match("^layers%.(%d+)%.self_attn%.[kv]_")
      return layer and layer + 1 > config.layers - (config.shared_layers or 0)
    end,
  },
  names = {
    layer_tokens = "model.embed_tokens_per_layer", layer_projection = "model.per_layer_model_projection",
    layer_norm = "model.per_layer_projection_norm",
    ["blocks.*.scale"] = LAYER .. "layer_scalar",
    ["blocks.*.layer_gate"] = LAYER .. "per_layer_input_gate",
    ["blocks.*.layer_out"] = LAYER .. "per_layer_projection",
    ["blocks.*.layer_norm"] = LAYER .. "post_per_layer_input_norm",
    ["blocks.*.router_norm.weight"] = LAYER .. "router.scale",
    ["blocks.*.experts.router"] = LAYER .. "router.proj",
    ["blocks.*.experts.scales"] = LAYER .. "router.per_expert_scale",
    ["blocks.*.experts.gate_up"] = LAYER .. "experts.gate_up_proj",
    ["blocks.*.experts.down"] = LAYER .. "experts.down_proj",
    ["blocks.*.experts_norm"] = LAYER .. "pre_feedforward_layernorm_2",
    ["blocks.*.dense_output_norm"] = LAYER .. "post_feedforward_layernorm_1",
    ["blocks.*.experts_output_norm"] = LAYER .. "post_feedforward_layernorm_2",
  },
  configure = function(config)
    config.query_divisor = nil
    config.layer_types = util.merged(config.layer_types, {[config.layers] = "full_attention"}) -- as in transformers
    config.expert_hidden = config.expert_hidden or config.experts and config.hidden
    config.layer_vocab = config.layer_vocab or config.vocab
  end,
  block = new_block,
  read = function(settings, config)
    config.layer_types[config.layers] = "full_attention"
    config.experts = settings:flag("enable_moe_block", false) and config.experts or nil
    config.rope_scaling = not settings:inside("rope_parameters") and util.merged(PROPORTIONAL) or config.rope_scaling
    read_full_layers(settings, config)
  end,
  write = function(config, stored)
    stored.enable_moe_block, stored.per_layer_config = config.experts ~= nil, nil
    stored.rope_theta, stored.rope_scaling, stored.rope_local_base_freq = nil, nil, nil
    stored.global_head_dim = config.full_head_size or config.head_size
    stored.num_global_key_value_heads = config.full_kv_heads
    if config.full_kv_heads and not config.keys_as_values then -- which those two keys cannot say
      stored.per_layer_config = {}
      for layer, kind in ipairs(config.layer_types) do
        stored.per_layer_config[tostring(layer - 1)] = kind == "full_attention"
          and {head_dim = stored.global_head_dim, num_key_value_heads = config.full_kv_heads} or nil
      end
    end
  end,
})

---@param config tide.FamilyConfig
function Gemma4:init(config)
  Gemma3.init(self, config)
  local own = self.config
  if own.layer_width > 0 then
    local all = own.layers * own.layer_width
    self.layer_tokens = nn.Embedding(own.layer_vocab, all,
      {std = 0.02, scale = own.layer_width ^ 0.5, padding = own.pad_token})
    self.layer_projection = nn.Linear(own.width, all, PLAIN)
    self.layer_norm = nn.RMSNorm(own.layer_width, {eps = own.eps})
  end
end

---Also gives the layout what the blocks share: each one's own embedding, and the keys that later ones reuse.
---@param ids? tide.Tensor
---@param layout table
---@return tide.Tensor
function Gemma4:embed(ids, layout)
  local x = Gemma3.embed(self, ids, layout)
  check.that(type(layout) == "table", "embed", "layout", "from the model's `layout`", layout)
  layout.shared = {full_attention = {}, sliding_attention = {}}
  if layout.cache and not layout.positions then -- a layer with no cache of its own needs them too
    layout.positions = layout.cache.lengths:unsqueeze(2) + tide.arange(x:size(2), {device = x:device()})
  end
  if self.layer_tokens then
    check.that(ids, self.class_name, "ids", "given with the embeddings, as each layer looks them up", ids)
    local size = self.config.layer_width
    local projected = self.layer_norm(by_head(self.layer_projection(x) * x:size(-1) ^ -0.5, size))
    layout.by_layer = ((projected + by_head(self.layer_tokens(ids), size)) * 2 ^ -0.5):unbind(-2)
  end
  return x
end

return Gemma4
