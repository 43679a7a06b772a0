-- Softmax attention, in memory that is linear in the length.
local arange = require("tide.ops.create").functions.arange
local autograd = require "tide.autograd"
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
---@field generator? tide.Generator for dropout

local NO_OPTIONS = {}
local MAX_HEAD_SIZE = 256
local SAVED = 6 -- tensors, before those that `score` and `visible` read

---@param node tide.Node
---@param grad? tide.Tensor
---@param lse_grad? tide.Tensor
---@return tide.Tensor q
---@return tide.Tensor k
---@return tide.Tensor v
---@return tide.Tensor? bias
local function attention_backward(node, grad, lse_grad)
  local q, k, v, out, statistics, key = unpack(node.saved, 1, SAVED)
  local options = autograd.options_of(node)
  options.traced_tensors = {unpack(node.saved, SAVED + 1, SAVED + (node.tensors_read or 0))}
  local dq, dk, dv, bias_grad = kernels.attention_backward(grad or strided.zeros(out:shape(), out), q, k, v, out,
    statistics, key, lse_grad, engine.needs(node, 4), options)
  return dq, dk, dv, bias_grad and autograd.sum_to(bias_grad, options.bias:shape())
end

---Shows what the kernel itself keeps: with equal scores and one-hot values, an output is 0 just for a dropped key.
---@param q tide.Tensor
---@param k tide.Tensor
---@param key? tide.Tensor
---@param options tide.AttentionOptions
---@return tide.Tensor
local function dropout_mask(q, k, key, options)
  local plain = {
    dropout = options.dropout, offsets = options.offsets, q_offsets = options.q_offsets, k_offsets = options.k_offsets,
  }
  local device, keys, parts = q:device(), k:size(-3), {}
  local positions = arange(keys, {device = device}):reshape {keys, 1, 1}
  local zero = native.from_table(0, "f32", device)
  for first = 0, math.max(keys - 1, 0), MAX_HEAD_SIZE do
    local columns, shape = arange(first, first + MAX_HEAD_SIZE, {device = device}), k:shape()
    shape[#shape] = MAX_HEAD_SIZE
    local one_hot = positions:eq(columns):to("f32"):expand(shape)
    local out = kernels.attention_forward(zero:expand(q:shape()), zero:expand(k:shape()), one_hot, key, plain)
    parts[#parts + 1] = out:ne(0)
  end
  return kernels.cat(parts, -1):narrow(-1, 1, keys):transpose(-3, -2)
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
---@return tide.Tensor ... the log-sum-exp and the mask, those that are asked for
function ops.attention(q, k, v, options)
  local given = type(options) == "table" and options or NO_OPTIONS
  if given.score ~= nil or given.visible ~= nil then
    given = require("tide.trace.attention_functions")(q, given)
    options = given
  end
  local key = generator.dropout_key("attention", q, options)
  local out, statistics, lse = kernels.attention_forward(q, k, v, key, options)
  local results = {out, lse}
  if autograd.tracks(q, k, v, given.bias) then
    local saved = util.merged({q, k, v, out, statistics, key}, given)
    saved.window = given.window and {given.window[1], given.window[2]}
    local read = given.traced_tensors or NO_OPTIONS
    for i, x in ipairs(read) do
      saved[SAVED + i] = x
    end
    saved.traced_tensors = nil
    local node = {name = "attention", backward = attention_backward, saved = saved, tensors_read = #read}
    autograd.record_many(results, node, {q, k, v, given.bias}, 4)
  end
  if given.return_mask then
    results[#results + 1] = dropout_mask(q, k, key, given)
  end
  return unpack(results)
end

return {ops = ops}
