-- Values as Python writes them: with str, repr and json.dumps.
local limits = require "tide.template.limits"
local native = require "tide.native"
local strings = require "tide.template.strings"
local values = require "tide.template.values"

local printing = {}

local PYTHON_WORDS = {[true] = "True", [false] = "False", [values.NONE] = "None"}
local JSON_WORDS = {
  True = "true", False = "false", None = "null", nan = "NaN", inf = "Infinity", ["-inf"] = "-Infinity",
}
local PYTHON_ESCAPES = {["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t"}
local JSON_ESCAPES = {
  ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t", ["\b"] = "\\b", ["\f"] = "\\f",
}

---@param number number
---@return string # the shortest that reads back the same
local function float_text(number)
  if number * 0 ~= 0 then
    return tostring(number)
  end
  limits.spend(200)
  local decimals = 0
  while tonumber(("%." .. decimals .. "e"):format(number)) ~= number do
    decimals = decimals + 1
  end
  local scientific = ("%." .. decimals .. "e"):format(number)
  local exponent = tonumber(scientific:match("e(.*)"))
  return (exponent < -4 or exponent > 15) and scientific
    or ("%." .. math.max(decimals - exponent, 1) .. "f"):format(number)
end

---@param value tide.TemplateValue
---@return string? # if it is none, a boolean or a number
local function scalar_text(value)
  limits.spend(8)
  if type(value) == "number" then
    return ("%.0f"):format(value == 0 and 0 or value)
  end
  return PYTHON_WORDS[value] or values.kind(value) == "float" and (value.digits or float_text(value.number)) or nil
end

---@param text string
---@param pattern string
---@param escape fun(character: string): string?
---@return string
local function escaped(text, pattern, escape)
  limits.spend(#text / 2)
  local bytes = #text
  return (text:gsub(pattern, function(character)
    local replacement = escape(character)
    bytes = bytes + #(replacement or character) - #character
    limits.spend(16)
    return bytes <= limits.MAX_TEXT_BYTES and replacement or limits.reserve(replacement and bytes or 0)
  end))
end

---@param text string
---@return string
local function python_literal(text)
  local quote = text:find("'", 1, true) and not text:find('"', 1, true) and '"' or "'"
  return quote .. escaped(text, "[%z\1-\31\\\127\192-\255" .. quote .. "][\128-\191]*", function(character)
    local about = native.describe_character(character)
    local format = about.point < 0x100 and "\\x%02x" or about.point < 0x10000 and "\\u%04x" or "\\U%08x"
    return PYTHON_ESCAPES[character] or character == quote and "\\" .. quote
      or about.category:find("^[CZ]") and format:format(about.point) or nil
  end) .. quote
end

---@param value tide.TemplateValue
---@return string
function printing.repr(value)
  local kind, parts = values.kind(value), {}
  if kind == "string" then
    return python_literal(value)
  elseif kind ~= "list" and kind ~= "tuple" and kind ~= "dict" then
    return scalar_text(value) or kind == "undefined" and "Undefined" or "<" .. kind .. ">"
  end
  limits.enter()
  for i, item in ipairs(value.items) do
    parts[i] = printing.repr(item) .. (value.fields and ": " .. printing.repr(value.fields[values.key(item)]) or "")
  end
  local format = kind == "list" and "[%s]" or kind == "dict" and "{%s}" or #parts == 1 and "(%s,)" or "(%s)"
  return limits.leave(format:format(limits.join(parts, ", ")))
end

---@param value tide.TemplateValue
---@return string
function printing.str(value)
  return type(value) == "string" and value or values.kind(value) == "undefined" and "" or printing.repr(value)
end

---@param character string
---@return string
local function json_escape(character)
  local point = native.describe_character(character).point
  return JSON_ESCAPES[character] or point < 0x10000 and ("\\u%04x"):format(point)
    or ("\\u%04x\\u%04x"):format(0xD7C0 + math.floor(point / 0x400), 0xDC00 + point % 0x400)
end

---@param value tide.TemplateValue
---@param style {ascii: boolean, indent: string?, comma: string, colon: string, sorted: boolean}
---@param margin string what starts a line at this depth
---@return string
function printing.json(value, style, margin)
  local kind, parts = values.kind(value), {}
  if kind == "string" then
    local text = escaped(value, '[%z\1-\31"\\]', json_escape)
    return '"' .. (style.ascii and escaped(escaped(text, strings.NOT_ASCII, json_escape), "\127", json_escape) or text)
      .. '"'
  elseif kind ~= "list" and kind ~= "tuple" and kind ~= "dict" then
    local text = scalar_text(value) or values.refuse("%s cannot be written as JSON", value)
    return JSON_WORDS[text] or text
  end
  limits.enter()
  local inner = style.indent and limits.join {margin, style.indent} or ""
  local items = kind == "dict" and style.sorted and values.sorted(value.items, value.items) or value.items
  for i, item in ipairs(items) do
    parts[i] = not value.fields and printing.json(item, style, inner) or limits.join {
      printing.json(type(item) == "string" and item or printing.json(item, style, ""), style, ""), style.colon,
      printing.json(value.fields[values.key(item)], style, inner),
    }
  end
  local body = parts[1] and limits.join {inner, limits.join(parts, style.comma .. inner), style.indent and margin or ""}
  return limits.leave((value.fields and "{%s}" or "[%s]"):format(body or ""))
end

---Python's `%`, for %s, %r, %d and %.2f.
---@param format string
---@param arguments tide.TemplateValue[]
---@return string
function printing.interpolate(format, arguments)
  local used, parts = 0, {}
  limits.spend(4 * #format)
  for text, percent, decimals, letter in format:gmatch("([^%%]*)(%%?)([%d.]*)(.?)") do
    local code = percent .. decimals .. letter
    parts[#parts + 1] = code == "%%" and text .. "%" or text
    if code ~= "" and code ~= "%%" then
      used = used + 1
      local value = arguments[used]
      if value == nil then
        limits.fail("the format needs more arguments")
      end
      parts[#parts + 1] = code == "%s" and printing.str(value) or code == "%r" and printing.repr(value)
        or (code:find("^%%%d?%d?d$") or code:find("^%%%.%d?%df$")) and values.number(value)
        and code:format(values.number(value)) or limits.fail("the format '%.20s' is not supported here", code)
    end
  end
  return used == #arguments and limits.join(parts) or limits.fail("the format leaves arguments unused")
end

return printing
