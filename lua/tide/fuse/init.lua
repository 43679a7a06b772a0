-- tide.fuse. The function is traced anew on every call, which takes a few microseconds, with each number that it uses
-- as a parameter. So nothing that it reads can go stale, and the nodes that come back tell which kernel it needs.
local Program = require "tide.fuse.program"
local autograd = require "tide.autograd"
local check = require "tide.check"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local trace = require "tide.trace"

local MAX_TENSORS, MAX_NUMBERS, MAX_RESULTS = 15, 128, Program.MAX_RESULTS

---@class tide.Fused what one trace compiles to
---@field forward tide.FusedProgram
---@field partial table<integer, tide.TraceNode[]> the inputs of each result that does not depend on them all
---@field backwards table<string, tide.FusedBackward>
---@field reads? table<integer, true> the positions of the tensors that backward may read

---@class tide.FusedBackward
---@field gradients table<integer, tide.TraceNode> by the position of the input
---@field programs tide.FusedProgram[]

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
  return {forward = forward, partial = partial, backwards = {}}
end

---@param leaves tide.TraceNode[]
---@param tensors tide.Tensor[]
---@return string # the shape that they broadcast to, if they do
local function joint_shape(leaves, tensors)
  local joint = {}
  for _, leaf in ipairs(leaves) do
    local shape = tensors[leaf.detail]:shape()
    while #joint < #shape do
      table.insert(joint, 1, 1)
    end
    for dim, size in ipairs(shape) do
      joint[#joint - #shape + dim] = size ~= 1 and size or joint[#joint - #shape + dim]
    end
  end
  return check.shape_text(joint)
end

---The results of one kernel have one shape and one device.
---@param fused tide.Fused
---@param tensors tide.Tensor[]
local function check_alike(fused, tensors)
  local all = fused.forward.tensors
  for k, leaves in pairs(fused.partial) do
    local shape, whole = joint_shape(leaves, tensors), joint_shape(all, tensors)
    if shape ~= whole then
      check.fail("fuse: the results must have one shape, but result %d is %s and the inputs broadcast to %s", k, shape,
        whole)
    elseif tensors[leaves[1].detail]:device() ~= tensors[all[1].detail]:device() then
      check.fail("fuse: the inputs are on both cpu and cuda; move some with :to(device)")
    end
  end
end

---@param fused tide.Fused
---@param given table<integer, any> the results that have a gradient; that of result k is the tensor at position -k
---@param needed table<integer, any> by the position of the input
---@return tide.FusedBackward
local function differentiate(fused, given, needed)
  local graph, outputs, seeds = fused.forward.roots[1].graph, {}, {}
  for k, result in ipairs(fused.forward.roots) do
    if given[k] then
      outputs[#outputs + 1], seeds[#seeds + 1] = result, graph:node("tensor", -k, result.dtype, trace.TENSOR)
    end
  end
  local all, gradients, roots, listed = graph:gradients(outputs, seeds), {}, {}, {}
  for _, leaf in ipairs(fused.forward.tensors) do
    local gradient = needed[leaf.detail] and all[leaf] and graph:cast(all[leaf], leaf.dtype) or nil
    gradients[leaf.detail] = gradient
    if gradient and gradient.op ~= "tensor" and not listed[gradient] then
      roots[#roots + 1], listed[gradient] = gradient, true
    end
  end
  local programs = {}
  for first = 1, #roots, MAX_RESULTS do
    programs[#programs + 1] = Program.new {unpack(roots, first, math.min(first + MAX_RESULTS - 1, #roots))}
  end
  return {gradients = gradients, programs = programs}
end

---@param node tide.Node
---@param ... tide.Tensor? the results' gradients
---@return table<integer, tide.Tensor>
local function backward(node, ...)
  local fused, grads, tensors, needed, key = node.fused, {...}, {}, {}, ""
  for k = 1, #fused.forward.roots do
    tensors[-k], key = grads[k], key .. (grads[k] and "1" or "0")
  end
  for input = 1, #node do
    tensors[input], needed[input] = node.saved[input], engine.needs(node, input)
    key = key .. (needed[input] and "1" or "0")
  end
  fused.backwards[key] = fused.backwards[key] or differentiate(fused, grads, needed)
  local values, results = {}, {}
  for _, program in ipairs(fused.backwards[key].programs) do
    for k, value in ipairs(program:run(tensors, node.numbers)) do
      values[program.roots[k]] = value
    end
  end
  for input, gradient in pairs(fused.backwards[key].gradients) do
    local value = values[gradient] or tensors[gradient.detail]
    results[input] = autograd.sum_to(native.alias(value), node.shapes[input])
  end
  for _, value in pairs(values) do
    native.release(value)
  end
  return results
end

---@param fused tide.Fused
---@return table<integer, true>
local function find_reads(fused)
  local every, reads = setmetatable({}, {__index = function() return true end}), {}
  local given = {}
  for k, result in ipairs(fused.forward.roots) do
    given[k] = trace.kind(result.dtype) == "real"
  end
  for _, program in ipairs(differentiate(fused, given, every).programs) do
    for _, leaf in ipairs(program.tensors) do
      reads[leaf.detail] = true
    end
  end
  return reads
end

---@param fused tide.Fused
---@param results tide.Tensor[]
---@param tensors tide.Tensor[]
---@param numbers number[]
local function record(fused, results, tensors, numbers)
  fused.reads = fused.reads or find_reads(fused)
  local inputs, saved, shapes = {}, {}, {}
  for _, leaf in ipairs(fused.forward.tensors) do
    local at, x = leaf.detail, tensors[leaf.detail]
    inputs[at], saved[at], shapes[at] = x, fused.reads[at] and x, autograd.shape_if_broadcast(x, results[1])
  end
  autograd.record_many(results, {
    name = "fuse", backward = backward, returns_list = true, saved = saved, fused = fused, numbers = numbers,
    shapes = shapes,
  }, inputs, #tensors)
end

---@param fused tide.Fused
---@param tensors tide.Tensor[]
---@param numbers number[]
---@return tide.Tensor ...
local function run(fused, tensors, numbers)
  check_alike(fused, tensors)
  local results = fused.forward:run(tensors, numbers)
  for _, leaf in ipairs(fused.forward.tensors) do
    if autograd.tracks(tensors[leaf.detail]) then
      record(fused, results, tensors, numbers)
      break
    end
  end
  return unpack(results)
end

---Turns an elementwise function into one GPU kernel forward and one backward. Its tensors broadcast, and may have any
---strides and dtypes; half precision is computed in f32. Numbers are parameters of the kernel, wherever the function
---gets them, so a new value compiles nothing. Inside, a tensor argument stands for one element: it has the elementwise
---methods and operators, and `to`, `dtype` and `detach`. The limits are 15 tensors, 128 numbers, 256 operations, and
---6 results of one shape. On the CPU the ops run one by one, under the same rules.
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

  graph = trace.graph("fuse", {tensor = tensor_node, number = number_node})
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
