-- Counts values in equal bins, and gives each histogram as the series that outlines it.
local check = require "tide.check"
local native = require "tide.native"
local series_of = require "tide.plot.series"

local USUAL_BINS, MOST_ELEMENTS = 64, 2 ^ 24
local LOG_FLOOR = 0.5 -- where an empty bin lies on a logarithmic axis

---@param value any
---@return any # a tensor in one dimension, and anything else as it is
local function flat(value)
  if not native.is_tensor(value) then
    return value
  end
  check.that(value:numel() <= MOST_ELEMENTS, "histogram", "a tensor", "of at most 2^24 elements", value)
  return native.kernels.reshape(value, {value:numel()})
end

---@param data any
---@param options tide.HistogramOptions
---@return {name: string?, x: number[], y: number[], left_out: integer}[]
return function(data, options)
  check.that(type(data) == "table" or native.is_tensor(data), "histogram", "data", "a list or a tensor", data)
  local given = type(data) == "table" and {} or flat(data)
  for key, value in pairs(type(data) == "table" and data or {}) do
    given[key] = flat(value)
  end
  local list, low, high, most = series_of(given, {}), math.huge, -math.huge, 1
  for _, series in ipairs(list) do
    most = math.max(most, #series.y)
    for _, value in ipairs(series.y) do
      if value * 0 == 0 then
        low, high = math.min(low, value), math.max(high, value)
      end
    end
  end
  local bins = high / 2 > low / 2 and (options.bins or math.min(math.ceil(math.sqrt(most)), USUAL_BINS)) or 1
  if high / 2 == low / 2 then
    local margin = math.max(math.abs(low) / 1e6, 0.5)
    low, high = math.max(low - margin, -1.797e308), math.min(high + margin, 1.797e308)
  end
  local floor, outlines = options.log_y and LOG_FLOOR or 0, {}
  for i, series in ipairs(list) do
    local counts, outline = {}, {name = series.name, x = {}, y = {}, left_out = 0}
    for _, value in ipairs(series.y) do
      if value * 0 == 0 then -- halved, so that a difference cannot overflow
        local bin = math.min(math.floor((value / 2 - low / 2) / (high / 2 - low / 2) * bins) + 1, bins)
        counts[bin] = (counts[bin] or 0) + 1
      else
        outline.left_out = outline.left_out + 1
      end
    end
    for edge = 0, next(counts) and bins or -1 do
      local x = low * (1 - edge / bins) + high * (edge / bins)
      outline.x[2 * edge + 1], outline.y[2 * edge + 1] = x, counts[edge] or floor
      outline.x[2 * edge + 2], outline.y[2 * edge + 2] = x, counts[edge + 1] or floor
    end
    outlines[i] = outline
  end
  return outlines
end
