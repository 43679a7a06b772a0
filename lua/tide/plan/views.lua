-- What a trace knows of tensors: storages, views of them, and the order in which an op walks a view.
local dtypes = require "tide.dtypes"
local native = require "tide.native"

---@class tide.Storage
---@field number integer
---@field address number what tide.native knows it by
---@field bytes integer
---@field root tide.Tensor keeps it
---@field traced boolean it was made during the trace
---@field lasts boolean it was there before, or Lua can still reach it, so it is not in the arena
---@field foreign boolean another library lent it, so it may overlap any other
---@field dtype tide.Dtype
---@field is_input? boolean
---@field returned? boolean
---@field writer? tide.Step the last so far
---@field block? tide.Block its place in the arena
---@field memory? tide.Tensor while the plan runs

---@class tide.View
---@field storage tide.Storage
---@field dtype tide.Dtype
---@field offset integer
---@field shape integer[]
---@field strides integer[]

---A view as a loop visits it. Dimensions are merged where they can be, and repeats at the innermost end are left out.
---So whatever their shapes, two ops of a kernel touch the same element at the same time just if their keys are equal.
---@class tide.Access
---@field storage tide.Storage
---@field dtype tide.Dtype
---@field offset integer
---@field rank integer of the view, which decides promotion
---@field runs {size: integer, stride: integer}[] from the outermost
---@field pattern string all but the storage
---@field key string
---@field count integer of the different elements

local views = {}
local View = {}

---@param storage tide.Storage
---@param dtype tide.Dtype
---@param offset integer
---@param shape integer[]
---@param strides integer[]
---@return tide.View
function views.new(storage, dtype, offset, shape, strides)
  return setmetatable({storage = storage, dtype = dtype, offset = offset, shape = shape, strides = strides}, View)
end

---@param value any
---@return boolean
function views.is(value)
  return getmetatable(value) == View
end

---@param view tide.View
---@return tide.Tensor # in the memory that its storage has now
function views.tensor(view)
  return native.view(view.storage.memory, dtypes.traits[view.dtype].code, view.offset, view.shape, view.strides)
end

---Copies an op's arguments, with its lists and options.
---@param values table
---@param is_leaf fun(value: any): boolean
---@param change fun(leaf: any): any
---@param depth? number -math.huge goes through plain tables alone, however deep
---@return table
function views.replace(values, is_leaf, change, depth)
  local copy = {}
  depth = depth or 0
  for key, value in next, values do
    if is_leaf(value) then
      value = change(value)
    elseif type(value) == "table" and depth < 2 and (depth >= 0 or not getmetatable(value)) then
      value = views.replace(value, is_leaf, change, depth + 1)
    end
    copy[key] = value
  end
  return copy
end

---@param shape integer[]
---@param first? integer
---@param last? integer
---@return integer
function views.count(shape, first, last)
  local count = 1
  for dim = first or 1, last or #shape do
    count = count * shape[dim]
  end
  return count
end

---@param view tide.View
---@param shape integer[] of the loop, to which the view is broadcast
---@return tide.Access
function views.access(view, shape)
  local runs, lead, count, pattern = {}, #shape - #view.shape, 1, view.dtype .. "+" .. view.offset
  for dim, size in ipairs(shape) do
    local stride, last = dim > lead and view.shape[dim - lead] > 1 and view.strides[dim - lead] or 0, runs[#runs]
    if size > 1 and last and last.stride == size * stride then
      last.size, last.stride = last.size * size, stride
    elseif size > 1 then
      runs[#runs + 1] = {size = size, stride = stride}
    end
  end
  if runs[1] and runs[#runs].stride == 0 then
    runs[#runs] = nil
  end
  for _, run in ipairs(runs) do
    pattern, count = ("%s %dx%d"):format(pattern, run.size, run.stride), count * (run.stride > 0 and run.size or 1)
  end
  return {
    storage = view.storage, dtype = view.dtype, offset = view.offset, rank = #view.shape, runs = runs, count = count,
    pattern = pattern, key = view.storage.number .. pattern,
  }
end

---@param access tide.Access
---@return integer
function views.bytes(access)
  return access.count * dtypes.bytes[access.dtype]
end

---@param access tide.Access
---@return boolean # whether it walks all of its storage, in order
function views.is_whole(access)
  return #access.runs <= 1 and views.bytes(access) == access.storage.bytes
end

---Tells apart the likes of two halves of each row, or even and odd elements.
---@param a tide.Access
---@param b tide.Access of the same storage
---@return boolean # whether they surely have no element in common
function views.are_disjoint(a, b)
  local apart, span, runs = math.abs(a.offset - b.offset), 1, a.runs
  if a.pattern:gsub("%+%d+", "") ~= b.pattern:gsub("%+%d+", "") then
    return false
  end
  for i = #runs, 1, -1 do
    local period = runs[i].stride
    local repeats = period > 0
    for outer = 1, i - 1 do
      repeats = repeats and runs[outer].stride % period == 0
    end
    if repeats and apart % period >= span and period - apart % period >= span then
      return true
    end
    span = span + (runs[i].size - 1) * period
  end
  return apart >= span
end

return views
