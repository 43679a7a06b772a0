-- tide.json: the part of the library's JSON that scripts use.
local check = require "tide.check"
local internal = require "tide.json"

---@class tide.json
local json = {
  ---What JSON's null decodes to, since nil would leave a hole.
  null = internal.null,
}

---Reads JSON as Python does. The tables remember the order of their keys, which were lists, and which whole numbers
---were floats, for `encode` and for chat templates. A copy of a table does not.
---Example:
---    local record = tide.json.decode '{"b": [1.0, null], "a": []}'
---    assert(record.b[2] == tide.json.null and tide.json.encode(record) == '{"b":[1.0,null],"a":[]}')
---@param text string
---@return any
function json.decode(text)
  return internal.decode(text)
end

---Writes one line of JSON. A table with a first entry is a list, and any other is an object, whose keys are sorted
---unless it remembers an order. NaN and infinities become null.
---@param value any
---@return string
function json.encode(value)
  return internal.encode("json.encode", value)
end

---Marks a table as a list, so that it is `[]` when empty.
---@param list table
---@return table list
function json.array(list)
  local is_plain = type(list) == "table" and (getmetatable(list) == nil or internal.is_array(list))
  check.that(is_plain, "json.array", "list", "a plain table", list)
  check.list("json.array", "list", list)
  return internal.array(list)
end

---Gives the keys of a table an order. Those that are left out come last.
---Example:
---    assert(tide.json.encode(tide.json.object({x = 1, y = 2}, {"y", "x"})) == '{"y":2,"x":1}')
---@param object table
---@param keys string[]
---@return table object
function json.object(object, keys)
  check.that(internal.is_object(object), "json.object", "object", "a table that is not a list", object)
  check.that(type(keys) == "table", "json.object", "keys", "a list", keys)
  check.list("json.object", "keys", keys)
  for _, key in ipairs(keys) do
    check.that(type(key) == "string", "json.object", "each key", "a string", key)
  end
  return internal.order(object, keys)
end

return json
