-- The text of measurements: durations and aligned tables.
local native = require "tide.native"

local report = {}

local UNITS = {{1, "s"}, {1e-3, "ms"}, {1e-6, "us"}, {1e-9, "ns"}}

---@param seconds number
---@return string # with four digits, such as "12.35 ms"
function report.duration(seconds)
  for i, unit in ipairs(UNITS) do
    local value = math.abs(seconds) / unit[1]
    if value >= 0.99995 or i == #UNITS then
      local decimals = value >= 99.995 and 1 or value >= 9.9995 and 2 or 3
      return ("%." .. decimals .. "f %s"):format(seconds / unit[1], unit[2])
    end
  end
  return ""
end

---@param value any
---@return string # with no control characters, which would steer a terminal
function report.plain(value)
  return (tostring(value):gsub("%c", " "):gsub("\194[\128-\159]", " "))
end

---@param value any
---@return integer # the columns that show it
local function width(value)
  return native.text_columns(report.plain(value))
end

---@param rows any[][] the first holds the headings
---@param alignment string "l" or "r" for each column
---@return string
function report.table(rows, alignment)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for column, cell in ipairs(row) do
      widths[column] = math.max(widths[column] or 0, width(cell))
    end
  end
  for i, row in ipairs(rows) do
    local cells = {}
    for column, cell in ipairs(row) do
      local text, padding = report.plain(cell), (" "):rep(widths[column] - width(cell))
      cells[column] = alignment:sub(column, column) == "r" and padding .. text or text .. padding
    end
    lines[i] = table.concat(cells, "  "):gsub(" +$", "")
  end
  return table.concat(lines, "\n")
end

---@param text string
---@return string # the text if it is UTF-8, or else with ? for each byte that is not ASCII
function report.utf8(text)
  return native.valid_utf8(text) == #text and text or (text:gsub("[\128-\255]", "?"))
end

local ESCAPES = {["\n"] = "\\n", ["\t"] = "\\t", ["\r"] = "\\r"}

---@param value any such as a token, in which white space tells
---@param most? integer columns
---@return string # on one line, and ending in … if it had to be cut
---@return integer columns
function report.label(value, most)
  local text = report.utf8(report.plain((tostring(value):gsub("[\n\t\r]", ESCAPES))))
  if most and native.text_columns(text) > most then
    local kept = ""
    for character in text:gmatch("[^\128-\191][\128-\191]*") do
      if native.text_columns(kept .. character) >= most then
        break
      end
      kept = kept .. character
    end
    text = kept .. "…"
  end
  return text, native.text_columns(text)
end

return report
