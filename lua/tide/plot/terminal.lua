-- Draws figures as text: curves in braille dots, and heat maps in shades.
local bit = require "bit"
local layout = require "tide.plot.layout"
local report = require "tide.report"

local terminal = {}

local COLORS = {34, 31, 32, 35, 36, 33}
local MARKERS = {"*", "o", "x", "#", "+", "@", "%", "="} -- tell series apart where there is no colour
local DOTS = {{0x01, 0x02, 0x04, 0x40}, {0x08, 0x10, 0x20, 0x80}} -- a braille cell's bits, by column and row
local BLOCKS = {" ", "░", "▒", "▓", "█"}

---@param line number[][]
---@param columns integer
---@param rows integer
---@param dot fun(x: integer, y: integer) counted from 0 at the top left
local function trace(line, columns, rows, dot)
  for i, point in ipairs(line) do
    local from = line[i - 1] or point
    local x, y = from[1] * (columns - 1), (1 - from[2]) * (rows - 1)
    local across, down = (point[1] - from[1]) * (columns - 1), (from[2] - point[2]) * (rows - 1)
    local steps = math.max(math.ceil(math.abs(across)), math.ceil(math.abs(down)), 1)
    for step = 0, steps do
      dot(math.floor(x + across * step / steps + 0.5), math.floor(y + down * step / steps + 0.5))
    end
  end
end

---@param ticks {at: number, text: string}[]
---@param width integer
---@param margin integer
---@return string rule
---@return string labels
local function bottom_axis(ticks, width, margin)
  local rule, labels = {}, ""
  for column = 1, width do
    rule[column] = "─"
  end
  for _, tick in ipairs(ticks) do
    local column = math.floor((tick.at * (2 * width - 1) + 0.5) / 2) + 1
    local gap = margin + 1 + column - math.floor(#tick.text / 2) - #labels
    if gap > 0 then
      rule[column], labels = "┬", labels .. (" "):rep(gap) .. tick.text
    end
  end
  return (" "):rep(margin + 1) .. "└" .. table.concat(rule), labels
end

---@param figure tide.Figure
---@param color boolean
---@return string[] lines
function terminal.curves(figure, color)
  local options, margin, labels = figure.options, 0, {}
  local width, height = options.width or 64, options.height or 16
  local x_axis, y_axis = layout.axes(figure, math.ceil(width / 12), math.ceil(height / 4))
  local bits, owners, legend, braille = {}, {}, {}, color or not figure.series[2]
  ---@param index integer which series
  ---@param text string
  ---@return string
  local function painted(index, text)
    local mark = braille and text or MARKERS[(index - 1) % #MARKERS + 1]
    return color and ("\27[%dm%s\27[0m"):format(COLORS[(index - 1) % #COLORS + 1], mark) or mark
  end
  for index in ipairs(figure.series) do
    local lines, name = layout.lines(figure, index, x_axis, y_axis, 2 * width)
    legend[#legend + 1] = name and painted(index, "⠶") .. " " .. report.plain(name)
    for _, line in ipairs(lines) do
      trace(line, 2 * width, 4 * height, function(x, y)
        local cell = math.floor(y / 4) * width + math.floor(x / 2)
        bits[cell], owners[cell] = bit.bor(bits[cell] or 0, DOTS[x % 2 + 1][y % 4 + 1]), index
      end)
    end
  end
  for _, tick in ipairs(y_axis.ticks) do
    labels[math.floor(((1 - tick.at) * (4 * height - 1) + 0.5) / 4)], margin = tick.text, math.max(margin, #tick.text)
  end
  local lines = {options.y_label and report.plain(options.y_label)}
  for row = 0, height - 1 do
    local label = labels[row] or ""
    local cells = {(" "):rep(margin - #label), label, labels[row] and " ┤" or " │"}
    for cell = row * width, (row + 1) * width - 1 do
      local dots = bits[cell] -- U+2800 and the dots, in UTF-8
      cells[#cells + 1] = dots and painted(owners[cell], string.char(226, 160 + bit.rshift(dots, 6), 128 + dots % 64))
        or " "
    end
    lines[#lines + 1] = table.concat(cells):gsub(" +$", "")
  end
  lines[#lines + 1], lines[#lines + 2] = bottom_axis(x_axis.ticks, width, margin)
  lines[#lines + 1] = options.x_label and (" "):rep(margin + width / 2) .. report.plain(options.x_label)
  lines[#lines + 1] = legend[1] and table.concat(legend, "   ") or not next(bits) and "no data" or nil
  return lines
end

---@param figure tide.Figure
---@param color boolean
---@return string[] lines
function terminal.heatmap(figure, color)
  local options, lines = figure.options, {}
  local width = options.width or 64
  ---@param level number|false
  ---@param count integer
  ---@return string
  local function patch(level, count)
    if color then
      return ("\27[48;2;%d;%d;%dm"):format(layout.shade(level)) .. (" "):rep(count) .. "\27[0m"
    end
    return (level and BLOCKS[math.floor(level * (#BLOCKS - 1) + 0.5) + 1] or "!"):rep(count)
  end
  for i, row in ipairs(layout.cells(figure, options.height or 32, width)) do
    local patches = {}
    for column, level in ipairs(row) do
      patches[column] = patch(level, 2 * #row <= width and 2 or 1) -- two characters are about square
    end
    lines[i] = "│" .. table.concat(patches) .. "│"
  end
  local scale = ""
  for step = 0, 4 do
    scale = scale .. patch(step / 4, 2)
  end
  scale = figure.low <= figure.high and ("%.4g │%s│ %.4g"):format(figure.low, scale, figure.high) or "no data"
  lines[#lines + 1] = scale .. (figure.not_finite and "   " .. patch(false, 1) .. " not finite" or "")
  lines[#lines + 1] = report.plain(("%d %s by %d %s"):format(#figure.matrix, options.y_label or "rows",
    #(figure.matrix[1] or {}), options.x_label or "columns"))
  return lines
end

return terminal
