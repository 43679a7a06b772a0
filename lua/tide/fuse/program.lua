-- One direction of a fused function: expressions of its "tensor" and "number" nodes, each of which names a position in
-- the lists of a call. The GPU computes them in one kernel, and the CPU op by op.
local autograd = require "tide.autograd"
local cuda = require "tide.trace.cuda"
local dtypes = require "tide.dtypes"
local evaluate = require "tide.fuse.evaluate"
local native = require "tide.native"
local trace = require "tide.trace"

local kernels = native.kernels

---@class tide.FusedProgram
---@field roots tide.TraceNode[]
---@field nodes tide.TraceNode[] all, each after its operands
---@field tensors tide.TraceNode[] those that it reads
---@field numbers tide.TraceNode[] likewise
---@field body? string
---@field codes? integer[] of the results' dtypes
local Program = {MAX_RESULTS = 6}
Program.__index = Program

---@param roots tide.TraceNode[]
---@return tide.FusedProgram
function Program.new(roots)
  local nodes, leaves = trace.sorted(roots), {tensor = {}, number = {}}
  for _, node in ipairs(nodes) do
    table.insert(leaves[node.op] or {}, node)
  end
  return setmetatable({roots = roots, nodes = nodes, tensors = leaves.tensor, numbers = leaves.number}, Program)
end

function Program:write_body()
  local read, values, all_half = {}, {}, true
  for macro, leaves in pairs {INPUT = self.tensors, NUMBER = self.numbers} do
    for k, leaf in ipairs(leaves) do
      read[leaf] = ("%s(%d, %s)"):format(macro, k - 1, cuda.type(leaf.dtype))
    end
  end
  self.codes = {}
  for k, root in ipairs(self.roots) do
    all_half = all_half and cuda.type(root.dtype) ~= root.dtype
    values[k] = root.op == "cast" and not root.discontinuous and root[1] or root -- the store rounds it anyway
    self.codes[k] = dtypes.traits[root.dtype].code
  end
  ---@param leaf tide.TraceNode
  ---@return string
  local function leaf_text(leaf) return read[leaf] end
  local body, names = cuda.statements(values, {tensor = leaf_text, number = leaf_text}, all_half)
  for k, name in ipairs(names) do
    body = ("%s OUTPUT(%d, %s)"):format(body, k - 1, name)
  end
  self.body = body
end

---@param shape integer[] is widened to cover x
---@param x tide.Tensor
local function broadcast(shape, x)
  local sizes = x:shape()
  while #shape < #sizes do
    table.insert(shape, 1, 1)
  end
  for dim, size in ipairs(sizes) do
    local at = #shape - #sizes + dim
    shape[at] = shape[at] == 1 and size or shape[at]
  end
end

---@param tensors tide.Tensor[]
---@param outputs? tide.Tensor[]
---@return integer[] # what they broadcast to, if they do
function Program:shape(tensors, outputs)
  local shape = {}
  for _, leaf in ipairs(self.tensors) do
    broadcast(shape, tensors[leaf.detail])
  end
  for _, output in ipairs(outputs or {}) do
    broadcast(shape, output)
  end
  return shape
end

---@param tensors tide.Tensor[]
---@param numbers number[]
---@param outputs tide.Tensor[]
---@param row_dims integer
---@param shape integer[]
function Program:on_cpu(tensors, numbers, outputs, row_dims, shape)
  local values, results = autograd.with_mode(false, evaluate, self.nodes, tensors, numbers, shape, row_dims), {}
  for k, root in ipairs(self.roots) do
    local value, sizes, outer = kernels.expand(values[root], shape), outputs[k]:shape(), {}
    for dim = 1, #shape do
      if dim <= #shape - row_dims then
        outer[dim] = dim
      elseif (sizes[#sizes - #shape + dim] or 1) == 1 and shape[dim] ~= 1 then
        value = shape[dim] > 0 and value:narrow(dim, 1, 1) or kernels.expand(values[root], {unpack(sizes)})
      end
    end
    value = root.op == "sum_rows" and outer[1] and kernels.sum(value, outer) or value
    results[k] = kernels.reshape(kernels.clone(value, outputs[k]:dtype()), sizes) -- an output may be an input
  end
  for k, result in ipairs(results) do
    kernels.copy(result, outputs[k])
  end
end

---@param tensors tide.Tensor[]
---@param numbers number[]
---@param outputs? tide.Tensor[]
---@param row_dims? integer
---@param shape? integer[]
---@return tide.Tensor[]
function Program:run(tensors, numbers, outputs, row_dims, shape)
  if native.device(outputs and outputs[1] or tensors[self.tensors[1].detail]) == "cpu" then
    shape = shape or self:shape(tensors, outputs)
    if not outputs then
      outputs = {}
      for k, root in ipairs(self.roots) do
        outputs[k] = kernels.empty(shape, root.dtype, "cpu")
      end
    end
    self:on_cpu(tensors, numbers, outputs, row_dims or 0, shape)
    return outputs
  elseif not self.body then
    self:write_body()
  end
  local inputs, text = {}, ""
  for k, leaf in ipairs(self.tensors) do
    inputs[k] = tensors[leaf.detail]
  end
  for _, leaf in ipairs(self.numbers) do
    text = ("%s%d%a "):format(text, dtypes.traits[leaf.dtype].code, numbers[leaf.detail])
  end
  return {kernels.fuse(self.body, inputs, text, self.codes)}
end

return Program
