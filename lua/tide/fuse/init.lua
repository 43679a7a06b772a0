-- tide.fuse. The function is traced anew on every call, which takes a few microseconds, with each number that it uses
-- as a parameter. So nothing that it reads can go stale, and the nodes that come back tell which kernel it needs.
local Program = require "tide.fuse.program"
local autograd = require "tide.autograd"
local check = require "tide.check"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local trace = require "tide.trace"

local kernels = native.kernels
local MAX_TENSORS, MAX_NUMBERS, MAX_RESULTS = 15, 128, 6

---@class tide.Fused what one trace compiles to
---@field forward tide.FusedProgram
---@field row_dims integer 1 if it has reductions, and otherwise 0
---@field dropped table<tide.TraceNode, boolean> the nodes that have lost the last dimension
---@field partial table<integer, tide.TraceNode[]> the inputs of each result that does not depend on them all
---@field layouts table<string, tide.FusedLayout>
---@field reads? table<integer, true> the positions of the tensors that backward may read

---@class tide.FusedLayout what depends on how the inputs broadcast
---@field spanning? table<tide.TraceNode, boolean> the nodes with more than one value a row, if there are reductions
---@field shared table<tide.TraceNode, boolean> the inputs that are the same for all rows
---@field backwards table<string, tide.FusedBackward>

---@class tide.FusedBackward
---@field passed table<integer, integer> for an input whose gradient is a result's, the position of that
---@field programs {program: tide.FusedProgram, leaves: tide.TraceNode[]}[] each gives the gradients of its leaves

---Without `keepdim`, a result would broadcast along the wrong dimension.
---@param nodes tide.TraceNode[]
---@return table<tide.TraceNode, boolean> dropped
---@return integer row_dims
local function find_dropped(nodes)
  local dropped, row_dims = {}, 0
  for _, node in ipairs(nodes) do
    local lacks, has = false, trace.is_reduction(node)
    row_dims = has and 1 or row_dims
    for _, operand in ipairs(node) do
      lacks, has = lacks or dropped[operand], has or not dropped[operand] and operand.priority == trace.TENSOR
    end
    if lacks and has then
      check.fail("fuse: a reduction needs {keepdim = true} if its result meets a tensor, or is reduced again")
    end
    dropped[node] = lacks or node.op == "relabel" and node.detail == "dropped"
  end
  return dropped, row_dims
end

---@param results tide.TraceNode[]
---@return tide.Fused
local function compile(results)
  local forward, partial = Program.new(results), {}
  for what, use in pairs {
    tensors = {#forward.tensors, MAX_TENSORS}, numbers = {#forward.numbers, MAX_NUMBERS},
    results = {#results, MAX_RESULTS},
  } do
    if use[1] > use[2] then
      check.fail("fuse: the function has %d %s, and the limit is %d", use[1], what, use[2])
    end
  end
  for k, result in ipairs(results) do
    local inputs = Program.new({result}).tensors
    partial[k] = #inputs < #forward.tensors and inputs or nil
  end
  local dropped, row_dims = find_dropped(forward.nodes)
  return {forward = forward, row_dims = row_dims, dropped = dropped, partial = partial, layouts = {}}
end

---@param leaves tide.TraceNode[]
---@param tensors tide.Tensor[]
---@return integer[] # the shape that they broadcast to
local function joint_shape(leaves, tensors)
  local joint = {}
  for _, leaf in ipairs(leaves) do
    Program.broadcast(joint, native.shape(tensors[leaf.detail]))
  end
  return joint
end

---The results of one kernel have one shape and one device.
---@param fused tide.Fused
---@param tensors tide.Tensor[]
---@return integer[] shape
---@return tide.Device
local function shape_and_device(fused, tensors)
  local all = fused.forward.tensors
  local whole, device = joint_shape(all, tensors), native.device(tensors[all[1].detail])
  for i = 2, #all do
    if native.device(tensors[all[i].detail]) ~= device then
      check.fail("fuse: one input is on cuda and another is on cpu; move some with :to(device)")
    end
  end
  for k, leaves in pairs(fused.partial) do
    local shape = check.shape_text(joint_shape(leaves, tensors))
    if shape ~= check.shape_text(whole) then
      check.fail("fuse: the results must have one shape, but result %d is %s and the inputs broadcast to %s", k, shape,
        check.shape_text(whole))
    end
  end
  if #whole < fused.row_dims then
    check.fail("fuse: the inputs have no dimension to reduce")
  end
  return whole, device
end

---@param fused tide.Fused
---@param tensors tide.Tensor[]
---@param shape integer[]
---@return tide.FusedLayout
local function layout_of(fused, tensors, shape)
  local key, spans, shared, length = "", {}, {}, shape[#shape]
  for _, leaf in ipairs(fused.row_dims > 0 and fused.forward.tensors or {}) do
    local x = tensors[leaf.detail]
    local size = native.rank(x) > 0 and native.size(x, -1) or 1
    spans[leaf], shared[leaf] = size == length, native.numel(x) == size and size > 0 and #shape > 1
    key = key .. (spans[leaf] and "s" or "-") .. (shared[leaf] and "s" or "-")
  end
  key = length == 1 and key .. "1" or key
  if not fused.layouts[key] then
    local nodes = fused.forward.nodes
    local spanning = fused.row_dims > 0 and trace.spanning(nodes, function(leaf) return spans[leaf] end) or nil
    for _, node in ipairs(nodes) do
      if spanning and trace.is_reduction(node) and not spanning[node[1]] and length ~= 1 then
        check.fail("fuse: a value that is reduced has 1 element a row, but the inputs' rows have %d", length)
      end
    end
    fused.layouts[key] = {spanning = spanning, shared = shared, backwards = {}}
  end
  return fused.layouts[key]
end

---@param shape integer[]
---@param length? integer
---@return integer[] # with another last size, or none
local function with_last(shape, length)
  local other = {unpack(shape)}
  other[#other] = length
  return other
end

---@param fused tide.Fused
---@param layout tide.FusedLayout
---@param given table<integer, any> the results that have a gradient; that of result k is the tensor at position -k
---@param needed table<integer, any> by the position of the input
---@return tide.FusedBackward
local function differentiate(fused, layout, given, needed)
  local graph, outputs, seeds = fused.forward.roots[1].graph, {}, {}
  for k, result in ipairs(fused.forward.roots) do
    if given[k] then
      outputs[#outputs + 1], seeds[#seeds + 1] = result, graph:node("tensor", -k, result.dtype, trace.TENSOR)
    end
  end
  local gradients, passed, roots, leaves = graph:gradients(outputs, seeds, layout.spanning), {}, {}, {}
  for _, leaf in ipairs(fused.forward.tensors) do
    local root = needed[leaf.detail] and gradients[leaf]
    root = root and (layout.shared[leaf] and graph:reduce("sum_rows", root) or graph:cast(root, leaf.dtype))
    if root and root.op == "tensor" and not layout.spanning then
      passed[leaf.detail] = root.detail
    elseif root then
      roots[#roots + 1], leaves[#leaves + 1] = root, leaf
    end
  end
  local programs = {}
  for first = 1, #roots, MAX_RESULTS do
    local last = math.min(first + MAX_RESULTS - 1, #roots)
    table.insert(programs, {program = Program.new {unpack(roots, first, last)}, leaves = {unpack(leaves, first, last)}})
  end
  return {passed = passed, programs = programs}
end

---@param node tide.Node
---@param ... tide.Tensor? the results' gradients
---@return table<integer, tide.Tensor>
local function backward(node, ...)
  local fused, layout, shape, grads, tensors, needed, key = node.fused, node.layout, node.shape, {...}, {}, {}, ""
  for k, root in ipairs(fused.forward.roots) do
    tensors[-k] = grads[k] and fused.dropped[root] and kernels.reshape(grads[k], with_last(shape, 1)) or grads[k]
    key = key .. (grads[k] and "1" or "0")
  end
  for input = 1, #node do
    tensors[input], needed[input] = node.saved[input], engine.needs(node, input)
    key = key .. (needed[input] and "1" or "0")
  end
  layout.backwards[key] = layout.backwards[key] or differentiate(fused, layout, grads, needed)
  local results = {}
  for input, position in pairs(layout.backwards[key].passed) do
    results[input] = native.alias(tensors[position])
  end
  for _, part in ipairs(layout.backwards[key].programs) do
    local outputs = {}
    for k, leaf in ipairs(part.leaves) do
      local sizes = layout.shared[leaf] and node.shapes[leaf.detail]
        or layout.spanning and not layout.spanning[leaf] and with_last(shape, 1) or shape
      outputs[k] = kernels.empty(sizes, part.program.roots[k].dtype, node.device)
      results[leaf.detail] = outputs[k]
    end
    part.program:run(tensors, node.numbers, outputs, fused.row_dims, shape)
  end
  for input, gradient in pairs(results) do
    results[input] = autograd.sum_to(gradient, node.shapes[input])
  end
  return results
end

---@param fused tide.Fused
---@param layout tide.FusedLayout
---@return table<integer, true>
local function find_reads(fused, layout)
  local every, reads = setmetatable({}, {__index = function() return true end}), {}
  local given = {}
  for k, result in ipairs(fused.forward.roots) do
    given[k] = trace.kind(result.dtype) == "real"
  end
  for _, part in ipairs(differentiate(fused, layout, given, every).programs) do
    for _, leaf in ipairs(part.program.tensors) do
      reads[leaf.detail] = true
    end
  end
  return reads
end

---@param node tide.Node with the call's `fused`, `layout`, `numbers`, `shape` and `device`
---@param results tide.Tensor[]
---@param tensors tide.Tensor[]
local function record(node, results, tensors)
  local fused, inputs = node.fused, {}
  fused.reads = fused.reads or find_reads(fused, node.layout)
  node.name, node.backward, node.returns_list, node.saved, node.shapes = "fuse", backward, true, {}, {}
  for _, leaf in ipairs(fused.forward.tensors) do
    local at, x = leaf.detail, tensors[leaf.detail]
    inputs[at], node.saved[at], node.shapes[at] = x, fused.reads[at] and x, native.shape(x)
  end
  autograd.record_many(results, node, inputs, #tensors)
end

---@param fused tide.Fused
---@param tensors tide.Tensor[]
---@param numbers number[]
---@return tide.Tensor ...
local function run(fused, tensors, numbers)
  local shape, device = shape_and_device(fused, tensors)
  local layout, results = layout_of(fused, tensors, shape), {}
  for k, root in ipairs(fused.forward.roots) do
    local is_single = layout.spanning and not layout.spanning[root]
    results[k] = kernels.empty(is_single and with_last(shape, 1) or shape, root.dtype, device)
  end
  fused.forward:run(tensors, numbers, results, fused.row_dims, shape)
  for k, root in ipairs(fused.forward.roots) do
    results[k] = fused.dropped[root] and kernels.reshape(results[k], with_last(shape)) or results[k]
  end
  for _, leaf in ipairs(fused.forward.tensors) do
    if autograd.tracks(tensors[leaf.detail]) then
      record({fused = fused, layout = layout, numbers = numbers, shape = shape, device = device}, results, tensors)
      break
    end
  end
  return unpack(results)
end

---Turns a function of elements and rows into one GPU kernel forward and one backward. Its tensors broadcast, and may
---have any strides and dtypes; half precision is computed in f32. Numbers are parameters of the kernel, wherever the
---function gets them, so a new value compiles nothing. Inside, a tensor argument has the elementwise methods and
---operators; `to`, `dtype` and `detach`; and along dimension -1, `sum`, `mean`, `max`, `min`, `var`, `std`, `norm`,
---`logsumexp`, `softmax` and `log_softmax`. The limits are 15 tensors, 128 numbers, 256 operations, and 6 results, of
---one shape or one value a row. On the CPU the ops run one by one, under the same rules.
---
---Example:
---
---    local swiglu = tide.fuse(function(a, b) return a:silu() * b end)
---    print(swiglu(tide.randn {2, 4}, tide.randn {4}))
---@generic F: function
---@param fn F
---@return F
local function fuse(fn)
  check.callable("fuse", "fn", fn)
  local graph, tensors, numbers

  ---@param x tide.Tensor
  ---@return tide.TraceNode
  local function tensor_node(x)
    local at = 1
    while tensors[at] and not rawequal(tensors[at], x) do
      at = at + 1
    end
    tensors[at] = x
    return graph:node("tensor", at, native.dtype(x), native.rank(x) == 0 and trace.SCALAR or trace.TENSOR)
  end

  ---@param value number
  ---@param dtype tide.Dtype
  ---@return tide.TraceNode
  local function number_node(value, dtype)
    numbers[#numbers + 1] = value
    return graph:node("number", #numbers, dtype, trace.NUMBER)
  end

  graph = trace.graph("fuse", {tensor = tensor_node, number = number_node, has_rows = true})
  return function(...)
    local arguments, count = {...}, select("#", ...)
    for i = 1, count do
      if trace.is_value(arguments[i]) then -- it becomes a part of the function that is being traced
        return fn(...)
      end
    end
    local its_tensors, its_numbers = {}, {}
    tensors, numbers = its_tensors, its_numbers
    for i = 1, count do
      if native.is_tensor(arguments[i]) then
        arguments[i] = trace.value(tensor_node(arguments[i]))
      end
    end
    local results = trace.run(graph, fn, unpack(arguments, 1, count))
    tensors = nil
    local whole = graph:node("results", true, "bool", trace.TENSOR, unpack(results))
    whole.fused = whole.fused or compile(results)
    return run(whole.fused, its_tensors, its_numbers)
  end
end

return fuse
