-- An attention layer's keys and values in the engine: a pool of pages, and a table of the pages that each sequence has.
-- It has a KVCache's `append` and `attend`, and always belongs to a model's cache.
local check = require "tide.check"
local kv_cache = require "tide.kv_cache"
local native = require "tide.native"

local kernels = native.kernels

local LONG_CHUNK = 1024 -- tokens of one prompt that are worth a copy of its keys, for the fastest kernel

-- The options with which attention can read the pages where they lie.
local IN_PLACE = {causal = 1, window = 1, scale = 1, softcap = 1, sinks = 1, offsets = 1, q_lengths = 1, splits = 1}

---@class tide.PagedCache
---@field k tide.Tensor [pages,size,Hkv,D], in which a head's rows lie together
---@field v tide.Tensor likewise
---@field pages tide.Tensor i32 [sequences,width]
---@field owner table
---@field lengths tide.Tensor these two as in a KVCache
---@field reserved tide.Tensor
local PagedCache = {}
PagedCache.__index = PagedCache

---@param self tide.PagedCache
---@param k tide.Tensor
---@param v tide.Tensor
---@param options table
---@return tide.Tensor?
local function write(self, k, v, options)
  local q = kernels.paged_write(self.k, self.v, self.pages, self.lengths, self.reserved, k, v, options)
  self.lengths, self.reserved = self.owner.lengths, nil
  return q
end

---@param k tide.Tensor
---@param v tide.Tensor
---@param where? tide.Sequences
---@return tide.PagedCache self
function PagedCache:append(k, v, where)
  write(self, k, v, {offsets = where and where.offsets})
  return self
end

---Turns q and k as tide.rotary would, and appends k and v, in one launch.
---@param q tide.Tensor [B,L,H,D]
---@param k tide.Tensor
---@param v tide.Tensor
---@param frequencies tide.Tensor
---@return tide.Tensor q
function PagedCache:append_turned(q, k, v, frequencies)
  return write(self, k, v, {q = q, frequencies = frequencies}) --[[@as tide.Tensor]]
end

---@param self tide.PagedCache
---@param pool tide.Tensor
---@return tide.Tensor # [sequences,width * size,Hkv,D]
local function in_order(self, pool)
  local pages = pool:transpose(2, 3):index_select(1, self.pages:flatten()) -- as they lie, or all would be copied first
  return (pages:transpose(2, 3):reshape(#self.pages, -1, pool:size(3), pool:size(4)))
end

---@param q tide.Tensor
---@param options? tide.AttentionOptions
---@return tide.Tensor ... as from `tide.attention`
function PagedCache:attend(q, options)
  local merged = check.with_defaults("attend", {causal = true}, options)
  merged.dropout = merged.dropout ~= 0 and merged.dropout or nil
  local in_place = not (merged.offsets and #self.pages == 1 and #q >= LONG_CHUNK)
  for key in pairs(merged) do
    in_place = in_place and IN_PLACE[key]
  end
  if in_place then
    return (kernels.paged_attention(q, self.k, self.v, self.pages, self.lengths, merged))
  end
  return kv_cache.of(in_order(self, self.k), in_order(self, self.v), self.lengths):attend(q, merged)
end

---@param k tide.Tensor
---@param v tide.Tensor
---@param pages tide.Tensor
---@param owner table
---@return tide.PagedCache
return function(k, v, pages, owner)
  return setmetatable({k = k, v = v, pages = pages, owner = owner, lengths = owner.lengths}, PagedCache)
end
