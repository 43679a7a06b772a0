-- An entry for everything public, by topic: what a walk of the library finds, and the methods of what that returns.
local check = require "tide.check"
local definitions = require "tide.help.definitions"
local describe = require "tide.help.describe"
local members = require "tide.help.members"

local TITLES = { -- of the files whose names are not titles
  create = "Making tensors", dlpack = "DLPack", generator = "Random", index = "Indexing", kv_cache = "Attention",
  native = "Runtime", recompute = "Autograd", reduce = "Reductions", rotary = "Attention", view = "Shapes",
  einsum = "Linear algebra", linalg = "Linear algebra",
}

---@return {title: string, entries: tide.Entry[]}[]
return function()
  local topics, listed = {}, {["tide.Tensor"] = true}
  ---@param title string
  ---@param entry tide.Entry
  local function add(title, entry)
    topics[title] = topics[title] or {}
    table.insert(topics[title], entry)
    for _, result in ipairs(entry.returns) do
      local name = result.type:match("^[%w_.]*")
      if definitions.methods[name] and not listed[name] then
        listed[name] = true
        for _, method in ipairs(definitions.methods[name]) do
          local home = method.comment.path:find("^lua/tide/nn/") and "tide.nn" or title -- models return modules too
          add(home, describe.merged(name:match("[%w_]+$") .. ":" .. method.name, nil, method.comment))
        end
      end
    end
  end
  describe.walk(function(name, value)
    local entry = describe.value(value, name)
    local namespace = name:match("^(tide%.[%w_]+)%.") or type(value) == "table" and name
    local file = (entry.path or "native.lua"):gsub("/init%.lua$", ".lua"):gsub("/api%.lua$", ".lua")
    local stem = file:match("([%w_]+)%.lua$")
    local title = namespace or TITLES[stem] or stem:gsub("_", " "):gsub("^%l", string.upper)
    add(title, entry)
    local is_class = type(value) == "table" and not describe.is_namespace(value)
    for _, key in ipairs(is_class and not listed[name] and check.sorted_keys(value) or {}) do
      if type(value[key]) == "function" and key ~= "init" and members.names(value)[key] then
        local separator = debug.getlocal(value[key], 1) == "self" and ":" or "."
        local method = describe.value(value[key], name:match("[%w_]+$") .. separator .. key)
        method.text = method.text == "" and key == "forward" and "What calling the module does." or method.text
        add(title, method)
      end
    end
  end)
  local list = {}
  for i, title in ipairs(check.sorted_keys(topics)) do
    list[i] = {title = title, entries = topics[title]}
  end
  return list
end
