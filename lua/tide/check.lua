-- Checks of arguments for functions written in Lua. Those of the kernels are made by the binding, in the same words.
local native = require "tide.native"
local util = require "tide.util"

local check = {}

local NO_OPTIONS = {}

check.HOW_TO_COMPARE = "tensors compare with :lt, :le, :gt and :ge, or after :item()"

---Words an error that nothing caught. Lua raises its own for `x < 2`, without asking the tensor.
---@param problem any
---@return string
function check.explained(problem)
  local text = tostring(problem)
  local left, right = text:match("attempt to compare (%a+) with (%a+)$")
  return (left == "userdata" or right == "userdata") and text .. "; " .. check.HOW_TO_COMPARE or text
end

---A handler for xpcall.
---@param problem any
---@return string # explained, and followed by those of the user's frames that it does not name
function check.with_callers(problem)
  local text = check.explained(problem)
  local lines, seen = {text}, {}
  for level = 2, 100 do
    local frame = debug.getinfo(level, "Sl")
    if frame and frame.currentline > 0 and not frame.source:find("lua/tide/") then
      local place = frame.short_src .. ":" .. frame.currentline
      local named = text:find(place .. ":", 1, true) or text == "interrupted" and not next(seen)
      lines[#lines + 1] = not (named or seen[place]) and place or nil
      seen[place] = true
    end
  end
  return table.concat(lines, "\n  called from ")
end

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
  local ok = type(value) == "function" or type(value) == "table" and (debug.getmetatable(value) or NO_OPTIONS).__call
  check.that(ok, name, argument, "a module or a function", value)
end

---The method behind each function that `methods` has made, for help.
---@type table<function, function>
check.unwrapped = {}

---Makes the methods that a class has so far refuse any other `self`, as they get when called with a dot.
---@param class table
---@param noun string what an instance is
---@param is_instance? fun(value: any): boolean by default, whether the class is its metatable
function check.methods(class, noun, is_instance)
  for name, method in pairs(class) do
    if type(method) == "function" and not name:find("^__") and debug.getlocal(method, 1) == "self" then
      class[name] = function(self, ...)
        if not (getmetatable(self) == class or is_instance and is_instance(self)) then
          check.fail("%s: self must be %s, got %s (methods take a colon, as in :%s())", name, noun,
            native.describe(self), name)
        end
        return method(self, ...)
      end
      check.unwrapped[class[name]] = method
    end
  end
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

---Makes a checker of option tables.
---@param types table<string, string> each option's type as `type` names it, or "tensor", or "any"
---@return fun(name: string, options: table?): table # gives the options, or an empty table for nil
function check.options(types)
  return function(name, options)
    if options == nil then
      return NO_OPTIONS
    end
    check.that(type(options) == "table", name, "the options", "a table", options)
    for key, value in pairs(options) do
      local expected = types[key]
      if not expected then
        native.raise_unknown(name, "option", tostring(key), check.sorted_keys(types))
      elseif expected ~= "any" and expected ~= (native.is_tensor(value) and "tensor" or type(value)) then
        check.that(false, name, key, "a " .. expected, value)
      end
    end
    return options
  end
end

---For a function that passes its options on, to be checked there.
---@param name string the function
---@param defaults table
---@param options any
---@return table # a copy of the options, with the defaults that they leave out
function check.with_defaults(name, defaults, options)
  check.that(options == nil or type(options) == "table", name, "the options", "a table", options)
  return util.merged(defaults, options)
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
