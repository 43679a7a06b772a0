-- What a model remembers of the tokens so far. It is all in tensors that change in place, so decoding captures.
--
-- There is one set of lengths. A call advances them once, and each block then writes into the room so reserved.
local check = require "tide.check"
local sequences = require "tide.sequences"
local tide = require "tide"

local UNLIMITED = 2 ^ 31 - 1

---@class tide.ModelCache
---@field model tide.Module the one that made it
---@field batch integer
---@field capacity integer the most tokens in a row; only attention sets a limit
---@field lengths tide.Tensor i32 [batch], the tokens in each row
---@field blocks table[] for each block, a tide.KVCache, or its recurrent states: a list of [batch,...] tensors that
---  start as zeros
---@field kv_caches tide.KVCache[] those among the blocks
---@field state_lengths? tide.Tensor the tokens in the recurrent states and the windows, if there are any. `lengths`
---  must agree, unless it is no more than `window`
---@field window? integer the tokens that a row can take before something is lost: 0 with a recurrent state
local Cache = {}
Cache.__index = Cache

---Forgets every token.
---@return tide.ModelCache self
function Cache:reset()
  for _, state in pairs(self.blocks) do
    if state.reset then
      state:reset()
    end
    for _, tensor in ipairs(state) do
      tensor:zero_()
    end
  end
  self.lengths:zero_()
  if self.state_lengths then
    self.state_lengths:zero_()
  end
  return self
end

---Forgets each row's tokens past a length; a shorter row stays as it is. A recurrent state cannot be rewound, and nor
---can a window that has moved on, unless the cache is `rewindable`. Such a row can only be kept whole or emptied, and
---any other length is an error that changes nothing.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    local cache = model:new_cache {batch = 2, capacity = 64}
---    model(tide.randint(0, 100, {2, 5}), {cache = cache})
---    print(cache:truncate {3, 0}.lengths)
---@param lengths integer|integer[]|tide.Tensor for all rows, or for each
---@return tide.ModelCache self
function Cache:truncate(lengths)
  local states = {}
  for i, state in pairs(self.blocks) do
    local by_row = state.owner == self or not state.reset and (#state > 0 or not next(state))
    for _, tensor in ipairs(state) do
      states[#states + 1], by_row = tensor, by_row and tensor:rank() > 0 and #tensor == self.batch
    end
    if not by_row then
      check.fail("truncate: block %d caches neither a KVCache nor a list of [batch,...] tensors; use reset", i)
    end
  end
  sequences.truncate(self, self.capacity, lengths)
  local emptied = states[1] and self.lengths:eq(0)
  for _, tensor in ipairs(states) do
    local rows_last = tensor:transpose(1, -1)
    rows_last:copy_(rows_last:masked_fill(emptied, 0))
  end
  return self
end

check.methods(Cache --[[@as table]], "a model's cache")

---@param model tide.Module
---@param like tide.CacheLike
---@return tide.ModelCache
return function(model, like)
  local cache = setmetatable({
    model = model, batch = like.batch, capacity = UNLIMITED, blocks = {}, kv_caches = {},
    lengths = tide.zeros({like.batch}, {dtype = "i32", device = like.device}),
  }, Cache)
  for i, block in ipairs(model.blocks) do
    local state = block:new_cache(like)
    local window = 0 ---@type integer?
    cache.blocks[i] = state
    if state and state.attend and state.k then
      state.owner, state.lengths, window = cache, cache.lengths, state.window
      cache.capacity = math.min(cache.capacity, state.capacity or state.k:size(2))
      table.insert(cache.kv_caches, state)
    end
    if window and state and (type(state) ~= "table" or next(state)) then
      cache.state_lengths = cache.state_lengths or cache.lengths:clone()
      cache.window = math.min(cache.window or window, window)
    end
  end
  return cache
end
