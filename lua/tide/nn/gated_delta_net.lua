-- The layer of tide.delta_rule.
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local CausalConv1d = require "tide.nn.causal_conv1d"
local recurrence = require "tide.nn.recurrence"
local sequences = require "tide.sequences"
local tide = require "tide"

local by_head = sequences.by_head
local config = check.options "tide.GatedDeltaNetConfig"
local mixer_options = check.options "tide.MixerOptions"

---@class tide.GatedDeltaNetConfig
---@field width integer of the input and the output
---@field heads integer of v
---@field key_heads? integer of q and k; by default as many as heads
---@field head_size? integer of v; by default width / heads
---@field key_size? integer by default head_size
---@field conv_width? integer by default 4
---@field eps? number of the norm; by default 1e-5
---@field std? number as for nn.Linear
---@field out_std? number that of the output projection; by default `std`

local F32 = {f32 = true}

local beta_and_decay = tide.fuse(function(beta, step, bias, log_rate)
  return beta:to(log_rate:dtype()):sigmoid(), -log_rate:exp() * (step + bias):softplus()
end)

local gated = tide.fuse(function(y, gate)
  return y * gate:silu()
end)

---Qwen3.5's recurrent mixer. q, k and v pass through a short convolution into `tide.delta_rule`, for which each token
---chooses a beta and a decay in each head. Each head's output is normalised, and gated by another projection.
---
---Example:
---    local layer = tide.nn.GatedDeltaNet {width = 32, heads = 4, key_heads = 2}
---    local y = layer(tide.randn {10, 32}, {offsets = tide.tensor({0, 4, 10}, {dtype = "i32"})})
local GatedDeltaNet = module.new_class("GatedDeltaNet")

---@param options tide.GatedDeltaNetConfig
function GatedDeltaNet:init(options)
  local name = "GatedDeltaNet"
  options = config(name, options)
  local width, heads = check.integer(name, "width", options.width, 1), check.integer(name, "heads", options.heads, 1)
  self.width, self.heads = width, heads
  self.key_heads = check.integer(name, "key_heads", options.key_heads or heads, 1)
  check.that(options.head_size or width % heads == 0, name, "width", "a multiple of the " .. heads .. " heads", width)
  check.that(heads % self.key_heads == 0, name, "heads", "a multiple of key_heads", heads)
  self.head_size = check.integer(name, "head_size", options.head_size or width / heads, 1)
  self.key_size = check.integer(name, "key_size", options.key_size or self.head_size, 1)
  local taps = check.integer(name, "conv_width", options.conv_width or 4, 1)
  local eps = check.number(name, "eps", options.eps or 1e-5, 0)

  local values, plain = heads * self.head_size, {bias = false, std = options.std}
  local convolved = 2 * self.key_heads * self.key_size + values
  self.qkv_gate = nn.Linear(width, convolved + values, plain)
  self.beta_step = nn.Linear(width, 2 * heads, plain) -- apart, so that qkv_gate's rows stay aligned
  self.qkv_gate.sizes, self.beta_step.sizes = {convolved, values}, {heads, heads}
  self.conv = CausalConv1d(convolved, taps, {bias = false, activation = "silu"})
  self.step_bias = module.new_parameter({heads}, recurrence.initial_step_bias, F32)
  self.log_rate = module.new_parameter({heads}, recurrence.initial_log_rate, F32)
  self.norm = nn.RMSNorm(self.head_size, {eps = eps})
  self.out = nn.Linear(values, width, {bias = false, std = options.out_std or options.std})
end

---Makes an empty cache for this layer.
---@param like tide.CacheLike
---@return tide.Tensor[] # the convolution's last inputs, and the state of the delta rule
function GatedDeltaNet:new_cache(like)
  local shape = {self.heads, self.key_size, self.head_size}
  return {recurrence.conv_zeros(self.conv, like), recurrence.zeros(like, shape, "accumulator")}
end

---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param options? tide.MixerOptions a cache is for use inside tide.no_grad
---@return tide.Tensor # of x's shape
function GatedDeltaNet:forward(x, options)
  options = mixer_options("forward", options)
  local cache, keys, values = options.cache or {}, self.key_heads * self.key_size, self.heads * self.head_size
  local qkv, gate = unpack(self.qkv_gate(x):split({2 * keys + values, values}, -1))
  local raw_beta, step = unpack(self.beta_step(x):split({self.heads, self.heads}, -1))
  local beta, decay = beta_and_decay(raw_beta, step, self.step_bias, self.log_rate)
  local q, k, v = unpack(recurrence.convolve(self.conv, qkv, options, cache[1]):split({keys, keys, values}, -1))
  local y = recurrence.scan(tide.delta_rule, tide.delta_rule_update, by_head(q, self.key_size),
    by_head(k, self.key_size), by_head(v, self.head_size),
    {beta = beta, decay = decay, unit = true, scale = self.key_size ^ -0.5}, options, cache[2])
  return self.out(gated(self.norm(y), by_head(gate, self.head_size)):flatten(-2))
end

return GatedDeltaNet
