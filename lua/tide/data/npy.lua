-- The header of NumPy's .npy files: a magic string, a version, a length, and a Python dict that describes the array.
local npy = {MAGIC = "\147NUMPY"}

local LENGTH_BYTES = {["1.0"] = 2, ["2.0"] = 4, ["3.0"] = 4} -- by version
local MAX_DICT_BYTES = 2 ^ 16

---@param file file*
---@param refuse fun(message: string, ...: any)
---@return tide.TokenLayout
function npy.read_header(file, refuse)
  ---@param count integer
  ---@return string
  local function read(count)
    local bytes = file:read(count) or ""
    return #bytes == count and bytes or refuse("it is truncated inside its .npy header")
  end
  file:seek("set", #npy.MAGIC)
  local version, length = table.concat({read(2):byte(1, 2)}, "."), 0
  local length_bytes = LENGTH_BYTES[version] or refuse("its .npy version is %s, and only 1.0 to 3.0 are known", version)
  for place = 0, length_bytes - 1 do
    length = length + read(1):byte() * 256 ^ place
  end
  if length > MAX_DICT_BYTES then
    refuse("its .npy header is damaged: it would take %d bytes", length)
  end
  local dict = read(length):gsub("%s", ""):gsub('"', "'")
  local descr = dict:match("'descr':('[!-~]-')") or dict:match("'descr':%[") and "records"
  local order = dict:match("'fortran_order':(%a+)")
  local shape = dict:match("'shape':%(([%dL,]*)%)") -- Python 2 put an L after each size
  if not (dict:find("^{.*}$") and descr and shape and (order == "True" or order == "False")) then
    refuse("its .npy header is damaged: it needs a descr, a fortran_order and a shape")
  end
  local byte_order, kind, width = descr:match("^'([<>|=]?)([iu])([1248])'$")
  if not kind then
    refuse("its NumPy dtype is %s, and ids are integers; save one flat array of them", descr)
  end
  local count, sizes = 1, {}
  for digits in shape:gmatch("%d+") do
    local size = tonumber(digits)
    count, sizes[#sizes + 1] = count * size, size > 1 and size or nil
  end
  if count > 2 ^ 53 or count ~= count then
    refuse("its .npy header is damaged: its shape is too large")
  elseif order == "True" and #sizes > 2 then
    refuse("it has %d dimensions in Fortran order; save array.ravel() instead", #sizes)
  end
  return {
    dtype = kind .. 8 * width, header_bytes = file:seek(), count = count, big_endian = byte_order == ">",
    fortran_rows = order == "True" and sizes[2] and sizes[1] or nil,
  }
end

---@param dtype string of little-endian ids
---@param count integer
---@param bytes integer for the whole header, a multiple of 64
---@return string
function npy.header(dtype, count, bytes)
  local length, width = bytes - #npy.MAGIC - 4, dtype:sub(2) / 8
  local dict = ("{'descr': '<%s%d', 'fortran_order': False, 'shape': (%d,), }"):format(dtype:sub(1, 1), width, count)
  return npy.MAGIC .. string.char(1, 0, length % 256, math.floor(length / 256)) .. dict
    .. (" "):rep(length - #dict - 1) .. "\n"
end

return npy
