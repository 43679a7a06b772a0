-- Draws figures as SVG.
local layout = require "tide.plot.layout"
local report = require "tide.report"

local svg = {}

local LEFT, TOP, WIDTH, HEIGHT, RIGHT, BOTTOM = 90, 40, 600, 360, 40, 56 -- the frame and its margins, in pixels
local LEGEND_LINE, MOST_CELLS, MOST_MARKED = 18, 200, 40
local LONGEST_LABEL, LINE, LETTER = 16, 12, 7 -- in letters; a line's height and a letter's width, in pixels
local KEEP_SPACES = ' xml:space="preserve"'
local COLORS = {"#2166ac", "#d6452b", "#2b9348", "#8e44ad", "#0fa3b1", "#d99000", "#6b6b6b", "#d14d98"}
local ENTITIES = {["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;"}

---@param x number
---@param y number
---@param anchor string
---@param text? string
---@param attributes? string
---@return string
local function label(x, y, anchor, text, attributes)
  if not text then
    return ""
  end
  text = report.plain(text):gsub("\239\191[\190\191]", "?") -- XML allows neither those nor broken UTF-8
  text = report.utf8(text):gsub('[&<>"]', ENTITIES)
  return ('<text x="%.1f" y="%.1f" text-anchor="%s"%s>%s</text>'):format(x, y, anchor, attributes or "", text)
end

---@param x number
---@param y number
---@param width number
---@param height number
---@param fill string
---@return string
local function box(x, y, width, height, fill)
  return ('<rect x="%.2f" y="%.2f" width="%.2f" height="%.2f" fill="%s"/>'):format(x, y, width, height, fill)
end

---@param names? string[]
---@return number # the pixels that the longest takes
local function length_of(names)
  local longest = 0
  for _, name in ipairs(names or {}) do
    longest = math.max(longest, (select(2, report.label(name, LONGEST_LABEL))))
  end
  return longest * LETTER
end

---Writes the user's names along an axis, but for those that would overlap.
---@param parts string[]
---@param ticks {at: number, text: string}[] from the left, or from the top
---@param side "x"|"y"
local function add_names(parts, ticks, side)
  local last = -math.huge
  for _, tick in ipairs(ticks) do
    local at, text = tick.at * (side == "x" and WIDTH or HEIGHT), report.label(tick.text, LONGEST_LABEL)
    if at >= last + LINE then
      parts[#parts + 1], last = side == "y" and label(LEFT - 6, TOP + at + 4, "end", text, KEEP_SPACES)
        or label(-TOP - HEIGHT - 6, LEFT + at + 4, "end", text, KEEP_SPACES .. ' transform="rotate(-90)"'), at
    end
  end
end

---@param figure tide.Figure
---@return number # how far the names of the x axis push down what is below them
local function lowered(figure)
  return math.max(length_of(figure.options.x_ticks) - LINE, 0)
end

---@param figure tide.Figure
---@param parts string[]
---@param legend_lines integer
---@return string
local function document(figure, parts, legend_lines)
  local options, bottom = figure.options, TOP + HEIGHT + lowered(figure)
  local left = math.min(LEFT - 32 - length_of(options.y_ticks), 0)
  local width, height = LEFT + WIDTH + RIGHT - left, bottom + BOTTOM + LEGEND_LINE * legend_lines
  return table.concat({
    ('<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="%d 0 %d %d" font-family="sans-serif"'
      .. ' font-size="12">'):format(width, height, left, width, height),
    box(left, 0, width, height, "white"),
    table.concat(parts, "\n"),
    ('<rect x="%d" y="%d" width="%d" height="%d" fill="none" stroke="#444"/>'):format(LEFT, TOP, WIDTH, HEIGHT),
    label(LEFT + WIDTH / 2, TOP - 14, "middle", options.title, ' font-size="15"'),
    label(LEFT + WIDTH / 2, bottom + 38, "middle", options.x_label),
    label(-TOP - HEIGHT / 2, left + 20, "middle", options.y_label, ' transform="rotate(-90)"'),
    "</svg>\n",
  }, "\n")
end

---@param figure tide.Figure
---@return string
function svg.curves(figure)
  local x_axis, y_axis = layout.axes(figure, 7, 6)
  local parts, legend_lines = {}, 0
  add_names(parts, figure.options.x_ticks and x_axis.ticks or {}, "x")
  for _, tick in ipairs(figure.options.x_ticks and {} or x_axis.ticks) do
    local x = LEFT + tick.at * WIDTH
    parts[#parts + 1] = box(x - 0.5, TOP, 1, HEIGHT, "#e4e4e4") .. label(x, TOP + HEIGHT + 18, "middle", tick.text)
  end
  for _, tick in ipairs(y_axis.ticks) do
    local y = TOP + (1 - tick.at) * HEIGHT
    parts[#parts + 1] = box(LEFT, y - 0.5, WIDTH, 1, "#e4e4e4") .. label(LEFT - 6, y + 4, "end", tick.text)
  end
  for index, series in ipairs(figure.series) do
    local color = COLORS[(index - 1) % #COLORS + 1]
    local lines, name = layout.lines(figure, index, x_axis, y_axis, WIDTH)
    for _, line in ipairs(lines) do
      local points = {}
      for i, point in ipairs(line) do
        local x, y = LEFT + point[1] * WIDTH, TOP + (1 - point[2]) * HEIGHT
        points[i] = ("%.1f,%.1f"):format(x, y)
        if #line == 1 or figure.kind == "curves" and #series.y <= MOST_MARKED then
          parts[#parts + 1] = ('<circle cx="%.1f" cy="%.1f" r="3" fill="%s"/>'):format(x, y, color)
        end
        parts[#parts + 1] = point.label and label(x + (point[1] > 0.8 and -6 or 6), y + 4,
          point[1] > 0.8 and "end" or "start", report.label(point.label, LONGEST_LABEL), KEEP_SPACES)
      end
      if figure.kind ~= "scatter" then
        parts[#parts + 1] = ('<polyline fill="%s" stroke="%s" stroke-width="1.5" stroke-linejoin="round" points="%s"/>')
          :format(figure.kind == "histogram" and color .. '" fill-opacity="0.35' or "none", color,
            table.concat(points, " "))
      end
    end
    if name then
      local y = TOP + HEIGHT + lowered(figure) + BOTTOM + LEGEND_LINE * legend_lines
      parts[#parts + 1], legend_lines = box(LEFT, y, 20, 3, color) .. label(LEFT + 28, y + 6, "start", name),
        legend_lines + 1
    end
  end
  return document(figure, parts, legend_lines)
end

---@param figure tide.Figure
---@return string
function svg.heatmap(figure)
  local cells, parts, options = layout.cells(figure, MOST_CELLS, MOST_CELLS), {}, figure.options
  local y = TOP + HEIGHT + lowered(figure) + BOTTOM - 6
  ---@param level number|false
  ---@return string
  local function fill(level)
    return ("#%02x%02x%02x"):format(layout.shade(figure, level))
  end
  parts[1] = '<g shape-rendering="crispEdges">'
  for i, row in ipairs(cells) do
    local width, height = WIDTH / #row, HEIGHT / #cells
    for j, level in ipairs(row) do
      parts[#parts + 1] = box(LEFT + (j - 1) * width, TOP + (i - 1) * height, width, height, fill(level))
      if options.texts and height >= LINE and width >= 3 * LETTER then
        local ink = layout.is_dark(figure, level) and ' fill="white"' or ""
        parts[#parts + 1] = label(LEFT + (j - 0.5) * width, TOP + (i - 0.5) * height + 4, "middle",
          report.label(options.texts[i][j], math.floor(width / LETTER)), KEEP_SPACES .. ink)
      end
    end
  end
  for step = 0, figure.low <= figure.high and 49 or -1 do
    parts[#parts + 1] = box(LEFT + 4 * step, y, 4, 12, fill(step / 49))
  end
  parts[#parts + 1] = "</g>"
  if figure.low <= figure.high then
    parts[#parts + 1] = label(LEFT - 6, y + 10, "end", ("%.4g"):format(figure.low))
      .. label(LEFT + 206, y + 10, "start", ("%.4g"):format(figure.high))
  end
  if figure.not_finite then
    parts[#parts + 1] = box(LEFT + 320, y, 12, 12, fill(false)) .. label(LEFT + 338, y + 10, "start", "not finite")
  end
  if cells[1] and cells[1][1] ~= nil then
    parts[#parts + 1] = not options.y_ticks and label(LEFT - 6, TOP + 10, "end", "1")
      .. label(LEFT - 6, TOP + HEIGHT, "end", tostring(#figure.matrix)) or nil
    parts[#parts + 1] = not options.x_ticks and label(LEFT, TOP + HEIGHT + 18, "start", "1")
      .. label(LEFT + WIDTH, TOP + HEIGHT + 18, "end", tostring(#figure.matrix[1])) or nil
  end
  for _, side in ipairs {"x", "y"} do
    local names, ticks = options[side .. "_ticks"] or {}, {}
    for i, name in ipairs(names) do
      ticks[i] = {at = (i - 0.5) / #names, text = name}
    end
    add_names(parts, ticks, side)
  end
  return document(figure, parts, 1)
end

return svg
