---@meta
-- What runtime/binding/token_files.c gives Lua. Positions count from 0.

---@class tide.native
---@field map_tokens fun(file: file*, header: integer, width: integer, count: integer): userdata?, string?
---@field copy_tokens fun(mapping: userdata, first: integer, count: integer, ids: tide.Tensor, at: integer): string?
---@field hash_tokens fun(ids: tide.Tensor): integer
---@field shuffled fun(index: integer, count: integer, seed: integer, epoch: integer): integer
---@field mark_documents fun(x: tide.Tensor, rows: integer, size: integer, id: integer, most: integer): integer, integer
