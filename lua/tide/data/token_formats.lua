-- Where the ids lie in a token file: nanoGPT's are bare ids, and llm.c's and NumPy's start with a header.
local ffi = require "ffi"
local npy = require "tide.data.npy"

local formats = {
  WIDTHS = {u8 = 1, i8 = 1, u16 = 2, i16 = 2, u32 = 4, i32 = 4, u64 = 8, i64 = 8},
  HEADER_BYTES = 1024, -- llm.c's 256 int32: the magic number, the version, the count of tokens, then zeros
}

local WIDTHS, HEADER_BYTES = formats.WIDTHS, formats.HEADER_BYTES
local LLMC = {u16 = {magic = 20240520, version = 1}, u32 = {magic = 20240801, version = 7}}
local LEAST_TEXT_BYTES = 256 -- so many bytes of ids always have control characters among them
local SAMPLE_RUNS, RUN_BYTES, LEAST_SAMPLED_IDS = 4, 1024, 8
local LARGEST_VOCAB, IGNORED_TARGET = 2 ^ 20, -100

---@class tide.TokenLayout
---@field dtype string
---@field header_bytes integer
---@field count integer
---@field big_endian? boolean
---@field fortran_rows? integer of a matrix that is stored column by column

---@param head string the start of a file
---@param refuse fun(message: string, ...: any)
---@return tide.TokenLayout? # if the file is one of llm.c's
local function read_llmc_header(head, refuse)
  local fields = ffi.new("int32_t[3]") --[[@as integer[] ]]
  ffi.copy(fields, head, math.min(#head, ffi.sizeof(fields)))
  for dtype, format in pairs(LLMC) do
    if fields[0] == format.magic then
      if #head < HEADER_BYTES then
        refuse("it is truncated: it has %d bytes, and its header alone takes %d", #head, HEADER_BYTES)
      elseif fields[1] ~= format.version then
        refuse("its version is %d, and only version %d is known for magic %d", fields[1], format.version, format.magic)
      end
      return {dtype = dtype, header_bytes = HEADER_BYTES, count = fields[2]}
    end
  end
end

---Read as u16, a wider id falls into its low part and then zeros, or a tiny high part in a vocabulary above 65,536.
---@param sample string
---@param width integer
---@return boolean # whether the ids evidently have that many bytes
local function holds_wider_ids(sample, width)
  local values = ffi.cast(("const int%d_t *"):format(8 * width), sample) --[[@as integer[] ]]
  local count, largest, large_low_parts = 0, 0, 0
  for i = 0, math.floor(#sample / width) - 1 do
    local id = tonumber(values[i]) --[[@as integer]]
    if id > 0 or id < IGNORED_TARGET then -- padding looks the same at any width
      count, largest = count + 1, math.max(largest, id > 0 and id or math.huge)
      large_low_parts = large_low_parts + (id % 2 ^ 16 >= 256 and 1 or 0)
    end
  end
  -- In a tiny vocabulary, pairs of ids have tiny high parts too, but their low parts are as small.
  return count >= LEAST_SAMPLED_IDS and largest < (large_low_parts >= count / 4 and LARGEST_VOCAB or 2 ^ 16)
end

---@param file file*
---@param head string
---@param dtype? string the caller's word, which no sample overrules
---@param refuse fun(message: string, ...: any)
---@return tide.TokenLayout
local function bare_layout(file, head, dtype, refuse)
  local size, width = file:seek("end"), WIDTHS[dtype or "u16"]
  if width > 1 and #head >= LEAST_TEXT_BYTES and not head:find("[%z\1-\8\14-\26\28-\31]") and head:find("%s") then
    refuse("it is text, not ids; make a token file of it with examples/tokenize.lua")
  elseif head:find("^PK\3\4") then
    refuse("it is a zip archive, as .npz and .pt files are; save the ids with numpy.save")
  elseif size % width ~= 0 then
    refuse("it is truncated or not a token file: its size, %d bytes, is not a multiple of %d", size, width)
  end
  local runs = {} -- from all over the file, each starting at a multiple of 8
  for start = 0, size - 1, math.max(8 * math.ceil(size / SAMPLE_RUNS / 8), RUN_BYTES) do
    file:seek("set", start)
    runs[#runs + 1] = file:read(RUN_BYTES)
  end
  for _, wider in ipairs(dtype and {} or {"i64", "u32"}) do
    if holds_wider_ids(table.concat(runs), WIDTHS[wider]) then
      refuse('its ids look wider than u16, at %d bytes each; give {dtype = "%s"}, or {dtype = "u16"} if they are not '
        .. "(the examples take --token-dtype)", WIDTHS[wider], wider)
    end
  end
  return {dtype = dtype or "u16", header_bytes = 0, count = size / width}
end

---Finds a file's format, and checks it against the file's size.
---@param file file*
---@param dtype? string what the caller says that the ids are
---@param refuse fun(message: string, ...: any)
---@return tide.TokenLayout
function formats.read_layout(file, dtype, refuse)
  local head = file:read(HEADER_BYTES) or ""
  local layout = head:find("^" .. npy.MAGIC) and npy.read_header(file, refuse) or read_llmc_header(head, refuse)
    or bare_layout(file, head, dtype, refuse)
  local width, data_bytes = WIDTHS[layout.dtype], file:seek("end") - layout.header_bytes
  if dtype and dtype ~= layout.dtype then
    refuse("its header says %s, but dtype is %s", layout.dtype, dtype)
  elseif data_bytes ~= layout.count * width then
    local fault = data_bytes < layout.count * width and "it is truncated" or "its count is wrong"
    refuse("%s: the header counts %d tokens of %d bytes, but %d bytes follow", fault, layout.count, width, data_bytes)
  elseif data_bytes == 0 then
    refuse("it is empty")
  end
  return layout
end

---@param dtype "u16"|"u32"
---@param count integer
---@return string # llm.c's header, or NumPy's of the same size for a count that llm.c's cannot hold
function formats.header(dtype, count)
  if count >= 2 ^ 31 then
    return npy.header(dtype, count, HEADER_BYTES)
  end
  local fields = ffi.new("int32_t[?]", HEADER_BYTES / 4) --[[@as integer[] ]]
  fields[0], fields[1], fields[2] = LLMC[dtype].magic, LLMC[dtype].version, count
  return ffi.string(fields, HEADER_BYTES)
end

return formats
