-- Python's operations on strings, which count characters, for strings of UTF-8.
local limits = require "tide.template.limits"
local native = require "tide.native"

local strings = {CHARACTER = "[^\128-\191][\128-\191]*", NOT_ASCII = "[\192-\255][\128-\191]*"}

---@param text string
---@return string[]
function strings.characters(text)
  limits.reserve_items(#text)
  local characters = {}
  for character in text:gmatch(strings.CHARACTER) do
    characters[#characters + 1] = character
  end
  return characters
end

---@param text string
---@return table<string, true>
local function set_of(text)
  local set = {}
  for character in text:gmatch(strings.CHARACTER) do
    set[character] = true
  end
  return set
end

local SPACES = set_of("\t\n\v\f\r\28\29\30\31 \u{85}\u{A0}\u{1680}\u{2000}\u{2001}\u{2002}\u{2003}\u{2004}\u{2005}"
  .. "\u{2006}\u{2007}\u{2008}\u{2009}\u{200A}\u{2028}\u{2029}\u{202F}\u{205F}\u{3000}")
local LINE_ENDS = set_of "\n\v\f\r\28\29\30\u{85}\u{2028}\u{2029}"

---@param text string
---@return integer
function strings.length(text)
  limits.spend(#text / 2)
  return #text - select(2, text:gsub("[\128-\191]", ""))
end

---@param text string
---@param at integer
---@return string? # the character that starts there
local function character_at(text, at)
  local byte = text:byte(at)
  return byte and text:sub(at, at + (byte < 0xC0 and 0 or byte < 0xE0 and 1 or byte < 0xF0 and 2 or 3))
end

---@param text string
---@param count integer at most its length
---@return integer # the byte after so many characters
function strings.offset(text, count)
  limits.spend(count)
  local at = 1
  for _ = 1, count do
    at = at + #character_at(text, at)
  end
  return at
end

---@param text string
---@param at integer
---@param set? table<string, true> by default, the spaces
---@return integer # where the first character from there that is not in the set starts
function strings.skip(text, at, set)
  while (set or SPACES)[character_at(text, at)] do
    limits.spend(2)
    at = at + #character_at(text, at)
  end
  return at
end

---@param text string
---@param characters? string by default, the spaces
---@param sides "left"|"right"|"both"
---@return string
function strings.strip(text, characters, sides)
  limits.reserve(#text + 128 * #(characters or ""))
  local set = characters and set_of(characters) or SPACES
  local first, last = sides == "right" and 1 or strings.skip(text, 1, set), #text
  while sides ~= "left" and last >= first do
    local start = last
    while text:byte(start) >= 0x80 and text:byte(start) < 0xC0 do
      start = start - 1
    end
    if not set[text:sub(start, last)] then
      break
    end
    limits.spend(2)
    last = start - 1
  end
  return text:sub(first, last)
end

---@param text string
---@param part string
---@param from? integer
---@return integer? # the byte at which it starts
function strings.find(text, part, from)
  local at = from or 1
  local start = part:sub(1, 16) -- so that the work on near misses is counted
  while true do
    local found = text:find(start, at, true)
    limits.spend(1 + ((found or #text) - at) / 4 + (found and #part / 16 or 0))
    if not found or #part == #start or text:sub(found, found + #part - 1) == part then
      return found
    end
    at = found + 1
  end
end

---@param text string
---@param most integer splits
---@param backwards? boolean the text is reversed
---@return string[]
local function split_at_spaces(text, most, backwards)
  local characters, parts, at = strings.characters(backwards and text:reverse() or text), {}, 1
  for i = 1, backwards and math.floor(#characters / 2) or 0 do
    characters[i], characters[#characters + 1 - i] = characters[#characters + 1 - i], characters[i]
  end
  while at <= #characters do
    local word = {}
    while characters[at] and (not SPACES[characters[at]] or #parts == most and word[1]) do
      word[#word + 1], at = backwards and characters[at]:reverse() or characters[at], at + 1
    end
    parts[#parts + 1], at = word[1] and table.concat(word) or nil, at + 1
  end
  return parts
end

---@param text string
---@param separator? string by default, runs of spaces
---@param most? integer splits; all if it is negative
---@param backwards? boolean counts them from the end
---@return string[]
function strings.split(text, separator, most, backwards)
  if separator == "" then
    limits.fail("the separator is empty")
  elseif backwards then
    limits.reserve(4 * (#text + #(separator or "")))
    text, separator = text:reverse(), separator and separator:reverse()
  end
  local parts = separator and {} or split_at_spaces(text, most or -1, backwards)
  local at = 1 ---@type integer?
  while separator and at do
    local found = #parts ~= most and strings.find(text, separator, at) or nil
    limits.reserve((found or #text) - at + 256)
    parts[#parts + 1], at = text:sub(at, found and found - 1 or -1), found and found + #separator
  end
  for i = 1, backwards and math.ceil(#parts / 2) or 0 do
    parts[i], parts[#parts + 1 - i] = parts[#parts + 1 - i]:reverse(), parts[i]:reverse()
  end
  return parts
end

---@param text string
---@return string[]
function strings.lines(text)
  limits.reserve_items(#text)
  local ends = text:gsub("\r\n", "\n"):gsub(strings.CHARACTER, function(c) return LINE_ENDS[c] and "\n" end)
  local lines = strings.split(ends, "\n")
  lines[#lines] = lines[#lines] ~= "" and lines[#lines] or nil
  return lines
end

---@param text string
---@param old string
---@param new string
---@param most? integer
---@return string
function strings.replace(text, old, new, most)
  if old ~= "" then
    return limits.join(strings.split(text, old, most), new)
  end
  local parts = strings.characters(text)
  for i = 1, most and most >= 0 and math.min(most, #parts + 1) or #parts + 1 do
    limits.reserve(#new)
    parts[i] = new .. (parts[i] or "")
  end
  return limits.join(parts)
end

local LONGER = {upper = {["ß"] = "SS"}, lower = {["İ"] = "i\u{307}"}}

---@param text string
---@param case "upper"|"lower"
---@return string
function strings.to_case(text, case)
  limits.reserve(1.5 * #text)
  limits.spend(#text / 4)
  return (string[case](text):gsub(strings.NOT_ASCII, function(character)
    limits.spend(16)
    return LONGER[case][character] or native.describe_character(character)[case]
  end))
end

---@param text string
---@return string
function strings.capitalize(text)
  local first = character_at(text, 1) or ""
  return strings.to_case(first, "upper") .. strings.to_case(text:sub(#first + 1), "lower")
end

---Capitalises each run of characters that are in words.
---@param text string
---@param is_in_word fun(character: string): any
---@return string
function strings.title(text, is_in_word)
  local parts, inside = strings.characters(text), false
  limits.spend(16 * #parts)
  for i, character in ipairs(parts) do
    parts[i], inside = strings.to_case(character, inside and "lower" or "upper"), is_in_word(character)
  end
  return limits.join(parts)
end

local ENTITIES = {["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ["'"] = "&#39;", ['"'] = "&#34;"}

---@param text string
---@return string
function strings.escape_html(text)
  limits.reserve(5 * #text)
  limits.spend(#text)
  return (text:gsub("[&<>'\"]", ENTITIES))
end

return strings
