-- Linear attention as a sum over pairs of tokens, with no recurrence. Packed input and batches are both taken as a
-- run of tokens, cut at `offsets`.
local array = require "spec.reference.array"

-- Options: scale, normalize, eps, and offsets as a list. The decay and the state may be nil.
return function(q, k, v, decay, state, options)
  local rank = #v.shape
  local groups, size, heads, width = q.shape[rank - 1], q.shape[rank], v.shape[rank - 1], v.shape[rank]
  local scale, columns, offsets = options.scale or 1, width + (options.normalize and 1 or 0), options.offsets or {}
  for batch = 0, options.offsets and -1 or v.shape[1] do
    offsets[batch + 1] = batch * v.shape[2]
  end

  -- Element (i, j) of a head's state after token `last`. Tokens count from 0.
  local function remembered(sequence, head, last, i, j)
    local sum, exponent, group = 0, 0, math.floor((head - 1) * groups / heads)
    for token = last, offsets[sequence], -1 do
      local value = j > width and 1 or v.data[(token * heads + head - 1) * width + j]
      sum = sum + math.exp(exponent) * k.data[(token * groups + group) * size + i] * value
      exponent = exponent + (decay and decay.data[token * heads + head] or 0)
    end
    return sum + (state and math.exp(exponent) * array.get(state, {sequence, head, i, j}) or 0)
  end

  local out = array.build(v.shape, function(at)
    local token, head = at[rank - 2] - 1 + (rank == 4 and (at[1] - 1) * v.shape[2] or 0), at[rank - 1]
    local sequence, group = 1, math.floor((head - 1) * groups / heads)
    while offsets[sequence + 1] and offsets[sequence + 1] <= token do
      sequence = sequence + 1
    end
    if sequence == #offsets then
      return 0
    end
    local function read(j)
      local sum = 0
      for i = 1, size do
        sum = sum + scale * q.data[(token * groups + group) * size + i] * remembered(sequence, head, token, i, j)
      end
      return sum
    end
    return read(at[rank]) / (options.normalize and read(columns) + (options.eps or 1e-6) or 1)
  end)
  return out, array.build({#offsets - 1, heads, size, columns}, function(at)
    return remembered(at[1], at[2], offsets[at[1] + 1] - 1, at[3], at[4])
  end)
end
