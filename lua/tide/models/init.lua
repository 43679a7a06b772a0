-- Whole models, written on the public API and meant to be copied.
---@class tide.models
local models = {GPT = require "tide.models.gpt"}

return models
