local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

local i32 = support.i32

local function contents(cache)
  return {k = cache.k:totable(), v = cache.v:totable(), lengths = cache.lengths:totable()}
end

-- Appends to the cache and to `expected`, its contents as nested tables.
local function append_to_both(cache, expected, k, v, used)
  local keys, values = k:totable(), v:totable()
  cache:append(k, v, {lengths = used and support.strided(i32(used))})
  for entry, length in ipairs(expected.lengths) do
    local count = used and used[entry] or k:size(2)
    for row = 1, count do
      expected.k[entry][length + row], expected.v[entry][length + row] = keys[entry][row], values[entry][row]
    end
    expected.lengths[entry] = length + count
  end
end

local function chunk_for(cache, rows)
  local function like(x)
    return support.strided(tide.randn(array.with(x:shape(), 2, rows), {dtype = x:dtype()}))
  end
  return like(cache.k), like(cache.v)
end

describe("KVCache", function()
  support.on_both("appends random chunks after each entry's rows, and nowhere else", function()
    for case = 1, 16 do
      local batch, most = math.random(3), support.pick {3, 40}
      local cache = tide.KVCache {
        batch = batch, capacity = 3 * most, heads = math.random(3), size = support.pick {1, 6, 32},
        value_size = support.maybe(support.pick {5, 16}), dtype = support.FLOATS[case % 4 + 1],
      }
      local expected = contents(cache)
      for _ = 1, 3 do
        local rows = support.pick {0, 1, most, most}
        local k, v = chunk_for(cache, rows)
        append_to_both(cache, expected, k, v, support.maybe(support.integers({batch}, 0, rows).data))
        assert.same(expected, contents(cache), "case " .. case)
      end
    end
  end)

  support.on_both("appends its own rows, by its own lengths", function()
    local cache = tide.KVCache {batch = 2, capacity = 5, heads = 1, size = 4}
    local expected, k, v = contents(cache), chunk_for(cache, 2)
    append_to_both(cache, expected, k, v, {1, 2})
    append_to_both(cache, expected, cache.v:narrow(2, 1, 3), cache.k:narrow(2, 1, 3))
    assert.same(expected, contents(cache))
    cache.lengths:copy_(i32 {1, 2})
    assert.same({2, 4}, cache:append(k, v, {lengths = cache.lengths}).lengths:totable())
    assert.same(k[2]:totable(), cache.k[2]:narrow(1, 3, 2):totable())
  end)

  for _, captured in ipairs {false, true} do
    support.on_both("decodes as whole causal attention does" .. (captured and ", captured" or ""), function()
      for _, dtype in ipairs {"f32", "bf16"} do
        local like, length, prompt = {dtype = dtype}, 12, 5
        local q, k = tide.randn({2, length, 4, 64}, like), tide.randn({2, length, 2, 64}, like)
        local v = tide.randn({2, length, 2, 32}, like)
        local whole = tide.attention(q:rotary(), k:rotary(), v, {causal = true})
        local cache = tide.KVCache {batch = 2, capacity = length, heads = 2, size = 64, value_size = 32, dtype = dtype}
        local function step(new_q, new_k, new_v)
          local turn = {start = cache.lengths}
          new_q, new_k = new_q:rotary(turn), new_k:rotary(turn)
          return cache:append(new_k, new_v):attend(new_q)
        end
        local run = captured and tide.capture(step) or step
        local function decode(first, count)
          local out = run(q:narrow(2, first, count), k:narrow(2, first, count), v:narrow(2, first, count))
          support.near(out, whole:narrow(2, first, count), support.TOLERANCE[dtype], "token " .. first)
        end
        for _ = 1, 3 do
          decode(1, prompt)
          for t = prompt + 1, length do
            decode(t, 1)
          end
          assert.same({length, length}, cache.lengths:totable())
          assert.same({0, 0}, cache:reset().lengths:totable())
        end
      end
    end)
  end

  support.on_both("takes prompts of different lengths", function()
    local cache, used = tide.KVCache {batch = 3, capacity = 8, heads = 2, size = 16}, {4, 1, 6}
    local q, k, v = tide.randn {3, 6, 2, 16}, chunk_for(cache, 6)
    local out = cache:append(k, v, {lengths = i32(used)}):attend(q, {q_lengths = i32(used)})
    local whole = tide.attention(q, k, v, {causal = true})
    for entry, count in ipairs(used) do
      support.near(out[entry]:narrow(1, 1, count), whole[entry]:narrow(1, 1, count), 2e-5)
    end
  end)

  support.on_both("lines the last query up with the last key, unless told not to be causal", function()
    local cache, q = tide.KVCache {batch = 1, capacity = 9, heads = 1, size = 1}, tide.zeros {1, 2, 1, 1}
    assert.same({0, 0}, cache:attend(q):reshape {2}:totable())
    cache:append(tide.ones {1, 5, 1, 1}, tide.tensor {1, 2, 3, 4, 5}:reshape {1, 5, 1, 1})
    support.near(cache:attend(q):reshape {2}, tide.tensor {2.5, 3}, 1e-5)
    support.near(cache:attend(q, {causal = false}):reshape {2}, tide.tensor {3, 3}, 1e-5)
  end)

  support.on_both("never reads the NaN in its unused rows", function()
    for _, dtype in ipairs {"f32", "bf16"} do
      local cache = tide.KVCache {batch = 1, capacity = 128, heads = 2, size = 64, dtype = dtype}
      local q, k, v = tide.randn({1, 1, 4, 64}, {dtype = dtype}), chunk_for(cache, 32)
      local clean = cache:append(k, v):attend(q)
      cache.k:fill_(0 / 0)
      cache.v:fill_(0 / 0)
      assert.same(clean:totable(), cache:reset():append(k, v):attend(q):totable())
    end
  end)

  support.on_both("changes nothing when any entry is full", function()
    for _, batch in ipairs {1, 3, 2500} do
      local cache = tide.KVCache {batch = batch, capacity = 8, heads = 1, size = 4}
      cache:append(chunk_for(cache, 7))
      cache.lengths:narrow(1, batch, 1):fill_(8)
      local before, k, v = contents(cache), chunk_for(cache, 1)
      support.fails(function() cache:append(k, v) end, "kv_cache_append", "needs 9 rows", "capacity is 8")
      assert.same(before, contents(cache))
      append_to_both(cache, before, k, v, array.with(support.integers({batch}, 1, 1).data, batch, 0))
      assert.same(before, contents(cache))
    end
  end)

  support.on_both("reports a replay that overfills it", function()
    local cache = tide.KVCache {batch = 2, capacity = 3, heads = 1, size = 8}
    local step = tide.capture(function(k, v) cache:append(k, v) end)
    for _ = 1, 3 do
      step(chunk_for(cache, 1))
    end
    local before = contents(cache)
    support.fails(function() step(chunk_for(cache, 1)) end, "kv_cache_append", "needs 4 rows")
    assert.same(before, contents(cache))
  end)

  support.on_both("takes an empty batch", function()
    local cache = tide.KVCache {batch = 0, capacity = 4, heads = 1, size = 8}
    local x = tide.zeros {0, 2, 1, 8}
    assert.same({0, 2, 1, 8}, cache:append(x, x):attend(x):shape())
  end)

  support.on_both("refuses bad arguments", function()
    local cache = tide.KVCache {batch = 2, capacity = 4, heads = 1, size = 8}
    local before, x = contents(cache), tide.ones {2, 3, 1, 8}
    for _, case in ipairs {
      {"lengths holds 4, out of range for a chunk of 3 rows", x, x, {lengths = i32 {1, 4}}},
      {"lengths holds -1", x, x, {lengths = i32 {-1, 1}}},
      {"lengths must have shape [2]", x, x, {lengths = i32 {1}}},
      {"lengths must be i32", x, x, {lengths = tide.ones {2}}},
      {"k must be [B,L,Hkv,D]", x[1], x},
      {"k must have shape [2,3,1,8], got [2,3,2,8]", tide.ones {2, 3, 2, 8}, x},
      {"v must have shape [2,3,1,8], got [2,2,1,8]", x, x:narrow(2, 1, 2)},
      {"k is bf16, but the cache is f32", x:to("bf16"), x},
      {"requires a gradient", x, tide.ones(x:shape(), {requires_grad = true})},
    } do
      support.fails(function() cache:append(unpack(case, 2)) end, "kv_cache_append", case[1])
    end
    assert.same(before, contents(cache))
    support.fails(function() cache:attend(x, {k_lengths = cache.lengths}) end, "k_lengths must be left out")
    support.fails(function() cache.append(x, x) end, "append: self must be a KVCache", "take a colon")
    cache.lengths:fill_(-1)
    support.fails(function() cache:append(x, x) end, "cache.lengths holds -1")
    support.fails(function() tide.KVCache {batch = 1, heads = 1, size = 8} end, "KVCache: capacity must be an integer")
    support.fails(function() tide.KVCache {batch = 1, capacity = 1, heads = 1, size = 8, dtype = "i32"} end,
      "KVCache: dtype must be")
  end)

  support.on_gpu("reaches past 2^31 elements", function()
    local capacity = 2 ^ 20 + 8
    local cache = tide.KVCache {batch = 2, capacity = capacity, heads = 8, size = 128, value_size = 8, dtype = "bf16"}
    local k, v = chunk_for(cache, 2)
    cache.lengths:fill_(capacity - 2)
    assert.same(k:totable(), cache:append(k, v).k:narrow(2, capacity - 1, 2):totable())
  end)
end)
