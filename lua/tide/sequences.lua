-- Where sequences lie in a tensor, as the options of ops, layers and models say it. The kernels' side of this is
-- kernels/common/sequences.h, which checks the values.
local check = require "tide.check"
local native = require "tide.native"

local sequences = {}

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

---The lengths that a cache is truncated to.
---@param value any one for all, a list or a tensor
---@param current tide.Tensor i32 [B]
---@return tide.Tensor
function sequences.lengths_like(value, current)
  if native.is_tensor(value) then
    return value:dtype() == "i64" and value:clamp(-1, 2 ^ 31 - 1):to("i32") or value
  end
  local lengths = native.kernels.empty({#current}, "i32", current:device())
  if type(value) ~= "table" then
    return lengths:fill_(math.min(check.integer("truncate", "lengths", value, 0), 2 ^ 31 - 1))
  end
  check.list("truncate", "lengths", value)
  check.that(#value == #current, "truncate", "lengths", ("a list of %d, one for each row"):format(#current), value)
  for row, length in ipairs(value) do
    lengths[row]:fill_(math.min(check.integer("truncate", "each of lengths", length, 0), 2 ^ 31 - 1))
  end
  return lengths
end

return sequences
