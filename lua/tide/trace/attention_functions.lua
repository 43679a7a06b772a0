-- Traces attention's `score` and `visible`. Each call traces afresh, so nothing that they use goes stale.
local autograd = require "tide.autograd"
local check = require "tide.check"
local code = require "tide.trace.attention_code"
local native = require "tide.native"
local trace = require "tide.trace"
local util = require "tide.util"

local MAX_TENSORS, MAX_RANK, MAX_NODES = 8, 4, 256 -- as in kernels/attention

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
    elseif trace.kind(last.dtype) ~= "integer" or code.depending_on({last}, "score")[last] then
      check.fail("attention: an index must be an integer that does not depend on the score, got %s", last.dtype)
    elseif count == x:rank() then
      return trace.must_be_used(read(x, ...))
    end
    local function refuse()
      check.fail("attention: %s must be indexed in each dimension, not just %d", native.describe(x), count)
    end
    return setmetatable({}, {
      __add = refuse, __sub = refuse, __mul = refuse, __div = refuse, __unm = refuse,
      __index = function(_, index)
        if type(index) == "number" then
          return part_of(x:select(count + 1, index), unpack(indices, 1, count))
        end
        indices[count + 1] = trace.is_value(index) and trace.node_of(index, graph) or refuse()
        return part_of(x, unpack(indices))
      end,
    })
  end

  graph.hooks.subscript = part_of
  ---@param x tide.Tensor
  ---@return tide.TraceNode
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
    roots[1] = graph:cast(roots[1], roots[1].dtype == "f64" and "f64" or "f32")
    roots[2] = graph:gradients({roots[1]}, {graph:constant(1, "f32")})[score] or graph:constant(0, "f32")
  end
  if #trace.sorted(roots) > MAX_NODES then
    check.fail("attention: %s takes %d operations, and the limit is %d", name, #trace.sorted(roots), MAX_NODES)
  end
  return roots
end

---@param q tide.Tensor
---@param options tide.AttentionOptions
---@return table # the options as the kernels take them
return function(q, options)
  check.tensor("attention", "q", q)
  local traced, tensors = util.merged(options), {}
  local graph = new_graph(q:device(), tensors)
  local score = options.score ~= nil and run(graph, "score", options.score)
  local visible = options.visible ~= nil and run(graph, "visible", options.visible)
  traced.traced_tensors = tensors
  if q:device() == "cpu" then
    traced.score, traced.visible = score and code.program(score) or nil, visible and code.program(visible) or nil
  else
    code.write_cuda(traced, score, visible, q:dtype() == "bf16")
  end
  return traced
end
