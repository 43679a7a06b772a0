-- Finds the doc comments that describe a value, and merges them into one entry.
local annotations = require "tide.annotations"
local check = require "tide.check"
local definitions = require "tide.help.definitions"
local members = require "tide.help.members"
local tide = require "tide"

---@class tide.Entry
---@field name string
---@field path? string the file that it comes from
---@field text string
---@field example string
---@field params tide.Annotation[]
---@field returns tide.Annotation[]
---@field options tide.Annotation[]

local describe = {}

annotations.add("build/kernel_types.lua", (require "tide.help.kernel_types"))

local TOP_LEVEL = {"^ops%.", "^functions%.", "^function native%.", "^function Tensor:"}
local OPTIONS_NAMES = {options = true, config = true, definition = true, ["..."] = true}
local PUBLIC_CLASSES = {"tide", "tide.Ops", "tide.Functions"}

---@param value any
---@return boolean
function describe.is_namespace(value)
  return type(value) == "table" and not members.module_kind(value) and rawget(value, "__index") == nil
end

---Visits every public function and class. The raw kernels are left out.
---@param visit fun(name: string, value: any): any ends the walk by giving a result
---@param loaded_only? boolean
---@return any
function describe.walk(visit, loaded_only)
  local seen = {[tide.kernels] = true}
  ---@param holder table
  ---@param prefix string
  ---@return any
  local function walk(holder, prefix)
    seen[holder] = true
    for _, key in ipairs(check.sorted_keys(members.names(holder))) do
      local value = (loaded_only and rawget or members.get)(holder, key)
      local is_new = not (prefix == "Tensor:" and rawget(tide, key) == value)
      local result = is_new and members.is_callable(value) and visit(prefix .. key, value)
        or describe.is_namespace(value) and not seen[value] and walk(value, prefix .. key .. ".")
      if result then
        return result
      end
    end
  end
  return walk(tide, "tide.") or walk(members.tensor_methods, "Tensor:")
end

---@param type? string
---@return tide.Comment? # the parameters and results that a function's type states
local function signature(type)
  local inside, results = (annotations.alternatives(type or "")[1] or ""):match("^fun(%b()):?%s*(.*)")
  return inside and {params = annotations.list(inside:sub(2, -2)), returns = annotations.list(results)}
end

---@param fn any
---@return tide.Comment? own the comment above its definition
---@return tide.Comment? promised for a closure, the signature that the function around it says it returns
---@return string? path
local function definition(fn)
  local info = type(fn) == "function" and debug.getinfo(check.unwrapped[fn] or fn, "S")
  local path = info and info.source:match("^@(.*)")
  if not (info and path) then
    return nil
  end
  local lines, own = annotations.lines(path), annotations.comment(path, info.linedefined)
  for number = info.linedefined - 1, 1, -1 do
    if (lines[number] or ""):find("^[%l ]*function ") then
      return own, signature((annotations.comment(path, number).returns[1] or {}).type), path
    end
  end
  return own, nil, path
end

---@param name string such as tide.nn.Linear
---@param path? string for a class of modules, its file, where it may be a local
---@return tide.Comment? # above the assignment that gives it this name
local function assignment(name, path)
  local owner, key = name:match("([%w_]*)[.:]?([%w_]*)$")
  local patterns = (owner == "tide" or owner == "Tensor") and TOP_LEVEL or {"^" .. owner .. "%."}
  for _, comment in ipairs(definitions.named[key] or {}) do
    local matches = comment.path == path and comment.code:find("^local " .. key .. " =")
    for _, pattern in ipairs(patterns) do
      matches = matches or comment.code:find(pattern)
    end
    if matches then
      return comment
    end
  end
end

---@param name string
---@return tide.Comment? # from a `@field` of its namespace, which is how a function made in a loop is described
local function declaration(name)
  local owner, key = name:match("^(.*)[.:](.*)")
  for _, class in ipairs(owner == "tide" and PUBLIC_CLASSES or {owner}) do
    for _, comment in ipairs(annotations.class(class)) do
      for _, field in ipairs(comment.fields) do
        if field.name == key and field.note ~= "" then
          return {text = {field.note}, type = field.type}
        end
      end
    end
  end
end

---@param name string
---@param path? string
---@param ... tide.Comment? the first to state a signature gives it
---@return tide.Entry
function describe.merged(name, path, ...)
  local entry, texts, seen = {name = name, path = path, example = "", options = {}}, {}, {}
  for i = 1, select("#", ...) do
    local comment = select(i, ...)
    if comment and not seen[comment] then
      seen[comment], entry.path = true, entry.path or comment.path
      texts[#texts + 1] = (comment.text or {})[1] and table.concat(comment.text, "\n"):gsub("%s+$", "")
      entry.example = entry.example ~= "" and entry.example or table.concat(comment.example or {}, "\n")
      local typed = comment.params and (comment.params[1] or comment.returns[1]) and comment or signature(comment.type)
      if typed and not entry.params then
        entry.params, entry.returns = typed.params, typed.returns
      end
    end
  end
  entry.text, entry.params, entry.returns = table.concat(texts, "\n"), entry.params or {}, entry.returns or {}
  local last = entry.params[#entry.params]
  if last and OPTIONS_NAMES[last.name] then
    entry.options = annotations.options(last.type, entry.path)
  end
  return entry
end

---@param value any a function, a class, a module or another table that can be called
---@param name? string by default its public one
---@return tide.Entry
function describe.value(value, name)
  local kind = members.module_kind(value)
  local fn = kind and members.get(value, kind == "class" and "init" or "forward")
    or members.metamethod(value, "__call") or value
  local own, promised, path = definition(fn)
  name = name or describe.walk(function(public, found)
    return rawequal(found, value) and public
  end, true) or kind and members.get(value, "class_name") .. (kind == "module" and ":forward" or "")
  if not name then
    return describe.merged(own and own.code:match("function ([%w_.:]+)") or "function", path, own, promised)
  end
  local class = type(value) == "table" and annotations.class(name)[1] or nil
  local entry = describe.merged(name, path, assignment(name, kind and path), declaration(name), own, class,
    not kind and promised or nil)
  if type(value) == "table" and entry.params[1] and (entry.params[1].name == "_" or entry.params[1].name == "self") then
    entry.params = {unpack(entry.params, 2)}
  end
  return entry
end

return describe
