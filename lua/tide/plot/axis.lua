-- An axis: where values fall along it, and where its ticks go.

---@class tide.Axis
---@field ticks {at: number, text: string}[]
---@field place fun(value: number): number from 0 to 1

---@param value number
---@param step number the distance to the next tick
---@param largest number the tick furthest from 0
---@return string # with just the digits that tell ticks apart
local function tick_text(value, step, largest)
  local last_digit = math.floor(math.log10(step) + 1e-9)
  if value == 0 then
    return "0"
  elseif largest < 1e7 and largest >= 1e-3 then
    return ("%%.%df"):format(math.max(0, -last_digit)):format(value)
  end
  local digits = math.max(1, math.floor(math.log10(largest) + 1e-9) - last_digit + 1)
  return (("%." .. digits - 1 .. "e"):format(value):gsub("e%+?(%-?)0*(%d)", "e%1%2"))
end

---@param low number
---@param high number
---@param count integer
---@param least number the smallest step
---@return {value: number, text: string}[] # at multiples of 1, 2 or 5 times a power of ten
local function even_ticks(low, high, count, least)
  local rough, ticks = high / count - low / count, {}
  local step = 10 ^ math.floor(math.log10(rough))
  step = math.max(least, step * (rough > 7 * step and 10 or rough > 3 * step and 5 or rough > 1.4 * step and 2 or 1))
  for i = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) do
    ticks[#ticks + 1] = {value = i * step, text = tick_text(i * step, step, math.max(-low, high))}
  end
  return ticks
end

---@param low number
---@param high number
---@param count integer
---@return {value: number, text: string}[]
local function log_ticks(low, high, count)
  local first, last, ticks = math.log10(low), math.log10(high), {}
  local stride = math.ceil((last - first) / count)
  for power = math.floor(first / stride) * stride, last + 1e-9, stride do
    for _, factor in ipairs(2.5 * (last - first) <= count and {1, 2, 5} or {1}) do
      local value = factor * 10 ^ power
      if value >= low * (1 - 1e-9) and value / (1 + 1e-9) <= high then
        ticks[#ticks + 1] = {value = value, text = tick_text(value, value, value)}
      end
    end
  end
  return ticks
end

---@param low number the least value; above `high` if there is none
---@param high number
---@param count integer about how many ticks fit
---@param logarithmic? boolean
---@param whole? boolean the values are integers, so the ticks are too
---@return tide.Axis
return function(low, high, count, logarithmic, whole)
  if low > high then
    low, high = logarithmic and 1 or 0, logarithmic and 10 or 1
  elseif logarithmic then -- below this, doubles run out of digits
    low, high = math.max(low, 1e-290), math.max(high, 1e-290)
  end
  if high / 2 - low / 2 <= math.max(-low, high) * 1e-13 + 1e-300 then -- constant, as far as doubles can tell
    local margin = logarithmic and high / 2 or math.abs(high) > 1e-290 and math.abs(high) / 10 or 1
    low, high = math.max(low - margin, -1.797e308), math.min(high + margin, 1.797e308)
  end
  ---@param value number
  ---@return number # halved, so that a difference cannot overflow
  local function scaled(value)
    return logarithmic and math.log10(value) or value / 2
  end
  local origin, length = scaled(low), scaled(high) - scaled(low)
  local axis = {ticks = {}}
  ---@param value number
  ---@return number
  function axis.place(value)
    return math.min(math.max((scaled(value) - origin) / length, 0), 1)
  end
  local ticks = logarithmic and high / low > 4 and log_ticks(low, high, count) or {}
  for _, tick in ipairs(ticks[2] and ticks or even_ticks(low, high, math.max(count, 3), whole and 1 or 0)) do
    if tick.value > 0 or not logarithmic then
      axis.ticks[#axis.ticks + 1] = {at = axis.place(tick.value), text = tick.text}
    end
  end
  return axis
end
