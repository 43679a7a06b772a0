-- Whole models, written on the public API and meant to be copied.
local folder = require "tide.formats.folder"

---@class tide.models
local models = {
  Decoder = require "tide.models.decoder",
  GPT = require "tide.models.gpt",
  Hybrid = require "tide.models.hybrid",
  Llama = require "tide.models.llama",
  load = folder.load,
  save = folder.save,
}

return models
