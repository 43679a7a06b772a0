-- A GPT-2-style decoder: learned positions and pre-norm blocks. decoder.lua runs the blocks.
local Decoder = require "tide.models.decoder"
local check = require "tide.check"
local families = require "tide.models.family"
local json = require "tide.json"
local keys = require "tide.formats.keys"
local may_bypass = require("tide.nn.module").may_bypass
local tide = require "tide"
local util = require "tide.util"

local nn, joining = tide.nn, Decoder.joining

---@class tide.GPTConfig: tide.DecoderConfig
---@field context tide.PositiveInteger the longest sequence; required
---@field activation? string a name that nn.MLP knows; by default "gelu_tanh"
---@field dropout? number on each branch's output
---@field attention_dropout? number by default `dropout`
---@field embedding_dropout? number by default `dropout`
---@field bias? boolean whether linear layers and norms have one; by default they do

local STD = 0.02
local TYPES = check.option_types "tide.GPTConfig"

local Block = nn.Module("Block")

---@param config tide.GPTConfig
---@param input_dropout? number
function Block:init(config, input_dropout)
  local width, bias, norm = config.width, config.bias, {bias = config.bias, eps = config.eps}
  self.dropout, self.input_dropout = config.dropout, input_dropout
  self.attention_norm, self.mlp_norm = nn.LayerNorm(width, norm), nn.LayerNorm(width, norm)
  self.attention = nn.Attention {
    width = width, heads = config.heads, causal = true, bias = bias,
    dropout = config.attention_dropout or config.dropout,
  }
  self.mlp = nn.MLP {width = width, hidden = config.hidden, activation = config.activation, bias = bias}
end

---@param like table
---@return tide.KVCache
function Block:new_cache(like)
  return self.attention:new_cache(like)
end

---@param x tide.Tensor [...,width]: the previous branch, or the embeddings
---@param residual? tide.Tensor nil in the first block
---@param layout? tide.Layout
---@param cache? tide.KVCache
---@return tide.Tensor branch
---@return tide.Tensor residual
function Block:forward(x, residual, layout, cache)
  x, residual = self.attention_norm(x, joining(x, residual, self.input_dropout))
  x = self.attention(x, layout and Decoder.attending(layout, cache))
  x, residual = self.mlp_norm(x, joining(x, residual, self.dropout))
  return self.mlp(x), residual
end

---GPT-2's layout. `model(ids, options)` gives logits.
---
---Example:
---    local model = tide.models.GPT {vocab = 100, context = 64, layers = 2, heads = 2, width = 32}
---    local logits = model(tide.randint(0, 100, {4, 16}))
local GPT = nn.Module("GPT", Decoder)

---@param config tide.GPTConfig
function GPT:init(config)
  config = self:configure(config, TYPES, {activation = "gelu_tanh"})
  self.tokens = nn.Embedding(config.vocab, config.width, {std = STD})
  self.positions = nn.Embedding(check.integer("GPT", "context", config.context, 1), config.width, {std = STD})
  self.norm, self.blocks = nn.LayerNorm(config.width, {bias = config.bias, eps = config.eps}), {}
  for i = 1, config.layers do
    self.blocks[i] = Block(config, i == 1 and config.embedding_dropout or config.dropout)
  end
  for name, layer in self:named_modules() do
    if layer.class_name == "Linear" then -- those that write to the residual start smaller, as their outputs add up
      local joins = name:find("%.out$") or name:find("%.down$")
      local std = joins and STD / math.sqrt(2 * config.layers) or STD
      layer:init(layer.weight:size(2), layer.weight:size(1), {bias = config.bias, std = std})
    end
  end
  self.output = not config.tied and nn.Linear(config.width, config.vocab, {bias = false, std = STD}) or nil
end

---Adds the learned positions to the tokens' embeddings.
---@param ids? tide.Tensor
---@param layout tide.Layout
---@return tide.Tensor
function GPT:embed(ids, layout)
  local x, positions = Decoder.embed(self, ids, layout), layout.positions
  if layout.cache then -- padding may lie past the context; the cache refuses a real token there
    positions = positions or layout.cache.lengths:unsqueeze(2) + tide.arange(x:size(2), {device = x:device()})
    positions = positions:clamp(0, self.config.context - 1)
  end
  if not may_bypass(self.positions, nn.Embedding.forward) then
    positions = positions or tide.arange(x:size(2), {device = x:device()})
  end
  return x + (positions and self.positions(positions) or self.positions.weight:narrow(1, 1, x:size(2)))
end

local BLOCK, ACTIVATIONS = "transformer.h.*.", util.merged(keys.ACTIVATIONS)
ACTIVATIONS.relu2 = nil

return families.define("gpt2", {
  class = GPT,
  like = false,
  architecture = "GPT2LMHeadModel",
  types = TYPES,
  stored_config = {bias = true},
  fixed = {scale_attn_weights = "true", scale_attn_by_inverse_layer_idx = "false", add_cross_attention = "false"},
  prefix = "transformer.",
  ignored = {mask = "%.attn%.bias$", masked = "%.attn%.masked_bias$"},
  names = {
    tokens = "transformer.wte", positions = "transformer.wpe", norm = "transformer.ln_f", output = "lm_head",
    ["blocks.*.attention_norm"] = BLOCK .. "ln_1",
    ["blocks.*.attention.qkv"] = {BLOCK .. "attn.c_attn", transposed = true},
    ["blocks.*.attention.out"] = {BLOCK .. "attn.c_proj", transposed = true},
    ["blocks.*.mlp_norm"] = BLOCK .. "ln_2",
    ["blocks.*.mlp.up"] = {BLOCK .. "mlp.c_fc", transposed = true},
    ["blocks.*.mlp.down"] = {BLOCK .. "mlp.c_proj", transposed = true},
  },
  read = function(settings, config)
    config.vocab, config.hidden = settings:size("vocab_size", 50257), settings:size("n_inner")
    config.context = settings:size("max_position_embeddings", settings:size("n_positions", 1024))
    config.layers = settings:size("num_hidden_layers", settings:size("n_layer", 12))
    config.heads = settings:size("num_attention_heads", settings:size("n_head", 12))
    config.width = settings:size("hidden_size", settings:size("n_embd", 768))
    config.activation = settings:choice("activation_function", "gelu_new", ACTIVATIONS)
    config.eps, config.tied = settings:number("layer_norm_epsilon", 1e-5), settings:flag("tie_word_embeddings", true)
    config.dropout = settings:number("resid_pdrop", 0.1, 1)
    config.attention_dropout = settings:number("attn_pdrop", 0.1, 1)
    config.embedding_dropout = settings:number("embd_pdrop", 0.1, 1)
  end,
  write = function(config, stored)
    local dropout, float = config.dropout or 0, json.float
    stored.max_position_embeddings, stored.num_hidden_layers, stored.num_attention_heads = nil, nil, nil
    stored.vocab_size, stored.n_positions, stored.n_layer = config.vocab, config.context, config.layers
    stored.n_head, stored.n_embd, stored.n_inner, stored.hidden_size = config.heads, config.width, config.hidden, nil
    stored.activation_function = config.activation == "gelu_tanh" and "gelu_new" or config.activation
    stored.tie_word_embeddings, stored.layer_norm_epsilon = config.tied, float(config.eps)
    stored.resid_pdrop, stored.attn_pdrop = float(dropout), float(config.attention_dropout or dropout)
    stored.embd_pdrop = float(config.embedding_dropout or dropout)
  end,
})
