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

local function check_plan(expected, fn, ...)
  local captured = tide.capture(fn)
  assert.same(expected, steps(captured, ...))
  for _ = 1, 3 do
    support.near(captured(...), fn(...):detach(), 1e-5)
  end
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
  end)

  planned("computes a cheap value again in backward", function()
    local w = tide.randn({8, 8}, {requires_grad = true})
    local expected = {"cumsum", "relu square", "cumsum", "cumsum", "(relu) square_backward relu_backward", "cumsum"}
    check_plan(expected, function()
      local y = w:cumsum():relu():square():cumsum()
      return (tide.grad(y, w, {grads = y:detach()}))
    end)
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
    assert.matches(("plan_spec.lua:%d,%d"):format(line + 2, line + 3), places.fused)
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
