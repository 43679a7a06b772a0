local array = require "spec.reference.array"
local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

local function element(a, at, row, column)
  return array.get(a, array.with(array.with(at, #at - 1, row), #at, column))
end

-- Gauss-Jordan elimination with row exchanges, for one element of the solution at a time.
local function solved(a, b, options)
  local n, shape = a.shape[#a.shape], array.broadcast {array.with(a.shape, #a.shape, 1), b.shape}
  return array.build(shape, function(at)
    local rows = {}
    for i = 1, n do
      rows[i] = {[n + 1] = element(b, at, i, at[#at])}
      for j = 1, n do
        local unread = options and (options.upper and j < i or not options.upper and j > i)
        rows[i][j] = unread and 0 or options and options.unitriangular and i == j and 1 or element(a, at, i, j)
      end
    end
    for j = 1, n do
      for i = j + 1, n do
        if math.abs(rows[i][j]) > math.abs(rows[j][j]) then
          rows[i], rows[j] = rows[j], rows[i]
        end
      end
      for i = 1, n do
        local factor = i == j and 0 or rows[i][j] / rows[j][j]
        for column = j, n + 1 do
          rows[i][column] = rows[i][column] - factor * rows[j][column]
        end
      end
    end
    return rows[at[#at - 1]][n + 1] / rows[at[#at - 1]][at[#at - 1]]
  end)
end

local function with_sides(batch, rows, columns)
  return array.with(array.with(batch, #batch + 1, rows), #batch + 2, columns)
end

-- Well conditioned, as each row has one large element: on the diagonal, or `shift` beside it.
local function dominant(batch, n, shift)
  return array.build(with_sides(batch, n, n), function(at)
    return math.random() - 0.5 + ((at[#at - 1] + shift - at[#at]) % n == 0 and n or 0)
  end)
end

local function product_is(what, dtype, expected, a, b)
  local product = layers.matmul(support.to_array(a), support.to_array(b))
  support.close(product, support.to_array(expected), 2 * support.TOLERANCE[dtype], what)
end

local function is_orthonormal(what, dtype, q)
  local identity = tide.eye(q:size(-1)):expand(array.with(q:shape(), q:rank() - 1, q:size(-1)))
  product_is(what, dtype, identity, q:transpose(), q)
end

-- Calls check(a, dtype, case) on tall, wide and square batches.
local function each_matrix(check)
  for case = 1, 12 do
    local dtype, shape = support.FLOATS[case % 4 + 1], support.shape(case % 3, 3)
    check(support.to_tensor(support.random(with_sides(shape, math.random(6), math.random(6))), dtype), dtype, case)
  end
end

describe("linear algebra", function()
  support.on_both("solves systems, with gradients and broadcasting", function()
    for case = 1, 16 do
      local dtype, batch, n = support.FLOATS[case % 4 + 1], support.shape(case % 3, 3), math.random(4)
      local b = support.random(with_sides(support.broadcastable(batch), n, n + 1))
      local options = {upper = support.maybe(true), unitriangular = support.maybe(true)}
      support.agrees("solve", dtype, tide.solve, solved, dominant(support.broadcastable(batch), n, 1), b)
      support.agrees("solve_triangular", dtype, tide.solve_triangular, solved, dominant(batch, n, 0), b, options)
    end
  end)

  support.on_both("solves for vectors, large systems and none", function()
    for _, n in ipairs {2, 300} do
      local a, x = tide.randn {2, n, n} + tide.eye(n) * (n + 8), tide.randn {2, n}
      support.near(a:solve(a:matmul(x:unsqueeze(-1)):squeeze(-1)), x, 1e-5)
      support.near(a:solve_triangular(a:tril():matmul(x:unsqueeze(-1))):squeeze(-1), x, 1e-5)
      support.near(a:solve(a[1]:matmul(x[1]))[1], x[1], 1e-5)
    end
    local stack, square = tide.eye(2):expand {2, 2, 2}, tide.ones {2, 2} -- two vectors for one, a matrix for the other
    assert.same({{2, 2}, {2, 2, 2}}, {stack:solve(square):shape(), stack:solve_triangular(square):shape()})
    assert.same({0, 3, 2}, tide.solve(tide.eye(3), tide.ones {0, 3, 2}):shape())
    assert.same({0}, tide.solve(tide.eye(0), tide.ones {0}):shape())
  end)

  support.on_both("qr gives an orthonormal and a triangular factor", function()
    each_matrix(function(a, dtype, case)
      local mode = case > 6 and "complete" or nil
      local q, r = a:qr {return_r = true, mode = mode}
      assert.equal(mode and a:size(-2) or math.min(a:size(-2), a:size(-1)), q:size(-1))
      product_is("q r", dtype, a, q, r)
      is_orthonormal("q", dtype, q)
      assert.same({false, 1}, {r:tril(-1):ne(0):any():item(), select("#", a:qr())})
    end)
    assert.same({{1, 0}, {0, 1}}, tide.ones {2, 0}:qr {mode = "complete"}:totable())
  end)

  support.on_both("svd gives ordered values and orthonormal vectors", function()
    each_matrix(function(a, dtype, case)
      local u, s, vh = a:svd {return_vectors = true, full_matrices = case > 6}
      local k = math.min(a:size(-2), a:size(-1))
      assert.same(case > 6 and {a:size(-2), a:size(-1)} or {k, k}, {u:size(-1), vh:size(-2)})
      product_is("u s vh", dtype, a, u:narrow(-1, 1, k) * s:unsqueeze(-2), vh:narrow(-2, 1, k))
      is_orthonormal("u", dtype, u)
      is_orthonormal("v", dtype, vh:transpose())
      assert.is_true(s:ge(0):all():item())
      assert.same(s:sort():flip(-1):totable(), s:totable())
      support.near(a:svd(), s, support.TOLERANCE[dtype])
    end)
    assert.same({2, 0}, tide.ones {2, 3, 0}:svd():shape())
  end)

  support.on_both("eigh reads one triangle, and gives ordered values and orthonormal vectors", function()
    each_matrix(function(x, dtype, case)
      local a, upper = x:matmul(x:transpose()) - 1, case > 6
      local unread = tide.full_like(a, 0 / 0)
      local half = a + (upper and unread:tril(-1) or unread:triu(1))
      local values, vectors = half:eigh {return_vectors = true, upper = upper}
      product_is("v w v^T", dtype, a, vectors * values:unsqueeze(-2), vectors:transpose())
      is_orthonormal("vectors", dtype, vectors)
      assert.same(values:sort():totable(), values:totable())
      support.near(a:eigh(), values, support.TOLERANCE[dtype])
    end)
  end)

  support.on_both("refuses singular and non-finite matrices, and gradients that it cannot give", function()
    local a, b = tide.tensor {{{1, 0}, {0, 1}}, {{1, 2}, {0, 0}}}, tide.ones {2, 1}
    for _, name in ipairs {"solve", "solve_triangular"} do
      support.fails(function() return tide[name](a, b) end, name, "a is singular (matrix 2 of 2)")
      support.fails(function() return tide[name](a[2], b) end, name, "a is singular (matrix 1 of 1)")
      support.fails(function() return tide[name](a / 0, b) end, name, "a holds NaN or infinity")
      support.fails(function() return tide[name](a[1], b / 0) end, name, "b holds NaN or infinity")
      support.fails(function() return tide[name](a, tide.ones {3, 1}) end, "must be [...,n,n] and [...,n,k]")
    end
    for _, name in ipairs {"qr", "svd", "eigh"} do
      support.fails(function() return tide[name](1 / a[2]) end, name, "a holds NaN or infinity")
      support.fails(function() return tide[name](tide.nn.parameter(a)) end, name, "a requires a gradient")
      support.fails(function() return tide[name](b[1]) end, name, "a must be [...,")
      support.fails(function() return tide[name](b[1]:expand {1e5, 1e5}) end, name, "at most 2^28 elements")
    end
  end)

  for _, shape in ipairs {{5, 5}, {3, 5, 5}, {300, 300}} do
    for _, name in ipairs {"solve", "solve_triangular", "qr"} do
      support.on_gpu(("a graph replays %s of [%s]"):format(name, table.concat(shape, ",")), function()
        local function call(a)
          return tide[name](a, name ~= "qr" and a + 1 or nil)
        end
        local captured = tide.capture(call)
        for _ = 1, 4 do
          local a = tide.randn(shape) + tide.eye(shape[2]) * 40
          support.near(captured(a), call(a), 1e-5)
        end
      end)
    end
  end

  support.on_gpu("refuses to record what waits for the GPU", function()
    for _, name in ipairs {"svd", "eigh"} do
      support.fails(function() return tide.capture(tide[name])(tide.eye(2)) end, "a captured function cannot hold it")
    end
  end)
end)
