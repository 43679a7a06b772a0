local support = require "spec.support"
local tide = require "tide"

-- The captured function, and one that tells how often its Lua code has run.
local function counted(fn)
  local calls = 0
  return tide.capture(function(...)
    calls = calls + 1
    return fn(...)
  end), function() return calls end
end

describe("capture", function()
  support.on_both("executes once per call, and replays from the third on the GPU", function(device)
    local total = tide.zeros {1}
    local add, calls = counted(function(x) total:add_(x) end)
    for i = 1, 5 do
      add(tide.tensor {i})
      assert.same({i * (i + 1) / 2, device == "cuda" and math.min(i, 2) or i}, {total:item(), calls()})
    end
  end)

  support.on_both("copies arguments in and gives fresh results, in nested tables too", function()
    local double = tide.capture(function(batch) return {x = batch.x:mul_(2)}, nil, "done" end)
    local inputs, results = {}, {}
    for i = 1, 4 do
      inputs[i] = support.strided(tide.tensor {i, -i})
      results[i] = {double {x = inputs[i]}}
    end
    for i = 1, 4 do
      assert.same({{i, -i}, {2 * i, -2 * i}, "done"}, {inputs[i]:totable(), results[i][1].x:totable(), results[i][3]})
    end
  end)

  support.on_both("tells shapes, dtypes and numbers apart", function(device)
    local scale, calls = counted(function(x, factor) return x:sum() * factor end)
    for round = 1, 4 do
      for _, case in ipairs {{2, "f32", 3}, {5, "f32", 3}, {2, "f64", 3}, {2, "f32", 0.5}} do
        local size, dtype, factor = unpack(case)
        local y = scale(tide.full({size}, round, {dtype = dtype}), factor)
        assert.same({size * round * factor, dtype}, {y:item(), y:dtype()})
      end
    end
    assert.equal(device == "cuda" and 8 or 16, calls())
  end)

  support.on_both("tells training from evaluation", function(device)
    local layer = tide.nn.Dropout(1)
    local run, calls = counted(function(x) return layer(x):sum() end)
    for round = 1, 8 do
      layer:train(round % 2 == 0)
      assert.equal(round % 2 * 3, run(tide.ones {3}):item())
    end
    assert.equal(device == "cuda" and 4 or 8, calls())
  end)

  support.on_both("refuses to read a value, to yield, or to copy in a tracked tensor", function()
    local x = tide.ones {1}
    for _, read in ipairs {x.item, x.totable, tide.synchronize} do
      support.fails(function() tide.capture(read)(x) end, "inside a captured function")
    end
    support.fails(coroutine.wrap(tide.capture(function() coroutine.yield() end)), "cannot yield")
    support.fails(function() tide.capture(tide.neg)(tide.ones({1}, {requires_grad = true})) end, "requires a gradient")
    assert.equal(1, x:item())
  end)

  support.on_both("is usable after an error while recording", function()
    local weight, broken = tide.ones({2}, {requires_grad = true}), false
    local run = tide.capture(function(x)
      weight.grad = nil
      local y = (weight * x):sum()
      assert(not broken, "broken on purpose")
      y:backward()
      return y
    end)
    run(tide.ones {2})
    broken = true
    support.fails(function() run(tide.ones {2}) end, "broken on purpose")
    broken = false
    for i = 1, 4 do
      assert.same({i + 1, {i, 1}}, {run(tide.tensor {i, 1}):item(), weight.grad:totable()})
    end
  end)

  support.on_both("trains as the plain function does, under a changing rate", function()
    local function losses(wrap)
      tide.seed(3)
      local model = tide.models.GPT {vocab = 11, context = 8, layers = 1, heads = 2, width = 16, dropout = 0.1}
      local optimizer, list = tide.optim.AdamW(model:parameters(), {clip = 1}), {}
      local step = wrap(function(ids)
        optimizer:zero_grad()
        local loss = tide.cross_entropy(model(ids), ids)
        loss:backward()
        optimizer:step()
        return loss:detach()
      end)
      for i = 1, 8 do
        optimizer:set_lr(0.002 * i)
        list[i] = step(tide.randint(0, 11, {4, 8}))
      end
      return tide.stack(list)
    end
    support.near(losses(tide.capture), losses(function(fn) return fn end), 1e-4)
  end)

  support.on_both("accumulates gradients, with zero_grad, set_lr and step outside", function()
    local weight, expected = tide.zeros({1}, {requires_grad = true}), 0
    local optimizer = tide.optim.SGD {weight}
    local accumulate = tide.capture(function(x) tide.backward(weight * x) end)
    for round = 1, 3 do
      optimizer:zero_grad()
      for i = 1, 3 do
        accumulate(tide.tensor {round * i})
      end
      optimizer:set_lr(round)
      optimizer:step()
      expected = expected - 6 * round * round
      assert.same({6 * round, expected}, {weight.grad:item(), weight:item()})
    end
    weight.grad = nil
    accumulate(tide.tensor {7})
    assert.equal(7, weight.grad:item())
  end)

  support.on_both("follows set_lr between replays", function()
    local weight = tide.zeros({1}, {requires_grad = true})
    local optimizer = tide.optim.SGD {weight}
    local step = tide.capture(function() optimizer:step() end)
    weight.grad = tide.ones {1}
    for i = 1, 5 do
      optimizer:set_lr(i)
      step()
      assert.equal(-i * (i + 1) / 2, weight:item())
    end
  end)

  support.on_both("follows a model that is converted", function()
    local layer = tide.nn.Linear(1, 1, {bias = false})
    local run = tide.capture(function() return layer.weight * 2 end)
    for i, dtype in ipairs {"f32", "f32", "f32", "f64", "f64", "f64"} do
      layer:to(dtype):load_state {weight = tide.tensor {{i}}}
      local y = run()
      assert.same({2 * i, dtype}, {y:item(), y:dtype()})
    end
  end)

  support.on_gpu("keeps outside tensors alive", function()
    local outside = {tide.full({2 ^ 22}, 3)}
    local run = tide.capture(function() return outside[1]:max() end)
    run()
    run()
    outside[1] = nil
    tide.trim_memory()
    local other = tide.full({2 ^ 22}, 5)
    assert.same({3, 5}, {run():item(), other:max():item()})
  end)

  support.on_both("makes literal tensors anew on each call", function()
    local long = support.integers({3000}, 1, 1).data
    local run = tide.capture(function(x) return tide.tensor {1, 2}:add_(x) + tide.tensor(long):sum() end)
    for i = 1, 4 do
      assert.same({3001 + i, 3002 + i}, run(tide.tensor {i}):totable())
      tide.trim_memory()
    end
  end)

  support.on_both("draws a new attention mask on each replay, which backward shares", function(device)
    local options = {dtype = device == "cuda" and "f16" or "f32"}
    local q, k = tide.randn({2, 64, 2, 64}, options), tide.randn({2, 64, 2, 64}, options)
    local v, before = tide.ones({2, 64, 2, 64}, options), nil
    v.requires_grad = true
    local run = tide.capture(function(grad)
      local out = tide.attention(q, k, v, {dropout = 0.1})
      return out, tide.grad(out, v, {grads = grad})
    end)
    local grad = tide.randn({2, 64, 2, 64}, options)
    for _ = 1, 4 do
      local out, dv = run(grad)
      support.near(dv:to("f32"):sum(2), (out:to("f32") * grad):sum(2), 1e-2) -- both are grad times the kept weights
      assert.is_true(not before or support.relative_error(out, before) > 0.02)
      before = out
    end
  end)

  support.on_both("follows the seed between replays", function()
    local x, masks = tide.ones {256}, {}
    local run = tide.capture(function() return x:dropout(0.5) end)
    for i, seed in ipairs {1, 1, 2, 3, 2} do
      tide.seed(seed)
      masks[i] = run():totable()
    end
    assert.same({masks[1], masks[3]}, {masks[2], masks[5]})
    assert.are_not.same(masks[3], masks[4])
  end)
end)
