-- x[key] and x[key] = value. A key is a position, a tensor of indices, a bool mask, or a list with an entry for each
-- leading dimension: a position, or a range {first, last, step} whose missing parts reach the ends.
local check = require "tide.check"
local native = require "tide.native"
local trace = require "tide.trace"

local subscript = {}

---@param x tide.Tensor
---@param dim integer
---@param position any
---@return tide.Tensor
local function at(x, dim, position)
  if position == 0 then
    check.fail("index: x[0] is not valid, as positions written in Lua count from 1 (and from -1 at the end); "
      .. "only the values in a tensor of indices count from 0; x:pick(id) looks up an id")
  end
  return (x:select(dim, position))
end

---@param x tide.Tensor
---@param key any not a tensor
---@return tide.Tensor
local function view_of(x, key)
  local entries = type(key) == "table" and key or {key}
  if table.maxn(entries) > x:rank() then
    check.fail("index: x %s has too few dimensions for %d subscripts", check.shape_text(x:shape()), table.maxn(entries))
  end
  for dim = table.maxn(entries), 1, -1 do
    local entry = entries[dim]
    local valid = type(entry) == "number" or type(entry) == "table"
    check.that(valid, "index", "a subscript", "a position or a range {first, last, step}", entry)
    x = type(entry) == "table" and x:slice(dim, entry[1], entry[2], entry[3]) or at(x, dim, entry)
  end
  return x
end

---@param x tide.Tensor
---@param key tide.Tensor
---@return tide.Tensor x with the dimensions of a mask merged
---@return tide.Tensor index
local function flat_index(x, key)
  if key:dtype() ~= "bool" then
    return x, key
  end
  local leading = check.shape_text {unpack(x:shape(), 1, math.min(key:rank(), x:rank()))}
  local fits = key:rank() > 0 and check.shape_text(key:shape()) == leading
  check.that(fits, "index", "a mask", "shaped like the leading dimensions of x " .. check.shape_text(x:shape()), key)
  return x:flatten(1, key:rank()), key:nonzero()
end

---With a traced index among them, `x[{i, j}]` is `x[i][j]`.
---@param x any
---@param key table
---@param graph tide.TraceGraph
---@return any
local function traced_element(x, key, graph)
  if #key ~= x:rank() then
    check.fail("%s: %s must be indexed in each dimension, but got %d indices", graph.name, native.describe(x), #key)
  end
  for _, index in ipairs(key) do
    x = x[index]
  end
  return x
end

---@param x tide.Tensor
---@param key any
---@return tide.Tensor # a view, or for a tensor key a copy
function subscript.read(x, key)
  for i = 1, type(key) == "table" and #key or 0 do
    if trace.is_value(key[i]) then
      return traced_element(x, key, trace.node_of(key[i]).graph)
    end
  end
  if not native.is_tensor(key) then
    return (view_of(x, key))
  end
  local flat, index = flat_index(x, key)
  return (flat:index_select(1, index))
end

---@param x tide.Tensor
---@param key any
---@param value tide.Tensor|number|boolean|table
function subscript.write(x, key, value)
  if type(value) == "table" or type(value) == "boolean" then
    value = native.from_table(value, x:dtype(), x:device())
  end
  if not native.is_tensor(key) then
    view_of(x, key):copy_(value)
  elseif key:dtype() == "bool" and type(value) == "number" and native.same_shape(key, x) then
    x:masked_fill_(key, value) -- no need to wait for the count
  else
    local flat, index = flat_index(x, key)
    x:copy_(flat:index_put(1, index, value):reshape(x:shape()))
  end
end

native.public_names[subscript.read], native.public_names[subscript.write] = "index", "index"

return subscript
