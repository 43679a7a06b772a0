-- Traces attention's `score` and `visible`, and writes them out: as CUDA for kernels/attention/functions.cuh and
-- routes.cu, or as a program for kernels/attention/program.c. Each call traces afresh, so nothing goes stale.
local autograd = require "tide.autograd"
local check = require "tide.check"
local cuda = require "tide.trace.cuda"
local native = require "tide.native"
local subscript = require "tide.ops.subscript"
local trace = require "tide.trace"

local MAX_TENSORS, MAX_NUMBERS, MAX_RANK, MAX_NODES = 8, 16, 4, 256 -- as in kernels/attention

local read_untraced = subscript.read

---With a traced index among them, `x[{i, j}]` is `x[i][j]`.
---@param x any
---@param key any
---@return any
function subscript.read(x, key) ---@diagnostic disable-line: duplicate-set-field
  for i = 1, type(key) == "table" and #key or 0 do
    if trace.is_value(key[i]) then
      for _, index in ipairs(key) do
        x = x[index]
      end
      return x
    end
  end
  return (read_untraced(x, key))
end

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

---Makes the graph that both functions share. Its "read" nodes number the captured tensors from 0.
---@param device string
---@param tensors tide.Tensor[] gets those tensors
---@return tide.TraceGraph
local function new_graph(device, tensors)
  local graph, places = trace.graph("attention"), {}

  ---@param x tide.Tensor
  ---@param ... tide.TraceNode an index for each dimension
  ---@return tide.TraceNode
  local function read(x, ...)
    if autograd.tracks(x) then
      check.fail("attention: score and visible give no gradient to a tensor that they read, but %s requires one; "
        .. "detach it, or give what is learned as bias", native.describe(x))
    elseif x:device() ~= device then
      check.fail("attention: q is on %s, but score or visible reads a tensor on %s", device, x:device())
    elseif not places[x] then
      places[x], tensors[#tensors + 1] = #tensors, x
    end
    if #tensors > MAX_TENSORS or x:rank() > MAX_RANK then
      check.fail("attention: score and visible may read at most %d tensors, of at most %d dimensions", MAX_TENSORS,
        MAX_RANK)
    end
    local dtype = trace.kind(x:dtype()) == "real" and "f32" or x:dtype()
    local node = graph:node("read", places[x], dtype, trace.TENSOR, ...)
    node.stored, node.sizes = x:dtype(), x:shape()
    return node
  end

  ---@param x tide.Tensor
  ---@param ... tide.TraceNode indices of its first dimensions
  ---@return any # an element, or what takes the next index
  local function part_of(x, ...)
    local indices = {...}
    local count, last = #indices, indices[#indices]
    if count > x:rank() then
      check.fail("attention: %s has too few dimensions for %d indices", native.describe(x), count)
    elseif trace.kind(last.dtype) ~= "integer" or depending_on({last}, "score")[last] then
      check.fail("attention: an index must be an integer that does not depend on the score, got %s", last.dtype)
    elseif count == x:rank() then
      return trace.value(read(x, ...))
    end
    return setmetatable({}, {
      __index = function(_, index)
        if type(index) == "number" then
          return part_of(x:select(count + 1, index), unpack(indices, 1, count))
        end
        check.that(trace.is_value(index), "attention", "the next index of " .. native.describe(x), "given", index)
        indices[count + 1] = trace.node_of(index, graph)
        return part_of(x, unpack(indices))
      end,
    })
  end

  graph.hooks.subscript = part_of
  function graph.hooks.tensor(x)
    check.that(x:rank() == 0, "attention", "a tensor in score or visible", "indexed in each dimension", x)
    return read(x)
  end
  return graph
end

---@param graph tide.TraceGraph
---@param name "score"|"visible"
---@param fn any
---@return tide.TraceNode[] roots the new score and its derivative, or whether the score is seen
local function run(graph, name, fn)
  check.that(type(fn) == "function", "attention", name, "a function", fn)
  local score, arguments = graph:node("score", 0, "f32", trace.TENSOR), {}
  for i, input in ipairs {"batch", "head", "query", "key"} do
    arguments[i] = trace.value(graph:node(input, 0, "i32", trace.TENSOR))
  end
  if name == "score" then
    table.insert(arguments, 1, trace.value(score))
  end
  local roots = trace.run(graph, fn, unpack(arguments))
  if #roots > 1 or (roots[1].dtype == "bool") ~= (name == "visible") then
    check.fail("attention: %s must return one %s, got %s", name, name == "score" and "number" or "bool",
      #roots > 1 and #roots .. " values" or roots[1].dtype)
  elseif name == "score" then
    roots[1] = graph:cast(roots[1], is_real(roots[1]) and roots[1].dtype or "f32")
    roots[2] = graph:gradients({roots[1]}, {graph:constant(1, "f32")})[score] or graph:constant(0, "f32")
  end
  if #trace.sorted(roots) > MAX_NODES then
    check.fail("attention: %s takes %d operations, and the limit is %d", name, #trace.sorted(roots), MAX_NODES)
  end
  return roots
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
  quick = function(node, x, y) return (node.text:gsub("%$(%a)", {x = x, y = y})) end,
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
    return ("reader.read<%s, %s>(%s)"):format(node.stored, node.dtype, table.concat(arguments, ", "))
  end,
}
for _, input in ipairs {"batch", "head", "query", "key"} do
  OWN[input] = function() return "at." .. input end
end

local QUICK = {at_least = "max($x, i32($y))", at_most = "min($x, i32($y))"}
local QUICK_DIVISIONS = { -- by a positive constant
  floor_divide = "$x / i32($y) - ($x % i32($y) < 0)", mod = "$x % i32($y) + ($x % i32($y) < 0) * i32($y)",
}

---Puts quicker text in place of some i32 operations, which the compiler would leave in 64 bits or fail to share.
---@param roots tide.TraceNode[]
local function quicken(roots)
  for _, node in ipairs(trace.sorted(roots)) do
    local x, y = node[1], node[2]
    if node.common == "i32" and y and x.dtype == "i32" then
      local distance = node.op == "sub" and ({keyquery = "at.ahead", querykey = "-at.ahead"})[x.op .. y.op]
      node.text = distance or QUICK[node.op] or y.op == "constant" and y.number > 0 and QUICK_DIVISIONS[node.op]
      if node.text then
        node.op, node.was, node.common = "quick", node.op, nil
      end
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
  local nodes, varies, steady, name_of = trace.sorted {root}, depending_on({root}, "query", "key"), {}, {}
  for _, node in ipairs(nodes) do
    steady[#steady + 1] = not varies[node] and node or nil
  end
  local text, names = cuda.statements(steady, OWN)
  for i, node in ipairs(steady) do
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

---@param q tide.Tensor
---@param options tide.AttentionOptions
---@return table # the options as the kernels take them
return function(q, options)
  check.tensor("attention", "q", q)
  local traced, tensors, numbers = {}, {}, {}
  for name, value in pairs(options) do
    traced[name] = value
  end
  local graph = new_graph(q:device(), tensors)
  local score = options.score ~= nil and run(graph, "score", options.score)
  local visible = options.visible ~= nil and run(graph, "visible", options.visible)
  traced.traced_tensors = tensors
  if q:device() == "cpu" then
    traced.score, traced.visible = score and program(score) or nil, visible and program(visible) or nil
    return traced
  end

  local all = {unpack(score or {})}
  all[#all + 1] = visible and visible[1] or nil
  pass_changing_numbers(all, program(all, true), numbers)
  traced.traced_numbers = table.concat(numbers, " ")
  if visible then
    traced.traced_bounds, traced.traced_by_head = bounds(visible[1]), depending_on(visible, "head")[visible[1]]
  end
  for node in pairs(depending_on(all, "query", "key")) do
    traced.traced_gathers = traced.traced_gathers or node.op == "read"
  end
  quicken(all)
  if score then
    local text, names = cuda.statements(score, OWN, q:dtype() == "bf16")
    traced.score = ("%s return {float(%s), float(%s)}"):format(text, names[1], names[2])
    traced.traced_bends = score[2].op ~= "constant" or score[2].number ~= 1
  end
  if visible then
    local text, names = cuda.statements(visible, OWN)
    traced.visible = ("%s return %s"):format(text, names[1])
  end
  return traced
end
