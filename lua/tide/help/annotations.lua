-- Reads doc comments and LuaLS annotations from the library's sources.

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

---@class tide.ClassDoc
---@field fields tide.Annotation[]
---@field parents string[]
---@field methods {name: string, comment: tide.Comment}[]
---@field comment? tide.Comment

local annotations = {
  ---@type table<string, table<integer, tide.Comment>> by path, and the line that they describe
  files = {},
  ---@type table<string, tide.Comment[]> by each name that the line below defines
  named = {},
  ---@type table<string, tide.ClassDoc>
  classes = {},
  ---@type table<string, string>
  aliases = {},
}

local BALANCED = {["("] = "^%b()", ["{"] = "^%b{}", ["<"] = "^%b<>", ["["] = "^%b[]", ['"'] = '^"[^"]*"'}

---@param text string
---@param stops fun(at: integer): any
---@return string before the first place outside brackets where it stops
---@return string after
local function cut(text, stops)
  local at = 1
  while at <= #text and not stops(at) do
    at = at + #(text:match(BALANCED[text:sub(at, at)] or "^.", at) or " ")
  end
  return text:sub(1, at - 1), text:sub(at + 1):match("^%s*(.*)")
end

---@param text string a type, then perhaps a note
---@return string type
---@return string note
local function split_type(text)
  return cut(text, function(at)
    return text:find("^ [^|]", at) and not text:find("^[:,|]", at - 1)
  end)
end

---@param text string such as `x: tide.Tensor, dim?: integer`
---@return tide.Annotation[]
function annotations.list(text)
  local list = {}
  while text ~= "" do
    local item, rest = cut(text, function(at)
      return text:find("^,", at)
    end)
    local name, mark, type = item:match("^%s*([%w_.]+)(%??):%s*(.-)%s*$")
    type = type or item
    local plain = type:gsub("%?$", ""):gsub("|nil$", "")
    list[#list + 1] = {name = name or "", type = plain, note = "", optional = mark == "?" or plain ~= type}
    text = rest
  end
  return list
end

---@param text string such as `dim? integer by default 1`
---@return tide.Annotation
local function named(text)
  local name, mark, rest = text:match("^([^%s?]*)(%??)%s*(.*)")
  local type, note = split_type(rest)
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
    local type, note = split_type(rest)
    local name, after = note:match("^([%w_.]*)%s*#?%s*(.*)")
    annotation = {name = name, type = type, note = after}
    table.insert(comment.returns, annotation)
  elseif tag == "field" and comment.class and not (rest:find("^package ") or rest:find("^private ")) then
    annotation = named(rest)
    annotation.path = comment.path
    table.insert(annotations.classes[comment.class].fields, annotation)
  elseif tag == "class" then
    local name, parents = rest:match("^([%w_.]*):?(.*)")
    local class = annotations.classes[name] or {fields = {}, parents = {}, methods = {}, comment = comment}
    for parent in (rest:find("^[%w_.]*:") and parents or ""):gmatch("[%w_.]+") do
      table.insert(class.parents, parent)
    end
    comment.class, annotations.classes[name] = name, class
  elseif tag == "alias" then
    annotations.aliases[named(rest).name] = named(rest).type
  elseif tag == "type" or tag == "overload" then
    comment.type = split_type(rest)
  end
  return annotation
end

---@param path string
---@param lines string[] with their dashes removed
---@param code string
---@return tide.Comment
local function read_comment(path, lines, code)
  local comment = {path = path, code = code, text = {}, example = {}, params = {}, returns = {}}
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

---@param path string
---@param source string
function annotations.read(path, source)
  local comments, lines, number, class_of = {}, {}, 0, {}
  annotations.files[path] = comments
  for line in (source .. "\n"):gmatch("(.-)\r?\n") do
    number = number + 1
    local doc = line:match("^%s*%-%-%-(.*)")
    local defined = line:match("^function ([%w_.:]+)") or line:match("^local function ([%w_]+)")
    if doc then
      lines[#lines + 1] = doc
    elseif lines[1] or defined then
      local comment = read_comment(path, lines, line)
      comments[number], lines = comment, {}
      local targets = defined or line:gsub("^local ", ""):match("^%s*([%w_., ]-) =") or ""
      for name in (targets .. ","):gmatch("([%w_]+),") do
        annotations.named[name] = annotations.named[name] or {}
        table.insert(annotations.named[name], comment)
      end
      class_of[targets] = class_of[targets] or annotations.classes[comment.class]
      local owner, method = line:match("^function ([%w_]+):(%a[%w_]*)")
      if class_of[owner] then
        table.insert(class_of[owner].methods, {name = method, comment = comment})
      end
    end
  end
end

local sources = package.preload["tide.sources"] and require "tide.sources" or {} -- only the program has them
for _, path in ipairs(require("tide.check").sorted_keys(sources)) do
  annotations.read(path, sources[path])
end

return annotations
