-- The ways in which the GPU moves data, each against the CPU, and the cost of gradients that move little.
local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_cpu, on_gpu = support.on_both, support.on_cpu, support.on_gpu

-- Unlike support.matches_cpu, this leaves the inputs' strides to the op.
local function same_as_cpu(what, op, ...)
  local actual = support.results(op, {...}, tide.detach)
  for i, expected in ipairs(support.results(op, {...}, support.exact_on_cpu)) do
    assert.is_true(actual[i]:to("cpu"):eq(expected:to(actual[i]:dtype())):all():item(), what .. ", result " .. i)
  end
end

local function whole_numbers(shape, dtype)
  return tide.randint(0, 100, shape):to(dtype)
end

describe("layouts", function()
  on_gpu("transposed operands go through whole, ragged and misaligned tiles", function()
    for _, case in ipairs {{"bf16", 2, 136, 72}, {"bf16", 1, 67, 130}, {"f32", 3, 20, 68}, {"u8", 1, 80, 129},
      {"f64", 2, 66, 17}} do
      local dtype, batch, rows, columns = unpack(case)
      local x, y = whole_numbers({batch, rows, columns}, dtype), whole_numbers({columns, rows}, dtype)
      same_as_cpu(dtype .. " copy", function(a) return a:permute(3, 1, 2):contiguous() end, x)
      same_as_cpu(dtype .. " sum", function(a, b) return a:select(1, 1) + b:transpose() end, x, y)
    end
  end)

  on_gpu("a fused function may have more transposed inputs than fit in tiles", function()
    local fused = tide.fuse(function(a, b, c, d) return a + 2 * b - c * d, a - b end)
    local function input() return whole_numbers({70, 40}, "f32") end
    same_as_cpu("fused", function(a, b, c, d)
      return fused(a:transpose(), b:transpose(), c:transpose(), d:reshape {40, 70})
    end, input(), input(), input(), input())
  end)

  on_gpu("misaligned, stepped and reversed rows", function()
    for _, shape in ipairs {{5, 35}, {6, 48}, {3, 50000}} do
      local x = tide.randint(0, 4, shape):to "bf16"
      same_as_cpu("misaligned", function(a) return a:slice(2, 2) * 2 end, x)
      same_as_cpu("stepped", function(a) return a:slice(2, 1, -2, 2) * a:slice(2, 2, -1, 2) end, x)
      same_as_cpu("flipped", function(a) return a:flip(2) end, x)
      same_as_cpu("flipped and misaligned", function(a) return a:slice(2, 2, 33):flip(2) end, x)
      same_as_cpu("flipped whole", function(a) return a:flatten():slice(1, 4, 104):flip() end, x)
      same_as_cpu("flipped rows", function(a) return a:flip(1) end, x)
    end
  end)

  on_gpu("thin parts are joined in one pass", function()
    local parts = {whole_numbers({9, 21}, "bf16"), whole_numbers({9, 21}, "f32"), whole_numbers({9, 21}, "i32")}
    same_as_cpu("stack", function(...) return tide.stack({...}, -1) end, unpack(parts))
  end)

  on_gpu("long indices are read and written several at a time", function()
    local count = 4 * 2048 * 160 + 77 -- four for each thread of the largest card
    local ids = tide.randint(0, 50000, {count})
    same_as_cpu("gather", function(x, index) return x:gather(1, index) end, whole_numbers({50000}, "f32"), ids)
    same_as_cpu("embedding", tide.embedding, ids, whole_numbers({50000, 4}, "f32"))
  end)

  on_gpu("many single elements of a row go through shared memory", function()
    for _, case in ipairs {{"f32", 1024, 2500}, {"bf16", 1031, 1100}, {"f64", 5000, 1300}} do
      local dtype, size, count = unpack(case)
      local x, ids = whole_numbers({160, size}, dtype), tide.randint(0, size, {160, count}) -- a row for each block
      same_as_cpu("gather", function(a, index) return a:gather(2, index) end, x, ids)
      same_as_cpu("select", function(a, index) return a:index_select(2, index) end, x, ids[1])
      same_as_cpu("scatter", function(a, index) return a:scatter(2, index, 7) end, x, ids)
    end
    local ids = tide.zeros({160, 1024}, {dtype = "i64"})
    ids[{9, 700}] = 1024
    support.fails(function() tide.ones {160, 1024}:gather(2, ids):sum():item() end, "index holds 1024")
    support.fails(function() tide.ones {160, 1024}:scatter(2, ids, 1):sum():item() end, "index holds 1024")
  end)

  on_gpu("a table too large for the cache is walked in strips", function()
    local x, ids = whole_numbers({6000, 192}, "f64"), tide.randint(0, 6000, {12001})
    same_as_cpu("rows", function(a, index) return a:index_select(1, index) end, x, ids)
  end)

  on_both("an index of one entry adds to half precision", function()
    local x = tide.tensor({{1, 2, 3, 4}, {5, 6, 7, 8}}, {dtype = "bf16"})
    local scattered = x:scatter(2, {{3}, {0}}, tide.tensor {{10}, {20}}, {add = true})
    assert.same({{1, 2, 3, 14}, {25, 6, 7, 8}}, scattered:totable())
    assert.same({{1, 2.5, 3, 4}, {5, 6.5, 7, 8}}, x:index_put(2, {1}, 0.5, {add = true}):totable())
    support.fails(function() x:index_put(2, {4}, 1, {add = true}):totable() end, "index holds 4")
  end)

  on_both("a short index adds to half precision with one rounding", function()
    for _, deterministic in ipairs {false, true} do
      tide.deterministic(deterministic)
      local x, ones = tide.full({2, 40, 8}, 256, {dtype = "bf16"}), tide.ones({2, 6, 8}, {dtype = "bf16"})
      local ids, expected = tide.tensor({7, 39, 7, 7, 39, 7}, {dtype = "i64"}), x:clone()
      expected[{{}, 8}], expected[{{}, 40}] = 260, 258 -- 257 is not a bf16
      local put = x:index_put(2, ids, ones, {add = true})
      local scattered = x:scatter(2, ids:unsqueeze(2):expand({2, 6, 8}):contiguous(), ones, {add = true})
      tide.deterministic(false)
      assert.same(expected:totable(), put:totable())
      assert.same(expected:totable(), scattered:totable())
    end
    support.fails(function()
      tide.zeros({40}, {dtype = "bf16"}):index_put(1, {3, 40}, 1, {add = true}):totable()
    end, "index holds 40")
  end)

  on_both("stepped slices give their gradients to the right places, whether or not they tile", function()
    for _, case in ipairs {{6, 3, {3, 1, 2}, {2, 3, 1, 2, 3, 1}}, {5, 2, {1, 2}, {1, 2, 1, 2, 1}},
      {4, 2, {1, 1}, {3, 0, 3, 0}}, {6, 3, {1, 2}, {1, 2, 0, 1, 2, 0}}} do
      local size, step, firsts, expected = unpack(case)
      local x, loss = tide.zeros({2, size}, {requires_grad = true}), 0
      for weight, first in ipairs(firsts) do
        loss = loss + x:slice(2, first, -1, step):sum() * weight
      end
      assert.same({expected, expected}, tide.grad(loss, x):totable())
    end
  end)

  on_both("a slice of everything passes its gradient on without a copy", function()
    local x = tide.ones({2, 3}, {requires_grad = true})
    local whole = x:slice(1, 1, -1)
    local grads = tide.grad(whole:exp():sum(), {x, whole})
    assert.is_true(native.shares_storage(unpack(grads)))
  end)

  on_both("a slice of everything has its own gradient, for a hook or on request", function()
    local x, seen = tide.ones({2, 3}, {requires_grad = true}), nil
    local asked, hooked = x:slice(1, 1, -1), x:slice(1, 1, -1)
    hooked:register_hook(function(grad) seen = grad:totable() end)
    local loss = asked:select(2, 1):sum() + 2 * hooked:select(2, 2):sum() + 3 * x[{{}, 3}]:sum()
    local grads = tide.grad(loss, {x, asked})
    assert.same({{1, 2, 3}, {1, 0, 0}, {0, 2, 0}}, {grads[1][1]:totable(), grads[2][1]:totable(), seen[1]})
  end)

  -- Each gives a loss from `count` steps, and the gradient that x's elements then have.
  local loops = {
    ["a write to each row"] = function(x, count)
      local y = tide.zeros {count, 4}
      y[1] = x
      for i = 2, count do
        y[i] = y[i - 1] + x
        y[i]:mul_(1)
      end
      return y:sum(), count * (count + 1) / 2
    end,
    ["a read of each column"] = function(x, count)
      local y, total = x:unsqueeze(2):expand {4, count} * 2, 0
      for i = 1, count do
        total = y[{{}, i}] * 1 + total
      end
      return total:sum(), 2 * count
    end,
  }
  for name, loop in pairs(loops) do
    on_cpu("backward through " .. name .. " moves elements in proportion to their number", function()
      local function elements_moved(count)
        local x, moved, originals = tide.ones({4}, {requires_grad = true}), 0, {}
        local loss, expected = loop(x, count)
        for _, op in ipairs {"copy", "clone", "add", "cat"} do
          originals[op] = native.kernels[op]
          native.kernels[op] = function(...)
            local result, last = originals[op](...), select(select("#", ...), ...)
            moved = moved + (result or last):numel()
            return result
          end
        end
        local ok, problem = pcall(loss.backward, loss)
        for op, kernel in pairs(originals) do
          native.kernels[op] = kernel
        end
        assert(ok, problem)
        assert.equal(expected, x.grad[1]:item())
        return moved
      end
      assert.near(4, elements_moved(400) / elements_moved(100), 0.1)
    end)
  end
end)
