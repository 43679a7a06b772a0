-- Checks of tables of options. Their names and types are stated once, in the annotation that LuaLS and help also read.
local arguments = require "tide.check.arguments"
local native = require "tide.native"
local util = require "tide.util"

---@class tide.check
local check = {}

local NO_OPTIONS = {}

---@param declaration string
---@param path string the file that names it
---@return table<string, string>
local function declared_types(declaration, path)
  local annotations, types = require "tide.annotations", {}
  for _, field in ipairs(annotations.options(annotations.last_parameter(declaration, path) or declaration, path)) do
    types[field.name] = annotations.lua_type(field.type)
  end
  if not next(types) then
    arguments.fail("options: no annotation in %s or in tide gives the options of %s", path, declaration)
  end
  return types
end

---For a list of options that is built at run time from a declared one.
---@param declaration string as for `check.options`
---@return table<string, string> # likewise
function check.option_types(declaration)
  return (declared_types(declaration, debug.getinfo(2, "S").source:sub(2)))
end

---Makes a checker of option tables. It reads an annotation only when it is first given options.
---@param declaration string|table<string, string> the name of a `@class`; or of a function in the calling file, such as
---  "ops.sort", whose last `@param` is the options; or each option's type, as `annotations.lua_type` names them
---@return fun(name: string, options: table?): table # gives the options, or an empty table for nil
function check.options(declaration)
  local types = type(declaration) == "table" and declaration
  local path = not types and debug.getinfo(2, "S").source:sub(2)
  return function(name, options)
    if options == nil then
      return NO_OPTIONS
    end
    arguments.that(type(options) == "table", name, "the options", "a table", options)
    types = types or declared_types(declaration --[[@as string]], path --[[@as string]])
    for key, value in pairs(options) do
      local expected = types[key]
      if not expected then
        native.raise_unknown(name, "option", tostring(key), arguments.sorted_keys(types))
      elseif expected == "size" then
        arguments.that(type(value) == "number", name, key, "a number", value)
        arguments.integer(name, key, value, 1)
      elseif expected ~= "any" and expected ~= (native.is_tensor(value) and "tensor" or type(value)) then
        arguments.that(false, name, key, "a " .. expected, value)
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
  arguments.that(options == nil or type(options) == "table", name, "the options", "a table", options)
  return util.merged(defaults, options)
end

return check
