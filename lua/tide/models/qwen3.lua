-- Qwen3: Qwen2's block with no biases, and each head's queries and keys normalised before they are rotated.
local families = require "tide.models.family"
local standard = require "tide.models.standard"
require "tide.models.qwen2"

return families.define("qwen3", {
  class = "Qwen3",
  like = "qwen2",
  keys = {attention_bias = {"flag", "attention_bias"}},
  always = {qk_norm = true},
  assumed = {head_dim = 128},
  block = standard.block,
})
