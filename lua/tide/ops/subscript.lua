-- x[key] and x[key] = value. A key is a position, a tensor of indices, a bool mask, or a list with an entry for each
-- leading dimension: one of those, or a range {first, last, step} whose missing parts reach the ends.
local check = require "tide.check"
local create = require("tide.ops.create").functions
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

---@alias tide.Lookup {dim: integer, last: integer, index: tide.Tensor} a tensor subscript, for those dimensions

---Applies a key's positions and ranges.
---@param x tide.Tensor
---@param key any
---@return tide.Tensor view
---@return tide.Lookup[] # the key's tensors
local function view_of(x, key)
  local entries, lookups, dim, whole = type(key) == "table" and key or {key}, {}, 1, x
  for i = 1, table.maxn(entries) do
    local entry = entries[i]
    if dim > x:rank() then
      check.fail("index: x %s has too few dimensions for %d subscripts", check.shape_text(whole:shape()),
        table.maxn(entries))
    elseif type(entry) == "number" then
      x = at(x, dim, entry)
    elseif type(entry) == "table" then
      x, dim = x:slice(dim, entry[1], entry[2], entry[3]), dim + 1
    else
      local expected = "a position or a range {first, last, step}, or a tensor"
      check.that(native.is_tensor(entry), "index", "a subscript", expected, entry)
      local last = entry:dtype() == "bool" and dim + entry:rank() - 1 or dim
      if entry:dtype() == "bool" then
        local covered = check.shape_text {unpack(x:shape(), dim, math.min(last, x:rank()))}
        expected = ("shaped like the %s dimensions of x "):format(i == 1 and "leading" or "next")
        check.that(last >= dim and check.shape_text(entry:shape()) == covered, "index", "a mask",
          expected .. check.shape_text(whole:shape()), entry)
      end
      lookups[#lookups + 1], dim = {dim = dim, last = last, index = entry}, last + 1
    end
  end
  return x, lookups
end

---Turns lookups into one, in the dimensions that they cover merged: where those are if they adjoin, and else in front.
---An index with no dimensions has no say in that, as a position has none.
---@param x tide.Tensor
---@param lookups tide.Lookup[]
---@return tide.Tensor view of x, with those dimensions side by side
---@return tide.Tensor merged
---@return integer dim
---@return tide.Tensor index
local function merge(x, lookups)
  local covered, count, first, index = {}, 0, nil, nil
  for _, lookup in ipairs(lookups) do
    local size, ids, place = 1, lookup.index, lookup.dim - count
    if ids:rank() > 0 then
      first = (first or place) == place and place or 1
    end
    for dim = lookup.dim, lookup.last do
      covered[dim], count, size = true, count + 1, size * x:size(dim)
    end
    ids = ids:dtype() == "bool" and ids:nonzero() or ids
    if lookups[2] then -- an id out of range is a fault here, and must not pass for one in the next row
      local checked = create.arange(size, {device = x:device()}):index_select(1, ids)
      ids = checked:eq(ids):where(index and index * size + checked or checked, -1)
    end
    index = ids
  end
  if count == 1 then
    return x, x, lookups[1].dim, index
  end
  local order, others = {}, {}
  for dim = 1, x:rank() do
    table.insert(covered[dim] and order or others, dim)
  end
  first = first or 1
  for i, dim in ipairs(others) do
    table.insert(order, i < first and i or #order + 1, dim)
  end
  x = x:permute(order)
  return x, x:flatten(first, first + count - 1), first, index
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
---@return tide.Tensor # a view, or a copy if the key has a tensor
function subscript.read(x, key)
  for i = 1, type(key) == "table" and #key or 0 do
    if trace.is_value(key[i]) then
      return traced_element(x, key, trace.node_of(key[i]).graph)
    end
  end
  local view, lookups = view_of(x, key)
  if not lookups[1] then
    return view
  end
  local _, merged, dim, index = merge(view, lookups)
  return (merged:index_select(dim, index))
end

---@param x tide.Tensor
---@param key any
---@param value tide.Tensor|number|boolean|table
function subscript.write(x, key, value)
  if type(value) == "boolean" then
    value = value and 1 or 0
  elseif type(value) == "table" then
    value = native.from_table(value, x:dtype(), x:device())
  end
  local view, lookups = view_of(x, key)
  if #lookups == 1 and lookups[1].index:dtype() == "bool" and type(value) == "number" then
    local mask = lookups[1].index
    for _ = lookups[1].last + 1, view:rank() do
      mask = mask:unsqueeze(-1)
    end
    value = view:masked_fill(mask, value) -- no need to wait for the count
  elseif lookups[1] then
    local target, merged, dim, index = merge(view, lookups)
    view, value = target, merged:index_put(dim, index, value):reshape(target:shape())
  end
  view:copy_(value)
end

native.public_names[subscript.read], native.public_names[subscript.write] = "index", "index"

return subscript
