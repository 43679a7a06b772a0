-- A GPT-2-style decoder: learned positions and pre-norm blocks. decoder.lua runs the blocks.
local Decoder = require "tide.models.decoder"
local check = require "tide.check"
local tide = require "tide"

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
---@param ids tide.Tensor
---@param layout tide.Layout
---@return tide.Tensor
function GPT:embed(ids, layout)
  local positions = layout.positions
  if layout.cache then -- padding may lie past the context; the cache refuses a real token there
    positions = positions or layout.cache.lengths:unsqueeze(2) + tide.arange(ids:size(2), {device = ids:device()})
    positions = positions:clamp(0, self.config.context - 1)
  end
  return self.tokens(ids) + (positions and self.positions(positions) or self.positions.weight:narrow(1, 1, ids:size(2)))
end

return GPT
