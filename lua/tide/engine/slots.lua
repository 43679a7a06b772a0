-- Tensors with a row for each of the engine's slots.
local native = require "tide.native"

local slots = {}

---@param requests tide.Request[]
---@param device tide.Device
---@return tide.Tensor # their rows, as an index
function slots.of(requests, device)
  local rows = {}
  for i, request in ipairs(requests) do
    rows[i] = request.slot - 1
  end
  return native.from_table(rows, "i64", device)
end

---@param x tide.Tensor changed in place
---@param rows tide.Tensor
---@param values number|table one for all, or for each row
function slots.put(x, rows, values)
  native.kernels.index_put(x, 1, rows, native.from_table(values, x:dtype(), x:device()))
end

return slots
