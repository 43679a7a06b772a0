local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_gpu = support.on_both, support.on_gpu

local function running(combine)
  return function(x, dim, options)
    return array.along(x, dim, x.shape[dim], function(line)
      for i = 2, #line do
        local at = options.reverse and #line + 1 - i or i
        line[at] = combine(line[at], line[options.reverse and at + 1 or at - 1])
      end
      return line
    end)
  end
end

local REFERENCES = {
  cumsum = running(function(a, b) return a + b end),
  cumprod = running(function(a, b) return a * b end),
}

describe("scans", function()
  for name, reference in pairs(REFERENCES) do
    on_both(name .. " follows its definition", function()
      for i, dtype in ipairs(support.FLOATS) do
        support.agrees(name, dtype, tide[name], reference, support.random {3, 4, 5}, i % 3 + 1, {reverse = i > 2})
      end
    end)
  end

  on_both("cumprod has the right gradient at zeros", function()
    local x = {shape = {4, 4}, data = {2, 0, 3, 4, 0, 2, 0, 3, 2, 3, 4, 0, 0, 0, 0, 0}}
    for _, reverse in ipairs {false, true} do
      support.agrees("cumprod", "f64", tide.cumprod, REFERENCES.cumprod, x, 2, {reverse = reverse})
    end
  end)

  on_both("take integers and nothing", function()
    assert.same({2, 1, 1}, tide.tensor {true, false, true}:cumsum {reverse = true}:totable())
    assert.same({-2 ^ 20, -2 ^ 40}, support.i32 {-2 ^ 20, 2 ^ 20}:cumprod():totable())
    assert.same({2, 0}, tide.ones {2, 0}:cumprod():shape())
  end)

  on_both("overflow only where a result does", function()
    local x = tide.zeros {20000}
    x[1], x[9000], x[9001] = -2 ^ 127, 2 ^ 127, 2 ^ 127
    assert.equal(2 ^ 127, x:cumsum()[-1]:item())
    x:fill_(1e30)[1] = 0
    assert.equal(0, x:cumprod():max():item())
  end)

  on_gpu("long, short and strided lines match the CPU", function()
    for _, case in ipairs {
      {{1, 280001, 1}, "f32"}, {{3, 8192, 1}, "bf16"}, {{700, 3, 1}, "f32"}, {{9, 100, 1}, "f64"},
      {{2, 5000, 1}, "f64"}, {{1, 2500, 40}, "f32"}, {{2, 5000, 3}, "f16"}, {{5, 20, 7}, "f32"},
      {{2, 1100, 12}, "f64"},
    } do
      local shape, dtype = unpack(case)
      local x, what = tide.randn(shape, {dtype = dtype}), table.concat(shape, ",")
      support.matches_cpu("cumsum " .. what, support.TOLERANCE[dtype], function(a) return a:cumsum(2) end, x)
    end
    support.matches_cpu("cumprod", 1e-5, function(a) return a:cumprod(1) end, tide.randn {3000, 5} / 100 + 1)
    support.matches_cpu("integers", 0, tide.cumsum, tide.randint(-2 ^ 30, 2 ^ 30, {2, 9000}, {dtype = "i32"}))
  end)

  on_gpu("reach past 32-bit offsets #large", function()
    local x = tide.zeros({2 ^ 31 + 8192}, {dtype = "bf16"})
    x[2], x[-2] = 1, 2
    assert.same({1, 3, 3}, x:cumsum():narrow(1, 2 ^ 31 + 8190, 3):totable())
    assert.same({0, 2, 0}, x:reshape {-1, 64}:cumsum(1)[-1]:narrow(1, 62, 3):totable())
  end)

  on_gpu("give the same bits every time, in a graph too", function()
    local x = tide.randn({600, 40}, {dtype = "f64"})
    local first, replayed = x:cumsum(1), tide.capture(function(a) return a:cumsum(1) end)
    for scale = 1, 4 do
      assert.is_true(replayed(x * 2 ^ scale):eq(first * 2 ^ scale):all():item())
    end
  end)
end)
