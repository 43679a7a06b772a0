-- Attention from separate tensor ops, with the whole score matrix in the inputs' dtype. In f64 it is a reference for
-- sizes that Lua is too slow for; in other dtypes its error is what the fused kernels are measured against.
local array = require "spec.reference.array"
local layers = require "spec.reference.layers"
local tide = require "tide"

local function tensor(a, dtype)
  return tide.tensor(a.data, {dtype = dtype or a.dtype}):reshape(a.shape)
end

-- Each row's sequence, place and count of used rows, as three tensors of the given shape.
local function rows_of(x, offsets, lengths, shape)
  local results = {}
  for i = 1, 3 do
    results[i] = tensor(array.build({x:size(1), x:size(2)}, function(at)
      return (select(i, layers.locate(at[1], at[2], x:size(2), offsets, lengths)))
    end), "i64"):reshape(shape)
  end
  return unpack(results)
end

-- The options' tensors are arrays, as for layers.attention, but for `kept` and `sinks`. Gives the output, the
-- log-sum-exp and the weights.
return function(q, k, v, bias, o, kept, sinks)
  local batch, heads = q:size(1), q:size(3)
  local sequence, query, queries = rows_of(q, o.q_offsets, o.q_lengths, {batch, 1, -1, 1})
  local key_sequence, key, keys = rows_of(k, o.k_offsets, o.k_lengths, {batch, 1, 1, -1})
  local ahead = key - query - (o.align == "top_left" and 0 or keys - queries)
  local left, right = unpack(o.window or {-1, -1})
  right = o.causal and 0 or right
  local seen = sequence:eq(key_sequence) * query:lt(queries) * key:lt(keys) * (o.mask and tensor(o.mask) or 1)
  seen = (seen * (left < 0 and 1 or ahead:ge(-left)) * (right < 0 and 1 or ahead:le(right))):ne(0)

  local function by_head(x)
    return x:transpose(2, 3):index_select(2, tide.arange(heads):floor_divide(heads / x:size(3)))
  end
  local scores = q:transpose(2, 3):matmul(by_head(k):transpose()) * (o.scale or q:size(4) ^ -0.5)
  scores = o.softcap and (scores / o.softcap):tanh() * o.softcap or scores
  if o.alibi then
    local slopes = tensor(o.alibi, "f32"):to("f64"):reshape {-1, heads}
    slopes = slopes[(sequence - 1):clamp(0, #slopes - 1):reshape {batch, -1}]:transpose(2, 3):unsqueeze(4)
    scores = scores - (slopes * ahead:abs()):to(q:dtype())
  end
  scores = scores + (bias or 0)
  if sinks then -- one more key, which every used query sees
    local column = {batch, heads, q:size(2), 1}
    seen = tide.cat({seen:expand(scores:shape()), query:lt(queries):expand(column)}, -1)
    scores = tide.cat({scores, sinks:reshape {heads, 1, 1}:expand(column)}, -1)
  end
  local sees = seen:any(-1, {keepdim = true})
  scores = seen:where(scores, sees:where(-math.huge, 0):to(q:dtype()))
  local weights = scores:softmax():narrow(-1, 1, k:size(2)) * sees * (kept or 1) / (1 - (o.dropout or 0))
  local lse = sees:where(scores:logsumexp(-1, {keepdim = true}), -math.huge):squeeze(-1)
  return weights:matmul(by_head(v)):transpose(2, 3), lse, weights
end
