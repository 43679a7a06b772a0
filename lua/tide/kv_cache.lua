-- The keys and values of the tokens so far, for decoding. All its state is in tensors that change in place and are
-- never read back, so a decoding step captures in a graph.
local attention = require("tide.ops.attention").ops.attention
local autograd = require "tide.autograd"
local check = require "tide.check"
local create = require("tide.ops.create").functions
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local sequences = require "tide.sequences"

local kernels = native.kernels

---@class tide.KVCache
---@field k tide.Tensor [B,capacity,Hkv,D]
---@field v tide.Tensor [B,capacity,Hkv,Dv]
---@field lengths tide.Tensor i32 [B], the rows in use; those after them are never read
---@field owner? tide.ModelCache that of the model whose block this serves, which has the lengths and advances them
---@field reserved? tide.Tensor i32 [B], the rows that the owner has set aside for the next append
---@field chunk? table what the owner's caches share while it takes a chunk
local KVCache = {}
KVCache.__index = KVCache

---@class tide.KVCacheConfig
---@field batch integer the number of sequences
---@field capacity integer the most tokens in a batch entry
---@field heads integer of keys and values
---@field size integer of a key head
---@field value_size? integer by default `size`
---@field dtype? tide.Dtype by default f32
---@field device? tide.Device by default the default device

local check_config = check.options "tide.KVCacheConfig"

---Writes a chunk after each entry's rows. If any entry has no room, that is an error and no entry changes.
---@param k tide.Tensor [B,L,Hkv,D], or packed [total,Hkv,D] with a sequence for each entry
---@param v tide.Tensor likewise, with Dv
---@param options? tide.Sequences padding is left out
---@return tide.KVCache self
function KVCache:append(k, v, options)
  if autograd.tracks(k, v) then
    check.fail("kv_cache_append: k or v requires a gradient, but none passes through a cache; "
      .. "append inside tide.no_grad, or use :detach()")
  end
  if not self.owner then
    kernels.kv_cache_append(self.k, self.v, self.lengths, k, v, options)
    return self
  elseif not self.reserved then -- the blocks are being called one by one, and this is the first
    sequences.reserve(self.owner, k:size(-3), options or {})
  end
  kernels.kv_cache_write(self.k, self.v, self.lengths, self.reserved, k, v, options)
  self.lengths, self.reserved = self.owner.lengths, nil
  return self
end

---Attention over the rows in use. It is causal unless the options say otherwise, with q as the newest tokens.
---@param q tide.Tensor [B,Lq,H,D], or packed [total,H,D] with `offsets`
---@param options? tide.AttentionOptions after a chunk with `lengths`, give the same as `q_lengths`
---@return tide.Tensor out [B,Lq,H,Dv], or [total,H,Dv]
---@return tide.Tensor ... as from `tide.attention`
function KVCache:attend(q, options)
  local merged = check.with_defaults("attend", {causal = true}, options)
  check.that(merged.k_lengths == nil, "attend", "k_lengths", "left out, as the cache has its own", merged.k_lengths)
  merged.k_lengths = self.lengths
  if not merged.offsets then
    return attention(q, self.k, self.v, merged)
  end
  -- The cache is packed too, if its entries are seen end to end: each owns `capacity` rows, and uses `lengths`.
  local entries = kernels.empty({#self.k + 1}, "i32", self.k:device())
  kernels.ramp(0, self.k:size(2), entries)
  merged.q_offsets, merged.k_offsets, merged.offsets = merged.offsets, entries, nil
  return attention(q, self.k:flatten(1, 2), self.v:flatten(1, 2), merged)
end

---Forgets each entry's rows past a length; a shorter entry stays as it is.
---@param lengths integer|integer[]|tide.Tensor for all entries, or for each
---@return tide.KVCache self
function KVCache:truncate(lengths)
  sequences.truncate(self, self.k:size(2), lengths)
  return self
end

---Empties every entry.
---@return tide.KVCache self
function KVCache:reset()
  kernels.copy(0, self.lengths)
  return self
end

check.methods(KVCache, "a KVCache")

---@param k tide.Tensor
---@param v tide.Tensor
---@param lengths tide.Tensor
---@return tide.KVCache # of these tensors
local function cache_of(k, v, lengths)
  return setmetatable({k = k, v = v, lengths = lengths}, KVCache)
end

---@class tide.Functions
local functions = {}

---Holds the keys and values of the tokens so far, for decoding.
---@param config tide.KVCacheConfig
---@return tide.KVCache # empty
function functions.KVCache(config)
  check.that(type(config) == "table", "KVCache", "the options", "a table", config)
  check_config("KVCache", config)
  local batch = check.integer("KVCache", "batch", config.batch, 0)
  local capacity = check.integer("KVCache", "capacity", config.capacity, 0)
  local heads = check.integer("KVCache", "heads", config.heads, 1)
  local size = check.integer("KVCache", "size", config.size, 1)
  local value_size = check.integer("KVCache", "value_size", config.value_size or size, 1)
  local like = {dtype = config.dtype or "f32", device = config.device}
  check.that(dtypes.of_models[like.dtype], "KVCache", "dtype", dtypes.listed(dtypes.of_models), like.dtype)
  return cache_of(create.zeros({batch, capacity, heads, size}, like),
    create.zeros({batch, capacity, heads, value_size}, like),
    create.zeros({batch}, {dtype = "i32", device = config.device}))
end

return {functions = functions, of = cache_of}
