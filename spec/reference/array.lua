-- Plain arrays of Lua numbers, {shape = {...}, data = {...}}, which the references are written on. None uses tide.
local array = {}

function array.count(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

-- f gets each position as a list, counted from 1.
function array.build(shape, f)
  local data = {}
  for flat = 0, array.count(shape) - 1 do
    local at, rest = {}, flat
    for dim = #shape, 1, -1 do
      at[dim], rest = rest % shape[dim] + 1, math.floor(rest / shape[dim])
    end
    data[flat + 1] = f(at)
  end
  return {shape = shape, data = data}
end

-- Broadcasts: leading positions that the array lacks are ignored, and a size of 1 takes any position.
function array.get(a, at)
  if type(a) == "number" then
    return a
  end
  local flat = 0
  for dim, size in ipairs(a.shape) do
    flat = flat * size + (size == 1 and 0 or at[#at - #a.shape + dim] - 1)
  end
  return a.data[flat + 1]
end

function array.with(list, dim, value)
  local copy = {unpack(list)}
  copy[dim] = value
  return copy
end

function array.broadcast(shapes)
  local rank, shape = 0, {}
  for _, one in ipairs(shapes) do
    rank = math.max(rank, #one)
  end
  for dim = 1, rank do
    shape[dim] = 1
    for _, one in ipairs(shapes) do
      local size = one[dim - rank + #one] or 1
      shape[dim] = size ~= 1 and size or shape[dim]
    end
  end
  return shape
end

function array.map(f, ...)
  local inputs, shapes = {...}, {}
  for i, input in ipairs(inputs) do
    shapes[i] = type(input) == "table" and input.shape or {}
  end
  return array.build(array.broadcast(shapes), function(at)
    local values = {}
    for i, input in ipairs(inputs) do
      values[i] = array.get(input, at)
    end
    return f(unpack(values))
  end)
end

-- f turns each line along dim into a list of `length` values.
function array.along(a, dim, length, f)
  local done = {}
  return array.build(array.with(a.shape, dim, length), function(at)
    local key = table.concat(array.with(at, dim, 0), ",")
    if not done[key] then
      local line = {}
      for i = 1, a.shape[dim] do
        line[i] = array.get(a, array.with(at, dim, i))
      end
      done[key] = f(line)
    end
    return done[key][at[dim]]
  end)
end

-- f turns each line along dim into one value, and that dimension goes.
function array.reduce(a, dim, f)
  local kept = array.along(a, dim, 1, function(line)
    return {f(line)}
  end)
  table.remove(kept.shape, dim)
  return kept
end

function array.sum(line, f)
  local sum = 0
  for i, value in ipairs(line) do
    sum = sum + (f and f(value, i) or value)
  end
  return sum
end

return array
