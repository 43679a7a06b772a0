-- The gated delta rule, token by token. Packed input and batches are both taken as a run of tokens, cut at `offsets`.
local array = require "spec.reference.array"

-- Options: scale, unit, offsets as a list, and `plain` for no correction. beta, the decay and the state may be nil.
return function(q, k, v, beta, decay, state, options)
  local rank = #v.shape
  local groups, size, heads, width = q.shape[rank - 1], q.shape[rank], v.shape[rank - 1], v.shape[rank]
  local offsets = options.offsets or {}
  for batch = 0, options.offsets and -1 or v.shape[1] do
    offsets[batch + 1] = batch * v.shape[2]
  end
  local out = array.build(v.shape, function() return 0 end)
  local final = array.build({#offsets - 1, heads, size, width}, function(at)
    return state and array.get(state, at) or 0
  end)

  local function vector(x, token, head)
    local first = (token * groups + math.floor(head * groups / heads)) * size
    local values = {unpack(x.data, first + 1, first + size)}
    local length = options.unit and math.sqrt(array.sum(values, function(value) return value ^ 2 end) + 1e-6) or 1
    for i = 1, size do
      values[i] = values[i] / length
    end
    return values
  end

  -- Each column of a state changes on its own. Tokens and heads count from 0.
  local function step(sequence, token, head)
    local query, key, at = vector(q, token, head), vector(k, token, head), token * heads + head
    for j = 1, width do
      local first, known, sum = ((sequence - 1) * heads + head) * size * width - width + j, 0, 0
      for i = 1, size do
        local rate = not decay and 0 or #decay.shape == rank and decay.data[at * size + i] or decay.data[at + 1]
        final.data[first + i * width] = math.exp(rate) * final.data[first + i * width]
        known = known + key[i] * final.data[first + i * width]
      end
      local change = (beta and beta.data[at + 1] or 1) * (v.data[at * width + j] - (options.plain and 0 or known))
      for i = 1, size do
        final.data[first + i * width] = final.data[first + i * width] + key[i] * change
        sum = sum + query[i] * final.data[first + i * width]
      end
      out.data[at * width + j] = (options.scale or 1) * sum
    end
  end

  for sequence = 1, #offsets - 1 do
    for token = offsets[sequence], offsets[sequence + 1] - 1 do
      for head = 0, heads - 1 do
        step(sequence, token, head)
      end
    end
  end
  return out, final
end
