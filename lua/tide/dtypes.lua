-- The table of runtime/dtype_table.h, by name.
local native = require "tide.native"

---@class tide.DtypeTraits
---@field name tide.Dtype
---@field code integer its value in C
---@field bytes integer
---@field kind "bool"|"integer"|"real"
---@field digits integer bits of precision, without the sign
---@field least number the lowest finite value
---@field accumulator tide.Dtype
---@field safetensors string
---@field torch string

local dtypes = {
  ---@type table<string, tide.DtypeTraits>
  traits = {},
  ---@type table<string, integer>
  bytes = {},
  ---The type of sums and of `.grad`, for each floating-point type and for those alone.
  ---@type table<string, tide.Dtype>
  accumulator = {},
  ---The floating-point types that layers have kernels for.
  ---@type table<string, true>
  of_models = {},
  ---@type table<string, tide.Dtype>
  of_safetensors = {},
}

for _, traits in ipairs(native.dtypes) do
  dtypes.traits[traits.name], dtypes.bytes[traits.name] = traits, traits.bytes
  dtypes.accumulator[traits.name] = traits.kind == "real" and traits.accumulator or nil
  dtypes.of_models[traits.name] = traits.kind == "real" and traits.bytes > 1 or nil
  dtypes.of_safetensors[traits.safetensors] = traits.name
end

---For messages.
---@param among table<string, any> has the dtypes to list as its keys
---@return string # such as "f64, f32, f16 or bf16"
function dtypes.listed(among)
  local names = {}
  for _, traits in ipairs(native.dtypes) do
    names[#names + 1] = among[traits.name] and traits.name or nil
  end
  table.sort(names, function(a, b)
    a, b = dtypes.traits[a], dtypes.traits[b]
    return a.kind > b.kind or a.kind == b.kind and a.digits > b.digits
  end)
  return (table.concat(names, ", "):gsub(", (%w+)$", " or %1"))
end

return dtypes
