-- Token files: nanoGPT's, which are bare ids, and llm.c's, which start with a header. Both are little-endian.
local check = require "tide.check"
local ffi = require "ffi"
local files = require "tide.files"
local native = require "tide.native"
local tide = require "tide"

local HEADER_BYTES = 1024 -- 256 int32: the magic number, the version, the count of tokens, then zeros
local LEAST_TEXT_BYTES = 256 -- so many bytes of ids always have control characters among them
local MAX_I32 = 2 ^ 31 - 1
local FORMATS = {
  u16 = {magic = 20240520, version = 1, width = 2, largest = 65535, array = ffi.typeof "uint16_t[?]"},
  u32 = {magic = 20240801, version = 7, width = 4, largest = MAX_I32, array = ffi.typeof "uint32_t[?]"},
}

local file_options = check.options {dtype = "string"}

---@class tide.Tokens
---@field name string for messages
---@field package shards {path: string, mapping: userdata, first: integer, count: integer}[]
---@field package total integer
local Tokens = {}
Tokens.__index = Tokens

local tokens = {Tokens = Tokens}

---@param head string the start of a file
---@return string? dtype if it is one of llm.c's
---@return integer version
---@return integer count
local function read_header(head)
  local fields = ffi.new("int32_t[3]") --[[@as integer[] ]]
  ffi.copy(fields, head, math.min(#head, ffi.sizeof(fields)))
  local dtype = fields[0] == FORMATS.u16.magic and "u16" or fields[0] == FORMATS.u32.magic and "u32" or nil
  return dtype, fields[1], fields[2]
end

---@param path string
---@param dtype? string
---@return userdata mapping
---@return integer count
local function map_file(path, dtype)
  files.check_path("tokens", path)
  local regular, problem = native.regular_file(path) -- opening a pipe would wait for its writer
  if not regular then
    files.refuser("tokens", path)("%s", problem)
  end
  return files.reading("tokens", path, function(file, refuse)
    local head, size = file:read(HEADER_BYTES) or "", file:seek("end")
    local stored, version, count = read_header(head)
    local format, skipped = FORMATS[stored or dtype or "u16"], stored and HEADER_BYTES or 0
    if head:find("^\147NUMPY") then
      refuse("it is a .npy file; save the array with tofile instead")
    elseif #head >= LEAST_TEXT_BYTES and not head:find("[%z\1-\8\14-\26\28-\31]") and head:find("%s") then
      refuse("it is text, not ids; make a token file of it with examples/tokenize.lua")
    elseif size < skipped then
      refuse("it is truncated: it has %d bytes, and its header alone takes %d", size, skipped)
    elseif stored and version ~= format.version then
      refuse("its version is %d, and only version %d is known for magic %d", version, format.version, format.magic)
    elseif stored and dtype and dtype ~= stored then
      refuse("its header says %s, but dtype is %s", stored, dtype)
    elseif stored and size ~= skipped + count * format.width then
      local fault = size < skipped + count * format.width and "it is truncated" or "its count is wrong"
      refuse("%s: the header counts %d tokens of %d bytes, but %d bytes follow", fault, count, format.width,
        size - skipped)
    elseif size == skipped then
      refuse("it is empty")
    elseif size % format.width ~= 0 then
      refuse("it is truncated or not a token file: its size, %d bytes, is not a multiple of %d", size, format.width)
    end
    count = (size - skipped) / format.width
    local mapping, reason = native.map_tokens(file, skipped, format.width, count)
    return mapping or refuse("%s", reason), count
  end)
end

---Maps token files into memory, as one sequence. It reads only their headers, so any size opens at once.
---Example:
---    tide.data.write_tokens("ids.bin", {5, 6, 7})
---    print(tide.data.tokens("ids.bin"):read(2, 2))
---@param paths string|string[] a .bin file of nanoGPT's or llm.c's, or several to join
---@param options? {dtype: ("u16"|"u32")?} the type of the ids in a file with no header; by default u16
---@return tide.Tokens
function tokens.open(paths, options)
  local dtype = file_options("tokens", options).dtype
  check.choice("tokens", "dtype", dtype or "u16", FORMATS)
  if type(paths) ~= "table" then
    paths = {paths}
  end
  check.list("tokens", "paths", paths)
  files.check_path("tokens", paths[1])
  local shards, total = {}, 0
  for i, path in ipairs(paths) do
    local mapping, count = map_file(path, dtype)
    shards[i], total = {path = path, mapping = mapping, first = total, count = count}, total + count
  end
  local name = #paths == 1 and paths[1] or ("%s and %d more"):format(paths[1], #paths - 1)
  return setmetatable({name = name, shards = shards, total = total}, Tokens)
end

---Copies tokens into part of an i32 tensor on the CPU. Positions count from 0.
---@param name string the function
---@param source tide.Tokens
---@param first integer
---@param count integer
---@param ids tide.Tensor
---@param at integer
function tokens.copy(name, source, first, count, ids, at)
  local shards = source.shards
  local low, high = 1, #shards
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if shards[middle].first <= first then
      low = middle
    else
      high = middle - 1
    end
  end
  while count > 0 do
    local shard = shards[low]
    local taken = math.min(count, shard.first + shard.count - first)
    local problem = native.copy_tokens(shard.mapping, first - shard.first, taken, ids, at)
    if problem then
      files.refuser(name, shard.path)("%s", problem)
    end
    low, first, count, at = low + 1, first + taken, count - taken, at + taken
  end
end

---@return integer # how many tokens the files hold
function Tokens:count()
  return self.total
end

---Reads a run of tokens.
---@param first integer from 1, or negative from the end
---@param count integer
---@return tide.Tensor # i32 [count], on the CPU
function Tokens:read(first, count)
  check.integer("read", "count", count, 0)
  local start = check.integer("read", "first", first) < 0 and self.total + first or first - 1
  if start < 0 or start + count > self.total then
    check.fail("read: %s has tokens 1 to %d, so %d cannot be read from %d", self.name, self.total, count, first)
  end
  local ids = tide.empty({count}, {dtype = "i32", device = "cpu"})
  tokens.copy("read", self, start, count, ids, 0)
  return ids
end

check.methods(Tokens, "token files")

---@param ids any
---@param dtype string
---@return string bytes
---@return integer count
local function pack(ids, dtype)
  check.that(type(ids) == "table" or tide.is_tensor(ids), "write_tokens", "ids", "a tensor or a list", ids)
  local list, format = type(ids) == "table" and ids or ids:flatten():totable(), FORMATS[dtype]
  check.list("write_tokens", "ids", list)
  local packed = format.array(#list)
  for i, id in ipairs(list) do
    if not (type(id) == "number" and id % 1 == 0 and id >= 0 and id <= format.largest) then
      check.that(false, "write_tokens", "an id", ("an integer from 0 to %d in %s"):format(format.largest, dtype), id)
    end
    packed[i - 1] = id
  end
  return ffi.string(packed, #list * format.width), #list
end

---Writes a token file in llm.c's format. An existing file is replaced only once the new one is whole.
---Example:
---    tide.data.write_tokens("ids.bin", function(write)
---      for i = 1, 100 do write {i, i + 1} end
---    end)
---@param path string
---@param ids integer[]|tide.Tensor|fun(write: fun(ids: integer[]|tide.Tensor)) the ids, or what writes them in parts
---@param options? {dtype: ("u16"|"u32")?} by default u16, which holds ids up to 65535
---@return integer # how many tokens were written
function tokens.write(path, ids, options)
  local dtype, total = file_options("write_tokens", options).dtype or "u16", 0
  local format = check.choice("write_tokens", "dtype", dtype, FORMATS)
  files.replace("write_tokens", path, function(file, must)
    ---@param part integer[]|tide.Tensor
    local function write(part)
      local bytes, count = pack(part, dtype)
      if total + count > MAX_I32 then
        check.fail("write_tokens: %s cannot hold more than %d tokens; write several files", path, MAX_I32)
      end
      must(file:write(bytes))
      total = total + count
    end
    must(file:seek("set", HEADER_BYTES))
    if type(ids) == "function" then
      ids(write)
    else
      write(ids)
    end
    if total == 0 then
      check.fail("write_tokens: there are no tokens to write to %s", path)
    end
    must(file:seek("set"))
    must(file:write((pack({format.magic, format.version, total}, "u32"))))
  end)
  return total
end

return tokens
