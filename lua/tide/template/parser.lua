-- Tokens to a tree, by Jinja's grammar. The `kind` of each node names what evaluates or runs it.
local limits = require "tide.template.limits"
local read_tokens = require "tide.template.lexer"
local values = require "tide.template.values"

---@alias tide.TemplateNode table

---@class tide.TemplateParser
---@field tokens tide.TemplateToken[]
---@field at integer
---@field in_loop? boolean
---@field marks_generation? boolean
local Parser = {}
Parser.__index = Parser

local CONSTANTS = {
  ["true"] = true, True = true, ["false"] = false, False = false, none = values.NONE, None = values.NONE,
}
local COMPARISONS = {"==", "!=", "<", "<=", ">", ">=", "in"}
local ARITHMETIC = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}} -- from the loosest

---@param word string a name or a symbol
---@param ahead? integer
---@return boolean
function Parser:sees(word, ahead)
  local token = self.tokens[self.at + (ahead or 0)]
  return token ~= nil and token.value == word and (token.kind == "name" or token.kind == "symbol")
end

---@return tide.TemplateToken
function Parser:take()
  local token = self.tokens[self.at]
  self.at, limits.line = math.min(self.at + 1, #self.tokens), token.line
  return token
end

---@param ... string
---@return string? # the one of these words that comes next, which it takes
function Parser:accept(...)
  for i = 1, select("#", ...) do
    if self:sees((select(i, ...))) then
      return self:take().value
    end
  end
end

---@param wanted string
---@return any # never
function Parser:refuse(wanted)
  local token = self:take()
  return limits.fail("expected %s, got %s", wanted, (token.kind == "name" or token.kind == "symbol")
    and ("'%.60s'"):format(token.value) or token.kind == "end" and token.value or "a " .. token.kind)
end

---@param word string
---@return string word
function Parser:expect(word)
  return self:accept(word) or self:refuse("'" .. word .. "'")
end

---@return string
function Parser:name()
  return self.tokens[self.at].kind == "name" and self:take().value or self:refuse "a name"
end

---Reads items with commas between them, and the closing bracket.
---@param closer string
---@param read fun(self: tide.TemplateParser): any
---@return any[]
function Parser:list(closer, read)
  local items = {}
  while not self:accept(closer) do
    items[#items + 1] = read(self)
    if not self:sees(closer) then
      self:expect ","
    end
  end
  return items
end

---@return {name: string?, spread: string?, value: tide.TemplateNode}
function Parser:argument()
  local spread = self:accept("*", "**")
  local name = self:sees("=", 1) and self:name() or nil
  return {name = name and self:expect "=" and name, spread = spread, value = self:expression()}
end

---@return tide.TemplateNode
function Parser:primary()
  local token = self.tokens[self.at]
  if token.kind == "name" then
    local constant = CONSTANTS[self:name()]
    return constant ~= nil and {kind = "constant", value = constant} or {kind = "name", name = token.value}
  elseif token.kind == "constant" then
    local parts = {self:take().value}
    while type(token.value) == "string" and self.tokens[self.at].kind == "constant" do
      parts[#parts + 1] = values.string(self:take().value)
    end
    return {kind = "constant", value = parts[2] and table.concat(parts) or token.value}
  elseif self:accept "[" then
    return {kind = "list", items = self:list("]", self.expression)}
  elseif self:accept "{" then
    return {kind = "dict", items = self:list("}", function()
      return {key = self:expression(), value = self:expect ":" and self:expression()}
    end)}
  elseif not self:accept "(" then
    self:refuse "an expression"
  end
  local node = self:sees ")" and {kind = "list", items = {}, as = "tuple"} or self:tuple(self.expression)
  return self:expect ")" and node
end

---@param value tide.TemplateNode
---@return tide.TemplateNode
function Parser:subscript(value)
  local first = not self:sees ":" and self:expression() or nil
  local node = {kind = "item", value = value, key = first}
  if self:accept ":" then
    node = {kind = "slice", value = value, first = first}
    node.stop = not (self:sees ":" or self:sees "]") and self:expression() or nil
    node.step = self:accept ":" and not self:sees "]" and self:expression() or nil
  end
  return self:expect "]" and node
end

---@param node tide.TemplateNode
---@return tide.TemplateNode # with the attributes, subscripts and calls that follow it
function Parser:postfix(node)
  for word in function() return self:accept(".", "[", "(") end do
    if word == "(" then
      node = {kind = "call", value = node, arguments = self:list(")", self.argument)}
    elseif word == "[" then
      node = self:subscript(node)
    elseif type(self.tokens[self.at].value) == "number" then
      node = {kind = "item", value = node, key = self:primary()}
    else
      node = {kind = "attribute", value = node, name = self:name()}
    end
  end
  return node
end

---@param value tide.TemplateNode
---@return tide.TemplateNode
function Parser:filter(value)
  local name = self:name()
  return {
    kind = "filter", value = value, name = name, arguments = self:accept "(" and self:list(")", self.argument) or {},
    is_markup = name == "safe" or name == "e" or name == "escape",
  }
end

---@param value tide.TemplateNode
---@return tide.TemplateNode
function Parser:test(value)
  local negated, node = self:accept "not", {kind = "test", value = value, arguments = {}}
  node.name = self:name()
  local kind = self.tokens[self.at].kind
  if self:accept "(" then
    node.arguments = self:list(")", self.argument)
  elseif (kind == "name" or kind == "constant" or self:sees "[" or self:sees "{")
    and not (self:sees "else" or self:sees "or" or self:sees "and") then
    node.arguments[1] = {value = self:postfix(self:primary())}
  end
  return negated and {kind = "not", value = node} or node
end

---@param bare? boolean leaves the filters and tests that follow
---@return tide.TemplateNode
function Parser:unary(bare)
  limits.enter()
  local sign = self:accept("-", "+")
  local node = self:postfix(sign and {kind = "sign", sign = sign, value = self:unary(true)} or self:primary())
  for word in function() return not bare and self:accept("|", "is") or nil end do
    node = word == "|" and self:filter(node) or self:test(node)
  end
  return limits.leave(node)
end

---@param level integer
---@return tide.TemplateNode
function Parser:arithmetic(level)
  if not ARITHMETIC[level] then
    return self:unary()
  end
  local node = self:arithmetic(level + 1)
  for operator in function() return self:accept(unpack(ARITHMETIC[level])) end do
    node = {kind = "arithmetic", operator = operator, left = node, right = self:arithmetic(level + 1)}
    node.is_markup = operator == "+" and (node.left.is_markup or node.right.is_markup)
  end
  return node
end

---@return tide.TemplateNode
function Parser:comparison()
  if self:accept "not" then
    limits.enter()
    return limits.leave {kind = "not", value = self:comparison()}
  end
  local node = {kind = "comparison", value = self:arithmetic(1)}
  while true do
    local negated = self:sees("in", 1) and self:accept "not"
    local operator = self:accept(unpack(COMPARISONS))
    if not operator then
      return node[1] and node or node.value
    end
    node[#node + 1] = {operator = negated and "not in" or operator, value = self:arithmetic(1)}
  end
end

---@param word? "and" by default "or"
---@return tide.TemplateNode
function Parser:logic(word)
  local operand = word and self.comparison or self.logic
  local node = operand(self, "and")
  while self:accept(word or "or") do
    node = {kind = word or "or", left = node, right = operand(self, "and")}
  end
  return node
end

---@return tide.TemplateNode
function Parser:expression()
  for _ = 1, 4 do -- for the rules between here and `unary`
    limits.enter()
  end
  local node = self:logic()
  while self:accept "if" do
    node = {kind = "choice", yes = node, condition = self:logic(), no = self:accept "else" and self:expression()}
  end
  for _ = 1, 4 do
    limits.leave(nil)
  end
  return node
end

---@param read fun(self: tide.TemplateParser): tide.TemplateNode
---@return tide.TemplateNode # one item, or a tuple if there are commas
function Parser:tuple(read)
  local node = {kind = "list", as = "tuple", items = {read(self)}}
  local is_tuple = self:sees ","
  while self:accept "," and not (self:sees ")" or self:sees "%}" or self:sees "}}") do
    table.insert(node.items, read(self))
  end
  return is_tuple and node or node.items[1]
end

---@return tide.TemplateNode # what is assigned to
function Parser:target()
  limits.enter()
  if self:accept "(" then
    local inner = self:tuple(self.target)
    return self:expect ")" and limits.leave(inner)
  end
  local node = {kind = "name", name = self:name()}
  return limits.leave(self:accept "." and {kind = "attribute", value = node, name = self:name()} or node)
end

---Reads the end of a tag, and then statements up to one of the given tags, whose name it takes.
---@param in_loop? boolean
---@param ... string
---@return tide.TemplateNode[]
---@return string tag
function Parser:block(in_loop, ...)
  local outer = self.in_loop
  self:accept ":" -- as in Python
  self:expect "%}"
  self.in_loop = in_loop
  local body, tag = self:statements(...)
  self.in_loop = outer
  return body, tag
end

---@param closer string
---@param filtered any whether a filter comes first
---@return tide.TemplateNode # the text of a block, after its filters
function Parser:captured(closer, filtered)
  local capture = {kind = "capture"}
  local node = filtered and self:filter(capture) or capture
  while self:accept "|" do
    node = self:filter(node)
  end
  capture.body = self:block(false, closer)
  return node
end

---Each reads a statement from after its tag's name to before its last bracket.
---@type table<string, fun(self: tide.TemplateParser, tag: string): tide.TemplateNode>
local TAGS = {
  ["if"] = function(self)
    local node, tag = {kind = "if"}, "elif"
    while tag == "elif" do
      node[#node + 1] = {condition = self:tuple(self.logic)}
      node[#node].body, tag = self:block(self.in_loop, "elif", "else", "endif")
    end
    node.otherwise = tag == "else" and self:block(self.in_loop, "endif")
    return node
  end,
  ["for"] = function(self)
    local node = {kind = "for", target = self:tuple(self.target)}
    node.items = self:expect "in" and self:tuple(self.logic)
    node.condition = self:accept "if" and self:expression()
    local body, tag = self:block(true, "else", "endfor")
    node.body, node.otherwise = body, tag == "else" and self:block(self.in_loop, "endfor")
    return node
  end,
  set = function(self)
    local target = self:tuple(self.target)
    return {kind = "set", target = target, value = self:accept "=" and self:tuple(self.expression)
      or self:captured "endset"}
  end,
  macro = function(self)
    local node = {kind = "macro", name = self:name()}
    node.parameters = self:expect "(" and self:list(")", function()
      return {name = self:name(), default = self:accept "=" and self:expression()}
    end)
    node.body = self:block(false, "endmacro")
    return node
  end,
  filter = function(self) return {kind = "print", value = self:captured("endfilter", true)} end,
  generation = function(self)
    self.marks_generation = true
    return {kind = "generation", body = self:block(false, "endgeneration")}
  end,
  ["break"] = function(self, tag)
    return self.in_loop and {kind = "jump", to = tag} or limits.fail("%s is outside a loop", tag)
  end,
}
TAGS.continue = TAGS["break"]

---@param ... string the tags that may end them; with none, the template's end does
---@return tide.TemplateNode[]
---@return string tag
function Parser:statements(...)
  local body = {}
  limits.enter()
  while self.tokens[self.at].kind ~= "end" do
    local token = self:take()
    local node
    if token.kind == "text" then
      node = token.value ~= "" and {kind = "print", value = {kind = "constant", value = token.value}} or nil
    elseif token.value == "{{" then
      node = {kind = "print", value = self:tuple(self.expression)}
      self:expect "}}"
    else
      local closer = self:accept(...)
      if closer then
        return limits.leave(body), closer
      end
      local tag = self:name()
      node = (TAGS[tag] or limits.fail("the tag '%.60s' is unexpected, or not supported", tag))(self, tag)
      self:expect "%}"
    end
    if node then
      body[#body + 1], node.line = node, token.line
    end
  end
  return ... and self:refuse("'" .. select(-1, ...) .. "'") or limits.leave(body), ""
end

---@param source string
---@return tide.TemplateNode[]
---@return boolean? # whether it has a `{% generation %}`
return function(source)
  local self = setmetatable({tokens = read_tokens(source), at = 1}, Parser)
  return self:statements(), self.marks_generation
end
