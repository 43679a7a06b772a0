---@meta _
-- What many ranks add to tide, tide.native and tide.kernels.

---@class tide
---@field dist tide.dist

---@class tide.native
---@field launched_as fun(): integer, integer, integer the rank, the size and the local rank, without starting MPI
---@field join_ranks fun(): integer, integer, integer the same, once MPI has started if there are other ranks
---@field barrier fun()

---@class tide.Kernels
---@field broadcast fun(tensors: tide.Tensor[], options?: table)
---@field all_reduce fun(tensors: tide.Tensor[], options?: table)
---@field await_transfers fun()
---@field all_gather fun(x: tide.Tensor): tide.Tensor
---@field reduce_scatter fun(x: tide.Tensor, options?: table): tide.Tensor
