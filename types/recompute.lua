---@meta

---@class tide.native
---@field write_count fun(x: tide.Tensor): integer how often its storage has been written to
---@field pcall_without_yield fun(fn: function, ...: any): boolean, ...: any
