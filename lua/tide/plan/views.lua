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
---@field is_cleared? boolean the function fills it with zeros
---@field writer? tide.Step the last so far
---@field substitutes? tide.Formula[] of the ops so far that read it, where those may read what was prepared from it
---@field is_furnished? boolean it was traced and lasts, and has been given memory
---@field block? tide.Block its place in the arena
---@field memory? tide.Tensor while the plan runs

---@class tide.View
---@field storage tide.Storage
---@field dtype tide.Dtype
---@field offset integer
---@field shape integer[]
---@field strides integer[]

---@alias tide.Stretch {size: integer, stride: integer}

---A view as a loop visits it. Dimensions are merged where they can be, and repeats at the innermost end are left out.
---So whatever their shapes, two ops of a kernel touch the same element at the same time just if their keys are equal.
---@class tide.Access
---@field storage tide.Storage
---@field dtype tide.Dtype
---@field offset integer
---@field rank integer of the view, which decides promotion
---@field runs tide.Stretch[] from the outermost
---@field pattern string all but the storage
---@field key string
---@field count integer of the different elements
---@field is_sum? boolean it stands for a product, in that product's epilogue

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
---@return integer
function views.count(shape, first)
  local count = 1
  for dim = first or 1, #shape do
    count = count * shape[dim]
  end
  return count
end

---@param like tide.View|tide.Access gives the storage and the dtype
---@param rank integer
---@param offset integer
---@param steps tide.Stretch[] from the outermost
---@return tide.Access
local function walk(like, rank, offset, steps)
  local runs, count, pattern = {}, 1, like.dtype .. "+" .. offset
  for _, run in ipairs(steps) do
    local last = runs[#runs]
    if run.size > 1 and last and last.stride == run.size * run.stride then
      last.size, last.stride = last.size * run.size, run.stride
    elseif run.size > 1 then
      runs[#runs + 1] = {size = run.size, stride = run.stride}
    end
  end
  if runs[1] and runs[#runs].stride == 0 then
    runs[#runs] = nil
  end
  for _, run in ipairs(runs) do
    pattern, count = ("%s %dx%d"):format(pattern, run.size, run.stride), count * (run.stride ~= 0 and run.size or 1)
  end
  return {
    storage = like.storage, dtype = like.dtype, offset = offset, rank = rank, runs = runs, count = count,
    pattern = pattern, key = like.storage.number .. pattern,
  }
end

---@param view tide.View
---@param shape integer[] of the loop, to which the view is broadcast
---@return tide.Access
function views.access(view, shape)
  local runs, lead = {}, #shape - #view.shape
  for dim, size in ipairs(shape) do
    runs[dim] = {size = size, stride = dim > lead and view.shape[dim - lead] > 1 and view.strides[dim - lead] or 0}
  end
  return walk(view, #view.shape, view.offset, runs)
end

---The digits of a loop's counter, of which an access's address is a linear function.
---@param access tide.Access
---@param count integer of the loop
---@param first integer a value of the counter
---@return {unit: integer, size: integer, stride: integer, low: integer, high: integer}[] # each at `first`
local function digits_of(access, count, first)
  local digits = {}
  for i = 1, #access.runs + 1 do
    local run = access.runs[i] or {size = count, stride = 0}
    count = count / run.size
    local at = math.floor(first / count) % run.size
    digits[i] = {unit = count, size = run.size, stride = run.stride, low = at, high = at}
  end
  return digits
end

---What an access touches if its loop visits only some counters, or visits them in another order.
---@param access tide.Access
---@param count integer of its loop
---@param order tide.Access whose addresses are those counters
---@return tide.Access? # nil unless strides can say it, which they can if no digit carries
function views.compose(access, count, order)
  local digits, offset, runs = digits_of(access, count, order.offset), access.offset, {}
  for _, digit in ipairs(digits) do
    offset = offset + digit.low * digit.stride
  end
  for i = #order.runs, 1, -1 do
    local size, stride, at = order.runs[i].size, order.runs[i].stride, #digits
    while size > 1 do
      while at > 1 and math.abs(stride) >= digits[at].unit * digits[at].size do
        at = at - 1
      end
      local digit = digits[at]
      local step = stride / digit.unit
      local taken = (size - 1) * math.abs(step) < digit.size and size or digit.size / math.abs(step)
      digit.low, digit.high = digit.low + math.min(step, 0) * (taken - 1), digit.high + math.max(step, 0) * (taken - 1)
      if step % 1 ~= 0 or taken % 1 ~= 0 or size % taken ~= 0 or taken < 2 or digit.low < 0
        or digit.high >= digit.size then
        return nil
      end
      table.insert(runs, 1, {size = taken, stride = step * digit.stride})
      size, stride = size / taken, stride * taken
    end
  end
  return walk(access, access.rank, offset, runs)
end

---@param access tide.Access
---@param other tide.Access to elements that the first visits
---@return tide.Access? # whose addresses are the counters at which the first visits them
function views.counters(access, other)
  local runs, unit, count = {}, 1, access.storage.bytes / dtypes.bytes[access.dtype]
  for i = #access.runs, 1, -1 do
    runs[i], unit = {stride = unit, place = access.runs[i].stride}, unit * access.runs[i].size
  end
  table.sort(runs, function(a, b) return a.place > b.place end)
  for i, run in ipairs(runs) do
    run.size = (i > 1 and runs[i - 1].place or count) / run.place
    if not (run.size >= 1 and run.size % 1 == 0) then
      return nil
    end
  end
  local inverse = walk(access, 1, 0, runs)
  local own = views.compose(inverse, count, access)
  if not own or own.count ~= unit or own.runs[2] or own.runs[1] and own.runs[1].stride ~= 1 then
    return nil
  end
  inverse.offset = -own.offset
  return views.compose(inverse, count, other)
end

---@param access tide.Access
---@param ends integer[] for each dimension of a loop, the product of the sizes up to and with it
---@param is_output boolean whose size is 1 where it does not move
---@return tide.View
function views.in_loop(access, ends, is_output)
  local shape, strides, at, run_end = {}, {}, 0, 1
  for dim, product in ipairs(ends) do
    while access.runs[at + 1] and run_end < product do
      at = at + 1
      run_end = run_end * access.runs[at].size
    end
    strides[dim] = at > 0 and run_end >= product and access.runs[at].stride * (run_end / product) or 0
    shape[dim] = is_output and strides[dim] == 0 and 1 or product / (ends[dim - 1] or 1)
  end
  return views.new(access.storage, access.dtype, access.offset, shape, strides)
end

---@param access tide.Access
---@param rows integer
---@param columns integer
---@return tide.View? # if two strides can say what it visits
function views.as_matrix(access, rows, columns)
  local product = 1
  for _, run in ipairs(access.runs) do
    product = product * run.size
    if product ~= rows and product ~= rows * columns then
      return nil
    end
  end
  return views.in_loop(access, {rows, rows * columns}, false)
end

---What the matrix kernel can read in a loop over [rows,columns]: a matrix that repeats along either side.
---@param access tide.Access
---@param rows integer
---@param columns integer
---@return tide.View?
---@return integer? swap if so many columns and the next as many are in each other's places
function views.as_repeated(access, rows, columns)
  local runs, shape, strides, outer, swap = access.runs, {1, 1}, {0, 0}, rows * columns, nil
  local halves, half = runs[#runs - 1], runs[#runs]
  if halves and halves.size == 2 and halves.stride == -half.size and half.stride == 1
    and columns % (2 * half.size) == 0 then
    runs, swap = {unpack(runs)}, half.size
    runs[#runs - 1] = {size = 2, stride = swap}
    access = walk(access, access.rank, access.offset - swap, runs)
  end
  for _, run in ipairs(access.runs) do
    local inner = outer / run.size
    if run.stride ~= 0 then
      if inner ~= 1 and inner ~= columns or math.max(outer, columns) % math.min(outer, columns) ~= 0 then
        return nil
      elseif outer > columns then
        shape[1], strides[1] = outer / columns, run.stride * columns / inner
      end
      if inner == 1 then
        shape[2], strides[2] = math.min(outer, columns), run.stride
      end
    end
    outer = inner
  end
  local matrix = views.new(access.storage, access.dtype, access.offset, shape, strides)
  return (outer == 1 or not swap) and matrix or nil, swap
end

---@param matrix tide.View
---@return tide.View
function views.transposed(matrix)
  local shape, strides = matrix.shape, matrix.strides
  return views.new(matrix.storage, matrix.dtype, matrix.offset, {shape[2], shape[1]}, {strides[2], strides[1]})
end

---@param matrix tide.View
---@param first integer from 0
---@param count integer
---@return tide.View
function views.columns(matrix, first, count)
  return views.new(matrix.storage, matrix.dtype, matrix.offset + first * matrix.strides[2], {matrix.shape[1], count},
    matrix.strides)
end

---@param a tide.View
---@param b tide.View
---@return boolean # whether two matrices are the same
function views.are_same(a, b)
  return a.shape[1] == b.shape[1] and views.access(a, a.shape).key == views.access(b, b.shape).key
end

---@param access tide.Access
---@return integer
function views.bytes(access)
  return access.count * dtypes.bytes[access.dtype]
end

---@param accesses tide.Access[] that one kernel loads, or stores
---@return integer # their bytes; the cache serves those that visit a storage again
function views.traffic(accesses)
  local left, total = {}, 0
  for _, access in ipairs(accesses) do
    local storage = access.storage
    local bytes = math.min(views.bytes(access), left[storage] or storage.bytes)
    left[storage], total = (left[storage] or storage.bytes) - bytes, total + bytes
  end
  return total
end

---@param access tide.Access
---@return boolean # whether it walks all of its storage, in order
function views.is_whole(access)
  return #access.runs <= 1 and access.offset == 0 and views.bytes(access) == access.storage.bytes
end

---@param access tide.Access
---@param period number
---@return number first its lowest address, if steps of whole periods are left out
---@return number length of the range from there
local function footprint(access, period)
  local first, length = access.offset, 1
  for _, run in ipairs(access.runs) do
    local reach = (period == math.huge or run.stride % period ~= 0) and (run.size - 1) * run.stride or 0
    first, length = first + math.min(reach, 0), length + math.abs(reach)
  end
  return first, length
end

---Tells apart the likes of two ranges, parts of each row, or even and odd elements.
---@param a tide.Access
---@param b tide.Access of the same storage
---@return boolean # whether they surely have no element in common
function views.are_disjoint(a, b)
  for i = 0, a.dtype == b.dtype and #a.runs + #b.runs or -1 do
    local period = i == 0 and math.huge or (a.runs[i] or b.runs[i - #a.runs]).stride
    if period > 0 then
      local first, length = footprint(a, period)
      local other, other_length = footprint(b, period)
      local apart = other - first
      if i == 0 and (apart >= length or -apart >= other_length)
        or i > 0 and apart % period >= length and apart % period + other_length <= period then
        return true
      end
    end
  end
  return false
end

---@param parts tide.Access[] of one storage
---@return boolean # whether they surely hold each of its elements once
function views.are_tiles(parts)
  local bytes = 0
  for _, part in ipairs(parts) do
    bytes = bytes + views.bytes(part)
  end
  for i = 2, bytes == parts[1].storage.bytes and #parts or 0 do
    for j = 1, i - 1 do
      if not views.are_disjoint(parts[i], parts[j]) then
        return false
      end
    end
  end
  return bytes == parts[1].storage.bytes
end

return views
