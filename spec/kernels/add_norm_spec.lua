local array = require "spec.reference.array"
local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

local maybe, pick, random = support.maybe, support.pick, support.random

-- An array that names some of `count` rows, each at most once, and is -1 elsewhere.
local function row_map(shape, count)
  local free = {}
  for row = 1, count do
    free[row] = row - 1
  end
  local map = array.build(shape, function()
    return free[1] and math.random() < 0.75 and table.remove(free, math.random(#free)) or -1
  end)
  map.dtype = pick {"i32", "i64"}
  return map
end

local function ids(list)
  return tide.tensor(list, {dtype = "i32"})
end

describe("add_norm", function()
  support.on_both("follows its definition under random options", function()
    for case = 1, 12 do
      local shape, dtype = {math.random(3), math.random(3), pick {5, 8, 24}}, support.FLOATS[case % 4 + 1]
      local options = {kind = pick {"layer", "rms"}, dropout = maybe(0.25), eps = maybe(0.1)}
      support.agrees("add_norm", dtype, function(x, weight, bias, residual)
        local y, sum, kept = tide.add_norm(x, weight, {
          kind = options.kind, dropout = options.dropout, eps = options.eps, bias = bias, residual = residual,
          return_sum = true, return_mask = true,
        })
        options.kept = support.to_array(kept)
        return y, sum
      end, function(x, weight, bias, residual)
        return layers.add_norm(x, weight, bias, residual, options)
      end, random(shape), maybe(random {shape[3]}), maybe(random {shape[3]}), maybe(random(shape)))
    end
  end)

  support.on_both("scales rows and columns, and maps rows, under random options", function()
    for case = 1, 16 do
      local leading, width, dtype = {math.random(3), math.random(4)}, pick {5, 8, 24}, support.FLOATS[case % 4 + 1]
      local x_rows, count = maybe(math.random(9)), maybe(math.random(9))
      local x_leading = x_rows and {x_rows} or leading
      local scales = random(pick {x_leading, array.with(x_leading, #x_leading, 1)})
      scales.dtype = pick {"f32", dtype}
      local kind, dropout, kept = pick {"layer", "rms"}, maybe(0.25), nil
      local function options_of(row_scale, column_scale, input_rows, output_rows)
        return {
          kind = kind, dropout = dropout, row_scale = row_scale, column_scale = column_scale, input_rows = input_rows,
          output_rows = output_rows, output_count = count,
        }
      end
      support.agrees("add_norm, case " .. case, dtype, function(x, weight, bias, residual, ...)
        local options = options_of(...)
        options.bias, options.residual, options.return_sum, options.return_mask = bias, residual, true, true
        local y, sum, mask = tide.add_norm(x, weight, options)
        kept = support.to_array(mask)
        return y, sum
      end, function(x, weight, bias, residual, ...)
        local options = options_of(...)
        options.kept = kept
        return layers.add_norm(x, weight, bias, residual, options)
      end, random(array.with(x_leading, #x_leading + 1, width)), maybe(random {width}), maybe(random {width}),
      maybe(random(array.with(leading, 3, width))), pick {scales, 1.5, 1}, maybe(random {width}),
      x_rows and row_map(leading, x_rows), count and row_map(leading, count))
    end
  end)

  support.on_both("gives zeros for rows that no entry names, and ignores what they hold", function()
    local x = tide.tensor({{1, 3}, {0 / 0, 0 / 0}, {0 / 0, 0 / 0}}, {requires_grad = true})
    local weight = tide.ones({2}, {requires_grad = true})
    local y = tide.add_norm(x, weight, {
      eps = 0, input_rows = ids {0, 2, -1}, output_rows = ids {1, -1, -1}, output_count = 3,
    })
    y:sum():backward()
    support.near(y, tide.tensor {{0, 0}, {-1, 1}, {0, 0}}, 1e-5)
    support.near(weight.grad, tide.tensor {-1, 1}, 1e-5)
    assert.same({{0, 0}, {0, 0}}, x.grad:narrow(1, 2, 2):totable())
    local none = tide.zeros({0}, {dtype = "i32"})
    assert.same({{0, 0}}, tide.add_norm(x, nil, {input_rows = none, output_rows = none, output_count = 1}):totable())
    assert.same({{0, 0}}, tide.add_norm(tide.ones {0, 2}, nil, {input_rows = ids {-1}}):totable())
    assert.same({{0, 0}}, select(2, tide.add_norm(tide.ones {1, 2}, nil, {row_scale = 0, return_sum = true})):totable())
  end)

  support.on_both("refuses bad maps and scales", function()
    local x = tide.ones {2, 8}
    for message, options in pairs {
      ["input_rows has 2, but x has 2 rows"] = {input_rows = ids {0, 2}},
      ["input_rows has -2"] = {input_rows = ids {-2, 1}},
      ["input_rows names row 1 more than once"] = {input_rows = ids {1, 1}},
      ["output_rows has 1, but y has 1 rows"] = {output_rows = ids {0, 1}, output_count = 1},
      ["output_rows names row 0 more than once"] = {output_rows = ids {0, 0}, output_count = 1},
      ["output_rows must have shape [2], got [1]"] = {output_rows = ids {0}, output_count = 1},
      ["output_rows needs output_count"] = {output_rows = ids {0, 1}},
      ["output_count needs output_rows"] = {output_count = 2},
      ["output_count must be one integer"] = {output_rows = ids {0, 1}, output_count = -1},
      ["input_rows must be i64, i32 or u8"] = {input_rows = tide.zeros {2}},
      ["residual must have shape [1,8]"] = {input_rows = ids {0}, residual = x},
      ["row_scale must broadcast to [2]"] = {row_scale = tide.ones {3}},
      ["row_scale must be finite"] = {row_scale = 0 / 0},
      ["row_scale requires a gradient"] = {row_scale = tide.ones({2}, {requires_grad = true})},
      ["column_scale must have shape [8]"] = {column_scale = tide.ones {2}},
    } do
      support.fails(function() return tide.add_norm(x, nil, options) end, "add_norm", message)
    end
  end)

  support.on_both("survives a large mean, and takes an empty batch", function()
    local x = tide.tensor {{1, 2, 3, 6, 1, 2, 3, 6}}
    support.near(tide.add_norm(x + 2 ^ 20), tide.add_norm(x), 1e-5)
    local empty, weight = tide.ones({0, 8}, {requires_grad = true}), tide.ones({8}, {requires_grad = true})
    tide.add_norm(empty, weight):sum():backward()
    assert.same({{0, 8}, 0}, {empty.grad:shape(), weight.grad:abs():sum():item()})
    assert.equal(1, select("#", tide.add_norm(x, weight)))
    support.fails(function() return tide.add_norm(x, tide.ones {7}) end,
      "add_norm: weight must have shape [8], got [7]")
    support.fails(function() return tide.add_norm(x, weight, {kind = "batch"}) end, "kind must be layer or rms")
    support.fails(function() return tide.add_norm(x, weight, {residul = x}) end, "did you mean 'residual'")
  end)

  support.on_both("a slice of wider rows, with a weight at an odd element, equals aligned copies", function()
    local x = tide.randn({2, 257, 3600}, {dtype = "bf16"}):narrow(3, 1201, 1200)
    local weight = tide.randn({1201}, {dtype = "bf16"}):narrow(1, 2, 1200)
    support.near(tide.add_norm(x, weight, {kind = "rms", residual = x, dropout = 0}),
      tide.add_norm(x:clone(), weight:clone(), {kind = "rms", residual = x:clone()}), 0)
  end)

  support.on_gpu("every kind of width matches the CPU", function()
    for _, width in ipairs {8, 64, 384, 768, 1001, 4096, 5000, 8192, 16384, 20001, 40000} do
      local shape, dtype, kind = {math.ceil(1e6 / width), width}, pick {"bf16", "f16"}, pick {"layer", "rms"}
      support.matches_cpu("width " .. width, support.TOLERANCE[dtype] / 4, function(x, residual, weight, bias)
        local options = {kind = kind, residual = residual, bias = bias, dropout = 0.1, return_sum = true}
        return tide.add_norm(x, weight, options)
      end, tide.randn(shape, {dtype = dtype}), tide.randn(shape), tide.randn {width}, tide.randn {width})
    end
  end)

  support.on_gpu("scales and maps match the CPU at every kind of width", function()
    for _, width in ipairs {64, 768, 1001, 8192, 20000} do
      local rows = math.max(300, math.ceil(1e6 / width))
      local function map()
        return (tide.randperm(rows + 9):narrow(1, 1, rows) - 20):clamp(-1)
      end
      support.matches_cpu("width " .. width, support.TOLERANCE.bf16 / 4, function(x, residual, weight, scale, ...)
        local row_scale, input_rows, output_rows = ...
        return tide.add_norm(x, weight, {
          residual = residual, dropout = 0.1, return_sum = true, row_scale = row_scale:to("f32") / 4,
          column_scale = scale, input_rows = input_rows, output_rows = output_rows, output_count = rows - 5,
        })
      end, tide.randn({rows - 7, width}, {dtype = "bf16"}), tide.randn {rows, width}, tide.randn {width},
      tide.randn {width}, tide.randint(0, 8, {rows - 7}), map(), map())
    end
  end)

  support.on_gpu("reaches past 2^32 elements #large", function()
    local x = tide.randn({2 ^ 20 + 1, 4096}, {dtype = "f16", requires_grad = true})
    local y, alone = tide.add_norm(x), tide.add_norm(x[-1])
    support.near(y[-1], alone, 0)
    support.near(tide.grad(y, x, {grads = y * y})[-1], tide.grad(alone, x, {grads = alone * alone})[-1], 0)
  end)
end)

describe("parallel_add_norm", function()
  support.on_both("follows its definition under random options", function()
    for case = 1, 12 do
      local shape, dtype = {math.random(3), math.random(3), pick {5, 8, 24}}, support.FLOATS[case % 4 + 1]
      local kind, dropout, width, kept1, kept2 = pick {"layer", "rms"}, maybe(0.25), {shape[3]}, nil, nil
      local second = case % 3 > 0 and random(width) or nil
      support.agrees("parallel_add_norm, case " .. case, dtype, function(x1, x2, weight1, weight2, bias1, bias2, other)
        local y1, y2, sum, mask1, mask2 = tide.parallel_add_norm(x1, x2, weight1, weight2, {
          kind = kind, dropout = dropout, bias1 = bias1, bias2 = bias2, residual = other, return_sum = true,
          return_mask = true,
        })
        kept1, kept2 = support.to_array(mask1), mask2 and support.to_array(mask2)
        return y1, y2, sum
      end, function(x1, x2, weight1, weight2, bias1, bias2, other)
        return layers.parallel_add_norm(x1, x2, weight1, weight2, {
          kind = kind, dropout = dropout, bias1 = bias1, bias2 = bias2, residual = other, kept1 = kept1, kept2 = kept2,
        })
      end, random(shape), case % 5 > 0 and random(shape) or nil, maybe(random(width)), second, maybe(random(width)),
      second and maybe(random(width)), maybe(random(shape)))
    end
  end)

  support.on_both("drops its inputs independently, and checks them", function()
    local x, weight = tide.ones {64, 64}, tide.ones {64}
    local _, _, mask1, mask2 = tide.parallel_add_norm(x, x, weight, weight, {dropout = 0.5, return_mask = true})
    assert.near(0.5, mask1:eq(mask2):mean():item(), 0.05)
    support.fails(function() return tide.parallel_add_norm(x, x[1]) end, "parallel_add_norm: x2 must have shape")
    support.fails(function() return tide.parallel_add_norm(x, x:to("f16")) end, "x1 is f32, but x2 is f16")
    support.fails(function() return tide.parallel_add_norm(x, x, x) end, "weight1 must have shape [64]")
    support.fails(function() return tide.parallel_add_norm(x, x, weight, nil, {bias2 = weight}) end, "needs weight2")
  end)

  support.on_both("runs as a layer, with one output unused", function()
    local layer = tide.nn.ParallelNorm(tide.nn.LayerNorm(8), tide.nn.LayerNorm(8)):eval()
    local x1, x2, grad = tide.randn({3, 8}, {requires_grad = true}), tide.randn {3, 8}, tide.randn {3, 8}
    local _, y2 = layer(x1, x2, {dropout = 0.5})
    local expected = layer.second(x1 + x2)
    support.near(y2, expected, 1e-5)
    support.near(tide.grad(y2, x1, {grads = grad}), tide.grad(expected, x1, {grads = grad}), 1e-5)
    assert.equal(4, #layer:parameters())
    support.fails(function() return tide.nn.ParallelNorm(layer.first, tide.nn.RMSNorm(8)) end, "kind and eps")
  end)

  support.on_gpu("every kind of width matches the CPU", function()
    for _, width in ipairs {64, 768, 1001, 5120, 8192, 20000} do
      local shape = {math.max(300, math.ceil(1e6 / width)), width}
      local function branch()
        return tide.randn(shape, {dtype = "bf16"})
      end
      support.matches_cpu("width " .. width, support.TOLERANCE.bf16 / 4, function(x1, x2, residual, weight1, ...)
        local weight2, bias1, bias2 = ...
        return tide.parallel_add_norm(x1, x2, weight1, weight2, {
          residual = residual, bias1 = bias1, bias2 = bias2, dropout = 0.1, return_sum = true,
        })
      end, branch(), branch(), tide.randn(shape), unpack(tide.randn {4, width}:unbind()))
    end
  end)
end)
