---@meta tide.native
-- What runtime/binding/ gives Lua.

---@class tide.GpuInfo
---@field name string
---@field architecture integer such as 90 for sm_90
---@field multiprocessors integer
---@field memory integer bytes

---@class tide.MemoryUse
---@field live integer bytes that tensors hold
---@field cached integer bytes kept for later tensors
---@field peak integer the most that was live
---@field peak_reserved integer the most that was live and cached together
---@field collections integer how often the allocator has run Lua's collector

---@class tide.native
---@field version string
---@field kernels tide.Kernels
---@field metatable table shared by all tensors
---@field no_record table the environment of a tensor that has no autograd record; always empty
---@field public_names table<function, string> the name that errors give each public function
---@field json_array table the metatable of decoded arrays
---Errors, which point at the user's line.
---@field raise fun(message: string)
---@field raise_unknown fun(name: string, what: string, key: string, known: string[]) suggests the nearest
---@field describe fun(value: any): string
---Handles.
---@field release fun(x: any) gives up a tensor's memory now, and ignores other values
---@field alias fun(x: tide.Tensor): tide.Tensor another handle on the same elements, with no autograd record
---@field rebind fun(x: tide.Tensor, other: tide.Tensor) points x at the other's elements
---@field changed fun(x: tide.Tensor): boolean whether its storage was written to since this handle was made
---@field owns_storage fun(x: tide.Tensor): boolean whether it is contiguous, fills its storage, and alone holds it
---@field shares_storage fun(a: tide.Tensor, b: tide.Tensor): boolean
---@field storage_id fun(x: tide.Tensor): string equal for live tensors just if they share storage
---@field same_shape fun(a: tide.Tensor, b: tide.Tensor): boolean
---@field offset fun(x: tide.Tensor): integer in elements, from the start of its storage
---@field dimension fun(x: tide.Tensor, dim: integer, name: string): integer counted from the front
---@field shape fun(x: tide.Tensor): integer[]
---@field strides fun(x: tide.Tensor): integer[]
---@field size fun(x: tide.Tensor, dim: integer): integer
---@field rank fun(x: tide.Tensor): integer
---@field numel fun(x: tide.Tensor): integer
---@field dtype fun(x: tide.Tensor): tide.Dtype
---@field device fun(x: tide.Tensor): tide.Device
---@field is_contiguous fun(x: tide.Tensor): boolean
---Values.
---@field from_table fun(values: number|boolean|table, dtype?: tide.Dtype, device?: tide.Device): tide.Tensor
---@field item fun(x: tide.Tensor): any
---@field totable fun(x: tide.Tensor): any
---Files and JSON. A failure gives nil and a reason.
---@field read_tensor fun(file: file*, x: tide.Tensor): true?, string?
---@field write_tensor fun(file: file*, x: tide.Tensor): true?, string?
---@field sync_file fun(file: file*): true?, string?
---@field copy_mode fun(file: file*, path: string): true?, string? takes the permissions of the path's file, if any
---@field regular_file fun(path: string): string?, string? where the path leads, through any links
---@field make_folder fun(path: string): true?, string? succeeds if the path exists
---@field is_terminal fun(file: file*): boolean
---@field process_id fun(): integer
---@field json_decode fun(text: string): any, string?
---@field json_quote fun(text: string): string? nil if the text is not UTF-8
---Graphs.
---@field rehearse fun(fn: function): boolean runs fn under a graph's rules, and tells whether it used the GPU
---@field record fun(fn: function): userdata the graph of fn's GPU work, which has not yet run
---@field replay fun(graph: userdata)
---@field inside_capture fun(): boolean
---@field compile_only fun(target: string) from now on, kernels are compiled for this target and not run
local native = {}

---Whether a value is a tensor.
---@param value any
---@return boolean
function native.is_tensor(value) end

---Waits for the GPU, and raises any error that a kernel has reported.
function native.synchronize() end

---Does not wait for the GPU.
---@return number # seconds on a monotonic clock
function native.clock() end

---Pauses the script. The GPU goes on with its work.
---@param seconds number
function native.sleep(seconds) end

---Reads or sets deterministic mode, which fixes the order of GPU sums and turns off timed matmul tuning.
---@param on? boolean nil leaves it as it is
---@return boolean # whether every op is bit-reproducible
function native.deterministic(on) end

---Reads or sets the default device.
---@param device? tide.Device nil leaves it as it is
---@return tide.Device # where new tensors go
function native.default_device(device) end

---The card in use: `{name, architecture, multiprocessors, memory}`, with 90 for sm_90, and bytes.
---@return tide.GpuInfo? card
---@return string? reason why there is none
function native.gpu() end

---A device's memory in bytes, in a table that prints itself: `live`, `cached`, `peak` and `peak_reserved`, the peak of
---the first two together. `collections` counts how often the allocator has run Lua's collector.
---@param device? tide.Device
---@return tide.MemoryUse
function native.memory(device) end

---Collects garbage, gives cached memory back to the system, and resets the peaks.
---@param device? tide.Device
function native.trim_memory(device) end

return native
