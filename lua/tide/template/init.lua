-- The part of Jinja that chat templates use, set up as transformers sets it up.
--
-- A template comes from a stranger. It is interpreted, works on copies of its inputs, can call only the functions in
-- filters.lua and methods.lua, and is stopped by limits.lua.
local check = require "tide.check"
local json = require "tide.json"
local limits = require "tide.template.limits"
local native = require "tide.native"
local parse = require "tide.template.parser"
local run = require "tide.template.run"
local strings = require "tide.template.strings"
local values = require "tide.template.values"

local MAX_SOURCE_BYTES, MAX_DEPTH = 2 ^ 20, 100
-- A table written in Lua has no order. With these first, tools and messages read as they usually do.
local USUAL_ORDER = {"role", "type", "name", "description"}

---@class tide.Template
---@field marks_generation? boolean it has a `{% generation %}`
---@field package body tide.TemplateNode[]
local Template = {}
Template.__index = Template

---@param name string the function
---@param stage function
---@param ... any its arguments
---@return any first of its results
---@return any second
local function within_limits(name, stage, ...)
  local compiles = jit.status()
  jit.off() -- a stranger does not get to steer the trace compiler, which gains little on a tree anyway
  limits.start()
  local ok, first, second = pcall(stage, ...)
  if compiles then
    jit.on()
  end
  if not ok and type(first) == "table" then
    check.fail("%s: the chat template stops at its line %d: %s", name, first.line, first.message)
  elseif not ok then
    error(first, 0)
  end
  return first, second
end

---@param name string the function
---@param source string
---@return tide.Template
function Template.parse(name, source)
  if #source > MAX_SOURCE_BYTES or native.valid_utf8(source) < #source then
    check.fail("%s: the chat template must be UTF-8, of at most %d bytes", name, MAX_SOURCE_BYTES)
  end
  local body, marks_generation = within_limits(name, parse, source)
  return setmetatable({body = body, marks_generation = marks_generation}, Template)
end

---@param name string the function
---@param variable string
---@param holder table
---@param key any
---@param copies table<table, tide.TemplateObject> those made so far
---@param depth integer
---@return tide.TemplateValue # a copy of that entry
local function import(name, variable, holder, key, copies, depth)
  local value, literal = holder[key], json.literal(holder, key)
  if type(value) == "number" then
    local digits = literal and literal:match("^%-?%d+$")
    return (digits or not literal) and value % 1 == 0 and math.abs(value) < 2 ^ 53 and value
      or {kind = "float", number = value, digits = digits}
  elseif type(value) == "boolean" or type(value) == "string" and native.valid_utf8(value) == #value then
    return value
  elseif value == json.null or copies[value] then
    return copies[value] or values.NONE
  end
  check.that(type(value) == "table", name, "each value in " .. variable,
    "a number, a boolean, a UTF-8 string or a table", value)
  check.that(depth < MAX_DEPTH, name, variable, "free of cycles", value)
  local copy = {kind = "list", items = {}}
  if json.is_array(value) or rawget(value, 1) ~= nil then
    check.list(name, "a list in " .. variable, value)
    for i in ipairs(value) do
      copy.items[i] = import(name, variable, value, i, copies, depth + 1)
    end
  else
    for inner in pairs(value) do
      check.that(type(inner) == "string" and native.valid_utf8(inner) == #inner, name, "each key in " .. variable,
        "a UTF-8 string", inner)
    end
    copy = {kind = "dict", items = json.keys(value, USUAL_ORDER), fields = {}}
    for _, inner in ipairs(copy.items) do
      copy.fields[inner] = import(name, variable, value, inner, copies, depth + 1)
    end
  end
  copies[value] = copy
  return copy
end

---@param name string the function
---@param variables table<string, any> as JSON would hold them
---@return string
---@return tide.TemplateOutput
function Template:render(name, variables)
  local imported, copies = {}, {}
  for key in pairs(variables) do
    check.that(type(key) == "string", name, "each option's name", "a string", key)
    imported[key] = import(name, key, variables, key, copies, 0)
  end
  return within_limits(name, run, self.body, imported)
end

---@param name string the function
---@param text string
---@return string # without what a template's `trim` would take off its end
function Template.trim_end(name, text)
  return (within_limits(name, strings.strip, text, nil, "right"))
end

return Template
