-- Writes a graph as CUDA statements on one line, for a kernel that includes kernels/elementwise/math.cuh.
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local trace = require "tide.trace"

local cuda = {}

---@param dtype tide.Dtype
---@return string # the C type that holds a node of that dtype
function cuda.type(dtype)
  return dtypes.accumulator[dtype] or dtype
end

---@param node tide.TraceNode
---@return string
local function literal(node)
  local value = assert(node.number)
  if value * 0 ~= 0 then
    return value ~= value and "NAN" or value > 0 and "INFINITY" or "-INFINITY"
  end
  return (node.dtype == "i64" and "%.0fLL" or "%a"):format(value)
end

---@param node tide.TraceNode
---@param operands string[]
---@param fast boolean
---@return string
local function call(node, operands, fast)
  local compute = dtypes.traits[node.common].accumulator
  local narrow_test = native.elementwise[node.op].rule == "test" and cuda.type(node.common) ~= node.common
  for i, operand in ipairs(node) do
    -- A test sees a number as the tensor would hold it, so that x:eq(0.1) finds the 0.1 in x.
    if narrow_test and operand.priority == trace.NUMBER then
      operands[i] = ("convert<f32>(convert<%s>(%s))"):format(node.common, operands[i])
    end
  end
  return ("Math<%s, %s>().map_%s(%s)"):format(compute, tostring(fast), node.op, table.concat(operands, ", "))
end

---@param roots tide.TraceNode[]
---@param own table<string, fun(node: tide.TraceNode, ...: string): string> for each of the owner's ops, its
---expression, given the names of its operands
---@param fast? boolean allows the hardware's approximations, except on the way to a comparison or a rounding
---@return string statements they declare the constants t1, t2 and so on
---@return string[] names of the roots' values
function cuda.statements(roots, own, fast)
  local nodes, exact, name_of, lines, names = trace.sorted(roots), {}, {}, {}, {}
  for i = #nodes, 1, -1 do
    for _, operand in ipairs(nodes[i]) do
      exact[operand] = exact[operand] or exact[nodes[i]] or nodes[i].discontinuous
    end
  end
  for i, node in ipairs(nodes) do
    local operands, held = {}, cuda.type(node.dtype)
    for k, operand in ipairs(node) do
      operands[k] = name_of[operand]
    end
    local text
    if node.op == "constant" then
      text = literal(node)
    elseif node.op == "cast" then
      text = ("convert<%s>(convert<%s>(%s))"):format(held, node.dtype, operands[1])
    elseif node.op == "detach" then
      text = operands[1]
    elseif node.common then
      text = call(node, operands, fast and not exact[node] or false)
    else
      text = own[node.op](node, unpack(operands))
    end
    name_of[node], lines[i] = "t" .. i, ("const %s t%d = %s;"):format(held, i, text)
  end
  for i, root in ipairs(roots) do
    names[i] = name_of[root]
  end
  return table.concat(lines, " "), names
end

return cuda
