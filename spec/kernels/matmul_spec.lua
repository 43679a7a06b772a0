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

  support.on_both("gelu_mlp is its three ops, whichever inputs are frozen", function(device)
    local cases = {{3, 5, 7, 2}, {1024, 8, 8, 8}, {1050, 72, 136, 40}, {1111, 328, 392, 264}, {9000, 64, 584, 520}}
    for case = 1, device == "cpu" and 3 or #cases do
      local rows, inputs, hidden, outputs = unpack(cases[case])
      local like = {dtype = case % 2 == 0 and "f16" or "bf16"}
      local tensors = {tide.randn({2, rows, inputs}, like), tide.randn({hidden, inputs}, like) / math.sqrt(inputs),
        tide.randn({outputs, hidden}, like) / 8}
      if case > 2 then
        tensors[4], tensors[5] = tide.randn({hidden}, like) * 4, tide.randn({outputs}, like)
      end
      local function fused(x, up, down, up_bias, down_bias)
        return tide.gelu_mlp(x, up, up_bias, down, down_bias)
      end
      local expected = support.results(function(x, up, down, up_bias, down_bias)
        return x:linear(up, up_bias):gelu {approximate = "tanh"}:linear(down, down_bias)
      end, tensors, support.exact_on_cpu)
      local tolerance = support.TOLERANCE[like.dtype] / 2
      for i, actual in ipairs(support.results(fused, tensors, tide.clone)) do
        support.near(actual, expected[i], tolerance, ("case %d, result %d"):format(case, i))
      end
      support.near(fused(unpack(tensors)), expected[1], tolerance, "with no gradient")
      for alone = 1, #tensors do
        local grad = support.results(function(one)
          local all = {unpack(tensors)}
          all[alone] = one
          return fused(unpack(all))
        end, {tensors[alone]}, tide.clone)[2]
        support.near(grad, expected[alone + 1], tolerance, ("case %d, input %d alone"):format(case, alone))
      end
    end
    local x = tide.ones {2, 2}
    support.fails(function() return x:gelu_mlp(x, nil, tide.ones {2, 3}) end, "gelu_mlp: down must be [out,2]")
  end)

  support.on_gpu("a few rows match the CPU, and read nothing beside their inputs", function()
    for case, rows in ipairs {1, 1, 1, 2, 2, 3, 7, 8, 9, 16, 17, 31, 33, 64, 65, 100, 128, 129, 256} do
      local outputs = ({1, 17, 300, 1500, 2700, 9001})[case % 6 + 1]
      local inputs = 8 * math.random(32, outputs > 2000 and 200 or 900)
      local like = {dtype = case % 2 == 0 and "bf16" or "f16"}
      local function amid_nans(count)
        return tide.full({count + 1, inputs + 16}, 0 / 0, like):narrow(1, 1, count):narrow(2, 9, inputs)
          :copy_(tide.randn {count, inputs})
      end
      local x, weight, bias = amid_nans(rows), amid_nans(outputs), support.maybe(tide.randn({outputs}, like) * 30)
      local exact = support.exact_on_cpu
      support.near(tide.linear(x, weight, bias and support.strided(bias)),
        tide.linear(exact(x), exact(weight), bias and exact(bias)), support.TOLERANCE[like.dtype] / 4)
    end
  end)

  support.on_gpu("kernels that overlap in a graph see what the one before wrote", function()
    local x, weight = tide.ones({1, 256}, {dtype = "bf16"}), tide.zeros({8192, 256}, {dtype = "bf16"})
    local step = tide.capture(function()
      local before = x:linear(weight)
      return before, x:linear(weight:add_(1)), x:linear(weight + 1)
    end)
    for count = 0, 20 do
      local before, after, of_new = step()
      assert.is_true(of_new:eq(256 * count + 512):all():item())
      assert.is_true(before:eq(256 * count):logical_and(after:eq(256 * count + 256)):all():item())
    end
  end)

  support.on_gpu("large, odd and many products match the CPU, before and after tuning", function()
    for _, case in ipairs {
      {512, 384, 1152, "bf16"}, {1000, 384, 65, "f16"}, {333, 257, 129, "f32"}, {701, 387, 515, "bf16"},
    } do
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
