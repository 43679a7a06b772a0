-- Hybrid, which transformers does not have, under tide's own names.
local json = require "tide.json"

local VERSION = 1

---@type tide.ModelFormat
local format = {
  class = "Hybrid",
  model_type = "tide_hybrid",
  architecture = "TideHybrid",
  prefix = "model.",
  ignored = {},
}

---@param settings tide.Settings
---@return tide.HybridConfig
function format.read_config(settings)
  if settings:get("format_version") == nil then
    settings.refuse("format_version is missing")
  end
  settings:fixed {format_version = tostring(VERSION)}
  return settings:checked("model", {}, "an object", json.is_object)
end

---@param config tide.HybridConfig
---@return table
function format.write_config(config)
  return {format_version = VERSION, model = config}
end

---@param layer string
---@param field string
---@param block? integer
---@return tide.StoredPart[]
function format.parts(layer, field, block)
  return {{name = (block and "blocks." .. block .. "." or "") .. (layer ~= "" and layer .. "." or "") .. field}}
end

return format
