-- Causal depthwise convolution, over whole sequences or a token at a time.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local util = require "tide.util"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@class tide.CausalConv1dUpdateOptions
---@field bias? tide.Tensor [C], of any floating-point dtype
---@field activation? "silu" by default none
---@field lengths? tide.Tensor i32 [sequences]: how many leading tokens of each are real. Padding gives 0, and stays out
---  of the state

---@class tide.CausalConv1dOptions: tide.CausalConv1dUpdateOptions
---@field offsets? tide.Tensor i32 [sequences+1], for packed x; rows past the last offset give 0
---@field sequence_ids? tide.Tensor integers [B,L]; a run of equal ids is a sequence, and a negative id is padding,
---  which gives 0. With a state, ids count its rows from 0, and each may have only one run
---@field positions? tide.Tensor integers [B,L]; a sequence starts at each 0 and at the start of a row, and a
---  negative position is padding. A state has one row for each of x: the first sequence continues it unless that
---  starts at 0, and the last gives the final state
---@field state? tide.Tensor [sequences,width-1,C] of x's dtype: the inputs before each sequence, oldest first; by
---  default zeros
---@field return_state? boolean also return the state after each sequence

local NO_OPTIONS = {}

---@param node tide.Node
---@param grad? tide.Tensor of y
---@param final_grad? tide.Tensor of the final state
---@return tide.Tensor x
---@return tide.Tensor? weight
---@return tide.Tensor? bias
---@return tide.Tensor? state
local function causal_conv1d_backward(node, grad, final_grad)
  local x, weight = unpack(node.saved, 1, 2)
  local real, device = dtypes.accumulator[x:dtype()], x:device()
  local weight_sums, weight_grad = engine.accumulator(node, 2, weight:shape(), real, device)
  local bias_sums, bias_grad = engine.accumulator(node, 3, {weight:size(1)}, real, device)
  grad = grad or kernels.expand(native.from_table(0, x:dtype(), device), x:shape())
  local options = autograd.options_of(node)
  options.final_grad, options.weight_grad, options.bias_grad = final_grad, weight_sums, bias_sums
  local x_grad, state_grad = kernels.causal_conv1d_backward(grad, x, weight, options)
  return x_grad, weight_grad, bias_grad, state_grad
end

---A short causal filter for each channel. With the state, or zeros, as the inputs before a sequence, it is:
---
---    past, y = tide.cat({state, x}, 2), bias
---    for tap = 1, width do y = y + weight:select(2, tap) * past:narrow(2, tap, L) end
---    y, state = activation(y), past:narrow(2, L + 1, width - 1)
---
---Example:
---    local y = tide.causal_conv1d(tide.randn {2, 16, 8}, tide.randn {8, 4}, {activation = "silu"})
---@param x tide.Tensor [B,L,C], or packed [total,C]; channel-first memory is a transposed view
---@param weight tide.Tensor [C,width], of any floating-point dtype, with its last tap on the current token
---@param options? tide.CausalConv1dOptions
---@return tide.Tensor y of x's shape, dtype and layout
---@return tide.Tensor ... the final state, if it is asked for
function ops.causal_conv1d(x, weight, options)
  local results, given = {kernels.causal_conv1d_forward(x, weight, options)}, options or NO_OPTIONS
  if autograd.tracks(x, weight, given.bias, given.state) then
    local saved = util.merged({x, weight}, given)
    saved.return_state = nil
    local node = {name = "causal_conv1d", backward = causal_conv1d_backward, saved = saved}
    autograd.record_many(results, node, {x, weight, given.bias, given.state}, 4)
  end
  return unpack(results)
end

---Convolves one more token of each sequence, and shifts it into the state. No gradient passes through it.
---@param x tide.Tensor [B,C]
---@param state tide.Tensor [B,width-1,C], changed in place
---@param weight tide.Tensor [C,width]
---@param options? tide.CausalConv1dUpdateOptions
---@return tide.Tensor # [B,C]
function ops.causal_conv1d_update(x, state, weight, options)
  if autograd.tracks(x, state, weight, type(options) == "table" and options.bias) then
    check.fail("causal_conv1d_update: an input requires a gradient, but none passes through an update; "
      .. "call it inside tide.no_grad, or use causal_conv1d with state and return_state")
  end
  return (kernels.causal_conv1d_update(x, state, weight, options))
end

return {ops = ops}
