local reference = require "spec.reference.linear_attention"
local support = require "spec.support"
local tide = require "tide"

local i32, joined = support.i32, support.joined

local function state_dtype(dtype)
  return dtype == "f64" and "f64" or "f32"
end

local function random_case(what, dtype, leading, offsets)
  local groups, size, width = math.random(2), math.random(5), math.random(4)
  local heads, normalize = groups * math.random(2), support.maybe(true)
  local options = {scale = support.maybe(0.3), normalize = normalize, eps = support.maybe(0.5), offsets = offsets}
  local low = normalize and 0.5 or -1 -- a divisor near 0 would magnify every rounding
  local q = support.random(joined(leading, groups, size), low, 1)
  local k = support.random(q.shape, low, 1)
  local decay = support.maybe(support.random(joined(leading, heads), -1, 0))
  local sequences = offsets and #offsets - 1 or leading[1]
  local state = support.maybe(support.random({sequences, heads, size, width + (normalize and 1 or 0)}, low, 1))
  support.agrees(what, dtype, function(a, b, c, d, e)
    return tide.linear_attention(a, b, c, {
      scale = options.scale, normalize = normalize, eps = options.eps, return_state = true, decay = d,
      offsets = offsets and support.strided(i32(offsets)), state = e and e:to(state_dtype(dtype)),
    })
  end, function(a, b, c, d, e)
    return reference(a, b, c, d, e, options)
  end, q, k, support.random(joined(leading, heads, width)), decay, state)
end

-- With a slow decay, a state, and everything that gets a gradient.
local function large_case(dtype, leading, groups, heads, size, width, offsets)
  local function randn(...)
    return tide.randn(joined(leading, ...), {dtype = dtype})
  end
  local state = tide.randn {offsets and #offsets - 1 or leading[1], heads, size, width}
  local what = ("%s [%s] D=%d Dv=%d"):format(dtype, table.concat(leading, ","), size, width)
  support.matches_cpu(what, support.TOLERANCE[dtype], function(q, k, v, decay, initial)
    local packed = offsets and i32(offsets):to(q:device())
    return tide.linear_attention(q, k, v,
      {scale = 0.25, decay = decay, state = initial, return_state = true, offsets = packed})
  end, randn(groups, size), randn(groups, size), randn(heads, width), tide.rand(joined(leading, heads)) * -0.01, state)
end

describe("linear_attention", function()
  support.on_both("agrees with the reference", function(device)
    for case = 1, device == "cpu" and 40 or 16 do
      local dtype = support.pick(device == "cpu" and support.FLOATS or {"f32", "bf16"})
      if case % 2 == 0 then
        random_case("batch " .. case, dtype, {math.random(2), math.random(9)})
      else
        local offsets = {0}
        for i = 1, math.random(3) do
          offsets[i + 1] = offsets[i] + math.random(0, 5)
        end
        random_case("packed " .. case, dtype, {offsets[#offsets] + math.random(2)}, offsets)
      end
    end
  end)

  support.on_cpu("has the decay's gradient in every piece of a long sequence", function()
    local q, offsets = support.random {560, 1, 1}, {0, 270, 560}
    support.agrees("long", "f64", function(a, b, c, decay)
      return tide.linear_attention(a, b, c, {decay = decay, offsets = i32(offsets), return_state = true})
    end, function(a, b, c, decay)
      return reference(a, b, c, decay, nil, {offsets = offsets})
    end, q, support.random(q.shape), support.random(q.shape), support.random({560, 1}, -0.1, 0))
  end)

  support.on_gpu("matches the CPU over many chunks and splits", function()
    large_case("f32", {2, 1100}, 1, 2, 24, 40)
    large_case("bf16", {2, 1100}, 2, 2, 64, 64)
    large_case("bf16", {1500}, 1, 2, 33, 17, {0, 70, 70, 1200, 1490, 1490})
    support.matches_cpu("no options", support.TOLERANCE.bf16, tide.linear_attention,
      unpack(tide.randn({1, 2100, 6, 64}, {dtype = "bf16"}):split({2, 2, 2}, 3)))
  end)

  support.on_gpu("matches the CPU with wide heads", function()
    large_case("f16", {1, 300}, 2, 2, 128, 128)
    large_case("bf16", {1, 100}, 1, 1, 270, 256)
    large_case("f32", {1, 70}, 1, 1, 200, 200)
  end)

  support.on_gpu("matches the CPU where parts of a sequence look back past one another", function()
    large_case("bf16", {1, 2900}, 2, 30, 8, 8)
    large_case("bf16", {2700}, 1, 4, 72, 72, {0, 0, 2430, 2690})
  end)

  support.on_gpu("matches the CPU over many short sequences, and in slices of columns", function()
    large_case("bf16", {50, 70}, 3, 6, 8, 16)
    large_case("bf16", {3, 300}, 1, 8, 24, 136)
    large_case("f32", {1, 300}, 1, 1, 5, 131)
  end)

  support.on_gpu("repeats its bits over a long sequence, and keeps a NaN in its own", function()
    local x, offsets = tide.randn({20000, 2, 64}, {dtype = "bf16"}), i32 {0, 9001, 9100, 20000}
    local function op(q, k, v, decay)
      return tide.linear_attention(q, k, v, {decay = decay, offsets = offsets})
    end
    local inputs = {x, x, x, tide.rand {20000, 2} * -0.01}
    local clean = support.results(op, inputs, tide.contiguous)
    x:narrow(1, 9002, 99):fill_(0 / 0)
    for i, result in ipairs(support.results(op, inputs, tide.contiguous)) do
      support.near(result:narrow(1, 1, 9001), clean[i]:narrow(1, 1, 9001), 0, "before, result " .. i)
      support.near(result:narrow(1, 9101, 10900), clean[i]:narrow(1, 9101, 10900), 0, "after, result " .. i)
    end
    support.fails(function()
      tide.linear_attention(x, x, x, {offsets = i32 {0, 15000, 100, 20000}})
    end, "offsets holds 100,")
  end)

  support.on_both("gives the same whole, in uneven chunks and token by token", function()
    for _, normalize in ipairs {false, true} do
      local q, k, v = tide.rand {2, 75, 2, 8}, tide.rand {2, 75, 2, 8}, tide.randn {2, 75, 4, 5}
      local decay = -tide.rand {2, 75, 4}
      local whole, final = tide.linear_attention(q, k, v, {decay = decay, normalize = normalize, return_state = true})
      local first, state = 1, nil
      for _, count in ipairs {1, 40, 0, 3, 31} do
        local function part(x)
          return x:narrow(2, first, count)
        end
        local options, out = {decay = part(decay), normalize = normalize, state = state, return_state = true}
        out, state = tide.linear_attention(part(q), part(k), part(v), options)
        support.near(out, part(whole), 1e-5, "chunk")
        first = first + count
      end
      support.near(state, final, 1e-5, "state after chunks")
      state = support.strided(tide.zeros_like(final))
      for t = 1, 75 do
        local out = tide.linear_attention_update(q:select(2, t), k:select(2, t), v:select(2, t), state,
          {decay = decay:select(2, t), normalize = normalize})
        support.near(out, whole:select(2, t), 1e-5, "token")
      end
      support.near(state, final, 1e-5, "state after tokens")
    end
  end)

  support.on_both("carries the sum of keys in a normalised state", function()
    local one = tide.ones {1, 1, 1, 1}
    local first, state = tide.linear_attention(one, one, one * 2, {normalize = true, return_state = true})
    assert.near(2, first:item(), 1e-5)
    assert.near(3, tide.linear_attention(one, one, one * 4, {normalize = true, state = state}):item(), 1e-5)
  end)

  support.on_both("forgets everything at a steep decay, with finite gradients", function()
    for _, rate in ipairs {-100, -math.huge} do
      local function own_token(q, k, v, decay)
        return (q * k):sum(-1, {keepdim = true}) * v + decay:exp():unsqueeze(-1)
      end
      local shape = {1, 130, 1, 16}
      local inputs = {tide.randn(shape), tide.randn(shape), tide.randn(shape), tide.full({1, 130, 1}, rate)}
      local expected = support.results(own_token, inputs, support.strided)
      local actual = support.results(function(q, k, v, decay)
        return tide.linear_attention(q, k, v, {decay = decay})
      end, inputs, support.strided)
      for i = 1, 4 do
        support.near(actual[i], expected[i], 1e-5, "result " .. i)
      end
      assert.is_true(actual[5]:abs():max():item() < 1e-2)
    end
  end)

  support.on_gpu("takes more than 65,535 heads in all", function()
    local x = tide.randn({10923, 32, 6, 16}, {dtype = "bf16"})
    local last = x:narrow(1, 10923, 1)
    support.near(tide.linear_attention(x, x, x):narrow(1, 10923, 1), tide.linear_attention(last, last, last), 0)
  end)

  support.on_both("takes empty input", function()
    for _, shape in ipairs {{0, 4, 2, 8}, {2, 0, 2, 8}, {2, 4, 2, 0}} do
      local q, v = tide.ones(shape, {requires_grad = true}), tide.ones {shape[1], shape[2], 4, 3}
      local decay = tide.zeros({shape[1], shape[2], 4}, {requires_grad = true})
      local total = tide.linear_attention(q, q, v, {decay = decay}):sum()
      total:backward()
      assert.same({0, 0, shape}, {total:item(), decay.grad:sum():item(), q.grad:shape()})
    end
  end)

  support.on_both("keeps a sequence's NaN, and the padding's, to itself", function()
    local x = tide.ones {6, 1, 4}
    x:narrow(1, 3, 4):fill_(0 / 0)
    local out = tide.linear_attention(x, x, x, {offsets = i32 {0, 2, 4}, normalize = true, eps = 0})
    assert.same({8, 0}, {out:narrow(1, 1, 2):sum():item(), out:narrow(1, 5, 2):sum():item()})
  end)

  support.on_both("refuses bad arguments", function()
    local x, packed = tide.ones {1, 4, 2, 8}, tide.ones {4, 2, 8}
    for message, arguments in pairs {
      ["q must be [B,L,G,D]"] = {packed, packed, packed},
      ["k must have shape [1,4,2,8]"] = {x, tide.ones {1, 4, 2, 4}, x},
      ["must divide those of v"] = {x, x, tide.ones {1, 4, 3, 8}},
      ["decay must have shape [1,4,2]"] = {x, x, x, {decay = packed}},
      ["state must have shape [1,2,8,9]"] = {x, x, x, {state = tide.ones {1, 2, 8, 8}, normalize = true}},
      ["offsets holds 5, but must start at 0, never fall, and stay within the 4 rows"] =
        {packed, packed, packed, {offsets = i32 {0, 5}}},
      ["offsets holds 4,"] = {packed, packed, packed, {offsets = i32 {4}}},
      ["offsets holds 2,"] = {packed, packed, packed, {offsets = i32 {0, 3, 2}}},
      ["offsets holds 1,"] = {packed, packed, packed, {offsets = i32 {1, 4}}},
    } do
      support.fails(function()
        tide.linear_attention(unpack(arguments))
      end, "linear_attention", message)
    end
    support.fails(function()
      tide.linear_attention_update(packed, packed, packed, tide.ones({4, 2, 8, 8}, {requires_grad = true}))
    end, "requires a gradient")
  end)

  support.on_both("is a layer, which carries its state", function()
    local layer, x = tide.nn.LinearAttention {width = 16, heads = 4, key_heads = 2, key_size = 6}, tide.randn {2, 9, 16}
    local _, state = layer(x:narrow(2, 1, 5), {return_state = true})
    local rest = layer(x:narrow(2, 6, 4), {state = state})
    support.near(rest, layer(x):narrow(2, 6, 4), 1e-5)
    rest:sum():backward()
    assert.is_true(layer.qkv.weight.grad:norm():item() > 0)
  end)
end)
