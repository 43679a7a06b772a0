local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

-- Calls check(dtype, x, dim) on random arrays.
local function each_case(least_rank, check)
  for case = 1, 12 do
    local shape = support.shape(math.random(least_rank, 3))
    check(support.FLOATS[case % 4 + 1], support.random(shape), math.random(#shape))
  end
end

local function padded(x, widths, options)
  for i = 1, #widths / 2 do
    local dim, before, after = #x.shape + 1 - i, widths[2 * i - 1], widths[2 * i]
    local size = x.shape[dim]
    local first, last = 1 - math.min(before, 0), size + math.min(after, 0)
    x = array.along(x, dim, size + before + after, function(line)
      return array.build({size + before + after}, function(at)
        local from = at[1] - before
        return line[({
          constant = from, replicate = math.max(1, math.min(from, size)),
          reflect = from < 1 and 2 - from or from > size and 2 * size - from or from,
          circular = (from - first) % (last - first + 1) + first,
        })[options.mode]] or options.value or 0
      end).data
    end)
  end
  return x
end

local function repeated(x, counts, dim)
  local sources = {}
  for i = 1, x.shape[dim] do
    for _ = 1, array.get(counts, {i}) do
      sources[#sources + 1] = i
    end
  end
  return array.build(array.with(x.shape, dim, #sources), function(at)
    return array.get(x, array.with(at, dim, sources[at[dim]]))
  end)
end

local function diagonal(x, offset, rows, columns)
  local shape, length = {}, 0
  for i = 1, x.shape[rows] do
    length = length + (i + offset >= 1 and i + offset <= x.shape[columns] and 1 or 0)
  end
  for dim, size in ipairs(x.shape) do
    shape[#shape + 1] = dim ~= rows and dim ~= columns and size or nil
  end
  return array.build(array.with(shape, #shape + 1, length), function(at)
    local row, place = table.remove(at) + math.max(-offset, 0), {}
    for dim = 1, #x.shape do
      place[dim] = dim == rows and row or dim == columns and row + offset or table.remove(at, 1)
    end
    return array.get(x, place)
  end)
end

describe("rearranging", function()
  support.on_both("pad adds and takes off entries in each mode", function()
    for _, mode in ipairs {"constant", "reflect", "replicate", "circular"} do
      each_case(1, function(dtype, x, dims)
        local widths = {}
        for i = 1, dims do
          local size = x.shape[#x.shape + 1 - i]
          local cut, side = math.random(0, size - 1) * math.random(0, 1), math.random(0, 1)
          local most = ({reflect = size - 1, circular = size - cut})[mode] or 5
          widths[2 * i - side] = cut > 0 and -cut or math.random(0, most)
          widths[2 * i - 1 + side] = math.random(0, most)
        end
        support.agrees(mode, dtype, tide.pad, padded, x, widths, {mode = mode, value = mode == "constant" and 3 or nil})
      end)
    end
    assert.same({false, true}, tide.tensor {false}:pad({0, 1}, {value = true}):totable())
    assert.same({{7}, {}}, {tide.ones {0}:pad({1, 0}, {value = 7}):totable(), tide.ones {2}:pad {-2, 0}:totable()})
  end)

  support.on_both("roll moves entries round", function()
    each_case(1, function(dtype, x, dim)
      support.agrees("roll", dtype, tide.roll, function(a, shift)
        return array.build(a.shape, function(at)
          return array.get(a, array.with(at, dim, (at[dim] - 1 - shift) % a.shape[dim] + 1))
        end)
      end, x, math.random(-9, 9), dim)
    end)
    local x = tide.arange(6):reshape {2, 3}
    assert.same({{5, 0, 1}, {2, 3, 4}}, x:roll(1):totable())
    assert.same({{4, 5, 3}, {1, 2, 0}}, x:roll({1, -1}, {1, -1}):totable())
    assert.same({0, 2}, tide.ones {0, 2}:roll(3, 1):shape())
  end)

  support.on_both("repeat_interleave takes one count, or one for each entry", function()
    each_case(1, function(dtype, x, dim)
      for _, counts in ipairs {math.random(0, 3), support.integers({x.shape[dim]}, 0, 3, support.pick {"u8", "i64"})} do
        support.agrees("repeat_interleave", dtype, tide.repeat_interleave, repeated, x, counts, dim)
      end
    end)
    assert.same({0, 0, 3}, tide.arange(4):reshape {2, 2}:repeat_interleave({2, 0, 0, 1}, {output_size = 3}):totable())
    assert.same({}, tide.ones {0}:repeat_interleave {2}:totable())
  end)

  support.on_both("diagonal is a view, and diag goes both ways", function()
    each_case(2, function(dtype, x, dim)
      local offset = math.random(-2, 2)
      support.agrees("diagonal", dtype, tide.diagonal, diagonal, x, offset, dim, dim % #x.shape + 1)
      support.agrees("diag", dtype, tide.diag, function(a) return diagonal(a, offset, 1, 2) end,
        support.random(support.shape(2)), offset)
      support.agrees("diag", dtype, tide.diag, function(v)
        local size = #v.data + math.abs(offset)
        return array.build({size, size}, function(at)
          return at[2] - at[1] == offset and v.data[math.min(at[1], at[2])] or 0
        end)
      end, support.random(support.shape(1)), offset)
    end)
    local leaf = tide.ones({2, 2}, {requires_grad = true})
    local y = leaf:clone()
    y:diagonal():mul_(3)
    assert.same({{{3, 1}, {1, 3}}, {{3, 1}, {1, 3}}}, {y:totable(), tide.grad(y:sum(), leaf):totable()})
  end)

  support.on_both("gives copies even where nothing moves", function()
    local x = tide.ones {1, 1}
    for _, y in ipairs {x:pad {0, 0}, x:roll(1), x:repeat_interleave(1, 1), x:repeat_interleave(2), x:diag()} do
      y:fill_(0)
    end
    assert.equal(1, x:item())
  end)

  support.on_both("refuses what does not fit", function()
    local x = tide.ones {3}
    for mode, widths in pairs {constant = {-2, -2}, reflect = {3, 0}, circular = {-1, 3}} do
      support.fails(function() return x:pad(widths, {mode = mode}) end, "pad: dimension 1 of x has 3, too few")
    end
    support.fails(function() return x:pad {1, 1, 1, 1} end, "pad: widths must be")
    support.fails(function() return x:roll({1, 2}, 1) end, "roll: shift must be")
    support.fails(function() return x:repeat_interleave {1, 2} end, "one for each of the 3 entries")
    support.fails(function() return x:repeat_interleave {1, -1, 2} end, "count must be at least 0")
    for _, counts in ipairs {{1, 1, 1}, {2, 2, 2}, {3, -1, 2}} do
      support.fails(function() return x:repeat_interleave(counts, {output_size = 4}) end, "out of range")
    end
    support.fails(function() return tide.eye(2):diagonal(0, 2, -1) end, "another dimension")
  end)

  support.on_both("works in a captured function", function()
    local function mixed(x, counts)
      local y = x:pad({1, 1}, {mode = "reflect"}):roll(1, 2):repeat_interleave(counts, 1, {output_size = 4})
      y[{counts, counts}] = 1
      return tide.einsum("ij,ik,k", y, y, y[{counts, counts}]:pad {0, 2}:diag():diagonal()):normalize()
    end
    local captured = tide.capture(mixed)
    for i = 1, 4 do
      local x, counts = tide.randn {3, 3}, tide.tensor({3, 0, 1}, {dtype = "i64"}):roll(i)
      support.near(captured(x, counts), mixed(x, counts), 1e-5)
    end
  end)
end)

describe("subscripts by several tensors", function()
  support.on_both("read and write the elements that they name together", function()
    for case = 1, 8 do
      local dtype, x = support.FLOATS[case % 4 + 1], support.random {3, 4, 2, 3}
      local i, j = support.integers({2, 1}, 0, 2, "u8"), support.integers({3}, 0, 1, "i32")
      local function id(index, ...)
        return array.get(index, {...}) + 1
      end
      support.agrees("adjoining", dtype, function(a, m, n) return a[{{2}, m, n, -1}] end, function(a)
        return array.build({2, 2, 3}, function(at)
          return array.get(a, {at[1] + 1, id(i, at[2], 1), id(j, at[3]), 3})
        end)
      end, x, i, j)
      support.agrees("apart", dtype, function(a, m, n) return a[{2, m, {}, n}] end, function(a)
        return array.build({2, 3, 2}, function(at) return array.get(a, {2, id(i, at[1], 1), at[3], id(j, at[2])}) end)
      end, x, i, j)
      local rows, columns = tide.tensor({2, 0}, {dtype = "i64"}), support.i32 {1, 2}
      support.agrees("writing", dtype, function(a, value)
        local y = a:clone()
        y[{rows, {}, 1, columns}] = value
        return y
      end, function(a, value)
        return array.build(a.shape, function(at)
          local which = at[3] == 1 and (at[1] == 3 and at[4] == 2 and 1 or at[1] == 1 and at[4] == 3 and 2)
          return which and array.get(value, {which, at[2]}) or array.get(a, at)
        end)
      end, x, support.random(support.broadcastable {2, 4}))
    end
  end)

  support.on_both("take masks, and let no id spill into another row", function()
    local x = tide.arange(12):reshape {2, 2, 3}
    assert.same({{1, 5}, {7, 11}}, x[{{}, tide.tensor {{false, true, false}, {false, false, true}}}]:totable())
    assert.same({8, 6}, x[{tide.tensor {false, true}, 1, support.i32 {2, 0}}]:totable())
    assert.same({{8, 6}, {11, 9}}, x[{support.i32 {1}[1], {}, support.i32 {2, 0}}]:totable())
    local y, mask = tide.zeros {1, 2, 2}, tide.tensor {false, true}
    tide.capture(function() y[{{}, mask}] = 5 end)()
    assert.same({{{0, 0}, {5, 5}}}, y:totable())
    for _, ids in ipairs {{0, 2}, {1, -1}, {2, 0}} do
      support.fails(function() x[{support.i32 {ids[1]}, support.i32 {ids[2]}}] = 99 end, "out of range", "of 2")
    end
    assert.equal(11, x:max():item())
  end)
end)
