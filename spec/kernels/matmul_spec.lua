local array = require "spec.reference.array"
local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

describe("matmul", function()
  support.on_both("broadcasts batches of any strides", function()
    for _, batches in ipairs {{{}, {}}, {{2}, {}}, {{}, {3}}, {{2, 1}, {3}}, {{2, 3}, {2, 3}}} do
      for _, dtype in ipairs(support.FLOATS) do
        local m, k, n = unpack(support.shape(3, 5))
        local a, b = {unpack(batches[1])}, {unpack(batches[2])}
        table.move({m, k}, 1, 2, #a + 1, a)
        table.move({k, n}, 1, 2, #b + 1, b)
        support.agrees("matmul", dtype, tide.matmul, layers.matmul, support.random(a, -1, 1), support.random(b, -1, 1))
      end
    end
  end)

  support.on_both("linear follows its definition", function()
    for _, dtype in ipairs(support.FLOATS) do
      local rows, inputs, outputs = unpack(support.shape(3, 9))
      support.agrees("linear", dtype, tide.linear, function(x, weight, bias)
        local turned = array.build({inputs, outputs}, function(at) return array.get(weight, {at[2], at[1]}) end)
        return array.map(function(a, b) return a + b end, layers.matmul(x, turned), bias or 0)
      end, support.random {2, rows, inputs}, support.random({outputs, inputs}, -1, 1),
        support.maybe(support.random {outputs}))
    end
  end)

  support.on_both("takes vectors and empty matrices, and refuses what does not fit", function()
    local v, m = tide.tensor {1, 2}, tide.tensor {{1, 2}, {3, 4}}
    assert.same({5, {5, 11}, {7, 10}}, {v:matmul(v):item(), m:matmul(v):totable(), v:matmul(m):totable()})
    assert.same({{0, 0}}, tide.ones {1, 0}:matmul(tide.ones {0, 2}):totable())
    assert.same({{1, 2}}, tide.linear(tide.ones {1, 0}, tide.ones {2, 0}, v):totable())
    support.fails(function() return m:matmul(tide.ones {3, 2}) end, "matmul: a [2,2] and b [3,2] must be")
    support.fails(function() return tide.linear(m, m:to("bf16")) end, "linear: x is f32, but weight is bf16")
  end)

  support.on_gpu("large, odd and many products match the CPU, before and after tuning", function()
    for _, case in ipairs {{512, 384, 1152, "bf16"}, {1000, 384, 65, "f16"}, {333, 257, 129, "f32"}} do
      local rows, inputs, outputs, dtype = unpack(case)
      local like = {dtype = dtype}
      local x = tide.randn({rows, inputs}, like)
      local weight, bias = tide.randn({outputs, inputs}, like), tide.randn({outputs}, like)
      support.matches_cpu("linear", support.TOLERANCE[dtype] / 4, tide.linear, x, weight, bias)
      local sums = tide.zeros {rows, outputs}
      for _ = 1, 40 do
        tide.kernels.matmul(x, weight:transpose(), {into = sums})
      end
      support.near(sums / 40, x:to("f64"):matmul(weight:to("f64"):transpose()), 1e-5)
    end
    support.matches_cpu("many", 1e-5, tide.matmul, tide.randn {70000, 2, 3}, tide.randn {70000, 3, 2})
  end)
end)
