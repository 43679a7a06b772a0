-- Jinja's filters, tests and global functions, with those that transformers adds.
local builtins = require "tide.template.builtins"
local limits = require "tide.template.limits"
local methods = require "tide.template.methods"
local operators = require "tide.template.operators"
local printing = require "tide.template.printing"
local strings = require "tide.template.strings"
local values = require "tide.template.values"

local MAX_RANGE, MAX_DATE_BYTES = 100000, 256 -- the first as in Jinja's sandbox

local kind, str, truth, integer = values.kind, printing.str, values.truth, values.integer
local filters, tests ---@type table<string, tide.TemplateBuiltin>, table<string, tide.TemplateBuiltin>

---@param among table<string, tide.TemplateBuiltin>
---@param name tide.TemplateValue
---@return tide.TemplateBuiltin
local function find(among, name)
  return among[name] or limits.fail("the %s '%.60s' is not supported", among == tests and "test" or "filter", str(name))
end

---@param kinds string
---@return fun(value: tide.TemplateValue): boolean
local function is_one_of(kinds)
  return function(value) return kinds:find(kind(value), 1, true) ~= nil end
end

tests = builtins.declare {
  defined = function(value) return kind(value) ~= "undefined" end,
  undefined = is_one_of "undefined", none = is_one_of "none", boolean = is_one_of "boolean",
  string = is_one_of "string", integer = is_one_of "integer", float = is_one_of "float", mapping = is_one_of "dict",
  number = is_one_of "integer float boolean", callable = is_one_of "function undefined",
  sequence = is_one_of "string list tuple dict undefined",
  iterable = is_one_of "string list tuple dict undefined generator",
  ["true"] = function(value) return value == true end,
  ["false"] = function(value) return value == false end,
  odd = function(value) return values.equal(operators["%"](value, 2), 1) end,
  even = function(value) return values.equal(operators["%"](value, 2), 0) end,
  ["divisibleby(num!)"] = function(value, by) return values.equal(operators["%"](value, by), 0) end,
  ["sameas(other!)"] = rawequal, ["in(seq!)"] = operators["in"],
  ["eq|equalto|==(other!)"] = operators["=="], ["ne|!=(other!)"] = operators["!="],
  ["lt|lessthan|<(other!)"] = operators["<"], ["le|<=(other!)"] = operators["<="],
  ["gt|greaterthan|>(other!)"] = operators[">"], ["ge|>=(other!)"] = operators[">="],
}

---@param value tide.TemplateValue
---@param path? tide.TemplateValue such as "function.name"; with none, the value itself
---@return tide.TemplateValue
local function follow(value, path)
  local keys = type(path) == "string" and strings.split(path, ".") or {path ~= values.NONE and path or nil}
  for _, key in ipairs(keys) do
    value = methods.look_up(value, type(key) == "string" and key:find("^%d+$") and tonumber(key) or key)
  end
  return value
end

---@param items tide.TemplateValue[]
---@param path? tide.TemplateValue
---@param case_sensitive? tide.TemplateValue
---@return tide.TemplateValue[] # what each is compared by
local function keys_of(items, path, case_sensitive)
  local keys = {}
  limits.reserve_items(#items)
  for i, item in ipairs(items) do
    keys[i] = follow(item, path)
    keys[i] = type(keys[i]) == "string" and not truth(case_sensitive) and strings.to_case(keys[i], "lower") or keys[i]
  end
  return keys
end

---@param value tide.TemplateValue
---@param descending? tide.TemplateValue
---@param case_sensitive? tide.TemplateValue
---@param path? tide.TemplateValue
---@return tide.TemplateObject
local function sort(value, descending, case_sensitive, path)
  local items = values.items(value)
  return values.list(values.sorted(items, keys_of(items, path, case_sensitive), truth(descending)))
end

---@param value tide.TemplateValue
---@param index 0|-1
---@return tide.TemplateValue
local function item_at(value, index)
  return methods.look_up({kind = "list", items = values.items(value)}, index)
end

---@param keeps boolean the items that pass, or the others
---@param by_attribute boolean
---@return tide.TemplateBuiltin
local function selection(keeps, by_attribute)
  return function(value, arguments, named)
    local kept, first = {}, by_attribute and 2 or 1
    local rest = table.move(arguments, first + 1, #arguments, 1, {})
    limits.spend(#rest)
    for _, item in ipairs(truth(value) and values.items(value) or {}) do
      local tested = follow(item, by_attribute and arguments[1] or nil)
      if arguments[first] ~= nil then
        tested = find(tests, arguments[first])(tested, rest, named)
      end
      if truth(tested) == keeps then
        kept[#kept + 1] = item
      end
    end
    return values.list(kept, "generator")
  end
end

---@type tide.TemplateBuiltin
local function map(value, arguments, named)
  local results, rest = {}, table.move(arguments, 2, #arguments, 1, {})
  limits.enter()
  limits.spend(#rest)
  for i, item in ipairs(truth(value) and values.items(value) or {}) do
    limits.spend(8)
    if arguments[1] ~= nil then
      results[i] = find(filters, arguments[1])(item, rest, named)
    else
      results[i] = follow(item, named.fields.attribute or limits.fail("map needs a filter or an attribute"))
      if kind(results[i]) == "undefined" and named.fields.default ~= nil then
        results[i] = named.fields.default
      end
    end
  end
  return limits.leave(values.list(results, "generator"))
end

---@param value tide.TemplateValue
---@return number?
local function to_number(value)
  limits.spend(type(value) == "string" and #value or 1)
  local _ = kind(value) == "undefined" and values.refuse("", value)
  return values.number(value) or type(value) == "string" and not value:find("[^-+.%deE%s]") and tonumber(value) or nil
end

---@param width tide.TemplateValue a number of spaces, or the text itself
---@return string
local function indentation(width)
  return type(width) == "string" and width or operators["*"](" ", integer(width) or 0)
end

filters = builtins.declare {
  ["string|safe"] = str,
  ["e|escape"] = function(value) return strings.escape_html(str(value)) end,
  ["trim(chars)"] = function(value, chars) return strings.strip(str(value), values.optional_string(chars), "both") end,
  upper = function(value) return strings.to_case(str(value), "upper") end,
  lower = function(value) return strings.to_case(str(value), "lower") end,
  capitalize = function(value) return strings.capitalize(str(value)) end,
  title = function(value) return strings.title(str(value), function(c) return not c:find("[-%s({%[<]") end) end,
  ["replace(old!, new!, count)"] = function(value, old, new, most)
    return strings.replace(str(value), str(old), str(new), integer(most))
  end,
  ["format(...)"] = function(value, arguments) return printing.interpolate(str(value), arguments) end,
  ["indent(width, first, blank)"] = function(value, width, first, blank)
    local lines, margin = strings.lines(values.string(value) .. "\n"), indentation(width == nil and 4 or width)
    for i, line in ipairs(lines) do
      local indents = i == 1 and truth(first) or i > 1 and (line ~= "" or truth(blank))
      lines[i] = indents and limits.join {margin, line} or line
    end
    return limits.join(lines, "\n")
  end,
  ["tojson(ensure_ascii, indent, separators, sort_keys)"] = function(value, ascii, indent, separators, sorted)
    indent = indent ~= nil and indent ~= values.NONE and indentation(indent) or nil
    separators = truth(separators) and values.items(separators) or {indent and "," or ", ", ": "}
    return printing.json(value, {
      ascii = truth(ascii), indent = indent, comma = values.string(separators[1]), colon = values.string(separators[2]),
      sorted = truth(sorted),
    }, "\n")
  end,
  ["default|d(default_value, boolean)"] = function(value, default, if_false)
    if kind(value) == "undefined" or truth(if_false) and not truth(value) then
      return default == nil and "" or default
    end
    return value
  end,
  ["int(default)"] = function(value, default)
    local number = to_number(value)
    return number and math.abs(number) <= 2 ^ 53 and math.modf(number) or default == nil and 0 or default
  end,
  ["float(default)"] = function(value, default)
    return (to_number(value) or default == nil) and values.float(to_number(value) or 0) or default
  end,
  abs = function(value) return operators["*"](value, values.less(value, 0) and -1 or 1) end,
  ["round(precision)"] = function(value, decimals)
    local rounded = printing.interpolate(("%%.%df"):format(integer(decimals) or 0), {value})
    return kind(value) == "float" and values.float(tonumber(rounded) --[[@as number]]) or value
  end,
  ["length|count"] = values.length,
  list = function(value) return values.list(values.items(value)) end,
  items = function(value) return values.list(kind(value) == "undefined" and {} or values.pairs(value), "generator") end,
  first = function(value) return item_at(value, 0) end,
  last = function(value) return item_at(value, -1) end,
  reverse = function(value)
    local reversed = values.slice(type(value) == "string" and value or values.list(values.items(value)), nil, nil, -1)
    return type(value) == "string" and reversed or values.list(reversed.items, "generator")
  end,
  ["join(d, attribute)"] = function(value, separator, path)
    local parts = keys_of(values.items(value), path, true)
    for i, part in ipairs(parts) do
      parts[i] = str(part)
    end
    return limits.join(parts, separator ~= nil and str(separator) or "")
  end,
  ["sum(attribute, start)"] = function(value, path, total)
    total = total or 0
    for _, item in ipairs(keys_of(values.items(value), path, true)) do
      total = operators["+"](total, item)
    end
    return total
  end,
  ["sort(reverse, case_sensitive, attribute)"] = sort,
  ["dictsort(case_sensitive, by, reverse)"] = function(value, case_sensitive, by, descending)
    return sort(values.list(values.pairs(value)), descending, case_sensitive, by == "value" and 1 or 0)
  end,
  ["min(case_sensitive, attribute)"] = function(value, ...) return item_at(sort(value, false, ...), 0) end,
  ["max(case_sensitive, attribute)"] = function(value, ...) return item_at(sort(value, true, ...), 0) end,
  ["unique(case_sensitive, attribute)"] = function(value, case_sensitive, path)
    local items, kept, seen = values.items(value), {}, {}
    for i, key in ipairs(keys_of(items, path, case_sensitive)) do
      if not seen[values.key(key)] then
        kept[#kept + 1], seen[values.key(key)] = items[i], true
      end
    end
    return values.list(kept, "generator")
  end,
  ["map(...)"] = map,
  ["select(...)"] = selection(true, false), ["selectattr(...)"] = selection(true, true),
  ["reject(...)"] = selection(false, false), ["rejectattr(...)"] = selection(false, true),
}

---@type tide.TemplateBuiltin
local function new_dict(_, arguments, named)
  local dict = values.dict()
  values.put_all(dict, arguments[1] or dict)
  values.put_all(dict, named)
  return dict
end

local globals = {}
for name, builtin in pairs(builtins.declare {
  ["dict(...)"] = new_dict,
  ["namespace(...)"] = function(...) return {kind = "namespace", fields = new_dict(...).fields} end,
  ["range(start!, stop, step)"] = function(_, first, stop, step)
    local numbers = {}
    first, stop, step = stop and integer(first) or 0, integer(stop or first) or 0, integer(step) or 1
    if step == 0 or (stop - first) / step > MAX_RANGE then
      limits.fail("range needs a step other than 0, and gives at most %d numbers", MAX_RANGE)
    end
    for number = first, stop - (step > 0 and 1 or -1), step do
      numbers[#numbers + 1] = number
    end
    return values.list(numbers)
  end,
  ["raise_exception(message!)"] = function(_, message) limits.fail("%s", values.slice(str(message), 0, 1000)) end,
  ["strftime_now(format!)"] = function(_, format)
    if #values.string(format) > MAX_DATE_BYTES or format:find("%%[^%a%%]?%d") then
      limits.fail("strftime_now takes no widths, and at most %d bytes", MAX_DATE_BYTES)
    end
    limits.spend(1000)
    return tostring(os.date(" " .. format)):sub(2) -- at the start, "!" and "*t" would mean something else
  end,
}) do
  globals[name] = {kind = "function", call = function(arguments, named) return builtin(nil, arguments, named) end}
end

return {filter = filters, test = tests, find = find, globals = globals}
