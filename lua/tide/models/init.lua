-- Whole models, written on the public API and meant to be copied.
---@class tide.models
local models = {
  Decoder = require "tide.models.decoder",
  GPT = require "tide.models.gpt",
  Hybrid = require "tide.models.hybrid",
  Llama = require "tide.models.llama",
}

return models
