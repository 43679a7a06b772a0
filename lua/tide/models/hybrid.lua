-- Mamba-2-style blocks, mixed with Llama's blocks that attend over a sliding window. decoder.lua runs the blocks.
local Decoder = require "tide.models.decoder"
local Llama = require "tide.models.llama"
local check = require "tide.check"
local recurrence = require "tide.nn.recurrence"
local sequences = require "tide.sequences"
local tide = require "tide"

local nn, by_head = tide.nn, sequences.by_head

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

local STD, F32 = 0.02, {f32 = true}
local TYPES = check.option_types "tide.HybridConfig"
local DEFAULTS = {
  attention_every = 2, window = 256, rope_base = 10000, expand = 2, groups = 1, state_size = 64, conv_width = 4,
}

local step_and_decay = tide.fuse(function(raw, bias, log_rate)
  local step = (raw + bias):softplus()
  return step, -log_rate:exp() * step
end)

local weighted = tide.fuse(function(v, step)
  return (v * step):to(v:dtype())
end)

local gated = tide.fuse(function(y, v, skip, gate)
  return ((y + v * skip) * gate:silu()):to(y:dtype())
end)

---Each token chooses a step for each head: how much the head's state decays, and how much of the token enters it.
local Mamba = nn.Module("Mamba")

---@param config tide.HybridConfig
function Mamba:init(config)
  local width, heads = config.width, config.expand * config.heads
  check.that(heads % config.groups == 0, "Hybrid", "groups", "a divisor of expand * heads", config.groups)
  self.heads, self.head_size, self.state_size = heads, config.head_size, config.state_size
  self.inner, self.keys = heads * config.head_size, config.groups * config.state_size
  self.norm, self.gated_norm = nn.RMSNorm(width, {eps = config.eps}), nn.RMSNorm(self.inner, {eps = config.eps})
  self.gate_qkv = nn.Linear(width, 2 * self.inner + 2 * self.keys, {bias = false, std = STD})
  self.conv = nn.CausalConv1d(self.inner + 2 * self.keys, config.conv_width, {activation = "silu"})
  self.step = nn.Linear(width, heads, {bias = false, std = STD}) -- apart, so that gate_qkv's rows stay aligned
  self.step_bias = nn.new_parameter({heads}, recurrence.initial_step_bias, F32)
  self.log_rate = nn.new_parameter({heads}, recurrence.initial_log_rate, F32)
  self.skip = nn.new_parameter({heads, 1}, tide.ones, F32)
  self.out = nn.Linear(self.inner, width, {bias = false, std = STD / math.sqrt(2 * config.layers)})
end

---@param like {batch: integer, dtype: tide.Dtype, device: tide.Device}
---@return tide.Tensor[] # the convolution's last inputs, and the state of linear attention
function Mamba:new_cache(like)
  local shape = {self.heads, self.state_size, self.head_size}
  return {recurrence.conv_zeros(self.conv, like), recurrence.zeros(like, shape, "accumulator")}
end

---@param x tide.Tensor [...,width]: the previous branch, or the embeddings
---@param residual? tide.Tensor nil in the first block
---@param layout tide.Layout
---@param cache? tide.Tensor[]
---@return tide.Tensor branch
---@return tide.Tensor residual
function Mamba:forward(x, residual, layout, cache)
  x, residual = self.norm(x, Decoder.joining(x, residual))
  local gate, qkv = unpack(self.gate_qkv(x):split({self.inner, self.inner + 2 * self.keys}, -1))
  local step, decay = step_and_decay(self.step(x), self.step_bias, self.log_rate)
  local where = {offsets = layout.offsets, lengths = cache and (layout.counts or layout.lengths)}
  qkv = recurrence.convolve(self.conv, qkv, where, cache and cache[1])
  local q, k, v = unpack(qkv:split({self.keys, self.keys, self.inner}, -1))
  q, k, v = by_head(q, self.state_size), by_head(k, self.state_size), by_head(v, self.head_size)
  local y = recurrence.scan(tide.linear_attention, tide.linear_attention_update, q, k, weighted(v, step:unsqueeze(-1)),
    {decay = decay}, where, cache and cache[2])
  return self.out(self.gated_norm(gated(y, v, self.skip, by_head(gate, self.head_size)):flatten(-2))), residual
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

return Hybrid
