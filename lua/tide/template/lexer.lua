-- A template's text to tokens, with Jinja's `trim_blocks` and `lstrip_blocks` on.
local limits = require "tide.template.limits"
local native = require "tide.native"
local strings = require "tide.template.strings"

---@class tide.TemplateToken
---@field kind "text"|"constant"|"name"|"symbol"|"end" a tag's brackets are symbols
---@field value any
---@field line integer

local CLOSERS = {["{"] = "}}", ["%"] = "%}", ["#"] = "#}"}
local PAIRS = {["=="] = true, ["!="] = true, ["<="] = true, [">="] = true, ["//"] = true, ["**"] = true}
local NESTING = {["("] = 1, ["["] = 1, ["{"] = 1, [")"] = -1, ["]"] = -1, ["}"] = -1}
local ESCAPES = {
  ["\n"] = "", ["\\"] = "\\", ["'"] = "'", ['"'] = '"', a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t",
  v = "\v",
}
local HEX_DIGITS = {x = 2, u = 4, U = 8}

---@class tide.TemplateLexer
---@field source string
---@field at integer
---@field tokens tide.TemplateToken[]
local Lexer = {}
Lexer.__index = Lexer

---@param to integer
function Lexer:move(to)
  limits.line, self.at = limits.line + select(2, self.source:sub(self.at, to - 1):gsub("\n", "")), to
end

---@param kind string
---@param value any
---@param to integer where it ends
function Lexer:add(kind, value, to)
  self.tokens[#self.tokens + 1] = {kind = kind, value = value, line = limits.line}
  self:move(to)
end

---@param at integer the byte after a backslash
---@return string
---@return integer # the byte after the escape
function Lexer:read_escape(at)
  local letter, octal = self.source:sub(at, at), self.source:match("^[0-7][0-7]?[0-7]?", at)
  if not (octal or HEX_DIGITS[letter]) then
    return ESCAPES[letter] or ("\\" .. letter), at + 1
  end
  local digits = octal or self.source:match("^." .. ("%x"):rep(HEX_DIGITS[letter]), at)
  local point = digits and (octal and tonumber(octal, 8) or tonumber("0x" .. digits:sub(2)))
  if not point or point > 0x10FFFF or point >= 0xD800 and point < 0xE000 then
    limits.fail("a string has an escape that is no character")
  end
  return native.describe_character(point --[[@as integer]]).text, at + #digits
end

---@param quote string
function Lexer:read_string(quote)
  local parts, at = {}, self.at + 1
  while true do
    local stop = self.source:find("[\\" .. quote .. "]", at) or limits.fail("a string has no end")
    parts[#parts + 1] = self.source:sub(at, stop - 1)
    if self.source:sub(stop, stop) == quote then
      self:add("constant", table.concat(parts), stop + 1)
      return
    end
    parts[#parts + 1], at = self:read_escape(stop + 1)
  end
end

function Lexer:read_number()
  local source, at = self.source, self.at
  local whole = source:match("^[%d_]+", at)
  local fraction = source:sub(at - 1, at - 1) ~= "." and source:match("^%.%d[%d_]*", at + #whole) or ""
  local text = whole .. fraction .. (source:match("^[eE][+-]?%d+", at + #whole + #fraction) or "")
  local number = tonumber((text:gsub("_", ""))) or math.huge
  local is_float = text ~= whole or number > 2 ^ 53
  self:add("constant", is_float and {kind = "float", number = number, digits = text == whole and text or nil} or number,
    at + #text)
end

---Moves past a tag's closing bracket, and the space that goes with it.
---@param sign string the `-` or `+` before the bracket, if any
---@param closer string
---@param after integer
function Lexer:close(sign, closer, after)
  local trims = sign == "" and closer ~= "}}" and self.source:sub(after, after) == "\n"
  self:move(sign == "-" and strings.skip(self.source, after) or trims and after + 1 or after)
end

---@param closer string
function Lexer:read_tag(closer)
  local source, nesting = self.source, 0
  while true do
    self:move(strings.skip(source, self.at))
    local at = self.at
    local first, sign, name = source:sub(at, at), source:match("^[-+]?", at), source:match("^[%a_][%w_]*", at)
    if nesting == 0 and source:sub(at + #sign, at + #sign + 1) == closer then
      self:add("symbol", closer, at)
      self:close(sign, closer, at + #sign + 2)
      return
    elseif name then
      self:add("name", name, at + #name)
    elseif first:find("%d") then
      self:read_number()
    elseif first == "'" or first == '"' then
      self:read_string(first)
    elseif first:find("[-+*/%%~<>=!.,:|()%[%]{}]") then
      local symbol = PAIRS[source:sub(at, at + 1)] and source:sub(at, at + 1) or first
      nesting = nesting + (NESTING[symbol] or 0)
      self:add("symbol", symbol, at + #symbol)
    else
      limits.fail(first == "" and "a tag has no end" or "'%s' is unexpected", source:match(strings.CHARACTER, at))
    end
  end
end

---Reads the text before a tag, less the space that the tag takes with it.
---@param stop integer where the tag starts
function Lexer:read_text(stop)
  local text, kind, sign = self.source:sub(self.at, stop - 1), self.source:match("^{(.)([-+]?)", stop)
  if sign == "-" then
    text = strings.strip(text, nil, "right")
  elseif sign == "" and kind ~= "{" then
    local line = text:match("^.*\n()") or (self.at == 1 or self.source:byte(self.at - 1) == 10) and 1
    text = line and strings.skip(text, line) > #text and text:sub(1, line - 1) or text
  end
  self:add("text", text, stop)
end

---@param source string UTF-8
---@return tide.TemplateToken[]
return function(source)
  source = source:gsub("\r\n?", "\n"):gsub("\n$", "")
  local self = setmetatable({source = source, at = 1, tokens = {}}, Lexer)
  while self.at <= #source do
    local start, last, kind = source:find("{([{%%#])[-+]?", self.at)
    self:read_text(start or #source + 1)
    local raw_sign, raw_text = source:match("^%s*raw%s*(%-?)%%}()", (last or #source) + 1)
    if kind == "#" then
      local stop = source:find("#}", last + 1, true) or limits.fail("a comment has no end")
      self:close(stop > last + 1 and source:match("^[-+]", stop - 1) or "", "#}", stop + 2)
    elseif kind == "%" and raw_text then
      self:close(raw_sign, "}}", raw_text)
      local stop, sign, after = source:match("(){%%[-+]?%s*endraw%s*([-+]?)%%}()", self.at)
      self:read_text(stop or limits.fail("raw has no endraw"))
      self:close(sign, "%}", after)
    elseif kind then
      self:add("symbol", "{" .. kind, last + 1)
      self:read_tag(CLOSERS[kind])
    end
  end
  self:add("end", "the end", self.at)
  return self.tokens
end
