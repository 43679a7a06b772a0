---@meta
-- What runtime/binding/dlpack.c and doctor.c give Lua.

---@class tide.Installation
---@field compiler string its version
---@field cuda? string the major version; this and the rest are nil in a build without the GPU back end
---@field toolkit? string
---@field cache? string the folder
---@field cache_problem? string why a trial write failed, and what to do

---@class tide.native
---@field to_dlpack fun(x: tide.Tensor): lightuserdata
---@field from_dlpack fun(pointer: lightuserdata|ffi.cdata*): tide.Tensor
---@field find_library fun(file: string): string?, string? its real path, or nil and the loader's reason
---@field installation fun(): tide.Installation
