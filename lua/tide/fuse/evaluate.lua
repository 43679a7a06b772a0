-- Computes a graph on the CPU, one op after another. As in a kernel, half precision is held in f32.
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local trace = require "tide.trace"

local kernels = native.kernels
local KEEP = {keepdim = true}

---@param x tide.Tensor
---@param dtype tide.Dtype
---@return tide.Tensor
local function to(x, dtype)
  return native.dtype(x) == dtype and x or kernels.clone(x, dtype)
end

---@param centred boolean
---@param root boolean
---@param averaged boolean
---@return fun(x: tide.Tensor, dims: integer[], count: number): tide.Tensor
local function squares(centred, root, averaged)
  return function(x, dims, count)
    local options = {keepdim = true, root = root, centred = centred, divisor = averaged and count or 1}
    return (kernels.sum_squares(x, dims, options))
  end
end

---@type table<string, fun(x: tide.Tensor, dims: integer[], count: number): tide.Tensor>
local reductions = {
  row_sum = function(x, dims) return kernels.sum(x, dims, KEEP) end,
  row_mean = function(x, dims) return kernels.mean(x, dims, KEEP) end,
  row_max = function(x, dims) return kernels.max(x, dims, KEEP) end,
  row_min = function(x, dims) return kernels.min(x, dims, KEEP) end,
  row_norm = squares(false, true, false), row_rms = squares(false, true, true),
  row_var = squares(true, false, true), row_std = squares(true, true, true),
  row_sum_exp = function(x, dims)
    local largest = x:max(dims, KEEP)
    return (x - largest:eq(-math.huge):where(0, largest)):exp():sum(dims, KEEP)
  end,
}
local OF_NOTHING = {row_max = -math.huge, row_min = math.huge, row_sum_exp = 0}

---@param value number
---@param dtype tide.Dtype
---@return tide.Tensor
local function scalar(value, dtype)
  local x = kernels.empty({}, dtype, "cpu")
  kernels.copy(value, x)
  return x
end

---@param node tide.TraceNode a function of kernels/elementwise/functions.h
---@param operands tide.Tensor[]
---@return tide.Tensor
local function apply(node, operands)
  local rule = native.elementwise[node.op].rule
  for i, operand in ipairs(node) do
    if rule == "test" and operand.priority == trace.NUMBER and dtypes.accumulator[node.common] then
      operands[i] = to(operands[i], node.common) -- a test sees a number as the tensor would hold it
    end
    operands[i] = to(operands[i], rule == "select" and i == 1 and "bool" or dtypes.traits[node.common].accumulator)
  end
  return kernels[node.op](unpack(operands))
end

---@param nodes tide.TraceNode[] each after its operands
---@param tensors tide.Tensor[]
---@param numbers number[]
---@param shape integer[]
---@param row_dims integer
---@return table<tide.TraceNode, tide.Tensor> # each broadcasts to the shape; that of a "sum_rows" is yet to be summed
return function(nodes, tensors, numbers, shape, row_dims)
  local value, dims, row, length = {}, {}, {}, 1
  for i = 1, row_dims do
    dims[i], row[i] = #shape - row_dims + i, shape[#shape - row_dims + i]
    length = length * row[i]
  end
  for _, node in ipairs(nodes) do
    local op, result = node.op, value[node[1]]
    if op == "tensor" then
      result = tensors[node.detail]
    elseif op == "constant" or op == "number" then
      result = scalar(node.number or numbers[node.detail], node.dtype)
    elseif op == "length" or length == 0 and OF_NOTHING[op] then
      result = scalar(OF_NOTHING[op] or length, node.dtype)
    elseif op == "column" then
      result = kernels.empty(row, "i64", "cpu")
      kernels.ramp(0, 1, result)
    elseif op == "cast" then
      result = to(result, node.dtype)
    elseif reductions[op] then
      result = reductions[op](kernels.expand(result, shape), dims, math.max(length - (tonumber(node.detail) or 0), 0))
    elseif node.common then
      result = apply(node, {result, value[node[2]], value[node[3]]})
    end
    value[node] = to(result, dtypes.accumulator[node.dtype] or node.dtype)
  end
  return value
end
