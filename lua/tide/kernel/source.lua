-- Writes the CUDA text around a user's kernel, with #line directives so that errors point into their Lua file.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local signature = require "tide.kernel.signature"

local source = {}

---@class tide.KernelWord one 8-byte part of the kernel's parameter
---@field name string of a tensor, a scalar or a size
---@field dim? integer for a tensor's stride

---@return table? # the nearest caller that is not tide's own code
local function users_frame()
  for level = 3, 100 do
    local frame = debug.getinfo(level, "Sl")
    if not frame or frame.currentline > 0 and not check.library_file(frame.source) then
      return frame
    end
  end
end

---Finds strings in the Lua file that is calling.
---@param name string the kernel's
---@return fun(text: string, part: string): string # puts a #line directive before a text
function source.locator(name)
  local frame, script = users_frame() or {source = "", short_src = "", currentline = 1}, nil
  if frame.source:find("^@") then
    local ok, text = pcall(files.read_text, "kernel", frame.source:sub(2))
    script = ok and text or nil
  end
  script = (script or frame.source):gsub("\r\n?", "\n")
  return function(text, part)
    local best, at = nil, text ~= "" and script:find(text, 1, true)
    while at do
      local line = select(2, script:sub(1, at - 1):gsub("\n", "")) + 1
      best = best and math.abs(best - frame.currentline) <= math.abs(line - frame.currentline) and best or line
      at = script:find(text, at + #text, true)
    end
    local file = best and (frame.source:match("^@(.*)") or frame.short_src) or ("the %s of %s"):format(part, name)
    return ('#line %d "%s"\n%s\n'):format(best or 1, file:gsub('[%c"\\]', "_"), text)
  end
end

---@param arguments tide.KernelArgument[]
---@return tide.KernelWord[]
---@return string kinds a letter for each word, for native.launch_source
---@return string declarations which give the kernel's body their names
function source.layout(arguments)
  local words, kinds, lines, declared = {}, "", {}, {}
  ---@param word tide.KernelWord
  ---@param kind string
  ---@param c_type string
  ---@return string # reads it
  local function add(word, kind, c_type)
    words[#words + 1], kinds = word, kinds .. kind
    return ("*reinterpret_cast<%s const *>(&tide_p.words[%d])"):format(c_type, #words - 1)
  end
  ---@param name string
  ---@param kind string
  ---@param c_type string
  local function declare(name, kind, c_type)
    local value = add({name = name}, kind, c_type)
    lines[#lines + 1], declared[name] = ("[[maybe_unused]] %s const %s = %s;"):format(c_type, name, value), true
  end
  for _, argument in ipairs(arguments) do
    if argument.dims and argument.const then
      declare(argument.name, "r", "const " .. argument.type .. " *")
    elseif argument.dims then
      declare(argument.name, "w", argument.type .. " *")
    else
      declare(argument.name, argument.type == "f32" and "f" or argument.type == "f64" and "d" or "i", argument.type)
    end
  end
  for _, argument in ipairs(arguments) do
    local strides = {}
    for dim, size in ipairs(argument.dims or {}) do
      if type(size) == "string" and not signature.is_constant(size) and not declared[size] then
        declare(size, "i", "i64")
      end
      strides[dim] = argument.strided and add({name = argument.name, dim = dim}, "i", "i64") or nil
    end
    if strides[1] then
      lines[#lines + 1] = ("[[maybe_unused]] const i64 %s_stride[] = {%s};"):format(argument.name,
        table.concat(strides, ", "))
    end
  end
  return words, kinds, table.concat(lines, "\n")
end

---@param name string
---@param value any a number, a boolean or a dtype
---@return string
local function declaration_of(name, value)
  if dtypes.bytes[value] then
    return ("using %s = %s;\n"):format(name, value)
  elseif type(value) == "boolean" then
    return ("constexpr bool %s = %s;\n"):format(name, tostring(value))
  elseif value % 1 == 0 and math.abs(value) <= 2 ^ 53 then
    return ("constexpr %s %s = %.0f;\n"):format(math.abs(value) < 2 ^ 31 and "int" or "i64", name, value)
  end
  return ("constexpr f32 %s = %a;\n"):format(name, value)
end

local TEMPLATE = [[
#include "kernels/elementwise/math.cuh"
#line 1 "the constants"
%s%s#line 1 "the arguments"
struct tide_params { i64 words[%d]; };
extern "C" __global__ void __launch_bounds__(THREADS) %s(const __grid_constant__ tide_params tide_p) {
await_earlier_kernels(); %s
{
%s}
}
]]

---@param kernel tide.Kernel
---@param values table<string, any> those of its constants, among others
---@return string
function source.text(kernel, values)
  local lines = {}
  for _, name in ipairs(kernel.constant_names) do
    lines[#lines + 1] = values[name] ~= nil and declaration_of(name, values[name]) or nil
  end
  return TEMPLATE:format(table.concat(lines), kernel.prelude, #kernel.words, kernel.entry, kernel.declarations,
    kernel.body)
end

return source
