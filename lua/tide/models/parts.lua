-- The layers of a block, made from the keys that families' configs share. Each takes options that go on top of those.
local check = require "tide.check"
local gated_mlp = require "tide.nn.gated_mlp"
local tide = require "tide"
local util = require "tide.util"

local nn = tide.nn

local STD, MAX_LAYERS = 0.02, 10000

---@class tide.models.parts
local parts = {}

---@param name string the function
---@param config any
---@param options any
---@return table # the options, over the width and the scale of the initial weights
local function sized(name, config, options)
  check.that(type(config) == "table", name, "config", "a table", config)
  local layers = check.integer(name, "config.layers", config.layers, 1) -- out_std falls, as the blocks' outputs add up
  return check.with_defaults(name, {width = config.width, std = STD, out_std = STD / math.sqrt(2 * layers)}, options)
end

---The options of any layer of a family: `width`, `std` and `out_std`.
---@param config table
---@param options? table more options
---@return table
function parts.options(config, options)
  return (sized("options", config, options))
end

---A causal nn.Attention with rotary positions. It has a `window` unless `layer_types` says "full_attention".
---@param config table
---@param layer integer from 1
---@param options? table `rotary = false` turns that off
---@param class? tide.Module|function a subclass of it, or any function of its options
---@return tide.Module
function parts.attention(config, layer, options, class)
  check.callable("attention", "class", class or nn.Attention)
  options = sized("attention", config, options)
  local kind, size = type(config.layer_types) == "table" and config.layer_types[layer], config.head_size
  check.that(config.window or kind ~= "sliding_attention", "attention", "window", "given, as a layer slides", nil)
  local window = config.window and check.integer("attention", "window", config.window, 1)
  local fraction = config.rope_fraction and check.number("attention", "rope_fraction", config.rope_fraction, 0, 1)
  local rotary = {base = config.rope_base, scaling = config.rope_scaling}
  rotary.size = fraction and size and math.floor(check.integer("attention", "head_size", size, 1) * fraction)
  options = util.merged({
    heads = config.heads, kv_heads = config.kv_heads, head_size = size, causal = true, rotary = rotary,
    window = window and kind ~= "full_attention" and {window - 1, 0} or nil,
    qk_norm = config.qk_norm, eps = config.eps, zero_centered = config.zero_centered,
    dropout = config.attention_dropout, bias = config.attention_bias == true,
  }, options)
  options.rotary = options.rotary or nil
  return (class or nn.Attention)(options)
end

---An nn.GatedMLP.
---@param config table
---@param options? table
---@return tide.Module
function parts.mlp(config, options)
  options = sized("mlp", config, options)
  return nn.GatedMLP(util.merged({hidden = config.hidden, activation = config.activation, bias = config.mlp_bias},
    options))
end

---An nn.Experts, with transformers' balancing loss if `balanced` is set.
---@param config table
---@param options? table
---@param class? tide.Module a subclass of it
---@return tide.Module
function parts.experts(config, options, class)
  options = sized("experts", config, options)
  check.callable("experts", "class", class or nn.Experts)
  local top = check.integer("experts", "top", config.top, 1)
  return (class or nn.Experts)(util.merged({
    hidden = config.expert_hidden or config.hidden, experts = config.experts, top = top, normalize = config.normalize,
    activation = check.choice("experts", "activation", config.activation or "silu", gated_mlp.ACTIVATIONS),
    balance = config.balanced and check.number("experts", "balance", config.balance or 0) * top / config.layers or 0,
  }, options))
end

---An nn.Block.
---@param config table
---@param options tide.BlockConfig with a `mixer`, and any `feed_forward`
---@param class? tide.Module a subclass of it
---@return tide.Module
function parts.block(config, options, class)
  check.that(type(config) == "table", "block", "config", "a table", config)
  check.callable("block", "class", class or nn.Block)
  return (class or nn.Block)(check.with_defaults("block",
    {width = config.width, eps = config.eps, zero_centered = config.zero_centered}, options))
end

---A list with an entry for each layer, such as `layer_types`.
---@param config table
---@param entry fun(layer: integer): any
---@return any[]
function parts.by_layer(config, entry)
  check.that(type(config) == "table", "by_layer", "config", "a table", config)
  check.callable("by_layer", "entry", entry)
  local list = {}
  for layer = 1, math.min(check.integer("by_layer", "config.layers", config.layers, 1), MAX_LAYERS) do
    list[layer] = entry(layer)
  end
  return list
end

---A list with one entry for every `period`th layer, and another for the rest.
---@param config table
---@param period integer
---@param last any
---@param others any
---@return any[]
function parts.every(config, period, last, others)
  check.integer("every", "period", period, 1)
  return (parts.by_layer(config, function(layer) return layer % period == 0 and last or others end))
end

return parts
