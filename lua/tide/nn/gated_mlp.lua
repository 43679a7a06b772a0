-- The feed-forward part of Llama's block and its successors.
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local swiglu = require("tide.ops.experts").swiglu
local tide = require "tide"

local mlp_options = check.options "tide.GatedMLPConfig"

---@type table<string, fun(gate: tide.Tensor, up: tide.Tensor): tide.Tensor>
local ACTIVATIONS = {
  silu = swiglu,
  gelu = function(gate, up) return gate:gelu() * up end,
  gelu_tanh = function(gate, up) return gate:gelu {approximate = "tanh"} * up end,
  relu = function(gate, up) return gate:relu() * up end,
  relu2 = function(gate, up) return gate:relu():square() * up end,
  tanh = function(gate, up) return gate:tanh() * up end,
}
local fused = setmetatable({}, {__mode = "kv"}) -- so that layers share their traces

---@class tide.GatedMLPConfig
---@field width integer of the input and the output
---@field hidden integer the width of the gate, and of the up projection
---@field activation? "silu"|"gelu"|"gelu_tanh"|"relu"|"relu2"|"tanh"|function of the gate; by default "silu". A
---  function takes the gate and the up projection, under the rules of `tide.fuse`
---@field bias? boolean whether the layers have one; by default not
---@field std? number as for nn.Linear
---@field out_std? number that of `down`; by default `std`

---`down(activation(gate(x)) * up(x))`, with one projection, `gate_up`, for the first two.
local GatedMLP = module.new_class("GatedMLP")

---@param options tide.GatedMLPConfig
function GatedMLP:init(options)
  options = mlp_options("GatedMLP", options)
  local width, bias = check.integer("GatedMLP", "width", options.width, 1), options.bias == true
  self.hidden = check.integer("GatedMLP", "hidden", options.hidden, 1)
  local activation = options.activation or "silu"
  if type(activation) ~= "function" then
    activation = check.choice("GatedMLP", "activation", activation, ACTIVATIONS)
  end
  self.activation = fused[activation] or tide.fuse(activation)
  fused[activation] = self.activation
  self.gate_up = nn.Linear(width, 2 * self.hidden, {bias = bias, std = options.std})
  self.gate_up.sizes = {self.hidden, self.hidden}
  self.down = nn.Linear(self.hidden, width, {bias = bias, std = options.out_std or options.std})
end

---@param x tide.Tensor [...,width]
---@return tide.Tensor # of x's shape
function GatedMLP:forward(x)
  return self.down(self.activation(unpack(self.gate_up(x):split(self.hidden, -1))))
end

return {GatedMLP = GatedMLP, ACTIVATIONS = ACTIVATIONS}
