---@meta

---@class tide.Kernels
---@field sample fun(logits: tide.Tensor, key: tide.Tensor, options: table?): tide.Tensor
