local array = require "spec.reference.array"
local reference = require "spec.reference.delta_rule"
local support = require "spec.support"
local tide = require "tide"
local util = require "tide.util"

local i32, joined = support.i32, support.joined

-- `plain` is linear attention with a decay for each key channel, which has the same kernels.
local function random_case(what, dtype, leading, offsets, plain)
  local groups, size, width = math.random(2), math.random(2, 5), math.random(4)
  local heads = groups * math.random(2)
  local unit = not plain and support.maybe(true) or nil
  local options = {scale = support.maybe(0.3), unit = unit, offsets = offsets, plain = plain}
  local q = support.random(joined(leading, groups, size), -1, 1)
  local k = support.random(q.shape, -0.6, 0.6)
  local beta = not plain and support.maybe(support.random(joined(leading, heads), 0, 1)) or nil
  local decay = support.random(joined(leading, heads, plain and size or support.maybe(size)), -1, 0)
  local state = support.maybe(support.random({offsets and #offsets - 1 or leading[1], heads, size, width}, -1, 1))
  support.agrees(what, dtype, function(a, b, c, d, e, f)
    return (plain and tide.linear_attention or tide.delta_rule)(a, b, c, {
      scale = options.scale, unit = options.unit, return_state = true, beta = d, decay = e,
      offsets = offsets and support.strided(i32(offsets)), state = f and f:to(dtype == "f64" and "f64" or "f32"),
    })
  end, function(a, b, c, d, e, f)
    return reference(a, b, c, d, e, f, options)
  end, q, k, support.random(joined(leading, heads, width)), beta, (plain or math.random(4) > 1) and decay or nil, state)
end

-- The three uses of the kernels. Each takes q, k, v, beta, the decay, the state and more options.
local function delta(q, k, v, beta, decay, state, options)
  options = util.merged({beta = beta, decay = decay, state = state, return_state = true, unit = true}, options)
  return tide.delta_rule(q, k, v, options)
end

local function uncorrected(q, k, v, beta, decay, state, options)
  options = util.merged({decay = decay, state = state, return_state = true}, options)
  return tide.linear_attention(q, k, (v * beta:unsqueeze(-1)):to(v:dtype()), options)
end

local KINDS = {{name = "gated", op = delta}, {name = "KDA", op = delta, channels = true},
  {name = "GLA", op = uncorrected, channels = true}}
local GATED, KDA, GLA = unpack(KINDS)

-- q, k, v, beta, a slow decay and a state.
local function inputs_of(kind, dtype, leading, groups, heads, size, width, sequences)
  local function randn(...)
    return tide.randn(joined(leading, ...), {dtype = dtype})
  end
  return {randn(groups, size), randn(groups, size), randn(heads, width), tide.rand(joined(leading, heads)),
    tide.rand(joined(leading, heads, kind.channels and size or nil)) * -0.05,
    tide.randn({sequences or leading[1], heads, size, width}, {dtype = dtype == "f64" and "f64" or "f32"})}
end

-- `given` may have offsets and lengths as lists, and by how much the case magnifies roundings.
local function matches_cpu(kind, what, inputs, given)
  local q, v = inputs[1], inputs[3]
  given = given or {}
  what = ("%s, %s, %s [%s] Dv=%d"):format(kind.name, what, q:dtype(), table.concat(q:shape(), ","), v:size(-1))
  support.matches_cpu(what, support.TOLERANCE[q:dtype()] * (given.magnifies or 1), function(a, b, c, d, e, f)
    local function counts(list)
      return list and i32(list):to(a:device())
    end
    return kind.op(a, b, c, d, e, f, {scale = 0.25, offsets = counts(given.offsets), lengths = counts(given.lengths)})
  end, unpack(inputs))
end

-- Hopper has kernels of its own for half precision with these sizes of head.
local function each_family(visit)
  for _, case in ipairs {{GATED, "bf16", 128}, {GATED, "f16", 64}, {GATED, "f32", 24}, {KDA, "bf16", 128},
    {KDA, "f32", 24}, {GLA, "bf16", 128}, {GLA, "f32", 24}} do
    visit(unpack(case))
  end
end

describe("delta_rule", function()
  support.on_both("agrees with the reference", function(device)
    for case = 1, device == "cpu" and 60 or 18 do
      local dtype = support.pick(device == "cpu" and support.FLOATS or {"f32", "bf16"})
      if case % 2 == 0 then
        random_case("batch " .. case, dtype, {math.random(2), math.random(11)}, nil, case % 3 == 0)
      else
        local offsets = {0}
        for i = 1, math.random(3) do
          offsets[i + 1] = offsets[i] + math.random(0, 5)
        end
        random_case("packed " .. case, dtype, {offsets[#offsets] + math.random(2)}, offsets, case % 3 == 0)
      end
    end
  end)

  support.on_cpu("agrees with the reference at beta 0, 1 and 2, with one key, and at decays of 0 and -100", function()
    for _, case in ipairs {{0, -0.1}, {1, 0}, {2, 0}, {1, -100}} do
      local q, v, key = support.random {1, 20, 1, 3}, support.random {1, 20, 1, 2}, support.random {3}
      local k = array.build(q.shape, function(at) return key.data[at[4]] end)
      local beta, decay = support.random({1, 20, 1}, case[1], case[1]), support.random({1, 20, 1}, case[2], case[2])
      support.agrees("beta " .. case[1], "f64", delta, function(a, b, c, d, e, f)
        return reference(a, b, c, d, e, f, {unit = true})
      end, q, k, v, beta, decay, support.random {1, 1, 3, 2})
    end
  end)

  support.on_gpu("matches the CPU over many chunks, batched, packed and padded", function()
    each_family(function(kind, dtype, size)
      matches_cpu(kind, "batched", inputs_of(kind, dtype, {2, 300}, 1, 2, size, size))
      local offsets = {0, 0, 70, 70, 71, 103, 295, 295}
      matches_cpu(kind, "packed", inputs_of(kind, dtype, {300}, 2, 2, size, size, #offsets - 1), {offsets = offsets})
      matches_cpu(kind, "padded", inputs_of(kind, dtype, {3, 80}, 1, 3, size, size), {lengths = {80, 0, 33}})
    end)
  end)

  support.on_gpu("matches the CPU with odd and wide heads", function()
    for _, case in ipairs {
      {GATED, "bf16", 33, 17}, {KDA, "f16", 200, 72}, {KDA, "bf16", 270, 9}, {GATED, "f32", 130, 150},
      {GLA, "f32", 131, 5}, {GLA, "f16", 20, 260},
    } do
      local kind, dtype, size, width = unpack(case)
      local inputs = inputs_of(kind, dtype, {1, 70}, 1, 2, size, width)
      inputs[5] = inputs[5]:to(dtype)
      matches_cpu(kind, "a decay of q's dtype", inputs)
      matches_cpu(kind, "one token", inputs_of(kind, dtype, {3, 1}, 1, 2, size, width), {lengths = {1, 0, 1}})
    end
  end)

  support.on_gpu("matches the CPU with no options, and on more heads than the GPU runs at once", function()
    local q, k, v = unpack((tide.randn({1, 200, 6, 64}, {dtype = "bf16"}) / 10):split({2, 2, 2}, 3))
    support.matches_cpu("no options", support.TOLERANCE.bf16, tide.delta_rule, q, k, v)
    matches_cpu(KDA, "many heads", inputs_of(KDA, "bf16", {5, 20}, 4, 16, 16, 128))
  end)

  support.on_gpu("matches the CPU at beta 0, 1 and 2, and with one key throughout a chunk", function()
    each_family(function(kind, dtype, size)
      for beta = 0, kind == GLA and -1 or 2 do
        local inputs = inputs_of(kind, dtype, {1, 130}, 1, 2, size, size)
        inputs[4]:fill_(beta)
        matches_cpu(kind, "beta " .. beta, inputs)
        inputs[2]:narrow(2, 2, 63):copy_(inputs[2]:narrow(2, 1, 1):clone())
        -- At 2 each token reflects the state, so no error fades, and what they write is large and nearly cancels.
        matches_cpu(kind, "one key, beta " .. beta, inputs, {magnifies = beta == 2 and 5 or 1})
      end
    end)
  end)

  support.on_gpu("matches the CPU at a decay of 0, and with steep decays among slow ones", function()
    each_family(function(kind, dtype, size)
      local inputs = inputs_of(kind, dtype, {1, 130}, 1, 2, size, size)
      local slow = inputs[5]
      inputs[5] = tide.zeros_like(slow)
      matches_cpu(kind, "no decay", inputs)
      inputs[5] = tide.rand(slow:shape()):lt(0.1):where(-100, slow)
      matches_cpu(kind, "some of -100", inputs)
    end)
  end)

  support.on_both("forgets everything at a steep decay, with finite gradients", function()
    each_family(function(kind, dtype, size)
      for _, rate in ipairs {-100, -math.huge} do
        local inputs = inputs_of(kind, dtype, {1, 70}, 1, 1, size, size)
        inputs[5]:fill_(rate)
        local actual = support.results(function(q, k, v, beta, decay, state)
          return (kind.op(q, k, v, beta, decay, state))
        end, inputs, support.strided)
        local expected = support.results(function(q, k, v, beta)
          local lengths = kind == GLA and 1 or (q * q):sum(-1):sqrt() * (k * k):sum(-1):sqrt()
          return ((q * k):sum(-1) / lengths * beta):unsqueeze(-1) * v
        end, {unpack(inputs, 1, 4)}, support.exact_on_cpu)
        for i = 1, 5 do
          support.near(actual[i], expected[i], support.TOLERANCE[dtype], kind.name .. ", result " .. i)
        end
        assert.is_true(actual[6]:abs():max():item() < support.TOLERANCE[dtype] * actual[5]:abs():max():item())
        assert.is_true(actual[7]:abs():max():item() < 1e-30)
      end
    end)
  end)

  support.on_both("gives the same values and gradients when cut at any point with its state carried", function(device)
    each_family(function(kind, dtype, size)
      local length = device == "cpu" and 7 or 70
      size = device == "cpu" and 8 or size
      local inputs = inputs_of(kind, dtype, {1, length}, 1, 2, size, size)
      local whole = support.results(kind.op, inputs, tide.detach)
      for cut = 0, length do
        local function in_two(...)
          local all, outs, state = {...}, {}, select(6, ...)
          for half, span in ipairs {{1, cut}, {cut + 1, length - cut}} do
            local parts = {}
            for i = 1, 5 do
              parts[i] = all[i]:narrow(2, span[1], span[2])
            end
            outs[half], state = kind.op(parts[1], parts[2], parts[3], parts[4], parts[5], state)
          end
          return tide.cat(outs, 2), state
        end
        for i, result in ipairs(support.results(in_two, inputs, tide.detach)) do
          local what = ("%s cut at %d, result %d"):format(kind.name, cut, i)
          support.near(result, whole[i], support.TOLERANCE[dtype], what)
        end
      end
    end)
  end)

  support.on_both("gives the same token by token, and leaves a row of length 0 alone", function()
    each_family(function(kind, dtype, size)
      local q, k, v, beta, decay, first = unpack(inputs_of(kind, dtype, {2, 9}, 1, 2, size, size))
      beta = kind == GLA and tide.ones_like(beta) or beta:to(dtype)
      local whole, final = kind.op(q, k, v, beta, decay, first, {lengths = i32 {9, 4}, scale = 0.5})
      local state = support.strided(first:clone())
      for _, x in ipairs {q, k, v, beta, decay} do
        x:select(1, 2):narrow(1, 5, 5):fill_(0 / 0)
      end
      for t = 1, 9 do
        local options = {decay = decay:select(2, t), lengths = i32 {1, t <= 4 and 1 or 0}, scale = 0.5}
        if kind ~= GLA then
          options.beta, options.unit = beta:select(2, t), true
        end
        local update = kind == GLA and tide.linear_attention_update or tide.delta_rule_update
        local out = update(q:select(2, t), k:select(2, t), v:select(2, t), state, options)
        support.near(out, whole:select(2, t), support.TOLERANCE[dtype], kind.name .. " token")
      end
      support.near(state, final, support.TOLERANCE[dtype], kind.name .. " state")
    end)
  end)

  support.on_both("gives padding no gradient, and the other tokens those that they have alone", function()
    for _, kind in ipairs(KINDS) do
      local inputs = inputs_of(kind, "f32", {1, 9}, 1, 2, 24, 24)
      local actual = support.results(function(q, k, v, beta, decay, state)
        local out, final = kind.op(q, k, v, beta, decay, state, {lengths = i32 {4}})
        return out:narrow(2, 1, 4), final
      end, inputs, tide.detach)
      local expected = support.results(function(q, k, v, beta, decay, state)
        local function real(x)
          return x:narrow(2, 1, 4)
        end
        return kind.op(real(q), real(k), real(v), real(beta), real(decay), state)
      end, inputs, tide.detach)
      for i, result in ipairs(actual) do
        support.near(result, expected[i], support.TOLERANCE.f32, ("%s, result %d"):format(kind.name, i))
      end
    end
  end)

  support.on_both("updates a state with inputs that are views of it", function()
    local state = tide.randn {2, 2, 24, 24}
    local copy, token = state:clone(), state:select(3, 1):narrow(2, 1, 1)
    local q, v = token:clone(), state:select(3, 2):clone()
    local expected = tide.delta_rule_update(q, q, v, copy, {unit = true})
    support.near(tide.delta_rule_update(token, token, state:select(3, 2), state, {unit = true}), expected, 0)
    support.near(state, copy, 0)
  end)

  support.on_gpu("is captured, both whole and as an update", function()
    local q, k, v, beta, decay, state = unpack(inputs_of(KDA, "bf16", {2, 40}, 1, 2, 128, 128))
    local whole = tide.capture(function(values) return delta(q, k, values, beta, decay, state) end)
    local carried = state:clone()
    local step = tide.capture(function(a, b, c, d, e)
      return tide.delta_rule_update(a, b, c, carried, {beta = d, decay = e, unit = true})
    end)
    local expected = delta(q, k, v, beta, decay, state)
    for t = 1, 3 do
      support.near(whole(v), expected, 0, "whole")
      local out = step(q:select(2, t), k:select(2, t), v:select(2, t), beta:select(2, t), decay:select(2, t))
      support.near(out, expected:select(2, t), support.TOLERANCE.bf16, "token")
    end
  end)

  support.on_both("keeps a sequence's NaN, and the padding's, to itself", function(device)
    local first, second, rows = unpack(device == "cpu" and {5, 9, 12} or {75, 170, 200}) -- enough for Hopper's kernels
    each_family(function(kind, dtype, size)
      local inputs, clean = inputs_of(kind, dtype, {rows}, 1, 1, size, size, 2), {}
      for i = 1, 5 do
        clean[i] = inputs[i]:narrow(1, 1, first):unsqueeze(1):clone()
        inputs[i]:narrow(1, first + 1, kind == GLA and i == 4 and 0 or rows - first):fill_(0 / 0)
      end
      clean[6] = inputs[6]:narrow(1, 1, 1)
      local expected = support.results(function(...) return (kind.op(...)) end, clean, tide.detach)
      local actual = support.results(function(q, k, v, beta, decay, state)
        local out = kind.op(q, k, v, beta, decay, state, {offsets = i32 {0, first, second}})
        assert.equal(0, out:narrow(1, second + 1, rows - second):abs():sum():item())
        return out:narrow(1, 1, first):unsqueeze(1)
      end, inputs, tide.detach)
      for _, i in ipairs(kind == GLA and {2, 3, 4, 6} or {2, 3, 4, 5, 6}) do
        local what = ("%s, gradient %d"):format(kind.name, i)
        support.near(actual[i]:narrow(1, 1, first), expected[i]:squeeze(1), support.TOLERANCE[dtype], what)
        assert.equal(0, actual[i]:narrow(1, second + 1, rows - second):abs():sum():item(), what)
      end
    end)
  end)

  support.on_both("normalises linear attention with a decay for each channel", function()
    for _, dtype in ipairs {"f32", "bf16"} do
      local q, k, v = unpack(tide.rand({1, 40, 6, 8}, {dtype = dtype}):split({2, 2, 2}, 3))
      local inputs = {q, k, v - 0.5, -tide.rand {1, 40, 2}}
      local function results(spread)
        return support.results(function(a, b, c, decay)
          return tide.linear_attention(a, b, c, {decay = spread(decay), normalize = true, return_state = true})
        end, inputs, support.strided)
      end
      local expected = results(function(decay) return decay end)
      for i, actual in ipairs(results(function(decay) return decay:unsqueeze(-1):expand {1, 40, 2, 8} end)) do
        support.near(actual, expected[i], support.TOLERANCE[dtype], "result " .. i)
      end
    end
  end)

  support.on_gpu("takes more than 65,535 heads in all, and rows more than 2^31 elements apart #large", function()
    local many = tide.randn({10923, 20, 6, 16}, {dtype = "bf16"})
    local far = tide.empty({3, 2 ^ 30 + 64}, {dtype = "bf16"}):narrow(2, 1, 64):copy_(tide.randn {3, 64})
    for _, x in ipairs {many, far:unsqueeze(2):unsqueeze(1)} do
      local function last_results(input)
        return support.results(function(a)
          local out = tide.delta_rule(a, a, a, {unit = true, decay = -a:abs()})
          return out:narrow(1, out:size(1), 1)
        end, {input}, tide.detach)
      end
      local actual, expected = last_results(x), last_results(x:narrow(1, x:size(1), 1):contiguous())
      support.near(actual[1], expected[1], 0)
      support.near(actual[2]:narrow(1, x:size(1), 1), expected[2], 0)
    end
  end)

  support.on_both("takes empty input, and passes its state through", function()
    for _, shape in ipairs {{0, 4, 2, 8}, {2, 0, 2, 8}, {2, 4, 2, 0}} do
      local q, v = tide.ones(shape, {requires_grad = true}), tide.ones {shape[1], shape[2], 4, 3}
      local beta = tide.ones({shape[1], shape[2], 4}, {requires_grad = true})
      local state = tide.ones({shape[1], 4, shape[4], 3}, {requires_grad = true})
      local out, final = delta(q, q, v, beta, -beta, state)
      local total = out:sum() + final:sum()
      total:backward()
      assert.same({state:numel(), state:numel(), 0, shape},
        {total:item(), state.grad:sum():item(), beta.grad:sum():item(), q.grad:shape()})
      assert.same(v:shape(), tide.delta_rule(q, q, v):shape())
    end
  end)

  support.on_both("refuses bad arguments", function()
    local x, packed = tide.ones {1, 4, 2, 8}, tide.ones {4, 2, 8}
    for message, arguments in pairs {
      ["q must be [B,L,G,D]"] = {packed, packed, packed},
      ["must divide those of v"] = {x, x, tide.ones {1, 4, 3, 8}},
      ["beta must have shape [1,4,2]"] = {x, x, x, {beta = x}},
      ["decay must have shape [1,4,2,8]"] = {x, x, tide.ones {1, 4, 2, 5}, {decay = tide.ones {1, 4, 2, 5}}},
      ["state must have shape [1,2,8,8]"] = {x, x, x, {state = x}},
      ["normalize"] = {x, x, x, {normalize = true}},
      ["offsets holds 5,"] = {packed, packed, packed, {offsets = i32 {0, 5}}},
      ["offsets holds 4,"] = {packed, packed, packed, {offsets = i32 {4}}},
      ["offsets holds 2,"] = {packed, packed, packed, {offsets = i32 {0, 3, 2}}},
      ["lengths holds 5,"] = {x, x, x, {lengths = i32 {5}}},
    } do
      support.fails(function()
        tide.delta_rule(unpack(arguments))
      end, "delta_rule", message)
    end
    support.fails(function()
      local beta = tide.ones({4, 2}, {requires_grad = true})
      tide.delta_rule_update(packed, packed, packed, tide.ones {4, 2, 8, 8}, {beta = beta})
    end, "delta_rule_update", "requires a gradient")
  end)
end)

describe("nn.GatedDeltaNet", function()
  support.on_both("gives the same batched, packed, and in steps from its cache", function()
    local layer = tide.nn.GatedDeltaNet {width = 12, heads = 4, key_heads = 2, key_size = 6, head_size = 5}
    local x = tide.randn {2, 9, 12}
    local whole = layer(x)
    support.near(layer(x:flatten(1, 2), {offsets = i32 {0, 9, 9, 18}}), whole:flatten(1, 2), 1e-5, "packed")
    tide.no_grad(function()
      local cache, first = layer:new_cache {batch = 2}, 1
      for _, count in ipairs {4, 1, 1, 3} do
        support.near(layer(x:narrow(2, first, count), {cache = cache}), whole:narrow(2, first, count), 1e-5, "cached")
        first = first + count
      end
    end)
    whole:sum():backward()
    for _, parameter in ipairs(layer:parameters()) do
      assert.is_true(parameter.grad:norm():item() > 0)
    end
  end)

  support.on_both("learns packed text, three to one with attention, and generates it from its state", function()
    local model = tide.models.Qwen3_5 {vocab = 8, layers = 4, heads = 2, width = 16, hidden = 16}
    for i, block in ipairs(model.blocks) do
      assert.equal(i < 4 and "GatedDeltaNet" or "Attention", block.mixer.class_name)
    end
    -- The documents start apart and then agree, so a model must remember the first token.
    local ids, targets = i32 {1, 3, 3, 3, 4, 2, 3, 3, 3, 5}, i32 {3, 3, 3, 4, 6, 3, 3, 3, 5, 7}
    local offsets, optimizer = i32 {0, 5, 10}, tide.optim.AdamW(model:parameters(), {lr = 0.01})
    for _ = 1, 80 do
      optimizer:zero_grad()
      model:loss(ids, targets, {offsets = offsets}):backward()
      optimizer:step()
    end
    assert.same({{3, 3, 3, 4, 6}, {3, 3, 3, 5, 7}}, tide.generate(model, {{1}, {2}}, {max_tokens = 5, temperature = 0}))
  end)
end)
