-- Expressions of "tensor" and "number" nodes, each of which names a position in the lists of a call. The GPU computes
-- them in one kernel, and the CPU op by op.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local evaluate = require "tide.fuse.evaluate"
local native = require "tide.native"
local rows = require "tide.trace.rows"
local source = require "tide.fuse.source"
local trace = require "tide.trace"
local util = require "tide.util"

local kernels = native.kernels

---@class tide.FusedProgram
---@field roots tide.TraceNode[]
---@field nodes tide.TraceNode[] all, each after its operands
---@field tensors tide.TraceNode[] those that it reads
---@field numbers tide.TraceNode[] likewise
---@field is_inlined? boolean another kernel runs it for each element, and does its sums
---@field epilogues? table<integer, tide.Epilogue> by the length of the rows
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

---For another kernel, which runs it for each element, and does any sums itself.
---@param leaves tide.TraceNode[] that kernel's inputs, in order
---@param kinds tide.Dtype[] of its outputs
---@param numbers number[]
---@return string body
---@return string numbers
function Program:inlined(leaves, kinds, numbers)
  local ordinary, outputs = source.are_ordinary(self, numbers), {}
  local key = ("inlined %s %d %s"):format(ordinary, #leaves, table.concat(kinds))
  if not self.sources[key] then
    for k, dtype in ipairs(kinds) do
      outputs[k] = {dtype = dtype, single = false}
    end
    self.sources[key] = source.write(util.merged(self, {tensors = leaves, is_inlined = true}), outputs, {}, ordinary)
  end
  return self.sources[key].body, self:numbers_text(numbers)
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
    kinds[k] = dtype
  end
  local body, text = self:inlined(self.tensors, kinds, numbers)
  kernels.quantize_fused(body, inputs, text, #kinds, dtype, format, options)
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

---@param op function `kernels.product`, or one with its parameters
---@param factors tide.Tensor[] for one term or two: its a [M,K], followed by a b [K,N] for each product
---@param count 1|2 of the products
---@param outputs tide.Tensor[]
---@param options table gets the other factors
function Program.multiply(op, factors, count, outputs, options)
  options.b2 = count == 2 and factors[3] or nil
  options.next_a, options.next_b, options.next_b2 = unpack(factors, count + 2, count + 4)
  op(factors[1], factors[2], outputs, options)
end

---@param root tide.TraceNode
---@param columns integer
---@return tide.TraceNode? operand if it is a reduction of each row that the matrix kernel has
---@return string? option of `kernels.product` that asks for it, unless it is a sum
local function reduced_by(root, columns)
  local node = root
  while node.op == "detach" or node.op == "cast" and node.dtype == root.dtype do
    node = node[1]
  end
  local largest = node.op == "where" and node[2].op == "detach" and node[2][1]
  if largest and largest.op == "row_max" and node == rows.logsumexp(largest[1]) then
    return largest[1], "row_logsumexp"
  elseif node.op == "row_max" then
    return node[1], "row_max"
  end
  return node.op == "row_sum" and node[1] or node.op == "row_mean" and node.graph:apply("mul", node[1], 1 / columns)
    or nil
end

---A program as the matrix kernel runs it, which does the reductions itself.
---@class tide.Epilogue
---@field program tide.FusedProgram
---@field row_max integer a bit for each root
---@field row_logsumexp integer

---@param columns integer
---@return tide.Epilogue? # nil unless each reduction of a row is a root, and one that the kernel has
function Program:as_epilogue(columns)
  self.epilogues = self.epilogues or {}
  if self.epilogues[columns] then
    return self.epilogues[columns]
  end
  local epilogue, roots = {row_max = 0, row_logsumexp = 0}, {}
  for k, root in ipairs(self.roots) do
    local operand, option = reduced_by(root, columns)
    roots[k] = operand and root.graph:reduce("sum_rows", operand) or root -- which leaves the reduction to the kernel
    if option then
      epilogue[option] = epilogue[option] + 2 ^ (k - 1)
    end
  end
  epilogue.program = Program.new(roots)
  for _, node in ipairs(epilogue.program.nodes) do
    if trace.is_reduction(node) or node.op == "length" then
      return nil
    end
  end
  self.epilogues[columns] = epilogue
  return epilogue
end

---@param x tide.Tensor a matrix
---@param shape integer[]
---@param swap? integer
---@return tide.Tensor # of that shape, as the matrix kernel reads it
local function repeated(x, shape, swap)
  local height, width = unpack(native.shape(x))
  x = kernels.expand(kernels.reshape(x, {1, height, 1, width}), {shape[1] / height, height, shape[2] / width, width})
  return kernels.reshape(swap and kernels.flip(kernels.reshape(x, {-1, 2, swap}), 2) or x, shape)
end

---Runs inside the matrix kernel. The first positions are the products'.
---@param factors tide.Tensor[] as for `multiply`
---@param tensors tide.Tensor[] matrices that repeat to [M,N], for the positions after those
---@param numbers number[]
---@param outputs tide.Tensor[] [M,N]; or [1,N] for a "sum_rows", and [M,1] for a reduction of each row
---@param form table `count` as for `multiply`; `costly`, `swap`, `a_squares` and `eps` as for `kernels.product`; and
---`swapped`, with the swap of each such tensor
function Program:run_as_epilogue(factors, tensors, numbers, outputs, form)
  local a, count, next_a, swap = factors[1], form.count, factors[form.count + 2], form.swap
  local shape, sums = {native.size(a, 1), native.size(factors[2], 2)}, swap and 2 or count
  if native.device(a) == "cpu" then
    local all = {}
    for k = 1, count do
      all[k] = next_a and kernels.matmul_pair(a, factors[1 + k], next_a, factors[count + 2 + k])
        or kernels.matmul(a, factors[1 + k])
    end
    all[2] = swap and repeated(all[1], shape, swap) or all[2]
    for k, x in ipairs(tensors) do
      all[sums + k] = repeated(x, shape, form.swapped[k])
    end
    self:on_cpu(all, numbers, outputs, 1, shape)
    return
  end
  local leaves, inputs, kinds, swapped = {}, {}, {}, 0
  for k = 1, sums do
    leaves[k] = {dtype = native.dtype(a)}
  end
  for _, leaf in ipairs(self.tensors) do
    leaves[leaf.detail <= sums and leaf.detail or #leaves + 1] = leaf
    swapped = swapped + (form.swapped[leaf.detail - sums] and 2 ^ #inputs or 0)
    inputs[#inputs + 1] = tensors[leaf.detail - sums]
  end
  for k, output in ipairs(outputs) do
    kinds[k] = native.dtype(output)
  end
  local epilogue = assert(self:as_epilogue(shape[2]))
  local options = {
    inputs = inputs, row_max = epilogue.row_max, row_logsumexp = epilogue.row_logsumexp, costly = form.costly,
    swap = swap, swapped = swapped, a_squares = form.a_squares, eps = form.eps,
  }
  options.body, options.numbers = epilogue.program:inlined(leaves, kinds, numbers)
  Program.multiply(kernels.product, factors, count, outputs, options)
end

---Runs inside the loss of a product. Its roots are a logit and its slope, and its one tensor is the product.
---@param x tide.Tensor [rows,width]
---@param weight tide.Tensor [classes,width]
---@param targets tide.Tensor
---@param numbers number[]
---@param wants boolean[] the gradient of x, and of the weight
---@param options table as for `kernels.linear_cross_entropy_forward`
---@return tide.Tensor loss
---@return tide.Tensor factor
---@return tide.Tensor x_sums
---@return tide.Tensor weight_sums
---@return tide.Tensor row_factors all as `kernels.linear_cross_entropy_fused` gives them
function Program:run_as_curve(x, weight, targets, numbers, wants, options)
  local dtype = self.roots[1].dtype
  if native.device(x) == "cuda" then
    local body, text = self:inlined(self.tensors, {dtype, dtype}, numbers)
    body = body:gsub("OUTPUT%(0, (%w+)%)", "logit = %1;"):gsub("OUTPUT%(1, (%w+)%)", "slope = %1;")
    return kernels.linear_cross_entropy_fused(body, text, x, weight, targets, wants[1], wants[2], options)
  end
  local products, real = kernels.linear_forward(x, weight), dtypes.accumulator[dtype]
  local logits, slopes = kernels.clone(products, dtype), kernels.clone(products, real)
  self:run({products}, numbers, {logits, slopes})
  local loss, statistics = kernels.cross_entropy_forward(logits, targets, options)
  local one = kernels.clone(loss)
  kernels.copy(1, one)
  local grad = kernels.mul_backward(slopes, kernels.cross_entropy_backward(one, logits, targets, statistics, options))
  return loss, one, kernels.matmul(grad, kernels.clone(weight, real)),
    kernels.matmul(kernels.transpose(grad), kernels.clone(x, real)), kernels.clone(one)
end

return Program
