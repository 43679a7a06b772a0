local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

-- Positions, start and frequencies are arrays here. Packed input is one batch entry.
local function reference(x, o)
  local rank = #x.shape
  local half = o.frequencies and o.frequencies.shape[1] or (o.size or x.shape[rank]) / 2
  return array.build(x.shape, function(at)
    local batch, token, column = rank == 4 and at[1] or 1, at[rank - 2], at[rank] - 1
    if column >= 2 * half or at[rank - 1] > (o.heads or math.huge) then
      return array.get(x, at)
    end
    local pair = o.interleaved and math.floor(column / 2) or column % half
    local first = o.interleaved and 2 * pair or pair
    local second = first + (o.interleaved and 1 or half)
    local position = array.get(o.positions or token - 1, {batch, token}) + array.get(o.start or 0, {batch})
    local angle = position * array.get(o.frequencies or (o.base or 10000) ^ (-pair / half), {pair + 1})
    local a, b = array.get(x, array.with(at, rank, first + 1)), array.get(x, array.with(at, rank, second + 1))
    return column == first and a * math.cos(angle) - b * math.sin(angle) or a * math.sin(angle) + b * math.cos(angle)
  end)
end

local function agrees(what, dtype, shape, options)
  local given, exact = {}, {}
  for name, value in pairs(options) do
    given[name] = type(value) == "table" and support.to_tensor(value) or value
    exact[name] = type(value) == "table" and support.to_array(given[name]) or value
  end
  support.agrees(what, dtype, function(x) return tide.rotary(x, given) end, function(x) return reference(x, exact) end,
    support.random(shape))
end

local function random_frequencies(count, dtype)
  local frequencies = support.random({count}, 0, 1)
  frequencies.dtype = dtype
  return frequencies
end

local i32 = support.i32

describe("rotary", function()
  support.on_both("turns halves or neighbours, and passes the rest through", function()
    local x = tide.tensor {{{1, 2, 3, 4, 5}}}
    local options = {frequencies = tide.tensor({math.pi / 2, math.pi}, {dtype = "f64"}), start = 1}
    support.near(x:rotary(options), tide.tensor {{{-3, -2, 1, -4, 5}}}, 1e-6)
    options.interleaved = true
    support.near(x:rotary(options), tide.tensor {{{-2, 1, -3, -4, 5}}}, 1e-6)
  end)

  support.on_both("follows its definition under random options", function()
    for case = 1, 40 do
      local batch, length, heads = unpack(support.shape(3, 3))
      local packed, size = math.random(3) == 1, support.pick {2, 6, 7, 16, 24, 32}
      local half = size % 2 == 0 and support.maybe(size / 2) or support.maybe(size >= 16 and 8 or nil)
        or math.random(math.floor(size / 2))
      local positions = not packed and support.maybe {batch, length} or {length}
      local options = {
        interleaved = support.maybe(true), heads = case % 3 == 0 and math.random(0, heads) or nil,
        positions = support.maybe(support.integers(positions, 0, 200, support.pick {"i64", "i32", "u8"})),
        start = support.maybe(support.pick {-3, 11, support.integers({packed and 1 or batch}, 0, 99, "i32")}),
        frequencies = support.maybe(random_frequencies(half, support.pick {"f32", "f64"})),
      }
      if not options.frequencies then
        options.base, options.size = support.maybe(500), 2 * half < size and 2 * half or support.maybe(size)
      end
      local shape = packed and {length, heads, size} or {batch, length, heads, size}
      agrees("case " .. case, support.FLOATS[case % 4 + 1], shape, options)
    end
  end)

  support.on_both("stays accurate at positions in the millions", function()
    local positions = support.integers({3}, 2 ^ 24, 2 ^ 25)
    agrees("base", "f32", {2, 3, 2, 64}, {positions = positions, base = 5e5})
    agrees("frequencies", "f32", {2, 3, 2, 64}, {start = 9000001, frequencies = random_frequencies(32, "f32")})
    agrees("past 2^31", "f32", {1, 3, 1, 16}, {start = support.integers({1}, 2 ^ 31 - 2, 2 ^ 31 - 2, "i32")})
  end)

  support.on_both("takes heads sliced from one projection, at any alignment", function()
    for _, first in ipairs {1, 2, 3, 5, 9} do
      local x = tide.randn({2, 9, 3, 48}, {dtype = "bf16"}):narrow(3, 2, 2):narrow(4, first, 32)
      for _, interleaved in ipairs {false, true} do
        local options = {interleaved = interleaved, size = 16}
        support.near(x:rotary(options), x:to("f64"):rotary(options), 4e-3)
        assert.same(x:narrow(4, 17, 16):totable(), x:rotary(options):narrow(4, 17, 16):totable())
      end
    end
  end)

  support.on_both("takes empty input, and a size of 0", function()
    for _, shape in ipairs {{0, 3, 2, 8}, {2, 0, 2, 8}, {2, 3, 0, 8}, {2, 3, 2, 0}, {0, 2, 8}} do
      local x = tide.zeros(shape, {requires_grad = true})
      assert.same({shape, shape}, {x:rotary():shape(), tide.grad(x:rotary():sum(), x):shape()})
    end
    local x = tide.randn {3, 2, 5}
    assert.same(x:totable(), x:rotary {size = 0}:totable())
  end)

  support.on_both("follows a start that changes between replays", function()
    local x, start = tide.randn {2, 4, 2, 16}, i32 {0, 0}
    local whole = x:rotary()
    local step = tide.capture(function(token)
      local turned = token:rotary {start = start}
      start:add_(1)
      return turned
    end)
    for t = 1, 4 do
      support.near(step(x:narrow(2, t, 1)), whole:narrow(2, t, 1), 1e-6)
    end
  end)

  support.on_both("keeps its options for backward, and refuses positions that have changed", function()
    local x, options = tide.randn({1, 2, 1, 8}, {requires_grad = true}), {start = i32 {5}}
    local y = x:rotary(options)
    options.interleaved = true
    support.near(tide.grad((y * y:detach()):sum(), x), x, 1e-6)
    y = x:rotary(options)
    options.start:add_(1)
    support.fails(function() y:sum():backward() end, "rotary", "changed")
  end)

  support.on_both("refuses bad arguments", function()
    local x = tide.zeros {2, 3, 1, 8}
    for _, case in ipairs {
      {"x must be [B,L,H,D] or packed", {}, tide.zeros {3, 8}},
      {"x must be floating point", {}, x:to("i32")},
      {"got 7 (the default)", {}, tide.zeros {3, 1, 7}},
      {"at most 4096 columns", {}, tide.zeros {1, 1, 4098}},
      {"size must be even", {size = 10}},
      {"size must be even", {size = -2}},
      {"heads must be from 0 to the heads of x [2,3,1,8], got 2", {heads = 2}},
      {"heads must be from 0", {heads = -1}},
      {"base must be finite and greater than 0", {base = 0}},
      {"positions must be i64, i32 or u8", {positions = tide.zeros {3}}},
      {"positions must be [L] or [B,L] for x [2,3,1,8], got [2,1]", {positions = i32 {{0}, {1}}}},
      {"start must be an integer", {start = 0.5}},
      {"start must have shape [2]", {start = i32 {1, 2, 3}}},
      {"start must be i32", {start = tide.zeros {2}}},
      {"frequencies must be [R/2]", {frequencies = tide.ones {5}}},
      {"frequencies must be f32 or f64", {frequencies = tide.ones({4}, {dtype = "bf16"})}},
      {"either frequencies, or base and size", {frequencies = tide.ones {4}, base = 10}},
      {"frequencies requires a gradient", {frequencies = tide.ones({4}, {requires_grad = true})}},
      {"interleaved", {interleave = true}},
    } do
      support.fails(function() return tide.rotary(case[3] or x, case[2]) end, "rotary", case[1])
    end
  end)

  support.on_gpu("matches the CPU over many tiles, heads and columns", function()
    for case, shape in ipairs {
      {2, 301, 8, 128}, {3, 131, 1, 64}, {2, 5, 96, 128}, {1, 77, 5, 80}, {70000, 1, 1, 16}, {9, 2, 4096}, {7, 3, 600},
    } do
      for _, interleaved in ipairs {false, true} do
        local dtype = support.FLOATS[(case + 1) % 4 + 1]
        local options = {interleaved = interleaved, start = 1000, size = shape[#shape] == 80 and 32 or nil}
        support.matches_cpu("case " .. case, support.TOLERANCE[dtype] / 4, function(x) return x:rotary(options) end,
          tide.randn(shape, {dtype = dtype}))
      end
    end
  end)

  support.on_gpu("reaches past 2^31 elements", function()
    local length = 2 ^ 19 + 3
    local x = tide.empty({1, length, 32, 128}, {dtype = "bf16"})
    local last = x:narrow(2, length, 1):copy_(tide.randn {32, 128})
    support.near(x:rotary():narrow(2, length, 1), last:rotary {start = length - 1}, 0)
  end)
end)
