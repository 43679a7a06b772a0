-- Adapters in peft's folders: adapter_config.json beside adapter_model.safetensors.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local json = require "tide.json"
local names = require "tide.formats.names"
local read_settings = require "tide.formats.settings"
local safetensors = require "tide.safetensors"

local peft = {}

local CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
-- Keys that tide reads, that the tensors' names make needless, or that do not bear on what a trained adapter computes.
-- Any other must be off, so that a variant which peft gains later is refused too.
local KNOWN = {}
for key in ([[peft_type r lora_alpha lora_dropout use_rslora bias init_lora_weights target_modules exclude_modules
  layers_to_transform layers_pattern fan_in_fan_out task_type auto_mapping peft_version base_model_name_or_path revision
  inference_mode megatron_core qalora_group_size runtime_config eva_config loftq_config]]):gmatch("%S+") do
  KNOWN[key] = true
end
-- The other ways to start also change the base weights.
local PLAIN_STARTS = {[true] = true, [false] = true, gaussian = true, eva = true, orthogonal = true}

---@param folder string
---@return tide.AdapterSettings
local function read_config(folder)
  local config = read_settings(folder .. "/" .. CONFIG, "lora.load")
  config:fixed {peft_type = '"LORA"', bias = '"none"'}
  config:checked("init_lora_weights", nil, "starts that leave the base weights alone", function(value)
    return PLAIN_STARTS[value]
  end)
  local keys = check.sorted_keys(config.values)
  table.insert(keys, 1, "target_parameters") -- the cause, where peft has also set rank_pattern for experts
  for _, key in ipairs(keys) do
    config:checked(key, nil, "adapters without it", function(value)
      return KNOWN[key] or value == false or type(value) == "table" and not next(value)
    end)
  end
  return {
    rank = config:size("r", 8), alpha = config:number("lora_alpha", 8), dropout = config:number("lora_dropout", 0, 1),
    rslora = config:flag("use_rslora", false),
  }
end

---@param model tide.Module
---@return string # of its stored names
local function prefix_of(model)
  local family = getmetatable(model).family
  return family and family.prefix or ""
end

---@param folder string
---@param model tide.Module
---@param projections table<tide.Projection, integer> the model's, with their numbers of inputs
---@return tide.AdapterSettings
---@return table<tide.Projection, {a: tide.Tensor, b: tide.Tensor}> # on the CPU, for those that have an adapter
function peft.load(folder, model, projections)
  local settings, path, by_name, found = read_config(folder), folder .. "/" .. WEIGHTS, {}, {}
  local refuse, prefix = files.refuser("lora.load", path), prefix_of(model)
  if not files.exists(path) and files.exists(folder .. "/adapter_model.bin") then
    refuse("there is only adapter_model.bin, a pickle; save it again with safe_serialization")
  end
  for projection in pairs(projections) do
    by_name[names.short(projection.name, prefix)] = projection
  end
  local tensors, has_text = {}, false
  for name, tensor in pairs(safetensors.functions.load(path, {device = "cpu"})) do
    name = name:gsub("^base_model%.model%.", "")
    tensors[name], has_text = tensor, has_text or select(2, names.short(name, prefix))
  end
  for _, name in ipairs(check.sorted_keys(tensors)) do
    local layer, factor = name:match("^(.*)%.lora_([AB])%.weight$")
    local projection, tensor = layer and by_name[names.short(layer, prefix)], tensors[name]
    if projection then
      local shape = check.shape_text(factor == "A" and {settings.rank, projections[projection]}
        or {projection.rows, settings.rank})
      if check.shape_text(tensor:shape()) ~= shape or not dtypes.accumulator[tensor:dtype()] then
        refuse("%s is %s %s, but this model and a rank of %d need floating point %s", name, tensor:dtype(),
          check.shape_text(tensor:shape()), settings.rank, shape)
      end
      found[projection] = found[projection] or {}
      found[projection][factor:lower()] = tensor
    elseif not has_text or select(2, names.short(name, prefix)) or name:find "lm_head" then -- the rest are of towers
      refuse("%s is not a factor of a Linear's adapter in this %s", name, model.class_name)
    end
  end
  for projection, pair in pairs(found) do
    if not (pair.a and pair.b) then
      refuse("%s has no lora_%s", projection.name, pair.a and "B" or "A")
    end
  end
  return settings, next(found) and found or refuse("it has no adapter for this %s", model.class_name)
end

---@param folder string
---@param model tide.Module
---@param settings tide.AdapterSettings
---@param factors {projection: tide.Projection, a: tide.Tensor, b: tide.Tensor}[]
---@param base? string
function peft.save(folder, model, settings, factors, base)
  local tensors, targets, transposed, family = {}, {}, false, getmetatable(model).family
  local among_towers = family and family.tower_prefix and model.source_files and model.source_files.inner
  for i, pair in ipairs(factors) do
    local name = pair.projection.name
    name = among_towers and name:gsub("^model%.", family.tower_prefix) or name
    tensors[PREFIX .. name .. ".lora_A.weight"], tensors[PREFIX .. name .. ".lora_B.weight"] = pair.a, pair.b
    targets[i], transposed = name, transposed or pair.projection.transposed or false
  end
  table.sort(targets)
  local hub_name, revision = (base or ""):match("^hf:([^@]*)@?(.*)")
  local config = {
    peft_type = "LORA", task_type = family and "CAUSAL_LM", r = settings.rank, lora_alpha = settings.alpha,
    lora_dropout = json.float(settings.dropout), use_rslora = settings.rslora, bias = "none", target_modules = targets,
    fan_in_fan_out = transposed, inference_mode = true, base_model_name_or_path = hub_name or base,
    revision = revision ~= "" and revision or nil,
  }
  files.replace_together("lora.save", folder, {
    [WEIGHTS] = safetensors.content(tensors, {format = "pt"}), [CONFIG] = json.encode("lora.save", config) .. "\n",
  }, CONFIG)
end

return peft
