-- The fused ops, from their definitions. Dropout is given as a mask of ones and zeros.
local array = require "spec.reference.array"

local get, sum = array.get, array.sum
local layers = {}

function layers.logsumexp(line)
  local most = -math.huge
  for _, value in ipairs(line) do
    most = math.max(most, value)
  end
  return most == -math.huge and most or most + math.log(sum(line, function(value)
    return math.exp(value - most)
  end))
end

function layers.matmul(a, b)
  local shape = array.broadcast {{unpack(a.shape, 1, #a.shape - 2)}, {unpack(b.shape, 1, #b.shape - 2)}}
  local rank = #shape + 2
  shape[rank - 1], shape[rank] = a.shape[#a.shape - 1], b.shape[#b.shape]
  return array.build(shape, function(at)
    local total = 0
    for k = 1, a.shape[#a.shape] do
      total = total + get(a, array.with(at, rank, k)) * get(b, array.with(at, rank - 1, k))
    end
    return total
  end)
end

local function plus(a, b)
  return a + b
end

local function dropped(x, kept, options)
  return array.map(function(value, keep)
    return value * keep / (1 - (options.dropout or 0))
  end, x, kept or 1)
end

-- Row i of the result, counted from 0 through its leading dimensions, is row source(i) of x, or zeros for -1.
local function moved_rows(x, leading, source)
  local width, data = x.shape[#x.shape], {}
  for flat = 0, array.count(leading) * width - 1 do
    local row = source(math.floor(flat / width))
    data[flat + 1] = row < 0 and 0 or x.data[row * width + flat % width + 1]
  end
  return {shape = array.with(leading, #leading + 1, width), data = data}
end

local function norm(total, weight, bias, options)
  local width = total.shape[#total.shape]
  local normed = array.along(total, #total.shape, width, function(line)
    local mean = options.kind == "rms" and 0 or sum(line) / width
    local variance = sum(line, function(value)
      return (value - mean) ^ 2
    end) / width
    for i, value in ipairs(line) do
      line[i] = (value - mean) / math.sqrt(variance + (options.eps or 1e-5))
    end
    return line
  end)
  return array.map(function(value, scale, shift)
    return value * scale + shift
  end, normed, weight or 1, bias or 0)
end

function layers.add_norm(x, weight, bias, residual, options)
  local rows, inputs, outputs = options.row_scale or 1, options.input_rows, options.output_rows
  if type(rows) == "table" then
    rows = {shape = array.with(rows.shape, #rows.shape + 1, 1), data = rows.data}
  end
  x = dropped(array.map(function(value, row_scale, column_scale)
    return value * row_scale * column_scale
  end, x, rows, options.column_scale or 1), options.kept, options)
  x = inputs and moved_rows(x, inputs.shape, function(row)
    return inputs.data[row + 1]
  end) or x
  local total = array.map(plus, x, residual or 0)
  local y, sources = norm(total, weight, bias, options), {}
  for i, row in ipairs(outputs and outputs.data or {}) do
    sources[row] = i - 1
  end
  return outputs and moved_rows(y, {options.output_count}, function(row)
    return sources[row] or -1
  end) or y, total
end

function layers.parallel_add_norm(x1, x2, weight1, weight2, options)
  local both = array.map(plus, dropped(x1, options.kept1, options), x2 and dropped(x2, options.kept2, options) or 0)
  local total = array.map(plus, both, options.residual or 0)
  local y1 = norm(total, weight1, options.bias1, options)
  return y1, weight2 and norm(total, weight2, options.bias2, options) or y1, total
end

function layers.cross_entropy(logits, targets, options)
  local rank, counted, smoothing, cap = #logits.shape, 0, options.label_smoothing or 0, options.softcap
  logits = array.map(function(logit) return cap and cap * math.tanh(logit / cap) or logit end, logits)
  local means = array.reduce(logits, rank, function(row) return sum(row) / #row end)
  local normalizers = array.reduce(logits, rank, layers.logsumexp)
  local losses = array.build(targets.shape, function(at)
    local target = get(targets, at)
    if target == (options.ignore or -100) then
      return 0
    end
    counted = counted + 1
    local chosen = get(logits, array.with(at, rank, target + 1))
    return get(normalizers, at) - (smoothing > 0 and (1 - smoothing) * chosen + smoothing * get(means, at) or chosen)
  end)
  if options.reduction == "none" then
    return losses
  end
  return {shape = {}, data = {sum(losses.data) / (options.reduction == "sum" and 1 or math.max(counted, 1))}}
end

-- Where one side's row lies: its sequence, its place in it from 0, and how many of the sequence's rows are used.
function layers.locate(batch, row, rows, offsets, lengths)
  local sequence, start, size = batch, 0, rows
  if offsets then
    sequence, size = #offsets.data, 0
    for i = 1, #offsets.data - 1 do
      if row > offsets.data[i] and row <= offsets.data[i + 1] then
        sequence, start, size = i, offsets.data[i], offsets.data[i + 1] - offsets.data[i]
      end
    end
  end
  return sequence, row - 1 - start, lengths and lengths.data[sequence] or size
end

local function attention_score(q, k, o, b, h, i, j)
  local sequence, query, queries = layers.locate(b, i, q.shape[2], o.q_offsets or o.offsets, o.q_lengths)
  local key_sequence, key, keys = layers.locate(b, j, k.shape[2], o.k_offsets or o.offsets, o.k_lengths)
  local ahead = key - query - (o.align == "top_left" and 0 or keys - queries)
  local left, right = unpack(o.window or {-1, -1})
  local unrelated = sequence ~= key_sequence or query >= queries or key >= keys
  local out_of_reach = o.causal and ahead > 0 or left >= 0 and -ahead > left or right >= 0 and ahead > right
  if unrelated or out_of_reach or o.mask and get(o.mask, {b, h, i, j}) == 0 then
    return -math.huge
  end
  local score, kv_head = 0, math.ceil(h / (q.shape[3] / k.shape[3]))
  for d = 1, q.shape[4] do
    score = score + get(q, {b, i, h, d}) * get(k, {b, j, kv_head, d})
  end
  score = score * (o.scale or q.shape[4] ^ -0.5)
  score = o.softcap and o.softcap * math.tanh(score / o.softcap) or score
  return score + get(o.bias or 0, {b, h, i, j}) - get(o.alibi or 0, {sequence, h}) * math.abs(ahead)
end

-- Packed input is one batch entry here too. Gives the output and the log-sum-exp.
function layers.attention(q, k, v, o)
  local scores = array.build({q.shape[1], q.shape[3], q.shape[2], k.shape[2]}, function(at)
    return attention_score(q, k, o, unpack(at))
  end)
  local lse = array.reduce(scores, 4, layers.logsumexp)
  lse = o.sinks and array.build(lse.shape, function(at)
    local _, query, queries = layers.locate(at[1], at[3], q.shape[2], o.q_offsets or o.offsets, o.q_lengths)
    return query < queries and layers.logsumexp {get(lse, at), o.sinks.data[at[2]]} or -math.huge
  end) or lse
  return array.build({q.shape[1], q.shape[2], q.shape[3], v.shape[4]}, function(at)
    local b, i, h, d = unpack(at)
    local total = 0
    for j = 1, k.shape[2] do
      local score = get(scores, {b, h, i, j})
      if score > -math.huge then
        local weight = math.exp(score - get(lse, {b, h, i})) * get(o.kept or 1, {b, h, i, j}) / (1 - (o.dropout or 0))
        total = total + weight * get(v, {b, j, math.ceil(h / (q.shape[3] / k.shape[3])), d})
      end
    end
    return total
  end), lse
end

return layers
