-- The Lua types of what C declares: each TIDE_OP, and each public elementwise function. This is the text of a file that
-- help reads, and that the build writes out for LuaLS.
local check = require "tide.check"
local native = require "tide.native"

local OPERANDS = {
  "x: tide.Tensor", "x: tide.Operand, y: tide.Operand", "x: tide.Operand, y: tide.Operand, z: tide.Operand",
}

local lines = {"---@meta _", "", "---@class tide.Kernels", "---@field [string] fun(...: any): ...: tide.Tensor"}

local signatures = native.signatures()
for _, name in ipairs(check.sorted_keys(signatures)) do
  local positional, named = {}, {}
  for _, parameter in ipairs(signatures[name]) do
    local label = parameter.name:gsub("%W", "_")
    if parameter.use == "option" then
      named[#named + 1] = ("%s: (%s)?"):format(label, parameter.type)
    else
      positional[#positional + 1] = label .. (parameter.use == "optional" and "?: " or ": ") .. parameter.type
    end
  end
  positional[#positional + 1] = named[1] and "options?: {" .. table.concat(named, ", ") .. "}"
  lines[#lines + 1] = ("---@field %s fun(%s): ...: tide.Tensor"):format(name, table.concat(positional, ", "))
end

lines[#lines + 1] = "\n---@class tide.Ops"
for _, name in ipairs(check.sorted_keys(native.elementwise)) do
  local about = native.elementwise[name]
  lines[#lines + 1] = about.help
    and ("---@field %s (fun(%s): tide.Tensor) %s"):format(name, OPERANDS[about.inputs], about.help)
end

return table.concat(lines, "\n") .. "\n"
