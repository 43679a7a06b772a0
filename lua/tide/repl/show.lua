-- Values as the prompt shows them: whole when small, and in brief when large.
local check = require "tide.check"
local members = require "tide.help.members"
local native = require "tide.native"

local MAX_DEPTH, MAX_ENTRIES, MAX_STRING, MAX_LINES, MAX_INLINE_ELEMENTS, WIDTH = 3, 30, 200, 80, 8, 100

---@param holder table
---@return any[] # numbers in order, then the rest by name
local function ordered_keys(holder)
  local numbers, others = {}, {}
  for key in next, holder do
    table.insert(type(key) == "number" and numbers or others, key)
  end
  table.sort(numbers)
  table.sort(others, function(a, b)
    return tostring(a) < tostring(b)
  end)
  return table.move(others, 1, #others, #numbers + 1, numbers)
end

---@param x tide.Tensor
---@return string
local function tensor_type(x)
  return ("%s %s %s"):format(x:dtype(), check.shape_text(x:shape()), x:device())
end

---@param module tide.Module
---@return string
local function heading(module)
  local count = 0
  for _, parameter in module:named_parameters() do
    count = count + parameter:numel()
  end
  local digits = ("%d"):format(count):reverse():gsub("%d%d%d", "%0,"):reverse()
  return ("%s, %s parameters"):format(module.class_name, (digits:gsub("^,", "")))
end

---A tree of a module's tensors and children, in which a run of like entries in a list appears once.
---@param holder table a module, or a plain table in one
---@param ancestors table<table, true?>
---@return string # lines that each start with a line end
local function outline(holder, ancestors)
  local runs = {}
  ancestors[holder] = true
  for _, key in ipairs(ordered_keys(holder)) do
    local value, text = holder[key], ""
    if native.is_tensor(value) then
      text = " " .. tensor_type(value)
    elseif type(value) == "table" and not ancestors[value] then
      local is_module = members.module_kind(value) == "module"
      local inner = (is_module or not getmetatable(value)) and outline(value, ancestors) or ""
      local is_leaf = is_module and not value:named_modules()()
      inner = is_leaf and inner:gsub("^\n  (.*)", " (%1)"):gsub("\n  ", ", ") or inner:gsub("\n", "\n  ")
      text = (is_module and " " .. (is_leaf and value.class_name or heading(value)) or "") .. inner
    end
    local run = runs[#runs]
    if run and run.text == text and type(key) == "number" and run.last == key - 1 then
      run.last = key
    elseif text ~= "" then
      runs[#runs + 1] = {first = key, last = key, text = text}
    end
  end
  ancestors[holder] = nil
  for i, run in ipairs(runs) do
    local label = run.first == run.last and tostring(run.first) or ("%d to %d, each"):format(run.first, run.last)
    runs[i] = "\n  " .. label .. ":" .. run.text
  end
  return table.concat(runs)
end

---@param value any
---@param ancestors table<table, true?>
---@param depth integer
---@return string # as an entry of a table
local function brief(value, ancestors, depth)
  if type(value) == "string" then
    local quoted = ("%q"):format(value:sub(1, MAX_STRING)):gsub("\\\n", "\\n")
    return #value > MAX_STRING and ("%s... (%d bytes)"):format(quoted, #value) or quoted
  elseif native.is_tensor(value) then
    local small = value:rank() <= 1 and value:numel() <= MAX_INLINE_ELEMENTS
    return "<" .. (small and tostring(value) or "tensor " .. tensor_type(value)) .. ">"
  elseif members.module_kind(value) then
    return "<" .. (members.module_kind(value) == "class" and "class " .. value.class_name or heading(value)) .. ">"
  elseif type(value) ~= "table" or members.metamethod(value, "__tostring") then
    return type(value) == "function" and "<function>" or tostring(value)
  elseif ancestors[value] or depth > MAX_DEPTH and next(value) ~= nil then
    return ancestors[value] and "<cycle>" or "{...}"
  end
  ancestors[value] = true
  local keys, entries = ordered_keys(value), {}
  for i = 1, math.min(#keys, MAX_ENTRIES) do
    local key = keys[i]
    local is_name = type(key) == "string" and key:find("^[%a_][%w_]*$")
    local label = key == i and "" or (is_name and key or "[" .. brief(key, ancestors, MAX_DEPTH + 1) .. "]") .. " = "
    entries[i] = label .. brief(rawget(value, key), ancestors, depth + 1)
  end
  entries[#entries + 1] = #keys > MAX_ENTRIES and ("... %d more"):format(#keys - MAX_ENTRIES) or nil
  ancestors[value] = nil
  local line = table.concat(entries, ", ")
  if (#line + 2 * depth <= WIDTH or type(rawget(value, 1)) == "number") and not line:find("\n") then
    return "{" .. line .. "}"
  end
  return "{\n  " .. table.concat(entries, ",\n"):gsub("\n", "\n  ") .. "\n}"
end

---@param value any
---@return string
return function(value)
  local text
  if members.module_kind(value) == "module" then
    text = heading(value) .. outline(value, {})
  elseif native.is_tensor(value) then
    text = tostring(value)
  elseif type(value) == "table" and (members.module_kind(value) or not members.metamethod(value, "__tostring")) then
    text = brief(value, {}, 1)
  else
    return tostring(value)
  end
  local lines = {}
  for line in (text .. "\n"):gmatch("(.-)\n") do
    lines[#lines + 1] = line
  end
  if #lines <= MAX_LINES then
    return text
  end
  return ("%s\n... %d more lines\n%s"):format(table.concat(lines, "\n", 1, MAX_LINES - 1), #lines - MAX_LINES,
    lines[#lines])
end
