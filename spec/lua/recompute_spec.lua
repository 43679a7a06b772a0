local support = require "spec.support"
local tide = require "tide"

local on_both, fails, nn = support.on_both, support.fails, tide.nn

local function plainly(fn, ...)
  return fn(...)
end

local function weight(...)
  return nn.parameter(tide.randn {...} / 3)
end

local function values(tensors)
  local list = {}
  for i, tensor in ipairs(tensors) do
    list[i] = tensor:totable()
  end
  return list
end

local function grads_of(parameters)
  local list = {}
  for i, parameter in ipairs(parameters) do
    list[i] = parameter.grad:totable()
  end
  return list
end

-- A loss over nested calls, with tied weights, two generators and an input that needs no gradient.
local function network(call)
  tide.deterministic(true)
  tide.seed(3)
  local own, w, gain, x = tide.Generator(9), weight(48, 16), weight(16), tide.randn {2, 5, 16}
  local function inner(h)
    local qkv = h:linear(w):reshape {2, 5, 3, 16}
    local q, k, v = qkv:narrow(3, 1, 1), qkv:narrow(3, 2, 1), qkv:narrow(3, 3, 1)
    return tide.attention(q, k, v, {causal = true, dropout = 0.2}):reshape {2, 5, 16}
  end
  local function middle(h)
    return call(inner, h:dropout(0.3, {generator = own})):tanh():mul_(h)
  end
  local function block(given)
    return tide.add_norm(call(middle, given.h), gain, {dropout = 0.1, residual = given.list[1], return_sum = true})
  end
  return function()
    local h, sum = x, nil
    for _ = 1, 2 do
      local given = {h = h, list = {sum}}
      h, sum = call(block, given)
      given.h = nil
    end
    return (h * sum):mean()
  end, {w, gain}, own
end

describe("tide.recompute", function()
  support.on_gpu("gives a GPT large enough for the fused MLP the same gradients", function()
    tide.deterministic(true)
    local model = tide.models.GPT {vocab = 101, context = 256, layers = 2, heads = 2, width = 128}:to("bf16")
    local ids, parameters = tide.randint(0, 101, {9, 256}), model:parameters()
    local plain = tide.grad(model:loss(ids, ids), parameters)
    model.config.recompute = true
    for i, grad in ipairs(tide.grad(model:loss(ids, ids), parameters)) do
      assert.is_true(grad:eq(plain[i]):all():item())
    end
  end)

  on_both("gives a plain call's gradients bit for bit, and leaves the generators as it does", function()
    local outcomes = {}
    for i, call in ipairs {plainly, tide.recompute} do
      local forward, parameters, own = network(call)
      local loss, between = forward(), tide.rand {2}
      local by_grad = values(tide.grad(loss, parameters, {retain = true}))
      loss:backward()
      forward():backward()
      outcomes[i] = {values {loss, between}, by_grad, grads_of(parameters), own:state(), tide.rand {2}:totable()}
      fails(function() loss:backward() end, "an earlier backward released")
    end
    assert.same(outcomes[1], outcomes[2])
  end)

  on_both("replays each step's own dropout inside a captured function", function()
    local outcomes = {}
    for i, call in ipairs {plainly, tide.recompute} do
      local forward, parameters = network(call)
      local step = tide.capture(function() return tide.grad(forward(), parameters) end)
      outcomes[i] = {values(step()), values(step()), values(step()), values(step())}
    end
    assert.same(outcomes[1], outcomes[2])
    assert.are_not.same(outcomes[2][3], outcomes[2][4])
  end)

  on_both("passes any values through, and runs fn again only if backward needs it", function()
    local x, calls = weight(3), 0
    local function fn(...)
      calls = calls + 1
      assert.same({4, "a"}, {select("#", ...), (select(3, ...))})
      tide.seed(7)
      return nil, select(2, ...):exp():sin(), false, nil
    end
    local results = (function(...) return {n = select("#", ...), ...} end)(tide.recompute(fn, nil, x, "a", nil))
    assert.same({4, false, 1}, {results.n, results[3], calls})
    tide.seed(8)
    results[2]:sum():backward()
    assert.same({2, 8}, {calls, tide.default_generator():state().seed})
    support.near(x.grad, x:exp():cos() * x:exp(), 1e-6)
    assert.is_false(select(2, tide.no_grad(tide.recompute, fn, nil, x, "a", nil)).requires_grad)
  end)

  -- In a process of its own, where no earlier spec has left free memory beside a live tensor.
  on_both("saves memory with no collection by hand, and more when nested", function(device)
    local output = support.shell(("$TIDE --device %s spec/fixtures/recompute_peaks.lua"):format(device))
    local plain, halves, nested = output:match "^(%d+)\t(%d+)\t(%d+)\n$"
    assert.is_true(plain and tonumber(halves) < 0.8 * plain and tonumber(nested) < 0.45 * plain, output)
  end)

  on_both("refuses a second run that would differ", function()
    local x, linear, dropout = weight(2, 4), nn.Linear(4, 4), nn.Dropout(0.5)
    local function after(change, fn, ...)
      local loss = tide.recompute(fn, x):sum()
      tide.no_grad(change)
      fails(function() loss:backward() end, ...)
    end
    local function dropped(h) return dropout(h):exp() end
    after(function() dropout:eval() end, dropped, "recompute ran other ops", "train or eval mode")
    after(function() dropout:train() end, dropped, "recompute drew more random numbers")
    after(function() dropout:eval() end, function(h) return dropout(h:exp()) end, "recompute ran fewer ops")
    after(function() x:add_(1) end, linear, "an argument of recompute", "changed in place before backward")
    after(function() linear.bias:add_(1) end, linear, "linear inside recompute has since been changed in place")
    fails(function() tide.recompute(tide.add_, x * 2, 1) end, "changed in place by fn")
    fails(function() tide.recompute(function() x:exp():sum():backward() end) end, "until it has returned")
    fails(function() coroutine.wrap(tide.recompute)(coroutine.yield) end, "recompute: fn cannot yield")
    fails(function() tide.recompute(x) end, "recompute: fn must be a module or a function")
    support.near(tide.grad(x:exp():sum(), x), x:exp(), 1e-6)
  end)
end)

describe("backward's on_ready", function()
  on_both("names each leaf once, as soon as its gradient is whole", function()
    for _, call in ipairs {plainly, tide.recompute} do
      local tied, first, last, hooked = weight(4, 4), weight(4, 4), weight(8, 4), weight(4)
      local names, events, seen = {[tied] = "tied", [first] = "first", [last] = "last", [hooked] = "hooked"}, {}, {}
      hooked:register_hook(function(grad) return grad * 2 end)
      local h = call(function(x) return x:linear(tied):tanh():linear(first) end, tide.randn {3, 4})
      h:register_hook(function() table.insert(events, "between") end)
      local loss = call(function() return (h * hooked):linear(last:narrow(1, 2, 4)):linear(tied):sum() end)
      loss:backward {on_ready = function(leaf)
        table.insert(events, names[leaf])
        seen[leaf] = leaf.grad:totable()
      end}
      assert.same({"last", "hooked", "between", "first", "tied"}, events)
      for leaf in pairs(names) do
        assert.same(leaf.grad:totable(), seen[leaf])
      end
    end
    local alone, got = weight(1), nil
    alone:backward {on_ready = function(leaf) got = leaf.grad:item() end}
    assert.equal(1, got)
  end)
end)
