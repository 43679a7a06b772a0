local array = require "spec.reference.array"
local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_gpu, fails, sum = support.on_both, support.on_gpu, support.fails, array.sum

local function place_of(line, value)
  for i, other in ipairs(line) do
    if other == value then
      return i - 1
    end
  end
end

local function variance(line)
  return sum(line, function(x) return (x - sum(line) / #line) ^ 2 end) / (#line - 1)
end

local REDUCTIONS = {
  {"sum", sum},
  {"mean", function(line) return sum(line) / #line end},
  {"prod", function(line) return math.exp(sum(line, function(x) return math.log(x) end)) end, 0.5, 1.5},
  {"var", variance},
  {"std", function(line) return math.sqrt(variance(line)) end},
  {"norm", function(line) return math.sqrt(sum(line, function(x) return x * x end)) end},
  {"logsumexp", layers.logsumexp},
  {"max", function(line) return math.max(unpack(line)) end, exact = true},
  {"min", function(line) return math.min(unpack(line)) end, exact = true},
  {"argmax", function(line) return place_of(line, math.max(unpack(line))) end},
  {"argmin", function(line) return place_of(line, math.min(unpack(line))) end},
}

local function random_case(low, high)
  local shape = support.shape(math.random(3))
  local dim = math.random(#shape)
  shape[dim] = math.random(2, 6)
  return support.random(shape, low, high), dim
end

local function along(f)
  return function(x, dim)
    return array.along(x, dim, x.shape[dim], f)
  end
end

local function log_softmax(line)
  local normalizer, result = layers.logsumexp(line), {}
  for i, x in ipairs(line) do
    result[i] = x - normalizer
  end
  return result
end

describe("reductions", function()
  for _, case in ipairs(REDUCTIONS) do
    local name, f, low, high = unpack(case)
    on_both(name .. " follows its definition", function()
      for _, dtype in ipairs {"f64", case.exact and "f32" or support.pick {"f32", "bf16", "f16"}} do
        local x, dim = random_case(low, high)
        support.agrees(name, dtype, tide[name], function(a) return array.reduce(a, dim, f) end, x, dim)
        support.agrees(name .. " of all", dtype, tide[name], function(a) return {shape = {}, data = {f(a.data)}} end, x)
      end
    end)
  end

  on_both("takes several dimensions, and keeps them on request", function()
    support.agrees("sum", "f64", function(x) return x:sum({1, -1}, {keepdim = true}) end, function(x)
      return {shape = {1, 3, 1}, data = array.reduce(array.reduce(x, 3, sum), 1, sum).data}
    end, support.random {2, 3, 4})
    assert.same({1, 1}, tide.ones {2, 3}:var {keepdim = true}:shape())
    local values, indices = tide.tensor {{1, 5}, {7, 2}}:max(2, {return_indices = true})
    assert.same({{5, 7}, {1, 0}}, {values:totable(), indices:totable()})
    assert.equal(1, select("#", values:max()))
  end)

  on_both("handles ties, NaN, zeros, integers and nothing", function()
    local x = tide.tensor({3, 1, 3, 0}, {requires_grad = true})
    assert.same({0.5, 0, 0.5, 0}, tide.grad(x:max(), x):totable())
    assert.same({0, 0, 0, 9}, tide.grad(x:prod(), x):totable())
    assert.same({0, 1}, {x:argmax():item(), tide.tensor {1, 0 / 0, 9, 0 / 0}:argmin():item()})
    assert.equal(0, tide.full({3}, -math.huge):argmax():item())
    assert.equal(-math.huge, tide.full({3}, -math.huge):logsumexp():item())
    assert.same({true, false, 3}, {x:any():item(), x:all():item(), x:ne(0):sum():item()})
    assert.equal(1.75, x:to("i32"):mean():item())
    assert.same({0, 0}, tide.ones {2, 0}:sum(2):totable())
    assert.equal(4096, tide.ones({4096}, {dtype = "bf16"}):sum():item())
    assert.near(1, tide.tensor {1e6 - 1, 1e6, 1e6 + 1}:var():item(), 1e-6)
    fails(function() return tide.ones {2, 0}:max(2) end, "max: x [2,0] has no elements")
    fails(function() return x:var(2) end, "var: dim is 2, but shape [4] has 1 dimension")
    fails(function() return x:sum(0) end, "sum: dim is 0", "count from 1")
    fails(function() return x:sum(1, true) end, "sum: the options must be a table")
  end)

  on_both("softmax and log_softmax follow their definitions", function()
    for _, dtype in ipairs(support.FLOATS) do
      support.agrees("log_softmax", dtype, tide.log_softmax, along(log_softmax), random_case())
      support.agrees("softmax", dtype, tide.softmax, function(x, dim)
        return array.map(math.exp, along(log_softmax)(x, dim))
      end, random_case())
    end
    assert.same({1, 0, 0}, tide.tensor {3e38, -3e38, -math.huge}:softmax():totable())
  end)

  on_both("var, std and logsumexp let their input change before backward", function()
    for _, name in ipairs {"var", "std", "logsumexp"} do
      local x = tide.randn({5}, {requires_grad = true})
      local copy = x:clone()
      support.near(tide.grad(copy:div_(copy[name](copy)):sum(), x), tide.grad((x / x[name](x)):sum(), x), 1e-5, name)
    end
  end)

  on_gpu("long and wide shapes match the CPU", function()
    for _, shape in ipairs {{1, 300007, 1}, {3, 40000, 1}, {1, 5000, 384}, {70000, 3, 1}, {2, 1500, 7}, {300, 64, 1}} do
      local dtype = support.pick {"f32", "bf16"}
      local x = tide.randn(shape, {dtype = dtype})
      for _, name in ipairs {"sum", "max", "argmin", "cumsum", "softmax", "log_softmax", "argsort"} do
        local tolerance = name:find("arg") and 0 or support.TOLERANCE[dtype]
        support.matches_cpu(name .. " " .. table.concat(shape, ","), tolerance, function(a) return a[name](a, 2) end, x)
      end
    end
  end)

  on_both("an empty table in place of dim stands for the options", function()
    assert.equal(6, tide.ones {2, 3}:sum({}):item())
  end)
end)
