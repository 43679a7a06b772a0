-- What a model remembers of the tokens so far. It is all in tensors that change in place, so decoding captures.
local check = require "tide.check"

---@class tide.ModelCache
---@field model tide.Module the one that made it
---@field batch integer
---@field capacity integer the most tokens in a row
---@field blocks table[] for each block, a tide.KVCache or a list of tensors that start as zeros
---@field lengths? tide.Tensor i32 [batch], the tokens in each row; only to read, and nil if no block has attention
local Cache = {}
Cache.__index = Cache

---Forgets every token.
---@return tide.ModelCache self
function Cache:reset()
  for _, state in ipairs(self.blocks) do
    if state.reset then
      state:reset()
    end
    for _, tensor in ipairs(state) do
      tensor:zero_()
    end
  end
  return self
end

check.methods(Cache --[[@as table]], "a model's cache")

---@param model tide.Module
---@param like {batch: integer, capacity: integer, dtype: tide.Dtype, device: tide.Device}
---@return tide.ModelCache
return function(model, like)
  local cache = setmetatable({model = model, batch = like.batch, capacity = like.capacity, blocks = {}}, Cache)
  for i, block in ipairs(model.blocks) do
    cache.blocks[i] = block:new_cache(like)
    cache.lengths = cache.lengths or cache.blocks[i].lengths
  end
  return cache
end
