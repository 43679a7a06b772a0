-- Mamba-2: a mixer in each block, and nothing else.
local check = require "tide.check"
local families = require "tide.models.family"
local json = require "tide.json"
local names = require "tide.formats.names"
local parts = require "tide.models.parts"
local tide = require "tide"

local MIXER = "backbone.layers.*.mixer."

---@param limits any
---@return number? # the upper one, which transformers 5 writes as an object if it is infinite
local function most_of(limits)
  local most = json.is_array(limits) and #limits == 2 and type(limits[1]) == "number" and limits[2] ---@type any
  return type(most) == "number" and most or json.is_object(most) and most.__float__ == "Infinity" and math.huge or nil
end

return families.define("mamba2", {
  class = "Mamba2",
  unadapted = "%.out_proj$",
  like = false,
  keys = {
    vocab = {"size", "vocab_size"}, width = {"size", "hidden_size"}, layers = {"size", "num_hidden_layers"},
    heads = {"size", "num_heads"}, head_size = {"size", "head_dim"}, groups = {"size", "n_groups"},
    state_size = {"size", "state_size"}, conv_width = {"size", "conv_kernel"}, eps = {"number", "layer_norm_epsilon"},
    tied = {"flag", "tie_word_embeddings"}, mixer_bias = {"flag", "use_bias"}, conv_bias = {"flag", "use_conv_bias"},
    min_step = {"number"}, max_step = {"number"}, layer_types = {"layers", "layer_types", of = {"linear_attention"}},
    grouped_norm = {"flag", "grouped_norm"}, -- tide's own key
  },
  defaults = {groups = 1, state_size = 64, conv_width = 4, conv_bias = true},
  assumed = {
    vocab_size = 32768, hidden_size = 4096, num_hidden_layers = 64, num_heads = 128, head_dim = 64, n_groups = 8,
    state_size = 128, use_conv_bias = true,
  },
  fixed = {hidden_act = '"silu"'},
  prefix = "backbone.",
  names = {
    ["tokens.weight"] = function(weight, has) -- the authors' own code has no s
      local name = "backbone.embedding.weight"
      return {{name = has and has(name) and name or "backbone.embeddings.weight", view = weight}}
    end,
    norm = "backbone.norm_f", output = "lm_head",
    ["blocks.*.mixer_norm"] = "backbone.layers.*.norm",
    ["blocks.*.mixer.input"] = MIXER .. "in_proj",
    ["blocks.*.mixer.conv.weight"] = names.filters(MIXER .. "conv1d.weight"),
    ["blocks.*.mixer.conv"] = MIXER .. "conv1d",
    ["blocks.*.mixer.step_bias"] = MIXER .. "dt_bias",
    ["blocks.*.mixer.log_rate"] = MIXER .. "A_log",
    ["blocks.*.mixer.skip"] = {MIXER .. "D", view = function(skip) return skip:squeeze(2) end},
    ["blocks.*.mixer.gated_norm"] = MIXER .. "norm",
    ["blocks.*.mixer.out"] = MIXER .. "out_proj",
  },
  configure = function(config)
    config.head_size = config.head_size or math.ceil(2 * config.width / config.heads)
  end,
  block = function(config)
    return parts.block(config, {
      mixer = tide.nn.Mamba2(parts.options(config, {
        heads = config.heads, head_size = config.head_size, groups = config.groups, state_size = config.state_size,
        conv_width = config.conv_width, eps = config.eps, bias = config.mixer_bias, conv_bias = config.conv_bias,
        min_step = config.min_step, max_step = config.max_step, grouped_norm = config.grouped_norm,
      })),
    })
  end,
  read = function(settings, config)
    local limits = settings:checked("time_step_limit", json.array {0, math.huge}, "a list of two numbers", most_of)
    config.min_step, config.layer_types = limits[1] > 0 and limits[1] or nil, nil
    config.max_step = most_of(limits) < math.huge and most_of(limits) or nil
  end,
  write = function(config, stored)
    stored.expand = config.heads * config.head_size / config.width
    check.that(stored.expand % 1 == 0, "models.save", "heads * head_size", "a multiple of the width for transformers",
      config.heads * config.head_size)
    stored.grouped_norm = config.grouped_norm or nil
    local most = config.max_step and json.float(config.max_step) or {__float__ = "Infinity"}
    stored.time_step_limit = (config.min_step or config.max_step) and {json.float(config.min_step or 0), most}
  end,
})
