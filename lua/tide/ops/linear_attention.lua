-- Causal linear attention and the delta rule, whose memory of the past is a state of fixed size.
local autograd = require "tide.autograd"
local check = require "tide.check"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local strided = require "tide.autograd.strided"
local util = require "tide.util"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@class tide.RecurrenceStepOptions
---@field scale? number multiplies the output; by default 1
---@field decay? tide.Tensor [B,L,H], or [B,L,H,D] for each key channel, of any floating-point dtype: the logarithm of
---  the state's factor at each token; it is at most 0, and -math.huge clears the state
---@field lengths? tide.Tensor i32 [sequences]: how many leading tokens of each are real. Padding gives 0, and stays out
---  of the state

---@class tide.LinearAttentionStepOptions: tide.RecurrenceStepOptions
---@field normalize? boolean divides by scale * q[t] . z[t] + eps, where z sums k as S does
---@field eps? number for `normalize`; by default 1e-6

---@class tide.LinearAttentionOptions: tide.LinearAttentionStepOptions
---@field offsets? tide.Tensor i32 [sequences+1], for packed input with no B; rows past the last offset give 0
---@field state? tide.Tensor f32 (f64 for f64) [sequences,H,D,Dv] to start from; `normalize` adds z as a last column
---@field return_state? boolean also return the final state

---@class tide.DeltaRuleStepOptions: tide.RecurrenceStepOptions
---@field beta? tide.Tensor [B,L,H] of any floating-point dtype: how much of each error is corrected; by default 1
---@field unit? boolean first divides q and k by sqrt(their sum of squares + 1e-6)

---@class tide.DeltaRuleOptions: tide.DeltaRuleStepOptions
---@field offsets? tide.Tensor i32 [sequences+1], for packed input with no B; rows past the last offset give 0
---@field state? tide.Tensor f32 (f64 for f64) [sequences,H,D,Dv] to start from
---@field return_state? boolean also return the final state

local NO_OPTIONS = {}
local DEFAULT_EPS = 1e-6

---@param node tide.Node
---@param grad? tide.Tensor
---@param state_grad? tide.Tensor
---@return tide.Tensor? ... the gradients of q, k, v, the decay and the state
local function linear_attention_backward(node, grad, state_grad)
  local q, k, v = unpack(node.saved, 1, 3)
  local options = autograd.options_of(node)
  grad = grad or strided.zeros(node.shape, v)
  return kernels.linear_attention_backward(grad, q, k, v, state_grad, engine.needs(node, 4), options)
end

---@param node tide.Node
---@param grad? tide.Tensor
---@param state_grad? tide.Tensor
---@return tide.Tensor? ... the gradients of q, k, v, the decay, the state and beta
local function delta_rule_backward(node, grad, state_grad)
  local q, k, v, kept = unpack(node.saved, 1, 4)
  grad = grad or strided.zeros(node.shape, v)
  return kernels.delta_rule_backward(grad, q, k, v, state_grad, kept, autograd.options_of(node))
end

---@param q tide.Tensor
---@param k tide.Tensor
---@param v tide.Tensor
---@param given table the options
---@return boolean # whether any input wants a gradient
local function tracks(q, k, v, given)
  return autograd.tracks(q, k, v) or autograd.tracks(given.decay, given.state, given.beta)
end

---@param name string of the op that takes whole sequences
local function refuse_gradient(name)
  check.fail(name .. "_update: an input requires a gradient, but none passes through an update; "
    .. "call it inside tide.no_grad, or use " .. name .. " with state and return_state")
end

---@param sums tide.Tensor a kernel's output; if normalised, its last column is the divisor
---@param dtype tide.Dtype
---@param options tide.LinearAttentionStepOptions
---@return tide.Tensor
local function finished(sums, dtype, options)
  if not options.normalize then
    return sums
  end
  local width = sums:size(-1) - 1
  local divisor = sums:narrow(-1, width + 1, 1) + (options.eps or DEFAULT_EPS)
  return (sums:narrow(-1, 1, width) / (divisor + divisor:eq(0))):to(dtype) -- padding gives 0 even with no eps
end

---Causal linear attention. For each head of each sequence, with q[t], k[t] and v[t] as rows, and a state S of [D,Dv]
---that starts as zeros, it is:
---
---    for t = 1, L do
---      S = decay[t]:exp() * S + k[t]:transpose():matmul(v[t])
---      out[t] = scale * q[t]:matmul(S)
---    end
---
---Example:
---    local q, k, v = tide.randn {1, 8, 2, 16}, tide.randn {1, 8, 2, 16}, tide.randn {1, 8, 2, 16}
---    local out, state = tide.linear_attention(q, k, v, {decay = -tide.rand {1, 8, 2}, return_state = true})
---@param q tide.Tensor [B,L,G,D], or packed [total,G,D]
---@param k tide.Tensor of q's shape
---@param v tide.Tensor [B,L,H,Dv], with G dividing H
---@param options? tide.LinearAttentionOptions
---@return tide.Tensor out of v's shape
---@return tide.Tensor ... the final state, if it is asked for
function ops.linear_attention(q, k, v, options)
  local out, state = kernels.linear_attention_forward(q, k, v, options)
  local given, results = options or NO_OPTIONS, {out, state}
  if tracks(q, k, v, given) then
    local saved = util.merged({q, k, v}, given)
    local node = {name = "linear_attention", backward = linear_attention_backward, saved = saved, shape = out:shape()}
    autograd.record_many(results, node, {q, k, v, given.decay, given.state}, 5)
  end
  return finished(out, q:dtype(), given), unpack(results, 2)
end

---One token of `linear_attention`, for decoding. It has no gradient.
---@param q tide.Tensor [B,G,D]
---@param k tide.Tensor [B,G,D]
---@param v tide.Tensor [B,H,Dv]
---@param state tide.Tensor f32 [B,H,D,Dv], with one more column if normalised; changed in place
---@param options? tide.LinearAttentionStepOptions its decay is [B,H] or [B,H,D]
---@return tide.Tensor out [B,H,Dv]
function ops.linear_attention_update(q, k, v, state, options)
  local given = type(options) == "table" and options or NO_OPTIONS
  if tracks(q, k, v, given) or autograd.tracks(state) then
    refuse_gradient("linear_attention")
  end
  return finished(kernels.linear_attention_update(q, k, v, state, options), q:dtype(), given)
end

---The gated delta rule: linear attention that writes only the difference between a value and what the state already
---gives for its key. For each head of each sequence, with q[t], k[t] and v[t] as rows, and a state S of [D,Dv] that
---starts as zeros, it is:
---
---    for t = 1, L do
---      S = decay[t]:exp() * S
---      S = S + k[t]:transpose():matmul(beta[t] * (v[t] - k[t]:matmul(S)))
---      out[t] = scale * q[t]:matmul(S)
---    end
---
---The state stays bounded while beta times a key's squared length is between 0 and 2.
---
---Example:
---    local q, k, v = tide.randn {1, 8, 2, 16}, tide.randn {1, 8, 2, 16}, tide.randn {1, 8, 4, 16}
---    local out = tide.delta_rule(q, k, v, {beta = tide.rand {1, 8, 4}, decay = -tide.rand {1, 8, 4}, unit = true})
---@param q tide.Tensor [B,L,G,D], or packed [total,G,D]
---@param k tide.Tensor of q's shape
---@param v tide.Tensor [B,L,H,Dv], with G dividing H
---@param options? tide.DeltaRuleOptions
---@return tide.Tensor out of v's shape
---@return tide.Tensor ... the final state, if it is asked for
function ops.delta_rule(q, k, v, options)
  local given = type(options) == "table" and options or NO_OPTIONS
  local tracked = tracks(q, k, v, given)
  local out, state, kept = kernels.delta_rule_forward(q, k, v, tracked and true or false, options)
  local results = {out, state}
  if tracked then
    local saved = util.merged({q, k, v, kept}, given)
    local node = {name = "delta_rule", backward = delta_rule_backward, saved = saved, shape = out:shape()}
    autograd.record_many(results, node, {q, k, v, given.decay, given.state, given.beta}, 6)
  end
  return unpack(results)
end

---One token of `delta_rule`, for decoding. It has no gradient.
---@param q tide.Tensor [B,G,D]
---@param k tide.Tensor [B,G,D]
---@param v tide.Tensor [B,H,Dv]
---@param state tide.Tensor f32 [B,H,D,Dv]; changed in place
---@param options? tide.DeltaRuleStepOptions its beta is [B,H], and its decay [B,H] or [B,H,D]
---@return tide.Tensor out [B,H,Dv]
function ops.delta_rule_update(q, k, v, state, options)
  if tracks(q, k, v, type(options) == "table" and options or NO_OPTIONS) or autograd.tracks(state) then
    refuse_gradient("delta_rule")
  end
  return (kernels.delta_rule_update(q, k, v, state, options))
end

return {ops = ops}
