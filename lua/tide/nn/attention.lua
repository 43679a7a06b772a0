-- The self-attention layer.
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local Rotary = require "tide.nn.rotary"
local sequences = require "tide.sequences"
local tide = require "tide"
local util = require "tide.util"
local window_cache = require "tide.window_cache"

local attention_options = check.options "tide.AttentionConfig"

---@class tide.AttentionConfig
---@field width integer of the input and the output
---@field heads integer of q
---@field kv_heads? integer by default as many as heads
---@field head_size? integer by default width / heads
---@field causal? boolean hides later tokens
---@field window? integer[] as for tide.attention
---@field rotary? {base: number?, scaling: tide.RopeScaling?, size: integer?} turns q and k by an nn.Rotary with these
---  options; with `size`, only so many leading columns of each head
---@field qk_norm? boolean first passes each head of q and of k through an nn.RMSNorm, `q_norm` and `k_norm`
---@field eps? number of those norms; by default 1e-5
---@field zero_centered? boolean likewise
---@field scale? number as for tide.attention
---@field softcap? number likewise
---@field sinks? boolean learn one for each head, as for tide.attention
---@field gate? boolean multiply the heads' outputs by the sigmoid of another projection of the input, as Qwen3.5 does.
---  In `qkv` its rows follow those of each head of q
---@field dropout? number on the attention weights, in training only
---@field bias? boolean whether the projections have one; by default they do
---@field out_bias? boolean whether the output projection has one; by default as `bias` says
---@field std? number as for nn.Linear
---@field out_std? number that of the output projection; by default `std`

---@class tide.AttentionLayerOptions: tide.AttentionOptions
---@field cache? tide.KVCache from `new_cache`. x is appended to it, or with `q_lengths` that many rows of each
---  entry. Packed x has a sequence for each entry
---@field lengths? tide.Tensor stands for `q_lengths`, as in the options of other mixers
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
  self.width, self.causal, self.window, self.gated = width, options.causal, options.window, options.gate
  self.scale, self.softcap = options.scale, options.softcap
  if options.rotary then
    local rotary = util.merged(options.rotary)
    local size = check.number("Attention", "rotary.size", rotary.size or self.head_size, 0, self.head_size)
    rotary.size = nil
    self.rotary = Rotary(size, rotary)
  end
  self.sinks = options.sinks and module.new_parameter({self.heads}, tide.zeros, {f32 = true}) or nil
  if options.qk_norm then
    local norm = {eps = check.number("Attention", "eps", options.eps or 1e-5, 0), zero_centered = options.zero_centered}
    self.q_norm, self.k_norm = nn.RMSNorm(self.head_size, norm), nn.RMSNorm(self.head_size, norm)
  end
  self.dropout = check.number("Attention", "dropout", options.dropout or 0, 0, 1)
  local queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
  local sizes = {self.gated and 2 * queries or queries, keys, keys}
  self.qkv = nn.Linear(width, sizes[1] + 2 * keys, {bias = options.bias, std = options.std})
  self.qkv.sizes = sizes
  local out = util.merged({bias = options.bias, std = options.std}, {bias = options.out_bias, std = options.out_std})
  self.out = nn.Linear(queries, width, out)
end

---Makes an empty cache for this layer. With `rewindable = false`, a layer with a causal window gets one that holds
---only that window.
---@param options tide.CacheLike
---@return tide.KVCache|tide.WindowCache|table
function Attention:new_cache(options)
  check.that(type(options) == "table", "new_cache", "the options", "a table", options)
  local config = util.merged({heads = self.kv_heads, size = self.head_size}, options)
  local before = self.causal and self.window and self.window[1] or -1
  config.rewindable = nil
  if options.paged then
    return {paged = true, heads = config.heads, size = config.size, window = before >= 0 and before + 1 or nil}
  end
  local may_ring = options.rewindable == false and before >= 0
  if may_ring and before + 1 < check.integer("new_cache", "capacity", config.capacity, 0) then
    return window_cache(config, before + 1)
  end
  return tide.KVCache(config)
end

---As `project`, but with q and k not turned.
---@param self tide.Module
---@param x tide.Tensor
---@return tide.Tensor q
---@return tide.Tensor k
---@return tide.Tensor v
---@return tide.Tensor? gate
local function unturned(self, x)
  local qkv, gate = sequences.by_head(self.qkv(x), self.head_size), nil
  local q, k, v = unpack(qkv:split({self.gated and 2 * self.heads or self.heads, self.kv_heads, self.kv_heads}, -2))
  if self.gated then
    q, gate = unpack(sequences.by_head(q:flatten(-2), 2 * self.head_size):split(self.head_size, -1))
  end
  if self.q_norm then
    q, k = self.q_norm(q), self.k_norm(k)
  end
  return q, k, v, gate
end

---@param rotary? tide.Module
---@return boolean? # whether `tide.rotary` with its frequencies does all its work, and it has no hook
local function is_plain(rotary)
  return rotary and module.may_bypass(rotary, Rotary.forward) and not rotary.gain
end

---The projections of x, with q and k normalised and turned as the layer's options say.
---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param positions? tide.Tensor
---@param start? tide.Tensor
---@param offsets? tide.Tensor these three as for tide.rotary
---@return tide.Tensor q [...,heads,head_size]
---@return tide.Tensor k [...,kv_heads,head_size]
---@return tide.Tensor v likewise
---@return tide.Tensor? gate of q's shape, if the layer has one
function Attention:project(x, positions, start, offsets)
  local places = {positions = positions, start = start, offsets = offsets}
  if is_plain(self.rotary) and not (self.q_norm or self.gated) then
    local qkv = sequences.by_head(self.qkv(x), self.head_size)
    places.frequencies, places.heads = self.rotary.frequencies[qkv:device()], self.heads + self.kv_heads
    local parts = qkv:rotary(places):split({self.heads, self.kv_heads, self.kv_heads}, -2)
    return parts[1], parts[2], parts[3]
  end
  local q, k, v, gate = unturned(self, x)
  if self.rotary then
    q, k = self.rotary(q, places), self.rotary(k, places)
    v = v.requires_grad and not (self.q_norm or gate) and v:clone() or v -- a view would keep the unturned q and k
  end
  return q, k, v, gate
end

---As `attend`. With `frequencies`, the cache turns q and k.
---@param self tide.Module
---@param q tide.Tensor
---@param k? tide.Tensor
---@param v? tide.Tensor
---@param options? tide.AttentionLayerOptions
---@param frequencies? tide.Tensor
---@return tide.Tensor ...
local function attend(self, q, k, v, options, frequencies)
  local merged = check.with_defaults("attend", {
    causal = self.causal, window = self.window, dropout = self.training and self.dropout or nil, scale = self.scale,
    softcap = self.softcap, sinks = self.sinks,
  }, options)
  local cache = merged.cache
  merged.q_lengths = merged.q_lengths or merged.lengths
  merged.cache, merged.positions, merged.lengths = nil, nil, nil
  check.that(cache == nil or type(cache) == "table" and cache.attend, "Attention", "cache", "a KVCache", cache)
  if not cache then
    return tide.attention(q, k --[[@as tide.Tensor]], v --[[@as tide.Tensor]], merged)
  elseif k and cache.extend then
    return cache:extend(q, k, v, frequencies, merged)
  elseif k then
    cache:append(k, v, {offsets = merged.offsets, lengths = merged.q_lengths})
  end
  return cache:attend(q, merged)
end

---The attention between the two projections, over a cache if there is one.
---@param q tide.Tensor
---@param k? tide.Tensor nil if the cache has the chunk's keys already
---@param v? tide.Tensor
---@param options? tide.AttentionLayerOptions
---@return tide.Tensor ... as from tide.attention
function Attention:attend(q, k, v, options)
  return attend(self, q, k, v, options)
end

---@param self tide.Module
---@param options tide.AttentionLayerOptions
---@return boolean # whether the cache can turn q and k as it takes them, and no code of the user's would miss them
local function cache_turns(self, options)
  local cache = options.cache --[[@as any]]
  return type(cache) == "table" and cache.extend and not (options.positions or options.offsets)
    and is_plain(self.rotary) and self.project == Attention.project and self.attend == Attention.attend
end

---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param options? tide.AttentionLayerOptions such as a mask, offsets or a cache
---@return tide.Tensor # of x's shape
---@return tide.Tensor ... the other results of tide.attention that are asked for
function Attention:forward(x, options)
  options = check.with_defaults("forward", {}, options)
  local cache, positions = options.cache, options.positions
  local q, k, v, gate, results
  if cache_turns(self, options) then
    q, k, v, gate = unturned(self, x)
    results = {attend(self, q, k, v, options, self.rotary.frequencies[x:device()])}
  else
    q, k, v, gate = self:project(x, positions, not positions and type(cache) == "table" and cache.lengths or nil,
      not positions and options.offsets or nil)
    results = {self:attend(q, k, v, options)}
  end
  return self.out((gate and results[1] * gate:sigmoid() or results[1]):flatten(-2)), unpack(results, 2)
end

return Attention
