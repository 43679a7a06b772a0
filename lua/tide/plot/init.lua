-- tide.plot: curves and heat maps, for the terminal and as SVG.
local check = require "tide.check"
local files = require "tide.files"
local native = require "tide.native"
local report = require "tide.report"
local series_of = require "tide.plot.series"
local svg = require "tide.plot.svg"
local terminal = require "tide.plot.terminal"
local util = require "tide.util"

local MOST_CHARACTERS, MOST_ELEMENTS = 1000, 2 ^ 24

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

---@class tide.Figure
---@field kind "curves"|"heatmap"
---@field options tide.PlotOptions
---@field series? {name: string?, x: number[]?, y: number[]}[]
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
  return title .. table.concat(terminal[self.kind](self, color), "\n")
end

---@return string # the figure as an SVG document
function Figure:svg()
  return svg[self.kind](self)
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
---@return fun(name: string, options: table?): tide.PlotOptions # checks and copies them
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
  options = check_curves("plot", options)
  local series, x_label, y_label = series_of(data, options)
  options.x_label, options.y_label = options.x_label or x_label, options.y_label or y_label
  return setmetatable({kind = "curves", options = options, series = series}, Figure)
end

local check_heatmap = figure_options "tide.FigureOptions"

---Draws a matrix as shades, with its first row on top. A large one is averaged down to fit.
---
---Example:
---    print(tide.plot.heatmap(tide.randn({8, 16}):softmax()))
---@param matrix tide.Tensor|number[][] [rows,columns], with at most 2^24 elements
---@param options? tide.FigureOptions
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
  return setmetatable(figure, Figure)
end

return setmetatable(plot --[[@as table]], {
  __call = function(_, data, options)
    return plot.curves(data, options)
  end,
})
