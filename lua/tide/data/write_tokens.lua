-- Writing token files.
local check = require "tide.check"
local ffi = require "ffi"
local files = require "tide.files"
local formats = require "tide.data.token_formats"
local tide = require "tide"

local CHUNK_IDS = 2 ^ 16 -- at a time, as Lua's tables and strings are limited in size
local DTYPES = {
  u16 = {largest = 65535, array = ffi.typeof "uint16_t[?]"},
  u32 = {largest = 2 ^ 31 - 1, array = ffi.typeof "uint32_t[?]"},
}

local write_options = check.options "write_tokens"

---@param list any[]
---@param first integer
---@param count integer
---@param dtype string
---@return string # the bytes of that run of ids
local function pack(list, first, count, dtype)
  local packed, largest = DTYPES[dtype].array(count), DTYPES[dtype].largest
  for i = 0, count - 1 do
    local id = list[first + i]
    if not (type(id) == "number" and id % 1 == 0 and id >= 0 and id <= largest) then
      check.that(false, "write_tokens", "an id", ("an integer from 0 to %d in %s"):format(largest, dtype), id)
    end
    packed[i] = id
  end
  return ffi.string(packed, count * formats.WIDTHS[dtype])
end

---Fills a file that is being replaced.
---@param file file*
---@param must fun(result: any, reason: string?): any
---@param ids any as for `write_tokens`
---@param dtype string
---@return integer # how many tokens it has
local function fill(file, must, ids, dtype)
  local total = 0
  ---@param part any
  local function write(part)
    local flat = tide.is_tensor(part) and part:flatten()
    if not flat then
      check.that(type(part) == "table", "write_tokens", "ids", "a tensor or a list", part)
      check.list("write_tokens", "ids", part)
    end
    local length = flat and flat:numel() or #part
    for first = 1, length, CHUNK_IDS do
      local count = math.min(CHUNK_IDS, length - first + 1)
      must(file:write(flat and pack(flat:narrow(1, first, count):totable(), 1, count, dtype)
        or pack(part, first, count, dtype)))
    end
    total = total + length
  end
  must(file:seek("set", formats.HEADER_BYTES))
  if type(ids) == "function" then
    ids(write)
  else
    write(ids)
  end
  must(file:seek("set"))
  must(file:write(formats.header(dtype, total)))
  return total
end

---Writes a token file in llm.c's format, or in NumPy's for 2^31 tokens or more. An existing file is replaced only once
---the new one is whole.
---Example:
---    tide.data.write_tokens("ids.bin", function(write)
---      for i = 1, 100 do write {i, i + 1} end
---    end)
---@param path string
---@param ids integer[]|tide.Tensor|fun(write: fun(ids: integer[]|tide.Tensor)) the ids, or what writes them in parts
---@param options? {dtype: ("u16"|"u32")?} by default u16, which holds ids up to 65535
---@return integer # how many tokens were written
local function write_tokens(path, ids, options)
  local dtype, total = write_options("write_tokens", options).dtype or "u16", 0
  check.choice("write_tokens", "dtype", dtype, DTYPES)
  files.replace("write_tokens", path, function(file, must)
    total = fill(file, must, ids, dtype)
    if total == 0 then
      check.fail("write_tokens: there are no tokens to write to %s", path)
    end
  end)
  return total
end

return {write = write_tokens, fill = fill}
