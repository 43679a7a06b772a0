-- Rotary settings in config.json: `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
local check = require "tide.check"
local json = require "tide.json"

local rope = {}

local ORIGINAL = "original_max_position_embeddings"
-- For each rope_type, tide's names for its numbers.
local NUMBERS = {
  default = {},
  dynamic = {}, -- it differs from the default only past max_position_embeddings, which becomes the context
  linear = {factor = "factor"},
  llama3 = {
    factor = "factor", low_freq_factor = "low_turns", high_freq_factor = "high_turns", [ORIGINAL] = "original_context",
  },
  proportional = {factor = "factor", partial_rotary_factor = "fraction"},
  yarn = {
    factor = "factor", beta_slow = "low_turns", beta_fast = "high_turns", attention_factor = "gain",
    [ORIGINAL] = "original_context",
  },
}

---@param own tide.Settings
---@param scaling tide.RopeScaling
---@param context? integer
local function complete_yarn(own, scaling, context)
  scaling.factor = scaling.factor or context and context / scaling.original_context or own.refuse("factor is missing")
  scaling.rounded = own:flag("truncate", true) and nil
  local above, below, log = own:number("mscale", 0), own:number("mscale_all_dim", 0), math.log(scaling.factor)
  if not scaling.gain and above > 0 and below > 0 then
    scaling.gain = log > 0 and (1 + above * log / 10) / (1 + below * log / 10) or 1
  end
end

---@param settings tide.Settings the model's
---@param own? tide.Settings the object of rotary settings
---@param base number if that has none
---@return {base: number, scaling: tide.RopeScaling?, fraction: number, dynamic: boolean?}
function rope.read(settings, own, base)
  local fraction = settings:number("partial_rotary_factor", 1, 1)
  if not own then
    return {base = base, fraction = fraction}
  end
  local type_key = own:get("rope_type") == nil and "type" or "rope_type"
  local numbers, kind = own:choice(type_key, "default", NUMBERS), own:get(type_key)
  if own:get("factor") and not kind then -- other keys that the type has no use for are passed over
    own.refuse("factor is not supported without a rope_type")
  end
  fraction = own:number("partial_rotary_factor", fraction, 1)
  local context = settings:size("max_position_embeddings", settings:get("model_type") == "llama" and 2048 or nil)
  local scaling = kind == "proportional" and {kind = kind, factor = 1, fraction = fraction} or {kind = kind}
  for _, key in ipairs(check.sorted_keys(numbers)) do
    local value = own:number(key, scaling[numbers[key]])
    value = key == ORIGINAL and settings:size(key, value or context) or value
    scaling[numbers[key]] = value or (kind ~= "yarn" or key == ORIGINAL) and own.refuse("%s is missing", key) or nil
  end
  if kind == "yarn" then
    complete_yarn(own, scaling, context)
  end
  return {
    base = own:number("rope_theta", base), scaling = next(numbers) and scaling,
    fraction = kind == "proportional" and 1 or fraction, dynamic = kind == "dynamic",
  }
end

---@param scaling? tide.RopeScaling
---@return table # the object of rotary settings, but for the base
function rope.write(scaling)
  local own = {rope_type = scaling and scaling.kind or "default"} ---@type table<string, any>
  for key, name in pairs(NUMBERS[own.rope_type]) do
    local value = (scaling or {})[name]
    own[key] = value and key ~= ORIGINAL and json.float(value) or value
  end
  own.factor = (own.rope_type ~= "proportional" or (scaling or {}).factor ~= 1) and own.factor or nil -- or it warns
  own.truncate = scaling and scaling.rounded
  return own
end

---YaRN is often turned on by adding it to a config.json, whose max_position_embeddings stays as it was.
---@param config table
local function stretch_context(config)
  local scaling = config.rope_scaling
  if config.context and scaling and scaling.kind == "yarn" then
    local stretched = math.min(math.floor(scaling.factor * scaling.original_context), 2 ^ 31 - 1)
    config.context = math.max(config.context, stretched)
  end
end

---The key `rope_base` of a family with one kind of rotary. It also stores `rope_scaling` and `rope_fraction`.
---@param options? {partial: boolean?} whether the family has `rope_fraction`
---@return tide.FamilyKey
function rope.key(options)
  local partial, key = (options or {}).partial, {"number"}
  ---@param settings tide.Settings
  ---@param config table
  function key.read(settings, config)
    local own = settings:inside("rope_scaling") or settings:inside("rope_parameters")
    local found = rope.read(settings, own, settings:number("rope_theta", 10000))
    if found.fraction ~= 1 and not partial then
      settings.refuse("partial_rotary_factor is %g, but tide supports only 1 for this model_type", found.fraction)
    end
    config.rope_base, config.rope_scaling, config.rope_fraction = found.base, found.scaling, partial and found.fraction
    config.context = config.context or found.dynamic and 2048 or nil
    stretch_context(config)
  end
  ---@param config table
  ---@param stored table
  function key.write(config, stored) -- the older keys, which transformers 4 and 5 both read
    local old = json.is_object(stored.rope_scaling) and next(stored.rope_scaling) and stored.rope_scaling
      or json.is_object(stored.rope_parameters) and stored.rope_parameters or {}
    local own = config.rope_scaling and rope.write(config.rope_scaling)
      or (old.rope_type or old.type) == "dynamic" and {rope_type = "dynamic", factor = old.factor} or nil
    if old.mrope_section then -- the three positions of images, which for text are equal
      own = own or rope.write()
      own.mrope_section, own.mrope_interleaved = old.mrope_section, old.mrope_interleaved
    end
    stored.rope_theta, stored.rope_scaling, stored.rope_parameters = json.float(config.rope_base), own, nil
    stored[ORIGINAL], stored.partial_rotary_factor = nil, partial and json.float(config.rope_fraction or 1) or nil
  end
  return key
end

return rope
