-- The mixer of LFM2.
local CausalConv1d = require "tide.nn.causal_conv1d"
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local recurrence = require "tide.nn.recurrence"

local conv_options = check.options "tide.ShortConvConfig"
local forward_options = check.options "tide.MixerOptions"

---@class tide.ShortConvConfig
---@field width integer of the input and the output
---@field conv_width? tide.PositiveInteger by default 3
---@field bias? boolean whether the projections and the filters have one; by default not
---@field std? number as for nn.Linear
---@field out_std? number that of the output projection; by default `std`

---A mixer: a short causal convolution between two gates, `out(after * conv(before * v))`. One projection gives the
---three.
local ShortConv = module.new_class("ShortConv")

---@param options tide.ShortConvConfig
function ShortConv:init(options)
  options = conv_options("ShortConv", options)
  local width, bias = check.integer("ShortConv", "width", options.width, 1), options.bias == true
  self.width, self.input = width, nn.Linear(width, 3 * width, {bias = bias, std = options.std})
  self.conv = CausalConv1d(width, options.conv_width or 3, {bias = bias})
  self.out = nn.Linear(width, width, {bias = bias, std = options.out_std or options.std})
end

---Makes an empty cache for this layer.
---@param like tide.CacheLike
---@return tide.Tensor[] # the convolution's last inputs
function ShortConv:new_cache(like)
  return {recurrence.conv_zeros(self.conv, like)}
end

---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param options? tide.MixerOptions
---@return tide.Tensor # of x's shape
function ShortConv:forward(x, options)
  options = forward_options("ShortConv", options)
  local before, after, v = unpack(self.input(x):split(self.width, -1))
  return self.out(after * recurrence.convolve(self.conv, before * v, options, options.cache and options.cache[1]))
end

return ShortConv
