local support = require "spec.support"
local tide = require "tide"

local function leaf(values, dtype)
  return tide.tensor(values, {dtype = dtype, requires_grad = true})
end

describe("backward", function()
  support.on_cpu("walks a chain 100,000 deep", function()
    local x = leaf(1, "f64")
    local y = x
    for _ = 1, 100000 do
      y = y * 1.00001
    end
    y:backward()
    assert.near(1.00001 ^ 100000, x.grad:item(), 1e-9)
  end)

  support.on_both("visits each node of stacked diamonds once", function()
    local x, visits = leaf(1, "f64"), 0
    local y = x * 1
    y:register_hook(function() visits = visits + 1 end)
    for _ = 1, 30 do
      y = y * 2 + y
    end
    y:backward()
    assert.same({3 ^ 30, 1}, {x.grad:item(), visits})
  end)

  support.on_both("accumulates into gradients that share no memory", function()
    local a, b, seed = leaf {1, 2}, leaf {3, 4}, tide.tensor {1, 10}
    tide.backward(a + b, seed)
    tide.backward((a * a):sum())
    assert.same({{3, 14}, {1, 10}, {1, 10}}, {a.grad:totable(), b.grad:totable(), seed:totable()})
    a.grad = nil
    a:sum():backward()
    assert.same({1, 1}, a.grad:totable())
  end)

  support.on_both("keeps the graph on request, and refuses a spent one", function()
    local x = leaf {2, 3}
    local y = (x * x):sum()
    y:backward {retain = true}
    y:backward()
    support.fails(function() y:backward() end, "an earlier backward released", "retain = true")
    assert.same({8, 12}, x.grad:totable())
  end)

  support.on_both("refuses a changed saved tensor before any gradient changes", function()
    local x, other, factor = leaf {1, 2}, leaf {1, 2}, tide.tensor {3, 4}
    local y = (x * factor + other):sum()
    factor[1]:add_(1)
    support.fails(function() y:backward() end, "mul saved", "changed in place")
    assert.is_nil(other.grad)
  end)

  support.on_both("refuses a write to a leaf or its views, outside no_grad", function()
    local x = leaf {1, 2}
    support.fails(function() x:add_(1) end, "add_", "tide.no_grad")
    support.fails(function() x[1] = 5 end, "tide.no_grad")
    support.fails(function() x:reshape({2, 1}):zero_() end, "tide.no_grad")
    tide.no_grad(x.add_, x, 1)
    assert.same({{2, 3}, true}, {x:totable(), x.requires_grad})
  end)

  support.on_both("refuses outputs that it cannot start from", function()
    local y = leaf {1, 2} * 2
    support.fails(function() y:backward() end, "not one number")
    support.fails(function() y:backward(tide.ones {3}) end, "grad must be a tensor of shape [2]")
    support.fails(function() y:detach():sum():backward() end, "no tensor that requires a gradient")
    support.fails(function() leaf({1}, "i32") end, "only floating-point")
  end)

  support.on_both("sums a half-precision leaf's gradient in f32", function()
    for _, dtype in ipairs {"bf16", "f16"} do
      local x = leaf({1}, dtype)
      tide.backward(x * 4096)
      tide.backward(x * 1)
      assert.same({"f32", 4097}, {x.grad:dtype(), x.grad:item()})
    end
  end)
end)

describe("gradients of writes in place", function()
  local writes = {
    ["arithmetic"] = function(x, y) return x:mul_(y):add_(y):div_(y * y + 1):sub_(y):mul_(x) end,
    ["a row"] = function(x, y) x[2] = y * y end,
    ["a stepped slice"] = function(x, y) x[{{1, 3, 2}, {2, 3}}] = y:narrow(1, 1, 2) end,
    ["a constant"] = function(x, y) x:add_(y)[{{}, 1}] = 7 end,
    ["a view of a view"] = function(x, y) x:transpose(1, 2)[3]:mul_(y) end,
    ["one part to another"] = function(x, y) x[1] = x[3] + y end,
    ["indices"] = function(x, y) x[tide.tensor({2, 0}, {dtype = "i64"})] = y end,
    ["the base of an older view"] = function(x, y)
      local row = x[2]
      x:mul_(y)
      return row
    end,
    ["a buffer with no history"] = function(x, y)
      local buffer = tide.zeros({2, 3}, {dtype = "f64"})
      local column = buffer[{{}, 2}]
      buffer[1], buffer[2] = y, x[1]
      return column
    end,
  }
  for name, write in pairs(writes) do
    support.on_both("follow " .. name, function()
      assert(tide.gradcheck(function(x, y)
        x = x * 1
        return x, write(x, y)
      end, {tide.randn {3, 3}, tide.randn {3}}))
    end)
  end
end)

describe("grad", function()
  support.on_both("gives results that can be written to without changing the caller's grads", function()
    local x, y, seed = leaf {1, 1}, leaf {1, 1}, tide.ones {2}
    local grads = tide.grad(x + y, {x, y}, {grads = seed})
    grads[1]:mul_(5)
    assert.same({{1, 1}, {1, 1}}, {grads[2]:totable(), seed:totable()})
    assert.same({5, 5}, tide.grad(x:sum(), x):mul_(5):totable())
  end)

  support.on_both("does not copy a gradient that two inputs share", function()
    local x, y = leaf {1, 1}, leaf {1, 1}
    assert.is_true(require("tide.native").shares_storage(unpack(tide.grad((x + y):exp():sum(), {x, y}))))
  end)

  support.on_both("gives gradients of leaves and inner tensors, and leaves .grad alone", function()
    local x, unused = leaf {1, 2}, leaf {{5}}
    local inner = x * 3
    local grads = tide.grad({inner * inner, x:sum()}, {x, inner, unused}, {grads = {tide.tensor {1, 10}}})
    assert.same({{19, 361}, {6, 120}, {{0}}}, {grads[1]:totable(), grads[2]:totable(), grads[3]:totable()})
    assert.is_nil(x.grad)
    support.fails(function() tide.grad(x:sum(), tide.ones {1}) end, "input 1 does not require a gradient")
  end)
end)

describe("hooks", function()
  support.on_both("see the whole gradient, replace it in order, and can be removed", function()
    local x, seen = leaf {1, 2}, nil
    local remove = x:register_hook(function(grad)
      seen = grad
      return grad * 10
    end)
    x:register_hook(function(grad) return grad + 1 end)
    tide.backward((x * x + x):sum())
    assert.same({{3, 5}, {31, 51}}, {seen:totable(), x.grad:totable()})
    remove()
    assert.same({2, 2}, tide.grad(x:sum(), x):totable())
  end)

  support.on_both("must return a gradient that fits", function()
    local x = leaf {1, 2}
    x:register_hook(tide.sum)
    support.fails(function() x:sum():backward() end, "a hook's result")
    assert.is_true((x * 2).requires_grad)
  end)
end)

describe("Function", function()
  local function cube(slope)
    return tide.Function {
      name = "cube",
      forward = function(saved, x)
        saved.x = x
        return x * x * x
      end,
      backward = function(saved, grad) return grad * saved.x * saved.x * slope end,
    }
  end

  support.on_both("passes gradcheck only with the right backward", function()
    assert.is_true(tide.gradcheck(cube(3), tide.tensor {1, 2}))
    local ok, problem = tide.gradcheck(cube(2), tide.tensor {0, 2})
    assert.is_false(ok)
    assert.matches("input 1, element 2", problem)
    assert.is_false((tide.gradcheck(cube(0 / 0), tide.tensor {1})))
  end)

  support.on_both("takes other arguments, and gives zeros for an unused output", function()
    local both = tide.Function {
      forward = function(saved, factor, x)
        saved.factor = factor
        return x * factor, x
      end,
      backward = function(saved, first, second) return nil, first * saved.factor + second end,
    }
    local x = leaf {1, 2}
    assert.same({5, 5}, tide.grad((both(5, x)):sum(), x):totable())
    assert.same({1, 1}, tide.grad(select(2, both(5, x)):sum(), x):totable())
  end)

  support.on_both("guards what it saved, and the shape of its gradients", function()
    local x = leaf {1, 2} * 1
    local y = cube(3)(x):sum()
    x:add_(1)
    support.fails(function() y:backward() end, "cube saved")
    support.fails(function() cube(tide.ones {3, 1})(x):sum():backward() end, "cube backward", "shape [2]")
  end)
end)

describe("no_grad", function()
  local function recording()
    return (leaf(1) * 2).requires_grad
  end

  support.on_cpu("nests, and is restored on error", function()
    assert.same({false, true, false}, tide.no_grad(function()
      return {recording(), tide.with_grad(recording), recording()}
    end))
    assert.same({false, {code = 7}}, {pcall(tide.no_grad, error, {code = 7})})
    assert.is_true(recording())
  end)

  support.on_cpu("holds in its own coroutine alone", function()
    local resume = coroutine.wrap(function()
      return tide.no_grad(function()
        coroutine.yield(recording())
        return recording()
      end)
    end)
    assert.same({false, true, false}, {resume(), recording(), resume()})
    assert.is_true(tide.no_grad(coroutine.wrap(recording)))
  end)

  support.on_cpu("refuses a table that cannot be called, as its kin do", function()
    for _, name in ipairs {"no_grad", "with_grad", "gradcheck", "capture"} do
      support.fails(function() tide[name] {} end, name .. ": fn must be a module or a function, got a table")
    end
  end)
end)
