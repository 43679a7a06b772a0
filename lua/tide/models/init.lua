-- Whole models, their families, and their folders.
local check = require "tide.check"
local families = require "tide.models.family"
local files = require "tide.files"
local folders = require "tide.formats.folder"
local json = require "tide.json"
local module = require "tide.nn.module"
local names = require "tide.formats.names"

local load_options = check.options "tide.LoadOptions"
local save_options = check.options "models.save"

---@class tide.LoadOptions
---@field dtype? tide.Dtype by default f32, whatever is stored
---@field device? tide.Device by default the default device
---@field class? tide.Module a subclass of the family's class, to make in its place from the same config
---@field change? fun(model: tide.Module) changes the model before it is filled, as the one that was saved had been

---@class tide.models
---@field Decoder tide.Module The parent class of the models, which runs their blocks. Its methods serve them all.
---@field Gemma3 tide.Module Gemma 3: sliding windows, and a norm on both sides of each branch.
---@field Gemma4 tide.Module Gemma 4: Gemma 3's design, with embeddings for each layer, shared keys or experts.
---@field GptOss tide.Module gpt-oss: attention with sinks and sliding windows, and experts.
---@field Lfm2 tide.Module LFM2: gated short convolutions, and some attention.
---@field Mamba2 tide.Module Mamba-2: nn.Mamba2 alone in each block.
---@field Mistral tide.Module Mistral: Llama's design, with a sliding window if it has one.
---@field Qwen2 tide.Module Qwen2 and Qwen2.5: Llama's design, with biases on q, k and v.
---@field Qwen3 tide.Module Qwen3: Llama's design, with norms on each head of q and k.
---@field Qwen3Moe tide.Module Qwen3 with experts.
---@field Qwen3_5 tide.Module Qwen3.5: three layers of the gated delta rule to one of gated attention.
---@field Qwen3_5Moe tide.Module Qwen3.5 with experts.
---@field SmolLM3 tide.Module SmolLM3: Llama's design, with no rotary in every fourth layer.
local models = {
  Decoder = require "tide.models.decoder",
  GPT = require "tide.models.gpt",
  Gemma3 = require "tide.models.gemma3",
  Gemma4 = require "tide.models.gemma4",
  GptOss = require "tide.models.gpt_oss",
  Hybrid = require "tide.models.hybrid",
  Lfm2 = require "tide.models.lfm2",
  Llama = require "tide.models.llama",
  Mamba2 = require "tide.models.mamba2",
  Mistral = require "tide.models.mistral",
  Qwen2 = require "tide.models.qwen2",
  Qwen3 = require "tide.models.qwen3",
  Qwen3Moe = require "tide.models.qwen3_moe",
  Qwen3_5 = require "tide.models.qwen3_5",
  Qwen3_5Moe = require "tide.models.qwen3_5_moe",
  SmolLM3 = require "tide.models.smollm3",
  parts = require "tide.models.parts",
}

---Registers a family, so that `load` opens folders of its model_type and `save` writes them. It says only how it
---differs from the one that it is `like`. A family of that name is replaced.
---
---Example:
---    local parts = tide.models.parts
---    local Gated = tide.models.family("gated", {like = "qwen3", block = function(config, layer)
---      local attention = parts.attention(config, layer, {gate = true})
---      return parts.block(config, {mixer = attention, feed_forward = parts.mlp(config)})
---    end})
---    tide.models.save(Gated {vocab = 100, layers = 2, heads = 2, width = 32}, "gated")
---@param name string
---@param definition tide.FamilyDefinition
---@return tide.Module # its class of models
function models.family(name, definition)
  local class = families.define(name, definition)
  class.family.given_names = definition.names
  return class
end

---Opens a folder of Hugging Face's layout, of any family; if it has other towers, its text model. Every name and shape
---is checked before memory is taken, and a setting that tide does not have is an error.
---
---Example:
---    tide.models.save(tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}, "small")
---    local model = tide.models.load("small", {dtype = "bf16"})
---@param folder string or "hf:owner/name", which is downloaded
---@param options? tide.LoadOptions
---@return tide.Module # in eval mode
function models.load(folder, options)
  files.check_hub_path("models.load", folder)
  options = load_options("models.load", options)
  return (folders.load(families.by_name, require("tide.hub").resolve(folder), options))
end

---@param name string the function
---@param model any
local function check_model(name, model)
  check.that(module.is_module(model) and getmetatable(model).family and model.config, name, "model",
    "a GPT, Llama or Hybrid, or of another family (tide.save takes any model's state)", model)
end

---Writes a folder that `load` opens, and transformers too if it has the family. It replaces any model in that folder,
---and a kill leaves the old one, the new one, or an error. A loaded model keeps the other keys of its config files.
---@param model tide.Module of a family's class, or of a subclass
---@param folder string made if it does not exist
---@param options? {changed: boolean?} with `changed`, the tensors need not be those that its config gives
function models.save(model, folder, options)
  check_model("models.save", model)
  files.check_path("models.save", folder)
  folders.save(model, folder, save_options("models.save", options).changed)
end

---How the authors of a loaded model ask for it to be sampled, in its generation_config.json.
---
---Example:
---    tide.models.save(tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}, "small")
---    local model = tide.models.load("small")
---    tide.generate(model, {{1, 2}}, tide.models.sampling(model))
---@param model tide.Module
---@return tide.GenerateOptions # only those that the file sets, of `temperature`, `top_k`, `top_p`, `min_p` and
---  `repetition_penalty`. With `do_sample` false, the temperature is 0
function models.sampling(model)
  check.that(module.is_module(model), "models.sampling", "model", "a module", model)
  local text, options = model.source_files and model.source_files.generation, {}
  local stored = json.decode(text and text:gsub("^\239\187\191", "") or "{}")
  for _, key in ipairs {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"} do
    options[key] = stored[key] ~= json.null and stored[key] or nil
  end
  options.top_k = options.top_k ~= 0 and options.top_k ~= -1 and options.top_k or nil -- both stand for all
  options.temperature = stored.do_sample == false and 0 or options.temperature
  return options
end

---The projections that a Linear layer is stored as, in the order of its rows.
---
---Example:
---    local model = tide.models.Qwen3 {vocab = 100, layers = 2, heads = 2, width = 32}
---    print(tide.models.stored_parts(model, "blocks.1.mixer.qkv")[2].name)
---@param model tide.Module of a family
---@param path string the layer's name in the model
---@return {name: string, rows: integer, transposed: boolean?}[]
function models.stored_parts(model, path)
  check_model("stored_parts", model)
  local layer, list = type(path) == "string" and names.member(model, path), {}
  local weight = module.is_module(layer) and layer.weight ---@type any
  check.that(weight and weight:rank() == 2, "stored_parts", "path", "the name of a Linear in the model", path)
  for i, part in ipairs(names.parts(model.family, model, path .. ".weight", weight:detach())) do
    local rows = part.view:size(part.transposed and 2 or 1)
    list[i] = {name = part.name:gsub("%.weight$", ""), rows = rows, transposed = part.transposed}
  end
  return list
end

module.guard_methods(models)

return models
