-- How mixers carry a state of fixed size from one chunk of tokens to the next. No mixer touches its state elsewhere.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local may_bypass = require("tide.nn.module").may_bypass
local tide = require "tide"
local util = require "tide.util"

---Where the tokens of a mixer's input lie.
---@class tide.MixerOptions: tide.Sequences
---@field positions? tide.Tensor each token's place in its sequence, for mixers that use it
---@field cache? table from the mixer's `new_cache`. x follows what it holds, and enters it

---What a cache is made for.
---@class tide.CacheLike
---@field batch integer
---@field capacity? integer the most tokens in a row
---@field dtype? tide.Dtype the model's; by default f32
---@field device? tide.Device
---@field rewindable? boolean whether attention over a window keeps the keys before it too
---@field paged? boolean set by `generate`, which has the pages: attention then only says what it needs of them

local recurrence = {}

---@param like tide.CacheLike
---@param shape integer[] of one row's state
---@param precision? "accumulator" for a sum, which is never kept in half precision
---@return tide.Tensor # [batch,...]
function recurrence.zeros(like, shape, precision)
  check.that(type(like) == "table", "new_cache", "the options", "a table", like)
  local dtype = like.dtype or "f32"
  return tide.zeros({check.integer("new_cache", "batch", like.batch, 0), unpack(shape)},
    {dtype = precision and dtypes.accumulator[dtype] or dtype, device = like.device})
end

---@param conv tide.Module an nn.CausalConv1d
---@param like tide.CacheLike
---@return tide.Tensor # for its last inputs
function recurrence.conv_zeros(conv, like)
  local channels, taps = unpack(conv.weight:shape())
  return recurrence.zeros(like, {taps - 1, channels})
end

---@param x tide.Tensor
---@param where tide.Sequences
---@param state? tide.Tensor
---@return boolean # whether the call is a step of decoding
local function is_step(x, where, state)
  return state ~= nil and not where.offsets and x:size(2) == 1
end

---@param where tide.Sequences
---@param state? tide.Tensor
---@return table # the options of a scan
local function carrying(where, state)
  return {offsets = where.offsets, lengths = where.lengths, state = state, return_state = state ~= nil}
end

---@param state? tide.Tensor
---@param y tide.Tensor
---@param final? tide.Tensor
---@return tide.Tensor y
local function carried(state, y, final)
  if state then
    state:copy_(final --[[@as tide.Tensor]])
  end
  return y
end

---@param conv tide.Module an nn.CausalConv1d
---@param x tide.Tensor [B,L,channels], or packed [total,channels]
---@param where tide.Sequences
---@param state? tide.Tensor changed in place
---@return tide.Tensor
function recurrence.convolve(conv, x, where, state)
  if is_step(x, where, state) and may_bypass(conv) then
    return (conv:update(x:squeeze(2), state, {lengths = where.lengths}):unsqueeze(2))
  end
  return carried(state, conv(x, carrying(where, state)))
end

---@param op function such as tide.linear_attention
---@param update function its form for one token
---@param q tide.Tensor
---@param k tide.Tensor
---@param v tide.Tensor
---@param options table of both; its tensors have an entry for each token
---@param where tide.Sequences
---@param state? tide.Tensor changed in place
---@return tide.Tensor
function recurrence.scan(op, update, q, k, v, options, where, state)
  if not is_step(q, where, state) then
    return carried(state, op(q, k, v, util.merged(options, carrying(where, state))))
  end
  local single = {lengths = where.lengths}
  for key, value in pairs(options) do
    single[key] = tide.is_tensor(value) and value:squeeze(2) or value
  end
  return (update(q:squeeze(2), k:squeeze(2), v:squeeze(2), state, single):unsqueeze(2))
end

---@param shape integer[]
---@return tide.Tensor # whose softplus lies from 0.001 to 0.1, evenly in its logarithm
function recurrence.initial_step_bias(shape)
  return (0.001 * 100 ^ tide.rand(shape)):expm1():log()
end

---@param shape integer[]
---@return tide.Tensor # logarithms of 1 to 16
function recurrence.initial_log_rate(shape)
  return (1 + 15 * tide.rand(shape)):log()
end

return recurrence
