-- A kernel's arguments, such as "const T x[...rows, D], new T y[...rows, D], f32 eps": parses them, and checks a call.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"

local signature = {}

---@class tide.KernelArgument
---@field name string
---@field type string a dtype, or a name for one
---@field dims? (string|integer)[] nil for a scalar
---@field merges? boolean the first of `dims` is the product of all the leading dimensions
---@field const? boolean
---@field new? boolean
---@field strided? boolean
---@field text string

local QUALIFIERS = {const = true, new = true, strided = true}
local SCALARS = {f32 = true, f64 = true, i32 = true, i64 = true, u8 = true, bool = true} -- those that C++ has

---@param name any
---@return boolean # whether it is in capitals, and so is fixed when the kernel is compiled
function signature.is_constant(name)
  return type(name) == "string" and name:find("^%u[%u%d_]*$") ~= nil
end

---@param text string one argument, with ; between its dimensions
---@return tide.KernelArgument
local function parse_argument(text)
  local argument = {text = text:gsub(";", ","):gsub("%s+", " "):match("^ ?(.-) ?$")}
  ---@param ok any
  ---@param rule string
  local function require_that(ok, rule)
    if not ok then
      check.fail("kernel: cannot read the argument '%s': %s", argument.text, rule)
    end
  end
  local front, dims = text:match("^(.-)%[(.*)%]%s*$")
  local qualifiers, type_name, name = (front or text):match("^([%a%s]-)%s*([%a_][%w_]*)%s+([%a_][%w_]*)%s*$")
  require_that(name, "a tensor is like 'const f32 x[rows, columns]', and a scalar like 'f32 scale'")
  argument.name, argument.type = name, type_name
  for word in qualifiers:gmatch("%a+") do
    require_that(QUALIFIERS[word], "only const, new and strided may come before the dtype")
    argument[word] = true
  end
  require_that(not signature.is_constant(name), "names in capitals are for constants")
  if not dims then
    require_that(SCALARS[type_name], "a scalar is f32, f64, i32, i64, u8 or bool")
    require_that(not argument.new and not argument.strided, "only a tensor can be new or strided")
    return argument
  end
  require_that(dtypes.bytes[type_name] or signature.is_constant(type_name), "the type is a dtype or a name in capitals")
  require_that(not (argument.new and (argument.const or argument.strided)), "a new tensor is written, and contiguous")
  argument.dims, argument.merges = {}, dims:find("^%s*%.%.%.") ~= nil
  require_that(not (argument.merges and argument.strided), "a strided tensor must name each of its dimensions")
  for dim in (dims:find("%S") and dims:gsub("^%s*%.%.%.", "") .. ";" or ""):gmatch("%s*(.-)%s*;") do
    require_that(dim:find("^%d+$") or dim:find("^[%a_][%w_]*$"), "a size is a name or a whole number")
    table.insert(argument.dims, dim:find("^%d") and tonumber(dim) or dim)
  end
  return argument
end

---@param text string
---@return tide.KernelArgument[]
function signature.parse(text)
  local arguments, seen, any_tensor = {}, {}, false
  local listed = text:gsub("%b[]", function(dims) return (dims:gsub(",", ";")) end)
  for piece in listed:gmatch("[^,]*[^,%s][^,]*") do
    local argument = parse_argument(piece)
    if seen[argument.name] then
      check.fail("kernel: two arguments are named %s", argument.name)
    end
    arguments[#arguments + 1], seen[argument.name], any_tensor = argument, argument, any_tensor or argument.dims ~= nil
  end
  check.that(any_tensor, "kernel", "arguments", "a list with at least one tensor", text)
  for _, argument in ipairs(arguments) do
    for _, dim in ipairs(argument.dims or {}) do
      if seen[dim] and (seen[dim].dims or dtypes.traits[seen[dim].type].kind ~= "integer") then
        check.fail("kernel: %s is a size of %s, and also an argument that is not an integer", dim, argument.name)
      end
    end
  end
  return arguments
end

---@class tide.KernelCall
---@field name string the kernel's
---@field bound table<string, any> the constants, dtypes, sizes and scalars
---@field leading table<string, integer[]> the dimensions that each merged size stands for
---@field tensors table<string, tide.Tensor>

---@param call tide.KernelCall
---@param argument tide.KernelArgument
---@param x tide.Tensor
---@param key string|integer a name, or a fixed dtype or size
---@param actual string|integer
local function agree(call, argument, x, key, actual)
  local fixed = type(key) == "number" or dtypes.bytes[key] and type(actual) == "string"
  local expected = fixed and key or call.bound[key]
  if expected == nil then
    call.bound[key] = actual
  elseif expected ~= actual then
    local where = fixed and "" or (" with %s = %s"):format(key, tostring(expected))
    check.that(false, call.name, argument.name, ("'%s'%s"):format(argument.text, where), x)
  end
end

---@param call tide.KernelCall
---@param argument tide.KernelArgument
---@param x any
local function bind_tensor(call, argument, x)
  check.tensor(call.name, argument.name, x)
  local dims, shape = assert(argument.dims), x:shape()
  if argument.merges and #shape >= #dims - 1 then
    local leading, product = {unpack(shape, 1, #shape - #dims + 1)}, 1
    for _, size in ipairs(leading) do
      product = product * size
    end
    call.leading[dims[1]], shape = call.leading[dims[1]] or leading, {product, unpack(shape, #leading + 1)}
  end
  if #shape ~= #dims then
    check.that(false, call.name, argument.name, "'" .. argument.text .. "'", x)
  end
  agree(call, argument, x, argument.type, x:dtype())
  for i, dim in ipairs(dims) do
    agree(call, argument, x, dim, shape[i])
  end
  if not argument.const and autograd.tracks(x, autograd.peek(x).base) then
    check.fail("%s: %s is written, but requires a gradient; declare it const, or call this inside tide.Function",
      call.name, argument.name)
  elseif not argument.const and not argument.strided and not (x:is_contiguous() and native.is_aligned(x)) then
    check.fail("%s: %s is written, so it must be contiguous and start on a multiple of 16 bytes, or else be strided",
      call.name, argument.name)
  end
  call.tensors[argument.name] = x
end

---@param call tide.KernelCall
---@param argument tide.KernelArgument
---@param value any
local function bind_scalar(call, argument, value)
  local traits = dtypes.traits[argument.type]
  local whole = traits.kind == "integer"
  local ok = type(value) == (argument.type == "bool" and "boolean" or "number")
  if ok and whole then
    ok = value % 1 == 0 and value >= traits.least and value < 2 ^ traits.digits and math.abs(value) <= 2 ^ 53
  end
  if not ok then
    local expected = whole and "an integer that " .. argument.type .. " holds"
    check.that(false, call.name, argument.name, expected or argument.type == "bool" and "true or false" or "a number",
      value)
  elseif call.bound[argument.name] and call.bound[argument.name] ~= value then
    check.that(false, call.name, argument.name, call.bound[argument.name] .. ", the size of that name", value)
  end
  call.bound[argument.name] = value
end

---Checks the values of a call, and notes the dtypes and sizes that they give.
---@param call tide.KernelCall
---@param given tide.KernelArgument[] those that are not new
---@param values any[]
function signature.bind(call, given, values)
  for i, argument in ipairs(given) do
    (argument.dims and bind_tensor or bind_scalar)(call, argument, values[i])
  end
  for _, argument in ipairs(given) do
    local x = call.tensors[argument.name]
    if x and x:device() ~= "cuda" then
      local _, absence = native.gpu()
      check.fail("%s: %s is on cpu, but a kernel runs only on a GPU; %s", call.name, argument.name,
        absence and "there is none: " .. absence or 'move it with :to("cuda")')
    elseif x and not argument.strided and not (x:is_contiguous() and native.is_aligned(x)) then
      call.tensors[argument.name] = native.kernels.clone(x)
    end
  end
end

---@param call tide.KernelCall
---@param argument tide.KernelArgument
---@return tide.Tensor # with any values
function signature.allocate(call, argument)
  ---@param key string|integer
  ---@return any
  local function known(key)
    return (type(key) == "number" or dtypes.bytes[key]) and key or call.bound[key]
      or check.fail("%s: no argument or constant gives %s, which '%s' needs", call.name, key, argument.text)
  end
  local shape = {}
  for i, dim in ipairs(argument.dims) do
    for _, size in ipairs(i == 1 and argument.merges and call.leading[dim] or {known(dim)}) do
      shape[#shape + 1] = size
    end
  end
  call.tensors[argument.name] = native.kernels.empty(shape, known(argument.type), "cuda")
  return call.tensors[argument.name]
end

return signature
