local support = require "spec.support"
local tide = require "tide"

local on_both, fails = support.on_both, support.fails

local function shares(draws, choices)
  return draws:flatten():one_hot(choices):mean(1)
end

describe("random ops", function()
  on_both("draw Philox's published stream", function()
    -- Counter 0 under key 0 gives 6627e8d5 e169c58d bc57ac4c 9b00dbd8, in the test vectors of Random123.
    local first, second = unpack(tide.rand({2}, {dtype = "f64", generator = tide.Generator(0)}):totable())
    assert.same({0xe169c58d, 0x9b00dbd8}, {math.floor(first * 2 ^ 32), math.floor(second * 2 ^ 32)})
  end)

  on_both("have the right moments and ranges", function()
    local normal, uniform = tide.randn {200001}, tide.rand({200000}, {dtype = "bf16"})
    assert.near(0, normal:mean():item(), 0.01)
    assert.near(1, normal:var():item(), 0.02)
    assert.near(3, (normal ^ 4):mean():item(), 0.1)
    assert.same({0, 1 - 2 ^ -8}, {uniform:min():item(), uniform:max():item()})
    support.near(shares(tide.randint(-2, 3, {50000}) + 2, 5), tide.full({5}, 0.2), 0.03)
    assert.same(tide.arange(50):totable(), tide.randperm(50):sort():totable())
    fails(function() return tide.randint(3, 3, {1}) end, "randint: low must be below high")
    fails(function() return tide.randint(300, {1}, {dtype = "u8"}) end, "u8 cannot hold")
    fails(function() return tide.randn({1}, {dtype = "i32"}) end, "randn: dtype must be floating point")
  end)

  on_both("repeat under a seed, and generators leave each other alone", function()
    tide.seed(5)
    local first, second = tide.rand {4}:totable(), tide.rand {4}:totable()
    assert.are_not.same(first, second)
    tide.seed(5)
    assert.same(first, tide.rand({4}, {generator = tide.Generator(5)}):totable())
    assert.same(first, tide.rand {4}:totable())
  end)

  on_both("a generator continues from a stored state, in captured functions too", function()
    local json, generator = require "tide.json", tide.default_generator()
    local draw = tide.capture(function() return tide.rand {3} end)
    tide.seed(2 ^ 53 - 1)
    draw()
    draw()
    local path = support.temporary_file(json.encode("spec", generator:state()))
    local state, expected = json.read("spec", path), draw():totable()
    tide.seed(1)
    generator:load_state(state)
    assert.same(expected, draw():totable())
    local fresh = tide.Generator():load_state(state)
    assert.same(state, fresh:state())
    assert.same(expected, tide.rand({3}, {generator = fresh}):totable())
    assert.same({version = 1, seed = 4, draws = {cpu = 0, cuda = 0}}, fresh:seed(4):state())
    fails(function() fresh:load_state {} end, "load_state: state must be a table from a generator's :state()")
    fails(function() fresh:load_state {version = 2, draws = {}} end, "state.version must be 1")
    fails(function() fresh:load_state {version = 1, seed = 1, draws = {cpu = -1}} end, "state.draws.cpu")
    assert.equal(4, fresh:state().seed)
  end)

  on_both("dropout scales what it keeps, and backward drops the same places", function()
    local x = support.strided(tide.rand {301, 301} + 1)
    x.requires_grad = true
    local y = x:dropout(0.3)
    assert.near(0.3, y:eq(0):mean():item(), 0.01)
    support.near(y, y:ne(0) * x / 0.7, 1e-6)
    support.near(tide.grad(y:sum(), x), y:ne(0) / 0.7, 1e-6)
    assert.equal(0, x:dropout(1):abs():max():item())
    fails(function() return x:dropout(1.5) end, "dropout: probability must be a finite number from 0 to 1")
  end)

  on_both("sampling follows the weights", function()
    local weights = tide.tensor {1, 0, 3, 4}
    support.near(shares(weights:multinomial(40000, {replacement = true}), 4), weights / 8, 0.03)
    local pairs_drawn = weights:expand {20000, 4}:multinomial(2)
    support.near(shares(pairs_drawn[{{}, 1}], 4), weights / 8, 0.03)
    assert.is_false(pairs_drawn[{{}, 1}]:eq(pairs_drawn[{{}, 2}]):logical_or(pairs_drawn[{{}, 2}]:eq(1)):any():item())
    local logits = weights:log():expand {20000, 4}
    support.near(shares(logits:sample {temperature = 0.5}, 4), weights ^ 2 / 26, 0.03)
    support.near(shares(logits:sample {top_k = 2}, 4), tide.tensor {0, 0, 3, 4} / 7, 0.03)
    support.near(shares(logits:sample {top_p = 0.6}, 4), tide.tensor {0, 0, 3, 4} / 7, 0.03)
    assert.equal(3, weights:sample {temperature = 0}:item())
    fails(function() return weights:multinomial(4) end, "multinomial", "enough places")
    fails(function() return (weights - 1):multinomial() end, "multinomial", "at least 0")
  end)

  support.on_gpu("the GPU draws what the CPU does", function()
    for _, name in ipairs {"rand", "randn"} do
      support.near(tide[name]({1001}, {generator = tide.Generator(3)}),
        tide[name]({1001}, {generator = tide.Generator(3), device = "cpu"}), 1e-6)
    end
    local function normal(device, dtype)
      return tide.randn({100001}, {generator = tide.Generator(4), device = device, dtype = dtype}):to("f64", "cpu")
    end
    for dtype, tolerance in pairs {f32 = 1e-5, f64 = 1e-12} do -- each value, as few are in the tails or near 0
      assert.is_true((normal("cuda", dtype) - normal("cpu", "f64")):abs():max():item() < tolerance)
    end
    support.matches_cpu("dropout", 1e-6, function(x) return x:dropout(0.2) end, tide.randn {37, 101})
  end)

  on_both("randperm follows requires_grad", function()
    assert.is_true(tide.randperm(3, {dtype = "f32", requires_grad = true}).requires_grad)
    fails(function() tide.randperm(3, {requires_grad = true}) end, "randperm: only floating-point")
  end)
end)
