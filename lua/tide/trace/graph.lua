-- An expression graph. Asking twice for one node gives the same table, so common subexpressions are shared, and a
-- function traced again gives the very nodes that it gave before: they can be the keys of a cache.
local derivatives = require "tide.trace.derivatives"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local rows = require "tide.trace.rows"

local COPIES = {cast = derivatives.add, relabel = derivatives.add}

---Its array part holds its operands. `op` is a function of kernels/elementwise/functions.h, a reduction, "constant",
---"cast", "detach", "relabel", "column" or "length", or any other name that the graph's owner gives to a node of its
---own. A "relabel" is its operand's value, unrounded, under another dtype.
---@class tide.TraceNode
---@field [integer] tide.TraceNode
---@field op string
---@field detail any what tells it from other nodes with this op and these operands
---@field dtype tide.Dtype half precision is held in f32, and rounded only by a cast
---@field priority integer in promotion
---@field graph tide.TraceGraph
---@field common? tide.Dtype for a function, what its operands are promoted to
---@field number? number for a constant
---@field discontinuous? boolean as a comparison or a rounding is, so its operands must not be approximate
---@field [string] any

---@class tide.TraceHooks
---@field number? fun(value: number, dtype: tide.Dtype): tide.TraceNode by default, a constant
---@field tensor? fun(x: tide.Tensor): tide.TraceNode for a tensor used as an operand; by default refused
---@field subscript? fun(x: tide.Tensor, index: tide.TraceNode): any what `x[index]` gives; by default refused
---@field has_rows? boolean whether the function may reduce the last dimension

---@class tide.TraceGraph
---@field name string starts its errors
---@field hooks tide.TraceHooks
---@field index table
---@field promotions table
---@field makers? table<string, function>
---@field run? {tests: tide.TraceNode[], operations: integer, differentiable: boolean} the call in progress
local Graph = {}
Graph.__index = Graph

-- Priorities in promotion, which are the ranks of tide_map_dtypes' stand-ins: a lower one yields its dtype.
Graph.TENSOR, Graph.SCALAR, Graph.NUMBER = 1, 0, -1

---@param level table
---@param key any
---@return table
local function below(level, key)
  local found = level[key]
  if not found then
    found = {}
    level[key] = found
  end
  return found
end

---Finds or makes a node of any op.
---@param op string
---@param detail any neither nil nor NaN
---@param dtype tide.Dtype
---@param priority integer
---@param ... tide.TraceNode? its operands
---@return tide.TraceNode
function Graph:node(op, detail, dtype, priority, ...)
  local level = below(below(below(below(self.index, op), detail), dtype), priority)
  for i = 1, select("#", ...) do
    local operand = select(i, ...)
    level = operand and below(level, operand) or level
  end
  level.node = level.node or {op = op, detail = detail, dtype = dtype, priority = priority, graph = self, ...}
  return level.node
end

---@param value number
---@param dtype tide.Dtype f32, f64 or i64
---@return tide.TraceNode
function Graph:constant(value, dtype)
  local node = self:node("constant", ("%a"):format(value), dtype, Graph.NUMBER)
  node.number = value
  return node
end

---@param x tide.TraceNode
---@param dtype tide.Dtype
---@return tide.TraceNode
function Graph:cast(x, dtype)
  return x.dtype == dtype and x or self:node("cast", true, dtype, x.priority, x)
end

---@param graph tide.TraceGraph
---@param operand tide.TraceNode|number|nil
---@param dtype tide.Dtype
---@param lift? fun(value: number, dtype: tide.Dtype): tide.TraceNode
---@return tide.TraceNode?
local function as_node(graph, operand, dtype, lift)
  if type(operand) == "number" then
    return lift and lift(operand, dtype) or graph:constant(operand, dtype)
  end
  return operand
end

---Promotes as the kernels do. A function is traced on every call, so each op's last answer is kept: asking C again
---would take a third of a small fused call's time.
---@param graph tide.TraceGraph
---@param name string
---@param x tide.TraceNode|number
---@param y? tide.TraceNode|number
---@param z? tide.TraceNode|number
---@return tide.Dtype result
---@return tide.Dtype common what the operands are promoted to
---@return tide.Dtype compute what the formula runs in: f32, f64 or i64
local function dtypes_for(graph, name, x, y, z)
  local last = below(below(graph.promotions, name), type(x) == "table" and x or type(y) == "table" and y)
  if last.x ~= x or last.y ~= y or last.z ~= z then
    last.result, last.common, last.compute = native.elementwise[name].dtypes_for(x, y, z)
    last.x, last.y, last.z = x, y, z
  end
  return last.result, last.common, last.compute
end

---@param name string a function of kernels/elementwise/functions.h
---@param x tide.TraceNode|number
---@param y? tide.TraceNode|number
---@param z? tide.TraceNode|number
---@param lift? fun(value: number, dtype: tide.Dtype): tide.TraceNode makes a number's node; by default, a constant
---@return tide.TraceNode
function Graph:apply(name, x, y, z, lift)
  local dtype, common, compute = dtypes_for(self, name, x, y, z)
  local a = assert(as_node(self, x, compute, lift))
  local b = as_node(self, y, compute, lift)
  local c = as_node(self, z, compute, lift)
  local priority = math.max(a.priority, (b or a).priority, (c or a).priority)
  local node = self:node(name, common, dtype, priority, a, b, c)
  node.common = common
  return node
end

---A reduction gives its result to every element of the row. "row_sum_exp" sums exp(x - row_max(x)), to 0 for a masked
---row. "row_rms" is the root of the mean square. "sum_rows" adds the rows to one another, and can only be a root.
---@param op "row_sum"|"row_mean"|"row_max"|"row_min"|"row_norm"|"row_rms"|"row_var"|"row_std"|"row_sum_exp"|"sum_rows"
---@param x tide.TraceNode
---@param correction? number what "row_var" and "row_std" take from the count
---@return tide.TraceNode
function Graph:reduce(op, x, correction)
  local dtype = dtypes.accumulator[x.dtype] or (op == "row_sum" or op == "sum_rows") and "i64" or "f32"
  return self:node(op, correction or true, (op == "row_max" or op == "row_min") and x.dtype or dtype, Graph.TENSOR, x)
end

---@param node tide.TraceNode
---@return boolean # whether it reduces a row
function Graph.is_reduction(node)
  return node.op:sub(1, 4) == "row_"
end

---@return tide.TraceNode # an element's place in its row, from 0
function Graph:column()
  return self:node("column", true, "i64", Graph.TENSOR)
end

---@return tide.TraceNode # the number of elements in a row
function Graph:length()
  return self:node("length", true, "i64", Graph.SCALAR)
end

---@return table<string, function> # makers of nodes: each elementwise function and reduction by its name, and `detach`
function Graph:functions()
  self.makers = self.makers or setmetatable({
    detach = function(x) return self:node("detach", true, x.dtype, x.priority, x) end,
  }, {__index = function(makers, name)
    local make = native.elementwise[name] and self.apply or self.reduce
    makers[name] = function(x, y, z) return make(self, name, x, y, z) end
    return makers[name]
  end})
  return self.makers
end

---@param roots tide.TraceNode[]
---@param stops? table<tide.TraceNode, any> the nodes whose operands are left out
---@return tide.TraceNode[] # all that they depend on, each after its operands, in an order that the roots alone decide
function Graph.sorted(roots, stops)
  local nodes, seen = {}, {}
  ---@param node tide.TraceNode
  local function visit(node)
    if not seen[node] then
      seen[node] = true
      for _, operand in ipairs(stops and stops[node] and {} or node) do
        visit(operand)
      end
      nodes[#nodes + 1] = node
    end
  end
  for _, root in ipairs(roots) do
    visit(root)
  end
  return nodes
end

---@param roots tide.TraceNode[]
---@param replace fun(node: tide.TraceNode, original: tide.TraceNode): tide.TraceNode? is given each node with its
---operands already replaced
---@return tide.TraceNode[] # the new roots
function Graph.rewritten(roots, replace)
  local new, results = {}, {}
  for _, node in ipairs(Graph.sorted(roots)) do
    local copy, x, y, z = node, new[node[1]], new[node[2]], new[node[3]]
    if x ~= node[1] or y ~= node[2] or z ~= node[3] then
      copy = node.graph:node(node.op, node.detail, node.dtype, node.priority, x, y, z)
      copy.common, copy.discontinuous = node.common, node.discontinuous
    end
    new[node] = replace(copy, node) or copy
  end
  for k, root in ipairs(roots) do
    results[k] = new[root]
  end
  return results
end

---@param nodes tide.TraceNode[] each after its operands
---@param spans fun(leaf: tide.TraceNode): boolean whether a tensor has more than one value a row
---@return table<tide.TraceNode, boolean> # the same of every node
function Graph.spanning(nodes, spans)
  local found = {}
  for _, node in ipairs(nodes) do
    found[node] = node.op == "tensor" and spans(node) or node.op == "column"
      or not Graph.is_reduction(node) and (found[node[1]] or found[node[2]] or found[node[3]]) or false
  end
  return found
end

---Differentiates in reverse. Gradients reach the owner's own nodes, and do not pass through them.
---@param outputs tide.TraceNode[]
---@param seeds tide.TraceNode[] the gradient of each
---@param spanning? table<tide.TraceNode, boolean> in a graph of rows; any other node has one gradient a row
---@return table<tide.TraceNode, tide.TraceNode> # the gradient of every node that has one
function Graph:gradients(outputs, seeds, spanning)
  local gradient, to_sum, f = {}, {}, self:functions()
  ---@param sums table<tide.TraceNode, tide.TraceNode>
  ---@param node tide.TraceNode
  ---@param part tide.TraceNode
  local function add(sums, node, part)
    part = node.dtype == "f64" and self:cast(part, "f64") or part
    sums[node] = sums[node] and f.add(sums[node], part) or part
  end
  for i, output in ipairs(outputs) do
    add(gradient, output, seeds[i])
  end
  local nodes = Graph.sorted(outputs)
  for i = #nodes, 1, -1 do
    local node = nodes[i]
    if to_sum[node] then
      add(gradient, node, f.row_sum(to_sum[node]))
    end
    local partials = gradient[node] and (derivatives[node.op] or rows.derivatives[node.op] or COPIES[node.op])
    for input, operand in ipairs(partials and node or {}) do
      if partials[input] and dtypes.accumulator[operand.dtype] and operand.priority ~= Graph.NUMBER then
        local broadcast = spanning and spanning[node] and not spanning[operand]
        local part = partials[input](f, gradient[node], node[1], node[2] or node, node[3])
        add(broadcast and to_sum or gradient, operand, part)
      end
    end
  end
  return gradient
end

return Graph
