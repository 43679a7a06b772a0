-- Tab completion. It follows names and constant subscripts through plain tables, and calls nothing.
local check = require "tide.check"
local describe = require "tide.help.describe"
local members = require "tide.help.members"
local tokenize = require "tide.repl.tokens"

local WIDTH, MAX_LISTED = 80, 300
local CLOSES = {[")"] = true, ["]"] = true, ["}"] = true}

---@param tokens tide.Token[]
---@param scope tide.Scope
---@return any value of the last name or subscript
---@return any callee whose table argument is open
local function follow(tokens, scope)
  local open, value = {}, nil
  for i, token in ipairs(tokens) do
    local text, before, inner = token.text, tokens[i - 1] and tokens[i - 1].text, open[#open]
    if token.kind == "name" and (before == "." or before == ":") then
      value = members.get(value, text)
    elseif scope.locals[text] then
      value = scope.locals[text]()
    elseif token.kind == "name" then
      value = rawget(_G, text)
    elseif text == "(" or text == "[" or text == "{" then
      open[#open + 1] = {text = text, at = i, subject = value, outer = inner and inner.text == "(" and inner.subject}
      value = nil
    elseif CLOSES[text] and inner then
      local key = inner.at == i - 2 and (tonumber(before) or tostring(before):match("^['\"](.*).$"))
      local result = text ~= "]" and members.is_callable(inner.subject) and describe.value(inner.subject).returns[1]
      open[#open] = nil
      value = text == "]" and key and members.get(inner.subject, key)
        or result and result.type == "tide.Tensor" and members.tensor_methods or nil -- as its annotations promise
    elseif text ~= "." and text ~= ":" then
      value = nil
    end
  end
  local inner = open[#open]
  return value, inner and inner.text == "{" and (inner.subject or inner.outer)
end

---@param names table<string, any>
---@param prefix string
---@return string[]
local function starting_with(names, prefix)
  local found = {}
  for _, name in ipairs(check.sorted_keys(names)) do
    found[#found + 1] = name:sub(1, #prefix) == prefix and name or nil
  end
  return found
end

---@param tokens tide.Token[] those before the word
---@param word string
---@param scope tide.Scope
---@return string[]
local function choices(tokens, word, scope)
  local last = tokens[1] and tokens[#tokens].text
  local value, callee = follow(tokens, scope)
  local names = {}
  if last == "." or last == ":" then
    for name in pairs(members.names(value)) do
      names[name] = last == "." or members.is_callable(members.get(value, name)) or nil
    end
    return starting_with(names, word)
  elseif members.is_callable(callee) and (last == "{" or last == ",") then
    for _, option in ipairs(describe.value(callee).options) do
      names[option.name .. " = "] = true
    end
  end
  if not starting_with(names, word)[1] then
    names = last == "%" and #tokens == 1 and {["time "] = true, ["bench "] = true} or members.names(_G)
    for name in pairs(scope.locals) do
      names[name] = true
    end
  end
  return starting_with(names, word)
end

---@param list string[]
---@return string
local function in_columns(list)
  local widest, cells = 0, {}
  for _, name in ipairs(list) do
    widest = math.max(widest, #name + 2)
  end
  for i = 1, math.min(#list, MAX_LISTED) do
    local ends_row = i % math.max(math.floor(WIDTH / widest), 1) == 0
    local name = list[i]:match("%S+")
    cells[i] = name .. (i == #list and "" or ends_row and "\n" or (" "):rep(widest - #name))
  end
  return table.concat(cells) .. (#list > MAX_LISTED and "..." or "")
end

---@param source string the input up to the cursor
---@param scope tide.Scope
---@return string? insertion
---@return string? listing of the choices, if they have nothing more in common
return function(source, scope)
  local tokens, word = tokenize(source), ""
  local last = tokens[#tokens]
  if last and last.kind == "open" then
    return nil
  elseif ("\n" .. source):find("\n[ \t]*$") then
    return "  "
  elseif last and last.last == #source and last.text:find("^[%a_]") then
    word = table.remove(tokens).text
  end
  local list = choices(tokens, word, scope)
  if not list[1] then
    return nil
  end
  local common = list[1]
  while list[#list]:sub(1, #common) ~= common do
    common = common:sub(1, -2)
  end
  return common:sub(#word + 1), common == word and list[2] and in_columns(list) or nil
end
