---@meta _
-- The tensor type, which the binding makes and lua/tide/tensor.lua completes.

---@alias tide.Dtype "f64"|"f32"|"f16"|"bf16"|"f8e4m3"|"f8e5m2"|"i64"|"i32"|"u8"|"bool"
---@alias tide.Device "cpu"|"cuda"
---@alias tide.Sizes integer|integer[]
---@alias tide.PositiveInteger integer

---Every op whose first argument is a tensor is also a method.
---@class tide.Tensor: tide.Ops, userdata
---@field grad? tide.Tensor the sum of its gradients, if it was given `requires_grad`
---@field requires_grad boolean
---@field [integer|integer[]|tide.Tensor] tide.Tensor
---@operator add(tide.Operand): tide.Tensor
---@operator sub(tide.Operand): tide.Tensor
---@operator mul(tide.Operand): tide.Tensor
---@operator div(tide.Operand): tide.Tensor
---@operator mod(tide.Operand): tide.Tensor
---@operator pow(tide.Operand): tide.Tensor
---@operator unm: tide.Tensor
---@operator len: integer
---@operator concat(any): string
local Tensor = {}

---The size of each dimension.
---@return integer[] # a new list on each call
function Tensor:shape() end

---The size of one dimension, counted from 1, or from -1 at the end.
---@param dim integer
---@return integer
function Tensor:size(dim) end

---The number of dimensions.
---@return integer
function Tensor:rank() end

---The number of elements.
---@return integer
function Tensor:numel() end

---The step in memory along each dimension.
---@return integer[] # in elements
function Tensor:strides() end

---The type of the elements.
---@return tide.Dtype
function Tensor:dtype() end

---Where the elements are.
---@return tide.Device
function Tensor:device() end

---Whether the elements lie in order, with no gaps.
---@return boolean
function Tensor:is_contiguous() end

---The only element. Waits for the GPU.
---@return any # a number, or a boolean for bool
function Tensor:item() end

---Waits for the GPU.
---@return any # nested lists, or the element itself for rank 0
function Tensor:totable() end

return Tensor
