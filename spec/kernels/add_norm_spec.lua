local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

local maybe, pick, random = support.maybe, support.pick, support.random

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

  support.on_gpu("reaches past 2^32 elements #large", function()
    local x = tide.randn({2 ^ 20 + 1, 4096}, {dtype = "f16", requires_grad = true})
    local y, alone = tide.add_norm(x), tide.add_norm(x[-1])
    support.near(y[-1], alone, 0)
    support.near(tide.grad(y, x, {grads = y * y})[-1], tide.grad(alone, x, {grads = alone * alone})[-1], 0)
  end)
end)
