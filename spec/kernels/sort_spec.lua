local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_gpu, fails = support.on_both, support.on_gpu, support.fails

local function sorted(line)
  table.sort(line)
  return line
end

-- On the CPU: values with many ties, and in floating point both zeros, both infinities and NaN.
local function awkward(shape, dtype)
  local cpu = {device = "cpu", dtype = "f64"}
  local x = tide.randn(shape, cpu) * (dtype == "i64" and 2 ^ 50 or 1000)
  for _, value in ipairs {0, -1 / math.huge, 7, math.huge, -math.huge, 0 / 0} do
    x = tide.rand(shape, cpu):lt(0.002):where(value, x)
  end
  return dtype == "bool" and x:gt(0) or x:to(dtype)
end

-- Exactly, down to the sign of a zero.
local function assert_same(expected, actual, what)
  local function text(x)
    return table.concat(support.to_array(x).data, " "):gsub("%-nan", "nan")
  end
  assert.same(expected:shape(), actual:shape(), what)
  assert.is_true(text(expected) == text(actual), what)
end

local function check_against_cpu(x, dim, k, descending)
  local what = ("%s [%s], k %d, %s"):format(x:dtype(), table.concat(x:shape(), ","), k, descending and "down" or "up")
  local values, indices = x:topk(k, dim, {largest = descending, return_indices = true})
  local on_card = x:to "cuda"
  local gpu_values, gpu_indices = on_card:topk(k, dim, {largest = descending, return_indices = true})
  assert_same(values, gpu_values, what)
  assert.is_true(indices:eq(gpu_indices:to "cpu"):all():item(), what)
  assert_same(values, on_card:topk(k, dim, {largest = descending}), what .. ", without indices")
  if k == x:size(dim) then
    assert.is_true(indices:eq(on_card:argsort(dim, {descending = descending}):to "cpu"):all():item(), what)
  end
end

describe("sorting", function()
  on_both("sort and topk are stable, with NaN as the largest", function()
    support.agrees("sort", "f64", tide.sort, function(a) return array.along(a, 2, 5, sorted) end,
      support.random {2, 5, 3}, 2)
    support.agrees("topk", "f64", tide.topk, function(a)
      return array.along(a, 2, 2, function(line)
        table.sort(line)
        return {line[5], line[4]}
      end)
    end, support.random {3, 5}, 2)
    local x = tide.tensor {2, 0 / 0, -0.0, 2, 0, -math.huge}
    assert.same({5, 2, 4, 0, 3, 1}, x:argsort():totable())
    assert.same({1, 0, 3}, select(2, x:topk(3, {return_indices = true})):totable())
    assert.same({-math.huge, 0}, x:topk(2, {largest = false}):totable())
    fails(function() return x:topk(7) end, "topk: k is 7")
  end)

  on_both("takes nothing, and keeps nothing", function()
    assert.same({0, 3}, tide.ones {0, 3}:sort():shape())
    assert.same({3, 0}, tide.ones {3, 0}:argsort():shape())
    local x = tide.ones({2, 3}, {requires_grad = true})
    assert.same({{0, 0, 0}, {0, 0, 0}}, tide.grad(x:topk(0):sum(), x):totable())
  end)

  on_both("lets topk's indices change before backward", function()
    local x = tide.tensor({3, 1, 2}, {requires_grad = true})
    local values, indices = x:topk(2, {return_indices = true})
    indices:add_(1)
    assert.same({1, 0, 1}, tide.grad(values:sum(), x):totable())
  end)

  for dtype, lengths in pairs {
    f32 = {1, 3, 128, 500, 513, 8192, 20000}, bf16 = {50, 3000, 9000}, f16 = {300, 8193}, f64 = {33, 700, 9000},
    i64 = {200, 5000}, i32 = {7, 9000}, u8 = {20, 600, 9000}, bool = {9000},
  } do
    on_gpu("orders short and long rows of " .. dtype .. " as the CPU does", function()
      for _, length in ipairs(lengths) do
        local x = awkward({length < 600 and 11 or 2, length}, dtype)
        check_against_cpu(x, 2, length, false)
        check_against_cpu(x, 2, length, true)
      end
    end)
  end

  on_gpu("skips the digits that a row's keys share", function()
    local ids = tide.randint(0, 128, {4, 5000}, {device = "cpu"})
    local scales = tide.tensor({{0}, {1}, {2 ^ 16 + 1}, {300}}, {dtype = "i64", device = "cpu"})
    check_against_cpu(ids * scales, 2, 5000, false)
    check_against_cpu((ids * scales):narrow(2, 1, 700), 2, 700, true)
  end)

  on_gpu("looks back over many tiles", function()
    check_against_cpu(awkward({70001}, "bf16"), 1, 70001, true)
  end)

  on_gpu("starts afresh on each replay of a graph", function()
    local function both(x)
      return x:argsort(), select(2, x:topk(5, {return_indices = true}))
    end
    local replayed = tide.capture(both)
    for _ = 1, 3 do
      local x = awkward({9000}, "bf16")
      local order, top = replayed(x:to "cuda")
      local expected_order, expected_top = both(x)
      assert_same(expected_order, order)
      assert_same(expected_top, top)
    end
  end)

  on_gpu("reaches past 32-bit offsets #large", function()
    local length = 2 ^ 31 + 5000
    local x = tide.ones({length}, {dtype = "u8"})
    x[3], x[length - 1] = 2, 0
    assert.same({2, 0}, select(2, x:topk(2, {return_indices = true})):totable())
    assert.same({length - 2, 0}, select(2, x:topk(2, {largest = false, return_indices = true})):totable())
    local order = x:argsort()
    assert.same({length - 2, 0, length - 1, 2}, {order[1]:item(), order[2]:item(), order[-2]:item(), order[-1]:item()})
  end)

  on_gpu("selects the first k as the CPU does", function()
    for _, case in ipairs {
      {"f32", 128, 8}, {"f32", 1000, 1}, {"f32", 16390, 50}, {"bf16", 32768, 64}, {"f64", 30000, 2000},
      {"u8", 3000, 700}, {"f32", 2000, 900}, {"i32", 12000, 5000},
    } do
      local x = awkward({2, case[2]}, case[1])
      check_against_cpu(x, 2, case[3], true)
      check_against_cpu(x, 2, case[3], false)
    end
    check_against_cpu(tide.full({1, 700}, -math.huge, {device = "cpu"}), 2, 9, true)
    check_against_cpu(awkward({2, 600, 3}, "f32"), 2, 5, true)
  end)
end)

describe("a deterministic scatter", function()
  -- The terms are far apart in size, so a sum in another order would round differently.
  on_gpu("takes each row's entries in the list's order, as the CPU does", function()
    local cpu = {device = "cpu"}
    tide.deterministic(true)
    for _, case in ipairs {{1, 700, 8, 9}, {2, 45, 3, 30}, {3, 6, 1, 1}} do
      local before, count, after, size = unpack(case)
      local x, shape = tide.randn({before, size, after}, cpu), {before, count, after}
      local source = (tide.randn(shape, cpu) * 5):exp() * tide.randn(shape, cpu)
      for name, index_shape in pairs {index_put = {count}, scatter = shape} do
        local index = tide.randint(0, size, index_shape, cpu)
        for _, add in ipairs {false, true} do
          local on_card = tide[name](x:to "cuda", 2, support.strided(index:to "cuda"), source:to "cuda", {add = add})
          assert_same(tide[name](x, 2, index, source, {add = add}), on_card, name)
        end
      end
    end
    fails(function() return tide.ones {4}:index_put(1, {1, -1, 1}, 1, {add = true}) end, "index holds -1")
  end)
end)

describe("searchsorted", function()
  on_both("counts the elements below each value", function()
    for _, dtype in ipairs {"f64", "bf16", "i64", "u8"} do
      for _, right in ipairs {false, true} do
        local rows, values = array.along(support.integers({3, 9}, 1, 6), 2, 9, sorted), support.integers({3, 5}, 0, 7)
        local expected = array.build({3, 5}, function(at)
          local value = array.get(values, at)
          return array.sum({unpack(rows.data, at[1] * 9 - 8, at[1] * 9)}, function(element)
            return (element < value or right and element == value) and 1 or 0
          end)
        end)
        local found = support.to_tensor(rows, dtype):searchsorted(support.to_tensor(values):to(dtype), {right = right})
        assert.same(expected, support.to_array(found))
      end
    end
  end)

  on_both("takes numbers, NaN and mixed dtypes", function()
    local row = tide.tensor {-math.huge, 0, 0.1, 0 / 0}
    assert.same({{0, 1}, {3, 3}}, row:searchsorted {{-math.huge, -1 / math.huge}, {math.huge, 0 / 0}}:totable())
    assert.same({2, 3}, {row:searchsorted(0.1):item(), row:searchsorted(0.1, {right = true}):item()})
    assert.equal(1, support.i32 {2 ^ 24, 2 ^ 24 + 1}:searchsorted(tide.tensor(2 ^ 24), {right = true}):item())
    assert.same({0}, tide.ones {0}:searchsorted {1}:totable())
    fails(function() return tide.ones {2, 3}:searchsorted(tide.ones {3, 3}) end, "searchsorted: sorted [2,3] must")
  end)
end)

describe("quantile", function()
  local function quantile_of(q)
    return function(line)
      local whole, share = math.modf(q * (#line - 1))
      return sorted(line)[whole + 1] * (1 - share) + (line[whole + 2] or 0) * share
    end
  end

  on_both("follows its definition", function()
    for _, q in ipairs {0, 0.3, 0.5, 1} do
      local x, dim = support.random {3, 6, 4}, math.random(3)
      support.agrees("quantile", "f64", tide.quantile, function(a) return array.reduce(a, dim, quantile_of(q)) end,
        x, q, dim)
      support.agrees("quantile of all", "f32", tide.quantile, function(a)
        return {shape = {}, data = {quantile_of(q) {unpack(a.data)}}}
      end, x, q)
    end
  end)

  on_both("takes several shares, other interpolations, NaN and infinity", function()
    local x = tide.tensor {{4, 0, 8}, {1, 1, 3}}
    assert.same({{2, 1}, {8, 3}}, x:quantile({0.25, 1}, 2):totable())
    assert.same({1, 1, 1}, x:quantile(tide.tensor {0.5}, {keepdim = true}):shape())
    for interpolation, value in pairs {linear = 3, lower = 0, higher = 4, nearest = 4, midpoint = 2} do
      assert.equal(value, x[1]:quantile(0.375, {interpolation = interpolation}):item())
    end
    assert.is_true(tide.tensor {1, 2, 0 / 0}:quantile(0):isnan():item())
    assert.same({-math.huge, 1, math.huge}, tide.tensor {-math.huge, 1, math.huge}:quantile {0.25, 0.5, 1}:totable())
    fails(function() return x:quantile(50) end, "quantile: q must be")
    fails(function() return x:quantile(0.5, {interpolation = "cubic"}) end, "quantile", "interpolation")
    fails(function() return x:to "i32":quantile(0.5) end, "quantile: x must be a floating-point")
  end)
end)

describe("a captured function", function()
  on_gpu("takes cumprod, quantile, bincount and searchsorted, with their gradients", function()
    local x = tide.zeros({3, 6}, {requires_grad = true})
    local function run(ids)
      local y = x:cumprod():sum() + x:quantile({0.2, 0.7}, 2):sum() + ids:bincount(x, {length = 4}):square():sum()
      return y, tide.grad(y, x), x:sort():searchsorted(x), x[1]:sort():searchsorted {0, 1}
    end
    local replayed = tide.capture(run)
    for _ = 1, 3 do
      x:detach():copy_(tide.randn {3, 6})
      local ids = tide.randint(0, 4, {3, 6})
      local expected = {run(ids)}
      for i, result in ipairs {replayed(ids)} do
        support.near(result, expected[i], 1e-5)
      end
    end
  end)
end)

describe("bincount", function()
  on_both("counts ids, or sums their weights", function()
    local ids = support.i32 {3, 0, 3, 1, 3}
    assert.same({1, 1, 0, 3}, ids:bincount():totable())
    assert.same({1, 1, 0, 3}, ids:bincount {minlength = 2}:totable())
    assert.same({0, 0}, ids:narrow(1, 1, 0):bincount {minlength = 2}:totable())
    for _, dtype in ipairs(support.FLOATS) do
      support.agrees("bincount", dtype, function(weights) return ids:bincount(weights, {length = 5}) end, function(w)
        return {shape = {5}, data = {w.data[2], w.data[4], 0, w.data[1] + w.data[3] + w.data[5], 0}}
      end, support.random {5})
    end
    fails(function() return (ids - 1):bincount() end, "bincount: an id must be")
    fails(function() return ids:bincount {length = 3} end, "holds 3, out of range")
    fails(function() return ids:bincount(tide.ones {4}) end, "bincount: weights must be [5]")
  end)

  on_gpu("needs its length in a captured function", function()
    local count = tide.capture(function(ids) return ids:bincount {length = 3} end)
    for id = 0, 2 do
      assert.equal(2, count(support.i32 {id, id})[id + 1]:item())
    end
    fails(function() return tide.capture(tide.bincount)(support.i32 {1}) end, "bincount", "option length")
  end)
end)
