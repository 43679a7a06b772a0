-- Attributes and items. The only methods are those listed here, and none changes its value.
local builtins = require "tide.template.builtins"
local limits = require "tide.template.limits"
local native = require "tide.native"
local printing = require "tide.template.printing"
local strings = require "tide.template.strings"
local values = require "tide.template.values"

local methods = {}

local integer, optional, text_of = values.integer, values.optional_string, values.string

---@param text string
---@param affixes tide.TemplateValue a string, or a tuple of them
---@param at_end? boolean
---@return boolean
local function has_affix(text, affixes, at_end)
  for _, affix in ipairs(values.kind(affixes) == "tuple" and affixes.items or {affixes}) do
    limits.reserve(#text_of(affix))
    if affix == (at_end and text:sub(math.max(#text - #affix, 0) + 1) or text:sub(1, #affix)) then
      return true
    end
  end
  return false
end

---@param text string
---@param category string a pattern
---@return boolean # whether it has characters, all of that category
local function is_all(text, category)
  for _, character in ipairs(strings.characters(text)) do
    limits.spend(16)
    if not native.describe_character(character).category:find(category) then
      return false
    end
  end
  return text ~= ""
end

---@type tide.TemplateBuiltin
local function format(text, arguments, named)
  local parts, used, at = {}, 0, 1
  limits.spend(4 * #text)
  while at <= #text do
    local field = text:match("^{([%w_]*)}", at)
    local piece = field and "{" .. field .. "}" or text:match("^{{", at) or text:match("^}}", at)
      or text:match("^[^{}]+", at) or limits.fail("format takes only fields such as {}, {0} and {name}")
    at, used = at + #piece, used + (field == "" and 1 or 0)
    local value = piece:match("^[{}]") or piece
    if field then
      local place = field == "" and used or field:find("^%d+$") and field + 1
      value = (place and arguments or named.fields)[place or field]
    end
    parts[#parts + 1] = value ~= nil and printing.str(value) or limits.fail("format lacks the field %.60s", piece)
  end
  return limits.join(parts)
end

local STRING = builtins.declare {
  ["strip(chars)"] = function(text, chars) return strings.strip(text, optional(chars), "both") end,
  ["lstrip(chars)"] = function(text, chars) return strings.strip(text, optional(chars), "left") end,
  ["rstrip(chars)"] = function(text, chars) return strings.strip(text, optional(chars), "right") end,
  ["split(sep, maxsplit)"] = function(text, separator, most)
    return values.list(strings.split(text, optional(separator), integer(most)))
  end,
  ["rsplit(sep, maxsplit)"] = function(text, separator, most)
    return values.list(strings.split(text, optional(separator), integer(most), true))
  end,
  ["partition(sep!)"] = function(text, separator)
    local parts = strings.split(text, text_of(separator), 1)
    return values.list({parts[1], parts[2] and separator or "", parts[2] or ""}, "tuple")
  end,
  splitlines = function(text) return values.list(strings.lines(text)) end,
  ["replace(old!, new!, count)"] = function(text, old, new, most)
    return strings.replace(text, text_of(old), text_of(new), integer(most))
  end,
  ["startswith(prefix!)"] = has_affix,
  ["endswith(suffix!)"] = function(text, suffix) return has_affix(text, suffix, true) end,
  ["removeprefix(prefix!)"] = function(text, prefix)
    limits.reserve(#text)
    return has_affix(text, text_of(prefix)) and text:sub(#prefix + 1) or text
  end,
  ["removesuffix(suffix!)"] = function(text, suffix)
    limits.reserve(#text)
    return has_affix(text, text_of(suffix), true) and text:sub(1, #text - #suffix) or text
  end,
  ["find(sub!)"] = function(text, part)
    local found = strings.find(text, text_of(part))
    return found and strings.length(text:sub(1, found - 1)) or -1
  end,
  ["rfind(sub!)"] = function(text, part)
    local parts = strings.split(text, text_of(part), 1, true)
    return parts[2] and strings.length(parts[1]) or -1
  end,
  ["count(sub!)"] = function(text, part) return #strings.split(text, text_of(part)) - 1 end,
  ["join(items!)"] = function(separator, items)
    local parts = {}
    for i, item in ipairs(values.items(items)) do
      parts[i] = text_of(item)
    end
    return limits.join(parts, separator)
  end,
  ["format(...)"] = format,
  upper = function(text) return strings.to_case(text, "upper") end,
  lower = function(text) return strings.to_case(text, "lower") end,
  capitalize = strings.capitalize,
  title = function(text) return strings.title(text, function(character) return is_all(character, "L[ult]") end) end,
  isdigit = function(text) return is_all(text, "Nd") end,
  isalpha = function(text) return is_all(text, "L") end,
  isalnum = function(text) return is_all(text, "[LN]") end,
  isspace = function(text) return text ~= "" and strings.skip(text, 1) > #text end,
}

local DICT = builtins.declare {
  items = function(dict) return values.list(values.pairs(dict)) end,
  keys = function(dict) return values.list(dict.items) end,
  values = function(dict)
    local all = {}
    for i, key in ipairs(dict.items) do
      all[i] = dict.fields[values.key(key)]
    end
    return values.list(all)
  end,
  ["get(key!, default)"] = function(dict, key, default)
    if values.contains(dict, key) then
      return values.item(dict, key)
    end
    return default == nil and values.NONE or default
  end,
  copy = function(dict) return dict end,
}

local SEQUENCE = builtins.declare {
  ["index(value!)"] = function(list, wanted)
    for i, item in ipairs(list.items) do
      if values.equal(item, wanted) then
        return i - 1
      end
    end
    limits.fail("index does not find the value")
  end,
  ["count(value!)"] = function(list, wanted)
    local count = 0
    for _, item in ipairs(list.items) do
      count = count + (values.equal(item, wanted) and 1 or 0)
    end
    return count
  end,
}

local LOOP = builtins.declare {
  ["cycle(...)"] = function(loop, choices)
    local _ = #choices == 0 and limits.fail("cycle needs arguments")
    return choices[loop.fields.index0 % #choices + 1]
  end,
}

local BY_KIND = {string = STRING, dict = DICT, list = SEQUENCE, tuple = SEQUENCE, loop = LOOP}

---@param value tide.TemplateValue
---@param key tide.TemplateValue
---@param as_attribute? boolean a method then comes before an item of the same name, as in Jinja
---@return tide.TemplateValue
function methods.look_up(value, key, as_attribute)
  local kind = values.kind(value)
  if kind == "undefined" then
    values.refuse("", value)
  end
  local item, method = values.item(value, key), BY_KIND[kind] and BY_KIND[kind][key]
  if method and (as_attribute or item == nil) then
    return {kind = "function", call = function(arguments, named) return method(value, arguments, named) end}
  elseif item ~= nil then
    return item
  end
  limits.spend(8)
  return values.undefined(("the %s's %.60s"):format(kind, type(key) == "string" and key or "item"))
end

return methods
