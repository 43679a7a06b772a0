local plan = require "tide.plan"
local support = require "spec.support"
local tide = require "tide"

local function planned(name, body)
  support.on_both(name, function(device)
    local before = plan.on_cpu
    plan.on_cpu = true
    local ok, problem = xpcall(body, debug.traceback, device)
    plan.on_cpu = before
    assert(ok, problem)
  end)
end

-- The ops of each step.
local function steps(captured, ...)
  local list = {}
  for line in tide.explain(captured, ...):gmatch "\n *[%d.]+  +[^\n]*" do
    list[#list + 1] = line:match "^%s*%S+  +.-  +(%S.-)  " or line:match "^%s*%S+  +.-  +(%S.-) *$"
  end
  return list
end

-- Checks the planned function against the plain one, and gives its steps with a bar between them.
local function plan_of(fn, ...)
  local captured = tide.capture(fn)
  for _ = 1, 3 do
    support.near(captured(...), fn(...):detach(), 1e-5)
  end
  return table.concat(steps(captured, ...), "|")
end

local function check_plan(expected, fn, ...)
  assert.equal(table.concat(expected, "|"), plan_of(fn, ...))
end

local function unit(x)
  return x * (x:square():mean(-1, {keepdim = true}) + 1e-6):rsqrt()
end

describe("a plan", function()
  planned("makes one kernel of a norm or a KL written by hand, unless fusion is off", function()
    local x, y = tide.randn {3, 4, 8}, tide.randn {3, 4, 8}
    check_plan({"square mean add rsqrt mul"}, unit, x)
    check_plan({"softmax_forward log_softmax_forward log_softmax_forward sub mul sum"}, function()
      return (y:softmax() * (y:log_softmax() - x:log_softmax())):sum(-1)
    end)
    assert.same({"square", "mean", "add", "rsqrt", "mul"}, steps(tide.capture(unit, {fuse = false}), x))
  end)

  planned("drops dead results and needless copies, and writes a cat's parts into place", function()
    local x = tide.randn {4, 8}
    check_plan({"matmul"}, function()
      local _ = x:exp():cumsum()
      return x:clone():matmul(x:transpose())
    end)
    check_plan({"mul sub mul add copy copy"}, function()
      local a, b = unpack(x:split(4, -1))
      return tide.cat({a * 2 - b, b * 3 + a}, -1)
    end)
  end)

  planned("keeps the work of a function that is only there to be timed", function()
    local x = tide.randn {4, 8}
    assert.same({"exp sin"}, steps(tide.capture(function() x:exp():sin() end)))
    local y = tide.randn({4, 8}, {requires_grad = true})
    assert.same({"add"}, steps(tide.capture(function() tide.grad(y + 1, y, {grads = x}) end)))
  end)

  planned("computes a cheap value again in backward", function()
    local w = tide.randn({8, 8}, {requires_grad = true})
    local expected = {"cumsum", "relu square", "cumsum", "cumsum", "(relu) square_backward relu_backward", "cumsum"}
    check_plan(expected, function()
      local y = w:cumsum():relu():square():cumsum()
      return (tide.grad(y, w, {grads = y:detach()}))
    end)
  end)

  planned("fuses a value with the readers of its parts, and parts with the reader of their whole", function()
    local x, c = tide.randn {6, 8}, tide.randn {8}
    assert.not_matches("|", plan_of(function()
      local y = x:tanh()
      local a, b = unpack(y:split(4, -1))
      return y * c + tide.cat({-b, a}, -1) * c
    end))
    check_plan({"exp clone"}, function() return x:exp():transpose():contiguous() end)
  end)

  planned("fuses rotary with a norm of each head, in both directions, but leaves it alone otherwise", function()
    local x, grad = tide.randn({8, 5, 2, 8}, {requires_grad = true}), tide.randn {8, 5, 2, 8}
    local function turned() return unit(x):rotary {start = 3, base = 50} end
    local tables = "ramp|lt|rotary_forward|mul|"
    assert.equal(tables .. "square mean add rsqrt mul mul rotary_forward", plan_of(turned))
    assert.matches(tables .. "[^|]*rotary_backward[^|]*$", plan_of(function()
      return (tide.grad(turned(), x, {grads = grad}))
    end))
    assert.equal("rotary_forward", plan_of(function() return x:rotary() end))
  end)

  planned("fuses dropout, which draws what it would have drawn", function()
    local x = tide.randn({7, 11}, {requires_grad = true})
    local function gradient() return (tide.grad(x:sin():dropout(0.4):exp():sum(), x)) end
    local captured = tide.capture(gradient)
    assert.matches("dropout_mask|.*sin dropout exp_backward dropout sin_backward$", table.concat(steps(captured), "|"))
    for seed = 1, 3 do
      tide.seed(seed)
      local expected = gradient()
      tide.seed(seed)
      support.near(captured(), expected, 1e-5)
    end
    assert.same({"random_key", "dropout"}, steps(tide.capture(function() return x:dropout(0.4) end)))
  end)

  planned("runs dropout itself, and keeps its key, when the rest of its group has moved away", function()
    local x = tide.randn {7, 11}
    local function moved()
      local kept = x:dropout(0.4)
      local later = kept:sin()
      return later * kept:cumsum():cumsum()
    end
    tide.seed(2)
    local expected = moved()
    tide.seed(2)
    support.near(tide.capture(moved)(), expected, 1e-5)
    local ran = {}
    for _, op in ipairs(tide.profile(tide.capture(moved), {device = "cpu"}).ops) do
      ran[op.op] = true
    end
    assert.same({true}, {ran.dropout, ran["fused dropout"]})
  end)

  planned("turns by the positions as they were, though they change before its kernel runs", function()
    plan_of(function(x)
      local positions = tide.arange(5)
      local before = x:rotary {positions = positions}
      local after = x:rotary {positions = positions:mul_(3)}
      return before:cumsum() + after:cumsum()
    end, tide.randn {4, 5, 4, 8})
  end)

  planned("makes one pass over the logits of a loss that is written by hand, and reports a bad id", function()
    local x, ids = tide.randn({6, 40}, {requires_grad = true}), tide.tensor({1, 9, 39, 0, 3, 3}, {dtype = "i64"})
    local function gradient() return (tide.grad(-x:log_softmax():pick(ids):mean(), x)) end
    assert.matches("|log_softmax_forward scatter log_softmax_backward$", plan_of(gradient))
    ids[2] = 40
    support.fails(function() tide.capture(gradient)():totable() end, "index holds 40")
  end)

  planned("writes gradients over the zeros of zero_grad, which it then leaves out", function()
    local x, w, unused = tide.randn {4, 8}, tide.randn({8, 8}, {requires_grad = true}), tide.nn.parameter(tide.ones {2})
    local optimizer = tide.optim.SGD {w, unused}
    local function gradient()
      optimizer:zero_grad()
      x:linear(w):backward(x)
      return w.grad
    end
    gradient()
    assert.equal("matmul", plan_of(gradient))
    unused:sum():backward()
    assert.equal("zero_grad|matmul", plan_of(gradient))
    unused:sum():backward()
    tide.capture(gradient)()
    assert.same({0, 0}, unused.grad:totable())
  end)

  planned("keeps apart rows of one length, where each of the one's elements is a row of the other", function()
    local x, ids = tide.randn({4, 3, 3}, {requires_grad = true}), tide.tensor({0, 2, 1, 2}, {dtype = "i64"})
    plan_of(function() return (tide.grad(tide.cross_entropy(x:softmax():square():sum(-1) * 2, ids), x)) end)
  end)

  planned("knows that an optimiser writes its master weights", function()
    local w = tide.ones({4}, {dtype = "bf16", requires_grad = true})
    local optimizer = tide.optim.SGD({w}, {lr = 0.25, weight_decay = 0})
    w:sum():backward()
    local master = optimizer:state()["1.master"]
    local step = tide.capture(function()
      local before = master:clone()
      optimizer:step()
      return before - master
    end)
    for _ = 1, 3 do
      assert.same({0.25, 0.25, 0.25, 0.25}, step():totable())
    end
  end)

  planned("writes a sum over the rows straight to where it is wanted", function()
    local x, total = tide.randn {6, 8}, tide.zeros {2, 8}
    assert.equal("exp sum", plan_of(function() return total[2]:copy_(x:exp():sum(1)) end))
  end)

  planned("does not bring forward what recompute does again, which would keep it", function()
    local x, w = tide.randn {32768, 8}, tide.randn({8, 8}, {requires_grad = true})
    local function block(y) return y:sin():matmul(w):exp():matmul(w):tanh():matmul(w) end
    local function arena(run)
      return tonumber(tide.explain(tide.capture(function()
        local y = x
        for _ = 1, 8 do
          y = run(block, y)
        end
        return (tide.grad(y:sum(), w))
      end)):match "arena of ([%d.]+)")
    end
    assert.is_true(arena(tide.recompute) <= 16) -- of 1 MiB each: the blocks' inputs, and one block
    assert.is_true(arena(function(fn, y) return fn(y) end) >= 32)
  end)

  support.on_gpu("writes each result of a fused function into place", function()
    local gate = tide.fuse(function(a, b) return a:silu() * b, a + b end)
    local x = tide.randn {6, 16}
    assert.equal("fuse fuse copy copy", plan_of(function() return tide.cat({gate(unpack(x:split(8, -1)))}, -1) end))
  end)

  planned("still rounds at a cast, and before a comparison", function()
    local x = tide.tensor {1 + 2 ^ -10, 3}
    assert.same({0, 2}, tide.capture(function() return x:to "bf16":to "f32" - 1 end)():totable())
    local a, b = tide.tensor({1 + 2 ^ -7}, {dtype = "bf16"}), tide.tensor({1 + 2 ^ -6}, {dtype = "bf16"})
    assert.same({true}, tide.capture(function() return (a * a):eq(b) end)():totable())
  end)

  planned("fuses cross-entropy with what makes its logits, and still reports a bad target", function()
    local x, ids = tide.randn({6, 10}, {requires_grad = true}), tide.tensor({1, 9, -100, 0, 3, 3}, {dtype = "i64"})
    local function gradient() return (tide.grad(tide.cross_entropy(x:tanh() * 3, ids), x)) end
    local captured = tide.capture(gradient)
    assert.is_nil(table.concat(steps(captured), " "):find "cross_entropy_backward")
    support.near(captured(), gradient(), 1e-5)
    ids[2] = 10
    support.fails(function() captured():totable() end, "cross_entropy", "targets holds 10")
  end)

  planned("runs an op that may report a fault, though its result is dead", function()
    local x = tide.ones {2, 2}
    local run = tide.capture(function(ids) return tide.embedding(ids, x) and x + 1 end)
    support.fails(function() run(tide.tensor({5}, {dtype = "i64"})):totable() end, "embedding")
  end)

  planned("runs what came before an error, and gives memory to what Lua keeps", function()
    local total, kept = tide.zeros {2}, nil
    support.fails(tide.capture(function()
      kept = total:add_(1):exp():log() * 3
      error("broken on purpose")
    end), "broken on purpose")
    assert.same({1, 1}, total:totable())
    support.near(kept, tide.tensor {3, 3}, 1e-6)
  end)

  planned("names its lines, and says why ops are apart", function()
    local line = debug.getinfo(1, "l").currentline
    local captured = tide.capture(function(x)
      local y = x:exp()
      y = y:sin()
      return y:add_(1) + y:transpose()
    end)
    local text = tide.explain(captured, tide.randn {4, 4})
    assert.matches(("plan_spec.lua:%d,%d,%d +exp sin add"):format(line + 2, line + 3, line + 4), text)
    assert.matches("add is apart from add at .*: it uses another view", text)
    local places = {}
    for _, op in ipairs(tide.profile(function() captured(tide.ones {4, 4}) end, {device = "cpu"}).ops) do
      places[op.op] = op.place
    end
    assert.matches(("plan_spec.lua:%d,%d"):format(line + 2, line + 3), places["fused exp sin add"])
  end)

  planned("gives the same bits in the first call as in a replay", function()
    tide.deterministic(true)
    local function gradients(calls)
      tide.seed(1)
      local layer = tide.nn.Linear(16, 16):to "bf16"
      local scale = tide.randn({16}, {dtype = "bf16", requires_grad = true})
      local x, optimizer = tide.randn({8, 16}, {dtype = "bf16"}), tide.optim.SGD {scale, layer.weight, layer.bias}
      local step = tide.capture(function()
        local loss = unit(layer(x * scale):tanh() * scale):sin():mean()
        optimizer:zero_grad()
        loss:backward()
      end)
      for _ = 1, calls do
        step()
      end
      return {scale.grad:totable(), layer.weight.grad:totable(), layer.bias.grad:totable()}
    end
    assert.same(gradients(4), gradients(1))
  end)

  planned("shares one arena among all lengths, and needs no more in its first call", function(device)
    local w = tide.randn({64, 64}, {requires_grad = true})
    local function peak(lengths, calls)
      local step = tide.capture(function(x)
        for _ = 1, 4 do
          x = x:matmul(w):tanh()
        end
        x:sum():backward()
        return x:sum()
      end)
      for _, length in ipairs(lengths) do
        for _ = 1, calls do
          step(tide.zeros {length, 64})
        end
      end
      assert.equal(0, step(tide.zeros {lengths[1], 64}):item())
      tide.trim_memory()
      local live = tide.memory(device).live
      step = nil -- luacheck: ignore
      tide.trim_memory()
      return live - tide.memory(device).live
    end
    local longest = peak({64}, 3)
    assert.is_true(longest >= 4 * 64 * 64 * 4)
    assert.is_true(peak({8, 16, 24, 32, 48, 64, 40, 56}, 3) <= 1.25 * longest)
  end)

  support.on_gpu("takes no memory but its arena, in the first call too", function()
    local x = tide.ones {2 ^ 18}
    local run = tide.capture(function()
      local y = x
      for _ = 1, 8 do
        y = y:cumsum() * 0
      end
      return y:sum()
    end, {fuse = false})
    tide.trim_memory()
    local before = tide.memory().live
    assert.equal(0, run():item())
    assert.is_true(tide.memory().peak - before < 2.5 * 2 ^ 20)
  end)

  support.on_gpu("of a warm function is traced once", function()
    local runs = 0
    local double = tide.capture(function(x)
      runs = runs + 1
      return x * 2
    end, {warm = true})
    for i = 1, 3 do
      assert.same({2 * i, 1}, {double(tide.tensor {i}):item(), runs})
    end
  end)
end)
