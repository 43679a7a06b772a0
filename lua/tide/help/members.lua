-- Looks inside values without running any of the user's code, metamethods included.
local native = require "tide.native"
local tide = require "tide"

local members = {}

local MAX_ANCESTORS = 32

members.tensor_methods = getmetatable(tide).__tensor_methods
local loaded_on_use = getmetatable(tide).__loaded_on_use

---@param value any
---@param name string
---@return any
function members.metamethod(value, name)
  return rawget(debug.getmetatable(value) or {}, name)
end

---@param value any
---@return table[] # where its fields are, nearest first
local function holders(value)
  if native.is_tensor(value) then
    return {members.tensor_methods, {grad = value.grad or false, requires_grad = false}}
  end
  local list = {}
  for _ = 1, MAX_ANCESTORS do
    list[#list + 1] = type(value) == "table" and value or nil
    local index = members.metamethod(value, "__index")
    if type(index) ~= "table" then
      list[#list + 1] = index and debug.getmetatable(value) -- such a class usually holds the methods itself
      break
    end
    value = index
  end
  return list
end

---@param value any
---@param key any
---@return any
function members.get(value, key)
  if rawequal(value, tide) and package.preload[loaded_on_use[key]] then
    return tide[key]
  end
  for _, holder in ipairs(holders(value)) do
    if rawget(holder, key) ~= nil then
      return rawget(holder, key)
    end
  end
end

---@param value any
---@return table<string, true> # the fields that can follow a dot
function members.names(value)
  local names = {}
  for _, holder in ipairs(holders(value)) do
    for key in next, holder do
      if type(key) == "string" and key:find("^[%a_][%w_]*$") and not key:find("^__") then
        names[key] = true
      end
    end
  end
  for name, module in pairs(rawequal(value, tide) and loaded_on_use or {}) do
    names[name] = package.preload[module] and true or names[name]
  end
  return names
end

---@param value any
---@return boolean
function members.is_callable(value)
  return type(value) == "function" or type(value) == "table" and members.metamethod(value, "__call") ~= nil
end

---@param value any
---@return "class"|"module"|nil # what it is to tide.nn
function members.module_kind(value)
  if type(value) == "table" and members.get(value, "class_name") and members.get(value, "named_parameters") then
    return rawget(value, "class_name") and "class" or "module"
  end
end

return members
