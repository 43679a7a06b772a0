-- Writes out attention's traced `score` and `visible`: as CUDA for kernels/attention/functions.cuh and step_lists.cu,
-- or as a program for kernels/attention/program.c.
local cuda = require "tide.trace.cuda"
local trace = require "tide.trace"

local MAX_NUMBERS = 16 -- as in kernels/attention/params.h

---@param node tide.TraceNode
---@return boolean
local function is_real(node)
  return trace.kind(node.dtype) == "real"
end

---@param roots tide.TraceNode[]
---@param ... string names of inputs
---@return table<tide.TraceNode, boolean> # the nodes that depend on any of them
local function depending_on(roots, ...)
  local depends, names = {}, {}
  for _, name in ipairs {...} do
    names[name] = true
  end
  for _, node in ipairs(trace.sorted(roots)) do
    depends[node] = names[node.op]
    for _, operand in ipairs(node) do
      depends[node] = depends[node] or depends[operand]
    end
  end
  return depends
end

---A line for each node: its op, its dtype, whether it computes in reals, its number, and four operands' lines.
---@param roots tide.TraceNode[] these get the last lines
---@param blank? boolean leaves out the values of constants
---@return string
local function program(roots, blank)
  local lines, line_of = {}, {}
  for i, node in ipairs(trace.sorted(roots)) do
    local copies, number = node.op == "cast" or node.op == "detach", node.op == "read" and node.detail or node.number
    local on_reals = trace.kind(node.common or (copies and node[1] or node).dtype) == "real"
    line_of[node], lines[i] = i - 1, ("%s %s %d %a %d %d %d %d"):format(copies and "copy" or node.op,
      is_real(node) and node.op ~= "cast" and "f64" or node.dtype, on_reals and 1 or 0, not blank and number or 0,
      line_of[node[1]] or 0, line_of[node[2]] or 0, line_of[node[3]] or 0, line_of[node[4]] or 0)
  end
  for _, root in ipairs(roots) do
    lines[#lines + 1] = ("copy f64 1 0 %d 0 0 0"):format(line_of[root])
  end
  return table.concat(lines, "\n")
end

---For each form of function, its constants' first values, or false for those that have had another.
---@type table<string, table<integer, string|false>>
local first_values = {}

---Constants are compiled in until they change, and are then passed as "number" nodes. Integer divisors always are
---compiled in, as the GPU is slow to divide.
---@param roots tide.TraceNode[]
---@param form string
---@param numbers string[] gets the values to pass
local function pass_changing_numbers(roots, form, numbers)
  first_values[form] = first_values[form] or {}
  local nodes, first, divides = trace.sorted(roots), first_values[form], {}
  for _, node in ipairs(nodes) do
    divides[(node.op == "mod" or node.op == "floor_divide") and not is_real(node) and node[2] or false] = true
  end
  for i, node in ipairs(nodes) do
    if node.op == "constant" and not divides[node] then
      first[i] = (first[i] == nil or first[i] == node.detail) and node.detail
      if not first[i] and #numbers < MAX_NUMBERS then
        node.op, node.detail, numbers[#numbers + 1] = "number", #numbers, node.detail
      end
    end
  end
end

---Enough to show that a clamped index needs no check.
---@param node tide.TraceNode of integers
---@param depth integer how far to look
---@return number low
---@return number high
local function range_of(node, depth)
  local op, low, high = node.was or node.op, -2 ^ 31, 2 ^ 31 - 1
  if node.number then
    return node.number, node.number
  elseif node.dtype ~= "i32" or not node[2] or depth == 0 then
    return -math.huge, math.huge
  end
  local a, b = range_of(node[1], depth - 1)
  local c, d = range_of(node[2], depth - 1)
  if op == "at_least" or op == "at_most" then
    local choose = op == "at_least" and math.max or math.min
    return choose(a, c), choose(b, d)
  elseif op == "add" and a + c >= low and b + d <= high then
    return a + c, b + d
  end
  return low, high
end

---@type table<string, fun(node: tide.TraceNode, ...: string): string>
local OWN = {
  score = function() return "score" end,
  rewritten = function(node, x, y) return (node.text:gsub("%$(%a)", {x = x, y = y})) end,
  number = function(node)
    return ("reader.functions.%s[%d]"):format(is_real(node) and "reals" or "integers", node.detail)
  end,
  read = function(node, ...)
    local arguments = {node.detail, ...}
    for axis, index in ipairs(node) do
      local low, high = range_of(index, 4)
      if low >= 0 and high < node.sizes[axis] then
        arguments[axis + 1] = ("Inside{unsigned(%s)}"):format(arguments[axis + 1])
      end
    end
    local text = ("reader.read<%s, %s>(%s)"):format(node.stored, node.dtype, table.concat(arguments, ", "))
    return node.slot and ("reader.hoisted(%d, %s)"):format(node.slot, text) or text
  end,
}
for _, input in ipairs {"batch", "head", "query", "key"} do
  OWN[input] = function() return "at." .. input end
end

local CLAMPS_32 = {at_least = "max($x, i32($y))", at_most = "min($x, i32($y))"}
local DIVISIONS_32 = { -- by a positive constant
  floor_divide = "$x / i32($y) - ($x % i32($y) < 0)", mod = "$x % i32($y) + ($x % i32($y) < 0) * i32($y)",
}
local RAMPS = {["at.ahead"] = "at.ramp($%s)", ["-at.ahead"] = "at.ramp(-$%s)"} -- products with a distance

---Puts quicker text in place of some operations, which the compiler would leave in 64 bits or fail to share.
---@param roots tide.TraceNode[]
local function peephole(roots)
  for _, node in ipairs(trace.sorted(roots)) do
    local x, y = node[1], node[2]
    if node.common == "i32" and y and x.dtype == "i32" then
      local distance = node.op == "sub" and ({keyquery = "at.ahead", querykey = "-at.ahead"})[x.op .. y.op]
      node.text = distance or CLAMPS_32[node.op] or y.op == "constant" and y.number > 0 and DIVISIONS_32[node.op]
    elseif node.op == "mul" and node.common == "f32" then
      node.text = RAMPS[y.text] and RAMPS[y.text]:format("x") or RAMPS[x.text] and RAMPS[x.text]:format("y")
    end
    if node.text then
      node.op, node.was, node.common = "rewritten", node.op, nil
    end
  end
end

-- The functions of kernels/attention/bounds.cuh.
local BOUNDED = {at_least = "maximum", at_most = "minimum", logical_xor = "xor"}
for op in ("neg abs add sub mul floor_divide mod minimum maximum lt le gt ge eq ne where"):gmatch("%S+") do
  BOUNDED[op] = op
end
BOUNDED.logical_not, BOUNDED.logical_and, BOUNDED.logical_or = "not", "and", "or"

---What does not vary across a tile is computed as usual, and the rest as intervals.
---@param root tide.TraceNode
---@return string # the body of `bound_visible`
local function bounds(root)
  local nodes, varies, invariant, name_of = trace.sorted {root}, depending_on({root}, "query", "key"), {}, {}
  for _, node in ipairs(nodes) do
    invariant[#invariant + 1] = not varies[node] and node or nil
  end
  local text, names = cuda.statements(invariant, OWN)
  for i, node in ipairs(invariant) do
    name_of[node] = is_real(node) and "Bounds{}" or ("exactly(%s)"):format(names[i])
  end
  for i, node in ipairs(nodes) do
    local operands, value = {}, "Bounds{}"
    for k, operand in ipairs(node) do
      operands[k] = name_of[operand]
    end
    if node.op == "query" or node.op == "key" then
      value = node.op
    elseif node.op == "read" then
      value = ("bound_read<%s>(reader, %d, %s)"):format(node.stored, node.detail, table.concat(operands, ", "))
    elseif node.op == "cast" or node.op == "detach" then
      value = operands[1]
    elseif BOUNDED[node.op] then
      value = ("bound_%s(%s)"):format(BOUNDED[node.op], table.concat(operands, ", "))
    end
    if varies[node] then
      name_of[node], text = "b" .. i, ("%s const Bounds b%d = held_as<%s>(%s);"):format(text, i, node.dtype, value)
    end
  end
  return ("%s return %s"):format(text, name_of[root])
end

---@param traced table the options, which get the text
---@param score tide.TraceNode[]|false the new score and its derivative
---@param visible tide.TraceNode[]|false
---@param fast boolean allows the hardware's approximations in `score`
local function write_cuda(traced, score, visible, fast)
  local all, numbers = {unpack(score or {})}, {}
  all[#all + 1] = visible and visible[1] or nil
  pass_changing_numbers(all, program(all, true), numbers)
  traced.traced_numbers = table.concat(numbers, " ")
  if visible then
    traced.traced_bounds, traced.traced_by_head = bounds(visible[1]), depending_on(visible, "head")[visible[1]]
  end
  local varies, slots = depending_on(all, "query", "key"), 0
  for _, node in ipairs(trace.sorted(all)) do
    if node.op == "read" and varies[node] then
      traced.traced_gathers = true
    elseif node.op == "read" and is_real(node) then
      node.slot, slots = slots, slots + 1
    end
  end
  peephole(all)
  if score then
    local text, names = cuda.statements(score, OWN, fast)
    traced.score = ("%s return {float(%s), float(%s)}"):format(text, names[1], names[2])
    traced.traced_derivative = score[2].op ~= "constant" or score[2].number ~= 1
  end
  if visible then
    local text, names = cuda.statements(visible, OWN)
    traced.visible = ("%s return %s"):format(text, names[1])
  end
end

return {depending_on = depending_on, program = program, write_cuda = write_cuda}
