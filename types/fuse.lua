---@meta

---@class tide.native
---@field elementwise table<string, {inputs: integer, rule: "promote"|"real"|"test"|"select"|"convert"}>
---Kernels from source: name, text, entry, blocks, threads, shared bytes, a letter for each value, and the values.
---@field launch_source fun(...: any)
---@field time_source fun(...: any): number its best time in seconds, writing only to copies
---@field may_tune fun(): boolean
---@field is_aligned fun(x: tide.Tensor): boolean whether it starts on a multiple of 16 bytes

---@class tide.Kernels
---@field fuse fun(body: string, inputs: tide.Tensor[], numbers: string, dtypes: integer[]): ...: tide.Tensor
