-- A template's values, which behave as Python's do. Strings, booleans and integers are Lua's own. Every other is a
-- table with a `kind`, made here or by the template, so a template never holds a table or function of the caller's.
local limits = require "tide.template.limits"
local strings = require "tide.template.strings"

---@class tide.TemplateObject
---@field kind "none"|"undefined"|"float"|"list"|"tuple"|"generator"|"dict"|"namespace"|"loop"|"function"
---@field items? tide.TemplateValue[] of a list, tuple or generator; or the keys of a dict, in order
---@field fields? table<any, tide.TemplateValue> of a dict, namespace or loop
---@field number? number of a float
---@field digits? string of an integer that only a float can hold
---@field missing? string what an undefined value stands for
---@field call? fun(arguments: tide.TemplateValue[], named: tide.TemplateObject): tide.TemplateValue

---@alias tide.TemplateValue any a string, a boolean, an integer or a tide.TemplateObject

local values = {NONE = {kind = "none"}}

local KINDS = {string = "string", boolean = "boolean", number = "integer"}
local SEQUENCES = {list = true, tuple = true}

---@param value tide.TemplateValue
---@return string
function values.kind(value)
  return KINDS[type(value)] or value.kind
end

---@param missing string
---@return tide.TemplateObject
function values.undefined(missing)
  return {kind = "undefined", missing = missing}
end

---@param number number
---@return tide.TemplateObject
function values.float(number)
  return {kind = "float", number = number}
end

---@param items tide.TemplateValue[]
---@param kind? "tuple"|"generator"
---@return tide.TemplateObject
function values.list(items, kind)
  limits.reserve_items(#items)
  return {kind = kind or "list", items = items}
end

---@return tide.TemplateObject
function values.dict()
  return {kind = "dict", items = {}, fields = {}}
end

---@param problem string what cannot be done, with %s for the value
---@param value tide.TemplateValue
---@return any # never
function values.refuse(problem, value)
  local kind = values.kind(value)
  if kind == "undefined" then
    limits.fail("%s is undefined", value.missing)
  end
  return limits.fail(problem, kind == "none" and kind or (kind == "integer" and "an " or "a ") .. kind)
end

---@param value tide.TemplateValue
---@return number? # if it is one
function values.number(value)
  if type(value) == "table" then
    return value.number
  end
  return type(value) == "number" and value or value == true and 1 or value == false and 0 or nil
end

---@param value? tide.TemplateValue
---@return integer? # nil for none
function values.integer(value)
  if value ~= nil and value ~= values.NONE then
    return type(value) ~= "table" and values.number(value) or values.refuse("%s is not an integer", value)
  end
end

---@param value? tide.TemplateValue
---@return string
function values.string(value)
  return type(value) == "string" and value or values.refuse("%s is not a string", value == nil and values.NONE or value)
end

---@param value? tide.TemplateValue
---@return string? # nil for none
function values.optional_string(value)
  return value ~= nil and value ~= values.NONE and values.string(value) or nil
end

---@param value tide.TemplateValue
---@return any # what stands for it in a Lua table
function values.key(value)
  local number = values.number(value)
  if type(value) == "table" and value.items then
    values.refuse("%s cannot be a key", value)
  end
  return number == number and number or value
end

---@param dict tide.TemplateObject
---@param key tide.TemplateValue
---@param value tide.TemplateValue
function values.put(dict, key, value)
  limits.spend(8)
  if dict.fields[values.key(key)] == nil then
    dict.items[#dict.items + 1] = key
  end
  dict.fields[values.key(key)] = value
end

---@param value? tide.TemplateValue
---@return boolean
function values.truth(value)
  if type(value) ~= "table" then
    return value ~= nil and value ~= false and value ~= 0 and value ~= ""
  elseif value.items and value.kind ~= "generator" then
    return #value.items > 0
  end
  return value.kind ~= "none" and value.kind ~= "undefined" and value.number ~= 0
end

---@param value tide.TemplateValue
---@return tide.TemplateValue[] # which must not be changed
function values.items(value)
  local kind = values.kind(value)
  if kind == "string" then
    return strings.characters(value)
  end
  local items = kind == "undefined" and {} or type(value) == "table" and value.items
  limits.spend(items and 2 * #items or values.refuse("%s has no items", value))
  if kind == "generator" then
    value.items = {}
  end
  return items --[[@as table]]
end

---@param dict tide.TemplateValue
---@return tide.TemplateValue[] # a tuple for each key and its value
function values.pairs(dict)
  local all = {}
  for i, key in ipairs(values.kind(dict) == "dict" and dict.items or values.refuse("%s is not a dict", dict)) do
    all[i] = values.list({key, dict.fields[values.key(key)]}, "tuple")
  end
  return all
end

---@param dict tide.TemplateObject
---@param source tide.TemplateValue another
function values.put_all(dict, source)
  for _, pair in ipairs(values.pairs(source)) do
    values.put(dict, pair.items[1], pair.items[2])
  end
end

---@param value tide.TemplateValue
---@return integer
function values.length(value)
  local kind = values.kind(value)
  if kind == "string" then
    return strings.length(value)
  end
  return kind == "undefined" and 0 or (SEQUENCES[kind] or kind == "dict") and #value.items
    or values.refuse("%s has no length", value)
end

---@param a tide.TemplateValue
---@param b? tide.TemplateValue
---@return boolean
function values.equal(a, b)
  limits.spend(3)
  if values.number(a) or type(a) ~= "table" or type(b) ~= "table" then
    return (values.number(a) or a) == (values.number(b) or b)
  elseif a.kind ~= b.kind or not (SEQUENCES[a.kind] or a.kind == "dict") then
    return a == b or a.kind == "undefined" and b.kind == "undefined"
  end
  limits.enter()
  local same = #a.items == #b.items
  for i = 1, same and #a.items or 0 do
    local key = a.fields and values.key(a.items[i]) or i
    if not values.equal((a.fields or a.items)[key], (b.fields or b.items)[key]) then
      return limits.leave(false)
    end
  end
  return limits.leave(same)
end

---@param a tide.TemplateValue
---@param b tide.TemplateValue
---@return boolean
function values.less(a, b)
  if values.number(a) and values.number(b) then
    return values.number(a) < values.number(b)
  elseif type(a) == "string" and type(b) == "string" then
    limits.spend(math.min(#a, #b) / 16)
    return a < b
  elseif not SEQUENCES[values.kind(a)] or values.kind(a) ~= values.kind(b) then
    values.refuse("%s cannot be compared with " .. values.kind(b), a)
  end
  for i = 1, math.min(#a.items, #b.items) do
    if not values.equal(a.items[i], b.items[i]) then
      return values.less(a.items[i], b.items[i])
    end
  end
  return #a.items < #b.items
end

---@param items tide.TemplateValue[]
---@param keys tide.TemplateValue[] one for each
---@param descending? boolean
---@return tide.TemplateValue[] # with equal ones in their old order
function values.sorted(items, keys, descending)
  local order = {}
  limits.reserve_items(#items)
  for i = 1, #items do
    order[i] = values.number(keys[i]) == values.number(keys[i]) and i or limits.fail("NaN cannot be sorted")
  end
  table.sort(order, function(i, j)
    limits.spend(16)
    if values.equal(keys[i], keys[j]) then
      return i < j
    end
    return values.less(keys[descending and j or i], keys[descending and i or j])
  end)
  for i, place in ipairs(order) do
    order[i] = items[place]
  end
  return order
end

---@param whole tide.TemplateValue
---@param part tide.TemplateValue
---@return boolean
function values.contains(whole, part)
  if type(whole) == "string" then
    return strings.find(whole, values.string(part)) ~= nil
  elseif values.kind(whole) == "dict" then
    return whole.fields[values.key(part)] ~= nil
  end
  for _, item in ipairs(values.items(whole)) do
    if values.equal(item, part) then
      return true
    end
  end
  return false
end

---@param value tide.TemplateValue
---@param key tide.TemplateValue
---@return tide.TemplateValue? # nil if there is no such item
function values.item(value, key)
  if type(value) == "table" and value.fields then
    return value.fields[type(key) == "table" and key.items and key or values.key(key)]
  elseif type(key) == "number" and (type(value) == "string" or SEQUENCES[values.kind(value)]) then
    local items = type(value) == "string" and strings.characters(value) or value.items
    return items[key < 0 and #items + key + 1 or key + 1]
  end
end

---@param value tide.TemplateValue
---@param first? integer
---@param stop? integer
---@param step? integer
---@return tide.TemplateValue
function values.slice(value, first, stop, step)
  local is_text = type(value) == "string"
  step = step == 0 and limits.fail("a slice's step is 0") or step or 1
  local items = is_text and (step ~= 1 and strings.characters(value) or {})
    or SEQUENCES[values.kind(value)] and value.items or values.refuse("%s cannot be sliced", value)
  local count, low = values.length(value), step > 0 and 0 or -1
  ---@param index? integer
  ---@param otherwise integer
  ---@return integer
  local function clamp(index, otherwise)
    return index and math.max(low, math.min(index < 0 and index + count or index, count + low)) or otherwise
  end
  first, stop = clamp(first, step > 0 and 0 or count - 1), clamp(stop, step > 0 and count or -1)
  if is_text and step == 1 then
    return value:sub(strings.offset(value, first), strings.offset(value, stop) - 1)
  end
  local taken = {}
  for i = first, stop - (step > 0 and 1 or -1), step do
    taken[#taken + 1] = items[i + 1]
  end
  return is_text and limits.join(taken) or values.list(taken, value.kind)
end

return values
