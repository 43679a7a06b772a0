-- Whole models, meant to be copied, and their folders.
local check = require "tide.check"
local folders = require "tide.formats.folder"

local load_options = check.options "models.load"

---@class tide.models
---@field Decoder tide.Module The parent class of the models, which runs their blocks. Its methods serve them all.
local models = {
  Decoder = require "tide.models.decoder",
  GPT = require "tide.models.gpt",
  Hybrid = require "tide.models.hybrid",
  Llama = require "tide.models.llama",
}

---Opens a folder of Hugging Face's layout: GPT-2 or Llama as transformers writes them, or what `save` wrote. Every name
---and shape is checked before memory is taken, and a setting that tide does not have is an error.
---
---Example:
---    tide.models.save(tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}, "small")
---    local model = tide.models.load("small", {dtype = "bf16"})
---@param folder string
---@param options? {dtype: tide.Dtype?, device: tide.Device?} by default f32, whatever is stored, on the default device
---@return tide.Module # a GPT, Llama or Hybrid, in eval mode
function models.load(folder, options)
  return (folders.load(models, folder, load_options("models.load", options)))
end

---Writes a folder that `load` opens, and for GPT and Llama transformers too. It replaces any model in that folder, and
---a kill leaves the old one, the new one, or an error. A loaded model keeps the other keys of its config files.
---@param model tide.Module a GPT, Llama or Hybrid
---@param folder string made if it does not exist
function models.save(model, folder)
  folders.save(models, model, folder)
end

require("tide.nn.module").guard_methods(models)

return models
