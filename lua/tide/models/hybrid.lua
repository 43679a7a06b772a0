-- Mamba-2-style blocks, mixed with Llama's blocks that attend over a sliding window. decoder.lua runs the blocks.
local Decoder = require "tide.models.decoder"
local Llama = require "tide.models.llama"
local check = require "tide.check"
local families = require "tide.models.family"
local json = require "tide.json"
local parts = require "tide.models.parts"
local tide = require "tide"

local nn = tide.nn

---@class tide.HybridConfig: tide.DecoderConfig
---@field attention_every? tide.PositiveInteger blocks whose number is a multiple of this have attention; by default 2
---@field window? tide.PositiveInteger the tokens that attention sees, its own included; by default 256
---@field kv_heads? tide.PositiveInteger by default as many as heads
---@field head_size? tide.PositiveInteger in both kinds of block; by default width / heads
---@field rope_base? number by default 10000
---@field expand? tide.PositiveInteger a Mamba block has this many times `heads`; by default 2
---@field groups? tide.PositiveInteger the heads of its q and k; by default 1
---@field state_size? tide.PositiveInteger their size; by default 64
---@field conv_width? tide.PositiveInteger by default 4

local STD, VERSION = 0.02, 1
local TYPES = check.option_types "tide.HybridConfig"
local DEFAULTS = {
  attention_every = 2, window = 256, rope_base = 10000, expand = 2, groups = 1, state_size = 64, conv_width = 4,
}

-- A block that is its own mixer, with its projections in the order that stored models have.
local Mamba = nn.Module("Mamba", nn.Mamba2)

---@param config tide.HybridConfig
function Mamba:init(config)
  local heads = config.expand * config.heads
  check.that(heads % config.groups == 0, "Hybrid", "groups", "a divisor of expand * heads", config.groups)
  self.norm = nn.RMSNorm(config.width, {eps = config.eps})
  nn.Mamba2.init(self, parts.options(config, {
    heads = heads, head_size = config.head_size, groups = config.groups, state_size = config.state_size,
    conv_width = config.conv_width, eps = config.eps,
  }))
end

---@param conv_width integer
---@param linear table
---@param conv table
function Mamba:init_input(conv_width, linear, conv)
  self.gate_qkv = nn.Linear(self.width, 2 * self.inner + 2 * self.keys, linear)
  self.conv = nn.CausalConv1d(self.inner + 2 * self.keys, conv_width, conv)
  self.step = nn.Linear(self.width, self.heads, linear) -- apart, so that gate_qkv's rows stay aligned
end

---@param x tide.Tensor
---@return tide.Tensor gate
---@return tide.Tensor convolved
---@return tide.Tensor steps
function Mamba:project(x)
  local gate, qkv = unpack(self.gate_qkv(x):split({self.inner, self.inner + 2 * self.keys}, -1))
  return gate, qkv, self.step(x)
end

---@param convolved tide.Tensor
---@return tide.Tensor ...
function Mamba:split(convolved)
  return unpack(convolved:split({self.keys, self.keys, self.inner}, -1))
end

---@param x tide.Tensor [...,width]: the previous branch, or the embeddings
---@param residual? tide.Tensor nil in the first block
---@param layout tide.Layout
---@param cache? tide.Tensor[]
---@return tide.Tensor branch
---@return tide.Tensor residual
function Mamba:forward(x, residual, layout, cache)
  x, residual = self.norm(x, nn.Block.joining(x, residual))
  return nn.Mamba2.forward(self, x, nn.Block.mixing(layout, cache)), residual
end

---Mamba-2-style blocks and sliding-window attention. `model(ids, options)` gives logits.
---
---Example:
---    local model = tide.models.Hybrid {vocab = 100, layers = 4, heads = 2, width = 32, window = 8}
---    local logits = model(tide.randint(0, 100, {4, 16}))
local Hybrid = nn.Module("Hybrid", Decoder)

---@param config tide.HybridConfig
function Hybrid:init(config)
  config = self:configure(config, TYPES, DEFAULTS)
  config.head_size = config.head_size or config.width / config.heads
  check.that(config.head_size % 1 == 0, "Hybrid", "width", "a multiple of the heads", config.width)
  self.tokens, self.blocks = nn.Embedding(config.vocab, config.width, {std = STD}), {}
  for i = 1, config.layers do
    self.blocks[i] = i % config.attention_every == 0 and Llama.Block(config, {config.window - 1, 0}) or Mamba(config)
  end
  self.norm = nn.RMSNorm(config.width, {eps = config.eps})
  self.output = not config.tied and nn.Linear(config.width, config.vocab, {bias = false, std = STD}) or nil
end

-- transformers does not have it, so its config and its tensors are stored under tide's own names.
return families.define("tide_hybrid", {
  class = Hybrid,
  like = false,
  architecture = "TideHybrid",
  types = TYPES,
  prefix = "model.",
  names = {output = "lm_head"},
  fixed = {format_version = tostring(VERSION)},
  read = function(settings, config)
    if settings:get("format_version") == nil then
      settings.refuse("format_version is missing")
    end
    for key, value in pairs(settings:checked("model", {}, "an object", json.is_object)) do
      config[key] = value
    end
  end,
  write = function(config, stored)
    stored.format_version, stored.model = VERSION, config
  end,
})
