---@meta
-- What runtime/binding/measure.c and kernels/delay/ give Lua.

---@class tide.native
---@field observe fun(observer?: fun(name: string, op: function, ...: any): ...) it is called in place of every op
---@field writes fun(x: tide.Tensor): integer how often its storage has been written to
---@field gpu_uses fun(): integer grows whenever the GPU is given work
---@field mark fun(mark: integer) notes when the GPU reaches this point of its queue; from 1 to 1024
---@field between fun(from: integer, to: integer): number seconds between two marks; waits for the GPU
---@field cuda_version fun(): string the newest that the driver supports
---@field start_trace fun()
---@field tag_launches fun(tag: integer) marks the launches that follow; 0 for none
---@field stop_trace fun(): tide.ProfileEvent[], table<integer, integer> what the GPU ran, and each launch's tag

---@class tide.Kernels
---@field delay fun(seconds: number) keeps the GPU busy

---@class tide
---@field anomaly fun(fn: function, ...: any): ...
---@field bench tide.bench
---@field plot tide.plot
---@field profile fun(fn: function, options?: table): tide.Profile
