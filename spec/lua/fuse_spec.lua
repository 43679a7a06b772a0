local array = require "spec.reference.array"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_cpu, on_gpu, fails = support.on_both, support.on_cpu, support.on_gpu, support.fails
local broadcastable = support.broadcastable

local function swiglu(a, b)
  return a:silu() * b
end

local function from_text(text)
  return assert(load("local tide = ...; return function(x, y) " .. text .. " end"))(tide)
end

local function mapped(...)
  local functions = {...}
  return function(...)
    local results = {}
    for i, f in ipairs(functions) do
      results[i] = array.map(f, ...)
    end
    return unpack(results)
  end
end

describe("fuse", function()
  on_both("follows its definition, with broadcasting, strides, numbers and several results", function()
    local fused = tide.fuse(function(a, b, c, scale)
      local gate = tide.sigmoid(a * scale + c)
      return gate * b - a ^ 2, tide.where(a:gt(b), (a - c):tanh(), gate / (b * b + 1))
    end)
    local function gate(a, c, scale)
      return 1 / (1 + math.exp(-a * scale - c))
    end
    local reference = mapped(function(a, b, c, scale)
      return gate(a, c, scale) * b - a * a
    end, function(a, b, c, scale)
      return a > b and math.tanh(a - c) or gate(a, c, scale) / (b * b + 1)
    end)
    for _, dtype in ipairs(support.FLOATS) do
      for _ = 1, 2 do
        local shape = support.shape(math.random(4))
        support.agrees("fused", dtype, fused, reference, support.random(shape), support.random(broadcastable(shape)),
          support.random(broadcastable(shape)), support.pick {1, -0.75})
      end
    end
  end)

  on_both("has every elementwise method, with the gradient that the op has", function()
    local calls = {"x:clamp(0.4, y)", "x:masked_fill(y:lt(0.5), 2)", "x:gelu {approximate = 'tanh'}", "2 ^ x", "1 % y",
      "x:leaky_relu(0.2)", "x:detach() * y", "x:to('f32'):exp():to('f64')", "tide.no_grad(tide.mul, x, y)"}
    for _, name in ipairs(check.sorted_keys(require("tide.trace").methods)) do
      local inputs = name ~= "leaky_relu" and (native.elementwise[name] or {}).inputs
      local form = ({"x:%s()", "tide.%s(x, y)"})[inputs]
      calls[#calls + 1] = form and form:format(name)
    end
    assert.is_true(#calls > 60)
    local inputs = {tide.rand({3, 5}, {dtype = "f64"}) * 0.8 + 0.1, tide.rand({5}, {dtype = "f64"}) * 0.8 + 0.1}
    for first = 1, #calls, 6 do
      local plain = from_text(("return x * y * %s"):format(table.concat(calls, ", x * y * ", first,
        math.min(first + 5, #calls))))
      local expected = support.results(plain, inputs, support.exact_on_cpu)
      for i, actual in ipairs(support.results(tide.fuse(plain), inputs, support.strided)) do
        support.near(actual, expected[i], 1e-6, ("result %d of the group from %s"):format(i, calls[first]))
      end
    end
  end)

  on_cpu("promotes, and refuses, as the ops do", function()
    local operands = {2, 0.5, -300}
    for _, dtype in ipairs(check.sorted_keys(dtypes.bytes)) do
      operands[#operands + 1], operands[#operands + 2] = tide.ones({2}, {dtype = dtype}), tide.ones({}, {dtype = dtype})
    end
    for _, text in ipairs {"x - y", "y / x", "x:lt(y)", "x ^ y", "x:eq(1):where(x, y)", "x:clamp(y)"} do
      local plain, traced = from_text("return " .. text), nil
      local fused = tide.fuse(function(x, y)
        local result = plain(x, y)
        traced = result:dtype()
        return result
      end)
      for i = 4, #operands do
        for _, y in ipairs(operands) do
          local ok, expected = pcall(plain, operands[i], y)
          assert.same({ok, ok and expected:dtype()}, {pcall(fused, operands[i], y) and true, ok and traced}, text)
        end
      end
    end
  end)

  on_both("mixes dtypes, wraps integers and rounds where it is told to", function()
    local fused = tide.fuse(function(bytes, x, wide)
      return (bytes + 200):gt(100):where(x, -1), bytes:to("i64") * wide % 7, (x + 2 ^ -9):to("bf16"):to("f32") + bytes
    end)
    local wide = tide.tensor(2 ^ 40, {dtype = "i64"})
    local a, b, c = fused(tide.tensor({1, 60}, {dtype = "u8"}), tide.tensor {1, 3}, wide)
    assert.same({{1, -1}, {2, 1}, {2, 63}}, {a:totable(), b:totable(), c:totable()})
    local sixes = tide.arange(1, 41):to("bf16")
    assert.same(sixes:totable(), tide.fuse(function(x, y) return (x / y):floor() end)(sixes * 6, 6):totable())
    assert.is_true(tide.fuse(function(x) return x:eq(0.1) end)(tide.tensor(0.1, {dtype = "bf16"})):item())
  end)

  on_both("sees each change in what it reads from outside", function()
    local settings, shift = {scale = 2}, tide.tensor({1, 2}, {requires_grad = true})
    local fused = tide.fuse(function(x, negate, bias)
      x = shift + x * math.sqrt(settings.scale ^ 2)
      x = bias ~= nil and x + bias or x
      return negate and -x or x
    end)
    local x = tide.tensor {{1, 1}, {2, 2}}
    assert.same({{3, 4}, {5, 6}}, fused(x):totable())
    settings.scale, shift = 0.5, tide.tensor({0, 8}, {requires_grad = true})
    local y = fused(x, true, x)
    assert.same({{-1.5, -9.5}, {-3, -11}}, y:totable())
    y:sum():backward()
    assert.same({-2, -2}, shift.grad:totable())
  end)

  on_both("reads a number from an upvalue on every call, and keeps that call's for backward", function()
    local number
    local fused, integers = tide.fuse(function(x) return x ^ number * number end), support.i32 {4}
    for _, case in ipairs {{2, 32, 16}, {3, 192, 144}, {0.5, 1, 0.125}, {2, 32, 16}} do
      local x = tide.tensor({4}, {requires_grad = true})
      number = case[1]
      local y = fused(x)
      assert.equal((integers * number):dtype(), fused(integers):dtype())
      number = 100
      support.near(y, tide.tensor {case[2]}, 1e-6)
      support.near(tide.grad(y:sum(), x), tide.tensor {case[3]}, 1e-6)
    end
  end)

  on_both("divides and scales by numbers at the ends of the range", function()
    local fused = tide.fuse(function(x, divisor, factor) return x / divisor * factor end)
    local function run(value, divisor, factor, grad)
      local x = tide.tensor({value}, {dtype = "bf16", requires_grad = true})
      local y = fused(x, divisor, factor)
      return {y:item(), tide.grad({y}, {x}, {grads = {tide.full_like(y, grad)}})[1]:item()}
    end
    assert.same({6, 2}, run(3, 4, 8, 1))
    assert.same({2 ^ 20, 2 ^ 40}, run(2 ^ -120, 2 ^ -140, 1, 2 ^ -100))
    assert.same({math.huge, 0}, run(1, 0, 1, 0))
    assert.same({math.huge, 0}, run(1, 1, math.huge, 0))
  end)

  on_both("nests, and gives results of their own", function()
    local inner, x = tide.fuse(swiglu), tide.randn {4}
    support.near(tide.fuse(function(a) return inner(inner(a, 2), a) end)(x), swiglu(swiglu(x, 2), x), 1e-6)
    local same, first, second = tide.fuse(function(a) return a, a * a, a * a end)(x)
    assert.is_false(native.shares_storage(same, x) or native.shares_storage(first, second))
    assert.same({0, 4}, inner(tide.ones {0, 1}, x):shape())
  end)

  on_both("gives more gradients than one kernel has results, and only those that are needed", function()
    local inputs = {}
    for i = 1, 15 do
      inputs[i] = tide.full({3}, i % 2 + 1, {requires_grad = i > 1})
    end
    local product, unused = tide.fuse(function(total, ...)
      for _, x in ipairs {...} do
        total = total * x
      end
      return total, -total
    end)(unpack(inputs))
    product:sum():backward()
    assert.is_true(unused.requires_grad)
    assert.is_nil(inputs[1].grad)
    for i = 2, 15 do
      assert.equal(256 / (i % 2 + 1), inputs[i].grad[3]:item())
    end
  end)

  on_both("saves only what backward reads, and guards it", function()
    local x, fused = tide.ones({2}, {requires_grad = true}), tide.fuse(function(a, b, c) return a * b + c end)
    local b, c = tide.full({2}, 3), tide.ones {2}
    local total = fused(x, b, c):sum()
    c:add_(1)
    total:backward {retain = true}
    assert.same({3, 3}, x.grad:totable())
    b:add_(1)
    fails(function() total:backward() end, "fuse saved", "changed in place")
  end)

  on_both("is captured", function()
    local fused, weight = tide.fuse(swiglu), tide.randn({8}, {requires_grad = true})
    local step = tide.capture(function(x) return tide.grad(fused(x, weight):sum(), weight) end)
    for _ = 1, 4 do
      local x = tide.randn {5, 8}
      support.near(step(x), x:silu():sum(1), 1e-5)
    end
  end)

  on_both("refuses what it would get wrong", function()
    local x, y = tide.ones {2, 3}, tide.ones {3}
    for text, message in pairs {
      ["return x == 0"] = ":eq", ["return x ~= y"] = ":eq", ["return x < 0"] = ":lt", ["return 0 >= x"] = ":lt",
      ["return x <= y"] = ":lt", ["return x == tide.ones {1}"] = ":eq",
      ["if x:gt(0) then return x end return y"] = "branches on the result of gt",
      ["return x:gt(0) or y:lt(x)"] = "branches on the result of gt", ["return math.exp(x)"] = "write x:exp()",
      ["local big = x:gt(0); y = -y; if big then return x end return y"] = "the result of gt is never used",
      ["return x:gt(0) and y:lt(x)"] = ":logical_and", ["return x * (not y)"] = "got the boolean false",
      ["return x:prod()"] = "has no 'prod'", ["return x:add_(1)"] = "has no 'add_'", ["return x[1]"] = "has no '1'",
      ["return 2"] = "result 1 must be computed from its arguments, got 2", ["local _ = x"] = "result 1",
      ["return x:where(1, 2)"] = "the condition must be bool", ["return x:to('cpu')"] = "must be one of bf16",
      ["return tide.ones {3}[x]"] = "cannot be indexed", ["return x + tide.ones {4}"] = "do not broadcast",
      ["return x + y, -y"] = "result 2 is [3] and the inputs broadcast to [2,3]",
      ["return x, x, x, x, x, x, x"] = "7 results, and the limit is 6",
      ["for _ = 1, 15 do x = x + tide.ones {1} end return x"] = "16 tensors, and the limit is 15",
      ["for _ = 1, 129 do x = x + 1 end return x"] = "129 numbers, and the limit is 128",
      ["while true do x = -x end"] = "more than 256 operations",
    } do
      fails(function() tide.fuse(from_text(text))(x, y) end, message)
    end
    local kept
    local keeps = tide.fuse(function(a)
      kept = kept or a:exp()
      return a + kept
    end)
    keeps(x)
    fails(function() keeps(x) end, "fuse_spec.lua:", "outside the call that made it")
    fails(function() return kept + 1 end, "outside the call that made it")
    fails(function() tide.fuse(3) end, "fuse: fn must be")
  end)

  on_gpu("matches the CPU on its vector, tail and divided paths", function()
    local fused = tide.fuse(function(a, b) return swiglu(a, b) + (a * a + 1):log() / (b * b + 1):sqrt() end)
    for _, shapes in ipairs {{{600011}, {600011}}, {{5}, {5}}, {{2200, 256}, {256}}, {{33, 5, 72}, {5, 1}}} do
      for _, types in ipairs {{"bf16", "bf16"}, {"f16", "f32"}} do
        local a, b = tide.randn(shapes[1], {dtype = types[1]}), tide.randn(shapes[2], {dtype = types[2]})
        support.matches_cpu("fused", support.TOLERANCE[types[1]], fused, a, b)
      end
    end
    support.matches_cpu("halves", support.TOLERANCE.bf16, function(x)
      return tide.fuse(swiglu)(x:narrow(2, 1, 1376), x:narrow(2, 1377, 1376))
    end, tide.randn({401, 2752}, {dtype = "bf16"}))
    fails(function() fused(tide.ones {1}, tide.ones({1}, {device = "cpu"})) end, "is on cuda", "is on cpu")
  end)

  on_gpu("computes half precision in f32", function()
    local x = tide.full({9}, 1000, {dtype = "f16"})
    assert.equal(500, tide.fuse(function(a) return a * a / 2000 end)(x)[9]:item())
  end)

  on_gpu("reaches past 2^32 elements #large", function()
    local rows, columns = tide.arange(65537):reshape {65537, 1}, tide.arange(65536)
    local below = tide.fuse(function(a, b) return b:lt(a) end)(rows, columns)
    assert.equal(65536 * 65537 / 2, below:sum():item())
    assert.same({true, false}, {below[-1][-1]:item(), below[-2][-1]:item()})
  end)
end)
