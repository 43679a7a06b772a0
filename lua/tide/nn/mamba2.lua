-- The mixer of Mamba-2, which is linear attention with a decay. Its C, B and x are q, k and v.
local CausalConv1d = require "tide.nn.causal_conv1d"
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local recurrence = require "tide.nn.recurrence"
local sequences = require "tide.sequences"
local tide = require "tide"

local by_head, F32 = sequences.by_head, {f32 = true}
local mamba_options = check.options "tide.Mamba2Config"
local forward_options = check.options "tide.MixerOptions"

---@class tide.Mamba2Config
---@field width integer of the input and the output
---@field heads integer of v
---@field head_size? tide.PositiveInteger by default 2 * width / heads
---@field groups? tide.PositiveInteger the heads of q and k; by default 1
---@field state_size? tide.PositiveInteger their size; by default 64
---@field conv_width? tide.PositiveInteger by default 4
---@field min_step? number by default 0
---@field max_step? number by default no limit
---@field eps? number of the norm; by default 1e-5
---@field grouped_norm? boolean whether the norm takes each group's heads apart; by default it takes all at once
---@field bias? boolean whether the projections have one; by default not
---@field conv_bias? boolean whether the filters have one; by default they do
---@field std? number as for nn.Linear
---@field out_std? number that of the output projection; by default `std`

local step_and_decay = tide.fuse(function(raw, bias, log_rate, least, most)
  local step = (raw + bias):softplus()
  step = least and step:clamp(least, most) or step
  return step, -log_rate:exp() * step
end)

local weighted = tide.fuse(function(v, step)
  return (v * step):to(v:dtype())
end)

local gated = tide.fuse(function(y, v, skip, gate)
  return ((y + v * skip) * gate:silu()):to(y:dtype())
end)

local normalized = tide.fuse(function(x, weight, eps)
  local wide = x:to(weight:dtype())
  return (wide * (wide:square():mean(-1, {keepdim = true}) + eps):rsqrt() * weight):to(x:dtype())
end)

local GroupedNorm = module.new_class("GroupedNorm", nn.RMSNorm)

---@param x tide.Tensor [...,size]
---@return tide.Tensor
function GroupedNorm:forward(x)
  local size = x:size(-1) / self.groups
  return (normalized(by_head(x, size), by_head(self.weight, size), self.eps):flatten(-2))
end

---A mixer in which each token chooses a step for each head: how much the head's state decays, and how much of the token
---enters it.
local Mamba2 = module.new_class("Mamba2")

---@param options tide.Mamba2Config
function Mamba2:init(options)
  options = mamba_options("Mamba2", options)
  local width = check.integer("Mamba2", "width", options.width, 1)
  local heads, groups = check.integer("Mamba2", "heads", options.heads, 1), options.groups or 1
  check.that(heads % groups == 0, "Mamba2", "groups", "a divisor of the " .. heads .. " heads", groups)
  self.width, self.heads, self.state_size = width, heads, options.state_size or 64
  self.head_size = check.integer("Mamba2", "head_size", options.head_size or 2 * width / heads, 1)
  self.inner, self.keys = heads * self.head_size, groups * self.state_size
  if options.min_step or options.max_step then
    local least = check.number("Mamba2", "min_step", options.min_step or 0, 0)
    self.limits = {least, options.max_step and check.number("Mamba2", "max_step", options.max_step, least) or math.huge}
  end
  local bias = options.bias == true
  self:init_input(options.conv_width or 4, {bias = bias, std = options.std},
    {bias = options.conv_bias, activation = "silu"})
  self.step_bias = module.new_parameter({heads}, recurrence.initial_step_bias, F32)
  self.log_rate = module.new_parameter({heads}, recurrence.initial_log_rate, F32)
  self.skip = module.new_parameter({heads, 1}, tide.ones, F32)
  self.gated_norm = (options.grouped_norm and GroupedNorm or nn.RMSNorm)(self.inner, {eps = options.eps})
  self.gated_norm.groups = options.grouped_norm and groups or nil
  self.out = nn.Linear(self.inner, width, {bias = bias, std = options.out_std or options.std})
end

---Makes the layers that `project` uses.
---@param conv_width integer
---@param linear table the options of nn.Linear
---@param conv table those of nn.CausalConv1d
function Mamba2:init_input(conv_width, linear, conv)
  self.input = nn.Linear(self.width, 2 * self.inner + 2 * self.keys + self.heads, linear)
  self.conv = CausalConv1d(self.inner + 2 * self.keys, conv_width, conv)
end

---Makes an empty cache for this layer.
---@param like tide.CacheLike
---@return tide.Tensor[] # the convolution's last inputs, and the state of linear attention
function Mamba2:new_cache(like)
  local shape = {self.heads, self.state_size, self.head_size}
  return {recurrence.conv_zeros(self.conv, like), recurrence.zeros(like, shape, "accumulator")}
end

---The projections of x. A subclass may lay them out another way, with `init_input` and `split`.
---@param x tide.Tensor
---@return tide.Tensor gate
---@return tide.Tensor convolved what the convolution takes
---@return tide.Tensor steps before their bias and softplus
function Mamba2:project(x)
  local parts = self.input(x):split({self.inner, self.inner + 2 * self.keys, self.heads}, -1)
  return parts[1], parts[2], parts[3]
end

---The parts of what the convolution gives.
---@param convolved tide.Tensor
---@return tide.Tensor q
---@return tide.Tensor k
---@return tide.Tensor v
function Mamba2:split(convolved)
  local v, k, q = unpack(tide.split(convolved, {self.inner, self.keys, self.keys}, -1))
  return q, k, v
end

---@param x tide.Tensor [B,L,width], or packed [total,width]
---@param options? tide.MixerOptions
---@return tide.Tensor # of x's shape
function Mamba2:forward(x, options)
  options = forward_options("Mamba2", options)
  local states, gate, convolved, raw = options.cache or {}, self:project(x)
  local step, decay = step_and_decay(raw, self.step_bias, self.log_rate, unpack(self.limits or {}))
  local q, k, v = self:split(recurrence.convolve(self.conv, convolved, options, states[1]))
  q, k, v = by_head(q, self.state_size), by_head(k, self.state_size), by_head(v, self.head_size)
  local y = recurrence.scan(tide.linear_attention, tide.linear_attention_update, q, k, weighted(v, step:unsqueeze(-1)),
    {decay = decay}, options, states[2])
  return self.out(self.gated_norm(gated(y, v, self.skip, by_head(gate, self.head_size)):flatten(-2)))
end

return Mamba2
