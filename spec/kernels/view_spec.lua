local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_gpu, fails, get, with = support.on_both, support.on_gpu, support.fails, array.get, array.with

local function reshaped(x, shape)
  return {shape = shape, data = {unpack(x.data)}}
end

local function narrowed(x, dim, first, count, step)
  return array.build(with(x.shape, dim, count), function(at)
    return get(x, with(at, dim, first + (at[dim] - 1) * (step or 1)))
  end)
end

describe("views", function()
  on_both("reshape keeps the order of any view, and copies only when it must", function()
    for _ = 1, 12 do
      local x = support.random(support.pick {{2, 3, 4}, {6, 4}, {4, 1, 6}, {2, 2, 2, 3}})
      support.agrees("reshape", "f32", tide.reshape, reshaped, x, support.pick {{24}, {3, 8}, {2, 1, 3, 4}, {4, 3, 2}})
    end
    for name, shape in pairs {squeeze = {2, 3}, flatten = {2, 3}, unsqueeze = {2, 1, 1, 3}} do
      support.agrees(name, "f32", tide[name], function(a) return reshaped(a, shape) end, support.random {2, 1, 3}, 2)
    end
    local base = tide.zeros {4, 6}
    base:narrow(2, 1, 4):reshape(2, -1, 2, 2):fill_(1)
    assert.equal(16, base:sum():item())
    assert.same({24}, base:unsqueeze(-1):squeeze():flatten():shape())
  end)

  on_both("slices, permutations, expand and flip follow their definitions", function()
    local x = support.random {3, 7, 2}
    support.agrees("narrow", "f32", tide.narrow, narrowed, x, 2, 2, 3, 2)
    support.agrees("slice", "f32", tide.slice, function(a) return narrowed(a, 2, 2, 3, 2) end, x, 2, 2, -2, 2)
    support.agrees("transpose", "f32", tide.transpose, function(a)
      return array.build({2, 7, 3}, function(at) return get(a, {at[3], at[2], at[1]}) end)
    end, x, 1, -1)
    support.agrees("flip", "f32", tide.flip, function(a) return narrowed(a, 2, 7, 7, -1) end, x, 2)
    support.agrees("select", "f32", tide.select, function(a)
      return reshaped(narrowed(a, 2, 7, 1), {3, 2})
    end, x, 2, -1)
    support.agrees("permute", "f32", tide.permute, function(a)
      return array.build({2, 3, 7}, function(at) return get(a, {at[2], at[3], at[1]}) end)
    end, x, {-1, 1, 2})
    support.agrees("expand", "f32", tide.expand, function(a)
      return array.build({2, 3, 4}, function(at) return get(a, at) end)
    end, support.random {3, 1}, {2, -1, 4})
    for name, sign in pairs {tril = 1, triu = -1} do
      support.agrees(name, "f32", tide[name], function(a)
        return array.build(a.shape, function(at) return sign * (at[3] - at[2] + 1) <= 0 and get(a, at) or 0 end)
      end, x, -1)
    end
  end)

  on_both("cat, stack and split undo each other, gradients included", function()
    support.agrees("split", "f64", function(x) return unpack(x:split(2, 2)) end, function(x)
      return narrowed(x, 2, 1, 2), narrowed(x, 2, 3, 2), narrowed(x, 2, 5, 1)
    end, support.random {2, 5})
    support.agrees("cat", "f64", function(x, y) return tide.cat({x, y, x}, -1) end, function(x, y)
      return array.build({2, 5}, function(at)
        return at[2] == 3 and get(y, at) or get(x, {at[1], (at[2] - 1) % 3 + 1})
      end)
    end, support.random {2, 2}, support.random {2, 1})
    support.agrees("stack", "f64", function(x) return tide.stack(x:unbind(2), 2) end, function(x)
      return reshaped(x, x.shape)
    end, support.random {2, 3, 2})
    fails(function() return tide.cat {tide.ones {2, 2}, tide.ones {2, 3}} end, "cat: tensor 2 has shape [2,3]")
    fails(function() return tide.ones {4}:split {1, 2} end, "split: sizes add up to 3")
  end)

  on_both("subscripts read and write", function()
    local x = tide.arange(12):reshape {3, 4}
    assert.same({{5, 7}, {3, 7, 11}, 11}, {x[{2, {2, -1, 2}}]:totable(), x[{{}, -1}]:totable(), x[-1][-1]:item()})
    assert.equal(11, x:flatten()[x:argmax()]:item())
    assert.same({10, 11}, x[x:gt(9)]:totable())
    x[1], x[{{2, 3}, 1}] = 0, {-1, -2}
    x[x:gt(9)] = 1
    x[x:eq(5)] = tide.tensor({50}, {dtype = "i64"})
    assert.same({{0, 0, 0, 0}, {-1, 50, 6, 7}, {-2, 9, 1, 1}}, x:totable())
    fails(function() return x[0] end, "x[0]", "count from 1")
    fails(function() return x[4] end, "position is 4, out of range")
    fails(function() return x.shpe end, "unknown field 'shpe'; did you mean 'shape'")
    fails(function() return x.szie end, "did you mean 'size'")
    fails(function() return x:view {-1} end, "unknown field 'view'; did you mean 'reshape'")
    assert.matches("unknown field 'fft2'$", (select(2, pcall(function() return x.fft2 end))))
    fails(function() return x.shape() end, "methods take a colon")
    fails(function() return x:narrow(2, 3, 3) end, "narrow: 3 entries from position 3 pass the end")
    fails(function() return x:reshape {5, -1} end, "reshape: shape [5,-1] does not fit")
    fails(function() return tide.kernels.as_strided(x, {4}, {4}) end, "reaches element 13")
  end)

  on_both("factories check their arguments", function(device)
    assert.same({2, 5}, tide.arange(2, 8, 3):totable())
    assert.same({0, 0.25}, tide.arange(0, 0.5, 0.25):totable())
    assert.same({}, tide.arange(0):totable())
    assert.same({{0, 0.5, 1}, {{1, 0}, {0, 1}}}, {tide.linspace(0, 1, 3):totable(), tide.eye(2):totable()})
    assert.same({{}, {}}, tide.tensor {{}, {}}:totable())
    fails(function() return tide.zeros {2, -1} end, "zeros: shape [2,-1] has a negative size")
    fails(function() return tide.zeros {2 ^ 40, 2 ^ 40} end, "zeros:", "too large")
    fails(function() return tide.zeros {2 ^ 45} end, "zeros: out of memory on " .. device)
    fails(function() return tide.zeros(2, 3) end, "zeros: the options must be a table")
    fails(function() return tide.ones({1}, {dtype = "float"}) end, "ones: dtype must be bool, u8")
    fails(function() return tide.tensor {{1, 2}, {3}} end, "tensor: values are ragged")
    fails(function() return tide.tensor({300}, {dtype = "u8"}) end, "holds 300, which is no u8")
    fails(function() return tide.ones {1}:to("cuda:1") end, "CUDA_VISIBLE_DEVICES")
    fails(function() return tide.zeroes {1} end, "did you mean 'zeros'")
  end)

  on_both("prints readably, and briefly when large", function(device)
    local small = tide.tensor {{1, -2.5}, {0 / 0, 0}}
    assert.equal("{{ 1.0000, -2.5000},\n {    nan,  0.0000}}\nf32 [2,2] " .. device, tostring(small))
    assert.equal("{   0,    1,    2, ..., 1997, 1998, 1999}  i64 [2000] " .. device, tostring(tide.arange(2000)))
    assert.is_true(#tostring(tide.ones {1}:expand {1e5, 1e5, 1e5}) < 2000)
  end)
end)

describe("indexing", function()
  on_both("gather, index_select and their inverses follow their definitions", function()
    for _, dtype in ipairs {"f64", "bf16"} do
      local dim = math.random(3)
      local x = support.random(with(support.shape(3), dim, 5))
      local index = support.integers(with(x.shape, dim, 7), 0, 4, support.pick {"i64", "i32", "u8"})
      support.agrees("gather", dtype, tide.gather, function(a, _, ids)
        return array.build(ids.shape, function(at) return get(a, with(at, dim, get(ids, at) + 1)) end)
      end, x, dim, index)
      support.agrees("index_select", dtype, tide.index_select, function(a, _, ids)
        return array.build(with(a.shape, dim, 7), function(at) return get(a, with(at, dim, ids.data[at[dim]] + 1)) end)
      end, x, dim, support.integers({7}, 0, 4))
      support.agrees("scatter", dtype, tide.scatter, function(a, _, ids, source)
        return array.build(a.shape, function(at)
          local total = get(a, at)
          for j = 1, 7 do
            total = total + (get(ids, with(at, dim, j)) + 1 == at[dim] and get(source, with(at, dim, j)) or 0)
          end
          return total
        end)
      end, x, dim, index, support.random(index.shape), {add = true})
      support.agrees("index_put", dtype, tide.index_put, function(a, _, _, source)
        return array.build(a.shape, function(at)
          return at[dim] % 2 == 0 and get(source, with(at, dim, 3 - at[dim] / 2)) or get(a, at)
        end)
      end, x, dim, {3, 1}, support.random(with(x.shape, dim, 2)))
      support.agrees("embedding", dtype, tide.embedding, function(ids, weight)
        return array.build({2, 3, 8}, function(at) return get(weight, {get(ids, {at[1], at[2]}) + 1, at[3]}) end)
      end, support.integers({2, 3}, 0, 3), support.random {4, 8})
    end
    assert.same({{0, 0, 1}, {1, 0, 0}}, tide.tensor({2, 0}, {dtype = "i32"}):one_hot(3):totable())
  end)

  on_both("an id just out of range names the lookup, and the next op works", function()
    local weight = tide.randn {10, 8}
    for _, id in ipairs {10, -1} do
      fails(function()
        return tide.linear(tide.embedding(tide.tensor({3, id}, {dtype = "i64"}), weight), weight):sum():item()
      end, "embedding", "ids holds " .. id, "10 rows")
      assert.equal(4, tide.ones {4}:sum():item())
    end
    fails(function() return weight:index_put(1, {10}, 0) end, "index_put", "index holds 10")
    fails(function() return tide.embedding(weight, weight) end, "embedding: ids must be i64, i32 or u8")
  end)

  on_both("gather takes a list", function()
    local x = tide.tensor({{1, 2}, {3, 4}}, {requires_grad = true})
    local y = x:gather(2, {{1}, {0}})
    y:sum():backward()
    assert.same({{{2}, {3}}, {{0, 1}, {1, 0}}}, {y:totable(), x.grad:totable()})
  end)

  on_gpu("embedding's gradient matches the CPU, and repeats exactly when deterministic", function()
    local ids, weight = tide.randint(0, 65, {40, 100}), tide.randn {65, 384}
    support.matches_cpu("embedding", 1e-5, tide.embedding, ids, weight)
    tide.deterministic(true)
    support.matches_cpu("ordered embedding", 1e-5, tide.embedding, ids, weight)
    local function gradient()
      return support.results(function(i, w) return tide.embedding(i, w):sin() end, {ids, weight}, tide.clone)[2]
    end
    support.near(gradient(), gradient(), 0)
  end)
end)

describe("arguments", function()
  support.on_cpu("a list may have no gap, and no option inside it", function()
    local x = tide.ones {1, 1}
    fails(function() tide.cat {x, x, dim = 2} end, "cat: ", "'dim'")
    fails(function() tide.stack {x, x, dim = 2} end, "stack: ", "'dim'")
    fails(function() tide.tensor {1, 2, dtype = "f64"} end, "tensor: ", "'dtype'")
    fails(function() tide.tensor {{1}, {2, [3] = 3}} end, "tensor: ", "no gaps")
    fails(function() tide.tensor {1, nil, 3} end, "tensor: ")
  end)

  support.on_cpu("x must be a tensor", function()
    fails(function() tide.flip(3) end, "flip: x must be a tensor, got 3")
    fails(function() tide.slice({}, 1) end, "slice: x must be a tensor, got a table")
  end)
end)
