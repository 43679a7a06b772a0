---@meta

---@class tide.native
---@field elementwise table<string, {inputs: integer, rule: "promote"|"real"|"test"|"select"|"convert"}>
