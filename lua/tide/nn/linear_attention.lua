-- The linear attention layer.
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local sequences = require "tide.sequences"
local tide = require "tide"

local by_head = sequences.by_head
local config = check.options "tide.LinearAttentionConfig"

---@type table<string, fun(x: tide.Tensor): tide.Tensor>
local feature_maps = {
  elu = function(x) return x:elu() + 1 end,
  identity = function(x) return x end,
}

---@class tide.LinearAttentionConfig
---@field width integer of the input and the output
---@field heads integer of v
---@field key_heads? integer of q and k; by default as many as heads
---@field key_size? integer by default width / heads
---@field features? "elu"|"identity"|function applied to q and k; by default "elu", which is elu(x) + 1
---@field normalize? boolean by default true
---@field bias? boolean whether the projections have one; by default they do

---Causal linear self-attention, with one projection for q, k and v, and one for the output.
local LinearAttention = module.new_class("LinearAttention")

---@param options tide.LinearAttentionConfig
function LinearAttention:init(options)
  local name = "LinearAttention"
  options = config(name, options)
  local width = check.integer(name, "width", options.width, 1)
  self.heads = check.integer(name, "heads", options.heads, 1)
  self.key_heads = check.integer(name, "key_heads", options.key_heads or self.heads, 1)
  check.that(width % self.heads == 0, name, "width", "a multiple of the " .. self.heads .. " heads", width)
  check.that(self.heads % self.key_heads == 0, name, "heads", "a multiple of key_heads", self.heads)
  self.key_size = check.integer(name, "key_size", options.key_size or width / self.heads, 1)
  self.normalize, self.features = options.normalize ~= false, options.features or "elu"
  if type(self.features) ~= "function" then
    self.features = check.choice(name, "features", self.features, feature_maps)
  end
  self.qkv = nn.Linear(width, 2 * self.key_heads * self.key_size + width, {bias = options.bias})
  self.out = nn.Linear(width, width, {bias = options.bias})
end

---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param options? tide.LinearAttentionOptions such as a decay, offsets or a state
---@return tide.Tensor # of x's shape
---@return tide.Tensor ... the final state, if it is asked for
function LinearAttention:forward(x, options)
  local merged = check.with_defaults("forward", {normalize = self.normalize}, options)
  local keys = self.key_heads * self.key_size
  local q, k, v = unpack(self.qkv(x):split({keys, keys, x:size(-1)}, -1))
  q, k = self.features(by_head(q, self.key_size)), self.features(by_head(k, self.key_size))
  local results = {tide.linear_attention(q, k, by_head(v, v:size(-1) / self.heads), merged)}
  return self.out(results[1]:flatten(-2)), unpack(results, 2)
end

return LinearAttention
