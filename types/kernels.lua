---@meta _
-- What the raw kernels' types are made of. Each kernel's own is in build/kernel_types.lua, made from its TIDE_OP.

---@alias tide.Sizes integer|integer[]

---@class tide.Kernels
---@field [string] fun(...: any): ...: tide.Tensor

---@class tide.native
---@field signatures fun(): table<string, {name: string, type: string, use: "required"|"optional"|"option"}[]>
