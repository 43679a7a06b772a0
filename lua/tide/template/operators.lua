-- Python's binary operators, by their symbols.
local limits = require "tide.template.limits"
local printing = require "tide.template.printing"
local values = require "tide.template.values"

---@alias tide.TemplateOperator fun(a: tide.TemplateValue, b: tide.TemplateValue): tide.TemplateValue

---@param symbol string
---@param compute fun(x: number, y: number): number
---@return tide.TemplateOperator
local function on_numbers(symbol, compute)
  local problem, divides = "'" .. symbol:gsub("%%", "%%%%") .. "' cannot take %s here", symbol:find("[/%%]")
  return function(a, b)
    local x, y = values.number(a), values.number(b)
    if not (x and y) then
      values.refuse(problem, (x or values.kind(b) == "undefined" or type(a) == "string") and b or a)
    elseif divides and y == 0 then
      limits.fail("division by zero")
    end
    local result = compute(x --[[@as number]], y --[[@as number]])
    if symbol == "/" or type(a) == "table" or type(b) == "table" or symbol == "**" and y < 0 then
      return values.float(result)
    end
    return math.abs(result) <= 2 ^ 53 and result or limits.fail("an integer is too large")
  end
end

local add, multiply = on_numbers("+", function(x, y) return x + y end), on_numbers("*", function(x, y) return x * y end)
local modulo = on_numbers("%", function(x, y) return x % y end)

---@param value tide.TemplateValue
---@return boolean
local function is_sequence(value)
  return values.kind(value) == "list" or values.kind(value) == "tuple"
end

---@param a string
---@param b string
---@return string
local function joined(a, b)
  limits.reserve(#a + #b)
  return a .. b
end

---@param value tide.TemplateValue a string or a sequence
---@param times integer
---@return tide.TemplateValue
local function repeated(value, times)
  if type(value) == "string" then
    limits.reserve(#value * math.max(times, 0))
    return value == "" and "" or value:rep(math.max(times, 0))
  end
  local items, count = {}, #value.items * math.max(times, 0)
  limits.reserve_items(count)
  for i = 1, count do
    items[i] = value.items[(i - 1) % #value.items + 1]
  end
  return values.list(items, value.kind)
end

---@type table<string, tide.TemplateOperator>
return {
  ["+"] = function(a, b)
    if type(a) == "string" and type(b) == "string" then
      return joined(a, b)
    elseif is_sequence(a) and values.kind(b) == a.kind then
      local items = table.move(a.items, 1, #a.items, 1, {})
      return values.list(table.move(b.items, 1, #b.items, #items + 1, items), a.kind)
    end
    return add(a, b)
  end,
  ["*"] = function(a, b)
    if type(a) == "number" then
      a, b = b, a
    end
    return (type(a) == "string" or is_sequence(a)) and type(b) == "number" and repeated(a, b) or multiply(a, b)
  end,
  ["%"] = function(a, b)
    return type(a) == "string" and printing.interpolate(a, values.kind(b) == "tuple" and b.items or {b}) or modulo(a, b)
  end,
  ["-"] = on_numbers("-", function(x, y) return x - y end),
  ["/"] = on_numbers("/", function(x, y) return x / y end),
  ["//"] = on_numbers("//", function(x, y) return math.floor(x / y) end),
  ["**"] = on_numbers("**", math.pow),
  ["~"] = function(a, b) return joined(printing.str(a), printing.str(b)) end,
  ["=="] = values.equal,
  ["!="] = function(a, b) return not values.equal(a, b) end,
  ["<"] = values.less,
  [">"] = function(a, b) return values.less(b, a) end,
  ["<="] = function(a, b) return values.less(a, b) or values.equal(a, b) end,
  [">="] = function(a, b) return values.less(b, a) or values.equal(a, b) end,
  ["in"] = function(a, b) return values.contains(b, a) end,
  ["not in"] = function(a, b) return not values.contains(b, a) end,
}
