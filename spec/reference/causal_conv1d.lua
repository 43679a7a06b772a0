-- Causal conv1d by its definition: each sequence is laid after its state, and a filter slides along it.
local array = require "spec.reference.array"

-- x is [B,L,C] or [total,C]. Each span is {first, count}, in tokens of all rows from 0; tokens in none give 0.
-- Gives y and the final state.
return function(x, weight, bias, state, spans, silu)
  local channels, width = unpack(weight.shape)
  local function zero()
    return 0
  end
  local y, final = array.build(x.shape, zero), array.build({#spans, width - 1, channels}, zero)
  for s, span in ipairs(spans) do
    local first, count = unpack(span)
    for c = 1, channels do
      local line = {}
      for i = 1, width - 1 do
        line[i] = state and array.get(state, {s, i, c}) or 0
      end
      for t = 0, count - 1 do
        local at, sum = (first + t) * channels + c, bias and bias.data[c] or 0
        line[#line + 1] = x.data[at]
        for k = 1, width do
          sum = sum + weight.data[(c - 1) * width + k] * line[t + k]
        end
        y.data[at] = silu and sum / (1 + math.exp(-sum)) or sum
      end
      for i = 1, width - 1 do
        final.data[((s - 1) * (width - 1) + i - 1) * channels + c] = line[count + i]
      end
    end
  end
  return y, final
end
