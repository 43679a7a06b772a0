local array = require "spec.reference.array"
local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

local maybe, pick, fails, on_both, on_gpu = support.maybe, support.pick, support.fails, support.on_both, support.on_gpu

local i32 = support.i32

-- What the functions read, as Lua lists and as tensors on each device.
local function random_tables(sequences, heads, keys)
  local lists = {prefix = {}, documents = {}, slopes = {}, buckets = {}}
  for b = 1, sequences do
    lists.prefix[b], lists.documents[b] = math.random(0, keys), {0}
    for j = 2, keys do
      lists.documents[b][j] = lists.documents[b][j - 1] + (math.random() < 2 / keys and 1 or 0)
    end
  end
  for h = 1, heads do
    lists.slopes[h], lists.buckets[h] = math.random(8) / 2 ^ math.ceil(math.log(keys, 2) + 2), {}
    for i = 1, 7 do
      lists.buckets[h][i] = math.random(-16, 16) / 8
    end
  end
  return lists, function(device)
    local function made(name, dtype)
      return tide.tensor(lists[name], {dtype = dtype, device = device})
    end
    return {
      prefix = made("prefix", "i64"), documents = made("documents", "i32"), slopes = made("slopes", "f32"),
      buckets = made("buckets", "bf16"),
    }
  end
end

-- Each is written twice: to be traced, over tensors, and in plain Lua, over lists.
local VISIBLE = {
  prefix = {
    function(t, b, _, i, j) return j:lt(t.prefix[b]):logical_or(j:le(i)) end,
    function(t, b, _, i, j) return j < t.prefix[b + 1] or j <= i end,
  },
  documents = {
    function(t, b, _, i, j) return t.documents[{b, i:clamp(0)}]:eq(t.documents[b][j]) end,
    function(t, b, _, i, j) return t.documents[b + 1][math.max(i, 0) + 1] == t.documents[b + 1][j + 1] end,
  },
  stripes = { -- by head, with gaps of whole tiles, and with queries that see nothing
    function(_, _, h, i, j) return ((j:floor_divide(300) + h) % 3):eq(0):logical_and(((i - 2) % 700):lt(300)) end,
    function(_, _, h, i, j) return (math.floor(j / 300) + h) % 3 == 0 and (i - 2) % 700 < 300 end,
  },
  band = { -- in reals, which interval arithmetic leaves open
    function(_, _, _, i, j) return (j - i * 0.5):abs():lt(i / 4 + 1.1) end,
    function(_, _, _, i, j) return math.abs(j - i * 0.5) < i / 4 + 1.1 end,
  },
}

local SCORE = {
  relative = {
    function(t, s, _, h, i, j) return s + t.slopes[h] * (j - i) - (i - j) * t.slopes[h] / 2 end,
    function(t, s, _, h, i, j) return s + 1.5 * t.slopes[h + 1] * (j - i) end,
  },
  buckets = {
    function(t, s, _, h, i, j) return s + t.buckets[h][(i - j):clamp(-3, 3) + 3] end,
    function(t, s, _, h, i, j) return s + t.buckets[h + 1][math.min(math.max(i - j, -3), 3) + 4] end,
  },
  curved = {
    function(_, s, b, _, _, j) return tide.where((j % 2):eq(0), (s / 2):tanh() * (b + 2), s:sin()) end,
    function(_, s, b, _, _, j) return j % 2 == 0 and math.tanh(s / 2) * (b + 2) or math.sin(s) end,
  },
}

local function bound(pair, which, tables)
  return pair and function(...)
    return pair[which](tables, ...)
  end
end

local with_gradients = support.attention_results

local function random_offsets(rows)
  local cuts = {0, math.random(0, rows), math.random(0, rows), pick {rows, math.random(0, rows)}}
  table.sort(cuts)
  return {shape = {4}, data = cuts, dtype = "i32"}
end

-- The op, with options whose tensors are arrays. Packed input has one batch entry here.
local function attender(o, score, visible, tensors_on)
  return function(q, k, v, bias)
    local tensors = tensors_on(q:device())
    local options = {bias = bias, return_lse = true}
    options.score, options.visible = bound(score, 1, tensors), bound(visible, 1, tensors)
    for name, value in pairs(o) do
      local is_array = type(value) == "table" and value.data
      options[name] = is_array and support.to_tensor(value, "f64"):to(q:device()) or value
    end
    if not o.q_offsets then
      return tide.attention(q, k, v, options)
    end
    local out, lse, kept = tide.attention(q[1], k[1], v[1], options)
    return out:unsqueeze(1), lse:unsqueeze(1), kept
  end
end

-- The reference takes the functions as a bias: what `score` adds to each capped score, or -inf for a hidden one.
local function as_bias(q, k, bias, o, score, visible)
  return array.build({q.shape[1], q.shape[3], q.shape[2], k.shape[2]}, function(at)
    local b, h, i, j = unpack(at)
    local sequence, query, queries = layers.locate(b, i, q.shape[2], o.q_offsets, o.q_lengths)
    local key_sequence, key, keys = layers.locate(b, j, k.shape[2], o.k_offsets, o.k_lengths)
    local place = {sequence - 1, h - 1, query + (o.align == "top_left" and 0 or keys - queries), key}
    if sequence ~= key_sequence or query >= queries or key >= keys or visible and not visible(unpack(place)) then
      return -math.huge
    end
    local product, kv_head = 0, math.ceil(h / (q.shape[3] / k.shape[3]))
    for d = 1, q.shape[4] do
      product = product + array.get(q, {b, i, h, d}) * array.get(k, {b, j, kv_head, d}) / math.sqrt(q.shape[4])
    end
    product = o.softcap and o.softcap * math.tanh(product / o.softcap) or product
    return (score and score(product, unpack(place)) - product or 0) + array.get(bias or 0, at)
  end)
end

describe("attention's functions", function()
  support.on_cpu("follow their definition beside random options", function()
    for _ = 1, 80 do
      local packed, kv_heads, queries, keys = math.random(4) == 1, math.random(2), math.random(7), math.random(7)
      local batch, heads = packed and 1 or math.random(2), kv_heads * math.random(2)
      local function rarely(value)
        return maybe(maybe(value))
      end
      local o = {
        causal = rarely(true), window = rarely {2, 1}, softcap = rarely(1.5), dropout = rarely(0.25),
        align = queries <= keys and rarely("top_left") or nil, alibi = rarely(support.random({heads}, 0, 0.25)),
        mask = rarely(support.integers({queries, keys}, 0, 1, "bool")), return_mask = true,
      }
      if packed then
        o.q_offsets, o.k_offsets = random_offsets(queries), random_offsets(keys)
      else
        o.q_lengths = rarely(support.integers({batch}, 0, queries, "i32"))
        o.k_lengths = rarely(support.integers({batch}, 0, keys, "i32"))
      end
      local score = pick {"relative", "buckets", "curved", "none"}
      local visible = pick {"prefix", "documents", "stripes", "band", "none"}
      local lists, tensors_on = random_tables(3, heads, keys)
      local attend, plain = attender(o, SCORE[score], VISIBLE[visible], tensors_on), setmetatable({}, {__index = o})
      support.agrees(score .. " and " .. visible, "f64", function(...)
        local out, lse, kept = attend(...)
        plain.kept = support.to_array(kept)
        return out, lse
      end, function(q, k, v, bias)
        plain.bias = as_bias(q, k, bias, o, bound(SCORE[score], 2, lists), bound(VISIBLE[visible], 2, lists))
        return layers.attention(q, k, v, plain)
      end, support.random({batch, queries, heads, 3}, -1, 1), support.random({batch, keys, kv_heads, 3}, -1, 1),
        support.random {batch, keys, kv_heads, 2}, rarely(support.random {queries, keys}))
    end
  end)

  support.on_cpu("equal a bias and a mask over more keys than one chunk", function()
    local like = {dtype = "f64"}
    local q, k, place = tide.randn({1, 3, 1, 4}, like), tide.randn({1, 1300, 1, 4}, like), tide.arange(1300)
    local as_tensors = {bias = place:to("f64"):sin(), mask = (place % 7):ne(0), window = {1200, 0}}
    local expected = with_gradients(as_tensors, q, k, k)
    for i, result in ipairs(with_gradients({
      score = function(score, _, _, _, key) return score + key:sin() end,
      visible = function(_, _, _, key) return (key % 7):ne(0) end, window = {1200, 0},
    }, q, k, k)) do
      support.near(result, expected[i], 1e-12)
    end
  end)

  -- Each line compiles kernels, and then draws shapes, lengths and windows, which compile none.
  for _, case in ipairs {
    {"best", "bf16", 128, visible = "prefix"},
    {"best", "bf16", 64, visible = "stripes", score = "relative"},
    {"best", "f16", 64, visible = "documents", score = "curved", packed = true, softcap = 4},
    {"mma", "f16", 64, visible = "stripes", score = "buckets", deterministic = true},
    {"mma", "f32", 32, visible = "band", score = "curved", packed = true, masked = true},
  } do
    local family, dtype, size = unpack(case)
    on_gpu(("family %s in %s matches the CPU with %s"):format(family, dtype, case.visible), function()
      for draw = 1, 4 do
        local keys = math.random(1100, 1300)
        local queries, batch = pick {keys, math.random(1024, keys), keys + 70}, case.packed and 1 or 2
        local o = {
          family = family, softcap = case.softcap, deterministic = case.deterministic, splits = 1, causal = draw == 2,
          window = draw == 3 and {300, 200} or nil, mask = case.masked and support.integers({keys}, 0, 1, "bool"),
        }
        if case.packed then
          o.q_offsets, o.k_offsets = random_offsets(queries), random_offsets(keys)
        elseif draw > 2 then
          o.q_lengths, o.k_lengths = support.integers({2}, 0, queries, "i32"), support.integers({2}, 0, keys, "i32")
        end
        local _, tensors_on = random_tables(3, 2, keys)
        local function heads(length, count)
          return tide.randn({batch, length, count, size}, {dtype = dtype})
        end
        local kv_heads = draw % 2 + 1
        support.matches_cpu("draw " .. draw, support.TOLERANCE[dtype] / 2,
          attender(o, SCORE[case.score], VISIBLE[case.visible], tensors_on), heads(queries, 2), heads(keys, kv_heads),
          heads(keys, kv_heads))
      end
    end)
  end

  on_both("see a decoding query at its key's position, with split keys and grouped heads", function()
    local like = {dtype = "bf16"}
    local cache, past = tide.KVCache {batch = 2, capacity = 900, heads = 1, size = 64, dtype = "bf16"}, {2, 700, 1, 64}
    local q, prefix = tide.randn({2, 3, 4, 64}, like), tide.tensor({5, 200}, {dtype = "i64"})
    cache:append(tide.randn(past, like), tide.randn(past, like))
    local key, query = tide.arange(700), tide.arange(3):reshape {3, 1} + 697
    local mask = key:lt(prefix:reshape {2, 1, 1, 1} * tide.arange(4):reshape {4, 1, 1}):logical_or(key:eq(query))
    local k, v = cache.k:narrow(2, 1, 700):to("cpu"), cache.v:narrow(2, 1, 700):to("cpu")
    support.near(cache:attend(q, {
      causal = false, splits = 3, visible = function(b, h, i, j) return j:lt(prefix[b] * h):logical_or(j:eq(i)) end,
    }), tide.attention(q:to("cpu"), k, v, {mask = mask:to("cpu")}), 1e-2)
  end)

  on_gpu("walk a sequence that has more steps than its route has room for", function()
    local sequences, length = 600000, 5000 -- so many tiles leave each the least room
    local offsets = (tide.arange(sequences + 1):clamp(0, 1) * length):to("i32")
    local x = tide.randn({length, 1, 32})
    local function visible(_, _, query, key)
      return VISIBLE.band[1](nil, nil, nil, query, key)
    end
    local options = {splits = 1, visible = visible, offsets = i32 {0, length}}
    local expected = tide.attention(x, x, x, options)
    options.offsets = offsets
    support.near(tide.attention(x, x, x, options), expected, 1e-6)
  end)

  on_both("see numbers and tensors change between calls, and backward uses its forward's", function()
    local q, slope, reach, shift = tide.randn {1, 40, 1, 32}, nil, nil, tide.zeros {1}
    local options = {
      score = function(score, _, head) return score * (slope + shift[head]) end,
      visible = function(_, _, query, key) return (query - key):abs():le(reach) end,
    }
    for step = 1, 3 do
      slope, reach, shift[1] = step / 4 + 0.1, step * 3, step
      local x = q:clone()
      x.requires_grad = true
      local out = tide.attention(x, q, q, options)
      local plain = {scale = (slope + step) / math.sqrt(32), window = {reach, reach}}
      slope, reach = 100, 0
      local on_cpu = q:to("cpu")
      local y = on_cpu:clone()
      y.requires_grad = true
      local expected = tide.attention(y, on_cpu, on_cpu, plain)
      support.near(out, expected, 1e-4)
      support.near(tide.grad(out:square():sum(), x), tide.grad(expected:square():sum(), y), 1e-2)
    end
  end)

  on_both("fault on an index out of range only where it counts, and keep hidden NaN out", function()
    local x, weights = tide.randn({1, 70, 1, 64}, {dtype = "bf16"}), tide.rand {70}
    local options = {
      causal = true,
      score = function(score, _, _, query, key) return score / (query - key + 1):sqrt() + weights[query - key] end,
    }
    assert.is_true(tide.cat(with_gradients(options, x, x, x)):isfinite():all():item())
    weights = tide.rand {69}
    fails(function() tide.attention(x, x, x, options) end, "attention", "index 69 of a dimension of size 69")

    local shown = tide.full({70}, true)
    options = {visible = function(_, _, _, key) return shown[key] end}
    support.near(tide.attention(x, x, x, options), tide.attention(x:to("cpu"), x:to("cpu"), x:to("cpu")), 1e-2)
    shown = tide.full({70}, false)
    assert.equal(0, tide.attention(x, x, x, options):abs():max():item())
    shown = tide.full({69}, true)
    fails(function() tide.attention(x, x, x, options) end, "index 69 of a dimension of size 69")
  end)

  support.on_cpu("refuse what they cannot do", function()
    local x, learned, grid = tide.randn {1, 4, 1, 8}, tide.randn({4}, {requires_grad = true}), tide.zeros {4, 4}
    local function refuses(options, ...)
      fails(function() tide.attention(x, x, x, options) end, "attention", ...)
    end
    refuses({score = "score"}, "score must be a function")
    refuses({visible = function(_, _, query, key) return key - query end}, "visible must return one bool, got i32")
    refuses({visible = function(_, _, query, key) return key <= query end}, ":le")
    refuses({visible = function(_, _, query, key) return key:le(query) and key:gt(0) end}, ":logical_and")
    refuses({visible = function(_, _, query, key) return key:le(query) or key:lt(3) end}, ":logical_or")
    refuses({visible = function(_, _, query, key) return grid[query][key] and key:le(query) end}, ":logical_and")
    refuses({score = function(score) return score:gt(0) end}, "score must return one number")
    refuses({score = function(score, _, _, _, key) return score + learned[key] end}, "no gradient")
    refuses({score = function(score, _, _, _, key) return grid[key][key / 2] + score end}, "must be an integer")
    refuses({score = function(score, _, _, _, key) return grid[key][score:to("i32")] end}, "depend on the score")
    refuses({score = function(score) return score + grid end}, "indexed in each dimension")
    refuses({score = function(score, _, head) return grid[head] * score end}, "indexed in each dimension")
    refuses({score = function(_, _, head) return grid[{head, head, 1}] end}, "got 3 indices")
    local empty = tide.zeros {0}
    refuses({score = function(score, _, head) return score + empty[head] end}, "from 1 to 2^31 - 1 elements")

    x.requires_grad = true
    local out = tide.attention(x, x, x, {score = function(score, _, _, query, key) return score + grid[query][key] end})
    grid:fill_(1)
    fails(function() out:sum():backward() end, "changed in place")
  end)
end)
