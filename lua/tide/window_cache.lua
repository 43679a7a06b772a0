-- The cache of attention over a sliding window: a ring of that many rows, with position p in row p % window.
--
-- A step of decoding writes its token over the one that has just left the window, and attends to the whole ring, whose
-- order does not matter. A longer chunk is appended to a copy of the ring in order, whose last rows then go back.
local autograd = require "tide.autograd"
local check = require "tide.check"
local create = require("tide.ops.create").functions
local kv_cache = require "tide.kv_cache"
local native = require "tide.native"
local sequences = require "tide.sequences"
local util = require "tide.util"

local kernels = native.kernels

local NEED_POSITIONS = {"alibi", "bias", "mask", "score", "visible"}

---@class tide.WindowCache
---@field k tide.Tensor [B,window,Hkv,D]
---@field v tide.Tensor likewise
---@field window integer
---@field capacity integer the most tokens in a row
---@field lengths tide.Tensor i32 [B], the tokens so far, those that have left the window included
---@field owner table as for a KVCache; at first one of its own
---@field reserved? tide.Tensor likewise
---@field chunk? table what the caches of one owner share while it takes a chunk
local WindowCache = {}
WindowCache.__index = WindowCache

---@param rows tide.Tensor [B,n]
---@param stride integer the rows of each entry
---@return tide.Tensor # the same among all the entries' rows
local function among_all(rows, stride)
  return rows + create.arange(#rows, {device = rows:device()}):unsqueeze(2) * stride
end

---@param x tide.Tensor [B,L,H,D]
---@param rows tide.Tensor [B,n], from `among_all`
---@return tide.Tensor # [B,n,H,D]
local function picked(x, rows)
  return (x:flatten(1, 2):index_select(1, rows:flatten()):reshape(#rows, rows:size(2), x:size(3), x:size(4)))
end

---Where a chunk goes, which is the same for every ring of one size.
---@param self tide.WindowCache
---@param span? integer the rows of the copy in order; nil for a step
---@return {at: tide.Tensor, used: tide.Tensor, in_order: tide.Tensor?, in_ring: tide.Tensor?}
local function places_of(self, span)
  local starts, window, on_device = self.lengths, self.window, {device = self.k:device()}
  local ends = starts + self.reserved
  if not span then
    return {at = starts % window, used = ends:minimum(window)}
  end
  local first, kept = (starts - window):maximum(0), (ends - window):maximum(0):unsqueeze(2)
  local in_order = (first:unsqueeze(2) + create.arange(span, on_device)) % window
  local in_ring = kept - first:unsqueeze(2) + (create.arange(window, on_device) - kept) % window
  return {
    at = starts - first, used = ends - first,
    in_order = among_all(in_order, window), in_ring = among_all(in_ring, span),
  }
end

---As a KVCache's.
---@param k tide.Tensor
---@param v tide.Tensor
---@param where? tide.Sequences
---@return tide.WindowCache self
function WindowCache:append(k, v, where)
  where = where or {}
  check.that(not autograd.tracks(k, v), "append", "k and v", "without gradients, as in tide.no_grad", k)
  if not self.reserved then
    sequences.reserve(self.owner, k:size(-3), where)
  end
  local chunk, window, keys, values = assert(self.chunk), self.window, self.k, self.v
  local span = (where.offsets or k:size(2) ~= 1) and math.min(window + k:size(-3), self.capacity) or nil
  local places = chunk[window] or places_of(self, span)
  if span then
    keys, values = picked(keys, places.in_order), picked(values, places.in_order)
  end
  kernels.kv_cache_write(keys, values, places.at, self.reserved, k, v, where)
  if span then
    self.k:copy_(picked(keys, places.in_ring))
    self.v:copy_(picked(values, places.in_ring))
  end
  chunk[window], chunk.latest, chunk.visible = places, self, kv_cache.of(keys, values, places.used)
  self.lengths, self.reserved = self.owner.lengths, nil
  return self
end

---Attention of the chunk that was just appended.
---@param q tide.Tensor
---@param options? tide.AttentionOptions
---@return tide.Tensor ... as from `tide.attention`
function WindowCache:attend(q, options)
  local chunk, merged = self.chunk or {}, check.with_defaults("attend", {window = {self.window - 1, 0}}, options)
  if chunk.latest ~= self then
    check.fail("attend: a window's cache serves only the chunk that was last appended to any window")
  end
  for _, name in ipairs(NEED_POSITIONS) do
    check.that(merged[name] == nil, "attend", name, "left out, unless the cache is made rewindable", merged[name])
  end
  if not chunk[self.window].in_order then
    merged.causal, merged.window = false, nil
  end
  return chunk.visible:attend(q, merged)
end

---Empties every entry.
---@return tide.WindowCache self
function WindowCache:reset()
  self.lengths:zero_()
  return self
end

---@param config tide.KVCacheConfig
---@param window integer below its capacity
---@return tide.WindowCache
return function(config, window)
  local ring = kv_cache.functions.KVCache(util.merged(config, {capacity = window}))
  local cache = {k = ring.k, v = ring.v, lengths = ring.lengths, window = window, capacity = config.capacity}
  cache.owner = {lengths = ring.lengths, capacity = config.capacity, kv_caches = {cache}}
  return setmetatable(cache, WindowCache)
end
