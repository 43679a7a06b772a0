-- Where sequences lie in a tensor, as the options of ops, layers and models say it. The kernels' side of this is
-- kernels/sequences/sequences.h, which checks the values.
local check = require "tide.check"
local native = require "tide.native"

local kernels, sequences = native.kernels, {}

---@class tide.Sequences
---@field offsets? tide.Tensor i32 [sequences+1], for packed input with no B: where each sequence starts, then where the
---  last ends. Rows past that are padding
---@field lengths? tide.Tensor i32 [sequences]: how many leading tokens of each sequence are real; the rest are padding

---@param name string the function
---@param argument string
---@param x any a tensor with an element for each token
---@param where tide.Sequences
---@return integer # the number of sequences
function sequences.count(name, argument, x, where)
  local offsets, lengths = where.offsets, where.lengths
  local fits = native.is_tensor(x) and x:rank() == (offsets and 1 or 2)
  check.that(fits, name, argument, offsets and "[total] when there are offsets" or "[batch,length]", x)
  check.that(not offsets or offsets:rank() == 1 and #offsets > 0, name, "offsets", "[sequences+1]", offsets)
  local count = offsets and #offsets - 1 or #x
  if lengths and not (lengths:dtype() == "i32" and lengths:rank() == 1 and #lengths == count) then
    check.that(false, name, "lengths", ("i32 [%d], one for each sequence of %s"):format(count, argument), lengths)
  end
  return count
end

---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param where tide.Sequences
---@return tide.Tensor # [sequences,1,width]: each one's last real token, or any token if it has none
function sequences.last_tokens(x, where)
  local offsets, lengths = where.offsets, where.lengths
  if offsets then
    local ends = lengths and offsets:narrow(1, 1, #lengths) + lengths or offsets:narrow(1, 2, #offsets - 1)
    return x:index_select(1, (ends - 1):clamp(0)):unsqueeze(2)
  elseif lengths and x:size(2) > 1 then
    return x:gather(2, (lengths - 1):clamp(0):reshape(#x, 1, 1):expand(#x, 1, x:size(3)))
  end
  return x:narrow(2, -1, 1)
end

---@param x tide.Tensor [B,L,heads * size], or packed [total,heads * size]
---@param size integer
---@return tide.Tensor # [...,heads,size]
function sequences.by_head(x, size)
  local shape = x:shape()
  shape[#shape], shape[#shape + 1] = shape[#shape] / size, size
  return x:reshape(shape)
end

---Advances a model's cache past a chunk, in every row or in none. Until a block has appended the chunk, its own
---`lengths` are the earlier ones.
---@param cache tide.ModelCache
---@param rows integer the chunk's L, or its total
---@param where tide.Sequences
---@return tide.Tensor starts the earlier lengths
---@return tide.Tensor counts how many tokens of each row enter; on the GPU all 0 if the chunk is refused
function sequences.reserve(cache, rows, where)
  local starts, counts = kernels.cache_reserve(cache.lengths, cache.capacity, rows, cache.state_lengths,
    {offsets = where.offsets, lengths = where.lengths, window = cache.window})
  local chunk = {}
  for _, kv_cache in ipairs(cache.kv_caches) do
    kv_cache.lengths, kv_cache.reserved, kv_cache.chunk = starts, counts, chunk
  end
  return starts, counts
end

---@param cache {lengths: tide.Tensor, state_lengths: tide.Tensor?, window: integer?}
---@param capacity integer
---@param kept any the most tokens that stay: one number for all rows, a list or a tensor
function sequences.truncate(cache, capacity, kept)
  local batch = #cache.lengths
  if type(kept) == "table" then
    check.that(#kept == batch, "truncate", "lengths", ("a list of %d, one for each row"):format(batch), kept)
    for row = 1, batch do
      check.integer("truncate", "each of lengths", kept[row], 0)
    end
    kept = native.from_table(kept, "i64", cache.lengths:device())
  elseif not native.is_tensor(kept) then
    kept = kernels.empty(batch, "i64", cache.lengths:device()):fill_(check.integer("truncate", "lengths", kept, 0))
  end
  kept = kept:dtype() == "i64" and kept:clamp(-1, capacity):to("i32") or kept
  kernels.cache_truncate(cache.lengths, capacity, kept, cache.state_lengths, {window = cache.window})
end

return sequences
