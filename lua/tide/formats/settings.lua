-- The keys of a config.json, read with errors that name the file and the key. A null counts as left out.
local check = require "tide.check"
local files = require "tide.files"
local json = require "tide.json"

local MAX_SIZE = 2 ^ 31 - 1

---@class tide.Settings
---@field values table
---@field text? string of the whole file
---@field refuse fun(message: string, ...: any)
local Settings = {}
Settings.__index = Settings

---@param value any
---@return string
local function text_of(value)
  local ok, text = pcall(json.encode, "models.load", value)
  return ok and text or "nested too deeply"
end

---@param key string
---@return any
function Settings:get(key)
  if self.values[key] ~= json.null then
    return self.values[key]
  end
  return nil
end

---@param key string
---@param default any
---@param expected string
---@param accepts fun(value: any): any
---@return any
function Settings:checked(key, default, expected, accepts)
  local value = self:get(key)
  if value == nil then
    return default
  elseif not accepts(value) then
    self.refuse("%s is %s, but tide supports only %s", key, text_of(value):sub(1, 80), expected)
  end
  return value
end

---@param key string
---@param default? integer
---@return integer
function Settings:size(key, default)
  return self:checked(key, default, "an integer from 1 to 2^31 - 1", function(value)
    return type(value) == "number" and value % 1 == 0 and value >= 1 and value <= MAX_SIZE
  end)
end

---@param key string
---@param default? number
---@param most? number
---@return number
function Settings:number(key, default, most)
  return self:checked(key, default, most and "a number from 0 to " .. most or "a number of at least 0", function(value)
    return type(value) == "number" and value >= 0 and value <= (most or math.huge)
  end)
end

---@param key string
---@param default boolean
---@return boolean
function Settings:flag(key, default)
  return self:checked(key, default, "true or false", function(value)
    return type(value) == "boolean"
  end)
end

---@param key string
---@param default? string
---@param choices table<string, any>
---@return any # the entry of choices that the key names
function Settings:choice(key, default, choices)
  return choices[self:checked(key, default, table.concat(check.sorted_keys(choices), ", "), function(value)
    return choices[value]
  end)]
end

---Refuses settings that tide does not have.
---@param fixed table<string, string> for each key, the one value that it may have, as JSON
function Settings:fixed(fixed)
  for _, key in ipairs(check.sorted_keys(fixed)) do
    self:checked(key, nil, fixed[key], function(value)
      return text_of(value) == fixed[key]
    end)
  end
end

---@param key string
---@return integer[]? # from one token id or a list of them. Older files have -1 for none
function Settings:tokens(key)
  local given, ids = self:get(key), {}
  for _, id in ipairs(json.is_array(given) and given or {given}) do
    self:checked(key, nil, "token ids", function()
      return type(id) == "number" and id % 1 == 0 and id <= MAX_SIZE
    end)
    ids[#ids + 1] = id >= 0 and id or nil
  end
  return (ids[1] or json.is_array(given)) and ids or nil
end

---@param key string
---@return tide.Settings? # of the object that the key holds, unless it is empty
function Settings:inside(key)
  local values = self:checked(key, {}, "an object", json.is_object)
  ---@param message string
  ---@param ... any
  local function refuse(message, ...)
    self.refuse("in %s, %s", key, message:format(...))
  end
  return next(values) and setmetatable({values = values, refuse = refuse}, Settings)
end

---@param path string
---@param name? string the function
---@return tide.Settings
return function(path, name)
  name = name or "models.load"
  local values, text = json.read(name, path)
  return setmetatable({values = values, text = text, refuse = files.refuser(name, path)}, Settings)
end
