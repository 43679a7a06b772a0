-- The feed-forward part of a transformer block.
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local tide = require "tide"

local mlp_options = check.options "tide.MLPConfig"

---@type table<string, fun(x: tide.Tensor): tide.Tensor>
local activations = {
  gelu = tide.gelu, relu = tide.relu, silu = tide.silu, tanh = tide.tanh,
  gelu_tanh = function(x) return x:gelu {approximate = "tanh"} end,
}

---@class tide.MLPConfig
---@field width integer of the input and the output
---@field hidden? integer by default 4 times the width
---@field activation? "gelu"|"gelu_tanh"|"relu"|"silu"|"tanh"|function by default "gelu"
---@field dropout? number on the output, in training only
---@field bias? boolean whether the layers have one; by default they do

---Two linear layers with an activation between them.
local MLP = module.new_class("MLP")

---@param options tide.MLPConfig
function MLP:init(options)
  options = mlp_options("MLP", options)
  local width = check.integer("MLP", "width", options.width, 1)
  local hidden = check.integer("MLP", "hidden", options.hidden or (4 * width), 1)
  self.activation = options.activation or "gelu"
  if type(self.activation) ~= "function" then
    self.activation = check.choice("MLP", "activation", self.activation, activations)
  end
  self.up, self.down = nn.Linear(width, hidden, {bias = options.bias}), nn.Linear(hidden, width, {bias = options.bias})
  self.dropout = nn.Dropout(options.dropout or 0)
end

---@param x tide.Tensor [...,width]
---@return tide.Tensor # of x's shape
function MLP:forward(x)
  return self.dropout(self.down(self.activation(self.up(x))))
end

return MLP
