local reference = require "spec.reference.models"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_cpu, fails, near = support.on_both, support.on_cpu, support.fails, support.near

local VOCAB, TOLERANCE = 23, 1e-4
local CONFIGS = {
  GPT = {context = 12},
  Llama = {
    kv_heads = 1, head_size = 16, hidden = 24, tied = false, rope_base = 50,
    rope_scaling = {kind = "llama3", factor = 4, original_context = 16, low_turns = 0.5, high_turns = 2},
  },
  Hybrid = {layers = 3, kv_heads = 1, hidden = 24, window = 3, groups = 2, state_size = 8},
}

-- With weights large enough that every part of it matters.
local function new_model(name, changes)
  local config = {vocab = VOCAB, layers = 2, heads = 2, width = 16}
  for _, values in ipairs {CONFIGS[name], changes} do
    for key, value in pairs(values) do
      config[key] = value
    end
  end
  tide.seed(3)
  local model = tide.models[name](config)
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():add_(tide.randn(parameter:shape()) * 0.3)
  end
  return model
end

local i32 = support.i32

local function all_near(actual, expected, tolerance)
  assert.equal(#expected, #actual)
  for i, tensor in ipairs(expected) do
    near(actual[i], tensor, tolerance, "tensor " .. i)
  end
end

for _, name in ipairs {"GPT", "Llama", "Hybrid"} do
  describe(name, function()
    on_both("agrees with its definition, in values and in the slope along each parameter", function(device)
      local model = new_model(name):to(device == "cpu" and "f64" or "f32")
      local ids, mix, weights = tide.randint(0, VOCAB, {7}), tide.randn {7, VOCAB}, {}
      for key, tensor in pairs(model:state()) do
        weights[key] = tensor:totable()
      end
      local function expected()
        return tide.tensor(reference[name](model.config, weights, ids:totable()), {dtype = "f64"})
      end
      local logits = model(ids:unsqueeze(1))[1]
      near(logits, expected(), device == "cpu" and 1e-10 or TOLERANCE)
      logits:backward(mix:to(logits:dtype()))
      for key, parameter in model:named_parameters() do
        local direction, sides = tide.randn(parameter:shape(), {dtype = "f64"}), {}
        for side, step in ipairs {1e-6, -1e-6, 0} do
          weights[key] = (parameter:detach() + direction * step):totable()
          sides[side] = step ~= 0 and (expected() * mix):sum():item()
        end
        local slope, allowed = (parameter.grad * direction):sum():item(), device == "cpu" and 1e-6 or 1e-3
        assert.near((sides[1] - sides[2]) / 2e-6, slope, allowed * (1 + parameter.grad:norm():item()), key)
      end
    end)

    on_both("gives each packed document what it gives alone, gradients included", function()
      local model, bounds = new_model(name), {0, 5, 5, 6, 18, 21, 21, 21}
      local ids, weights, alone = tide.randint(0, VOCAB, {40}), tide.randn {21, VOCAB}, {}
      for i = 2, #bounds do
        if bounds[i] > bounds[i - 1] then
          alone[#alone + 1] = model(ids:slice(1, bounds[i - 1] + 1, bounds[i]):unsqueeze(1))[1]
        end
      end
      local expected, packed = tide.cat(alone), model(ids, {offsets = i32(bounds)})
      assert.is_true(packed:isfinite():all():item())
      near(packed:narrow(1, 1, 21), expected, TOLERANCE)
      all_near(tide.grad((packed:narrow(1, 1, 21) * weights):sum(), model:parameters()),
        tide.grad((expected * weights):sum(), model:parameters()), 10 * TOLERANCE)
    end)

    on_both("has a loss that is the cross-entropy of its logits", function()
      local model, ids, targets = new_model(name), tide.randint(0, VOCAB, {9}), tide.randint(0, VOCAB, {9})
      local offsets, parameters = i32 {0, 4, 9}, model:parameters()
      targets[4] = -100
      local plain = tide.cross_entropy(model(ids, {offsets = offsets}), targets, {reduction = "sum"})
      local fused = model:loss(ids, targets, {offsets = offsets, reduction = "sum"})
      near(fused, plain, TOLERANCE)
      all_near(tide.grad(fused, parameters), tide.grad(plain, parameters), TOLERANCE)
      function model:forward(...)
        return tide.models.Decoder.forward(self, ...) * 3
      end
      plain = tide.cross_entropy(model(ids, {offsets = offsets}), targets, {reduction = "sum"})
      near(tide.train.language_loss(model) {ids = ids, targets = targets, offsets = offsets}, plain, TOLERANCE)
    end)

    on_both("gives ragged chunks through a cache what it gives whole rows", function()
      local model, ids = new_model(name), tide.randint(0, VOCAB, {3, 12})
      local whole, cache = model(ids), model:new_cache {batch = 3, capacity = 12}
      for _, last_only in ipairs {false, true} do
        local used = {0, 0, 0}
        for _, lengths in ipairs {{5, 0, 2}, {1, 0, 1}, {0, 4, 1}, {1, 1, 1}, {5, 2, 0}, {0, 5, 7}} do
          local chunk = tide.randint(0, VOCAB, {3, math.max(unpack(lengths))})
          for row, length in ipairs(lengths) do
            chunk[row]:narrow(1, 1, length):copy_(ids[row]:narrow(1, used[row] + 1, length))
          end
          local logits = model(chunk, {cache = cache, lengths = i32(lengths), last_only = last_only})
          assert.same({3, last_only and 1 or chunk:size(2), VOCAB}, logits:shape())
          for row, length in ipairs(lengths) do
            local count = last_only and math.min(length, 1) or length
            used[row] = used[row] + length
            near(logits[row]:narrow(1, 1, count), whole[row]:narrow(1, used[row] - count + 1, count), TOLERANCE)
          end
        end
        assert.same(used, cache.lengths:totable())
        cache:reset()
      end
      near(model(ids, {lengths = i32 {12, 1, 7}, last_only = true})[3], whole[3]:narrow(1, 7, 1), TOLERANCE)
    end)

    on_both("gives packed chunks through a cache what it gives whole rows", function()
      local model, ids = new_model(name), tide.randint(0, VOCAB, {3, 12})
      local whole, cache = model(ids), model:new_cache {batch = 3, capacity = 12}
      for _, last_only in ipairs {false, true} do
        local used = {0, 0, 0}
        for _, lengths in ipairs {{5, 0, 2}, {1, 0, 0}, {0, 4, 1}, {6, 8, 9}} do
          local parts, offsets = {}, {0}
          for row, length in ipairs(lengths) do
            parts[row], offsets[row + 1] = ids[row]:narrow(1, used[row] + 1, length), offsets[row] + length
          end
          parts[4] = ids[1]:narrow(1, 1, used[1] % 2) -- padding, in some chunks
          local logits = model(tide.cat(parts), {cache = cache, offsets = i32(offsets), last_only = last_only})
          for row, length in ipairs(lengths) do
            local count = last_only and math.min(length, 1) or length
            local own = last_only and logits[row]:narrow(1, 1, count) or logits:narrow(1, offsets[row] + 1, count)
            used[row] = used[row] + length
            near(own, whole[row]:narrow(1, used[row] - count + 1, count), TOLERANCE)
          end
        end
        assert.same(used, cache.lengths:totable())
        cache:reset()
      end
    end)

    on_both("goes on from a row that is emptied, and from one that is kept", function()
      local model, ids = new_model(name), tide.randint(0, VOCAB, {2, 6})
      local whole, cache = model(ids), model:new_cache {batch = 2, capacity = 8}
      model(ids:narrow(2, 1, 4), {cache = cache})
      local chunk = tide.stack {ids[1]:narrow(1, 1, 2), ids[2]:narrow(1, 5, 2)}
      local expected = tide.stack {whole[1]:narrow(1, 1, 2), whole[2]:narrow(1, 5, 2)}
      near(model(chunk, {cache = cache:truncate {0, 9}}), expected, TOLERANCE)
    end)

    for how, rewind in pairs {
      truncate = function(cache) cache:truncate(2) end, lengths = function(cache) cache.lengths:sub_(3) end,
    } do
      on_both("is rewound through " .. how .. " in every block, or refuses if it has a recurrent state", function()
        local model, ids = new_model(name, {layers = 4}), tide.randint(0, VOCAB, {2, 7})
        local other = tide.cat({ids:narrow(2, 1, 2), (ids:narrow(2, 3, 2) + 1) % VOCAB}, 2)
        local cache = model:new_cache {batch = 2, capacity = 9}
        local step = tide.capture(function(id) return model(id, {cache = cache}) end)
        for at = 1, 5 do
          step(ids:narrow(2, at, 1))
        end
        if name ~= "Hybrid" then
          rewind(cache)
          local logits = tide.cat({step(other:narrow(2, 3, 1)), step(other:narrow(2, 4, 1))}, 2)
          return near(logits, model(other):narrow(2, 3, 2), TOLERANCE)
        end
        fails(function()
          rewind(cache)
          return how == "lengths" and step(other:narrow(2, 3, 1))
        end, "from 2 tokens", "recurrent state holds 5")
        cache.lengths:add_(how == "lengths" and 3 or 0)
        near(model(ids:narrow(2, 6, 2), {cache = cache}), model(ids):narrow(2, 6, 2), TOLERANCE)
      end)
    end

    on_both("decodes in a captured step", function()
      for dtype, tolerance in pairs {f32 = TOLERANCE, bf16 = 0.1} do
        local model, ids = new_model(name):to(dtype):eval(), tide.randint(0, VOCAB, {2, 8})
        local whole, cache = model(ids), model:new_cache {batch = 2, capacity = 8}
        local step = tide.capture(function(id)
          return model(id, {cache = cache, last_only = true})
        end)
        for at = 1, 8 do
          local logits = step(ids:narrow(2, at, 1))
          assert.equal(dtype, logits:dtype())
          near(logits, whole:narrow(2, at, 1), tolerance, dtype)
        end
      end
    end)

    on_both("refuses a chunk that overflows the cache, and goes on as before", function()
      local model, ids = new_model(name), tide.randint(0, VOCAB, {2, 6})
      local cache = model:new_cache {batch = 2, capacity = 6}
      model(ids:narrow(2, 1, 4), {cache = cache})
      fails(function() model(ids, {cache = cache, lengths = i32 {1, 3}}) end, "needs 7 rows", "capacity is 6")
      near(model(ids:narrow(2, 5, 2), {cache = cache}), model(ids):narrow(2, 5, 2), TOLERANCE)
    end)

    on_both("refuses a packed document longer than its context", function()
      local model, ids = new_model(name, {context = 4}), tide.randint(0, VOCAB, {9})
      fails(function() model(ids, {offsets = i32 {0, 4, 9}}) end, "5 tokens, more than the context of 4")
    end)

    on_both("learns packed documents in a captured step", function(device)
      local model = new_model(name):to(device == "cuda" and "bf16" or "f32")
      local optimizer = tide.optim.AdamW(model:parameters(), {lr = 0.02})
      local step = tide.capture(function(ids, targets, offsets)
        optimizer:zero_grad()
        local loss = tide.cross_entropy(model(ids, {offsets = offsets}), targets)
        loss:backward()
        optimizer:step()
        return loss
      end)
      local ids, losses = tide.randint(0, VOCAB, {16}), {}
      for i = 1, 20 do
        losses[i] = step(ids, (ids + 1) % VOCAB, i32 {0, 4 + i % 5, 16, 16}):item()
      end
      assert.is_true(losses[20] < losses[1] / 3, table.concat(losses, " "))
    end)

    on_both("has the same gradients when it recomputes its blocks", function()
      local function gradients(recompute)
        local model = new_model(name, {recompute = recompute, dropout = name == "GPT" and 0.2 or nil})
        local ids, grads = tide.randint(0, VOCAB, {9}), {}
        tide.cross_entropy(model(ids, {offsets = i32 {0, 4, 9}}), ids):backward()
        for i, parameter in ipairs(model:parameters()) do
          grads[i] = parameter.grad
        end
        return grads
      end
      all_near(gradients(true), gradients(false), TOLERANCE)
    end)

    on_cpu("is rebuilt from its config, and names what is wrong with a call", function()
      local model, ids = new_model(name), tide.randint(0, VOCAB, {2, 4})
      near(tide.models[name](model.config):load_state(model:state())(ids), model(ids), 0)
      fails(function() new_model(name, {layer = 2}) end, name, "layer")
      fails(function() new_model(name, {hidden = 0}) end, name .. ": hidden")
      fails(function() model(ids[1]) end, name .. ": ids must be [batch,length]")
      fails(function() model(ids, {offsets = i32 {0, 8}}) end, "ids must be [total]")
      fails(function() model(ids[1], {offsets = i32 {0, 4}, last_only = true}) end, "no other option")
      fails(function() model(ids, {lengths = i32 {1}}) end, "lengths must be i32 [2]")
      fails(function() model(ids, {cache = model:new_cache {batch = 3, capacity = 4}}) end, "ids must be [3,length]")
      fails(function() model(ids, {cache = new_model(name):new_cache {batch = 2, capacity = 4}}) end, "this model's")
      fails(function() new_model(name, {context = 3})(ids) end, "at most 3")
      fails(function() new_model(name, {context = 3}):new_cache {batch = 1, capacity = 4} end, "context of 3")
    end)
  end)
end

describe("a model's cache", function()
  on_both("serves blocks that are called one by one", function()
    local model, ids = new_model("Llama"), tide.randint(0, VOCAB, {2, 5})
    local cache = model:new_cache {batch = 2, capacity = 5}
    for at = 1, 4, 2 do
      local chunk = ids:narrow(2, at, 2)
      local layout, x, residual = model:layout(chunk, {cache = cache}), model:embed(chunk), nil
      for i, block in ipairs(model.blocks) do
        assert.same({at - 1, at - 1}, cache.blocks[i].lengths:totable())
        x, residual = tide.no_grad(block, x, residual, layout, cache.blocks[i])
        assert.is_true(rawequal(cache.lengths, cache.blocks[i].lengths))
      end
    end
    near(model(ids:narrow(2, 5, 1), {cache = cache}), model(ids):narrow(2, 5, 1), TOLERANCE)
  end)

  on_both("forgets a chunk whose call failed, or refuses to go on if a recurrent state took it", function()
    for _, name in ipairs {"Llama", "Hybrid"} do
      local model, ids = new_model(name), tide.randint(0, VOCAB, {1, 5})
      local cache, rest = model:new_cache {batch = 1, capacity = 5}, ids:narrow(2, 3, 3)
      model(ids:narrow(2, 1, 2), {cache = cache})
      model.blocks[2].forward = function() error("no memory") end
      fails(function() model(rest, {cache = cache}) end, "no memory")
      model.blocks[2].forward = nil
      if name == "Llama" then
        near(model(rest, {cache = cache}), model(ids):narrow(2, 3, 3), TOLERANCE)
      else
        fails(function() model(rest, {cache = cache}) end, "recurrent state")
      end
    end
  end)

  on_cpu("will not truncate a state whose rows it cannot find", function()
    local model = new_model("Llama")
    for _, state in ipairs {{sums = tide.ones {2}}, {tide.ones {3, 2}}, {reset = print}} do
      model.blocks[2].new_cache = function() return state end
      fails(function() model:new_cache {batch = 2, capacity = 4}:truncate(0) end, "truncate: block 2", "use reset")
    end
  end)

  on_both("counts tokens with no attention, and has no capacity then", function()
    local model, ids = new_model("Hybrid", {attention_every = 9}), tide.randint(0, VOCAB, {1, 5})
    local cache = model:new_cache {batch = 1, capacity = 1}
    model(ids:narrow(2, 1, 4), {cache = cache})
    fails(function() cache:truncate(3) end, "truncate", "recurrent state holds 4")
    near(model(ids:narrow(2, 5, 1), {cache = cache}), model(ids):narrow(2, 5, 1), TOLERANCE)
    assert.same({5}, cache.lengths:totable())
  end)
end)

describe("packed_positions", function()
  on_both("counts from the start of each sequence, and gives 0 after the last", function()
    for _ = 1, 20 do
      local bounds, expected = {0}, {}
      for sequence = 1, math.random(0, 9) do
        for position = 0, support.pick {0, 0, 1, 7, 300} - 1 do
          expected[#expected + 1] = position
        end
        bounds[sequence + 1] = #expected
      end
      for _ = 1, math.random(0, 2) do
        expected[#expected + 1] = 0
      end
      local offsets = i32(bounds):unsqueeze(2):expand(-1, 2):contiguous():select(2, 1)
      assert.same(expected, tide.packed_positions(offsets, #expected, {context = 300}):totable())
    end
    fails(function() tide.packed_positions(tide.arange(3), 2) end, "packed_positions: offsets", "i32")
    fails(function() tide.packed_positions(i32 {}, 2) end, "[sequences+1]")
    fails(function() tide.packed_positions(i32 {0}, -1) end, "total")
  end)
end)

describe("a rotary Attention", function()
  on_both("keeps its frequencies exact and out of its state", function()
    local layer = tide.nn.Rotary(8, {base = 100, scaling = {kind = "linear", factor = 4}})
    local x = tide.randn {1, 1, 2, 8}
    near(layer(x, {start = 400000}), x:rotary {base = 100, start = 100000}, 1e-6)
    near(layer:to("bf16")(x, {start = 400000}), x:rotary {base = 100, start = 100000}, 1e-6)
    assert.same({}, layer:state())
  end)

  on_cpu("refuses a scaling that it does not have", function()
    local function make(rotary, width)
      return function() tide.nn.Attention {width = width or 8, heads = 2, rotary = rotary} end
    end
    fails(make {scaling = {kind = "longrope"}}, "scaling.kind", "linear, llama3")
    fails(make {scaling = {kind = "llama3", factor = 2}}, "scaling.original_context")
    fails(make {scaling = {kind = "linear", factor = 2, low_turns = 1}}, "low_turns")
    fails(make {base = 0}, "base")
    fails(make({}, 6), "even")
  end)
end)
