-- The self-attention layer.
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local Rotary = require "tide.nn.rotary"
local sequences = require "tide.sequences"
local tide = require "tide"
local util = require "tide.util"

local attention_options = check.options "tide.AttentionConfig"

---@class tide.AttentionConfig
---@field width integer of the input and the output
---@field heads integer of q
---@field kv_heads? integer by default as many as heads
---@field head_size? integer by default width / heads
---@field causal? boolean hides later tokens
---@field window? integer[] as for tide.attention
---@field rotary? {base: number?, scaling: tide.RopeScaling?} turns q and k by an nn.Rotary with these options
---@field qk_norm? boolean first passes each head of q and of k through an nn.RMSNorm, `q_norm` and `k_norm`
---@field eps? number of those norms; by default 1e-5
---@field dropout? number on the attention weights, in training only
---@field bias? boolean whether the projections have one; by default they do
---@field std? number as for nn.Linear
---@field out_std? number that of the output projection; by default `std`

---@class tide.AttentionLayerOptions: tide.AttentionOptions
---@field cache? tide.KVCache from `new_cache`. x is appended to it, or with `q_lengths` that many rows of each
---  entry. Packed x has a sequence for each entry
---@field positions? tide.Tensor as for tide.rotary; by default they restart at each offset, and follow the cache

---Self-attention, with one projection for q, k and v, and one for the output.
local Attention = module.new_class("Attention")

---@param options tide.AttentionConfig
function Attention:init(options)
  options = attention_options("Attention", options)
  local width = check.integer("Attention", "width", options.width, 1)
  self.heads = check.integer("Attention", "heads", options.heads, 1)
  self.kv_heads = check.integer("Attention", "kv_heads", options.kv_heads or self.heads, 1)
  local divides = options.head_size or width % self.heads == 0
  check.that(divides, "Attention", "width", "a multiple of the " .. self.heads .. " heads", width)
  check.that(self.heads % self.kv_heads == 0, "Attention", "heads", "a multiple of kv_heads", self.heads)
  self.head_size = check.integer("Attention", "head_size", options.head_size or width / self.heads, 1)
  self.causal, self.window = options.causal, options.window
  self.rotary = options.rotary and Rotary(self.head_size, options.rotary)
  if options.qk_norm then
    local norm = {eps = check.number("Attention", "eps", options.eps or 1e-5, 0)}
    self.q_norm, self.k_norm = nn.RMSNorm(self.head_size, norm), nn.RMSNorm(self.head_size, norm)
  end
  self.dropout = check.number("Attention", "dropout", options.dropout or 0, 0, 1)
  local projected = (self.heads + 2 * self.kv_heads) * self.head_size
  self.qkv = nn.Linear(width, projected, {bias = options.bias, std = options.std})
  self.out = nn.Linear(self.heads * self.head_size, width, {bias = options.bias, std = options.out_std or options.std})
end

---Makes an empty cache for this layer.
---@param options {batch: integer, capacity: integer, dtype: tide.Dtype?, device: tide.Device?} as for tide.KVCache
---@return tide.KVCache
function Attention:new_cache(options)
  check.that(type(options) == "table", "new_cache", "the options", "a table", options)
  return tide.KVCache(util.merged({heads = self.kv_heads, size = self.head_size}, options))
end

---The projections of x, with q and k normalised and turned as the layer's options say.
---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param positions? tide.Tensor
---@param start? tide.Tensor
---@param offsets? tide.Tensor these three as for tide.rotary
---@return tide.Tensor q [...,heads,head_size]
---@return tide.Tensor k [...,kv_heads,head_size]
---@return tide.Tensor v likewise
function Attention:project(x, positions, start, offsets)
  local qkv = sequences.by_head(self.qkv(x), self.head_size)
  local places = {positions = positions, start = start, offsets = offsets}
  if self.q_norm or not self.rotary then
    local q, k, v = unpack(qkv:split({self.heads, self.kv_heads, self.kv_heads}, -2))
    if self.q_norm then
      q, k = self.q_norm(q), self.k_norm(k)
    end
    if self.rotary then
      q, k = self.rotary(q, places), self.rotary(k, places)
    end
    return q, k, v
  end
  local qk, v = unpack(qkv:split({self.heads + self.kv_heads, self.kv_heads}, -2))
  qk = self.rotary(qk, places)
  local q, k = unpack(qk:split({self.heads, self.kv_heads}, -2))
  return q, k, v.requires_grad and v:clone() or v -- as a view, it would keep the unturned q and k until backward
end

---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param options? tide.AttentionLayerOptions such as a mask, offsets or a cache
---@return tide.Tensor # of x's shape
---@return tide.Tensor ... the log-sum-exp and the mask, those that are asked for
function Attention:forward(x, options)
  local own = {causal = self.causal, window = self.window, dropout = self.training and self.dropout or nil}
  local merged = check.with_defaults("forward", own, options)
  local cache, positions = merged.cache, merged.positions
  merged.cache, merged.positions = nil, nil
  check.that(cache == nil or type(cache) == "table" and cache.attend, "Attention", "cache", "a KVCache", cache)
  local q, k, v = self:project(x, positions, not positions and cache and cache.lengths or nil,
    not positions and merged.offsets or nil)
  local results
  if cache then
    results = {cache:append(k, v, {offsets = merged.offsets, lengths = merged.q_lengths}):attend(q, merged)}
  else
    results = {tide.attention(q, k, v, merged)}
  end
  return self.out(results[1]:flatten(-2)), unpack(results, 2)
end

return Attention
