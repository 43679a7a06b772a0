-- The backward pass at sizes where its tiles of keys are cut into pieces, or where blocks take many of them.
local plain_attention = require "spec.reference.plain_attention"
local support = require "spec.support"
local tide = require "tide"

local function gradients(attend, inputs, prepare)
  return {select(2, unpack(support.results(function(...)
    return (attend(...))
  end, inputs, prepare)))}
end

local function check(what, inputs, o, limit)
  local actual = gradients(function(q, k, v, bias)
    return tide.attention(q, k, v, require("tide.util").merged({bias = bias}, o))
  end, inputs, tide.detach)
  local exact = gradients(function(q, k, v, bias)
    return plain_attention(q, k, v, bias, o)
  end, inputs, function(x) return x:to("f64") end)
  assert.equal(#inputs, #actual)
  for i, expected in ipairs(exact) do
    local error = support.relative_error(actual[i], expected)
    assert.is_true(error < (limit or 2 ^ -8), ("%s, gradient %d: the error is %g"):format(what, i, error))
  end
end

local function random_inputs(batch, queries, keys, heads, kv_heads, size, value_size)
  local like = {dtype = "bf16"}
  return {
    tide.randn({batch, queries, heads, size}, like), tide.randn({batch, keys, kv_heads, size}, like),
    tide.randn({batch, keys, kv_heads, value_size or size}, like),
  }
end

describe("attention's backward tiles", function()
  for _, sizes in ipairs {{32, 32}, {80, 80}, {128, 128}, {192, 128}, {256, 88}} do
    local size, value_size = unpack(sizes)
    support.on_gpu(("cover heads of %d and %d, whole and in pieces"):format(size, value_size), function()
      local blocks = tide.gpu().multiprocessors
      for _, case in ipairs {
        {1, 700, 700, 6, 1, {causal = true}}, -- pieces of all lengths
        {1, 450, 192, 7, 1, {}}, -- pieces that begin and end within a head
        {math.floor(blocks / 2) + 1, 400, 250, 2, 1, {}}, -- whole tiles, then a last wave in pieces
        {blocks + 3, 300, 260, 1, 1, {causal = true}}, -- many sections, and queries that see nothing
        {3, 200, 500, 4, 2, {window = {60, 10}}}, -- keys that nothing sees
        {2, 200, 500, 2, 1, {causal = true, align = "top_left"}}, -- likewise, after the last query
        {blocks + 3, 20, 520, 1, 1, {}}, -- tiles of one step each
        {9, 1, 300, 4, 2, {causal = true}}, -- a lone query
      } do
        local batch, queries, keys, heads, kv_heads, o = unpack(case)
        check(("%d over %d"):format(queries, keys),
          random_inputs(batch, queries, keys, heads, kv_heads, size, value_size), o)
      end
    end)
  end

  support.on_gpu("go in pairs where a causal head's queries outgrow the cache", function()
    for _, case in ipairs {{128, 1100, 21, 1}, {128, 1250, 36, 2}, {256, 830, 14, 1}} do
      local size, length, heads, kv_heads = unpack(case)
      check(length, random_inputs(1, length, length, heads, kv_heads, size), {causal = true})
    end
  end)

  support.on_gpu("store dq at once if the keys are one tile, also for queries that see none", function()
    for _, case in ipairs {{64, 50, 50}, {128, 400, 100}, {256, 200, 60}} do
      local size, queries, keys = unpack(case)
      check(size, random_inputs(tide.gpu().multiprocessors + 1, queries, keys, 2, 1, size), {causal = true})
    end
  end)

  support.on_gpu("give the same bits each time in deterministic mode, with pieces and with a bias", function()
    for _, size in ipairs {64, 256} do
      local inputs, o = random_inputs(2, 500, 400, 4, 1, size), {deterministic = true, causal = true}
      inputs[4] = size == 64 and tide.randn({500, 400}, {dtype = "bf16"}) or nil
      check(size, inputs, o)
      local function run()
        return gradients(function(q, k, v, bias)
          return tide.attention(q, k, v, {bias = bias, deterministic = true, causal = true})
        end, inputs, tide.detach)
      end
      local first = run()
      for i, again in ipairs(run()) do
        support.near(again, first[i], 0)
      end
    end
  end)

  support.on_gpu("keep dv accurate for scores far from zero", function()
    for _, size in ipairs {128, 256} do
      local q, k, v = unpack(random_inputs(1, 300, 300, 4, 4, size))
      q:narrow(4, 1, 1):fill_(16) -- with a scale of 1/16, a key's first element is then added to its scores
      k:narrow(4, 1, 1):copy_(tide.tensor {{600}, {-600}, {4000}, {-4000}})
      local function dv(attend, dtype)
        return gradients(function(values)
          return attend(q:to(dtype), k:to(dtype), values)
        end, {v}, function(x) return x:to(dtype):detach() end)[1]
      end
      local o = {scale = 1 / 16}
      local actual = dv(function(a, b, c) return tide.attention(a, b, c, o) end, "bf16")
      local exact = dv(function(a, b, c) return plain_attention(a, b, c, nil, o) end, "f64")
      assert.is_true(support.relative_error(actual, exact) < 2 ^ -8)
    end
  end)
end)
