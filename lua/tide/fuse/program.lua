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
---@field tensors tide.TraceNode[] those that it reads
---@field numbers tide.TraceNode[] likewise
---@field body? string
---@field codes? integer[] of the results' dtypes
local Program = {MAX_RESULTS = 6}
Program.__index = Program

---@param roots tide.TraceNode[]
---@return tide.FusedProgram
function Program.new(roots)
  local leaves = {tensor = {}, number = {}}
  for _, node in ipairs(trace.sorted(roots)) do
    table.insert(leaves[node.op] or {}, node)
  end
  return setmetatable({roots = roots, tensors = leaves.tensor, numbers = leaves.number}, Program)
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

---@param tensors tide.Tensor[]
---@param numbers number[]
---@return tide.Tensor[]
function Program:on_cpu(tensors, numbers)
  local results = autograd.with_mode(false, evaluate, self.roots, {
    tensor = function(leaf) return tensors[leaf.detail] end,
    number = function(leaf) return numbers[leaf.detail] end,
  })
  for k, result in ipairs(results) do
    local fresh = result:dtype() == self.roots[k].dtype and self.roots[k].common and native.owns_storage(result)
    for earlier = 1, k - 1 do
      fresh = fresh and not native.shares_storage(result, results[earlier])
    end
    results[k] = fresh and result or kernels.clone(result, self.roots[k].dtype)
  end
  return results
end

---@param tensors tide.Tensor[]
---@param numbers number[]
---@return tide.Tensor[] # new and contiguous, with no history
function Program:run(tensors, numbers)
  if native.device(tensors[self.tensors[1].detail]) == "cpu" then
    return self:on_cpu(tensors, numbers)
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
