-- Where the library defines each name, and each class's methods.
local annotations = require "tide.annotations"
local check = require "tide.check"

local definitions = {
  ---@type table<string, table<integer, tide.Comment>> by path, and the line that they describe
  files = {},
  ---@type table<string, tide.Comment[]> by each name that the line below defines
  named = {},
  ---@type table<string, {name: string, comment: tide.Comment}[]> by class
  methods = {},
}

---@param lists table<string, table>
---@param key string
---@param item any
local function append(lists, key, item)
  lists[key] = lists[key] or {}
  table.insert(lists[key], item)
end

for _, path in ipairs(check.sorted_keys(require "tide.sources")) do
  local lines, class_of = annotations.lines(path), {}
  definitions.files[path] = {}
  for number, line in ipairs(lines) do
    local defined = line:match("^function ([%w_.:]+)") or line:match("^local function ([%w_]+)")
    if defined or (lines[number - 1] or ""):find("^%s*%-%-%-") and not line:find("^%s*%-%-%-") then
      local comment = annotations.comment(path, number)
      definitions.files[path][number] = comment
      local targets = defined or line:gsub("^local ", ""):match("^%s*([%w_., ]-) =") or ""
      for name in (targets .. ","):gmatch("([%w_]+),") do
        append(definitions.named, name, comment)
      end
      class_of[targets] = class_of[targets] or comment.class
      local owner, method = line:match("^function ([%w_]+):(%a[%w_]*)")
      if class_of[owner] then
        append(definitions.methods, class_of[owner], {name = method, comment = comment})
      end
    end
  end
end

return definitions
