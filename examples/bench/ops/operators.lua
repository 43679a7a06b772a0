-- The ops that ops.lua times. Each names the keys of its cases, and its `make` gives a case's inputs, and a function
-- from them to the outputs. With no inputs, only the forward pass is timed.
local tide = require "tide"

local function randn(case, shape, dtype)
  return tide.randn(shape, {dtype = dtype or case.dtype or "bf16", requires_grad = true})
end

local operators = {}

operators.attention = {
  needed = "B L H D", optional = "Lq Hkv Dv causal dropout window documents bias family dtype only",
}

function operators.attention.make(c)
  local options = {causal = c.causal == 1, dropout = c.dropout, window = c.window and {c.window, 0}, family = c.family}
  local batch = c.B
  if c.documents then -- their lengths grow linearly
    local offsets = {}
    for i = 0, c.documents do
      offsets[i + 1] = math.floor(c.L * i * (i + 1) / (c.documents * (c.documents + 1)))
    end
    options.offsets, batch = tide.tensor(offsets, {dtype = "i32"}), nil
  end
  local function heads(length, count, size)
    return randn(c, batch and {batch, length, count, size} or {length, count, size})
  end
  local q, k, v = heads(c.Lq or c.L, c.H, c.D), heads(c.L, c.Hkv or c.H, c.D), heads(c.L, c.Hkv or c.H, c.Dv or c.D)
  options.bias = c.bias == 1 and randn(c, {1, c.H, c.Lq or c.L, c.L}) or nil
  return {q, k, v, options.bias}, function()
    return tide.attention(q, k, v, options)
  end
end

operators.linear_attention = {needed = "B L H D", optional = "decay channels dtype only"}

-- With channels=1, there is one for each key channel.
local function log_decay(c, heads)
  local decay = tide.rand {c.B, c.L, heads, c.channels == 1 and c.D or nil} * -0.1
  decay.requires_grad = true
  return decay
end

function operators.linear_attention.make(c)
  local shape = {c.B, c.L, c.H, c.D}
  local q, k, v = randn(c, shape), randn(c, shape), randn(c, shape)
  local decay = c.decay == 1 and log_decay(c, c.H) or nil
  return {q, k, v, decay}, function()
    return tide.linear_attention(q, k, v, {decay = decay})
  end
end

operators.gated_delta = {needed = "B L H Hv D", optional = "channels dtype only"}

function operators.gated_delta.make(c)
  local q, k, v = randn(c, {c.B, c.L, c.H, c.D}), randn(c, {c.B, c.L, c.H, c.D}), randn(c, {c.B, c.L, c.Hv, c.D})
  local decay, beta = log_decay(c, c.Hv), tide.rand({c.B, c.L, c.Hv}, {dtype = q:dtype(), requires_grad = true})
  return {q, k, v, decay, beta}, function()
    return tide.delta_rule(q, k, v, {beta = beta, decay = decay, unit = true, scale = c.D ^ -0.5})
  end
end

operators.causal_conv1d = {needed = "B L C", optional = "channels_last width dtype only"}

function operators.causal_conv1d.make(c)
  local last = c.channels_last == 1
  local x = randn(c, last and {c.B, c.L, c.C} or {c.B, c.C, c.L})
  local weight, bias = randn(c, {c.C, c.width or 4}, "f32"), randn(c, {c.C}, "f32")
  return {x, weight, bias}, function() -- y is given in the order of its memory, so its gradient has that layout too
    local y = tide.causal_conv1d(last and x or x:transpose(2, 3), weight, {bias = bias, activation = "silu"})
    return last and y or y:transpose(2, 3)
  end
end

operators.add_norm = {needed = "rows C", optional = "kind dropout residual dtype only"}

function operators.add_norm.make(c)
  local x, residual = randn(c, {c.rows, c.C}), randn(c, {c.rows, c.C}, c.residual)
  local weight, bias = randn(c, {c.C}, "f32"), c.kind == "layer" and randn(c, {c.C}, "f32") or nil
  return {x, residual, weight, bias}, function()
    local options = {kind = c.kind, bias = bias, residual = residual, dropout = c.dropout, return_sum = true}
    return tide.add_norm(x, weight, options)
  end
end

operators.cross_entropy = {needed = "rows C", optional = "dtype only"}

function operators.cross_entropy.make(c)
  local logits, targets = randn(c, {c.rows, c.C}), tide.randint(0, c.C, {c.rows})
  return {logits}, function()
    return tide.cross_entropy(logits, targets)
  end
end

operators.experts = {needed = "tokens C hidden experts top", optional = "dtype only"}

function operators.experts.make(c)
  local x, router = randn(c, {c.tokens, c.C}), randn(c, {c.experts, c.C})
  local gate_up, down = randn(c, {c.experts, 2 * c.hidden, c.C}), randn(c, {c.experts, c.C, c.hidden})
  for _, weight in ipairs {router, gate_up, down} do
    weight:detach():mul_(0.02)
  end
  return {x, router, gate_up, down}, function()
    local scores, chosen = x:linear(router):to("f32"):topk(c.top, {return_indices = true})
    return tide.experts(x, gate_up, down, assert(chosen), scores:softmax())
  end
end

-- With own=1 it is tide's kernel for Hopper, where the library would choose cuBLASLt.
operators.matmul = {needed = "M N K", optional = "dtype fp8 own"}

function operators.matmul.make(c)
  local x, weight, scales = randn(c, {c.M, c.K}):detach(), randn(c, {c.N, c.K}):detach(), {}
  local result = tide.empty({c.M, c.N}, {dtype = x:dtype()})
  if c.fp8 == 1 then
    x, weight, scales = x:to "f8e4m3", weight:to "f8e4m3", {a_scale = tide.ones {}, b_scale = tide.ones {}}
  end
  return {}, function()
    if c.own == 1 then
      return tide.kernels.product(x, weight:transpose(), {result}, scales)
    elseif c.fp8 == 1 then
      return tide.scaled_matmul(x, weight:transpose(), require "tide.util".merged(scales, {dtype = c.dtype}))
    end
    return x:linear(weight)
  end
end

return operators
