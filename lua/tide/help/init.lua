-- Help, from the doc comments that the reference is made of.
local check = require "tide.check"
local describe = require "tide.help.describe"
local library = require "tide.help.library"
local members = require "tide.help.members"
local native = require "tide.native"
local render = require "tide.help.render"
local tide = require "tide"

local WIDTH = 100

---@param name string such as "tide.nn.Linear", "nn.Linear", "Linear" or "Optimizer:step"
---@return any value
---@return tide.Entry? entry instead, for a method that only the reference names
local function find(name)
  local value, keys, known = tide, name:gsub("^tide%f[.%z]", ""), {}
  for key in keys:gmatch("[^.:]+") do
    value = members.get(value, key)
  end
  ---@param public string
  ---@return boolean
  local function matches(public)
    known[#known + 1] = name:find("[.:]") and public or public:match("[%w_]+$")
    return known[#known] == name
  end
  value = value or members.tensor_methods[name] or describe.walk(function(public, found)
    return matches(public) and found
  end)
  for _, topic in ipairs(value and {} or library()) do
    for _, entry in ipairs(topic.entries) do
      if matches(entry.name) then
        return nil, entry
      end
    end
  end
  return value or native.raise_unknown("help", "name", name, known)
end

---Prints what a function or class does, with its arguments, options and example; or the names in a table or a tensor.
---At the prompt, `?name` does the same. Your own functions show the `---` comments above them.
---
---Example:
---    tide.help(tide.softmax)
---    tide.help "nn.Linear"
---@param subject? any the thing itself, or its name in the library; by default the library
local function help(subject)
  local value, entry = subject == nil and tide or subject, nil
  if type(subject) == "string" then
    value, entry = find(subject)
  end
  entry = members.is_callable(value) and describe.value(value) or entry
  local parts = {entry and render.plain(entry)}
  if members.module_kind(value) == "class" then
    parts[2] = render.plain(describe.value(value.forward, value.class_name .. ":forward"))
  elseif next(members.names(value)) then
    local lines = {""}
    for _, name in ipairs(check.sorted_keys(members.names(value))) do
      lines[#lines + 1] = #lines[#lines] + #name > WIDTH and "" or nil
      lines[#lines] = lines[#lines] .. "  " .. name
    end
    parts[#parts + 1] = "Names:\n" .. table.concat(lines, "\n")
  end
  check.that(parts[1], "help", "subject", "a function, a table or a name", value)
  print(table.concat(parts, "\n\n"))
end

return help
