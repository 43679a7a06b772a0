-- The safetensors format: the header's length in 8 bytes, a JSON header, and the tensors' bytes end to end.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"

---@class tide.Functions
local functions = {}

local MAX_HEADER_BYTES = 100e6 -- the format's own limit
local METADATA = "__metadata__"
local DEVICES = {cpu = "cpu", cuda = "cuda"}

local save_options = check.options "functions.save"
local load_options = check.options "functions.load"

---@param text any
---@param what string
---@return string # a JSON literal
local function quoted(text, what)
  local literal = json.quote(text)
  check.that(literal and not (what == "a name" and text:find("%z")), "save", what, "a UTF-8 string", text)
  return literal --[[@as string]]
end

---@param tensors table<string, tide.Tensor>
---@param metadata? table<string, string>
---@param shapes? table<string, integer[]> for tensors that are stored as if reshaped
---@return tide.FileContent
local function content(tensors, metadata, shapes)
  local names, entries, offset = {}, {}, 0
  for name, tensor in pairs(tensors) do
    check.tensor("save", quoted(name, "a name"), tensor)
    check.that(name ~= METADATA, "save", "a name", "other than the format's own", name)
    names[#names + 1] = name
  end
  table.sort(names, function(a, b) -- the widest first, so that each is aligned
    local a_bytes, b_bytes = dtypes.bytes[tensors[a]:dtype()], dtypes.bytes[tensors[b]:dtype()]
    return a_bytes > b_bytes or a_bytes == b_bytes and a < b
  end)
  if metadata then
    local fields = {}
    for key, value in pairs(metadata) do
      fields[#fields + 1] = quoted(key, "a name") .. ":" .. quoted(value, "metadata " .. key)
    end
    table.sort(fields)
    entries[1] = ('"%s":{%s}'):format(METADATA, table.concat(fields, ","))
  end
  for _, name in ipairs(names) do
    local tensor = tensors[name]
    local finish = offset + tensor:numel() * dtypes.bytes[tensor:dtype()]
    entries[#entries + 1] = ('%s:{"dtype":"%s","shape":%s,"data_offsets":[%d,%d]}')
      :format(quoted(name, "a name"), dtypes.traits[tensor:dtype()].safetensors,
        check.shape_text(shapes and shapes[name] or tensor:shape()), offset, finish)
    offset = finish
  end
  local header, length = "{" .. table.concat(entries, ",") .. "}", {}
  header = header .. (" "):rep(-#header % 8)
  if #header > MAX_HEADER_BYTES then
    check.fail("save: the names and metadata take %d bytes, and the format allows %d", #header, MAX_HEADER_BYTES)
  end
  for i = 1, 8 do
    length[i] = math.floor(#header / 256 ^ (i - 1)) % 256
  end
  return function(file, must)
    must(file:write(string.char(unpack(length)), header))
    for _, name in ipairs(names) do
      must(native.write_tensor(file, tensors[name]))
    end
  end
end

---Writes a safetensors file. An existing file is replaced only once the new one is whole, and keeps its mode.
---@param path string
---@param tensors table<string, tide.Tensor>
---@param options? {metadata: table<string, string>?, dry_run: boolean?} `dry_run` discards the new file
function functions.save(path, tensors, options)
  files.check_path("save", path)
  check.that(type(tensors) == "table", "save", "tensors", "a table from names to tensors", tensors)
  options = save_options("save", options)
  files.replace("save", path, content(tensors, options.metadata), options.dry_run)
end

---@param value any
---@return boolean
local function is_size_list(value)
  local ok = json.is_array(value)
  for _, size in ipairs(ok and value or {}) do
    ok = ok and type(size) == "number" and size >= 0 and size % 1 == 0 and size <= 2 ^ 53
  end
  return ok
end

---@class tide.StoredTensor
---@field name string
---@field dtype tide.Dtype
---@field shape integer[]
---@field first integer where its bytes start, counted from the end of the header

---Checks every entry against the file's size, before any tensor is allocated.
---@param header table
---@param data_bytes integer
---@param refuse fun(message: string, ...: any)
---@return tide.StoredTensor[] # in the order of their bytes
local function read_entries(header, data_bytes, refuse)
  local entries = {}
  for _, name in ipairs(check.sorted_keys(header)) do
    local entry = header[name]
    local has_sizes = json.is_object(entry) and is_size_list(entry.shape) and is_size_list(entry.data_offsets)
    if not has_sizes or #entry.data_offsets ~= 2 then
      refuse("the entry for %q needs a shape and two data_offsets", name)
    end
    local dtype, first, finish = dtypes.of_safetensors[tostring(entry.dtype):upper()], unpack(entry.data_offsets)
    local bytes = dtypes.bytes[dtype]
    if not bytes then
      refuse("%q has dtype %s, which tide does not have", name, tostring(entry.dtype))
    end
    local span, shape = 1, check.shape_text(entry.shape)
    for _, size in ipairs(entry.shape) do
      bytes, span = bytes * size, span * math.max(size, 1)
    end
    if finish - first ~= bytes then
      refuse("%q is %s %s, which takes %.0f bytes, but is given %d", name, dtype, shape, bytes, finish - first)
    elseif #entry.shape > 8 or span > 2 ^ 53 then
      refuse("%q is too large: a tensor has at most 8 dimensions and 2^53 elements, but it is %s", name, shape)
    end
    entries[#entries + 1] = {name = name, dtype = dtype, shape = entry.shape, first = first, finish = finish}
  end
  table.sort(entries, function(a, b)
    return a.first < b.first or a.first == b.first and a.finish < b.finish
  end)
  local offset = 0
  for _, entry in ipairs(entries) do
    if entry.first ~= offset then
      refuse("the data of %q starts at byte %d, where %d was due", entry.name, entry.first, offset)
    end
    offset = entry.finish
  end
  if offset ~= data_bytes then
    local fault = offset > data_bytes and "truncated" or "too long"
    refuse("it is %s: the header lists %d bytes of data, and there are %d", fault, offset, data_bytes)
  end
  return entries
end

---Reads and checks the header, and leaves the file at the first tensor's bytes.
---@param file file*
---@param refuse fun(message: string, ...: any)
---@return tide.StoredTensor[] # in the order of their bytes
---@return table<string, string> metadata
local function read_header(file, refuse)
  local start, reason = file:read(8)
  if reason or #(start or "") < 8 then
    refuse("%s", reason or "it is too short to be a safetensors file")
  end
  local size, length = file:seek("end"), 0
  for i = 8, 1, -1 do
    length = length * 256 + start:byte(i)
  end
  if length > math.min(size - 8, MAX_HEADER_BYTES) then
    refuse("it is truncated, or no safetensors file: its header would be %.0f bytes, in a file of %d", length, size)
  end
  file:seek("set", 8)
  local header, problem = native.json_decode(file:read(length) or "", "unique")
  if not json.is_object(header) then
    refuse("its header is not a JSON object%s", problem and " (" .. problem .. ")" or "")
  end
  local metadata = json.is_object(header[METADATA]) and header[METADATA] or {}
  header[METADATA] = nil
  return read_entries(header, size - 8 - length, refuse), metadata
end

---Reads the file's next bytes as a tensor.
---@param file file*
---@param shape integer[]
---@param dtype tide.Dtype
---@param device tide.Device
---@param refuse fun(message: string, ...: any)
---@return tide.Tensor
local function read_tensor(file, shape, dtype, device, refuse)
  local on_host = native.kernels.empty(shape, dtype, "cpu")
  local ok, failure = native.read_tensor(file, on_host)
  local tensor = ok and on_host:to(device) or refuse("%s", failure)
  native.release(device ~= "cpu" and on_host)
  return tensor
end

---Reads a safetensors file into new tensors, on the default device unless told.
---@param path string
---@param options? {device: tide.Device?, return_metadata: boolean?}
---@return table<string, tide.Tensor> tensors
---@return table<string, string>? metadata
function functions.load(path, options)
  files.check_path("load", path)
  options = load_options("load", options)
  local device = check.choice("load", "device", options.device or native.default_device(), DEVICES)
  local tensors = {}
  local metadata = files.reading("load", path, function(file, refuse)
    local entries, metadata = read_header(file, refuse)
    for _, entry in ipairs(entries) do
      tensors[entry.name] = read_tensor(file, entry.shape, entry.dtype, device, refuse)
    end
    return metadata
  end)
  if options.return_metadata then
    return tensors, metadata
  end
  return tensors
end

return {functions = functions, content = content, read_header = read_header, read_tensor = read_tensor}
