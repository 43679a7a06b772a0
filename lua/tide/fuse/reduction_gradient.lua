-- The backward pass of a reduction as one kernel, from its derivative in tide.trace.rows.
local Program = require "tide.fuse.program"
local native = require "tide.native"
local rows = require "tide.trace.rows"
local trace = require "tide.trace"

local kernels = native.kernels
local graph = trace.graph("backward")

---@param name string
---@param dtype tide.Dtype x's
---@param grad_dtype tide.Dtype
---@param correction? number
---@return tide.FusedProgram
local function program_for(name, dtype, grad_dtype, correction)
  local x, grad = graph:node("tensor", 1, dtype, trace.TENSOR), graph:node("tensor", 2, grad_dtype, trace.TENSOR)
  local key = graph:node(name, correction or true, dtype, trace.TENSOR, grad)
  if not key.program then
    local result = rows[name](x, correction)
    local spanning = trace.spanning(trace.sorted {result}, function() return true end)
    key.program = Program.new {graph:gradients({result}, {grad}, spanning)[x]}
  end
  return key.program
end

---@param name string a function of tide.trace.rows
---@param x tide.Tensor
---@param grad tide.Tensor with the reduced dimensions kept
---@param dims integer[]
---@param correction? number
---@return tide.Tensor # x's gradient
return function(name, x, grad, dims, correction)
  local x_grad, order, is_reduced = kernels.empty(native.shape(x), native.dtype(x), native.device(x)), {}, {}
  for _, dim in ipairs(dims) do
    is_reduced[dim] = true
  end
  for _, wanted in ipairs {false, true} do
    for dim = 1, native.rank(x) do
      order[#order + 1] = (is_reduced[dim] or false) == wanted and dim or nil
    end
  end
  ---@param tensor tide.Tensor
  ---@return tide.Tensor
  local function as_rows(tensor) return order[1] and kernels.permute(tensor, order) or kernels.reshape(tensor, {1}) end
  local program = program_for(name, native.dtype(x), native.dtype(grad), correction)
  program:run({as_rows(x), as_rows(grad)}, {}, {as_rows(x_grad)}, math.max(#dims, 1))
  return x_grad
end
