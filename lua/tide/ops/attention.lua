-- Softmax attention, in memory that is linear in the length.
local arange = require("tide.ops.create").functions.arange
local autograd = require "tide.autograd"
local cat = require("tide.ops.view").functions.cat
local engine = require "tide.autograd.engine"
local generator = require "tide.generator"
local native = require "tide.native"
local strided = require "tide.autograd.strided"
local util = require "tide.util"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@class tide.AttentionOptions
---@field scale? number multiplies the scores; by default 1 / sqrt(D)
---@field causal? boolean hides the keys after a query's own
---@field align? "bottom_right"|"top_left" a query's own key when the lengths differ: "bottom_right", the default,
---  pairs the last query with the last key, and "top_left" the first with the first
---@field window? integer[] {left, right}: how many keys a query sees before and after its own, or -1 for all
---@field bias? tide.Tensor added to the scores; broadcasts to [B,H,Lq,Lk]
---@field mask? tide.Tensor bool, false to hide a key; broadcasts to [B,H,Lq,Lk]
---@field score? function (score, batch, head, query, key) gives a new score; traced, with positions from 0
---@field visible? function (batch, head, query, key) gives whether the query sees the key; likewise
---@field alibi? tide.Tensor ALiBi slopes, [H] or [B,H]
---@field softcap? number c, to turn each scaled score s into c tanh(s / c)
---@field sinks? tide.Tensor [H]: a logit that joins each row's softmax, and its log-sum-exp, and has no value
---@field dropout? number the probability of dropping each attention weight
---@field offsets? tide.Tensor i32 [sequences+1]: where each sequence starts, then where the last ends. Sequences
---  then lie end to end, and every shape loses its B
---@field q_offsets? tide.Tensor with `k_offsets`, instead of `offsets`: those of q
---@field k_offsets? tide.Tensor those of k and v
---@field q_lengths? tide.Tensor i32 [B]: how many rows of q count in each sequence
---@field k_lengths? tide.Tensor i32 [B]: the same for k and v
---@field splits? integer on the GPU, the parts that the keys are split into; by default enough to fill the card
---@field deterministic? boolean on the GPU, gives gradients that repeat bit for bit
---@field family? "best"|"mma" on the GPU, "mma" forces the kernels that every card can run; by default "best"
---@field return_lse? boolean also return the log-sum-exp, [B,H,Lq]
---@field return_mask? boolean also return what dropout kept, bool [B,H,Lq,Lk]
---@field return_weights? boolean also return the weights of the values, [B,H,Lq,Lk], by a slow path
---@field generator? tide.Generator for dropout

local NO_OPTIONS = {}
local ONE_HOT_COLUMNS = 256 -- the widest values that one launch takes
local SAVED = 7 -- tensors, before those that `score` and `visible` read

local sink_gradient_of_rows -- fused on first use

---A sink is a score whose value is 0, so its gradient in a row is its weight times (lse_grad - out . grad).
---@param sinks tide.Tensor
---@param out tide.Tensor
---@param grad tide.Tensor
---@param lse tide.Tensor
---@param lse_grad? tide.Tensor
---@return tide.Tensor
local function sinks_gradient(sinks, out, grad, lse, lse_grad)
  local real = lse:dtype()
  sink_gradient_of_rows = sink_gradient_of_rows or require "tide.fuse"(function(sink, row, row_grad, total, total_grad)
    local mean = (row:to(total:dtype()) * row_grad):sum(-1, {keepdim = true})
    local weight = (sink - total):minimum(0):exp() -- the GPU's total may fall short of a huge sink
    return total:eq(-math.huge):where(0, weight * (total_grad - mean))
  end)
  ---@param x tide.Tensor [B,H,Lq]
  ---@return tide.Tensor # [B,Lq,H,1]
  local function beside_out(x) return x:transpose():unsqueeze(-1) end
  local rows = sink_gradient_of_rows(sinks:to(real):unsqueeze(-1), out, grad, beside_out(lse),
    lse_grad and beside_out(lse_grad) or 0)
  return autograd.sum_to(rows:squeeze(-1), sinks:shape())
end

---@param node tide.Node
---@param grad? tide.Tensor
---@param lse_grad? tide.Tensor
---@return tide.Tensor q
---@return tide.Tensor k
---@return tide.Tensor v
---@return tide.Tensor? bias
---@return tide.Tensor? sinks
local function attention_backward(node, grad, lse_grad)
  local q, k, v, out, statistics, key, lse = unpack(node.saved, 1, SAVED)
  local options = autograd.options_of(node)
  options.traced_tensors = {unpack(node.saved, SAVED + 1, SAVED + (node.tensors_read or 0))}
  grad = grad or strided.zeros(out:shape(), out)
  local dq, dk, dv, bias_grad = kernels.attention_backward(grad, q, k, v, out, statistics, key, lse_grad,
    engine.needs(node, 4), options)
  return dq, dk, dv, bias_grad and autograd.sum_to(bias_grad, options.bias:shape()),
    engine.needs(node, 5) and sinks_gradient(options.sinks, out, grad, lse, lse_grad) or nil
end

---@param q tide.Tensor
---@param k tide.Tensor
---@param v tide.Tensor
---@param key? tide.Tensor dropout's
---@param options? table with its functions traced
---@return tide.Tensor out
---@return tide.Tensor? lse
local function attend(q, k, v, key, options)
  local given = type(options) == "table" and options or NO_OPTIONS
  local learns_sinks = autograd.tracks(given.sinks)
  local out, statistics, lse = kernels.attention_forward(q, k, v, key,
    learns_sinks and not given.return_lse and util.merged(given, {return_lse = true}) or options)
  if learns_sinks or autograd.tracks(q, k, v, given.bias) then
    local saved = util.merged({q, k, v, out, statistics, key, learns_sinks and lse or nil}, given)
    saved.window = given.window and {given.window[1], given.window[2]}
    local read = given.traced_tensors or NO_OPTIONS
    for i, x in ipairs(read) do
      saved[SAVED + i] = x
    end
    saved.traced_tensors = nil
    local node = {name = "attention", backward = attention_backward, saved = saved, tensors_read = #read}
    autograd.record_many({out, lse}, node, {q, k, v, given.bias, given.sinks}, 5)
  end
  return out, given.return_lse and lse or nil
end

---With one-hot values, attention's output is its weights, just as the kernels have them.
---@param q tide.Tensor
---@param k tide.Tensor
---@param key? tide.Tensor
---@param options table
---@return tide.Tensor # [B,H,Lq,Lk]
local function weights_of(q, k, key, options)
  local device, keys, parts = q:device(), k:size(-3), {}
  local positions, shape = arange(keys, {device = device}):reshape {keys, 1, 1}, k:shape()
  shape[#shape] = keys > 64 and ONE_HOT_COLUMNS or 64
  for first = 0, math.max(keys - 1, 0), shape[#shape] do
    local one_hot = positions:eq(arange(first, first + shape[#shape], {device = device})):to(q:dtype())
    parts[#parts + 1] = attend(q, k, one_hot:expand(shape), key, options)
  end
  return cat(parts, -1):narrow(-1, 1, keys):transpose(-3, -2)
end

---With equal scores, a weight is 0 just for a dropped key.
---@param q tide.Tensor
---@param k tide.Tensor
---@param key? tide.Tensor
---@param options tide.AttentionOptions
---@return tide.Tensor
local function dropout_mask(q, k, key, options)
  ---@param x tide.Tensor
  ---@return tide.Tensor
  local function zero_heads(x)
    return native.from_table(0, "f32", x:device()):expand(x:narrow(-1, 1, 1):shape())
  end
  return weights_of(zero_heads(q), zero_heads(k), key, {
    dropout = options.dropout, offsets = options.offsets, q_offsets = options.q_offsets, k_offsets = options.k_offsets,
  }):ne(0)
end

---Softmax attention: each query's output is the values, weighted by the softmax of its scaled products with the keys.
---For each head of each sequence, with `seen` from `causal`, `window`, `mask`, `visible` and the lengths, it is:
---
---    scores = scale * q:matmul(k:transpose())
---    scores = score(softcap * (scores / softcap):tanh()) + bias - alibi * (query - key):abs()
---    out = tide.where(seen, scores, -math.huge):softmax():dropout(dropout):matmul(v)
---
---The functions `score` and `visible` are compiled into the kernels; docs/attention.md has their rules.
---
---Example:
---    local x, prefix = tide.randn {2, 16, 4, 8}, tide.tensor({3, 5}, {dtype = "i32"})
---    local causal = tide.attention(x, x, x, {causal = true})
---    local prefix_lm = tide.attention(x, x, x, {
---      score = function(score, batch, head, query, key) return score + 0.1 * (key - query) end,
---      visible = function(batch, head, query, key) return key:lt(prefix[batch]):logical_or(key:le(query)) end,
---    })
---@param q tide.Tensor [B,Lq,H,D], or packed [total,H,D]
---@param k tide.Tensor [B,Lk,Hkv,D], with Hkv dividing H
---@param v tide.Tensor [B,Lk,Hkv,Dv]
---@param options? tide.AttentionOptions
---@return tide.Tensor out [B,Lq,H,Dv]; 0 for a query that sees no key
---@return tide.Tensor ... the log-sum-exp, the mask and the weights, those that are asked for
function ops.attention(q, k, v, options)
  local given = type(options) == "table" and options or NO_OPTIONS
  if given.score ~= nil or given.visible ~= nil then
    given = require("tide.trace.attention_functions")(q, given)
    options = given
  end
  local key = generator.dropout_key("attention", q, options)
  local results = {attend(q, k, v, key, options)}
  if given.return_mask then
    results[#results + 1] = dropout_mask(q, k, key, given)
  end
  if given.return_weights then
    results[#results + 1] = weights_of(q, k, key, given)
  end
  return unpack(results)
end

return {ops = ops}
