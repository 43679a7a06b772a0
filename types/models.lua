---@meta

---@class tide.Kernels
---@field packed_positions fun(offsets: tide.Tensor, total: integer, options: table?): tide.Tensor
