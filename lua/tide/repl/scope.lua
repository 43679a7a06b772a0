-- Compiles the prompt's inputs so that they share their top-level locals.
--
-- After each top-level `local x`, the source gains a call that hands over `function() return x end`. A later input that
-- mentions x is compiled with an upvalue of that name, which is then joined to that function's: the same variable.
local tokenize = require "tide.repl.tokens"

---@class tide.Scope
---@field environment table the globals
---@field locals table<string, fun(): any>
local Scope = {}
Scope.__index = Scope

local OPENS = {["("] = 1, ["["] = 1, ["{"] = 1, ["function"] = 1, ["if"] = 1, ["repeat"] = 1, ["do"] = 1}
local LONG_OPERATORS = {[".."] = 1, ["and"] = 1, ["or"] = 1, ["not"] = 1}
local CLOSES = {[")"] = 1, ["]"] = 1, ["}"] = 1, ["end"] = 1, ["until"] = 1}

---@param before tide.Token
---@param token tide.Token
---@return boolean # whether a statement must end between them, outside any block
local function divides(before, token)
  local ended = before.kind == "name" or before.kind == "literal" or CLOSES[before.text] and before.text ~= "until"
  local continues = token.text == "and" or token.text == "or" or token.text:find("^['\"[]")
    or token.kind == "symbol" and not token.text:find("^[;#]") and token.text ~= "::"
  return before.text == ";" or ended and not continues or false
end

---@param tokens tide.Token[]
---@return tide.Token[][] # those of each top-level statement; a semicolon is one too
local function statements(tokens)
  local list, open = {}, {}
  for i, token in ipairs(tokens) do
    if i == 1 or not open[1] and divides(tokens[i - 1], token) then
      list[#list + 1] = {}
    end
    table.insert(list[#list], token)
    if token.text == "for" or token.text == "while" then
      open[#open + 1] = "loop"
    elseif OPENS[token.text] then
      open[#open + (token.text == "do" and open[#open] == "loop" and 0 or 1)] = token.text
    elseif CLOSES[token.text] then
      open[#open] = nil
    end
  end
  return list
end

---@param statement tide.Token[]
---@return string # code that keeps the locals that it declares
local function keeping(statement)
  local code, at = "", statement[2] and statement[2].text == "function" and 3 or 2
  while statement[at] and statement[at].kind == "name" and statement[1].text == "local" do
    code = code .. (" __keep('%s', function() return %s end)"):format(statement[at].text, statement[at].text)
    at = statement[at + 1] and statement[at + 1].text == "," and at + 2 or 0
  end
  return code
end

---@param problem? string
---@return boolean
local function is_unfinished(problem)
  return problem ~= nil and problem:find("'<eof>'$") ~= nil
end

---@param source string
---@param list tide.Token[][] its statements
---@param rewrite fun(code: string, statement: tide.Token[], last: boolean): string
---@return string
local function rewritten(source, list, rewrite)
  local parts, at = {}, 1
  for i, statement in ipairs(list) do
    local first, last = statement[1].first, statement[#statement].last
    parts[i] = source:sub(at, first - 1) .. rewrite(source:sub(first, last), statement, i == #list)
    at = last + 1
  end
  return table.concat(parts) .. source:sub(at)
end

---Passes to `__show` each expression that stands for a statement, and a call that comes last.
---@param source string
---@return string
local function showing(source)
  local after_end = true -- of a line, or after a semicolon
  return rewritten(source, statements(tokenize(source)), function(code, statement, last)
    local as_expression, problem = load("return " .. code .. "\n")
    local as_statement, objection = load(" " .. code) -- a first line that starts with # would be skipped
    local ends = last or source:find("^[ \t]*[\r\n;-]", statement[#statement].last + 1)
    local alone = ends and after_end and code ~= ";"
    after_end = ends ~= nil or code == ";"
    if alone and as_expression and (last or not as_statement) then
      return "__show(" .. code .. ")"
    end
    -- The start of an expression gets the complaint that an expression would.
    local meant = is_unfinished(problem) or statement[1].kind == "literal" or tostring(objection):find("'=' expected")
    return alone and last and not as_statement and meant and "return " .. code or code
  end)
end

---@param source string
---@param name string the chunk's
---@param show? function what `__show` is. Without it the source is a script, which does not see earlier locals
---@param forget? boolean lets its own locals go
---@return function? chunk
---@return string? problem
---@return string? unfinished the source as Lua would have it, if more lines could mend it
function Scope:compile(source, name, show, forget)
  local start = source:match("^\n*()")
  local padding = source:sub(1, start - 1) .. " " -- earlier inputs' lines, which only Lua need count
  source = show and showing(source:sub(start)) or source:sub(start)
  local valid, problem = load(padding .. source, name, "t")
  if not valid then
    return nil, problem, is_unfinished(problem) and " " .. source or nil
  end
  local tokens, names, shared = tokenize(source), {"__keep", "__show"}, {}
  for _, token in ipairs(show and tokens or {}) do
    if self.locals[token.text] and not shared[token.text] then
      names[#names + 1], shared[token.text] = token.text, self.locals[token.text]
    end
  end
  source = rewritten(source, statements(tokens), function(code, statement)
    local keeps = forget and "" or keeping(statement)
    return keeps == "" and code or code .. keeps .. " do end" -- so that a bracket cannot continue the call
  end)
  local wrapped = ("local %s = ... return function(...) %s\nend"):format(table.concat(names, ", "), padding .. source)
  local make, limit = load(wrapped, name, "t", self.environment)
  if not make then
    return nil, limit
  end
  local chunk = make(function(variable, read)
    self.locals[variable] = variable ~= "_" and read or nil
  end, show)
  for i = 1, debug.getinfo(chunk, "u").nups do
    local read = shared[debug.getupvalue(chunk, i)]
    if read then
      debug.upvaluejoin(chunk, i, read, 1)
    end
  end
  return chunk
end

---Reads lines for as long as the source cannot be complete, and has no syntax error. One run of Lua's parser takes
---them all, as compiling again after each line would take quadratic time.
---@param unfinished string from `compile`
---@param read_line fun(): string|false|nil
---@return string|false|nil # what `read_line` gave last
function Scope.read_on(unfinished, read_line)
  local depth, opener, dangling = 0, "", false -- of blocks and brackets; of a string or comment; an operator
  ---@param text string
  local function scan(text)
    local tokens = tokenize(opener .. text)
    opener = ""
    for _, token in ipairs(tokens) do
      depth = depth + (OPENS[token.text] or 0) - (CLOSES[token.text] or 0)
      opener = token.kind == "open" and (token.text:match("^%-?%-?%[=*%[") or token.text:sub(1, 1)) or ""
      dangling = token.text:find("^[-+*/%%^,=<>]$") ~= nil or LONG_OPERATORS[token.text] ~= nil
    end
  end
  local text, pieces = unfinished, 0 ---@type string|false|nil, integer
  local _ = load(function()
    pieces = pieces + 1
    if pieces > 1 then
      scan(text --[[@as string]])
      if pieces > 2 and depth <= 0 and opener == "" and not dangling then
        return nil
      end
      text = read_line()
    end
    return text or nil
  end, "=input", "t")
  return text
end

---@param environment table
---@return tide.Scope
return function(environment)
  return setmetatable({environment = environment, locals = {}}, Scope)
end
