local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

local INF, NAN = math.huge, 0 / 0

local function each_case(check)
  for case = 1, 12 do
    check(support.FLOATS[case % 4 + 1], support.shape(math.random(3)), case)
  end
end

describe("small functions", function()
  support.on_both("outer and lerp follow their definitions", function()
    each_case(function(dtype, shape, case)
      support.agrees("outer", dtype, tide.outer, function(a, b)
        return array.build({#a.data, #b.data}, function(at) return a.data[at[1]] * b.data[at[2]] end)
      end, support.random(support.shape(1)), support.random(support.shape(1)))
      local lerp = case % 3 == 0 and tide.fuse(tide.lerp) or case % 3 == 1 and tide.lerp
        or function(a, ...) return a:clone():lerp_(...) end
      support.agrees("lerp", dtype, lerp, function(...)
        return array.map(function(a, b, weight) return a + weight * (b - a) end, ...)
      end, support.random(shape), support.random(support.broadcastable(shape)),
        case > 8 and 0.25 or support.random(support.broadcastable(shape)))
    end)
    local far = tide.tensor {1e30}
    assert.same({1, far:item()}, {far:lerp(1, 1):item(), far:lerp(1, 0):item()})
    assert.same({-1000, 0}, tide.tensor {-1000, INF}:logsigmoid():totable())
  end)

  support.on_both("normalize divides by a norm", function()
    each_case(function(dtype, shape, case)
      local dim, p = math.random(#shape), ({2, 1.5, INF})[case % 3 + 1]
      shape[dim] = shape[dim] + 1
      support.agrees("normalize", dtype, tide.normalize, function(x)
        return array.along(x, dim, shape[dim], function(line)
          local length = p == INF and math.max(math.max(unpack(line)), -math.min(unpack(line)))
            or array.sum(line, function(value) return math.abs(value) ^ p end) ^ (1 / p)
          return array.map(function(value) return value / length end, {shape = {#line}, data = line}).data
        end)
      end, support.random(shape), dim, {p = p})
    end)
    assert.equal(0, tide.tensor {INF, 1}:normalize {p = 3}[2]:item())
    for _, p in ipairs {2, 3} do
      local x = tide.tensor({{0, 0}, {0, 1e30}}, {requires_grad = true})
      assert.same({{0, 0}, {0, 1}}, x:normalize {p = p}:totable())
      assert.is_true(tide.grad(x:normalize {p = p}:sum(), x):isfinite():all():item())
      assert.same({0}, tide.zeros({1}, {dtype = "f16"}):normalize {p = p}:totable())
      assert.same({2, 0}, tide.ones {2, 0}:normalize {p = p}:shape())
    end
  end)

  support.on_both("kl_div follows its definition, and a target of 0 counts for nothing", function()
    each_case(function(dtype, shape, case)
      local options = {reduction = support.pick {"mean", "batchmean", "sum", "none"}, log_target = case > 6}
      support.agrees("kl_div", dtype, tide.kl_div, function(input, target)
        local terms = array.map(function(x, t)
          return options.log_target and math.exp(t) * (t - x) or t * (math.log(t) - x)
        end, input, target)
        local count = ({mean = #terms.data, batchmean = shape[1], sum = 1})[options.reduction]
        return count and {shape = {}, data = {array.sum(terms.data) / count}} or terms
      end, support.random(shape, -3, 0), support.random(shape, 0.1, 1), options)
    end)
    for _, logs in ipairs {false, true} do
      local input = tide.tensor({-INF, -1}, {requires_grad = true})
      local target = tide.tensor(logs and {-INF, 0} or {0, 1}, {requires_grad = true})
      local terms = tide.fuse(function(a, b) return a:kl_div(b, {reduction = "none", log_target = logs}) end)
      local plain = input:kl_div(target, {reduction = "sum", log_target = logs})
      for _, loss in ipairs {plain, terms(input, target):sum()} do
        local grads = tide.grad(loss, {input, target})
        assert.same({1, {0, -1}, {0, 2}}, {loss:item(), grads[1]:totable(), grads[2]:totable()})
      end
    end
  end)

  support.on_both("nan_to_num replaces what is not finite, fused or not", function()
    for dtype, most in pairs {f16 = 65504, f32 = 2 ^ 128 - 2 ^ 104, f64 = 1.7976931348623157e308} do
      for _, op in ipairs {tide.nan_to_num, tide.fuse(function(x) return x:nan_to_num() end)} do
        local x = tide.tensor({NAN, INF, -INF, 2}, {dtype = dtype, requires_grad = true})
        assert.same({{0, most, -most, 2}, {0, 0, 0, 1}}, {op(x):totable(), tide.grad(op(x):sum(), x):totable()})
      end
    end
    assert.same({INF, 2, 3}, tide.tensor {NAN, INF, -INF}:nan_to_num {nan = INF, posinf = 2, neginf = 3}:totable())
    assert.same({0, 1}, tide.arange(2):nan_to_num():totable())
  end)

  support.on_both("rand_like and randn_like draw what rand and randn would", function()
    local x = tide.ones({2, 3}, {dtype = "f16", device = "cpu"})
    for _, name in ipairs {"rand", "randn"} do
      local y = tide[name .. "_like"](x, {generator = tide.Generator(3)})
      local expected = tide[name]({2, 3}, {dtype = "f16", device = "cpu", generator = tide.Generator(3)})
      assert.same({expected:totable(), "f16", "cpu"}, {y:totable(), y:dtype(), y:device()})
    end
  end)
end)
