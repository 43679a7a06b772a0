-- Splits Lua source, which may be unfinished or wrong, into tokens.

---@class tide.Token
---@field kind "name"|"keyword"|"literal"|"symbol"|"open" "open" is a string or comment that the source ends inside
---@field text string
---@field first integer
---@field last integer

local KEYWORDS = {["true"] = "literal", ["false"] = "literal", ["nil"] = "literal"}
for word in ("and break do else elseif end for function goto if in local not or repeat return then until while")
  :gmatch("%a+") do
  KEYWORDS[word] = "keyword"
end

---@param source string
---@param at integer
---@return string kind
---@return integer? last nil if the source ends first
local function token_at(source, at)
  local dashes, level = source:match("^(%-?%-?)%[(=*)%[", at)
  if level and dashes ~= "-" then
    return dashes == "" and "literal" or "comment", select(2, source:find("]" .. level .. "]", at, true))
  elseif source:find("^%-%-", at) then
    return "comment", (source:find("[\r\n]", at))
  elseif source:find("^['\"]", at) then
    local stops = "[\\" .. source:sub(at, at) .. "]"
    local last = source:find(stops, at + 1)
    while last and source:sub(last, last) == "\\" do
      last = source:find(stops, last + 2)
    end
    return "literal", last
  elseif source:find("^%.?%d", at) then
    return "literal", select(2, source:find("^[%w.]+", at)) -- 1e-3 passes for a subtraction, which does no harm
  end
  local word = source:match("^[%w_\128-\255]+", at)
  if word then
    return KEYWORDS[word] or "name", at + #word - 1
  end
  local symbol = source:match("^%.%.?%.?", at) or source:match("^::", at) or source:sub(at, at)
  return symbol == "..." and "literal" or "symbol", at + #symbol - 1
end

---@param source string
---@return tide.Token[] # without the comments
return function(source)
  local tokens, at = {}, source:find("%S")
  while at do
    local kind, last = token_at(source, at)
    kind, last = last and kind or "open", last or #source
    if kind ~= "comment" then
      tokens[#tokens + 1] = {kind = kind, text = source:sub(at, last), first = at, last = last}
    end
    at = source:find("%S", last + 1)
  end
  return tokens
end
