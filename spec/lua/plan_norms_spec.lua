-- Norms that the planner folds into the products of few rows around them.
local support = require "spec.support"
local tide = require "tide"

local IS_HOPPER = support.has_gpu and tide.gpu().architecture == 90
local WIDTH = 328

local function randn(shape, scale, dtype)
  return (tide.randn(shape) * (scale or 1)):to(dtype or "bf16")
end

local function new_tensors(rows, dtype)
  return {
    x = randn({rows, 1, 264}, 1, dtype), down = randn({WIDTH, 264}, 0.06, dtype), bias = randn({WIDTH}, 1, dtype),
    residual = randn({rows, 1, WIDTH}, 2, "f32"), weight = randn({WIDTH}, 1, "f32"),
    up = randn({400, WIDTH}, 0.06, dtype), up_bias = randn({400}, 1, dtype),
  }
end

local function library_norm(x, weight, residual, options)
  return tide.add_norm(x, weight, {
    kind = options.kind or "rms", residual = residual, return_sum = true, eps = options.eps,
  })
end

local function plain_norm(x, weight, residual, options)
  local sum = residual and x + residual or x
  local centred = options.kind == "layer" and sum - sum:mean(-1, {keepdim = true}) or sum
  return centred / (centred:square():mean(-1, {keepdim = true}) + (options.eps or 1e-5)):sqrt() * (weight or 1), sum
end

-- Compares the plan of fn(tensors, norm) with plain arithmetic in f64, row by row, and counts its folded norms.
local function check(folds, t, fn, options)
  local function run(tensors, norm)
    return {fn(tensors, function(x, weight, residual) return norm(x, weight, residual, options or {}) end)}
  end
  local wide = {}
  for name, x in pairs(t) do
    wide[name] = support.exact_on_cpu(x)
  end
  local captured, expected = tide.capture(function() return run(t, library_norm) end), run(wide, plain_norm)
  for _ = 1, 3 do
    for i, actual in ipairs(captured()) do
      local size = expected[i]:abs():max(-1, {keepdim = true})
      support.near(support.exact_on_cpu(actual) / size, expected[i] / size, support.TOLERANCE.bf16, "result " .. i)
    end
  end
  local text = tide.explain(captured)
  assert.equal(IS_HOPPER and folds or 0, select(2, text:gsub("[dl] add_norm_forward", "")), text)
end

local function sandwich(t, norm)
  local y, sum = norm(t.x:linear(t.down), t.weight, t.residual)
  return y:linear(t.up), sum
end

describe("an RMS norm between products of few rows", function()
  support.on_gpu("runs in those two, with biases, a gate or several readers", function()
    for _, rows in ipairs {1, 5, 40, 150} do
      check(1, new_tensors(rows), sandwich)
      check(1, new_tensors(rows), function(t, norm)
        local y, sum = norm(t.x:linear(t.down, t.bias), t.weight, t.residual)
        local gate, up = unpack(y:linear(t.up):split(200, -1))
        return gate:silu() * up, y:linear(t.up, t.up_bias), y:matmul(t.up:transpose()), sum
      end, {eps = 0.5})
    end
  end)

  support.on_gpu("needs no weight and no residual, and takes a residual in half precision", function()
    check(1, new_tensors(3), function(t, norm) return norm(t.x:linear(t.down)):linear(t.up) end)
    local t = new_tensors(3)
    t.residual, t.weight = t.residual:to "bf16", t.weight:to "bf16"
    check(1, t, sandwich)
  end)

  support.on_gpu("holds rows of any size", function()
    local t, sizes = new_tensors(6), tide.tensor {1e-20, 1e-6, 1, 1e10, 1e25, 1e37}:reshape(6, 1, 1)
    t.x, t.residual, t.up = (t.x * sizes):to "bf16", t.residual * sizes, t.up * 100
    check(1, t, sandwich)
    t.x[1]:mul_(1e-15)
    t.residual[1]:mul_(1e-15)
    check(0, t, sandwich, {eps = 0})
  end)

  support.on_gpu("keeps its kernel where anything else needs its input or its result", function()
    local function before(t, norm) return norm(t.x:linear(t.down), t.weight, t.residual) end
    for _, fn in ipairs {
      before,
      function(t, norm) return before(t, norm):square() end,
      function(t, norm) return before(t, norm):narrow(3, 1, 264):linear(t.down) end,
      function(t, norm) return before(t, norm):mul_(2):linear(t.up) end,
      function(t, norm)
        local y = before(t, norm)
        return y:linear(t.up:narrow(1, 1, WIDTH)) + y
      end,
      function(t, norm)
        local x = t.x:linear(t.down)
        return norm(x, t.weight, t.residual):linear(t.up), x
      end,
      function(t, norm)
        local x = t.x:linear(t.down)
        return norm(x, t.weight, x):linear(t.up)
      end,
      function(t, norm)
        local input = t.x:clone()
        local x = input:linear(t.down)
        return input:cumsum(-1), input:add_(1), norm(x, t.weight, t.residual):linear(t.up)
      end,
    } do
      check(0, new_tensors(8), fn)
    end
    check(0, new_tensors(8), sandwich, {kind = "layer"})
    check(0, new_tensors(8, "f16"), sandwich)
    check(0, new_tensors(300), sandwich)
  end)

  support.on_gpu("folds only once into a product that lies between two", function()
    check(1, new_tensors(4), function(t, norm)
      local y, sum = norm(t.x:linear(t.down), t.weight, t.residual)
      return norm(y:linear(t.up:narrow(1, 1, WIDTH)), t.weight, sum):linear(t.up)
    end)
  end)

  support.on_gpu("keeps its kernel for backward", function()
    local t = new_tensors(4)
    t.weight.requires_grad = true
    local function gradient()
      local y = library_norm(t.x:linear(t.down), t.weight, t.residual, {})
      return tide.grad({y:linear(t.up):square():sum()}, {t.weight})[1]
    end
    support.near(tide.capture(gradient)(), gradient(), support.TOLERANCE.bf16)
  end)
end)
