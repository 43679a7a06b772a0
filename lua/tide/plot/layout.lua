-- Fits data to a picture's resolution, for the terminal and SVG alike. Places run from 0 to 1, rightwards and upwards.
local axis = require "tide.plot.axis"

local layout = {}

---@param value number
---@param logarithmic? boolean
---@return boolean
local function drawable(value, logarithmic)
  return value * 0 == 0 and (value > 0 or not logarithmic)
end

---@param figure tide.Figure
---@param x_ticks integer
---@param y_ticks integer
---@return tide.Axis x
---@return tide.Axis y
function layout.axes(figure, x_ticks, y_ticks)
  local options, left, right, bottom, top, whole = figure.options, math.huge, -math.huge, math.huge, -math.huge, true
  for _, series in ipairs(figure.series) do
    for i, y in ipairs(series.y) do
      local x = series.x and series.x[i] or i
      if drawable(x, options.log_x) then
        left, right, whole = math.min(left, x), math.max(right, x), whole and x % 1 == 0
        if drawable(y, options.log_y) then
          bottom, top = math.min(bottom, y), math.max(top, y)
        end
      end
    end
  end
  local x_axis = axis(left, right, x_ticks, options.log_x, whole)
  if options.x_ticks then
    x_axis.ticks = {}
    for x = math.max(math.ceil(left), 1), math.min(right, #options.x_ticks) do
      table.insert(x_axis.ticks, {at = x_axis.place(x), text = options.x_ticks[x]})
    end
  end
  return x_axis, axis(bottom, top, y_ticks, options.log_y, figure.kind == "histogram")
end

---@param figure tide.Figure
---@param index integer which series
---@param left_out integer
---@return string?
local function legend_of(figure, index, left_out)
  local name = figure.series[index].name or (figure.series[2] or left_out > 0) and "series " .. index or nil
  return name and name .. (left_out > 0 and (" (%d not drawn)"):format(left_out) or "")
end

---A histogram's outline as one line, or a scatter's points as a line each, less those that hide behind another.
---@param figure tide.Figure
---@param index integer
---@param x_axis tide.Axis
---@param y_axis tide.Axis
---@param columns integer
---@return table[][] lines whose points may have a `label`
---@return string? legend
local function unthinned(figure, index, x_axis, y_axis, columns)
  local series, options, lines, taken = figure.series[index], figure.options, {}, {}
  local left_out = series.left_out or 0
  for i, y in ipairs(series.y) do
    local x = series.x and series.x[i] or i
    if drawable(x, options.log_x) and drawable(y, options.log_y) then
      local point = {x_axis.place(x), y_axis.place(y), label = series.labels and series.labels[i]}
      local spot = math.floor(point[1] * columns) * (4 * columns + 1) + math.floor(point[2] * 4 * columns)
      if figure.kind == "histogram" then
        lines[1] = lines[1] or {}
        table.insert(lines[1], point)
      elseif point.label or not taken[spot] then
        lines[#lines + 1], taken[spot] = {point}, true
      end
    else
      left_out = left_out + 1
    end
  end
  return lines, legend_of(figure, index, left_out)
end

---Thins a series to the first, lowest, highest and last point in each column, which draws the same and keeps spikes.
---@param figure tide.Figure
---@param index integer which series
---@param x_axis tide.Axis
---@param y_axis tide.Axis
---@param columns integer
---@return table[][] lines each a list of {x, y}, broken where a value cannot be drawn
---@return string? legend
function layout.lines(figure, index, x_axis, y_axis, columns)
  if figure.kind ~= "curves" then
    return unthinned(figure, index, x_axis, y_axis, columns)
  end
  local series, options, cells, left_out = figure.series[index], figure.options, {}, 0
  for i, y in ipairs(series.y) do
    local x = series.x and series.x[i] or i
    local at = drawable(x, options.log_x) and x_axis.place(x)
    local column = at and math.floor(at * (columns - 1) + 0.5)
    local cell = at and (cells[column] or {})
    if cell and drawable(y, options.log_y) then
      y = y_axis.place(y)
      cell.x, cell.first, cell.last = at, cell.first or y, y
      cell.low, cell.high = math.min(cell.low or y, y), math.max(cell.high or y, y)
    else
      left_out = left_out + 1
    end
    if column then
      cells[column] = cell
    end
  end
  local lines, line = {}, nil
  for column = 0, columns - 1 do
    local cell = cells[column]
    if cell and cell.x then
      if not line then
        line = {}
        lines[#lines + 1] = line
      end
      local previous
      for _, y in ipairs {cell.first, cell.low, cell.high, cell.last} do
        line[#line + 1], previous = y ~= previous and {cell.x, y} or nil, y
      end
    elseif cell then
      line = nil
    end
  end
  return lines, legend_of(figure, index, left_out)
end

---Averages a matrix down to at most `rows` by `columns` cells. A cell with a NaN or an infinity in it is false.
---@param figure tide.Figure
---@param rows integer
---@param columns integer
---@return (number|false)[][] # from 0 to 1
function layout.cells(figure, rows, columns)
  local matrix, cells = assert(figure.matrix), {}
  local height, width = #matrix, #(matrix[1] or {})
  rows, columns = math.min(rows, height), math.min(columns, width)
  for row = 1, rows do
    cells[row] = {}
    for column = 1, columns do
      local sum, count = 0, 0
      for i = math.floor((row - 1) * height / rows) + 1, math.floor(row * height / rows) do
        for j = math.floor((column - 1) * width / columns) + 1, math.floor(column * width / columns) do
          local value, range = matrix[i][j], figure.high / 2 - figure.low / 2
          sum, count = sum + value * 0 + (range > 0 and (value / 2 - figure.low / 2) / range or 0.5), count + 1
        end
      end
      cells[row][column] = sum == sum and math.min(sum / count, 1)
    end
  end
  return cells
end

---@param names string[] of a matrix's rows or columns
---@param cell integer
---@param cells integer how many they are averaged down to
---@return string # that of the first in the cell
function layout.name_at(names, cell, cells)
  return names[math.floor((cell - 1) * #names / cells) + 1]
end

local RISING = {{40, 20, 90}, {50, 95, 145}, {35, 155, 140}, {125, 205, 85}, {250, 230, 60}, not_finite = {220, 40, 40}}
local DIVERGING = {
  {30, 80, 160}, {130, 175, 220}, {247, 247, 247}, {235, 150, 120}, {175, 25, 40}, not_finite = {0, 0, 0},
}

---@param figure tide.Figure
---@param level number|false from 0 to 1, or false for what is not finite
---@return integer red
---@return integer green
---@return integer blue
function layout.shade(figure, level)
  local shades = figure.options.diverging and DIVERGING or RISING
  if not level then
    return shades.not_finite[1], shades.not_finite[2], shades.not_finite[3]
  end
  local at, mixed = 1 + level * (#shades - 1), {}
  for channel, from in ipairs(shades[math.floor(at)]) do
    mixed[channel] = math.floor(from + at % 1 * (shades[math.ceil(at)][channel] - from) + 0.5)
  end
  return mixed[1], mixed[2], mixed[3]
end

---@param figure tide.Figure
---@param level number|false
---@return boolean # whether text on that shade must be white
function layout.is_dark(figure, level)
  local red, green, blue = layout.shade(figure, level)
  return 0.3 * red + 0.59 * green + 0.11 * blue < 128
end

return layout
