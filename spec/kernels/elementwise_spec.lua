local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_gpu, fails = support.on_both, support.on_gpu, support.fails
local broadcastable = support.broadcastable

local function erf(x)
  local term, sum = x, x
  for n = 1, 80 do
    term = -term * x * x / n
    sum = sum + term / (2 * n + 1)
  end
  return sum * 2 / math.sqrt(math.pi)
end

local function from_text(parameters, expression)
  return assert(load(("local erf = ...; return function(%s) return %s end"):format(parameters, expression)))(erf)
end

-- Each function's definition, and the range that it is tried on.
local UNARY = {
  neg = {"-x"}, abs = {"math.abs(x)"}, square = {"x * x"}, exp = {"math.exp(x)"}, expm1 = {"math.exp(x) - 1"},
  sqrt = {"x ^ 0.5", 0.2, 3}, rsqrt = {"x ^ -0.5", 0.2, 3}, reciprocal = {"1 / x", 0.3, 3}, erf = {"erf(x)"},
  log = {"math.log(x)", 0.2, 3}, log2 = {"math.log(x, 2)", 0.2, 3}, log10 = {"math.log10(x)", 0.2, 3},
  log1p = {"math.log(1 + x)", -0.5, 3}, sin = {"math.sin(x)"}, cos = {"math.cos(x)"}, tan = {"math.tan(x)", -1, 1},
  asin = {"math.asin(x)", -0.9, 0.9}, acos = {"math.acos(x)", -0.9, 0.9}, atan = {"math.atan(x)"},
  sinh = {"math.sinh(x)"}, cosh = {"math.cosh(x)"}, tanh = {"math.tanh(x)"}, relu = {"math.max(x, 0)"},
  elu = {"x > 0 and x or math.exp(x) - 1"}, leaky_relu = {"x > 0 and x or 0.01 * x"},
  logsigmoid = {"-math.log(1 + math.exp(-x))"},
  sigmoid = {"1 / (1 + math.exp(-x))"}, silu = {"x / (1 + math.exp(-x))"}, softplus = {"math.log(1 + math.exp(x))"},
  gelu = {"x * (1 + erf(x / 2 ^ 0.5)) / 2"}, sign = {"x > 0 and 1 or -1"}, floor = {"math.floor(x)"},
  ceil = {"math.ceil(x)"}, trunc = {"(math.modf(x))"}, round = {"math.floor(x + 0.5)", 0.6, 1.4},
}
local BINARY = {
  add = {"x + y"}, sub = {"x - y"}, mul = {"x * y"}, div = {"x / y", 0.5, 2}, pow = {"x ^ y", 0.5, 2},
  atan2 = {"math.atan2(x, y)", 0.3, 2}, lt = {"x < y and 1 or 0"}, le = {"x <= y and 1 or 0"},
  gt = {"x > y and 1 or 0"}, ge = {"x >= y and 1 or 0"},
}

local function mapped(f)
  return function(...)
    return array.map(f, ...)
  end
end

describe("elementwise", function()
  for _, name in ipairs(require("tide.check").sorted_keys(UNARY)) do
    on_both(name .. " follows its definition", function()
      local text, low, high = unpack(UNARY[name])
      for _, dtype in ipairs {"f64", support.pick {"f32", "bf16", "f16"}} do
        local x = support.random(support.shape(math.random(0, 3)), low, high)
        support.agrees(name, dtype, tide[name], mapped(from_text("x", text)), x)
      end
    end)
  end

  for _, name in ipairs(require("tide.check").sorted_keys(BINARY)) do
    on_both(name .. " broadcasts tensors and numbers", function()
      local text, low, high = unpack(BINARY[name])
      local reference = mapped(from_text("x, y", text))
      for _, dtype in ipairs {"f64", support.pick {"f32", "bf16", "f16"}} do
        local shape = support.shape(math.random(4))
        local x, y = support.random(broadcastable(shape), low, high), support.random(broadcastable(shape), low, high)
        support.agrees(name, dtype, tide[name], reference, x, y)
        support.agrees(name, dtype, tide[name], reference, unpack(support.pick {{x, 1.2578125}, {1.2578125, y}}))
      end
    end)
  end

  on_both("functions with kinks follow their definitions", function()
    local x, y = support.random {3, 4}, support.random({4}, 0.5, 1)
    support.agrees("maximum", "f64", tide.maximum, mapped(math.max), x, y)
    support.agrees("minimum", "f64", tide.minimum, mapped(math.min), x, y)
    support.agrees("mod", "f64", tide.mod, mapped(from_text("x, y", "x % y")), x, y)
    support.agrees("floor_divide", "f64", tide.floor_divide, mapped(from_text("x, y", "math.floor(x / y)")), x, y)
    support.agrees("clamp", "f64", tide.clamp, mapped(from_text("x, y, z", "math.min(math.max(x, y), z)")), x, -1, y)
    support.agrees("where", "f64", tide.where, mapped(from_text("c, x, y", "c == 1 and x or y")),
      support.integers({3, 1}, 0, 1, "bool"), x, y)
    support.agrees("masked_fill", "f32", tide.masked_fill, mapped(from_text("x, c, y", "c == 1 and y or x")), x,
      support.integers({4}, 0, 1, "bool"), 7)
    for _, dtype in ipairs {"f64", "bf16"} do
      support.agrees("gelu_tanh", dtype, function(a)
        return a:gelu {approximate = "tanh"}
      end, mapped(from_text("x", "x * (1 + math.tanh((2 / math.pi) ^ 0.5 * (x + 0.044715 * x ^ 3))) / 2")), x)
    end
  end)

  on_both("integers stay exact, and division by zero does not trap", function()
    local x = tide.tensor({7, -7, 2 ^ 53, 0}, {dtype = "i64"})
    assert.same({1, 1, 1, 1}, (x + 1 - x):totable())
    assert.same({1, 2, 2, 0}, (x % 3):totable())
    assert.same({-4, 3, -2 ^ 52, 0}, x:floor_divide(-2):totable())
    assert.same({0, 0, 0, 0}, x:floor_divide(0):totable())
    assert.same({343, -343}, (x:narrow(1, 1, 2) ^ 3):totable())
    assert.same({0.5}, (tide.tensor({2}, {dtype = "i32"}) ^ -1):totable())
    assert.same({true, false}, tide.tensor({200, 255}, {dtype = "u8"}):add(50):gt(100):totable())
    local a, b = tide.tensor {true, true, false}, tide.tensor {true, false, false}
    assert.same({{true, false, false}, {true, true, false}, {false, true, false}, {false, false, true}},
      tide.stack {a:logical_and(b), a:logical_or(b), a:logical_xor(b), a:logical_not()}:totable())
  end)

  on_both("a number that an integer dtype cannot hold is refused, except in a comparison", function()
    local x = tide.tensor({1, 255}, {dtype = "u8"})
    fails(function() return x:to("i32") + 2 ^ 40 end, "add: 1099511627776 is out of range for i32")
    fails(function() return -1 * x end, "mul: -1 is out of range for u8")
    fails(function() return x:add_(256) end, "add_: 256 is out")
    fails(function() return x:fill_(256) end, "fill_: 256 is out")
    fails(function() return x:masked_fill(x:eq(1), 256) end, "256 is out")
    fails(function() return tide.full({1}, math.huge, {dtype = "i64"}) end, "full: inf is out of range for i64")
    fails(function() return tide.arange(257, {dtype = "u8"}) end, "arange: 256 is out")
    assert.same({255, 0}, tide.arange(255, -1, -255, {dtype = "u8"}):totable())
    assert.same({{true, true}, {false, false}, {true, true}}, tide.stack {x:lt(256), x:eq(257), x:gt(-1)}:totable())
    assert.same({1 / 512, 255 / 512}, (x / 512):totable())
  end)

  on_both("bool tensors have no minus", function()
    local mask = tide.tensor {true, false}
    fails(function() return -mask end, "neg: ", "logical_not")
    fails(function() return mask - mask end, "sub: ", "logical_xor")
    assert.same({0, 1}, (1 - mask):totable())
  end)

  on_both("promotion follows PyTorch", function()
    for _, case in ipairs {{"u8", "i32", "i32"}, {"i64", "f16", "f16"}, {"f16", "bf16", "f32"}, {"bool", "u8", "u8"}} do
      assert.equal(case[3], (tide.ones({1}, {dtype = case[1]}) + tide.ones({1}, {dtype = case[2]})):dtype())
    end
    local half, whole = tide.ones({2}, {dtype = "bf16"}), tide.ones({2}, {dtype = "i32"})
    assert.equal("bf16", (half * tide.tensor(2, {dtype = "f64"})):dtype())
    assert.equal("f64", (whole * tide.tensor(2, {dtype = "f64"})):dtype())
    assert.same({"bf16", "i32"}, {(half * 0.5):dtype(), (whole * 2):dtype()})
    assert.same({"f32", "f32"}, {(whole * 0.5):dtype(), (whole / 2):dtype()})
    assert.is_true(tide.tensor({0.1}, {dtype = "bf16"}):eq(0.1):item())
  end)

  on_both("casts round to nearest even, and saturate", function()
    local x = tide.tensor({1 + 2 ^ -11, 1 + 3 * 2 ^ -11, 65519, 65520, 2 ^ -24, 2 ^ -25, -2 ^ -14}, {dtype = "f64"})
    assert.same({1, 1 + 2 ^ -9, 65504, math.huge, 2 ^ -24, 0, -2 ^ -14}, x:to("f16"):totable())
    assert.same({1, 1 + 2 ^ -6}, tide.tensor {1 + 2 ^ -8, 1 + 3 * 2 ^ -8}:to("bf16"):totable())
    assert.same({-1, 0, 2 ^ 63}, tide.tensor {-1.9, 0 / 0, math.huge}:to("i64"):totable())
    assert.same({true, false, true}, tide.tensor {0.1, 0, 0 / 0}:to("bool"):totable())
  end)

  on_both("activations survive huge values, and pass NaN on", function()
    for _, name in ipairs {"relu", "gelu", "silu", "softplus"} do
      local x = tide.tensor({-math.huge, -1e30, 2 ^ 100, 0 / 0}, {requires_grad = true})
      local y = x[name](x)
      y:narrow(1, 1, 3):sum():backward()
      assert.same({0, 0, 2 ^ 100}, y:narrow(1, 1, 3):totable(), name)
      assert.same({0, 0, 1}, x.grad:narrow(1, 1, 3):totable(), name)
      assert.same({false, false, false, true}, y:isnan():totable(), name)
    end
    assert.same({true, false}, tide.tensor {-math.huge, 0 / 0}:isinf():totable())
  end)

  on_both("a write in place reads overlapping input first", function()
    local x = tide.arange(5000)
    x:narrow(1, 2, 4999):copy_(x:narrow(1, 1, 4999))
    assert.is_true(tide.allclose(x:narrow(1, 2, 4999), tide.arange(4999)))
    local square = tide.tensor {{1, 2}, {3, 4}}
    assert.same({{2, 5}, {5, 8}}, square:add_(square:transpose(1, 2)):totable())
  end)

  on_both("bad input names the function, the argument and the cause", function()
    local x = tide.ones {2, 3}
    fails(function() return x + tide.ones {4} end,
      "elementwise_spec.lua:", "add: shapes [2,3] and [4] do not broadcast")
    fails(function() return x * (x == x) end, "mul: y must be a tensor or a number, got the boolean true")
    fails(function() return x < x end, ":lt")
    fails(function() return x:to("i32"):add_(0.5) end, "add_: the result is f32")
    fails(function() return x[1]:expand {2, 3}:fill_(0) end, "fill_: cannot write", "expanded view")
    fails(function() return x:where(1, 2) end, "where: the condition must be bool")
    fails(function() return x:gelu {aproximate = "tanh"} end, "did you mean 'approximate'")
    assert.same({0, 3}, (tide.ones {0, 3} + x[1]):exp():shape())
  end)

  on_gpu("vector and tail paths match the CPU", function()
    for _, shapes in ipairs {{{100003}, {100003}}, {{67, 256}, {256}}, {{67, 256}, {67, 1}}, {{33, 5, 70}, {5, 1}}} do
      for _, dtype in ipairs {"bf16", "f32"} do
        local x, y = tide.randn(shapes[1], {dtype = dtype}), tide.randn(shapes[2]):to(dtype)
        support.matches_cpu("mul", support.TOLERANCE[dtype], tide.mul, x, y)
      end
    end
    fails(function() return tide.ones {1} + tide.ones({1}, {device = "cpu"}) end, "x is on cuda, but y is on cpu")
  end)

  on_gpu("reaches past 2^32 elements", function()
    local x = tide.ones({2 ^ 32 + 9}, {dtype = "u8"}):add_(2)
    x[-1] = 200
    assert.equal(3 * (2 ^ 32 + 8) + 200, x:sum():item())
    assert.equal(2 ^ 32 + 8, x:argmax():item())
  end)
end)
