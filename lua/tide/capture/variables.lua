-- The user's Lua variables that a captured function may read. A graph holds the values that they had when it was
-- recorded, so they are noted then, and compared before each replay. The library's own state goes through tide.watch.
local check = require "tide.check"
local names_in = require "tide.capture.bytecode"
local native = require "tide.native"
local watch = require "tide.watch"

local MAX_FIELDS = 64 -- a larger table is taken for data, of which only the length and the named fields are noted
local MAX_VARIABLES = 2048 -- bounds the cost of a replay; the nearest are found first
local HANDLERS = {"__index", "__call"}
local OBJECTS = {userdata = true, table = true, ["function"] = true}

---@class tide.Variable
---@field name string
---@field get fun(holder: any, key: any): any
---@field holder any
---@field key any
---@field value any

---@alias tide.Variables table<any, tide.Variable[]> by kind

---A search outward from one function.
---@class tide.Search
---@field found tide.Variable[]
---@field queue {value: any, name: string, whole: boolean?}[] `whole` is a table whose every field may be read
---@field seen table<any, boolean> whether as a whole
---@field fields table<string, "whole"|"part"> the names that the user's functions read from any table
---@field updated table<string, true>
---@field grew? boolean `fields` has, so tables that were passed may hold more of them

local variables = {}

---@type table<any, boolean> whether a value is one of tide's own Lua functions
local of_library = setmetatable({}, {__mode = "k", __index = function(known, value)
  if type(value) == "function" then
    known[value] = check.library_file(debug.getinfo(value, "S").source) ~= nil
  end
  return rawget(known, value)
end})
variables.of_library = of_library

---@param value any
---@return boolean
local function is_module(value)
  return type(value) == "table" and rawget(debug.getmetatable(value) or native.no_record, "class_name") ~= nil
end

---@param holder table
---@return table? # where its missing fields come from
local function parent_of(holder)
  local parent = rawget(debug.getmetatable(holder) or native.no_record, "__index")
  return type(parent) == "table" and parent or nil
end

---@param fn function
---@param index integer
---@return any
local function upvalue(fn, index)
  local _, value = debug.getupvalue(fn, index)
  return value
end

---@param holder table
---@return integer
local function length(holder)
  return #holder
end

---@param holder table
---@param watched {had: table, only: table?} the keys that it had, and the only others that matter
---@return any # a key that it has gained
local function new_key(holder, watched)
  for key in next, holder do
    if not watched.had[key] and (not watched.only or watched.only[key]) then
      return key
    end
  end
end

---@param search tide.Search
---@param value any
---@param name string
---@param whole? boolean
local function reach(search, value, name, whole)
  local seen = search.seen[value or false]
  if (type(value) == "table" or type(value) == "function") and (seen == nil or whole and not seen) then
    search.seen[value], search.queue[#search.queue + 1] = whole or false, {value = value, name = name, whole = whole}
  end
end

---@param search tide.Search
---@param name string
---@param get fun(holder: any, key: any): any
---@param holder any
---@param key? any
---@param whole? boolean
local function note(search, name, get, holder, key, whole)
  local value = get(holder, key)
  search.found[#search.found + 1] = {name = name, get = get, holder = holder, key = key, value = value}
  reach(search, value, name, whole)
end

---@param search tide.Search
---@param fn function
local function search_function(search, fn)
  local names = debug.getinfo(fn, "S").what ~= "C" and not of_library[fn] and names_in(fn)
  for index = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, index)
    if names and names.upvalue[name] then
      note(search, name, upvalue, fn, index, names.upvalue[name] == "whole")
    elseif not names and (type(value) == "function" or is_module(value)) then -- the library may wrap the user's
      reach(search, value, name)
    end
  end
  if not names then
    return
  end
  for name, use in pairs(names.global) do
    local globals = debug.getfenv(fn) ---@type any
    repeat
      note(search, name, rawget, globals, name, use == "whole")
      globals = rawget(globals, name) == nil and parent_of(globals)
    until not globals or globals == debug.getfenv(fn)
  end
  for name, use in pairs(names.field) do
    if search.fields[name] ~= use and search.fields[name] ~= "whole" then
      search.fields[name], search.grew = use, true
    end
  end
  for name in pairs(names.updated) do
    search.updated[name] = true
  end
end

---@param holder table
---@return table<any, true>? # nil if it has too many
local function keys_of(holder)
  local keys, count = {}, 0
  for key in next, holder do
    keys[key], count = true, count + 1
    if count > MAX_FIELDS then
      return nil
    end
  end
  return keys
end

---@param search tide.Search
---@param holder table
---@param name string
---@param whole? boolean
local function search_table(search, holder, name, whole)
  local class, fields, keys = debug.getmetatable(holder), search.fields, keys_of(holder)
  local layer = is_module(holder) and of_library[holder.forward] -- whose code may read any of its fields
  local is_class = rawget(holder, "class_name") ~= nil
  for _, method in next, not (is_module(holder) or is_class or holder == _G) and class or native.no_record do
    if of_library[method] then
      return -- the library's own object, such as an optimiser
    end
  end
  whole = layer or whole and not class
  for key in pairs(keys or fields) do
    local named = fields[key] and rawget(holder, key) ~= nil
    if named or keys and (whole and key ~= "training" or class and type(key) == "number") then
      note(search, type(key) == "string" and key or name, rawget, holder, key, whole or fields[key] ~= "part")
    end
  end
  if not keys then
    note(search, name, length, holder)
  elseif not layer and not is_class then
    note(search, name, new_key, holder, {had = keys, only = not whole and fields or nil})
  end
  for _, event in ipairs(class and HANDLERS or native.no_record) do
    local handler = rawget(class, event)
    reach(search, not of_library[handler] and handler, name)
  end
end

---@param variable tide.Variable
---@return boolean
local function has_changed(variable)
  local now, before = variable.get(variable.holder, variable.key), variable.value
  if rawequal(now, before) or now ~= now and before ~= before then
    return false
  end
  return not (now == nil and variable.get == rawget and native.is_tensor(before)) -- a table may leave it to the graph
end

---A function that gives the place of a list's next variable whose value may have changed. LuaJIT specialises a loop on
---the types in it, so each kind of variable gets a copy, which makes a replay's check four times as fast.
local scanners = setmetatable({}, {__index = function(made, kind)
  made[kind] = assert(load [[
    local list, first = ...
    for i = first, #list do
      local variable = list[i]
      if not rawequal(variable.get(variable.holder, variable.key), variable.value) then return i end
    end]])
  return made[kind]
end})

---@param found tide.Variables
---@return string? # the name of one that has another value than when it was found
function variables.changed(found)
  for kind, list in pairs(found) do
    local at = scanners[kind](list, 1)
    while at and not has_changed(list[at]) do
      at = scanners[kind](list, at + 1)
    end
    if at then
      return list[at].name
    end
  end
end

---Notes the variables of a function that is about to be called.
---@param fn function|table
---@param arguments table
---@return fun(): tide.Variables # to call after it. It leaves out those in which the call only left an object, such as
---a tensor for the caller, which a replay fills again
function variables.find(fn, arguments)
  local search = {fields = {forward = "whole"}, updated = {}}
  repeat
    search.found, search.queue, search.seen, search.grew = {}, {}, {}, false
    reach(search, fn, "fn")
    for hook in pairs(watch.hooks) do
      reach(search, hook.fn, "a hook")
    end
    reach(search, arguments, "an argument", true)
    for _, entry in ipairs(search.queue) do
      if #search.found < MAX_VARIABLES then
        (type(entry.value) == "table" and search_table or search_function)(search, entry.value, entry.name, entry.whole)
      end
    end
  until not search.grew
  return function()
    local found = {}
    for _, variable in ipairs(search.found) do
      local left = has_changed(variable) and type(variable.get(variable.holder, variable.key))
      if not OBJECTS[left] or search.updated[variable.name] then
        local kind = variable.get == rawget and type(variable.key) .. type(variable.value) or variable.get
        found[kind] = found[kind] or {}
        table.insert(found[kind], variable)
      end
    end
    return found
  end
end

return variables
