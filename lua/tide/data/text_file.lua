-- Streams a text file, plain or gzipped, as UTF-8 with no byte order mark and \n for each line end.
local files = require "tide.files"
local native = require "tide.native"

local BLOCK_BYTES = 2 ^ 16
local GZIP = "^\31\139"
local OTHER_FORMATS = {
  ["^\255\254"] = "UTF-16", ["^\254\255"] = "UTF-16", ["^%(\181/\253"] = "a Zstandard file",
  ["^\2537zXZ"] = "an xz file", ["^BZh%d1AY&SY"] = "a bzip2 file", ["^PK\3\4"] = "a zip file", ["^PAR1\21"] = "Parquet",
}

local text_file = {}

---@param file file*
---@param refuse fun(message: string, ...: any)
---@return fun(): string? # gives the next bytes, or nil at the end
---@return boolean? is_gzip
local function byte_reader(file, refuse)
  ---@param block string?
  ---@param problem string?
  ---@return string?
  local function must(block, problem)
    return problem and refuse("%s", problem) or block
  end
  local first = must(file:read(BLOCK_BYTES))
  if first and first:find(GZIP) then
    local gzip = native.open_gzip(first)
    return function() return must(native.read_gzip(gzip, file)) end, true
  end
  for start, format in pairs(OTHER_FORMATS) do
    if first and first:find(start) then
      refuse("it is %s, not UTF-8 text; save it as that, plain or gzipped", format)
    end
  end
  return function()
    local block = first or must(file:read(BLOCK_BYTES))
    first = nil
    return block
  end
end

---@param text string
---@return integer
local function count_line_ends(text)
  local count, at = 0, text:find("\n", 1, true)
  while at do
    count, at = count + 1, text:find("\n", at + 1, true)
  end
  return count
end

---Calls `use` with the text in pieces of whole characters.
---@param name string the function
---@param path string
---@param use fun(text: string)
function text_file.each_block(name, path, use)
  files.reading(name, path, function(file, refuse)
    local held, line, at_start, read, is_gzip = "", 1, true, byte_reader(file, refuse)
    repeat
      local block = read()
      local bytes = held .. (block or "")
      local valid, unfinished = native.valid_utf8(bytes)
      local zero = bytes:find("\0", 1, true)
      local text = bytes:sub(1, math.min(valid, (zero or #bytes + 1) - 1))
      local bad = #text < #bytes and not (block and unfinished and not zero) and bytes:byte(#text + 1)
      text = block and not bad and text:sub(-1) == "\r" and text:sub(1, -2) or text -- its \n may be in the next block
      held = bytes:sub(#text + 1)
      text = text:find("\r", 1, true) and text:gsub("\r\n?", "\n") or text
      line = line + count_line_ends(text)
      if bad then
        repeat until not (is_gzip and read()) -- damage shows as bad text first, and only later in the checksum
      end
      if bad == 0 then
        refuse("line %d has zero bytes, so it is binary or UTF-16, not UTF-8; save it as UTF-8 text", line)
      elseif bad then
        refuse("line %d is not UTF-8, at the byte 0x%02X; save it in that encoding", line, bad)
      end
      use(at_start and text:gsub("^\239\187\191", "") or text)
      at_start = at_start and text == ""
    until not block
  end)
end

---Calls `use` with each line, less its end, and its number.
---@param name string the function
---@param path string
---@param use fun(line: string, number: integer)
function text_file.each_line(name, path, use)
  local parts, number = {}, 1
  text_file.each_block(name, path, function(text)
    for part, ending in text:gmatch("([^\n]*)(\n?)") do
      parts[#parts + 1] = part
      if ending ~= "" then
        use(table.concat(parts), number)
        parts, number = {}, number + 1
      end
    end
  end)
  use(table.concat(parts), number)
end

return text_file
