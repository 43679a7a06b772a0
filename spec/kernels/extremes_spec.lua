-- Values and gradients at singular and masked points, and where only the steps on the way would leave the range.
local support = require "spec.support"
local tide = require "tide"

local on_both = support.on_both
local INF, NAN = math.huge, 0 / 0
-- For each dtype: a power of two whose square overflows, and the largest power of two.
local RANGES = {{"f32", 2 ^ 80, 2 ^ 127}, {"bf16", 2 ^ 80, 2 ^ 127}, {"f64", 2 ^ 600, 2 ^ 1023}}

local function leaf(values, dtype)
  return tide.tensor(values, {dtype = dtype, requires_grad = true})
end

-- Each element is right relative to its own size.
local function check(what, expected, actual)
  local tolerance, values = support.TOLERANCE[actual:dtype()], support.to_array(actual).data
  assert.equal(#expected, #values, what)
  for i, value in ipairs(expected) do
    local close = values[i] == value or math.abs(values[i] / value - 1) <= tolerance
    assert.is_true(close, ("%s in %s: element %d is %g, not %g"):format(what, actual:dtype(), i, values[i], value))
  end
end

local function gradient(y, x, grad)
  return tide.grad({y}, {x}, {grads = {tide.full_like(y, grad or 1)}})[1]
end

local function eager_and_fused(text)
  local fn = assert(load("local tide = ...; return function(x, y) return " .. text .. " end"))(tide)
  return ipairs {fn, tide.fuse(fn)}
end

describe("gradients at singular points", function()
  on_both("are 0 at the origin for atan2 and pow, and at infinity", function()
    for _, case in ipairs {
      {"x:atan2(y)", {0, INF, 1, INF}, {0, 1, -INF, INF}}, {"x ^ y", {0, 0, INF}, {0, 2, -1}},
      {"x:atan() + y:abs()", {INF, -INF}, {0, 0}},
    } do
      for _, fn in eager_and_fused(case[1]) do
        for _, dtype in ipairs {"f32", "f16"} do
          local x, y = leaf(case[2], dtype), leaf(case[3], dtype)
          fn(x, y):sum():backward()
          assert.same({0, 0}, {x.grad:abs():sum():item(), y.grad:abs():sum():item()}, case[1])
        end
      end
    end
  end)

  on_both("are 0 where `where` masks the point, whatever the slope there", function()
    local texts = {"x * x:log()", "y / x", "x / x", "y % x", "x ^ y", "y ^ x", "x ^ -1", "x:atan2(y)"}
    for name in ([[abs square sqrt rsqrt reciprocal exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
      tanh erf sigmoid softplus elu silu gelu relu leaky_relu]]):gmatch("%S+") do
      texts[#texts + 1] = ("x:%s()"):format(name)
    end
    for _, text in ipairs(texts) do
      for _, fn in eager_and_fused(("tide.where(y:gt(9), %s, 0)"):format(text)) do
        local x, y = leaf {0, -1, 1, 1000, INF, -INF, NAN}, leaf {0, 0.5, -1, 2, 0, -INF, NAN}
        fn(x, y):sum():backward()
        check(text, {0, 0, 0, 0, 0, 0, 0}, x.grad:abs() + (y.grad or x.grad):abs())
      end
    end
  end)

  on_both("are 0 for a masked row of a reduction or a loss", function()
    local first = tide.zeros({3}, {dtype = "i64"})
    for name, reduce in pairs {
      var = tide.var, std = tide.std, norm = tide.norm, prod = tide.prod, max = tide.max, logsumexp = tide.logsumexp,
      softmax = tide.softmax, log_softmax = tide.log_softmax,
      cross_entropy = function(x) return tide.cross_entropy(x, first, {reduction = "none"}) end,
    } do
      local x = leaf {{NAN, 1}, {INF, 0}, {-INF, -INF}}
      check(name, {0, 0, 0, 0, 0, 0}, gradient(reduce(x, 2), x, 0))
    end
  end)

  on_both("are 0 for the norm of zeros and the spread of equal values", function()
    for _, dtype in ipairs(support.FLOATS) do
      local zeros, equal = leaf({0, 0, 0}, dtype), leaf({0.1, 0.1, 0.1}, dtype)
      check("norm", {0, 0, 0}, gradient(zeros:norm(), zeros))
      check("std", {0}, equal:std())
      check("std's gradient", {0, 0, 0}, gradient(equal:std(), equal))
    end
  end)

  on_both("are finite for a row of -inf, which has probabilities of 0", function()
    for _, dtype in ipairs(support.FLOATS) do
      local x, first = leaf({{-INF, -INF}, {0, -INF}}, dtype), tide.zeros({2}, {dtype = "i64"})
      check("softmax", {0, 0, 1, 0}, x:softmax())
      check("log_softmax", {-INF, -INF, 0, -INF}, x:log_softmax())
      check("logsumexp", {-INF, 0}, x:logsumexp(2))
      check("cross_entropy", {INF, 0}, tide.cross_entropy(x, first, {reduction = "none"}))
      check("softmax's gradient", {0, 0, 0, 0}, gradient(x:softmax():sqrt(), x))
      check("log_softmax's gradient", {1, 0, 0, 0}, gradient(x:log_softmax():pick(0), x))
      check("logsumexp's gradient", {0, 0, 1, 0}, gradient(x:logsumexp(2), x))
      check("cross_entropy's gradient", {-0.5, 0, 0, 0}, gradient(tide.cross_entropy(x, first), x))
    end
    local spoilt = tide.tensor {{NAN, -INF}}
    assert.is_true(spoilt:softmax():isnan():all():item() and spoilt:logsumexp():isnan():item())
    assert.equal(-INF, tide.zeros {0}:logsumexp():item())
  end)
end)

describe("a result that fits survives the steps on the way", function()
  on_both("in var, std and norm, and their gradients", function()
    for _, range in ipairs(RANGES) do
      local dtype, big, top = unpack(range)
      for _, size in ipairs {big, 1 / big, top / 4} do
        local x, sides = leaf({size, -size}, dtype), leaf({0.75 * size, size}, dtype)
        check("std", {2 ^ 0.5 * size}, x:std())
        check("norm", {1.25 * size}, sides:norm())
        check("std's gradient", {0.5 ^ 0.5, -0.5 ^ 0.5}, gradient(x:std(), x))
        check("norm's gradient", {0.6, 0.8}, gradient(sides:norm(), sides))
      end
      check("var", {top}, leaf({top ^ 0.5, -top ^ 0.5, 0}, dtype):var())
      check("var of equal values", {0}, leaf({1.7 * top, 1.7 * top, 1.7 * top}, dtype):var())
      local lopsided = leaf({1.5 * top, 1.5 * top, 1.5 * top, -1.5 * top}, dtype)
      check("lopsided std", {1.5 * top}, lopsided:std())
      check("its gradient", {1 / 6, 1 / 6, 1 / 6, -1 / 2}, gradient(lopsided:std(), lopsided))
    end
  end)

  on_both("in sums, means, products and the mean loss", function()
    for _, range in ipairs(RANGES) do
      local dtype, big, top = unpack(range)
      check("sum", {top}, leaf({top, top, -top}, dtype):sum())
      check("mean", {top, 1}, leaf({{top, 1}, {top, 1}, {top, 1}}, dtype):mean(1))
      check("prod", {1, 1}, leaf({{big, big, 1 / big, 1 / big}, {1 / big, 1 / big, big, big}}, dtype):prod(2))
      check("an infinite sum", {INF, -INF}, leaf({{INF, 1}, {-top, -top}}, dtype):sum(2))
    end
    local x = leaf {{2 ^ 80, 2 ^ 80}, {2 ^ -80, 2 ^ -80}}
    check("prod's gradient", {2 ^ 80, 2 ^ 80, 2 ^ -80, 2 ^ -80}, gradient(x:prod(2), x))
    check("loss", {3e38}, tide.cross_entropy(leaf {{0, 3e38}, {0, 3e38}}, tide.zeros({2}, {dtype = "i64"})))
  end)

  on_both("in long rows and columns, of which only some are extreme", function()
    for _, range in ipairs(RANGES) do
      local dtype, big, top = unpack(range)
      local sizes, length = {top, 1, 1 / big, 0, big, 1, 1, top}, 2 ^ 13
      local columns = tide.tensor(sizes, {dtype = dtype}):expand {length, 8}:contiguous()
      for dim, x in ipairs {columns, columns:transpose():contiguous()} do
        check("mean", sizes, x:mean(dim))
        check("norm", sizes, (x / 128):norm(dim) * 2 ^ 0.5)
        x:narrow(dim, 1, length / 2):mul_(-1)
        check("std", sizes, x:std(dim, {correction = 0}))
      end
    end
  end)

  on_both("in the gradients of elementwise functions", function()
    for _, range in ipairs(RANGES) do
      local dtype, big, top = unpack(range)
      local root = big ^ 0.5
      for _, case in ipairs { -- x, y, the incoming gradient, and x's
        {"y / x", root, big, big, -big}, {"y / x", 1 / root, 1 / big, 1 / big, -1 / big},
        {"y / x", 1 / big, 1 / big, 1 / big, -1}, {"y / x", big, 1 / root, big * root, -1 / big},
        {"y / x", 1 / big, 0, big, 0}, {"x:atan2(y)", big, big, 1, 0.5 / big},
        {"x:atan2(y)", 1 / big, 1 / big, 1, 0.5 * big}, {"y:atan2(x)", big, 1, big, -1 / big},
        {"x:atan()", big, 0, big, 1 / big}, {"x:rsqrt()", big * root, 0, big * root, -0.5 / (big * root) ^ 0.5},
        {"x ^ y", 1 / big, -1, 1 / big, -big}, {"x:reciprocal()", big, 0, big, -1 / big},
        {"x:square()", top, 0, 0.25, top / 2}, {"x:log10()", top, 0, top, 1 / math.log(10)},
        {"x:tanh()", 0, 0, top, top},
      } do
        for _, fn in eager_and_fused(case[1]) do
          local x = leaf({case[2]}, dtype)
          check(case[1], {case[5]}, gradient(fn(x, tide.tensor({case[3]}, {dtype = dtype})), x, case[4]))
        end
      end
    end
  end)

  on_both("in LayerNorm and RMSNorm, which do not depend on a row's scale", function(device)
    for _, range in ipairs(RANGES) do
      local dtype, big, top = unpack(range)
      for _, width in ipairs(device == "cpu" and {4} or {4, 64, 768, 2048, 4096, 20000}) do
        local row = tide.tensor({1, 1.5, 1.5, -1.5}, {dtype = dtype}):expand {width / 4, 4}:reshape {1, width}
        local scales = tide.tensor({{1}, {big}, {1 / big}, {top}, {1}}, {dtype = dtype})
        local grads = (tide.randn {1, width} * 16):to(dtype):expand {5, width}
        for _, kind in ipairs {"layer", "rms"} do
          local x = row * scales
          x.requires_grad = true
          local y = tide.add_norm(x, nil, {kind = kind, eps = 0})
          local x_grad = tide.grad({y}, {x}, {grads = {grads}})[1] * scales
          for i = 2, 5 do
            support.near(y[i], y[1], support.TOLERANCE[dtype], kind)
            support.near(x_grad[i], x_grad[1], support.TOLERANCE[dtype], kind .. "'s gradient")
          end
        end
      end
      check("a constant row", {0, 0, 0}, tide.add_norm(tide.full({3}, 1.7 * top, {dtype = dtype})))
    end
  end)
end)
