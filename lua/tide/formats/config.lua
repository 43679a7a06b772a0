-- What config.json and generation_config.json hold for a model of any type.
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local json = require "tide.json"
local keys = require "tide.formats.keys"
local native = require "tide.native"
local read_settings = require "tide.formats.settings"
local util = require "tide.util"

---What a model was loaded from, so that saving it keeps the keys that tide has no use for, such as pad_token_id.
---@class tide.ModelSource
---@field folder string
---@field config string the text of config.json
---@field generation? string that of generation_config.json
---@field inner? boolean whether the model is its text_config
---@field tokens string its start and end tokens as JSON, to tell whether they have been changed since

---@class tide.FolderConfig
---@field family tide.Family
---@field config table the model's
---@field source tide.ModelSource
---@field outer? tide.Settings those around the text model's, in a folder with other towers
---@field mxfp4 boolean

local configs = {}

local CONFIG, GENERATION = "config.json", "generation_config.json"
-- Keys that transformers heeds in a config of any type.
local FIXED = {
  quantization_config = "null", transformers_weights = "null", pruned_heads = "{}", is_encoder_decoder = "false",
  is_causal = "true", attention_chunk_size = "null", num_kv_shared_layers = "0",
}

---@param names any
---@return boolean # false for another head, as in LlamaForSequenceClassification. Wrappers add prefixes of their own
local function is_language_model(names)
  local name = json.is_array(names) and (names[1] or "")
  return type(name) == "string"
    and (name:find("ForCausalLM") or name:find("ForConditionalGeneration") or not name:find("For%u")) and true
end

---@param settings tide.Settings
---@param context? integer
---@param reads table<string, boolean> the keys that the family has
local function check_full_attention(settings, context, reads)
  if not reads.sliding_window and settings:get("use_sliding_window") ~= false then
    settings:checked("sliding_window", nil, "one that holds the whole context", function(window)
      return type(window) == "number" and window >= (context or math.huge)
    end)
  end
  settings:checked("layer_types", nil, "a list of full_attention", function(kinds)
    local full = json.is_array(kinds)
    for _, kind in ipairs(full and kinds or {}) do
      full = full and kind == "full_attention"
    end
    return full or reads.layer_types
  end)
end

---@param config tide.DecoderConfig
---@return table # as the files have them
local function tokens_of(config)
  local ends = config.end_tokens or {}
  return {bos_token_id = config.start_token or json.null, eos_token_id = ends[2] and ends or ends[1] or json.null}
end

---@param settings tide.Settings
---@param family tide.Family
---@return table config
local function read_model(settings, family)
  local fixed, reads = util.merged(FIXED, family.fixed), {}
  for _, key in pairs(family.keys) do
    fixed[key[2] or ""], reads[key[2] or ""] = nil, true
  end
  local quantization = family.mxfp4 and settings:inside("quantization_config")
  if quantization then
    quantization:fixed {quant_method = '"mxfp4"'}
    fixed.quantization_config = nil
  end
  settings:fixed(fixed)
  settings.values = util.merged(family.assumed, settings.values)
  local config = keys.read(family.keys, settings)
  for _, read in ipairs(family.steps.read) do
    read(settings, config)
  end
  check_full_attention(settings, tonumber(config.context), reads)
  return config
end

---@param families table<string, tide.Family> by model_type
---@param folder string
---@return tide.FolderConfig
function configs.read(families, folder)
  local whole = read_settings(folder .. "/" .. CONFIG)
  local inner = whole:inside("text_config")
  local settings = inner or whole
  local named = settings:get("model_type") and settings or whole
  local family = named:choice("model_type", nil, families) or settings.refuse("model_type is missing")
  whole:checked("architectures", nil, "a language model, such as " .. family.architecture, is_language_model)
  if inner then
    whole:fixed {quantization_config = "null", is_encoder_decoder = "false", transformers_weights = "null"}
  end
  local config, path = read_model(settings, family), folder .. "/" .. GENERATION
  local generation = files.is_listed(path) and read_settings(path) or nil
  for _, file in ipairs {settings, whole, generation} do
    config.start_token = (file:tokens("bos_token_id") or {})[1] or config.start_token
    config.end_tokens = file:tokens("eos_token_id") or config.end_tokens
  end
  local source = {
    folder = folder, config = whole.text, generation = generation and generation.text, inner = inner and true,
    tokens = not inner and json.encode("models.load", tokens_of(config)) or "",
  }
  return {
    family = family, config = config, source = source, outer = inner and whole,
    mxfp4 = settings:get("quantization_config") ~= nil,
  }
end

---@param model tide.Module
---@param config table its own, as it is stored
---@param folder string
---@return table<string, string> # the files' texts, by name
function configs.texts(model, config, folder)
  local family, source, tokens = model.family, model.source_files or {config = "{}"}, tokens_of(model.config)
  local kept, dtype = native.json_decode(source.config, "verbatim"), dtypes.traits[model.tokens.weight:dtype()].torch
  kept = source.inner and kept.text_config or kept
  -- tide has not run the model by these, unless the family writes them again.
  kept.auto_map, kept.sliding_window, kept.layer_types, kept.quantization_config = nil, nil, nil, nil
  keys.write(family.keys, family.assumed, config, kept)
  for _, write in ipairs(family.steps.write) do
    write(config, kept)
  end
  local settings = util.merged(kept, json.encode("models.save", tokens) ~= source.tokens and tokens or nil, {
    model_type = family.model_type, architectures = {family.architecture}, dtype = dtype, torch_dtype = dtype,
  })
  -- Its tokens override those of config.json, so one that is in the folder cannot be left as it is.
  local path = folder .. "/" .. GENERATION
  local generation = source.generation or files.exists(path) and read_settings(path, "models.save").text
  tokens.pad_token_id = not source.generation and kept.pad_token_id ~= json.null and kept.pad_token_id or nil
  return {
    [CONFIG] = json.encode("models.save", settings) .. "\n",
    [GENERATION] = generation and json.amend("models.save", generation, tokens) .. "\n" or nil,
  }
end

return configs
