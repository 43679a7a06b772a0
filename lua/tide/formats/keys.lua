-- A family's table of keys: each key of its config, with its kind and its name in config.json.
local check = require "tide.check"
local json = require "tide.json"

---@class tide.FamilyKey
---@field [1] string its kind: "size", "count", "number", "probability", "flag", "activation", "token", "layers" or
---  "table"
---@field [2]? string its name in config.json, if it is stored as it is
---@field of? any[] for "layers", which is a list with an entry for each: what an entry may be
---@field read? fun(settings: tide.Settings, config: table) for a key that is stored another way
---@field write? fun(config: table, stored: table) likewise

local keys = {}

local ACTIVATIONS = {
  gelu_new = "gelu_tanh", gelu_pytorch_tanh = "gelu_tanh", gelu_python_tanh = "gelu_tanh", gelu_fast = "gelu_tanh",
  gelu_accurate = "gelu_tanh", gelu = "gelu", gelu_python = "gelu", relu = "relu", relu2 = "relu2", silu = "silu",
  swish = "silu", tanh = "tanh",
}

---@param list table
---@param key tide.FamilyKey
---@param layers integer
---@return any[]? # its first entries, if there is a good one for each layer
local function layers_of(list, key, layers)
  local known, entries = {}, {}
  for _, entry in ipairs(key.of) do
    known[entry] = true
  end
  for layer = 1, layers do
    entries[layer] = list[layer]
    if not known[list[layer] or false] then
      return nil
    end
  end
  return entries
end

---@param key tide.FamilyKey
---@param layers integer
---@return string
local function layers_text(key, layers)
  return ("a list of %s for each of the %d layers"):format(table.concat(key.of, " or "), layers)
end

---@param value any
---@return boolean
local function is_count(value)
  return type(value) == "number" and value % 1 == 0 and value >= 0 and value < 2 ^ 31
end

-- For each kind: its type, as `check.options` names it, and how a value is read and written.
---@type table<string, {type: string, read: function, write: function?}>
local KINDS = {
  size = {type = "size", read = function(settings, key) return settings:size(key[2]) end},
  count = {
    type = "number",
    read = function(settings, key) return settings:checked(key[2], nil, "an integer of at least 0", is_count) end,
  },
  number = {type = "number", read = function(settings, key) return settings:number(key[2]) end, write = json.float},
  probability = {
    type = "number", read = function(settings, key) return settings:number(key[2], 0, 1) end, write = json.float,
  },
  flag = {type = "boolean", read = function(settings, key) return settings:flag(key[2], false) end},
  token = {type = "number", read = function(settings, key) return (settings:tokens(key[2]) or {})[1] end},
  activation = {
    type = "string", read = function(settings, key) return settings:choice(key[2], "silu", ACTIVATIONS) end,
    write = function(name) return name == "gelu_tanh" and "gelu_pytorch_tanh" or name end,
  },
  layers = {
    type = "table",
    read = function(settings, key, config)
      local list = settings:checked(key[2], nil, layers_text(key, config.layers), function(value)
        return json.is_array(value) and layers_of(value, key, config.layers)
      end)
      return list and layers_of(list, key, config.layers)
    end,
  },
  table = {
    type = "table", read = function(settings, key) return settings:checked(key[2], nil, "a list", json.is_array) end,
  },
}
local WHEN_NIL = {flag = false, probability = 0, activation = "silu"} -- how the layers take it

keys.ACTIVATIONS = ACTIVATIONS

---@param all table<string, tide.FamilyKey>
---@return table<string, string> # as for `check.options`
function keys.types(all)
  local types = {}
  for name, key in pairs(all) do
    check.that(type(key) == "table", "models.family", "the key " .. tostring(name), "{kind, name in config.json}", key)
    types[name] = check.choice("models.family", "the kind of " .. name, key[1], KINDS).type
    check.that(key[1] ~= "layers" or type(key.of) == "table", "models.family", name .. ".of", "a list", key.of)
  end
  return types
end

---Checks what the types do not.
---@param name string the model's class
---@param all table<string, tide.FamilyKey>
---@param config table
function keys.check(name, all, config)
  for field, key in pairs(all) do
    local value = config[field]
    if value and key[1] == "layers" then
      local entries = #value == config.layers and layers_of(value, key, config.layers)
      check.that(entries, name, field, layers_text(key, config.layers), value)
    elseif value and (key[1] == "count" or key[1] == "token") then
      check.integer(name, field, value, 0)
    elseif value and (key[1] == "number" or key[1] == "probability") then
      check.number(name, field, value, 0)
    end
  end
end

---@param all table<string, tide.FamilyKey>
---@param settings tide.Settings
---@return table config
function keys.read(all, settings)
  local config, names = {}, check.sorted_keys(all)
  if all.layers then -- first, as the lists need it
    config.layers = settings:size(all.layers[2]) or settings.refuse("%s is missing", all.layers[2])
  end
  for _, name in ipairs(names) do
    if all[name][2] then
      config[name] = KINDS[all[name][1]].read(settings, all[name], config)
    end
  end
  for _, name in ipairs(names) do
    if all[name].read then
      all[name].read(settings, config)
    end
  end
  return config
end

---@param all table<string, tide.FamilyKey>
---@param assumed table what transformers takes for a name that is left out
---@param config table
---@param stored table changed in place
function keys.write(all, assumed, config, stored)
  for name, key in pairs(all) do
    local value, write = config[name], KINDS[key[1]].write
    if value == nil then
      value = WHEN_NIL[key[1]]
    end
    if key[2] and value == nil then
      stored[key[2]] = assumed[key[2]] ~= nil and json.null or nil
    elseif key[2] then
      stored[key[2]] = write and write(value) or value
    end
  end
  for name in pairs(all) do
    if all[name].write then
      all[name].write(config, stored)
    end
  end
end

return keys
