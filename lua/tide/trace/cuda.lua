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

---Finds where the hardware's approximations will do: not on the way to a comparison or a rounding, nor to a precise
---result, unless that is a reduction of half precision.
---@param nodes tide.TraceNode[] each after its operands
---@param precise tide.TraceNode[] the results that are not rounded to half precision
---@return table<tide.TraceNode, boolean>
function cuda.approximable(nodes, precise)
  local tested, needed, fast = {}, {}, {}
  for _, root in ipairs(precise) do
    needed[root] = "by a result"
  end
  for i = #nodes, 1, -1 do
    local node = nodes[i]
    fast[node] = not tested[node] and (not needed[node] or needed[node] == "by a reduction"
      and cuda.type(node.dtype) ~= node.dtype)
    for _, operand in ipairs(node) do
      tested[operand] = tested[operand] or tested[node] or node.discontinuous
      if needed[node] and needed[operand] ~= "by a result" then
        needed[operand] = (trace.is_reduction(node) or node.op == "sum_rows") and "by a reduction" or needed[node]
      end
    end
  end
  return fast
end

---@param roots tide.TraceNode[]
---@param own table<string, fun(node: tide.TraceNode, ...: string): string> for each of the owner's ops, its expression
---from the names of its operands
---@param fast? boolean|table<tide.TraceNode, boolean> the nodes that may be approximate; true for all that can
---@param known? table<tide.TraceNode, string> the expressions of nodes that are computed elsewhere
---@return string statements they declare the constants t1, t2 and so on
---@return string[] names of the roots' values
function cuda.statements(roots, own, fast, known)
  known = known or {}
  local nodes, name_of, lines, names = trace.sorted(roots, known), {}, {}, {}
  fast = fast == true and cuda.approximable(nodes, {}) or fast or {}
  for i, node in ipairs(nodes) do
    local operands, held = {}, cuda.type(node.dtype)
    for k, operand in ipairs(node) do
      operands[k] = name_of[operand]
    end
    local text
    if known[node] then
      text = known[node]
    elseif node.op == "constant" then
      text = literal(node)
    elseif node.op == "cast" and node.dtype == "bf16" then -- as the upper of a pair, it is already an f32
      text = ("__uint_as_float(pack<bf16>(0, float(%s)))"):format(operands[1])
    elseif node.op == "cast" then
      text = ("convert<%s>(convert<%s>(%s))"):format(held, node.dtype, operands[1])
    elseif node.op == "detach" or node.op == "relabel" or node.op == "sum_rows" then -- the kernel sums
      text = operands[1]
    elseif node.common then
      text = call(node, operands, fast[node] or false)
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
