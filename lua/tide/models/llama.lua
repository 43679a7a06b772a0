-- Llama: RMSNorm, rotary positions, grouped heads and SwiGLU. It is standard.lua's design, under the names of
-- parameters that stored checkpoints have.
local check = require "tide.check"
local families = require "tide.models.family"
local parts = require "tide.models.parts"
local standard = require "tide.models.standard"
local tide = require "tide"
local util = require "tide.util"

local nn = tide.nn

---@class tide.LlamaConfig: tide.DecoderConfig
---@field kv_heads? tide.PositiveInteger by default as many as heads
---@field head_size? tide.PositiveInteger by default width / heads
---@field activation? string a name that nn.GatedMLP knows; by default "silu"
---@field rope_base? number by default 10000
---@field rope_scaling? tide.RopeScaling as for nn.Rotary
---@field qk_norm? boolean normalise each head of q and k. To save such a model, make a Qwen3
---@field attention_dropout? number on the attention weights
---@field attention_bias? boolean whether attention's projections have a bias; by default they do not
---@field mlp_bias? boolean likewise for the MLP
---@field pad_token? integer an id whose lookup gives its embedding no gradient

local Block = nn.Module("Block", nn.Block)

---@param config tide.LlamaConfig
---@param window? integer[] as for tide.attention
function Block:init(config, window)
  local width, norm = config.width, {eps = config.eps}
  self.attention_norm, self.mlp_norm = nn.RMSNorm(width, norm), nn.RMSNorm(width, norm)
  self.attention = parts.attention(util.merged(config, {window = false}), 1, {window = window})
  local mlp = parts.mlp(config, {hidden = config.hidden or (64 * math.ceil(width / 24))})
  self.hidden, self.activation, self.gate_up, self.down = mlp.hidden, mlp.activation, mlp.gate_up, mlp.down
end

---Unlike other blocks', its window keeps all the keys unless `rewindable` is false.
---@param like tide.CacheLike
---@return table
function Block:new_cache(like)
  return self.attention:new_cache(like)
end

function Block:parts()
  return self.attention_norm, self.attention, self.mlp_norm, function(x) return nn.GatedMLP.forward(self, x) end
end

local names = {}
for own, open in pairs {
  attention_norm = "mixer_norm", ["attention.qkv"] = "mixer.qkv", ["attention.out"] = "mixer.out",
  ["attention.q_norm"] = "mixer.q_norm", ["attention.k_norm"] = "mixer.k_norm", mlp_norm = "feed_forward_norm",
  gate_up = "feed_forward.gate_up", down = "feed_forward.down",
} do
  names["blocks.*." .. own] = standard.names["blocks.*." .. open]
end

---Llama's layout. `model(ids, options)` gives logits.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 4, kv_heads = 2, width = 32}
---    local logits = model(tide.randint(0, 100, {4, 16}))
local Llama = families.define("llama", {
  class = "Llama",
  keys = {mlp_bias = {"flag", "mlp_bias"}, qk_norm = {"flag"}},
  assumed = {
    vocab_size = 32000, num_hidden_layers = 32, num_attention_heads = 32, hidden_size = 4096, intermediate_size = 11008,
  },
  names = names,
  block = function(config) return Block(config) end,
  read = function(_, config) -- as in the configs of stored checkpoints, which must match
    config.attention_bias, config.mlp_bias = config.attention_bias or nil, config.mlp_bias or nil
    config.activation = config.activation ~= "silu" and config.activation or nil
  end,
  write = function(config)
    check.that(not config.qk_norm, "models.save", "qk_norm",
      "off, as transformers' Llama has none; make a Qwen3, or use tide.save", true)
    check.that(config.width % config.heads == 0, "models.save", "width", "a multiple of the heads for transformers",
      config.width)
  end,
})
Llama.Block = Block

local init = Llama.init

---@param config tide.LlamaConfig
function Llama:init(config)
  init(self, config)
end

return Llama
