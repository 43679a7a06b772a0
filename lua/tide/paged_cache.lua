-- An attention layer's keys and values in the engine: a pool of pages, and a table of the pages that each sequence has.
-- It has a KVCache's `append` and `attend`, and `extend` for both at once. It always belongs to a model's cache.
local check = require "tide.check"
local kv_cache = require "tide.kv_cache"
local native = require "tide.native"

local kernels = native.kernels

local LONG_CHUNK = 1024 -- tokens of one prompt that are worth a copy of its keys, for the fastest kernel

-- The options with which attention can read the pages where they lie.
local IN_PLACE = {causal = 1, window = 1, scale = 1, softcap = 1, sinks = 1, offsets = 1, q_lengths = 1, splits = 1}

-- Likewise for `paged_step`, and its limits: a head's size, and the heads of q for each of keys. At most 12 blocks
-- share a head of keys, so long ones need several heads in the batch to keep the card busy.
local IN_STEP = {causal = 1, window = 1, scale = 1, q_lengths = 1}
local STEP_SIZE, STEP_GROUP, STEP_HEADS, STEP_ELEMENTS = 256, 16, 6, 2 ^ 20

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
---@param kernel function one that writes to the reserved room
---@param ... any its further arguments
---@return tide.Tensor?
local function write(self, kernel, ...)
  local result = kernel(self.k, self.v, self.pages, self.lengths, self.reserved, ...)
  self.lengths, self.reserved = self.owner.lengths, nil
  return result
end

---@param k tide.Tensor
---@param v tide.Tensor
---@param where? tide.Sequences
---@return tide.PagedCache self
function PagedCache:append(k, v, where)
  write(self, kernels.paged_write, k, v, {offsets = where and where.offsets})
  return self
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

---@param self tide.PagedCache
---@param q tide.Tensor
---@param options table
---@return boolean # whether `paged_step` takes the call, and has enough blocks for its keys
local function is_step(self, q, options)
  local size, heads, gpu = self.k:size(4), self.k:size(3), q:device() == "cuda" and native.gpu()
  local fits = gpu and gpu.architecture == 90 and q:rank() == 4 and q:size(2) == 1 and q:dtype():find "f16$"
    and size % 8 == 0 and size <= STEP_SIZE and q:size(3) <= STEP_GROUP * heads
  for key, value in pairs(options) do
    fits = fits and (IN_STEP[key] or key == "dropout" and value == 0)
  end
  local keys, left = self.pages:size(2) * self.k:size(2), options.window and options.window[1] or -1
  return fits and (#q * heads >= STEP_HEADS or (left >= 0 and math.min(left, keys) or keys) * size <= STEP_ELEMENTS)
end

---Appends k and v, and attends. With `frequencies` it first turns q and k, as tide.rotary would.
---@param q tide.Tensor
---@param k tide.Tensor
---@param v tide.Tensor
---@param frequencies? tide.Tensor
---@param options tide.AttentionOptions
---@return tide.Tensor ... as from `tide.attention`
function PagedCache:extend(q, k, v, frequencies, options)
  if is_step(self, q, options) then
    local settings = {frequencies = frequencies, scale = options.scale, window = options.window}
    return (assert(write(self, kernels.paged_step, q, k, v, settings)))
  end
  local turning = {q = frequencies and q, frequencies = frequencies, offsets = options.offsets}
  return self:attend(write(self, kernels.paged_write, k, v, turning) or q, options)
end

---@param k tide.Tensor
---@param v tide.Tensor
---@param pages tide.Tensor
---@param owner table
---@return tide.PagedCache
return function(k, v, pages, owner)
  return setmetatable({k = k, v = v, pages = pages, owner = owner, lengths = owner.lengths}, PagedCache)
end
