-- The 8-bit floats by their definitions: a list of every value, and a search for the nearest.
local float8 = {}

local FORMATS = {f8e4m3 = {fraction = 3, bias = 7, last = 126}, f8e5m2 = {fraction = 2, bias = 15, last = 123}}

local function magnitude(format, code)
  local steps = 2 ^ format.fraction
  local exponent, fraction = math.floor(code / steps), code % steps / steps
  return exponent == 0 and fraction * 2 ^ (1 - format.bias) or (1 + fraction) * 2 ^ (exponent - format.bias)
end

function float8.value(dtype, code)
  local format, size, sign = FORMATS[dtype], code % 128, code < 128 and 1 or -1
  if size > format.last then
    return size == 124 and sign * math.huge or 0 / 0
  end
  return sign * magnitude(format, size)
end

function float8.round(dtype, x)
  if x ~= x then
    return x
  end
  local format, size, code = FORMATS[dtype], math.abs(x), 0
  while code < (dtype == "f8e5m2" and 124 or format.last) do
    local middle = (magnitude(format, code) + magnitude(format, code + 1)) / 2
    if size < middle or size == middle and code % 2 == 0 then
      break
    end
    code = code + 1
  end
  return float8.value(dtype, (x < 0 or 1 / x < 0) and code + 128 or code)
end

-- The rounded values and the scale, of a list of finite numbers.
function float8.quantize(dtype, values)
  local most, step = float8.value(dtype, FORMATS[dtype].last), dtype == "f8e4m3" and 2 or 16
  local scale, rounded = 2 ^ -124, {}
  for _, value in ipairs(values) do
    while math.abs(value) > most * scale do
      scale = scale * step
    end
  end
  for i, value in ipairs(values) do
    rounded[i] = float8.round(dtype, value / scale)
  end
  return rounded, scale
end

return float8
