-- Walks a template's tree. No Lua is generated from it.
local builtins = require "tide.template.builtins"
local filters = require "tide.template.filters"
local limits = require "tide.template.limits"
local methods = require "tide.template.methods"
local operators = require "tide.template.operators"
local printing = require "tide.template.printing"
local strings = require "tide.template.strings"
local values = require "tide.template.values"

---A part of the output, from the byte after `start` up to `stop`.
---@class tide.TemplateSpan
---@field start integer
---@field stop integer
---@field message? tide.TemplateObject
---@field is_turn? boolean it was found from the messages, and not marked by the template

---@class tide.TemplateOutput
---@field parts string[]
---@field bytes integer
---@field generated tide.TemplateSpan[] the `{% generation %}` blocks
---@field turns tide.TemplateSpan[] what was written for each message

---@class tide.TemplateScope
---@field variables table<string, tide.TemplateValue>
---@field parent? tide.TemplateScope
---@field parts string[] where it writes
---@field output tide.TemplateOutput
---@field message? tide.TemplateObject what it writes about: the first dict with a role that its loop's pass has named
---@field awaits_message? boolean

local truth = values.truth
local EXPRESSIONS ---@type table<string, fun(node: tide.TemplateNode, scope: tide.TemplateScope): tide.TemplateValue>
local STATEMENTS ---@type table<string, fun(node: tide.TemplateNode, scope: tide.TemplateScope): string?>

---@param node tide.TemplateNode
---@param scope tide.TemplateScope
---@return tide.TemplateValue
local function evaluate(node, scope)
  limits.spend(2)
  limits.enter()
  return limits.leave(EXPRESSIONS[node.kind](node, scope))
end

---@param body tide.TemplateNode[]
---@param scope tide.TemplateScope
---@return string? # "break" or "continue"
local function run(body, scope)
  limits.enter()
  for _, node in ipairs(body) do
    limits.line = node.line
    limits.spend(2)
    local jump = STATEMENTS[node.kind](node, scope)
    if jump then
      return limits.leave(jump)
    end
  end
  return limits.leave(nil)
end

---@param parent tide.TemplateScope
---@param parts? string[] by default the parent's
---@return tide.TemplateScope
local function inside(parent, parts)
  limits.spend(16)
  return {
    variables = {}, parent = parent, parts = parts or parent.parts, output = parent.output, message = parent.message,
  }
end

---@param body tide.TemplateNode[]
---@param scope tide.TemplateScope with parts of its own
---@return string
local function capture(body, scope)
  run(body, scope)
  return limits.join(scope.parts)
end

---@param text string
---@param scope tide.TemplateScope
local function write(text, scope)
  local output = scope.output
  scope.parts[#scope.parts + 1] = text
  if scope.parts ~= output.parts or text == "" then
    return
  end
  local turn = output.turns[#output.turns]
  if scope.message and not (turn and turn.message == scope.message and turn.stop == output.bytes) then
    turn = {start = output.bytes, stop = output.bytes, message = scope.message}
    output.turns[#output.turns + 1] = turn
  end
  output.bytes = output.bytes + #text
  if scope.message then
    turn.stop = output.bytes
  end
end

---@param target tide.TemplateNode
---@param value tide.TemplateValue
---@param scope tide.TemplateScope
local function assign(target, value, scope)
  limits.spend(2)
  if target.kind == "name" then
    scope.variables[target.name] = value
    if scope.awaits_message and values.kind(value) == "dict" and value.fields.role then
      scope.message, scope.awaits_message = value, false
    end
  elseif target.kind == "attribute" then
    local holder = evaluate(target.value, scope)
    local _ = values.kind(holder) == "namespace" or values.refuse("%s is not a namespace", holder)
    holder.fields[target.name] = value
  else
    local items = values.items(value)
    local _ = #items == #target.items or limits.fail("%d values cannot go to %d names", #items, #target.items)
    for i, inner in ipairs(target.items) do
      assign(inner, items[i], scope)
    end
  end
end

---@param node tide.TemplateNode
---@param scope tide.TemplateScope
---@return tide.TemplateValue[] arguments
---@return tide.TemplateObject named
local function arguments_of(node, scope)
  local arguments, named = {}, values.dict()
  limits.spend(8)
  for _, argument in ipairs(node.arguments) do
    local value = evaluate(argument.value, scope)
    if argument.name then
      values.put(named, argument.name, value)
    elseif argument.spread == "**" then
      values.put_all(named, value)
    elseif argument.spread then
      local items = values.items(value)
      limits.reserve_items(#arguments + #items)
      table.move(items, 1, #items, #arguments + 1, arguments)
    else
      arguments[#arguments + 1] = value
    end
  end
  return arguments, named
end

---@param node tide.TemplateNode a filter or a test
---@param scope tide.TemplateScope
---@return tide.TemplateValue
local function apply(node, scope)
  return filters.find(filters[node.kind], node.name)(evaluate(node.value, scope), arguments_of(node, scope))
end

EXPRESSIONS = {
  constant = function(node) return node.value end,
  name = function(node, scope)
    local holder = scope ---@type tide.TemplateScope?
    while holder and holder.variables[node.name] == nil do
      limits.spend(0.25)
      holder = holder.parent
    end
    if holder then
      return holder.variables[node.name]
    end
    return filters.globals[node.name] or values.undefined(node.name)
  end,
  list = function(node, scope)
    local items = {}
    for i, item in ipairs(node.items) do
      items[i] = evaluate(item, scope)
    end
    return values.list(items, node.as)
  end,
  dict = function(node, scope)
    local dict = values.dict()
    limits.spend(8)
    for _, entry in ipairs(node.items) do
      values.put(dict, evaluate(entry.key, scope), evaluate(entry.value, scope))
    end
    return dict
  end,
  attribute = function(node, scope) return methods.look_up(evaluate(node.value, scope), node.name, true) end,
  item = function(node, scope) return methods.look_up(evaluate(node.value, scope), evaluate(node.key, scope)) end,
  slice = function(node, scope)
    local value, bounds = evaluate(node.value, scope), {}
    for i, name in ipairs {"first", "stop", "step"} do
      bounds[i] = node[name] and values.integer(evaluate(node[name], scope))
    end
    return values.slice(value, bounds[1], bounds[2], bounds[3])
  end,
  call = function(node, scope)
    local callee = evaluate(node.value, scope)
    local _ = values.kind(callee) == "function" or values.refuse("%s cannot be called", callee)
    return callee.call(arguments_of(node, scope))
  end,
  filter = apply,
  test = apply,
  sign = function(node, scope)
    local value = evaluate(node.value, scope)
    local _ = values.number(value) or values.refuse("%s has no sign", value)
    return operators["*"](value, node.sign == "-" and -1 or 1)
  end,
  arithmetic = function(node, scope)
    local left, right = evaluate(node.left, scope), evaluate(node.right, scope)
    if node.is_markup then -- Jinja escapes a string that is added to a `safe` one
      left = node.left.is_markup and left or strings.escape_html(values.string(left))
      right = node.right.is_markup and right or strings.escape_html(values.string(right))
    end
    return operators[node.operator](left, right)
  end,
  comparison = function(node, scope)
    local left = evaluate(node.value, scope)
    for _, link in ipairs(node) do
      local right = evaluate(link.value, scope)
      if not operators[link.operator](left, right) then
        return false
      end
      left = right
    end
    return true
  end,
  ["not"] = function(node, scope) return not truth(evaluate(node.value, scope)) end,
  ["and"] = function(node, scope)
    local left = evaluate(node.left, scope)
    if truth(left) then
      return evaluate(node.right, scope)
    end
    return left
  end,
  ["or"] = function(node, scope)
    local left = evaluate(node.left, scope)
    return truth(left) and left or evaluate(node.right, scope)
  end,
  choice = function(node, scope)
    local chosen = truth(evaluate(node.condition, scope)) and node.yes or node.no
    return not chosen and values.undefined "an `if` with no `else`" or evaluate(chosen, scope)
  end,
  capture = function(node, scope) return capture(node.body, inside(scope, {})) end,
}

---@param node tide.TemplateNode a loop
---@param scope tide.TemplateScope
---@return tide.TemplateValue[] # those that pass its condition
local function items_of(node, scope)
  local items, kept = values.items(evaluate(node.items, scope)), {}
  for _, item in ipairs(node.condition and items or kept) do
    local inner = inside(scope)
    assign(node.target, item, inner)
    if truth(evaluate(node.condition, inner)) then
      kept[#kept + 1] = item
    end
  end
  return node.condition and kept or items
end

STATEMENTS = {
  print = function(node, scope) write(printing.str(evaluate(node.value, scope)), scope) end,
  set = function(node, scope) assign(node.target, evaluate(node.value, scope), scope) end,
  jump = function(node) return node.to end,
  ["if"] = function(node, scope)
    for _, branch in ipairs(node) do
      if truth(evaluate(branch.condition, scope)) then
        return run(branch.body, scope)
      end
    end
    return node.otherwise and run(node.otherwise, scope) or nil
  end,
  ["for"] = function(node, scope)
    local items, finished_a_pass = items_of(node, scope), false
    for i, item in ipairs(items) do
      local inner = inside(scope)
      inner.awaits_message, inner.variables.loop = true, {kind = "loop", fields = {
        index = i, index0 = i - 1, revindex = #items - i + 1, revindex0 = #items - i, first = i == 1,
        last = i == #items, length = #items, previtem = items[i - 1], nextitem = items[i + 1], depth = 1, depth0 = 0,
      }}
      assign(node.target, item, inner)
      local jump = run(node.body, inner)
      finished_a_pass = finished_a_pass or not jump
      if jump == "break" then
        break
      end
    end
    return node.otherwise and not finished_a_pass and run(node.otherwise, inside(scope)) or nil
  end,
  macro = function(node, scope)
    local names = {}
    limits.reserve_items(#node.parameters)
    for i, parameter in ipairs(node.parameters) do
      names[i] = parameter.name
    end
    scope.variables[node.name] = {kind = "function", call = function(arguments, named)
      local inner, bound, line = inside(scope, {}), builtins.bind(node.name, names, arguments, named), limits.line
      for i, parameter in ipairs(node.parameters) do
        if bound[i] == nil then
          bound[i] = not parameter.default and values.undefined(parameter.name) or evaluate(parameter.default, inner)
        end
        inner.variables[parameter.name] = bound[i]
      end
      local text = capture(node.body, inner)
      limits.line = line
      return text
    end}
  end,
  generation = function(node, scope)
    local text, output = capture(node.body, inside(scope, {})), scope.output
    table.insert(output.generated, {start = output.bytes, stop = output.bytes + #text})
    write(text, scope)
  end,
}

---@param body tide.TemplateNode[]
---@param variables table<string, tide.TemplateValue> which it may change
---@return string
---@return tide.TemplateOutput
return function(body, variables)
  local output = {parts = {}, bytes = 0, generated = {}, turns = {}}
  return capture(body, {variables = variables, parts = output.parts, output = output}), output
end
