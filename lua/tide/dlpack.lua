-- Shares tensors with other libraries through DLPack, without copying.
local check = require "tide.check"
local ffi = require "ffi"
local native = require "tide.native"

---@class tide.Functions
local functions = {}

---Lends x's memory to another library, which must call the deleter once, from any thread. Both sides see each other's
---writes. For a GPU tensor, it first waits until the GPU is idle.
---
---Example:
---    local x = tide.zeros {3}
---    tide.from_dlpack(tide.to_dlpack(x)):fill_(7)
---    print(x)
---@param x tide.Tensor of any dtype, device and strides, that does not require gradients
---@return lightuserdata # a `DLManagedTensor *`
function functions.to_dlpack(x)
  check.tensor("to_dlpack", "x", x)
  if x.requires_grad then
    check.fail("to_dlpack: x requires gradients, which cannot follow it into another library; pass x:detach()")
  end
  return native.to_dlpack(x)
end

---A tensor over another library's memory. tide takes the pointer over, and calls its deleter once, during some call
---after the tensor and its views are collected. A refused pointer stays the caller's. For a GPU tensor, it first waits
---until the GPU is idle.
---@param pointer lightuserdata|ffi.cdata* a `DLManagedTensor *`; in the FFI, a `struct DLManagedTensor *` or `void *`
---@return tide.Tensor
function functions.from_dlpack(pointer)
  local is_cdata = type(pointer) == "cdata"
  if is_cdata and not (ffi.istype("void *", pointer) or ffi.istype("struct DLManagedTensor *", pointer)) then
    local given = ffi.typeof(pointer --[[@as ffi.cdata*]])
    check.fail("from_dlpack: pointer must be a struct DLManagedTensor * or a void *, got %s", given)
  end
  return native.from_dlpack(pointer)
end

return {functions = functions}
