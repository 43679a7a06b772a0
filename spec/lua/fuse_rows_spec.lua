local array = require "spec.reference.array"
local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_gpu, fails, sum = support.on_both, support.on_gpu, support.fails, array.sum
local KEEP = {keepdim = true}

local function mean(line)
  return sum(line) / #line
end

local function variance(line, correction)
  local centre = mean(line)
  return sum(line, function(x) return (x - centre) ^ 2 end) / (#line - (correction or 1))
end

local function of_rows(x, f)
  return array.along(x, #x.shape, 1, function(line) return {f(line)} end)
end

local function layer_norm(x, weight, bias, scale)
  local spread = x:var(-1, {keepdim = true, correction = 0})
  return (x - x:mean(-1, KEEP)) * (spread + 0.1):rsqrt() * weight * scale + bias, spread
end

-- The terms of the scale's gradient have one sign, so their sum can be held to a relative error.
local energy = tide.fuse(function(x, scale) return (x * scale):square():mean(-1) end)

local function divergence(x, y)
  return (y:softmax() * (y:log_softmax(-1) - tide.log_softmax(x))):sum(-1)
end

describe("fuse, along rows,", function()
  for name, f in pairs {
    sum = sum, mean = mean, var = variance, logsumexp = layers.logsumexp,
    std = function(line) return math.sqrt(variance(line)) end,
    norm = function(line) return math.sqrt(sum(line, function(x) return x * x end)) end,
    max = function(line) return math.max(unpack(line)) end,
    min = function(line) return math.min(unpack(line)) end,
  } do
    on_both("has " .. name, function()
      local fused = tide.fuse(function(x, y)
        return x[name](x + y, -1) * 2, x * x[name](x, -1, KEEP) - y
      end)
      for _, dtype in ipairs {"f64", name:find "m[ai][xn]" and "f32" or support.pick {"f32", "bf16", "f16"}} do
        local shape = support.shape(math.random(3))
        shape[#shape] = math.random(3, 9)
        support.agrees(name, dtype, fused, function(x, y)
          local sums = array.map(function(a, b) return a + b end, x, y)
          return array.reduce(sums, #shape, function(line) return f(line) * 2 end),
            array.map(function(a, total, b) return a * total - b end, x, of_rows(x, f), y)
        end, support.random(shape), support.random(support.broadcastable(shape)))
      end
    end)
  end

  on_both("gives gradients to weights, to values of a row, and to scalars", function()
    for _, shapes in ipairs {{{2, 3, 8}, {8}, {1, 1, 8}, {2, 3, 1}}, {{5, 6}, {5, 6}, {}, {1}},
      {{2, 3, 4}, {3, 4}, {4}, {3, 1}}, {{7}, {7}, {1}, {}}, {{3, 1}, {1}, {3, 1}, {}}} do
      local inputs = {}
      for i, shape in ipairs(shapes) do
        inputs[i] = support.random(shape)
      end
      support.agrees("layer norm", support.pick {"f64", "f32"}, tide.fuse(layer_norm), function(x, ...)
        local spread = of_rows(x, function(line) return variance(line, 0) end)
        return array.map(function(centre, squares, a, weight, bias, scale)
          return (a - centre) / math.sqrt(squares + 0.1) * weight * scale + bias
        end, of_rows(x, mean), spread, x, ...), spread
      end, unpack(inputs))
    end
  end)

  on_both("has softmax and its logarithm", function()
    for _, dtype in ipairs(support.FLOATS) do
      support.agrees("divergence", dtype, tide.fuse(divergence), function(x, y)
        return array.reduce(array.map(function(a, a_total, b, b_total)
          return math.exp(b - b_total) * (b - b_total - a + a_total)
        end, x, of_rows(x, layers.logsumexp), y, of_rows(y, layers.logsumexp)), 2, sum)
      end, support.random {3, 7}, support.random {3, 7})
    end
  end)

  on_both("treats masks, infinities, ties, integers and empty rows as the ops do", function()
    local inf = math.huge
    local function clamped(x) return support.to_array(x:to("f64"):clamp(-1e3, 1e3)) end
    local odd = tide.tensor {{-inf, -inf, -inf}, {3e38, -3e38, -inf}, {1, 0 / 0, 2}, {2, 2, 1}, {inf, 0, 1}, {0, 0, 0}}
    for _, name in ipairs {"sum", "mean", "max", "min", "var", "std", "norm", "logsumexp", "softmax", "log_softmax"} do
      local function plain(x) return x[name](x, -1) end
      local inputs = {odd, tide.ones {0, 3}, not name:find "m[ai][xn]$" and tide.ones {2, 0} or nil}
      inputs[#inputs + 1] = not name:find "soft" and tide.tensor({{200, 100, 7}}, {dtype = "u8"}) or nil
      for _, x in ipairs(inputs) do
        local actual, expected = tide.fuse(plain)(x), plain(x)
        assert.equal(expected:dtype(), actual:dtype())
        support.close(clamped(actual), clamped(expected), 1e-6, name)
      end
    end
    local x = tide.tensor({{3, 1, 3}}, {requires_grad = true})
    assert.same({{0.5, 0, 0.5}}, tide.grad(tide.fuse(function(a) return a:max(-1) end)(x):sum(), x):totable())
    local weight = tide.ones({4}, {requires_grad = true})
    local nothing = tide.fuse(layer_norm)(tide.ones {0, 4}, weight, 0, 1)
    assert.same({0, 0, 0, 0}, tide.grad(nothing:sum(), weight):totable())
  end)

  on_both("refuses what would broadcast otherwise than in the ops", function()
    local x, column = tide.ones {3, 3}, tide.ones {3, 1}
    for text, message in pairs {
      ["x:sum()"] = "sum: dim must be -1 in a fused function", ["x:softmax(1)"] = "softmax: dim must be -1",
      ["x:var(-1, {correction = 0 / 0})"] = "var: correction must be a number",
      ["x - x:mean(-1)"] = "needs {keepdim = true}", ["x:sum(-1):sum(-1)"] = "needs {keepdim = true}",
      ["x * y:sum(-1, {keepdim = true})"] = "has 1 element a row, but the inputs' rows have 3",
      ["x:max(-1, {return_indices = true})"] = "return_indices", ["x:gt(0):softmax()"] = "must be floating point",
    } do
      fails(function() tide.fuse(assert(load("local x, y = ...; return " .. text)))(x, column) end, message)
    end
    fails(function() tide.fuse(function(a) return a:sum(-1) end)(tide.ones {}) end, "no dimension to reduce")
  end)

  on_gpu("joins a captured function's kernels, as the reductions and their backward passes do", function()
    local shifted = tide.fuse(function(x, scale) return x * scale - x:min(-1, KEEP) end)
    local x, weights = tide.randn({70, 256}, {requires_grad = true}), tide.randn {70, 256}
    local function step()
      local y = shifted(x:tanh(), 1.5)
      y = y / y:std(-1, {keepdim = true, correction = 0}) - y:logsumexp(-1, KEEP) + y:max(-1, KEEP)
      return y:detach(), tide.grad({y}, {x}, {grads = {weights}})[1]
    end
    local expected, captured = {step()}, tide.capture(step)
    for i, actual in ipairs {captured()} do
      support.near(actual, expected[i], 1e-5)
    end
    assert.matches("run as 1 step", tostring(tide.explain(captured)))
  end)

  on_gpu("matches the CPU for short, held, streamed and split rows", function()
    for _, shape in ipairs {{700, 5}, {300, 64}, {3, 90, 128}, {530, 768}, {20, 3072}, {9, 4100}, {3, 50304},
      {1, 70001}} do
      local dtype, what = support.pick {"f32", "bf16"}, table.concat(shape, ",")
      local function randn(sizes) return tide.randn(sizes, {dtype = dtype}) end
      local x, y, row, tolerance = randn(shape), randn(shape), {shape[#shape]}, support.TOLERANCE[dtype]
      support.matches_cpu("norm of " .. what, tolerance, tide.fuse(layer_norm), x, randn(row), randn(row), y)
      support.matches_cpu("energy of " .. what, tolerance, function(...) return energy(...):sum() end, x, randn {})
      support.matches_cpu("divergence of " .. what, tolerance, tide.fuse(divergence), x, y)
    end
  end)
end)
