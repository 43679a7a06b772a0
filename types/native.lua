---@meta tide.native
-- What lua/binding/ gives Lua.

---@class tide.GpuInfo
---@field name string
---@field architecture integer such as 90 for sm_90
---@field multiprocessors integer
---@field memory integer bytes

---@class tide.ElementwiseFunction
---@field help? string if it is public
---@field inputs integer
---@field rule "promote"|"real"|"test"|"select"|"convert"
---@field dtypes_for fun(...: tide.TraceNode|number|nil): result: tide.Dtype, common: tide.Dtype, compute: tide.Dtype

---@class tide.MemoryUse
---@field live integer bytes that tensors hold
---@field cached integer bytes kept for later tensors
---@field peak integer the most that was live
---@field peak_reserved integer the most that was live and cached together
---@field collections integer how often the allocator has run Lua's collector

---@class tide.Installation
---@field compiler string its version
---@field cuda? string the major version; this and the rest are nil in a build without the GPU back end
---@field toolkit? string
---@field cache? string the folder
---@field cache_problem? string why a trial write failed, and what to do

---@class tide.native
---@field version string
---@field kernels tide.Kernels declared in build/kernel_types.lua, which the build makes from the signatures
---@field signatures fun(): table<string, {name: string, type: string, use: "required"|"optional"|"option"}[]>
---@field metatable table shared by all tensors
---@field no_record table the environment of a tensor that has no autograd record; always empty
---@field public_names table<function, string> the name that errors give each public function
---@field json_array table the metatable of decoded arrays
---@field json_layouts table<table, table> for each table that was decoded in order
---@field json_number table the metatable of numbers that are kept as text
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
---@field free_gpu_memory fun(): integer the bytes that no process has reserved
---@field milestone fun(): integer names the GPU's work so far
---@field totable_at fun(x: tide.Tensor, milestone: integer): any waits for no later work, which must not write x
---@field spare table<{kept: any}, true> weak keys, whose `kept` is dropped when memory is short, and by trim_memory
---Files and JSON. A failure gives nil and a reason.
---@field read_tensor fun(file: file*, x: tide.Tensor): true?, string?
---@field write_tensor fun(file: file*, x: tide.Tensor): true?, string?
---@field sync_file fun(file: file*): true?, string?
---@field copy_mode fun(file: file*, path: string): true?, string? takes the permissions of the path's file, if any
---@field regular_file fun(path: string): string?, string? where the path leads, through any links
---@field make_folder fun(path: string): true?, string? succeeds if the path exists
---@field sync_folder fun(path: string): true?, string?
---@field list_folder fun(path: string): table<string, true>?, string?
---@field read_link fun(path: string): string?, string?
---@field make_link fun(target: string, path: string): true?, string?
---@field reopen_unnamed fun(file: file*, folder: string): boolean points it at a new file with no name, if it can
---@field link_file fun(file: file*, path: string): true?, string? names such a file
---@field process_ended fun(id: integer|string): boolean
---@field is_terminal fun(file: file*): boolean
---@field process_id fun(): integer
---@field open_gzip fun(start: string): userdata a reader, given what was read of the file so far
---@field read_gzip fun(reader: userdata, file: file*): string?, string? nil alone at the end
---@field json_decode fun(text: string, mode?: "unique"|"verbatim"|"ordered"): any, string? see json_reader.cpp
---Downloads. lua/binding/http.c and digests.c describe these.
---@field open_request fun(url: string, headers: string[], head: boolean, seconds: integer, trusted?: string): userdata
---@field read_request fun(request: userdata): string, boolean, string?
---@field request_status fun(request: userdata): integer, string, string?
---@field close_request fun(request: userdata)
---@field open_digest fun(kind: "sha1"|"sha256"): userdata
---@field add_to_digest fun(digest: userdata, bytes: string)
---@field digest_text fun(digest: userdata): string
---Graphs.
---@field rehearse fun(fn: function): boolean runs fn under a graph's rules, and tells whether it used the GPU
---@field record fun(fn: function): userdata the graph of fn's GPU work, which has not yet run
---@field replay fun(graph: userdata)
---@field inside_capture fun(): boolean
---Plans. lua/binding/plans.c describes these.
---@field tracing fun(device?: tide.Device, gpu_only?: boolean)
---@field take_log fun(): allocations: integer[], may_fault: boolean, is_barrier: boolean, is_cold: boolean
---@field settle_kernels fun(wanted: boolean) compiles or forgets the kernels that a dry run missed
---@field storage_of fun(x: tide.Tensor): address: number, bytes: integer, allocation: integer, foreign: boolean
---@field vacate fun(x: tide.Tensor): boolean
---@field furnish fun(address: number, device: tide.Device)
---@field arena fun(bytes: integer, device: tide.Device, releases_cache: boolean): tide.Tensor
---@field borrow fun(x: tide.Tensor, offset: integer, bytes: integer): tide.Tensor
---@field view fun(x: tide.Tensor, code: integer, offset: integer, shape: integer[], strides: integer[]): tide.Tensor
---@field place fun(device?: tide.Device, places?: tide.Tensor[])
---@field compile_only fun(target: string) from now on, kernels are compiled for this target and not run
---Training.
---@field lock_file fun(path: string): userdata|false|nil, string? false if another holds it
---@field unlock_file fun(lock: userdata) and removes its file
---@field checksum fun(data: string|tide.Tensor): string
---@field hold_signals fun()
---@field release_signals fun()
---@field was_signalled fun(): boolean
---Watching a function.
---@field write_count fun(x: tide.Tensor): integer how often its storage has been written to
---@field pcall_without_yield fun(fn: function, ...: any): boolean, ...: any
---Measuring.
---@field observe fun(observer?: fun(name: string, op: function, ...: any): ...): function? gives the one before
---@field as_op fun(name: string, fn: function, ...: any): ... an observer takes this call for one op
---@field gpu_uses fun(): integer grows whenever the GPU is given work
---@field mark fun(mark: integer) notes when the GPU reaches this point of its queue; from 1 to 1024
---@field between fun(from: integer, to: integer): number seconds between two marks; waits for the GPU
---@field cuda_version fun(): string the newest that the driver supports
---@field start_trace fun()
---@field tag_launches fun(tag: integer) marks the launches that follow; 0 for none
---@field stop_trace fun(): tide.ProfileEvent[], table<integer, integer> what the GPU ran, and each launch's tag
---Fused and users' kernels.
---@field elementwise table<string, tide.ElementwiseFunction>
---@field dtypes tide.DtypeTraits[]
---Kernels from source: name, text, entry, blocks, threads, shared bytes, a letter for each value, and the values.
---@field launch_source fun(...: any)
---@field time_source fun(...: any): number its best time in seconds, writing only to copies
---@field may_tune fun(): boolean
---@field is_aligned fun(x: tide.Tensor): boolean whether it starts on a multiple of 16 bytes
---Token files. Positions count from 0.
---@field map_tokens fun(file: file*, header: integer, width: integer, count: integer, ...: any): userdata?, string?
---@field copy_tokens fun(mapping: userdata, first: integer, count: integer, ids: tide.Tensor, at: integer): string?
---@field hash_tokens fun(ids: tide.Tensor): integer
---@field shuffled fun(index: integer, count: integer, seed: integer, epoch: integer): integer
---@field mark_documents fun(x: tide.Tensor, rows: integer, size: integer, id: integer, most: integer): integer, integer
---Tokenizers.
---@field build_tokenizer fun(settings: tide.TokenizerSettings): userdata, integer, boolean raises a bare reason
---@field encode_text fun(tables: userdata, text: string, special: boolean, ...: any): tide.Tensor, integer, integer
---@field token_bytes fun(tables: userdata, id: any): string?, boolean?
---@field token_id fun(tables: userdata, spelled: string): integer?
---@field text_columns fun(text: string): integer in a terminal
---@field valid_utf8 fun(bytes: string): integer, boolean how many are, and whether the rest starts a character
---@field describe_character fun(c: string|integer): table its text, point, category, upper and lower
---@field repair_utf8 fun(bytes: string, more: boolean): string, string
---Ranks.
---@field launched_as fun(): integer, integer, integer the rank, the size and the local rank, without starting MPI
---@field join_ranks fun(): integer, integer, integer the same, once MPI has started if there are other ranks
---@field barrier fun()
---@field gather_text fun(text: string): string[] every rank's, which must be of one length
---DLPack, and tide doctor.
---@field to_dlpack fun(x: tide.Tensor): lightuserdata
---@field from_dlpack fun(pointer: lightuserdata|ffi.cdata*): tide.Tensor
---@field find_library fun(file: string): string?, string? its real path, or nil and the loader's reason
---@field installation fun(): tide.Installation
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

---Collects garbage, gives cached memory back to the system, and resets the peaks. What `generate` has kept goes too.
---@param device? tide.Device
function native.trim_memory(device) end

return native
