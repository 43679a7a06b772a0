-- Calls a Lua function on symbolic values, and gives the expression graph that it builds.
--
--   local graph = trace.graph("attention", hooks)
--   local score = graph:node("input", "score", "f32", trace.TENSOR)
--   local results = trace.run(graph, fn, trace.value(score))
--   local slope = graph:gradients(results, {graph:node("input", "grad", "f32", trace.TENSOR)})[score]
--   local text, names = require("tide.trace.cuda").statements({results[1], slope}, {input = ...})
--
-- To add a kind of node, make it with `graph:node`, usually in a hook (see tide.TraceHooks), and give each back end
-- (tide.trace.cuda, tide.fuse.evaluate) a function under its op's name. Inputs are such nodes.
--
-- Values are FFI objects, because only those reach a metamethod when they are compared with a number.
local Graph = require "tide.trace.graph"
local autograd = require "tide.autograd"
local check = require "tide.check"
local derivatives = require "tide.trace.derivatives"
local dtypes = require "tide.dtypes"
local ffi = require "ffi"
local find_branch = require "tide.trace.branches"
local native = require "tide.native"
local rows = require "tide.trace.rows"

local MAX_OPERATIONS = 256 -- each is inlined many times, so more would take minutes to compile
local NO_BRANCHES = "Lua's if, and, or and not take any traced value for true; use tide.where, :logical_and, "
  .. ":logical_or and :logical_not"

local trace = {TENSOR = Graph.TENSOR, SCALAR = Graph.SCALAR, NUMBER = Graph.NUMBER, sorted = Graph.sorted}
trace.rewritten, trace.spanning, trace.is_reduction = Graph.rewritten, Graph.spanning, Graph.is_reduction

---The methods of values. tide.ops.elementwise adds its own.
---@type table<string, function>
local methods = {}
trace.methods = methods

---@type table<any, tide.TraceNode>
local nodes = setmetatable({}, {__mode = "kv"})
local branchless = setmetatable({}, {__mode = "k"}) -- functions
local metatable = {}
local Value

---@param dtype tide.Dtype
---@return "bool"|"integer"|"real"
function trace.kind(dtype)
  return dtypes.traits[dtype].kind
end

---@param name string the function that errors name
---@param hooks? tide.TraceHooks
---@return tide.TraceGraph
function trace.graph(name, hooks)
  return setmetatable({name = name, hooks = hooks or {}, index = {}, promotions = {}}, Graph)
end

---@param x any
---@return boolean
function trace.is_value(x)
  return type(x) == "cdata" and nodes[x] ~= nil
end

---@param node tide.TraceNode
---@return any # what stands for it in the traced function
function trace.value(node)
  if not node.value then
    Value = Value or ffi.metatype("struct { char unused; }", metatable)
    node.value = Value()
    nodes[node.value] = node
  end
  node.made_in = node.graph.run
  return node.value
end

---Marks a value as used.
---@param value any
---@param graph? tide.TraceGraph the one that it must belong to
---@return tide.TraceNode
function trace.node_of(value, graph)
  local node = nodes[value]
  local run = node and node.graph.run
  if not run or (node.made_in or run) ~= run and node[1] or node.graph ~= (graph or node.graph) then
    check.fail("%s: a traced value was used outside the call that made it", node and node.graph.name or "trace")
  end
  node.used_in = run
  return node
end

---@param graph tide.TraceGraph
---@param name string the op
---@param argument string
---@param value any
---@return tide.TraceNode|number
local function operand(graph, name, argument, value)
  if type(value) == "number" then
    return value
  elseif trace.is_value(value) then
    return trace.node_of(value, graph)
  end
  check.that(native.is_tensor(value), name, argument, "a tensor or a number", value)
  if not graph.hooks.tensor then
    check.fail("%s: the traced function cannot take a whole tensor as an operand of %s", graph.name, name)
  end
  return graph.hooks.tensor(value)
end

---@param node tide.TraceNode what an operation of the traced function gave
---@return any value
local function made(node)
  local graph = node.graph
  local run = assert(graph.run)
  run.operations = run.operations + 1
  if run.operations > MAX_OPERATIONS then
    check.fail("%s: the function has more than %d operations, which is the limit", graph.name, MAX_OPERATIONS)
  elseif node.dtype == "bool" then
    run.tests[#run.tests + 1] = node
  elseif run.differentiable and not autograd.enabled() then -- it has called tide.no_grad
    node = graph:node("detach", true, node.dtype, node.priority, node)
  end
  return trace.value(node)
end

---For a hook that reads an element: as with a comparison, leaving it unused shows that Lua has branched on it.
---@param node tide.TraceNode
---@return any value
function trace.must_be_used(node)
  table.insert(node.graph.run.tests, node)
  return trace.value(node)
end

---An elementwise function of operands, of which at least one is a traced value.
---@param name string
---@param x any
---@param y? any
---@param z? any
---@return any
function trace.apply(name, x, y, z)
  local inputs = native.elementwise[name].inputs
  local graph = trace.node_of(nodes[x] and x or nodes[y] and y or z).graph
  x = operand(graph, name, "x", x)
  y = inputs > 1 and operand(graph, name, "y", y) or nil
  z = inputs > 2 and operand(graph, name, "z", z) or nil
  local multiplies = name == "pow" and (y == 2 or y == 3) -- as a constant, such an exponent costs almost nothing
  local node = graph:apply(name, x, y, z, not multiplies and graph.hooks.number or nil)
  node.discontinuous = not derivatives[name] or name == "mod"
  return made(node)
end

---A function of tide.trace.rows, under the arguments and dtypes of the op of that name.
---@param name string
---@param x any a traced value
---@param dim any
---@param options {keepdim: boolean?, correction: number?, dtype: tide.Dtype?}
---@return any
function trace.reduce(name, x, dim, options)
  local node = trace.node_of(x)
  local graph, dtype = node.graph, options.dtype or node.dtype
  if not graph.hooks.has_rows then
    check.fail("%s: a traced value has no '%s'. It stands for one element", graph.name, name)
  end
  check.that(dim == -1, name, "dim", "-1 in a fused function", dim)
  if trace.kind(node.dtype) == "real" or name:find "softmax" or options.dtype and name == "mean" then
    check.that(trace.kind(dtype) == "real", name, options.dtype and "dtype" or "x", "floating point", dtype)
  elseif not (options.dtype or name == "max" or name == "min") then
    dtype = name == "sum" and "i64" or "f32"
  end
  local correction = (name == "var" or name == "std") and (options.correction or 1) or nil
  check.that(correction == correction, name, "correction", "a number", correction)
  local result = rows[name](dtype == "f64" and graph:cast(node, dtype) or node, correction)
  result = dtypes.accumulator[dtype] == result.dtype and result or graph:cast(result, dtype)
  return made(graph:node("relabel", options.keepdim and "kept" or "dropped", dtype, trace.TENSOR, result))
end

---@param x tide.Tensor
---@param index any a traced value
---@return any
function trace.subscript(x, index)
  local node = trace.node_of(index)
  if not node.graph.hooks.subscript then
    check.fail("%s: a tensor cannot be indexed by a traced value", node.graph.name)
  end
  return node.graph.hooks.subscript(x, node)
end

---@param graph tide.TraceGraph
---@param ok boolean
---@param ... any what the function returned, or its error
---@return tide.TraceNode[]
local function results_of(graph, ok, ...)
  if not ok and tostring((...)):find("number expected, got cdata", 1, true) then
    check.fail("%s: a traced value was given for a Lua number; write x:exp(), not math.exp(x)", graph.name)
  elseif not ok then
    error((...), 0)
  end
  local results, run = {...}, assert(graph.run)
  for i = 1, select("#", ...) do
    results[i] = trace.is_value(results[i]) and trace.node_of(results[i], graph) or results[i]
  end
  graph.run = nil
  for _, test in ipairs(run.tests) do
    if test.used_in ~= run then
      check.fail("%s: the result of %s is never used. %s", graph.name, test.op, NO_BRANCHES)
    end
  end
  for i = 1, math.max(select("#", ...), 1) do
    if not trace.is_value((select(i, ...))) and not (graph.hooks.number == nil and type(results[i]) == "number") then
      check.that(false, graph.name, "the function's result " .. i, "computed from its arguments", results[i])
    end
    results[i] = type(results[i]) == "number" and graph:constant(results[i], "f64") or results[i]
  end
  return results
end

---Calls a function. Its results must be traced values; or numbers, in a graph where those are constants.
---@param graph tide.TraceGraph
---@param fn function
---@param ... any its arguments, among them values from `trace.value`
---@return tide.TraceNode[] results
function trace.run(graph, fn, ...)
  if not branchless[fn] then
    local tested, place = find_branch(fn)
    if tested then
      check.fail("%s: %s branches on the result of %s. %s", graph.name, place, tested, NO_BRANCHES)
    end
    branchless[fn] = true
  end
  graph.run = {tests = {}, operations = 0, differentiable = autograd.enabled()}
  return (results_of(graph, pcall(fn, ...)))
end

---@param x any
---@return tide.Dtype
function methods.dtype(x)
  return nodes[x].dtype
end

---@param x any
---@param dtype tide.Dtype
---@return any
function methods.to(x, dtype)
  local node = trace.node_of(x)
  check.choice("to", "the dtype of a traced value", dtype, dtypes.bytes)
  local cast = node.graph:cast(node, dtype)
  if cast == node then
    return x
  end
  cast.discontinuous = not dtypes.accumulator[dtype]
  return made(cast)
end

---@param x any
---@return any
function methods.detach(x)
  local node = trace.node_of(x)
  return trace.value(node.graph:node("detach", true, node.dtype, node.priority, node))
end

---@param a any
---@param b? any
---@return string # the name of the graph that one of them belongs to
local function owner(a, b)
  local node = nodes[a] or nodes[b]
  return node and node.graph.name or "trace"
end

---@param x any
---@param key any
---@return function
function metatable.__index(x, key)
  if not methods[key] then
    check.fail("%s: a traced value has no '%s'. It has only the elementwise methods, to, dtype and detach; and in "
      .. "tide.fuse, reductions of a row", owner(x), tostring(key))
  end
  return methods[key]
end

---@param a any
---@param b any
---@return boolean # false, when an optional argument is compared with nil
function metatable.__eq(a, b)
  if type(a) ~= "nil" and type(b) ~= "nil" then
    check.fail("%s: == and ~= can give only true or false; traced values compare with :eq and :ne", owner(a, b))
  end
  return false
end

---@param a any
---@param b any
function metatable.__lt(a, b)
  check.fail("%s: < and > can give only true or false; traced values compare with :lt, :le, :gt and :ge", owner(a, b))
end
metatable.__le = metatable.__lt

---@param x any
---@return string
function metatable.__tostring(x)
  return "a traced " .. (nodes[x] and nodes[x].dtype or "value")
end

for _, name in ipairs {"add", "sub", "mul", "div", "mod", "pow", "neg"} do
  metatable[name == "neg" and "__unm" or "__" .. name] = function(x, y)
    return methods[name](x, y)
  end
end

return trace
