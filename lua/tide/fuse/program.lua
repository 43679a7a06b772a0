-- Expressions of "tensor" and "number" nodes, each of which names a position in the lists of a call. The GPU computes
-- them in one kernel, and the CPU op by op.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local evaluate = require "tide.fuse.evaluate"
local native = require "tide.native"
local source = require "tide.fuse.source"
local trace = require "tide.trace"

local kernels = native.kernels

---@class tide.FusedProgram
---@field roots tide.TraceNode[]
---@field nodes tide.TraceNode[] all, each after its operands
---@field tensors tide.TraceNode[] those that it reads
---@field numbers tide.TraceNode[] likewise
---@field is_epilogue? boolean the matrix kernel runs it, and sums its rows
---@field sources table<string, tide.KernelSource> by the kinds of its operands
local Program = {}
Program.__index = Program

---For the planner, which sees only the calls of `kernels.fuse`: the program that last ran each body.
---@type table<string, tide.FusedProgram>
Program.behind = setmetatable({}, {__mode = "v"})

---@param roots tide.TraceNode[]
---@return tide.FusedProgram
function Program.new(roots)
  local nodes, leaves = trace.sorted(roots), {tensor = {}, number = {}}
  for _, node in ipairs(nodes) do
    table.insert(leaves[node.op] or {}, node)
  end
  return setmetatable({roots = roots, nodes = nodes, tensors = leaves.tensor, numbers = leaves.number, sources = {}},
    Program)
end

---@param graph tide.TraceGraph
---@param copies table<tide.TraceNode, tide.TraceNode> what stands for each tensor and number there; it gains the rest
function Program:copy_to(graph, copies)
  for _, node in ipairs(self.nodes) do
    if not copies[node] then
      local copy = graph:node(node.op, node.detail, node.dtype, node.priority, copies[node[1]], copies[node[2]],
        copies[node[3]])
      copy.common, copy.number, copy.discontinuous = node.common, node.number, copy.discontinuous or node.discontinuous
      copies[node] = copy
    end
  end
end

---@param shape integer[] is widened to cover the sizes
---@param sizes integer[]
---@return integer[] shape
function Program.broadcast(shape, sizes)
  for dim = 0, #sizes - 1 do
    local have, size = shape[#shape - dim], sizes[#sizes - dim]
    if have and have ~= size and have ~= 1 and size ~= 1 then
      check.fail("fuse: shapes %s and %s do not broadcast", check.shape_text(shape), check.shape_text(sizes))
    elseif not have then
      table.insert(shape, 1, size)
    elseif have == 1 then
      shape[#shape - dim] = size
    end
  end
  return shape
end

---@param x tide.Tensor
---@param row_dims integer
---@return boolean # whether it has one value a row
local function is_single(x, row_dims)
  local sizes = row_dims > 0 and native.shape(x) or {}
  for dim = 0, row_dims - 1 do
    if (sizes[#sizes - dim] or 1) ~= 1 and (native.strides(x)[#sizes - dim] ~= 0 or native.numel(x) == 0) then
      return false
    end
  end
  return row_dims > 0
end

---@param tensors tide.Tensor[]
---@param numbers number[]
---@param outputs tide.Tensor[]
---@param row_dims integer
---@param shape integer[]
function Program:on_cpu(tensors, numbers, outputs, row_dims, shape)
  local values, results = autograd.with_mode(false, evaluate, self.nodes, tensors, numbers, shape, row_dims), {}
  for k, root in ipairs(self.roots) do
    local value, sizes, outer, single = values[root], {unpack(shape)}, {}, is_single(outputs[k], row_dims)
    for dim = 1, #shape do
      local own = dim - #shape + native.rank(value)
      if dim <= #shape - row_dims then
        outer[dim] = dim
      elseif single then
        value, sizes[dim] = own > 0 and value:size(own) > 1 and value:narrow(own, 1, 1) or value, 1
      end
    end
    value = kernels.expand(value, sizes)
    value = root.op == "sum_rows" and outer[1] and kernels.sum(value, outer) or value
    results[k] = kernels.clone(value, outputs[k]:dtype()) -- as an output may be an input
  end
  for k, result in ipairs(results) do
    kernels.copy(kernels.reshape(result, outputs[k]:shape()), outputs[k])
  end
end

---@param inputs tide.Tensor[]
---@param numbers number[]
---@param outputs tide.Tensor[]
---@param row_dims integer
---@return tide.KernelSource
function Program:source(inputs, numbers, outputs, row_dims)
  local ordinary = source.are_ordinary(self, numbers)
  local key = ordinary and "" or "!"
  for _, output in ipairs(outputs) do
    key = key .. native.dtype(output) .. (is_single(output, row_dims) and "." or ":")
  end
  for k = 1, row_dims > 0 and #inputs or 0 do
    key = key .. (is_single(inputs[k], row_dims) and "." or ":")
  end
  if not self.sources[key] then
    local kinds, singles = {}, {}
    for k, output in ipairs(outputs) do
      kinds[k] = {dtype = native.dtype(output), single = is_single(output, row_dims)}
    end
    for k, leaf in ipairs(self.tensors) do
      singles[leaf] = is_single(inputs[k], row_dims)
    end
    self.sources[key] = source.write(self, kinds, singles, ordinary)
  end
  return self.sources[key]
end

---@param numbers number[]
---@return string # as the kernels take them
function Program:numbers_text(numbers)
  local text = ""
  for _, leaf in ipairs(self.numbers) do
    text = ("%s%d%a "):format(text, dtypes.traits[leaf.dtype].code, numbers[leaf.detail])
  end
  return text
end

---Runs inside the kernel of `quantize`, whose matrix is the roots side by side.
---@param tensors tide.Tensor[] [rows,columns of a root]
---@param numbers number[]
---@param dtype tide.Dtype of the roots
---@param format tide.Dtype
---@param options? table these two as for `kernels.quantize`
function Program:run_as_prologue(tensors, numbers, dtype, format, options)
  local inputs, kinds = {tensors[1]}, {}
  for k, leaf in ipairs(self.tensors) do
    inputs[k] = tensors[leaf.detail]
  end
  for k = 1, #self.roots do
    kinds[k] = {dtype = dtype, single = false}
  end
  local body = source.write(self, kinds, {}, source.are_ordinary(self, numbers)).body
  kernels.quantize_fused(body, inputs, self:numbers_text(numbers), #kinds, dtype, format, options)
end

---Each output has the whole shape, or size 1 along the row; that of a "sum_rows" has size 1 along all the rest. One of
---the whole shape may be the very same elements as an input.
---@param tensors tide.Tensor[]
---@param numbers number[]
---@param outputs tide.Tensor[] one for each root
---@param row_dims? integer how many of the last dimensions make a row; by default none
---@param shape? integer[] by default, what the inputs and outputs broadcast to
function Program:run(tensors, numbers, outputs, row_dims, shape)
  local inputs = {}
  for k, leaf in ipairs(self.tensors) do
    inputs[k] = tensors[leaf.detail]
  end
  if not shape then
    shape = {}
    for k = 1, #inputs + #outputs do
      Program.broadcast(shape, native.shape(inputs[k] or outputs[k - #inputs]))
    end
  end
  if native.device(outputs[1]) == "cpu" then
    self:on_cpu(tensors, numbers, outputs, row_dims or 0, shape)
    return
  end
  local kernel, text = self:source(inputs, numbers, outputs, row_dims or 0), self:numbers_text(numbers)
  Program.behind[kernel.body] = self
  kernels.fuse(kernel.body, inputs, outputs, text, shape, kernel.passes and (row_dims or 0), kernel.passes)
end

---Runs inside the matrix kernel, which can sum over rows, but not along them. The first positions are the products'.
---@param a tide.Tensor [M,K]
---@param b tide.Tensor[] one [K,N], or a pair
---@param tensors tide.Tensor[] [M,N], for the positions after those
---@param numbers number[]
---@param outputs tide.Tensor[] [M,N], or [1,N] for a "sum_rows"
function Program:run_as_epilogue(a, b, tensors, numbers, outputs)
  local all, leaves, inputs, kinds = {}, {}, {}, {}
  for k, factor in ipairs(b) do
    all[k], leaves[k] = native.device(a) == "cpu" and kernels.matmul(a, factor), {dtype = native.dtype(a)}
  end
  if all[1] then
    self:on_cpu(table.move(tensors, 1, #tensors, #b + 1, all), numbers, outputs, 1, native.shape(all[1]))
    return
  end
  for _, leaf in ipairs(self.tensors) do
    leaves[leaf.detail <= #b and leaf.detail or #leaves + 1] = leaf
    inputs[#inputs + 1] = tensors[leaf.detail - #b]
  end
  for k, output in ipairs(outputs) do
    kinds[k] = {dtype = native.dtype(output), single = false}
  end
  local epilogue = {roots = self.roots, tensors = leaves, numbers = self.numbers, is_epilogue = true}
  local body = source.write(epilogue, kinds, {}, source.are_ordinary(self, numbers)).body
  kernels.product(a, b[1], outputs, {body = body, inputs = inputs, numbers = self:numbers_text(numbers), b2 = b[2]})
end

return Program
