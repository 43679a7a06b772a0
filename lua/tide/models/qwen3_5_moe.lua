-- Qwen3.5's mixers, with a mixture of experts beside a shared one that has a gate.
local Qwen3_5 = require "tide.models.qwen3_5"
local families = require "tide.models.family"
local names = require "tide.formats.names"
local parts = require "tide.models.parts"
local tide = require "tide"

local nn, MLP = tide.nn, "model.layers.*.mlp."

local Mixture = nn.Module("Mixture", nn.Experts)

---@param x tide.Tensor [...,width]
---@return tide.Tensor
function Mixture:forward(x)
  return nn.Experts.forward(self, x) + self.common(x) * self.common_gate(x):sigmoid()
end

return families.define("qwen3_5_moe", {
  class = "Qwen3_5Moe",
  model_type = "qwen3_5_moe_text",
  like = "qwen3_5",
  keys = {
    experts = {"size", "num_experts"}, top = {"size", "num_experts_per_tok"},
    expert_hidden = {"size", "moe_intermediate_size"}, hidden = {"size", "shared_expert_intermediate_size"},
    balanced = {"flag", "output_router_logits"}, balance = {"number", "router_aux_loss_coef"},
  },
  defaults = {experts = 8, top = 2, balanced = true, balance = 0.001},
  assumed = {
    hidden_size = 2048, num_hidden_layers = 40, num_key_value_heads = 2, num_experts = 256, num_experts_per_tok = 8,
    moe_intermediate_size = 512, shared_expert_intermediate_size = 512, router_aux_loss_coef = 0.001,
  },
  names = {
    ["blocks.*.Experts.router"] = MLP .. "gate",
    ["blocks.*.Experts.gate_up"] = names.experts(MLP .. "experts.gate_up_proj",
      {MLP .. "experts.%d.gate_proj.weight", MLP .. "experts.%d.up_proj.weight"}, "whole"),
    ["blocks.*.Experts.down"] = names.experts(MLP .. "experts.down_proj", {MLP .. "experts.%d.down_proj.weight"},
      "whole"),
    ["blocks.*.Experts.common.gate_up"] = {MLP .. "shared_expert.gate_proj", MLP .. "shared_expert.up_proj"},
    ["blocks.*.Experts.common.down"] = MLP .. "shared_expert.down_proj",
    ["blocks.*.Experts.common_gate"] = MLP .. "shared_expert_gate",
  },
  configure = function(config)
    config.expert_hidden = config.expert_hidden or config.hidden
  end,
  block = function(config, layer)
    local mixer, mixture = Qwen3_5.family.mixer(config, layer), parts.experts(config, nil, Mixture)
    mixture.common, mixture.common_gate = parts.mlp(config), nn.Linear(config.width, 1, {bias = false, std = 0.02})
    return parts.block(config, {mixer = mixer, feed_forward = mixture})
  end,
})
