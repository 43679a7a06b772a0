-- The models in plain Lua, a token at a time. Each takes a config, weights by name as nested lists, and one document's
-- ids, and gives a list of logits for each token.
local models = {}

local function map(list, f)
  local result = {}
  for i, value in ipairs(list) do
    result[i] = f(value, i)
  end
  return result
end

local function dot(a, b)
  local sum = 0
  for i, value in ipairs(a) do
    sum = sum + value * b[i]
  end
  return sum
end

local function add(a, b)
  return map(a, function(value, i) return value + (b and b[i] or 0) end)
end

local function part(list, before, count)
  return {unpack(list, before + 1, before + count)}
end

local function silu(x)
  return x / (1 + math.exp(-x))
end

local function gelu(x)
  return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x ^ 3)))
end

local function linear(w, name, x)
  return add(map(w[name .. ".weight"], function(row) return dot(row, x) end), w[name .. ".bias"])
end

local function norm(c, w, name, x, centred)
  local mean = centred and dot(x, map(x, function() return 1 / #x end)) or 0
  x = map(x, function(value) return value - mean end)
  local scale = 1 / math.sqrt(dot(x, x) / #x + c.eps)
  return add(map(x, function(value, i) return value * scale * w[name .. ".weight"][i] end), w[name .. ".bias"])
end

local function frequency(c, pair, size)
  local plain, scaling = c.rope_base ^ (-2 * pair / size), c.rope_scaling
  local wavelength = 2 * math.pi / plain
  if not scaling or scaling.kind == "llama3" and wavelength < scaling.original_context / scaling.high_turns then
    return plain
  elseif scaling.kind == "linear" or wavelength > scaling.original_context / scaling.low_turns then
    return plain / scaling.factor
  end
  local blend = (scaling.original_context / wavelength - scaling.low_turns) / (scaling.high_turns - scaling.low_turns)
  return blend * plain + (1 - blend) * plain / scaling.factor
end

local function turned(c, head, position)
  local half = #head / 2
  return c.rope_base and map(head, function(value, i)
    local angle = position * frequency(c, (i - 1) % half, #head)
    return value * math.cos(angle) + (i > half and head[i - half] or -head[i + half]) * math.sin(angle)
  end) or head
end

local function attention(c, w, name, x, past)
  local size, kv_heads, joined = c.head_size or c.width / c.heads, c.kv_heads or c.heads, {}
  past[#past + 1] = linear(w, name .. ".qkv", x)
  for head = 0, c.heads - 1 do
    local q, group = turned(c, part(past[#past], head * size, size), #past - 1), math.floor(head * kv_heads / c.heads)
    local total, sum = 0, nil
    for at = math.max(#past - (c.window or #past) + 1, 1), #past do
      local weight = math.exp(dot(q, turned(c, part(past[at], (c.heads + group) * size, size), at - 1)) / size ^ 0.5)
      local v = part(past[at], (c.heads + kv_heads + group) * size, size)
      total, sum = total + weight, add(map(v, function(value) return value * weight end), sum)
    end
    for i = 1, size do
      joined[head * size + i] = sum[i] / total
    end
  end
  return linear(w, name .. ".out", joined)
end

local function gpt_block(c, w, name, x, past)
  x = add(x, attention(c, w, name .. "attention", norm(c, w, name .. "attention_norm", x, true), past))
  local hidden = map(linear(w, name .. "mlp.up", norm(c, w, name .. "mlp_norm", x, true)), gelu)
  return add(x, linear(w, name .. "mlp.down", hidden))
end

local function llama_block(c, w, name, x, past)
  x = add(x, attention(c, w, name .. "attention", norm(c, w, name .. "attention_norm", x), past))
  local both = linear(w, name .. "gate_up", norm(c, w, name .. "mlp_norm", x))
  local hidden = map(part(both, 0, c.hidden), function(gate, i) return silu(gate) * both[c.hidden + i] end)
  return add(x, linear(w, name .. "down", hidden))
end

local function mamba_block(c, w, name, x, past)
  local heads, keys, normed = c.expand * c.heads, c.groups * c.state_size, norm(c, w, name .. "norm", x)
  local inner, now = heads * c.head_size, {projected = linear(w, name .. "gate_qkv", normed)}
  past[#past + 1] = now
  now.qkv = map(w[name .. "conv.weight"], function(taps, channel)
    return silu(w[name .. "conv.bias"][channel] + dot(taps, map(taps, function(_, tap)
      local token = past[#past - #taps + tap]
      return token and token.projected[inner + channel] or 0
    end)))
  end)
  now.step = map(add(linear(w, name .. "step", normed), w[name .. "step_bias"]), function(raw)
    return math.log(1 + math.exp(raw))
  end)
  local y = map(part(now.projected, 0, inner), function(gate, i)
    local head = math.ceil(i / c.head_size)
    local first, kept = math.floor((head - 1) * c.groups / heads) * c.state_size, 1
    local sum = w[name .. "skip"][head][1] * now.qkv[2 * keys + i]
    for at = #past, 1, -1 do
      local qkv, step = past[at].qkv, past[at].step[head]
      local match = dot(part(now.qkv, first, c.state_size), part(qkv, keys + first, c.state_size))
      sum = sum + kept * step * match * qkv[2 * keys + i]
      kept = kept * math.exp(-step * math.exp(w[name .. "log_rate"][head]))
    end
    return sum * silu(gate)
  end)
  return add(x, linear(w, name .. "out", norm(c, w, name .. "gated_norm", y)))
end

local function decoder(block_at, learned_positions)
  return function(c, w, ids)
    local pasts = {}
    return map(ids, function(id, at)
      local x = add(w["tokens.weight"][id + 1], learned_positions and w["positions.weight"][at])
      for i = 1, c.layers do
        pasts[i] = pasts[i] or {}
        x = block_at(c, i)(c, w, "blocks." .. i .. ".", x, pasts[i])
      end
      return linear(w, c.tied and "tokens" or "output", norm(c, w, "norm", x, learned_positions))
    end)
  end
end

models.GPT = decoder(function() return gpt_block end, true)
models.Llama = decoder(function() return llama_block end)
models.Hybrid = decoder(function(c, i) return i % c.attention_every == 0 and llama_block or mamba_block end)

return models
