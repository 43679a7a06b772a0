-- A Llama-style decoder: RMSNorm, rotary positions, grouped heads and SwiGLU. decoder.lua runs the blocks.
local check = require "tide.check"
local Decoder = require "tide.models.decoder"
local tide = require "tide"

local nn, joining = tide.nn, Decoder.joining

---@class tide.LlamaConfig: tide.DecoderConfig
---@field kv_heads? tide.PositiveInteger by default as many as heads
---@field head_size? tide.PositiveInteger by default width / heads
---@field rope_base? number by default 10000
---@field rope_scaling? tide.RopeScaling `{kind = "linear", factor}`, or
---  `{kind = "llama3", factor, original_context, low_turns, high_turns}`
---@field qk_norm? boolean normalise each head of q and k, as Qwen3 does. `models.save` has no format for that
---@field attention_dropout? number on the attention weights
---@field attention_bias? boolean whether attention's projections have a bias; by default they do not
---@field mlp_bias? boolean likewise for the MLP

local STD = 0.02
local TYPES = check.option_types "tide.LlamaConfig"

local swiglu = tide.fuse(function(gate, up)
  return gate:silu() * up
end)

local Block = nn.Module("Block")

---@param config tide.LlamaConfig
---@param window? integer[] as for tide.attention
function Block:init(config, window)
  local width, out_std = config.width, STD / math.sqrt(2 * config.layers) -- smaller, as the blocks' outputs add up
  self.hidden = config.hidden or (64 * math.ceil(width / 24)) -- 8/3 of the width, rounded up for the tensor cores
  self.attention_norm, self.mlp_norm = nn.RMSNorm(width, {eps = config.eps}), nn.RMSNorm(width, {eps = config.eps})
  self.attention = nn.Attention {
    width = width, heads = config.heads, kv_heads = config.kv_heads, head_size = config.head_size, causal = true,
    window = window, rotary = {base = config.rope_base, scaling = config.rope_scaling},
    qk_norm = config.qk_norm, eps = config.eps,
    dropout = config.attention_dropout, bias = config.attention_bias == true, std = STD, out_std = out_std,
  }
  self.gate_up = nn.Linear(width, 2 * self.hidden, {bias = config.mlp_bias == true, std = STD})
  self.down = nn.Linear(self.hidden, width, {bias = config.mlp_bias == true, std = out_std})
end

---@param like table
---@return tide.KVCache
function Block:new_cache(like)
  return self.attention:new_cache(like)
end

---@param x tide.Tensor [...,width]: the previous branch, or the embeddings
---@param residual? tide.Tensor nil in the first block
---@param layout tide.Layout
---@param cache? tide.KVCache
---@return tide.Tensor branch
---@return tide.Tensor residual
function Block:forward(x, residual, layout, cache)
  x, residual = self.attention_norm(x, joining(x, residual))
  x = self.attention(x, Decoder.attending(layout, cache))
  x, residual = self.mlp_norm(x, joining(x, residual))
  return self.down(swiglu(unpack(self.gate_up(x):split(self.hidden, -1)))), residual
end

---Llama's layout. `model(ids, options)` gives logits.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 4, kv_heads = 2, width = 32}
---    local logits = model(tide.randint(0, 100, {4, 16}))
local Llama = nn.Module("Llama", Decoder)
Llama.Block = Block

---@param config tide.LlamaConfig
function Llama:init(config)
  config = self:configure(config, TYPES, {rope_base = 10000})
  self.tokens, self.blocks = nn.Embedding(config.vocab, config.width, {std = STD}), {}
  for i = 1, config.layers do
    self.blocks[i] = Block(config)
    self.blocks[i].attention.rotary = self.blocks[1].attention.rotary -- so a plan makes one table of angles
  end
  self.norm = nn.RMSNorm(config.width, {eps = config.eps})
  self.output = not config.tied and nn.Linear(config.width, config.vocab, {bias = false, std = STD}) or nil
  local block = self.blocks[1]
  config.hidden, config.kv_heads, config.head_size = block.hidden, block.attention.kv_heads, block.attention.head_size
end

return Llama
