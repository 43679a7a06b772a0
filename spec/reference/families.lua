-- Every family in plain Lua, a token at a time, from what its folder holds: the keys of config.json, and the tensors
-- under their stored names as nested lists. So it also checks each family's tables of keys and names.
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

local function add(a, b) return map(a, function(value, i) return value + (b and b[i] or 0) end) end
local function times(a, b) return map(a, function(value, i) return value * (tonumber(b) or b[i]) end) end
local function part(list, index, size, before) -- from 0
  return {unpack(list, (before or 0) + index * size + 1, (before or 0) + (index + 1) * size)}
end
local function product(rows, x) return map(rows, function(row) return dot(row, x) end) end
local function transposed(rows)
  return map(rows[1], function(_, j) return map(rows, function(row) return row[j] end) end)
end
local function extend(list, more)
  for _, value in ipairs(more) do
    list[#list + 1] = value
  end
end
local function sigmoid(x) return 1 / (1 + math.exp(-x)) end
local function silu(x) return x * sigmoid(x) end
local function softplus(x) return math.log(1 + math.exp(x)) end
local function gelu(x) return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x ^ 3))) end

-- `c` is config.json, with no nulls. Gives a list of logits for each of one document's ids.
return function(c, w, ids)
  local kind, eps = c.model_type, c.rms_norm_eps or c.norm_eps or c.layer_norm_epsilon
  local gemma, gemma4, qwen3_5 = kind:find("^gemma"), kind == "gemma4_text", kind:find("^qwen3_5")
  local activation, width = gemma and gelu or silu, c.hidden_size

  local function linear(name, x) return add(product(w[name .. ".weight"], x), w[name .. ".bias"]) end
  local function unit(x) return times(x, 1 / math.sqrt(dot(x, x) / #x + eps)) end
  local function norm(name, x)
    local offset = (kind == "gemma3_text" or qwen3_5 and not name:find("linear_attn")) and 1 or 0
    return times(unit(x), map(w[name .. ".weight"], function(value) return value + offset end))
  end

  local function turned(head, position, rope)
    local size = rope.rope_type == "proportional" and #head or #head * (rope.partial_rotary_factor or 1)
    local base, half, gain = rope.rope_theta or c.rope_theta, size / 2, 1
    return map(head, function(value, i)
      local pair = (i - 1) % half
      local frequency = base ^ (-pair / half)
      if i > size or rope.rope_type == "proportional" and pair >= rope.partial_rotary_factor * half then
        return value
      elseif rope.rope_type == "yarn" then
        local function at(turns)
          return half * math.log(rope.original_max_position_embeddings / turns / 2 / math.pi) / math.log(base)
        end
        local low, high = math.max(math.floor(at(32)), 0), math.min(math.ceil(at(1)), size - 1)
        local slowed = math.min(math.max((pair - low) / (high - low), 0), 1)
        frequency, gain = frequency * (1 - slowed + slowed / rope.factor), 1 + math.log(rope.factor) / 10
      elseif rope.factor then
        frequency = frequency / rope.factor
      end
      local angle = position * frequency
      return gain * (value * math.cos(angle) + (i > half and head[i - half] or -head[i + half]) * math.sin(angle))
    end)
  end

  local function attention(name, x, layer, past, position)
    local type = c.layer_types and c.layer_types[layer]
    local size = type == "full_attention" and c.global_head_dim or c.head_dim
    local rope = c.rope_parameters and (c.rope_parameters[type] or c.rope_parameters) or c.rope_scaling or {}
    local function prepared(head, which)
      local norm_name = name .. which .. (kind == "lfm2" and "_layernorm" or "_norm")
      head = w[norm_name .. ".weight"] and norm(norm_name, head) or head
      return c.no_rope_layers and c.no_rope_layers[layer] == 0 and head or turned(head, position, rope)
    end
    if w[name .. "k_proj.weight"] then
      local k, now = linear(name .. "k_proj", x), {}
      local v = w[name .. "v_proj.weight"] and linear(name .. "v_proj", x) or k
      for head = 0, #k / size - 1 do
        local value = part(v, head, size)
        now[head + 1] = {k = prepared(part(k, head, size), "k"), v = gemma4 and unit(value) or value}
      end
      past[#past + 1] = now
    end
    local queries, heads, joined = linear(name .. "q_proj", x), c.num_attention_heads, {}
    local scale = gemma4 and 1 or (c.query_pre_attn_scalar or size) ^ -0.5
    for head = 0, heads - 1 do
      local q, sum = prepared(part(queries, qwen3_5 and 2 * head or head, size), "q"), nil
      local total = w[name .. "sinks"] and math.exp(w[name .. "sinks"][head + 1]) or 0
      for at = math.max(#past - (type ~= "full_attention" and c.sliding_window or #past) + 1, 1), #past do
        local own = past[at][math.floor(head * #past[at] / heads) + 1]
        local weight = math.exp(scale * dot(q, own.k))
        total, sum = total + weight, add(times(own.v, weight), sum)
      end
      extend(joined, times(times(sum, 1 / total), qwen3_5 and map(part(queries, 2 * head + 1, size), sigmoid) or 1))
    end
    return linear(name .. (kind == "lfm2" and "out_proj" or "o_proj"), joined)
  end

  local function convolved(name, x, past)
    past[#past + 1] = x
    return add(map(w[name .. ".weight"], function(filter, channel)
      local taps = filter[1]
      return dot(taps, map(taps, function(_, tap) return (past[#past - #taps + tap] or {})[channel] or 0 end))
    end), w[name .. ".bias"])
  end

  -- A head's state is a list of its value columns. With `beta` it follows the delta rule.
  local function recur(past, head, q, k, v, decay, beta)
    past["state" .. head] = map(v, function(value, j)
      local column = times((past["state" .. head] or {})[j] or times(k, 0), math.exp(decay))
      return add(column, times(k, beta and beta * (value - dot(column, k)) or value))
    end)
    return product(past["state" .. head], q)
  end

  local function delta(name, x, past)
    local size, value_size, key_heads = c.linear_key_head_dim, c.linear_value_head_dim, c.linear_num_key_heads
    local qkv, joined = map(convolved(name .. "conv1d", linear(name .. "in_proj_qkv", x), past), silu), {}
    local gate, betas = linear(name .. "in_proj_z", x), linear(name .. "in_proj_b", x)
    local steps = linear(name .. "in_proj_a", x)
    for head, step in ipairs(add(steps, w[name .. "dt_bias"])) do
      local group = math.floor((head - 1) * key_heads / #steps)
      local q, k = part(qkv, group, size), part(qkv, key_heads + group, size)
      local y = recur(past, head, times(q, (size * (dot(q, q) + 1e-6)) ^ -0.5), times(k, (dot(k, k) + 1e-6) ^ -0.5),
        part(qkv, head - 1, value_size, 2 * key_heads * size), -math.exp(w[name .. "A_log"][head]) * softplus(step),
        sigmoid(betas[head]))
      extend(joined, times(norm(name .. "norm", y), map(part(gate, head - 1, value_size), silu)))
    end
    return linear(name .. "out_proj", joined)
  end

  local function mamba(name, x, past)
    local all, inner, keys = linear(name .. "in_proj", x), c.num_heads * c.head_dim, c.n_groups * c.state_size
    local mixed, joined = map(convolved(name .. "conv1d", part(all, 0, inner + 2 * keys, inner), past), silu), {}
    local limits = c.time_step_limit or {0, math.huge}
    for head, raw in ipairs(add(part(all, 0, c.num_heads, 2 * inner + 2 * keys), w[name .. "dt_bias"])) do
      local step, v = math.min(math.max(softplus(raw), limits[1]), limits[2]), part(mixed, head - 1, c.head_dim)
      local group = math.floor((head - 1) * c.n_groups / c.num_heads)
      local q, k = part(mixed, group, c.state_size, inner + keys), part(mixed, group, c.state_size, inner)
      local y = recur(past, head, q, k, times(v, step), -step * math.exp(w[name .. "A_log"][head]))
      extend(joined, add(y, times(v, w[name .. "D"][head])))
    end
    local gated, groups, units = times(joined, map(part(all, 0, inner), silu)), c.grouped_norm and c.n_groups or 1, {}
    for group = 0, groups - 1 do
      extend(units, unit(part(gated, group, inner / groups)))
    end
    return linear(name .. "out_proj", times(units, w[name .. "norm.weight"]))
  end

  local function short_conv(name, x, past)
    local all = linear(name .. "in_proj", x)
    local y = convolved(name .. "conv", times(part(all, 0, width), part(all, 2, width)), past)
    return linear(name .. "out_proj", times(part(all, 1, width), y))
  end

  local function mlp(name, x)
    local gate, up, down = unpack(kind == "lfm2" and {"w1", "w3", "w2"} or {"gate_proj", "up_proj", "down_proj"})
    return linear(name .. down, times(map(linear(name .. gate, x), activation), linear(name .. up, x)))
  end

  local function expert(name, number, x)
    local gate_up, down = w[name .. "gate_up_proj"], w[name .. "down_proj"]
    if not gate_up then
      return mlp(name .. number - 1 .. ".", x)
    elseif kind ~= "gpt_oss" then
      local both = product(gate_up[number], x)
      return product(down[number], times(map(part(both, 0, #both / 2), activation), part(both, 1, #both / 2)))
    end
    local both = add(product(transposed(gate_up[number]), x), w[name .. "gate_up_proj_bias"][number])
    return add(product(transposed(down[number]), map(down[number], function(_, i)
      local gate = math.min(both[2 * i - 1], 7)
      return gate * sigmoid(1.702 * gate) * (math.min(math.max(both[2 * i], -7), 7) + 1)
    end)), w[name .. "down_proj_bias"][number])
  end

  local function mixture(name, logits, x, scales)
    local order, odds = map(logits, function(_, i) return i end), map(logits, math.exp)
    table.sort(order, function(a, b) return logits[a] > logits[b] end)
    local chosen, total, sum = part(order, 0, c.num_experts_per_tok or c.top_k_experts), 0, nil
    for _, number in ipairs(c.norm_topk_prob == false and order or chosen) do
      total = total + odds[number]
    end
    for _, number in ipairs(chosen) do
      sum = add(times(expert(name, number, x), odds[number] / total * (scales and scales[number] or 1)), sum)
    end
    return sum
  end

  local function feed_forward(name, x)
    local router = w[name .. "gate.weight"] and "gate" or w[name .. "router.weight"] and "router"
    local y = router and mixture(name .. "experts.", linear(name .. router, x), x) or mlp(name, x)
    return add(y, w[name .. "shared_expert_gate.weight"]
      and times(mlp(name .. "shared_expert.", x), sigmoid(linear(name .. "shared_expert_gate", x)[1])))
  end

  local function gemma_rest(name, x, layer, id, embedded)
    local y = mlp(name .. "mlp.", norm(name .. "pre_feedforward_layernorm", x))
    if c.enable_moe_block then
      local logits = linear(name .. "router.proj", times(times(unit(x), w[name .. "router.scale"]), width ^ -0.5))
      local mixed = mixture(name .. "experts.", logits, norm(name .. "pre_feedforward_layernorm_2", x),
        w[name .. "router.per_expert_scale"])
      y = add(norm(name .. "post_feedforward_layernorm_1", y), norm(name .. "post_feedforward_layernorm_2", mixed))
    end
    x = add(x, norm(name .. "post_feedforward_layernorm", y))
    local size = c.hidden_size_per_layer_input or 0
    if size > 0 then
      local projected = times(part(linear("model.per_layer_model_projection", embedded), layer - 1, size), width ^ -0.5)
      local own = add(times(part(w["model.embed_tokens_per_layer.weight"][id + 1], layer - 1, size), size ^ 0.5),
        norm("model.per_layer_projection_norm", projected))
      y = times(map(linear(name .. "per_layer_input_gate", x), activation), times(own, 2 ^ -0.5))
      x = add(x, norm(name .. "post_per_layer_input_norm", linear(name .. "per_layer_projection", y)))
    end
    return gemma4 and times(x, w[name .. "layer_scalar"][1]) or x
  end

  local pasts, last_of_type = {}, {}
  local tokens = kind == "mamba2" and "backbone.embeddings" or "model.embed_tokens"
  local final = ({mamba2 = "backbone.norm_f", lfm2 = "model.embedding_norm"})[kind] or "model.norm"
  return map(ids, function(id, at)
    local embedded = times(w[tokens .. ".weight"][id + 1], gemma and width ^ 0.5 or 1)
    local x = embedded
    for layer = 1, c.num_hidden_layers do
      local name, type = ("model.layers.%d."):format(layer - 1), c.layer_types and c.layer_types[layer] or ""
      local shares = layer > c.num_hidden_layers - (c.num_kv_shared_layers or 0)
      local past = pasts[layer] or shares and last_of_type[type] or {}
      pasts[layer], last_of_type[type] = past, past
      if kind == "mamba2" then
        name = name:gsub("^model", "backbone")
        x = add(x, mamba(name .. "mixer.", norm(name .. "norm", x), past))
      else
        local y = norm(name .. (kind == "lfm2" and "operator_norm" or "input_layernorm"), x)
        y = type == "conv" and short_conv(name .. "conv.", y, past)
          or type == "linear_attention" and delta(name .. "linear_attn.", y, past)
          or attention(name .. "self_attn.", y, layer, past, at - 1)
        x = add(x, gemma and norm(name .. "post_attention_layernorm", y) or y)
        x = gemma and gemma_rest(name, x, layer, id, embedded)
          or kind == "lfm2" and add(x, mlp(name .. "feed_forward.", norm(name .. "ffn_norm", x)))
          or add(x, feed_forward(name .. "mlp.", norm(name .. "post_attention_layernorm", x)))
      end
    end
    local cap = c.final_logit_softcapping
    return map(linear(c.tie_word_embeddings and tokens or "lm_head", norm(final, x)), function(logit)
      return cap and cap * math.tanh(logit / cap) or logit
    end)
  end)
end
