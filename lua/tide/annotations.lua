-- Reads doc comments and LuaLS annotations, for help and for the checks of options. A comment is parsed on first use.

---@class tide.Annotation a parameter, a result or a field
---@field name string
---@field type string
---@field note string
---@field optional? boolean
---@field path? string for a field, the file that declares it

---@class tide.Comment
---@field path string
---@field code string the line below it
---@field text string[]
---@field example string[]
---@field no_run? boolean whether the example is marked as one that cannot run as it stands
---@field params tide.Annotation[]
---@field returns tide.Annotation[]
---@field type? string from @type or @overload
---@field class? string
---@field parents? string[] of its class
---@field fields tide.Annotation[]

local annotations = {}

local sources = {} ---@type table<string, string> by path
local files = {} ---@type table<string, {lines: string[], comments: tide.Comment[]}> by path
local class_paths = {} ---@type table<string, string[]> the files that declare each class
local aliases = {} ---@type table<string, string>

local LUA_TYPES = {
  any = "any", boolean = "boolean", ["true"] = "boolean", ["false"] = "boolean", integer = "number", number = "number",
  string = "string", fun = "function", ["function"] = "function", userdata = "userdata", ["tide.Tensor"] = "tensor",
  ["tide.PositiveInteger"] = "size",
}
local UNBROKEN = { -- the parts of a type, by their first character
  ["("] = "^%b()", ["{"] = "^%b{}", ["<"] = "^%b<>", ["["] = "^%b[]", ['"'] = '^"[^"]*"',
  [":"] = "^: ?", [","] = "^, ?", ["|"] = "^| ?",
}
local AFTER_TYPE = "^ [^|]"

---@param text string
---@param stop string a pattern
---@return string before the first place outside brackets where it matches
---@return string after
local function cut(text, stop)
  local at = 1
  while at <= #text and not text:find(stop, at) do
    at = at + #(text:match(UNBROKEN[text:sub(at, at)] or "^.[%w_.]*", at) or " ")
  end
  return text:sub(1, at - 1), text:sub(at + 1):match("^%s*(.*)")
end

---@param text string
---@param separator string one character, which counts only outside brackets
---@return string[]
local function split(text, separator)
  local parts = {}
  while text ~= "" do
    parts[#parts + 1], text = cut(text, "^" .. separator)
  end
  return parts
end

---@param text string such as `x: tide.Tensor, dim?: integer`
---@return tide.Annotation[]
function annotations.list(text)
  local list = {}
  for i, item in ipairs(split(text, ",")) do
    local name, mark, type = item:match("^%s*([%w_.]+)(%??):%s*(.-)%s*$")
    type = type or item
    local plain = type:gsub("%?$", ""):gsub("|nil$", "")
    list[i] = {name = name or "", type = plain, note = "", optional = mark == "?" or plain ~= type}
  end
  return list
end

---@param text string such as `dim? integer by default 1`
---@return tide.Annotation
local function named(text)
  local name, mark, rest = text:match("^([^%s?]*)(%??)%s*(.*)")
  local type, note = cut(rest, AFTER_TYPE)
  return {name = name, type = type, note = note:gsub("^# ?", ""), optional = mark == "?" or type:find("%?$") ~= nil}
end

---@param comment tide.Comment
---@param tag string
---@param rest string
---@return tide.Annotation? # what a line with no tag would continue
local function read_tag(comment, tag, rest)
  local annotation
  if tag == "param" then
    annotation = named(rest)
    table.insert(comment.params, annotation)
  elseif tag == "return" then
    local type, note = cut(rest, AFTER_TYPE)
    local name, after = note:match("^([%w_.]*)%s*#?%s*(.*)")
    annotation = {name = name, type = type, note = after}
    table.insert(comment.returns, annotation)
  elseif tag == "field" and comment.class and not (rest:find("^package ") or rest:find("^private ")) then
    annotation = named(rest)
    annotation.path = comment.path
    table.insert(comment.fields, annotation)
  elseif tag == "class" then
    comment.class, comment.parents = rest:match("^[%w_.]*"), split(rest:match("^[%w_.]*:%s*(.*)") or "", ",")
  elseif tag == "type" or tag == "overload" then
    comment.type = cut(rest, AFTER_TYPE)
  end
  return annotation
end

---@param path string
---@param lines string[] with their dashes removed
---@param code string
---@return tide.Comment
local function read_comment(path, lines, code)
  local comment = {path = path, code = code, text = {}, example = {}, params = {}, returns = {}, fields = {}}
  local in_example, continued = false, nil
  for _, line in ipairs(lines) do
    local tag, rest = line:match("^@(%a+)%s*(.*)")
    in_example = line:find("^Example:") ~= nil or in_example and not line:find("^%S")
    comment.no_run = comment.no_run or line:find("^Example: no%-run") ~= nil
    if in_example then
      comment.example[#comment.example + 1] = not line:find("^Example:") and line or nil
    elseif tag then
      continued = read_tag(comment, tag, rest)
    elseif continued and not line:find("^%u") then
      continued.note = continued.note .. " " .. line:match("^%s*(.*)")
    else
      comment.text[#comment.text + 1] = line
    end
  end
  local margin = #(table.concat(comment.example, "\n"):match("( *)%S") or "")
  for i, line in ipairs(comment.example) do
    comment.example[i] = line:sub(margin + 1)
  end
  return comment
end

---Makes a file known, with its classes and aliases.
---@param path string
---@param source string
function annotations.add(path, source)
  sources[path] = source
  for _, tag in ipairs {"@class ", "@alias "} do
    local _, at = source:find(tag, 1, true) -- many times quicker than a pattern
    while at do
      local name, rest = source:match("^([%w_.]*) *([^\r\n]*)", at + 1)
      if tag == "@alias " then
        aliases[name] = aliases[name] or rest
      else
        class_paths[name] = class_paths[name] or {}
        table.insert(class_paths[name], path)
      end
      _, at = source:find(tag, at, true)
    end
  end
end

---@param path string of a file in the library, or on disk
---@return string[] # none if it cannot be read
function annotations.lines(path)
  if not sources[path] then
    local file = io.open(path, "rb")
    annotations.add(path, file and file:read("*a") or "")
    local _ = file and file:close()
  end
  if not files[path] then
    local lines = {}
    for line in (sources[path] .. "\n"):gmatch("([^\r\n]*)\r?\n") do
      lines[#lines + 1] = line
    end
    files[path] = {lines = lines, comments = {}} -- only now, as Ctrl-C may end the loop
  end
  return files[path].lines
end

---@param path string
---@param number integer of a line, or of any line of the doc comment above it
---@return tide.Comment # empty if the line has none
function annotations.comment(path, number)
  local lines, doc = annotations.lines(path), {}
  while (lines[number] or ""):find("^%s*%-%-%-") do
    number = number + 1
  end
  local comments = files[path].comments
  if not comments[number] then
    while (lines[number - #doc - 1] or ""):find("^%s*%-%-%-") do
      table.insert(doc, 1, lines[number - #doc - 1]:match("%-%-%-(.*)"))
    end
    comments[number] = read_comment(path, doc, lines[number] or "")
  end
  return comments[number]
end

---@param path string
---@param pattern string with %s for the name
---@param name string
---@return tide.Comment? # of the first line that matches
local function find_comment(path, pattern, name)
  pattern = pattern:format((name:gsub("%p", "%%%0")))
  for number, line in ipairs(annotations.lines(path)) do
    if line:find(pattern) then
      return annotations.comment(path, number)
    end
  end
end

---@param name string
---@return tide.Comment[] # one for each file that declares it
function annotations.class(name)
  local comments = {}
  for _, path in ipairs(class_paths[name] or {}) do
    comments[#comments + 1] = find_comment(path, "^%%-%%-%%-@class %s%%f[%%s:%%z]", name)
  end
  return comments
end

---@param name string such as `ops.sort` or `Linear:init`
---@param path string
---@return string? # its type, if the file defines that function
function annotations.last_parameter(name, path)
  local params = (find_comment(path, "^[%%l ]*function %s%%(", name) or {params = {}}).params
  return params[1] and params[#params].type
end

---@param type string
---@return string[] # the members of a union, with aliases replaced by what they stand for
function annotations.alternatives(type)
  local found = {}
  for _, member in ipairs(type:find("^fun%(") and {type} or split(type, "|")) do
    local plain = member:gsub("%?$", "")
    local alias = not LUA_TYPES[plain] and aliases[plain]
    local inner = alias and cut(alias, AFTER_TYPE) or plain:find("^%b()$") and plain:sub(2, -2)
    for _, alternative in ipairs(inner and annotations.alternatives(inner) or {plain ~= "nil" and plain or nil}) do
      found[#found + 1] = alternative
    end
  end
  return found
end

---@param type string
---@return string # what `type` gives for its values, "tensor", or "size" for an integer above 0; "any" if they differ
function annotations.lua_type(type)
  local common
  for _, member in ipairs(annotations.alternatives(type)) do
    local own = member:find('^".*"$') and "string" or LUA_TYPES[member:match("^(fun)%(") or member] or "table"
    common = (common or own) == own and own or "any"
  end
  return common
end

---@param type string
---@param path? string a file whose own classes come before others of the same name
---@param list? tide.Annotation[] to add to
---@return tide.Annotation[] # its fields, inherited ones too, if it is a table of options
function annotations.options(type, path, list)
  list = list or {}
  for _, member in ipairs(annotations.alternatives(type)) do
    local class = {fields = annotations.list(member:match("^{(.*)}$") or "")}
    for i, comment in ipairs(annotations.class(member)) do
      class = (i == 1 or comment.path == path) and comment.code == "" and comment or class -- it describes no variable
    end
    for _, field in ipairs(class.fields) do
      local is_new = field.name:find("^[%a_]") ~= nil
      for _, known in ipairs(list) do
        is_new = is_new and known.name ~= field.name
      end
      list[#list + 1] = is_new and field or nil
    end
    for _, parent in ipairs(class.parents or {}) do
      annotations.options(parent, path, list)
    end
  end
  return list
end

local library, paths = require "tide.sources", {}
for path in pairs(library) do
  paths[#paths + 1] = path
end
table.sort(paths)
for _, path in ipairs(paths) do
  annotations.add(path, library[path])
end

return annotations
