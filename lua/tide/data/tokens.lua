-- Token files, mapped into memory as one sequence.
local check = require "tide.check"
local files = require "tide.files"
local formats = require "tide.data.token_formats"
local native = require "tide.native"
local tide = require "tide"

local file_options = check.options "tokens.open"

---@class tide.Tokens
---@field name string for messages
---@field package shards {path: string, mapping: userdata, first: integer, count: integer}[]
---@field package total integer
local Tokens = {}
Tokens.__index = Tokens

local tokens = {Tokens = Tokens}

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
    local layout = formats.read_layout(file, dtype, refuse)
    local mapping, reason = native.map_tokens(file, layout.header_bytes, formats.WIDTHS[layout.dtype], layout.count,
      layout.dtype:sub(1, 1) == "i", layout.big_endian, layout.fortran_rows)
    return mapping or refuse("%s", reason), layout.count
  end)
end

---Maps token files into memory, as one sequence. It reads a few kilobytes of each, so any size opens at once.
---Example:
---    tide.data.write_tokens("ids.bin", {5, 6, 7})
---    print(tide.data.tokens("ids.bin"):read(2, 2))
---@param paths string|string[] a .bin file of nanoGPT's or llm.c's, or a .npy file of integers, or several to join
---@param options? {dtype: string?} of the ids in a file with no header: "u16" by default, or u or i with 8 to 64 bits
---@return tide.Tokens
function tokens.open(paths, options)
  local dtype = file_options("tokens", options).dtype
  check.choice("tokens", "dtype", dtype or "u16", formats.WIDTHS)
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

return tokens
