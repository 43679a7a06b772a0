-- What config.json and generation_config.json hold for a model of any type.
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local read_settings = require "tide.formats.settings"
local util = require "tide.util"

---What a model was loaded from, so that saving it keeps the keys that tide has no use for, such as pad_token_id.
---@class tide.ModelSource
---@field config string the text of config.json
---@field generation? string that of generation_config.json
---@field tokens string its start and end tokens as JSON, to tell whether they have been changed since

local configs = {}

---@type table<string, tide.ModelFormat>
configs.FORMATS = {
  gpt2 = require "tide.formats.gpt2",
  llama = require "tide.formats.llama",
  tide_hybrid = require "tide.formats.hybrid",
}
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
  return type(name) == "string" and (name:find("ForCausalLM") or not name:find("For%u")) and true
end

---@param settings tide.Settings
---@param context? integer
local function check_full_attention(settings, context)
  if settings:get("use_sliding_window") ~= false then
    settings:checked("sliding_window", nil, "one that holds the whole context", function(window)
      return type(window) == "number" and window >= (context or math.huge)
    end)
  end
  settings:checked("layer_types", nil, "a list of full_attention", function(kinds)
    local full = json.is_array(kinds)
    for _, kind in ipairs(full and kinds or {}) do
      full = full and kind == "full_attention"
    end
    return full
  end)
end

---@param config tide.DecoderConfig
---@return table # as the files have them
local function tokens_of(config)
  local ends = config.end_tokens or {}
  return {bos_token_id = config.start_token or json.null, eos_token_id = ends[2] and ends or ends[1] or json.null}
end

---@param folder string
---@return tide.ModelFormat
---@return table config of the model
---@return tide.ModelSource
function configs.read(folder)
  local settings = read_settings(folder .. "/" .. CONFIG)
  local format = settings:choice("model_type", nil, configs.FORMATS) or settings.refuse("model_type is missing")
  settings:checked("architectures", nil, "a language model, such as " .. format.architecture, is_language_model)
  settings:fixed(FIXED)
  local config = format.read_config(settings)
  check_full_attention(settings, tonumber(config.context))
  local path = folder .. "/" .. GENERATION
  local generation = files.is_listed(path) and read_settings(path) or nil
  for _, file in ipairs {settings, generation} do
    config.start_token = (file:tokens("bos_token_id") or {})[1] or config.start_token
    config.end_tokens = file:tokens("eos_token_id") or config.end_tokens
  end
  local tokens = json.encode("models.load", tokens_of(config))
  return format, config, {config = settings.text, generation = generation and generation.text, tokens = tokens}
end

---@param model tide.Module
---@param format tide.ModelFormat
---@param config table the model's, as it is stored
---@param folder string
---@return table<string, string> # the files' texts, by name
function configs.texts(model, format, config, folder)
  local source, tokens = model.source_files or {config = "{}"}, tokens_of(model.config)
  local kept, dtype = native.json_decode(source.config, "verbatim"), dtypes.traits[model.tokens.weight:dtype()].torch
  local own = format.write_config(config, kept)
  kept.auto_map, kept.sliding_window, kept.layer_types = nil, nil, nil -- tide has not run the model by them
  local settings = util.merged(kept, own, json.encode("models.save", tokens) ~= source.tokens and tokens or nil, {
    model_type = format.model_type, architectures = {format.architecture}, dtype = dtype, torch_dtype = dtype,
  })
  -- Its tokens override those of config.json, so one that is in the folder cannot be left as it is.
  local path = folder .. "/" .. GENERATION
  local generation = source.generation or files.exists(path) and read_settings(path, "models.save").text
  tokens.pad_token_id = not source.generation and kept.pad_token_id or nil
  return {
    [CONFIG] = json.encode("models.save", settings) .. "\n",
    [GENERATION] = generation and json.amend("models.save", generation, tokens) .. "\n" or nil,
  }
end

return configs
