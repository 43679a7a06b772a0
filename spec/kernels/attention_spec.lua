local layers = require "spec.reference.layers"
local plain_attention = require "spec.reference.plain_attention"
local support = require "spec.support"
local tide = require "tide"

local maybe, pick, fails, on_both, on_gpu = support.maybe, support.pick, support.fails, support.on_both, support.on_gpu

local FAMILIES = {"best", "mma"}

local function rarely(value)
  return math.random() < 0.25 and value or nil
end

local i32 = support.i32

-- Cuts may repeat, and may stop short of the last row.
local function random_offsets(rows, sequences)
  local cuts = {0}
  for i = 1, sequences do
    cuts[i + 1] = pick {math.random(0, rows), math.random(0, rows), rows}
  end
  table.sort(cuts)
  return {shape = {sequences + 1}, data = cuts, dtype = "i32"}
end

-- Shapes, and options whose tensors are still arrays.
local function random_case(longest, sizes)
  local packed, kv_heads, size = rarely(true), math.random(2), pick(sizes)
  local batch, heads = packed and 1 or math.random(2), kv_heads * pick {1, 1, 3}
  local queries = pick {1, math.random(longest), math.random(longest), longest}
  local sequences = packed and math.random(3) or batch
  local keys = pick {queries, math.random(longest)}
  local function over_scores()
    return pick {{queries, keys}, {heads, queries, keys}, packed and {heads, 1, keys} or {batch, 1, 1, keys}}
  end
  local o = {
    causal = maybe(true), align = rarely("top_left"), scale = rarely(pick {0.3, -0.2}), softcap = rarely(1.5),
    window = rarely {math.random(-1, keys), math.random(-1, keys)}, dropout = rarely(0.25), splits = rarely(3),
    deterministic = rarely(true), alibi = rarely(support.random(pick {{heads}, {sequences, heads}}, 0, 0.25)),
    mask = rarely(support.integers(pick {{queries, keys}, {heads, 1, keys}}, 0, 1, "bool")),
  }
  if packed then
    o.q_offsets, o.k_offsets = random_offsets(queries, sequences), random_offsets(keys, sequences)
  else
    o.q_lengths = rarely(support.integers({batch}, 0, queries, "i32"))
    o.k_lengths = rarely(support.integers({batch}, 0, keys, "i32"))
  end
  local bias = rarely(over_scores())
  local value_size = pick {size, size, pick(sizes)}
  return {batch, queries, heads, size}, {batch, keys, kv_heads, size}, {batch, keys, kv_heads, value_size}, bias, o
end

-- Packed input has one batch entry here, which the op does not take.
local function attend(q, k, v, bias, o, more)
  local options = {bias = bias, return_lse = true}
  for _, source in ipairs {o, more or {}} do
    for name, value in pairs(source) do
      if type(value) == "table" and value.data then
        value = tide.tensor(value.data, {dtype = value.dtype or "f64", device = q:device()}):reshape(value.shape)
      end
      options[name] = value
    end
  end
  if not o.q_offsets then
    return tide.attention(q, k, v, options)
  end
  local out, lse, kept, weights = tide.attention(q[1], k[1], v[1], options)
  return out:unsqueeze(1), lse:unsqueeze(1), kept, weights and weights:unsqueeze(1)
end

local function describe_case(shape, value_shape, o)
  local names = table.concat(require("tide.check").sorted_keys(o), " ")
  return ("q [%s], v [%s], %s"):format(table.concat(shape, ","), table.concat(value_shape, ","), names)
end

local UNIT_ROUNDOFF = {bf16 = 2 ^ -8, f16 = 2 ^ -11, f32 = 2 ^ -24}

-- The relative errors of the op and of plain attention, for each output and gradient, on one draw of inputs.
local function errors(family, dtype, shapes, o)
  local inputs, kept = {}, nil
  local function named(run) -- the sinks come after the bias, if there is one
    return function(q, k, v, ...)
      return run(q, k, v, shapes.bias and ... or nil, shapes.sinks and select(-1, ...) or nil)
    end
  end
  for i, shape in ipairs(shapes) do
    inputs[i] = tide.randn(shape, {dtype = dtype, generator = tide.Generator(math.random(2 ^ 30))})
  end
  local fused = support.results(named(function(q, k, v, bias, sinks)
    local out, lse, mask = attend(q, k, v, bias, o, {family = family, return_mask = o.dropout and true, sinks = sinks})
    kept = mask
    return out, lse
  end), inputs, support.strided)
  local plain = named(function(q, k, v, bias, sinks)
    local out, lse = plain_attention(q, k, v, bias, o, kept, sinks)
    return out, lse
  end)
  local rounded = support.results(plain, inputs, tide.clone)
  for i, exact in ipairs(support.results(plain, inputs, function(x) return x:to("f64") end)) do
    fused[i], rounded[i] = support.relative_error(fused[i], exact), support.relative_error(rounded[i], exact)
  end
  return tide.tensor({fused, rounded}, {device = "cpu"})
end

-- Each error must be at most twice that of plain attention in the same dtype. A few queries say little about either
-- error, so small cases are drawn several times.
local function check_accuracy(family, dtype, q, k, v, bias, o, has_sinks)
  local draws, shapes = {}, {q, k, v, bias, bias = bias, sinks = has_sinks}
  shapes[#shapes + 1] = has_sinks and {q[3]} or nil
  for i = 1, has_sinks and 32 or math.min(math.ceil(256 / (q[1] * q[2] * q[3])), 32) do -- a head has only one sink
    draws[i] = errors(family, dtype, shapes, o)
  end
  local fused, plain = unpack(tide.stack(draws):square():mean(1):sqrt():totable())
  for i, error in ipairs(fused) do
    local allowed = 2 * math.max(plain[i], UNIT_ROUNDOFF[dtype])
    local what = ("%s %s %s%s"):format(family, dtype, describe_case(q, v, o), bias and " bias" or "")
    assert.is_true(error <= allowed, ("%s, result %d: error %g is above %g"):format(what, i, error, allowed))
  end
end

local function sweep(cases, sizes, dtypes, family, simplify)
  for _ = 1, cases do
    local q, k, v, bias, o = random_case(pick {70, 200, 700}, sizes)
    if simplify then
      bias, o.mask, o.alibi, o.softcap, o.scale, o.splits, v[4] = nil, nil, nil, nil, nil, nil, q[4]
    end
    check_accuracy(family, pick(dtypes), q, k, v, bias, o)
  end
end

local with_gradients = support.attention_results

describe("attention", function()
  on_both("follows its definition under random options", function(device)
    for _ = 1, device == "cpu" and 60 or 6 do
      local q, k, v, bias, o = random_case(device == "cpu" and pick {5, 5, 20} or 6, {3, 8})
      local dtype, kept = pick(device == "cpu" and {"f64", "f64", "bf16"} or {"f32", "f16"}), nil
      support.agrees(describe_case(q, v, o), dtype, function(a, b, c, d)
        local out, lse, mask = attend(a, b, c, d, o, {return_mask = o.dropout and true})
        kept = mask and support.to_array(mask)
        return out, lse
      end, function(a, b, c, d)
        return layers.attention(a, b, c, setmetatable({bias = d, kept = kept}, {__index = o}))
      end, support.random(q, -1, 1), support.random(k, -1, 1), support.random(v), bias and support.random(bias))
    end
  end)

  for part = 1, 8 do
    local family = FAMILIES[part % 2 + 1]
    on_gpu(("family %s is as accurate as plain attention on random cases #sweep%d"):format(family, part), function()
      math.randomseed(part)
      if part <= 4 then
        sweep(8, {20, 64, 64, 96, 128, 128, 192, 256}, {"bf16", "f16", part % 2 == 0 and "bf16" or "f32"}, family)
      else
        sweep(14, family == "best" and {64, 128, 256} or {64, 128}, {"bf16", "bf16", "f16"}, family, true)
      end
    end)
  end

  on_both("sinks join each row's softmax under random options", function(device)
    for _ = 1, device == "cpu" and 20 or 3 do
      local q, k, v, _, o = random_case(6, {3, 8})
      local kept
      support.agrees(describe_case(q, v, o), device == "cpu" and "f64" or "f32", function(a, b, c, sinks)
        local out, lse, mask = attend(a, b, c, nil, o, {return_mask = o.dropout and true, sinks = sinks})
        kept = mask and support.to_array(mask)
        return out, lse
      end, function(a, b, c, sinks)
        return layers.attention(a, b, c, setmetatable({sinks = sinks, kept = kept}, {__index = o}))
      end, support.random(q, -1, 1), support.random(k, -1, 1), support.random(v), support.random({q[3]}, -2, 2))
    end
  end)

  for part, family in ipairs(FAMILIES) do
    on_gpu(("family %s is as accurate as plain attention with sinks"):format(family), function()
      math.randomseed(part)
      check_accuracy(family, "bf16", {2, 300, 4, 64}, {2, 300, 2, 64}, {2, 300, 2, 64}, nil, {window = {127, 0}}, true)
      check_accuracy(family, "bf16", {1, 1, 8, 64}, {1, 700, 2, 64}, {1, 700, 2, 64}, nil, {splits = 3}, true)
      for _ = 1, 3 do
        local q, k, v, bias, o = random_case(200, {64, 128})
        check_accuracy(family, pick {"bf16", "f16"}, q, k, v, bias, o, true)
      end
    end)
  end

  on_both("a sink may be absent, huge, or all that a query sees", function()
    local x = tide.randn {1, 40, 3, 8}
    local sinks = tide.tensor({-math.huge, 3e38, 1}, {requires_grad = true})
    local mask = tide.arange(40):gt(0):unsqueeze(2)
    local out, lse = tide.attention(x, x, x, {sinks = sinks, mask = mask, return_lse = true})
    support.near(out[{1, {2, 40}, 1}], tide.attention(x, x, x)[{1, {2, 40}, 1}], 1e-6)
    assert.same({0, 0}, {out[{1, {}, 2}]:abs():max():item(), out[{1, 1}]:abs():max():item()})
    support.near(lse[{1, 3, 1}], sinks[3], 1e-6)
    assert.same({0, 0}, tide.grad(out:sum(), sinks)[{{1, 2}}]:abs():totable())
    assert.equal(1, select("#", tide.attention(x, x, x, {sinks = sinks})))
  end)

  for part, sizes in ipairs {{512, 512}, {576, 512}, {320, 72}, {64, 392}} do
    on_both(("takes heads of %d with values of %d"):format(unpack(sizes)), function(device)
      math.randomseed(part)
      for _, dtype in ipairs(device == "cpu" and {"f32"} or {"bf16", "f32"}) do
        local q, k, v, bias, o = random_case(device == "cpu" and 20 or 150, {sizes[1]})
        v[4], o.deterministic = sizes[2], part % 2 == 1
        check_accuracy("best", dtype, q, k, v, bias, o)
      end
    end)
  end

  on_gpu("decodes accurately for any count of parts, and of heads to a key", function()
    for _, splits in ipairs {0, 7, 9, 200} do
      check_accuracy("best", "bf16", {2, 1, 8, 128}, {2, 3000, 2, 128}, {2, 3000, 2, 128}, nil, {splits = splits})
    end
    check_accuracy("best", "bf16", {20, 3, 16, 80}, {20, 3000, 2, 80}, {20, 3000, 2, 80}, nil, {window = {2000, 0}})
    check_accuracy("best", "bf16", {2, 3, 40, 576}, {2, 900, 1, 576}, {2, 900, 1, 512}, nil, {causal = true})
    check_accuracy("best", "f16", {1, 29, 14, 64}, {1, 900, 2, 64}, {1, 900, 2, 64}, {14, 29, 900}, {causal = true})
  end)

  on_both("gives its weights, with their gradients, under random options", function(device)
    local dtype = device == "cpu" and "f64" or "f32"
    for trial = 1, device == "cpu" and 12 or 1 do
      local q, k, v, _, o = random_case(9, {4})
      if trial == 1 then -- more keys than one call takes
        q, k, v, o = {1, 7, 2, 4}, {1, 300, 1, 4}, {1, 300, 1, 4}, {causal = true, dropout = 0.25}
      end
      local inputs, kept = {}, nil
      for i, shape in ipairs {q, k, {q[3]}} do
        inputs[i] = tide.randn(shape, {dtype = dtype})
      end
      v = tide.randn(v, {dtype = dtype})
      local actual = support.results(function(a, b, sinks)
        local _, _, mask, weights = attend(a, b, v, nil, o, {sinks = sinks, return_mask = true, return_weights = true})
        kept = mask
        return weights
      end, inputs, tide.clone)
      local expected = support.results(function(a, b, sinks)
        return (select(3, plain_attention(a, b, v:to("f64"), nil, o, kept, sinks)))
      end, inputs, function(x) return x:to("f64") end)
      for i, result in ipairs(actual) do
        support.near(result, expected[i], 1e-4, describe_case(q, k, o))
      end
    end
  end)

  on_gpu("is accurate where one key has all the weight", function()
    for _, queries in ipairs {3, 100} do
      check_accuracy("best", "bf16", {2, queries, 2, 128}, {2, 1, 2, 128}, {2, 1, 2, 128}, nil, {dropout = 0.25})
    end
  end)

  on_gpu("is accurate over many tiles, and with a mask that hides whole tiles", function()
    for _, size in ipairs {64, 128, 256} do
      local shape = {2, 2200, 5, size}
      check_accuracy("best", "bf16", shape, shape, shape, nil, {causal = size ~= 128})
    end
    local blocks, shape = support.integers({2, 5, 5}, 0, 1), {1, 700, 2, 64}
    local mask = require("spec.reference.array").build({2, 700, 700}, function(at)
      return blocks.data[(at[1] - 1) * 25 + math.floor(at[2] / 150) * 5 + math.ceil(at[3] / 150)]
    end)
    mask.dtype = "bool"
    check_accuracy("best", "f16", shape, shape, shape, {700, 700}, {mask = mask})
  end)

  support.on_cpu("plain attention, the yardstick of accuracy, equals the op", function()
    for _ = 1, 40 do
      local q, k, v, bias, o = random_case(20, {4})
      local like = {dtype = "f64"}
      q, k, v, bias = tide.randn(q, like), tide.randn(k, like), tide.randn(v, like), bias and tide.randn(bias, like)
      local out, lse, kept = attend(q, k, v, bias, o, {return_mask = true})
      local plain_out, plain_lse = plain_attention(q, k, v, bias, o, kept)
      support.near(plain_out, out, 1e-6)
      support.near(plain_lse, lse, 1e-6)
    end
  end)

  on_both("the gradients of packed q, k and v views land in one buffer", function()
    local qkv = tide.randn({2, 70, 8, 64}, {dtype = "bf16", requires_grad = true})
    local function loss(convert)
      local q, k, v = unpack(qkv:split({4, 2, 2}, 3))
      return tide.attention(convert(q), convert(k), convert(v), {causal = true, deterministic = true}):square():sum()
    end
    local q, k, v = unpack(qkv:detach():split({4, 2, 2}, 3))
    local out, statistics = tide.kernels.attention_forward(q, k, v)
    local dq, _, dv = tide.kernels.attention_backward(out, q, k, v, out, statistics)
    assert.is_true(require("tide.native").shares_storage(dq, dv))
    support.near(tide.grad(loss(function(x) return x end), qkv), tide.grad(loss(tide.clone), qkv), 0)
  end)

  on_both("queries that see nothing give 0, and empty input is no error", function()
    local x = tide.randn {1, 8, 1, 8}
    local results = with_gradients({mask = tide.arange(8):lt(4):reshape {8, 1}}, x, x, x)
    assert.same({0, 0}, {results[1][{1, {5, 8}}]:abs():max():item(), results[2][{1, {5, 8}}]:abs():max():item()})
    assert.is_true(tide.cat(results):isfinite():all():item())

    local like = {dtype = "bf16"}
    local kv = tide.randn({5, 1, 256}, like)
    local first_has_no_queries = {q_offsets = i32 {0, 0, 2}, k_offsets = i32 {0, 3, 5}}
    results = with_gradients(first_has_no_queries, tide.randn({2, 1, 256}, like), kv, kv)
    assert.equal(0, tide.cat {results[3][{{1, 3}}], results[4][{{1, 3}}]}:abs():max():item())

    kv = tide.ones({0, 16, 2, 64}, like)
    results = with_gradients(nil, tide.ones({0, 4, 2, 64}, like), kv, kv)
    assert.same({{0, 4, 2, 64}, {0, 16, 2, 64}}, {results[1]:shape(), results[3]:shape()})
    kv = tide.ones({1, 0, 2, 64}, like)
    results = with_gradients(nil, tide.ones({1, 4, 2, 64}, like), kv, kv)
    assert.equal(0, tide.cat {results[1], results[2]}:abs():max():item())
  end)

  on_both("rows that are not used are never read", function()
    for _, queries in ipairs {1, 200} do
      local like = {dtype = "bf16"}
      local q, cache = tide.randn({1, queries, 2, 64}, like), tide.randn({1, 128, 2, 64}, like)
      local used = cache:narrow(2, 1, 32)
      cache[{1, {33, 128}}] = 0 / 0
      local padded, exact = with_gradients({k_lengths = i32 {32}}, q, cache, cache), with_gradients(nil, q, used, used)
      support.near(tide.cat {padded[1], padded[2]}, tide.cat {exact[1], exact[2]}, 1e-2)
    end
    local x = tide.randn({6, 1, 64}, {dtype = "f16"})
    x[{{5, 6}}] = 0 / 0
    for _, result in ipairs(with_gradients({offsets = i32 {0, 2, 4}}, x, x, x)) do
      assert.is_true(result:isfinite():all():item())
      assert.equal(0, result[{{5, 6}}]:abs():max():item())
    end
  end)

  on_both("survives huge scores", function()
    for _, length in ipairs {1, 256} do
      local x = tide.full({1, length, 1, 64}, 133120, {dtype = "bf16"})
      local results = with_gradients(nil, x, x, x)
      support.near(results[1], x, 0)
      assert.is_true(tide.cat(results):isfinite():all():item())
    end
    local like = {dtype = "f16"}
    local q, v = tide.full({1, 1, 1, 16}, 4, like), tide.randn({1, 1, 1, 16}, like)
    q.requires_grad, v.requires_grad = true, true
    local k = q * -2
    local out = tide.attention(q, k, v)
    local grads = tide.grad(out, {q, k, v}, {grads = v:detach()})
    support.near(tide.cat {out, grads[3]}, tide.cat {v, v}, 0)
    assert.is_true(tide.cat {grads[1], grads[2]}:abs():max():item() < 1e-4)

    local bias, values = tide.zeros {3, 3}, tide.randn({1, 3, 1, 4}, {requires_grad = true})
    bias[2] = -3.4028234663852886e38
    out = tide.attention(tide.zeros {1, 3, 1, 4}, values:detach(), values, {bias = bias})
    support.near(out[1][2], values:mean(2)[1], 1e-6)
    support.near(tide.grad(out:sum(), values), tide.ones_like(values), 1e-6)
  end)

  on_both("the last query lines up with the last key", function()
    local v = tide.arange(1, 6):to("f32"):reshape {1, 5, 1, 1}
    support.near(tide.attention(tide.zeros {1, 2, 1, 1}, v, v, {causal = true}):flatten(), tide.tensor {2.5, 3}, 1e-6)
  end)

  on_both("bad input is refused by name", function()
    local x, packed = tide.randn {1, 4, 2, 8}, tide.randn {4, 2, 8}
    fails(function() return tide.attention(x, x, x, {casual = true}) end,
      "attention: unknown option 'casual'; did you mean 'causal'")
    fails(function() return tide.attention(x, packed, x) end, "must be [B,Lq,H,D]")
    fails(function() return tide.attention(x, x, tide.ones {1, 4, 2, 513}) end, "head size of v must be from 1 to 512")
    local wide = tide.ones {1, 4, 2, 577}
    fails(function() return tide.attention(wide, wide, x) end, "head size of q must be from 1 to 576")
    fails(function() return tide.attention(x, x, x, {sinks = tide.ones {3}}) end, "attention", "sinks", "[2]")
    fails(function() return tide.attention(x, x, x, {sinks = i32 {1, 2}}) end, "attention", "sinks", "i32")
    fails(function() return tide.attention(x, x, x, {bias = tide.ones {3, 4}}) end, "bias [3,4] must broadcast")
    fails(function() return tide.attention(x, x, x, {k_lengths = i32 {5}}) end, "attention", "holds 5, for 4 rows")
    for _, offsets in ipairs {{0, 3, 2}, {0, 2, 5}, {1, 2, 4}, {0, -1, 4}} do
      fails(function() return tide.attention(packed, packed, packed, {offsets = i32(offsets)}) end,
        "attention", "offsets holds")
    end
  end)

  on_gpu("deterministic gradients repeat bit for bit", function()
    local x = tide.randn({2, 1500, 4, 64}, {dtype = "bf16"})
    local function gradients()
      return tide.cat(with_gradients({deterministic = true, dropout = 0.1}, x, x, x))
    end
    support.near(gradients(), gradients(), 0)
  end)

  on_gpu("passes the limits of the grid and of 32-bit offsets #large", function()
    local x = tide.randn({80000 * 16, 1, 64}, {dtype = "bf16", requires_grad = true})
    local function last_rows(input, count, options)
      local out = tide.attention(input, input, input, options)
      local grad = tide.grad(out, input, {grads = out:detach()})
      return tide.cat {out:narrow(1, -count, count), grad:narrow(1, -count, count)}
    end
    local last = x:narrow(1, -16, 16)
    local among_many = last_rows(x, 16, {offsets = (tide.arange(80001) * 16):to("i32")})
    support.near(among_many, last_rows(last, 16, {offsets = i32 {0, 16}}), 1e-2)

    x = tide.randn({4 * 28800 + 9000, 15, 16, 72}, {dtype = "bf16", requires_grad = true})
    support.near(last_rows(x, 3), last_rows(x:narrow(1, -3, 3), 3), 1e-2)

    x = tide.randn({3, 1, 64}, {dtype = "bf16", requires_grad = true})
    local memory = tide.empty({2 ^ 31 + 64}, {dtype = "bf16"})
    local far_apart = tide.kernels.as_strided(memory, {3, 1, 64}, {2 ^ 30, 64, 1}):copy_(x:detach())
    local out = tide.attention(x, x, x, {offsets = i32 {0, 2, 3}})
    support.near(tide.grad(out, x, {grads = far_apart, retain = true}), tide.grad(out, x, {grads = x:detach()}), 0)
  end)

  support.on_gpu("touches nothing before its inputs for tiles that are wholly unused", function()
    local rows = 300
    tide.trim_memory()
    local spread = tide.empty({1, rows, 2 ^ 20}, {dtype = "bf16"}) -- so that no memory is mapped a length before it
    local function heads(first, size)
      return spread:narrow(3, first, size):unsqueeze(3):copy_(tide.randn {1, rows, 1, size})
    end
    local inputs = {heads(1, 64), heads(65, 64), heads(129, 128)} -- q and k have no columns in the second panel
    for _, used in ipairs {rows, 100, 0} do
      local function shortened(q, k, v)
        local lengths = tide.tensor({used}, {dtype = "i32", device = q:device()})
        return tide.attention(q, k, v, {q_lengths = lengths, k_lengths = lengths})
      end
      local expected = support.results(shortened, inputs, support.exact_on_cpu)
      for i, actual in ipairs(support.results(shortened, inputs, tide.detach)) do
        support.near(actual, expected[i], 1e-2, ("%d rows, result %d"):format(used, i))
      end
    end
  end)
end)
