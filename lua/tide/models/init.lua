-- Whole models, written on the public API and meant to be copied.
local folder = require "tide.formats.folder"

---@class tide.models
---@field Decoder tide.Module The parent class of the models, which runs their blocks. Its methods serve them all.
local models = {
  Decoder = require "tide.models.decoder",
  GPT = require "tide.models.gpt",
  Hybrid = require "tide.models.hybrid",
  Llama = require "tide.models.llama",
  load = folder.load,
  save = folder.save,
}

require("tide.nn.module").guard_methods(models)

return models
