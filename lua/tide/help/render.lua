-- An entry as text, for the terminal or for the reference.
local render = {}

---@param entry tide.Entry
---@return string # such as `tide.sum(x, [dim])`
function render.signature(entry)
  local names = {}
  for i, param in ipairs(entry.params) do
    names[i] = param.optional and "[" .. param.name .. "]" or param.name
  end
  return ("%s(%s)"):format(entry.name, table.concat(names, ", "))
end

---@param entry tide.Entry
---@return string[][] # a heading, a name, a type and a note for each parameter, option and result
local function rows(entry)
  local list = {}
  for _, part in ipairs {{"Arguments", entry.params}, {"Options", entry.options}, {"Returns", entry.returns}} do
    for _, item in ipairs(part[2]) do
      list[#list + 1] = {part[1], item.name, item.type:gsub("tide%.", ""):gsub("^%b{}$", "table"), item.note}
    end
  end
  return list
end

---@param entry tide.Entry
---@return string
function render.plain(entry)
  local lines, list, name_width, type_width = {render.signature(entry)}, rows(entry), 0, 0
  lines[2] = entry.text ~= "" and "  " .. entry.text:gsub("\n", "\n  ") or nil
  for _, row in ipairs(list) do
    name_width, type_width = math.max(name_width, #row[2]), math.max(type_width, #row[3] <= 20 and #row[3] or 0)
  end
  for i, row in ipairs(list) do
    lines[#lines + 1] = (i == 1 or list[i - 1][1] ~= row[1]) and "\n" .. row[1] .. ":" or nil
    local name, type = row[2] .. (" "):rep(name_width - #row[2]), row[3] .. (" "):rep(type_width - #row[3])
    lines[#lines + 1] = ("  %s  %s  %s"):format(name, type, row[4]):match("^.*%S")
  end
  lines[#lines + 1] = entry.example ~= "" and "\nExample:\n  " .. entry.example:gsub("\n", "\n  ") or nil
  return table.concat(lines, "\n")
end

---@param text string
---@return string # in which Markdown finds no markup but code spans
local function escaped(text)
  return ((text .. "``"):gsub("([^`]*)(`[^`]*`)", function(prose, code)
    return prose:gsub("[*<\\]", "\\%0"):gsub("%]%(", "]\\(") .. code
  end):gsub("``$", ""))
end

---@param entry tide.Entry
---@return string
function render.markdown(entry)
  local parts, lines = {"### `" .. render.signature(entry) .. "`"}, {"| | Name | Type | |", "| --- | --- | --- | --- |"}
  parts[2] = entry.text ~= "" and escaped(entry.text) or nil
  local list = rows(entry)
  for i, row in ipairs(list) do
    local heading = (i == 1 or list[i - 1][1] ~= row[1]) and row[1] or ""
    local cells = {heading, row[2] ~= "" and "`" .. row[2] .. "`" or "", "`" .. row[3] .. "`", escaped(row[4])}
    lines[#lines + 1] = "| " .. table.concat(cells, "\n"):gsub("|", "\\|"):gsub("\n", " | ") .. " |"
  end
  parts[#parts + 1] = list[1] and table.concat(lines, "\n")
  parts[#parts + 1] = entry.example ~= "" and "```lua\n" .. entry.example .. "\n```" or nil
  return table.concat(parts, "\n\n")
end

return render
