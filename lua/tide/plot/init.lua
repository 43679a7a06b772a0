-- tide.plot: curves, points, histograms and heat maps, for the terminal and as SVG.
local check = require "tide.check"
local files = require "tide.files"
local native = require "tide.native"
local outlines_of = require "tide.plot.histogram"
local report = require "tide.report"
local series_of = require "tide.plot.series"
local svg = require "tide.plot.svg"
local terminal = require "tide.plot.terminal"
local util = require "tide.util"

local MOST_CHARACTERS, MOST_ELEMENTS, MOST_BINS = 1000, 2 ^ 24, 1000

---@class tide.FigureOptions
---@field title? string above the figure
---@field x_label? string names the x axis
---@field y_label? string names the y axis
---@field width? integer in characters, from 2 to 1,000; by default 64
---@field height? integer likewise; by default 16, or 32 for a heat map
---@field color? boolean by default on for a terminal, unless NO_COLOR is set

---@class tide.PlotOptions: tide.FigureOptions
---@field log_x? boolean a logarithmic x axis
---@field log_y? boolean likewise for y
---@field x? string for a file, a key, by default "step"; for a sweep, a parameter, by default the first numeric one
---  that varies
---@field y? string|string[] for a file, keys, by default all with "loss" in them; for a sweep, "seconds", the
---  default, "tflops" or "gbps"
---@field x_ticks? any[] names, such as tokens, for x = 1, 2, 3...

---@class tide.ScatterOptions: tide.PlotOptions
---@field labels? any[] a name for each point, through all the series in turn

---@class tide.HistogramOptions: tide.FigureOptions
---@field bins? integer from 1 to 1,000; by default about the square root of the count, at most 64
---@field log_y? boolean a logarithmic axis of counts

---@class tide.HeatmapOptions: tide.FigureOptions
---@field x_ticks? any[] a name for each column, such as its token
---@field y_ticks? any[] likewise for the rows
---@field texts? any[][] what to write in each cell, where there is room
---@field diverging? boolean blue below 0, white at 0 and red above, on one scale for both signs

---@class tide.Figure
---@field kind "curves"|"scatter"|"histogram"|"heatmap"
---@field options table
---@field series? {name: string?, x: number[]?, y: number[], labels: string[]?, left_out: integer?}[] a histogram's is
---  its outline
---@field matrix? number[][]
---@field low? number the matrix's least finite value
---@field high? number
---@field not_finite? boolean whether the matrix has a NaN or an infinity
local Figure = {}
Figure.__index = Figure

---The figure as `print` shows it.
---@return string
function Figure:text()
  local color = self.options.color
  if color == nil then
    color = native.is_terminal(io.stdout) and (os.getenv("NO_COLOR") or "") == "" and os.getenv("TERM") ~= "dumb"
  end
  local title = self.options.title and report.plain(self.options.title) .. "\n" or ""
  return title .. table.concat(terminal[self.matrix and "heatmap" or "curves"](self, color), "\n")
end

---@return string # the figure as an SVG document
function Figure:svg()
  return svg[self.matrix and "heatmap" or "curves"](self)
end

---Writes the figure as SVG.
---@param path string ends in .svg
function Figure:save(path)
  check.that(type(path) == "string" and path:lower():find("%.svg$"), "save", "path", "a name that ends in .svg", path)
  files.replace("save", path, self:svg())
end

check.methods(Figure, "a figure")
Figure.__tostring = Figure.text

---@param declaration string
---@return fun(name: string, options: table?): table # checks and copies them
local function figure_options(declaration)
  local check_types = check.options(declaration)
  return function(name, options)
    local copy = util.merged(check_types(name, options))
    for _, key in ipairs {"width", "height"} do
      check.number(name, key, check.integer(name, key, copy[key] or 2), 2, MOST_CHARACTERS)
    end
    return copy
  end
end

---@param name string the function
---@param argument string
---@param list any
---@param count? integer how many it must have
---@return string[]? # a copy
local function names_of(name, argument, list, count)
  if list == nil then
    return nil
  end
  check.that(type(list) == "table", name, argument, "a list", list)
  check.list(name, argument, list)
  if count and #list ~= count then
    check.fail("%s: %s must have %d entries, got %d", name, argument, count, #list)
  end
  local names = {}
  for i, entry in ipairs(list) do
    check.that(type(entry) == "string" or type(entry) == "number", name, "each of " .. argument, "a string", entry)
    names[i] = tostring(entry)
  end
  return names
end

---@param name string the function
---@param kind string
---@param data any
---@param options table checked
---@return tide.Figure
local function of_series(name, kind, data, options)
  local series, x_label, y_label = series_of(data, options)
  options.x_label, options.y_label = options.x_label or x_label, options.y_label or y_label
  options.x_ticks = names_of(name, "x_ticks", options.x_ticks)
  return setmetatable({kind = kind, options = options, series = series}, Figure)
end

---Draws curves. The figure prints itself, and `figure:save "name.svg"` writes it.
---
---The data is a list of numbers, a tensor, a series `{x = xs, y = ys, name = "..."}`, a list of those or a table of
---them by name, the name of a metrics file with a JSON object on each line, or a run from `tide.bench.sweep`.
---
---Example:
---    print(tide.plot({train = {4, 2.5, 1.9, 1.6}, held_out = {4, 2.7, 2.2, 2.1}}, {title = "loss"}))
---@class tide.plot
---@overload fun(data: any, options?: tide.PlotOptions): tide.Figure
local plot = {}

local check_curves = figure_options "tide.PlotOptions"

---The same as calling `tide.plot`.
---@param data number[]|tide.Tensor|tide.Series|table|string|tide.BenchRun
---@param options? tide.PlotOptions
---@return tide.Figure
function plot.curves(data, options)
  return (of_series("plot", "curves", data, check_curves("plot", options)))
end

local check_scatter = figure_options "tide.ScatterOptions"

---Draws points, with no lines between them. The data is as for `tide.plot`.
---
---Example:
---    print(tide.plot.scatter({x = {1, 4, 2}, y = {3, 2, 1}}, {labels = {"king", "queen", "apple"}}))
---@param data number[]|tide.Tensor|tide.Series|table|string|tide.BenchRun
---@param options? tide.ScatterOptions
---@return tide.Figure
function plot.scatter(data, options)
  local figure, count = of_series("scatter", "scatter", data, check_scatter("scatter", options)), 0
  for _, series in ipairs(figure.series) do
    count = count + #series.y
  end
  local labels, first = names_of("scatter", "labels", figure.options.labels, count), 1
  for _, series in ipairs(labels and figure.series or {}) do
    series.labels, first = table.move(labels or {}, first, first + #series.y - 1, 1, {}), first + #series.y
  end
  return figure
end

local check_histogram = figure_options "tide.HistogramOptions"

---Draws how many values fall in each of some equal bins, which all the series share.
---
---Example:
---    print(tide.plot.histogram(tide.randn {32, 32}, {bins = 16}))
---@param data number[]|tide.Tensor|table a list, a tensor of any shape, or a list or a table by name of those
---@param options? tide.HistogramOptions
---@return tide.Figure
function plot.histogram(data, options)
  options = check_histogram("histogram", options)
  check.number("histogram", "bins", check.integer("histogram", "bins", options.bins or 1), 1, MOST_BINS)
  return setmetatable({kind = "histogram", options = options, series = outlines_of(data, options)}, Figure)
end

local check_heatmap = figure_options "tide.HeatmapOptions"

---Draws a matrix as shades, with its first row on top. A large one is averaged down to fit.
---
---Example:
---    print(tide.plot.heatmap(tide.randn({8, 16}):softmax()))
---@param matrix tide.Tensor|number[][] [rows,columns], with at most 2^24 elements
---@param options? tide.HeatmapOptions
---@return tide.Figure
function plot.heatmap(matrix, options)
  local figure = {kind = "heatmap", options = check_heatmap("heatmap", options), low = math.huge, high = -math.huge}
  local x = type(matrix) == "table" and native.from_table(matrix, "f64", "cpu") or matrix
  check.that(native.is_tensor(x) and x:rank() == 2 and x:numel() <= MOST_ELEMENTS, "heatmap", "matrix",
    "a tensor or a list of lists, [rows,columns], with at most 2^24 elements", x)
  figure.matrix = native.kernels.clone(x, "f64", "cpu"):totable()
  for _, row in ipairs(figure.matrix) do
    for _, value in ipairs(row) do
      if value * 0 == 0 then
        figure.low, figure.high = math.min(figure.low, value), math.max(figure.high, value)
      else
        figure.not_finite = true
      end
    end
  end
  local given, texts = figure.options, {}
  if given.diverging and figure.low <= figure.high then
    figure.high = math.max(-figure.low, figure.high)
    figure.low = 0 - figure.high
  end
  given.x_ticks = names_of("heatmap", "x_ticks", given.x_ticks, x:size(2))
  given.y_ticks = names_of("heatmap", "y_ticks", given.y_ticks, #x)
  check.that(not given.texts or #given.texts == #x, "heatmap", "texts", "a list for each row", given.texts)
  for row = 1, given.texts and #x or 0 do
    texts[row] = names_of("heatmap", "a row of texts", given.texts[row] or false, x:size(2))
  end
  given.texts = given.texts and texts
  return setmetatable(figure, Figure)
end

return setmetatable(plot --[[@as table]], {
  __call = function(_, data, options)
    return plot.curves(data, options)
  end,
})
