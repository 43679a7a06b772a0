-- Computes a graph with tide's differentiable ops, one after another.
local defined = require("tide.ops.elementwise").defined
local trace = require "tide.trace"

---@param roots tide.TraceNode[]
---@param own table<string, fun(node: tide.TraceNode, ...: any): tide.Operand> for each of the owner's ops, its value,
---given those of its operands
---@return tide.Tensor[] # the roots' values
return function(roots, own)
  local value, results = {}, {}
  for _, node in ipairs(trace.sorted(roots)) do
    local operands = {}
    for i, operand in ipairs(node) do
      operands[i] = value[operand]
    end
    if node.op == "constant" then
      value[node] = node.number
    elseif node.op == "cast" then
      value[node] = operands[1]:to(node.dtype)
    elseif node.op == "detach" then
      value[node] = operands[1]:detach()
    elseif node.common then
      value[node] = defined[node.op](unpack(operands))
    else
      value[node] = own[node.op](node, unpack(operands))
    end
  end
  for i, root in ipairs(roots) do
    results[i] = value[root]
  end
  return results
end
