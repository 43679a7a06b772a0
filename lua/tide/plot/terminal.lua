-- Draws figures as text: curves in braille dots, and heat maps in shades.
local bit = require "bit"
local layout = require "tide.plot.layout"
local report = require "tide.report"

local terminal = {}

local COLORS = {34, 31, 32, 35, 36, 33}
local MARKERS = {"*", "o", "x", "#", "+", "@", "%", "="} -- tell series apart where there is no colour
local DOTS = {{0x01, 0x02, 0x04, 0x40}, {0x08, 0x10, 0x20, 0x80}} -- a braille cell's bits, by column and row
local BLOCKS = {" ", "░", "▒", "▓", "█"}
local SIGNS = {"=", "-", " ", "+", "#"} -- in their place, for diverging values
local LONGEST_LABEL = 24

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

---Names that would not fit side by side, each on a line of its own and joined to its column.
---@param lines string[] gets them
---@param names {column: integer, text: string}[] from left to right
local function add_stairs(lines, names)
  for last = #names, 1, -1 do
    local line, column = "", 0
    for i = 1, last do
      line, column = line .. (" "):rep(names[i].column - column - 1) .. (i < last and "│" or "└"), names[i].column
    end
    lines[#lines + 1] = line .. report.label(names[last].text, LONGEST_LABEL)
  end
end

---@param lines string[] gets the rule and the labels
---@param ticks {at: number, text: string}[]
---@param width integer
---@param margin integer
---@param named? boolean whether the ticks are the user's, which may be long
local function add_bottom_axis(lines, ticks, width, margin, named)
  local rule, labels, names = {}, "", {}
  for column = 1, width do
    rule[column] = "─"
  end
  for _, tick in ipairs(ticks) do
    local column = math.floor((tick.at * (2 * width - 1) + 0.5) / 2) + 1
    local gap = margin + 1 + column - math.floor(#tick.text / 2) - #labels
    if named and rule[column] ~= "┬" then
      rule[column], names[#names + 1] = "┬", {column = margin + 2 + column, text = tick.text}
    elseif not named and gap > 0 then
      rule[column], labels = "┬", labels .. (" "):rep(gap) .. tick.text
    end
  end
  lines[#lines + 1], lines[#lines + 2] = (" "):rep(margin + 1) .. "└" .. table.concat(rule), not named and labels or nil
  add_stairs(lines, names)
end

---Puts each point's label on its right, or else on its left, if those cells are free.
---@param points table[]
---@param bits table<integer, integer> the cells with dots
---@param width integer
---@param height integer
---@return table<integer, string> # by cell: a label in its first, and "" in the others
local function place_labels(points, bits, width, height)
  local written = {}
  for _, point in ipairs(points) do
    local text, length = report.label(point.label, LONGEST_LABEL)
    local column = math.floor((point[1] * (2 * width - 1) + 0.5) / 2)
    local row = math.floor(((1 - point[2]) * (4 * height - 1) + 0.5) / 4) * width
    for _, first in ipairs {column + 1, column - length} do
      local free = first >= 0 and first + length <= width
      for cell = row + first, row + first + length - 1 do
        free = free and not bits[cell] and not written[cell]
      end
      for i = 0, free and length - 1 or -1 do
        written[row + first + i] = i == 0 and text or ""
      end
      length = free and 0 or length
    end
  end
  return written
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
  local labelled, filled = {}, figure.kind == "histogram" and not figure.series[2]
  for index in ipairs(figure.series) do
    local lines, name = layout.lines(figure, index, x_axis, y_axis, 2 * width)
    legend[#legend + 1] = name and painted(index, "⠶") .. " " .. report.plain(name)
    for _, line in ipairs(lines) do
      labelled[#labelled + 1] = line[1].label and line[1]
      trace(line, 2 * width, 4 * height, function(x, top)
        for y = top, filled and 4 * height - 1 or top do
          local cell = math.floor(y / 4) * width + math.floor(x / 2)
          bits[cell], owners[cell] = bit.bor(bits[cell] or 0, DOTS[x % 2 + 1][y % 4 + 1]), index
        end
      end)
    end
  end
  local written = place_labels(labelled, bits, width, height)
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
        or written[cell] or " "
    end
    lines[#lines + 1] = table.concat(cells):gsub(" +$", "")
  end
  add_bottom_axis(lines, x_axis.ticks, width, margin, options.x_ticks ~= nil)
  lines[#lines + 1] = options.x_label and (" "):rep(margin + width / 2) .. report.plain(options.x_label)
  lines[#lines + 1] = legend[1] and table.concat(legend, "   ") or not next(bits) and "no data" or nil
  return lines
end

---@param figure tide.Figure
---@param color boolean
---@return string[] lines
function terminal.heatmap(figure, color)
  local options, lines = figure.options, {}
  local width, names = options.width or 64, {}
  local cells = layout.cells(figure, options.height or 32, width)
  local columns, longest = #(cells[1] or {}), 0
  local room = math.floor(width / math.max(columns, 1))
  local texts = #cells == #figure.matrix and room >= 4 and options.texts
  for _, row in ipairs(texts or {}) do
    for _, text in ipairs(row) do
      longest = math.max(longest, (select(2, report.label(text, LONGEST_LABEL))))
    end
  end
  local size = math.min(room, longest + 2) -- two characters are about square
  ---@param level number|false
  ---@param count integer
  ---@param text? string
  ---@return string
  local function patch(level, count, text)
    local shown, length = report.label(text or "", count - 2 > 0 and count - 2 or nil)
    local marks = options.diverging and SIGNS or BLOCKS
    local mark = color and " " or level and marks[math.floor(level * (#marks - 1) + 0.5) + 1] or "!"
    shown = text and mark .. shown .. (" "):rep(count - 1 - length) or mark:rep(count)
    local ink = text and (layout.is_dark(figure, level) and "\27[97m" or "\27[30m") or ""
    return color and ("\27[48;2;%d;%d;%dm"):format(layout.shade(figure, level)) .. ink .. shown .. "\27[0m" or shown
  end
  for i, row in ipairs(cells) do
    local patches = {}
    for column, level in ipairs(row) do
      patches[column] = patch(level, size, texts and texts[i][column] or nil)
    end
    lines[i] = "│" .. table.concat(patches) .. "│"
      .. (options.y_ticks and report.label(layout.name_at(options.y_ticks, i, #cells), LONGEST_LABEL) or "")
  end
  for column = 1, options.x_ticks and columns or 0 do
    names[column] = {column = 2 + (column - 1) * size, text = layout.name_at(options.x_ticks, column, columns)}
  end
  add_stairs(lines, names)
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
