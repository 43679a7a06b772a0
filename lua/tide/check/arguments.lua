-- Checks of arguments for functions written in Lua. Those of the kernels are made by the binding, in the same words.
local native = require "tide.native"

---@class tide.check
local check = {}

---Raises an error that points at the user's line.
---@param message string a format, which starts with the function's name and a colon
---@param ... any
function check.fail(message, ...)
  native.raise(message:format(...))
end

---@param ok any whether the value is acceptable
---@param name string the function
---@param argument string
---@param expected string what it must be
---@param value any
function check.that(ok, name, argument, expected, value)
  if not ok then
    check.fail("%s: %s must be %s, got %s", name, argument, expected, native.describe(value))
  end
end

---@param name string the function
---@param argument string
---@param value any
function check.tensor(name, argument, value)
  check.that(native.is_tensor(value), name, argument, "a tensor", value)
end

---@param name string the function
---@param argument string
---@param value any
---@param least? number
---@return integer value
function check.integer(name, argument, value, least)
  local ok = type(value) == "number" and value % 1 == 0 and math.abs(value) <= 2 ^ 53 and value >= (least or value)
  check.that(ok, name, argument, least and "an integer of at least " .. least or "an integer", value)
  return value
end

---@param name string the function
---@param argument string
---@param value any
function check.callable(name, argument, value)
  local ok = type(value) == "function" or type(value) == "table" and (debug.getmetatable(value) or {}).__call
  check.that(ok, name, argument, "a module or a function", value)
end

---Refuses a table with entries that `ipairs` would pass over: those after a gap, and options put inside the list.
---@param name string the function
---@param argument string
---@param list table
function check.list(name, argument, list)
  for key in pairs(list) do
    if type(key) ~= "number" or key < 1 or key % 1 ~= 0 then
      check.fail("%s: %s must be a list, but has the key %s", name, argument, native.describe(key))
    elseif key > 1 and list[key - 1] == nil then
      check.fail("%s: %s must be a list with no gaps, but entry %d is nil", name, argument, key - 1)
    end
  end
end

---Checks a finite number within inclusive bounds.
---@param name string the function
---@param argument string
---@param value any
---@param least? number
---@param most? number
---@return number value
function check.number(name, argument, value, least, most)
  if not (type(value) == "number" and value * 0 == 0 and value >= (least or value) and value <= (most or value)) then
    local bounds = most and (" from %g to %g"):format(least, most) or least and (" of at least %g"):format(least) or ""
    check.that(false, name, argument, "a finite number" .. bounds, value)
  end
  return value
end

---@param map table
---@return string[] # its keys as strings
function check.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = tostring(key)
  end
  table.sort(keys)
  return keys
end

---@param name string the function
---@param argument string
---@param value any
---@param choices table<string, any>
---@return any # the entry of choices that the value names
function check.choice(name, argument, value, choices)
  if choices[value] == nil then
    check.that(false, name, argument, "one of " .. table.concat(check.sorted_keys(choices), ", "), value)
  end
  return choices[value]
end

---@param shape integer[]
---@return string # such as "[2,3]"
function check.shape_text(shape)
  return "[" .. table.concat(shape, ",") .. "]"
end

return check
