-- The Lua types of the raw kernels, from each TIDE_OP, as the text of a file for LuaLS. The build writes it out.
local check = require "tide.check"
local native = require "tide.native"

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

return table.concat(lines, "\n") .. "\n"
