-- JSON as Lua values. A decoded array is a list that `is_array` knows, and null is `json.null`.
--
-- It reads what Python's json does. NaN and Infinity are numbers, a long integer is the nearest double, the last of a
-- repeated key wins, and half of a surrogate pair is U+FFFD.
local check = require "tide.check"
local files = require "tide.files"
local native = require "tide.native"
local util = require "tide.util"

local MAX_DEPTH = 64
local LETTERS = {['"'] = '"', ["\\"] = "\\", ["\b"] = "b", ["\f"] = "f", ["\n"] = "n", ["\r"] = "r", ["\t"] = "t"}

local json = {null = native.json_decode("[null]")[1]}

-- What a table cannot hold: its keys in order, and as `literals`, by key, the text of each whole number that Lua would
-- write otherwise.
local layouts = native.json_layouts

---@param value any
---@return boolean # whether it was decoded from an array, or marked by `array`
function json.is_array(value)
  return getmetatable(value) == native.json_array
end

---@param value any
---@return boolean
function json.is_object(value)
  return type(value) == "table" and not json.is_array(value) and getmetatable(value) ~= native.json_number
end

---@param list table
---@return table list which is now encoded as an array even if it is empty
function json.array(list)
  return setmetatable(list, native.json_array)
end

---@param object table
---@param keys string[]
---@return table object
function json.order(object, keys)
  layouts[object] = util.merged(keys, {literals = layouts[object] and layouts[object].literals})
  return object
end

---@param object table whose keys are strings
---@param usual? string[] the order, if it has none of its own
---@return string[] # its keys: those with an order, and then the others, sorted
function json.keys(object, usual)
  local keys, seen = {}, {}
  for _, list in ipairs {layouts[object] or usual or {}, check.sorted_keys(object)} do
    for _, key in ipairs(list) do
      if rawget(object, key) ~= nil and not seen[key] then
        keys[#keys + 1], seen[key] = key, true
      end
    end
  end
  return keys
end

---@param holder table
---@param key string|integer
---@return string? # how its value was written, if that was such as `1.0`, or an integer too long for Lua
function json.literal(holder, key)
  local literals = layouts[holder] and layouts[holder].literals
  return literals and literals[key] and tonumber(literals[key]) == holder[key] and literals[key] or nil
end

---@param text string
---@return any # with the layout of each table
function json.decode(text)
  check.that(type(text) == "string", "json.decode", "text", "a string", text)
  local value, problem = native.json_decode(text:gsub("^\239\187\191", ""), "ordered")
  if problem then
    check.fail("json.decode: text is not JSON (%s)", problem)
  end
  return value
end

---@param name string the function
---@param path string
---@return table object that the file holds
---@return string text
function json.read(name, path)
  local text = files.read_text(name, path)
  local value, problem = native.json_decode(text)
  if not json.is_object(value) then
    files.refuser(name, path)("it is not a JSON object%s", problem and " (" .. problem .. ")" or "")
  end
  return value, text
end

---@param text any
---@return string? # its literal, if it is a UTF-8 string
function json.quote(text)
  return type(text) == "string" and native.valid_utf8(text) == #text and '"' .. text:gsub('[%z\1-\31"\\]', function(c)
    return "\\" .. (LETTERS[c] or ("u%04X"):format(c:byte()))
  end) .. '"' or nil
end

---@param number number
---@return string # the shortest text that reads back the same
local function number_text(number)
  if number * 0 ~= 0 then
    return "null"
  end
  for digits = 15, 16 do
    if tonumber(("%." .. digits .. "g"):format(number)) == number then
      return ("%." .. digits .. "g"):format(number)
    end
  end
  return ("%.17g"):format(number)
end

---Marks a number that Python must read as a float. `encode` writes 8 as `8`, but `json.float(8)` as `8.0`.
---@param number number
---@return table # for `encode` and `amend` alone
function json.float(number)
  return setmetatable({text = (number_text(number):gsub("^%-?%d+$", "%0.0"))}, native.json_number)
end

---@param name string the function
---@param value any
---@param depth integer
---@return string
local function encode(name, value, depth)
  if type(value) == "number" then
    return number_text(value)
  elseif type(value) == "boolean" or value == json.null then
    return value == json.null and "null" or tostring(value)
  elseif getmetatable(value) == native.json_number then
    return value.text
  elseif type(value) ~= "table" then
    local literal = json.quote(value)
    check.that(literal, name, "each value", "a number, a boolean, a UTF-8 string or a table", value)
    return literal --[[@as string]]
  end
  check.that(depth < MAX_DEPTH, name, "a table", "free of cycles, and nested less than " .. MAX_DEPTH .. " deep", value)
  local parts = {}
  if json.is_array(value) or value[1] ~= nil then
    check.list(name, "a list", value)
    for i, item in ipairs(value) do
      parts[i] = json.literal(value, i) or encode(name, item, depth + 1)
    end
    return "[" .. table.concat(parts, ",") .. "]"
  end
  for key in pairs(value) do
    check.that(type(key) == "string", name, "each key", "a string", key)
  end
  for i, key in ipairs(json.keys(value)) do
    parts[i] = encode(name, key, depth) .. ":" .. (json.literal(value, key) or encode(name, value[key], depth + 1))
  end
  return "{" .. table.concat(parts, ",") .. "}"
end

---@param name string the function
---@param value any
---@return string # one line, with keys as `keys` gives them; NaN and infinities, which JSON lacks, become null
---@overload fun(value: any): string as `tide.json.encode`, for a script that requires this module instead
function json.encode(name, value)
  if value == nil and type(name) ~= "string" then
    return encode("json.encode", name, 0)
  end
  return encode(name, value, 0)
end

---Sets members of an object. The others keep their numbers as written, so `2.0` stays a float and a long integer exact.
---@param name string the function
---@param text string a JSON object
---@param changes table<string, any>
---@return string # as from `encode`
function json.amend(name, text, changes)
  local object = native.json_decode(text, "verbatim")
  check.that(json.is_object(object), name, "the text", "a JSON object", text)
  return json.encode(name, util.merged(object, changes))
end

return json
