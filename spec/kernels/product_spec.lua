-- The Hopper matrix kernel, against products in f64.
local support = require "spec.support"
local tide = require "tide"

local product, exact = tide.kernels.product, function(x) return x:to("f64") end
local HALF, SINGLE = support.TOLERANCE.bf16 / 6, 1e-5

local function on_hopper(name, body)
  if support.has_gpu and tide.gpu().architecture ~= 90 then
    return pending(name .. " #cuda")
  end
  support.on_gpu(name, body)
end

-- A matrix, or one for each group, in the middle of a larger one that is full of NaN.
local function framed(shape, dtype, transposed)
  local rank, sizes = #shape, {unpack(shape)}
  if transposed then
    sizes[rank - 1], sizes[rank] = shape[rank], shape[rank - 1]
    return framed(sizes, dtype):transpose(rank - 1, rank)
  end
  sizes[rank - 1], sizes[rank] = shape[rank - 1] + 2, math.ceil(shape[rank] / 16) * 16 + 32
  local frame = tide.full(sizes, 0 / 0, {dtype = dtype})
  return frame:narrow(rank - 1, 2, shape[rank - 1]):narrow(rank, 17, shape[rank]), frame
end

local function random(shape, dtype, transposed)
  return framed(shape, dtype or "bf16", transposed):copy_(tide.randn(shape))
end

local function written(frame)
  return frame:to("f32"):isfinite():sum():item()
end

-- Indices into `count` rows, of which some do not exist, and the rows that they give.
local function gathered(x, count)
  local index = tide.randint(0, x:size(1), {count}, {dtype = "i32"})
  local rows = exact(x):index_select(1, index)
  index:narrow(1, 2, 2):copy_(support.i32 {-1, x:size(1)})
  rows:narrow(1, 2, 2):fill_(0)
  return index, rows
end

local OFFSETS = {1, 3, 70, 71, 71, 400, 528, 590}

describe("product", function()
  on_hopper("multiplies every layout in every tile, and writes nothing beside its result", function()
    for case, tile in ipairs {{256, 2}, {192, 1}, {128, 2}, {256, 1}, {128, 1}, {192, 2}} do
      local dtype = case % 3 == 0 and "f16" or "bf16"
      local many_tiles = case <= 2 and {2500, 2056, 328} or nil
      for _, sizes in ipairs {{2, 8, 2}, {math.random(600), 8 * math.random(70), math.random(500)}, many_tiles} do
        local m, n, k = unpack(sizes)
        local a, b = random({m, k}, dtype, case % 4 >= 2), random({k, n}, dtype, case % 2 == 1)
        local out, frame = framed({m, n}, dtype)
        product(a, b, {out}, {columns = tile[1], cluster = tile[2]})
        support.near(out, exact(a):matmul(exact(b)), HALF, ("case %d, %d x %d x %d"):format(case, m, n, k))
        assert.equal(m * n, written(frame))
      end
    end
  end)

  on_hopper("sums the rows of a for matmul, in whole and split sums, whether it adds or overwrites", function()
    for case, sizes in ipairs {{1101, 776, 4100}, {9000, 2048, 470}, {100, 8, 42001}} do
      local m, n, k = unpack(sizes)
      local dtype, overwrite = case == 3 and "f16" or "bf16", case == 1
      local a, b, out, sums = random({m, k}, dtype, true), random({k, n}, dtype), tide.ones {m, n}, tide.ones {m}
      tide.kernels.matmul(a, b, {into = out, overwrite = overwrite, a_sums = sums})
      support.near(out, exact(a):matmul(exact(b)) + (overwrite and 0 or 1), 10 * SINGLE, "product " .. case)
      support.near(sums, exact(a):sum(2) + 1, SINGLE, "sums " .. case)
    end
  end)

  on_hopper("gives f32 unrounded, adds to it, and splits a long sum", function()
    local a, b = random({201, 1100}, "bf16", true), random {1100, 328}
    local expected = exact(a):matmul(exact(b))
    for _, splits in ipairs {1, 4, 16} do
      local out = tide.full({201, 328}, 0 / 0)
      product(a, b, {out}, {splits = splits, columns = 256})
      support.near(out, expected, SINGLE)
      product(a, b, {out}, {splits = splits, columns = 256, added = 1})
      support.near(out, 2 * expected, SINGLE)
    end
  end)

  on_hopper("scales a product of FP8", function()
    local a, b = tide.randn {300, 400}:to("f8e5m2"), tide.randn {264, 400}:to("f8e4m3"):transpose()
    local out = framed({300, 264}, "bf16")
    product(a, b, {out}, {a_scale = tide.tensor(0.5), b_scale = tide.tensor(3), columns = 256})
    support.near(out, exact(a):matmul(exact(b)) * 1.5, HALF)
  end)

  on_hopper("an epilogue reads every kind of input, and writes every kind of output", function()
    local m, n = 333, 264
    local a, b = random {m, 40}, random {40, n}
    local residual, mask = random({m, n}, "f32"), tide.randn {m, n}:gt(0)
    local bias, of_row, scale = tide.randn({n}, {dtype = "f16"}), random {m, 1}, tide.tensor(0.25)
    local y = mask:where(exact(a):matmul(exact(b)) * 0.25 + exact(bias) * exact(of_row), -0.5) + exact(residual)
    local numbered = y + tide.arange(m):reshape {m, 1} - 2 * tide.arange(n)
    local out, columns, sums, maxima, logs = framed({m, n}, "f16"), tide.ones {n}, tide.ones {m, 1},
      tide.empty {m, 1}, tide.empty {m, 1}
    product(a, b, {residual, out, columns, sums, maxima, logs}, {
      inputs = {residual, mask, bias, of_row, scale}, numbers = require("tide.dtypes").traits.f32.code .. "-0.5 ",
      added = 4 + 8, row_max = 16, row_logsumexp = 32,
      body = [[float y = INPUT(0, f32) * INPUT(5, f32) + INPUT(3, f32) * INPUT(4, f32);]]
        .. [[y = (INPUT(2, bool) ? y : NUMBER(0, f32)) + INPUT(1, f32);]]
        .. [[OUTPUT(0, y) OUTPUT(1, y + row - 2 * column) OUTPUT(2, y) OUTPUT(3, y) OUTPUT(4, y - 99) OUTPUT(5, y)]],
    })
    local keep = {keepdim = true}
    for name, pair in pairs {
      residual = {residual, y}, out = {out, numbered}, columns = {columns, y:sum(1) + 1},
      sums = {sums, y:sum(2, keep) + 1}, maxima = {maxima + 99, y:max(2, keep)}, logs = {logs, y:logsumexp(2, keep)},
    } do
      support.near(pair[1], pair[2], HALF, name)
    end
  end)

  on_hopper("a costly epilogue has a warp more, and products in two parts", function()
    for _, turned in ipairs {true, false} do
      local a, b, out = random {700, 200}, random({200, 776}, "bf16", turned), framed({700, 776}, "bf16")
      local sums = tide.empty {700, 1}
      product(a, b, {out, sums}, {costly = true, columns = 256,
        body = "float y = tanh(INPUT(0, f32) / 16); OUTPUT(0, y) OUTPUT(1, y)"})
      local expected = (exact(a):matmul(exact(b)) / 16):tanh()
      support.near(out, expected, HALF)
      support.near(sums, expected:sum(2, {keepdim = true}), HALF)
    end
  end)

  on_hopper("an epilogue of few rows reads every kind of input, and may write over one", function()
    for case, m in ipairs {1, math.random(2, 8), math.random(9, 32), math.random(33, 64), 65, 131, 256} do
      local n, k = 8 * math.random(300), 8 * math.random(32, 300)
      local a, b, b2 = random {m, k}, random({k, n}, "bf16", true), random({k, n}, "bf16", true)
      local residual, bias, of_row = random({m, n}, "f32"), tide.randn({n}, {dtype = "f16"}), random {m, 1}
      local old, out, frame = exact(residual), framed({m, n}, "f16")
      local options = {
        b2 = b2, inputs = {residual, bias, of_row}, numbers = require("tide.dtypes").traits.f32.code .. "-2 ",
        body = [[OUTPUT(0, INPUT(0, f32) + NUMBER(0, f32) * INPUT(1, f32) + INPUT(3, f32) * INPUT(4, f32))]]
          .. [[OUTPUT(1, INPUT(2, f32) + row - column % 7)]],
      }
      product(a, b, {residual, out}, options)
      local expected = exact(a):matmul(exact(b) - 2 * exact(b2)) + exact(bias) * exact(of_row)
      support.near(residual, expected, 2 * HALF, "case " .. case)
      support.near(out, old + tide.arange(m):reshape {m, 1} - tide.arange(n) % 7, HALF, "case " .. case)
      assert.equal(m * n, written(frame))
    end
  end)

  on_hopper("an epilogue of few rows sums its squares by parts, and scales its rows by those of another", function()
    local cases = {{1, 2056, 9000}, {256, 8192, 512}, {200, 6000, 328}, {256, 2048, 4096}, {97, 64, 8200}}
    for i = 1, 10 do
      cases[#cases + 1] = {math.random(i * i * 2), 8 * math.random(300), 8 * math.random(32, 300)}
    end
    for _, case in ipairs(cases) do
      local m, n, k = unpack(case)
      local a, b, out, frame = random {m, k}, random({k, n}, "bf16", true), framed({m, n}, "f32")
      local b2, parts = n == 8192 and random({k, n}, "bf16", true) or nil, math.ceil(n / 64)
      local given = tide.rand({math.ceil(k / 64), m}, {dtype = "f64"}) * tide.rand {m} * 50
      local padded = tide.full({parts + 1, m}, -1, {dtype = "f64"})
      product(a, b, {out}, {
        b2 = b2, body = b2 and "OUTPUT(0, INPUT(0, f32) - INPUT(1, f32) + 9)" or "OUTPUT(0, INPUT(0, f32) + 9)",
        squares = padded:narrow(1, 1, parts), a_squares = given, eps = 0.25,
      })
      local scales, name = 2 ^ 16 * (given:sum(1) / k + 0.25):rsqrt():unsqueeze(2), table.concat(case, " ")
      support.near(out, exact(a):matmul(b2 and exact(b) - exact(b2) or exact(b)) * scales + 9, HALF, name)
      assert.equal(m * n, written(frame))
      local whole = tide.cat({exact(out), tide.zeros({m, 64 * parts - n}, {dtype = "f64"})}, 2)
      support.near(padded:narrow(1, 1, parts), whole:square():reshape(m, parts, 64):sum(3):transpose(), 1e-12, name)
      assert.is_true(padded[parts + 1]:eq(-1):all():item())
    end
  end)

  on_hopper("refuses squares that it cannot take", function()
    local a, b, out = random {4, 256}, random({256, 256}, "bf16", true), {random {4, 256}}
    local squares, body = tide.ones({4, 4}, {dtype = "f64"}), "OUTPUT(0, INPUT(0, f32))"
    for message, options in pairs {
      ["only for the kernel for few rows"] = {squares = squares},
      ["squares must be contiguous f64"] = {body = body, squares = squares:to "f32"},
      ["a_squares [ceil(K / 64),M]"] = {body = body, a_squares = squares:narrow(1, 1, 3)},
      ["squares overlaps"] = {body = body, squares = squares, a_squares = squares},
      ["eps must be"] = {body = body, a_squares = squares, eps = -1},
    } do
      support.fails(function() product(a, b, out, options) end, "product: ", message)
    end
  end)

  on_hopper("an epilogue sees a gated pair", function()
    for _, tile in ipairs {{256, true}, {256, false}, {128, true}} do
      local a, weights, out = random {300, 136}, random({136, 400}, "bf16", tile[2]), framed({300, 200}, "bf16")
      local gate, up = weights:narrow(2, 1, 200), weights:narrow(2, 201, 200)
      product(a, gate, {out}, {b2 = up, columns = tile[1], body = "OUTPUT(0, INPUT(0, f32) - 2 * INPUT(1, f32))"})
      support.near(out, exact(a):matmul(exact(gate) - 2 * exact(up)), HALF)
    end
  end)

  on_hopper("an epilogue sees swapped columns, and inputs that repeat", function()
    for _, case in ipairs {{8, 192}, {32, 192}, {64, 128}, {64, 256}, {128, 256}} do
      local swap, period, laps = case[1], case[1] == 8 and 3 or 111, 4
      local m, n = period * laps, 6 * swap
      local a, b, out = random {m, 40}, random {40, n}, framed({m, n}, "f32")
      local repeating, of_row, of_column, whole = random({period, 2 * swap}, "f32"), random {period, 1},
        random {1, 2 * swap}, random {m, n}
      local function seen(x, is_swapped)
        local rows, columns = unpack(x:shape())
        x = exact(x):reshape(1, rows, 1, columns):expand(m / rows, rows, n / columns, columns):reshape(m, -1, 2, swap)
        return (is_swapped and x:flip(3) or x):reshape(m, n)
      end
      product(a, b, {out}, {
        inputs = {repeating, of_row, of_column, whole}, swap = swap, swapped = 4 + 8, columns = case[2],
        body = "OUTPUT(0, INPUT(0, f32) * INPUT(2, f32) + INPUT(1, f32) * INPUT(3, f32) + 8 * INPUT(4, f32)"
          .. " - 8 * INPUT(5, f32))",
      })
      local y = exact(a):matmul(exact(b))
      support.near(out, y * seen(repeating) + seen(y, true) * seen(of_row) + 8 * seen(of_column, true)
        - 8 * seen(whole, true), HALF, "swap " .. swap)
    end
  end)

  on_hopper("sums a second term of any depth, also for a gated pair", function()
    for case, depth in ipairs {8, 48, 64, 150} do
      local a_turned, b_turned, gated = case == 3, case % 2 == 0, case <= 2
      local a, next_a = random({300, 72}, "bf16", a_turned), random({300, depth}, "bf16", a_turned)
      local b, next_b = random({72, 200}, "bf16", b_turned), random({depth, 200}, "bf16", b_turned)
      local out, options = framed({300, 200}, case == 4 and "f32" or "bf16"), {next_a = next_a, next_b = next_b}
      local expected = exact(a):matmul(exact(b)) + exact(next_a):matmul(exact(next_b))
      if gated then
        options.b2, options.next_b2 = random({72, 200}, "bf16", b_turned), random({depth, 200}, "bf16", b_turned)
        options.body = "OUTPUT(0, INPUT(0, f32) - 2 * INPUT(1, f32))"
        expected = expected - 2 * (exact(a):matmul(exact(options.b2)) + exact(next_a):matmul(exact(options.next_b2)))
      end
      product(a, b, {out}, options)
      support.near(out, expected, HALF, "case " .. case)
    end
    local a, next_a, b, next_b, bias = random {2100, 24}, random {2100, 16}, random {24, 2048}, random {16, 2048},
      tide.randn {2048}
    support.near(tide.kernels.matmul_pair(a, b, next_a, next_b, bias),
      exact(a):matmul(exact(b)) + exact(next_a):matmul(exact(next_b)) + exact(bias), 2 * HALF)
  end)

  on_hopper("groups of rows meet their own matrices, gathered or not", function()
    for case = 1, 3 do
      local a, b, bias = random {600, 200}, random({7, 200, 328}, "bf16", case ~= 2), tide.randn {7, 1, 328}
      local out, frame = framed({600, 328}, "bf16")
      local index, rows = nil, exact(a)
      if case > 1 then
        a = a:narrow(1, 1, 50)
        index, rows = gathered(a, 600)
      end
      product(a, b, {out}, {offsets = support.i32(OFFSETS),
        a_rows = index, inputs = {bias}, columns = 256, cluster = case == 2 and 1 or 2,
        body = "OUTPUT(0, INPUT(0, f32) + INPUT(1, f32) + group)"})
      for group = 1, 7 do
        local first = OFFSETS[group]
        local count = OFFSETS[group + 1] - first
        local expected = rows:narrow(1, first + 1, count):matmul(exact(b[group])) + exact(bias[group]) + (group - 1)
        support.near(out:narrow(1, first + 1, count), expected, HALF, ("case %d, group %d"):format(case, group))
      end
      assert.equal(589 * 328, written(frame))
    end
  end)

  on_hopper("groups of depth give their own results, and see nothing of their neighbours", function()
    for case, dtype in ipairs {"f32", "bf16", "f32"} do
      local a, b = random {600, 200}, random {600, 328}
      a[1]:fill_(0 / 0)
      b[600]:fill_(1 / 0)
      local options, a_rows, b_rows = {offsets = support.i32(OFFSETS), columns = 256}, exact(a), exact(b)
      local out, frame = framed({7, 200, 328}, dtype)
      if case == 2 then
        b = b:narrow(1, 1, 50)
        options.b_rows, b_rows = gathered(b, 600)
      elseif case == 3 then
        a, options.added = a:narrow(1, 2, 50), 1
        options.a_rows, a_rows = gathered(a, 600)
        out:fill_(1)
      end
      product(a:transpose(), b, {out}, options)
      for group = 1, 7 do
        local first = OFFSETS[group]
        local function part(x) return x:narrow(1, first + 1, OFFSETS[group + 1] - first) end
        support.near(out[group], part(a_rows):transpose():matmul(part(b_rows)) + (options.added or 0),
          dtype == "f32" and SINGLE or HALF, ("case %d, group %d"):format(case, group))
      end
      assert.equal(out:numel(), written(frame))
    end
  end)

  on_hopper("offsets that are out of order or range stay inside the tensors", function()
    local a, b = random {100, 64}, random({3, 64, 64}, "bf16", true)
    local out, frame = framed({100, 64}, "bf16")
    product(a, b, {out}, {offsets = support.i32 {-5, 60, 20, 1000}})
    support.near(out:narrow(1, 61, 40), exact(a):narrow(1, 61, 40):matmul(exact(b[3])), HALF)
    assert.equal(out:numel(), written(frame))
  end)

  on_hopper("reaches elements past 2^31 #large", function()
    local m, n = 2 ^ 20 + 5, 2056
    local a, b = tide.randn({m, 16}, {dtype = "bf16"}), random {16, n}
    local out = tide.ones({m, n}, {dtype = "bf16"})
    product(a, b, {out}, {inputs = {out}, body = "OUTPUT(0, INPUT(0, f32) + INPUT(1, f32))"})
    support.near(out:narrow(1, m - 199, 200), exact(a:narrow(1, m - 199, 200)):matmul(exact(b)) + 1, HALF)
  end)

  on_hopper("refuses what it cannot read", function()
    local x, out = random {16, 16}, {random {16, 16}}
    for message, call in pairs {
      ["agree on K"] = {x, random {8, 16}, out},
      ["both be bf16"] = {x, x:to("f16"), out},
      ["aligned to 16 bytes"] = {random {16, 17}:narrow(2, 2, 16), x, out},
      ["N must be a multiple of 8"] = {x, random {16, 12}, {random {16, 12}}},
      ["an output must be [M,N]"] = {x, x, {random {15, 16}}},
      ["an input must broadcast"] = {x, x, out, {inputs = {random {3, 16}}, body = ""}},
      ["overlaps a or b"] = {x, x, {x}},
      ["need a body"] = {x, x, out, {b2 = x}},
      ["one more element"] = {x, random {2, 16, 16}, out, {offsets = support.i32 {0, 16}}},
      ["a factor for each"] = {x, x, out, {next_a = x}},
      ["aligned sides of the first"] = {x, x, out, {next_a = x, next_b = x:transpose()}},
      ["swap must be"] = {x, x, out, {swap = 16, body = ""}},
      ["no such tile"] = {x, x, out, {columns = 7}},
    } do
      support.fails(function() product(unpack(call)) end, "product: ", message)
      support.fails(function() tide.kernels.check_product(unpack(call)) end, "check_product: ", message)
    end
  end)

  support.on_cpu("refuses the CPU", function()
    local x = tide.ones({16, 16}, {dtype = "bf16"})
    support.fails(function() product(x, x, {x:clone()}) end, "product: the tensors must be on a Hopper card")
  end)
end)
