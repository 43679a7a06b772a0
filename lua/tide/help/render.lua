-- An entry as text, for the terminal or for the reference.
local render = {}

local WIDTH = 120
local GENERICS = {F = "function", T = "any"}
local UNDERSTOOD = {Tensor = true, Operand = true, any = true} -- types that the reference leaves out

---@param entry tide.Entry
---@return string # such as `tide.sum(x, [dim])`
function render.signature(entry)
  local names = {}
  for i, param in ipairs(entry.params) do
    names[i] = param.optional and "[" .. param.name .. "]" or param.name
  end
  return ("%s(%s)"):format(entry.name, table.concat(names, ", "))
end

---@param item tide.Annotation
---@return string
local function type_of(item)
  local type = item.type:gsub("tide%.", ""):gsub("^%b{}$", "table"):gsub("^%((.*)%)$", "%1")
  return GENERICS[type] or type
end

---@param start string
---@param text string follows it
---@param indent integer of further lines
---@return string
local function wrapped(start, text, indent)
  local lines = {start}
  for word in text:gmatch("%S+") do
    lines[#lines + 1] = #lines[#lines] + #word >= WIDTH and (" "):rep(indent) or nil
    lines[#lines] = lines[#lines] .. " " .. word
  end
  return table.concat(lines, "\n"):match("^.*%S")
end

---@param entry tide.Entry
---@return string
function render.plain(entry)
  local lines, name_width, type_width = {render.signature(entry)}, 0, 0
  local sections = {{"Arguments", entry.params}, {"Options", entry.options}, {"Returns", entry.returns}}
  lines[2] = entry.text ~= "" and "  " .. entry.text:gsub("\n([^\n])", "\n  %1") or nil
  for _, section in ipairs(sections) do
    for _, item in ipairs(section[2]) do
      name_width = math.max(name_width, #item.name)
      type_width = math.max(type_width, #type_of(item) <= 20 and #type_of(item) or 0)
    end
  end
  for _, section in ipairs(sections) do
    lines[#lines + 1] = section[2][1] and "\n" .. section[1] .. ":"
    for _, item in ipairs(section[2]) do
      local type = type_of(item) .. (" "):rep(type_width - #type_of(item))
      local start = ("  %s%s  %s "):format(item.name, (" "):rep(name_width - #item.name), type)
      lines[#lines + 1] = wrapped(start, item.note, name_width + type_width + 5)
    end
  end
  lines[#lines + 1] = entry.example ~= "" and "\nExample:\n  " .. entry.example:gsub("\n", "\n  ") or nil
  return table.concat(lines, "\n")
end

---@param text string
---@return string # in which Markdown finds no markup but code spans and indented paragraphs
local function escaped(text)
  local before, block, after = (text .. "\n\n"):match("^(.-)(\n\n    .-)(\n\n.*)")
  if block then
    return escaped(before) .. block .. escaped(after:sub(1, -3))
  end
  return ((text .. "``"):gsub("([^`]*)(`[^`]*`)", function(prose, code)
    return prose:gsub("[*<\\]", "\\%0"):gsub("%]%(", "]\\(") .. code
  end):gsub("``$", ""))
end

---@param label string
---@param item tide.Annotation
---@return string # such as "`dim` (`integer`): by default 1"
local function phrase(label, item)
  local type = type_of(item)
  local note = item.note ~= "" and ": " .. escaped(item.note) or ""
  return label .. (UNDERSTOOD[type] and "" or " (`" .. type .. "`)") .. note
end

---@param entry tide.Entry
---@param homes table<tide.Annotation, tide.Entry>
---@return string[] # a table of the options that this entry explains, and a sentence on the others
local function option_parts(entry, homes)
  local lines, others = {"| Option | Type | Meaning |", "| --- | --- | --- |"}, {}
  for i, option in ipairs(entry.options) do
    local home, name = homes[option] or entry, "`" .. option.name .. "`"
    if home ~= entry then
      others[#others + 1] = name .. (homes[entry.options[i + 1]] ~= home and " as for `" .. home.name .. "`" or "")
    elseif option.path then
      local cells = table.concat({name, "`" .. type_of(option) .. "`", escaped(option.note)}, "\n")
      lines[#lines + 1] = "| " .. cells:gsub("|", "\\|"):gsub("\n", " | ") .. " |"
    else
      others[#others + 1] = phrase(name, option)
    end
  end
  local parts, note = {lines[3] and table.concat(lines, "\n")}, escaped(entry.params[#entry.params].note)
  local sentence = {others[1] and table.concat(others, ", ")}
  sentence[#sentence + 1] = note ~= "" and note or nil
  parts[#parts + 1] = sentence[1] and "Options: " .. table.concat(sentence, "; ") .. "."
  return parts
end

---@param entry tide.Entry
---@param homes? table<tide.Annotation, tide.Entry> where a page explains each option; by default here
---@return string
function render.markdown(entry, homes)
  local lines = {"### `" .. render.signature(entry) .. "`", entry.text ~= "" and escaped(entry.text) or nil}
  for i = 1, #entry.params - (entry.options[1] and 1 or 0) do
    local param = entry.params[i]
    local tells = param.note ~= "" or not UNDERSTOOD[type_of(param)]
    lines[#lines + 1] = tells and "- " .. phrase("`" .. param.name .. "`", param) or nil
  end
  for _, result in ipairs(entry.returns) do
    local label = result.name ~= "" and "Returns `" .. result.name .. "`" or "Returns"
    lines[#lines + 1] = (result.note ~= "" or not UNDERSTOOD[type_of(result)]) and "- " .. phrase(label, result) or nil
  end
  local parts = {table.concat(lines, "\n"), unpack(entry.options[1] and option_parts(entry, homes or {}) or {})}
  parts[#parts + 1] = entry.example ~= "" and "```lua\n" .. entry.example .. "\n```" or nil
  return table.concat(parts, "\n\n")
end

return render
