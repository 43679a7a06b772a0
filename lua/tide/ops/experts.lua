-- Products of grouped rows, and mixtures of experts.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local native = require "tide.native"

local kernels, needs, release = native.kernels, engine.needs, native.release

---@class tide.Ops
local ops = {}

local grouped_options = check.options "ops.grouped_linear"
local experts_options = check.options "tide.ExpertsOptions"

---Where the rows of a grouped product lie. With `tokens` and `places`, one of its sides has a row for each token, and
---the other a row for each choice of an expert.
---@class tide.Groups
---@field offsets tide.Tensor
---@field tokens? tide.Tensor i32 [T*top]: each row's token
---@field places? tide.Tensor i32 [T,top]: each choice's row

---@param x tide.Tensor
---@param weight tide.Tensor
---@param bias? tide.Tensor
---@param groups tide.Groups
---@param gathers boolean whether x is the side of the tokens, if there is one
---@return tide.Tensor
local function multiply(x, weight, bias, groups, gathers)
  local y = kernels.grouped_linear_forward(x, weight, groups.offsets, gathers and groups.tokens or nil, {bias = bias})
  if gathers or not groups.places then
    return y
  end
  local sums = kernels.experts_combine(y, groups.places)
  release(y)
  return sums
end

---Adds each group's left^T right to an input's gradient, which is written once if it has no `.grad` to go to.
---@param node tide.Node
---@param input integer
---@param left tide.Tensor
---@param right tide.Tensor
---@param options {left_picks: tide.Tensor?, right_picks: tide.Tensor?, into: tide.Tensor?, dtype: tide.Dtype?}
---@return tide.Tensor?
local function weight_gradient(node, input, left, right, options)
  local offsets = node.saved.offsets
  if engine.gradient_dtype(node[input]) == left:dtype() and dtypes.accumulator[left:dtype()] ~= left:dtype() then
    return (kernels.grouped_outer(left, right, offsets, options))
  end
  local shape = {offsets:numel() - 1, left:size(2), right:size(2)}
  local sums, result = engine.accumulator(node, input, shape, dtypes.accumulator[left:dtype()], left:device())
  options.into = sums
  kernels.grouped_outer(left, right, offsets, options)
  return result
end

---@param grad tide.Tensor [rows,out]
---@param offsets tide.Tensor
---@return tide.Tensor # [groups,out]
local function bias_gradient(grad, offsets)
  local ones = native.from_table(1, grad:dtype(), grad:device()):expand {grad:size(1), 1}
  return kernels.grouped_outer(grad, ones, offsets, {dtype = dtypes.accumulator[grad:dtype()]}):squeeze(3)
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? x
---@return tide.Tensor? weight
---@return tide.Tensor? bias
local function product_backward(node, grad)
  local saved = node.saved --[[@as table]]
  local picks = {[node.gathers and "right_picks" or "left_picks"] = saved.tokens}
  local weight_grad = needs(node, 2) and weight_gradient(node, 2, grad, saved.x, picks) or nil
  local x_grad = needs(node, 1) and multiply(grad, kernels.transpose(saved.weight), nil, saved, not node.gathers) or nil
  return x_grad, weight_grad, needs(node, 3) and bias_gradient(grad, saved.offsets) or nil
end

---`multiply`, with gradients. A result that is summed for each token has no bias.
---@param x tide.Tensor
---@param weight tide.Tensor
---@param bias? tide.Tensor
---@param groups tide.Groups
---@param gathers boolean
---@return tide.Tensor
local function product(x, weight, bias, groups, gathers)
  local y = multiply(x, weight, bias, groups, gathers)
  if autograd.tracks(x, weight, bias) then
    local saved = {
      x = autograd.tracks(weight) and x, weight = autograd.tracks(x) and weight, offsets = groups.offsets,
      tokens = groups.tokens, places = groups.places,
    }
    local name = groups.tokens and "experts" or "grouped_linear"
    autograd.record(y, {name = name, backward = product_backward, saved = saved, gathers = gathers}, x, weight, bias)
  end
  return y
end

---A linear layer with a weight for each group of rows. Group i has the rows from `offsets[i]` up to `offsets[i+1]`,
---counting from 0, and may be empty. Rows past the last offset give zeros. The offsets are never read back.
---
---Example:
---    local offsets = tide.tensor({0, 2, 2, 5}, {dtype = "i32"})
---    print(tide.grouped_linear(tide.randn {5, 4}, tide.randn {3, 2, 4}, offsets))
---@param x tide.Tensor [total,in]
---@param weight tide.Tensor [groups,out,in]
---@param offsets tide.Tensor i32 [groups+1]
---@param options? {bias: tide.Tensor?} [groups,out]
---@return tide.Tensor # [total,out]
function ops.grouped_linear(x, weight, offsets, options)
  return (product(x, weight, grouped_options("grouped_linear", options).bias, {offsets = offsets}, true))
end

---@param name string the argument
---@param value any
---@param shape (integer|string)[] a name stands for any size
---@param x? tide.Tensor whose device it must have
local function check_shape(name, value, shape, x)
  local fits = native.is_tensor(value) and value:rank() == #shape and value:device() == (x or value):device()
  for dim, size in ipairs(shape) do
    fits = fits and (type(size) == "string" or value:size(dim) == size)
  end
  if not fits then
    local expected = ("[%s]%s"):format(table.concat(shape, ","), x and " on " .. x:device() or "")
    check.that(false, "experts", name, expected, value)
  end
end

---@param x tide.Tensor
---@param gate_up tide.Tensor
---@param down tide.Tensor
---@param chosen tide.Tensor
---@param weights tide.Tensor
---@param options tide.ExpertsOptions
local function check_experts(x, gate_up, down, chosen, weights, options)
  check_shape("x", x, {"T", "C"})
  check_shape("down", down, {"E", x:size(2), "hidden"}, x)
  local count, width, hidden = unpack(down:shape())
  check_shape("gate_up", gate_up, {count, 2 * hidden, width}, x)
  check_shape("chosen", chosen, {x:size(1), "top"}, x)
  check_shape("weights", weights, chosen:shape(), x)
  check.that(gate_up:dtype() == x:dtype(), "experts", "gate_up", x:dtype() .. ", as x is", gate_up)
  check.that(down:dtype() == x:dtype(), "experts", "down", x:dtype() .. ", as x is", down)
  check.that(dtypes.accumulator[x:dtype()], "experts", "x", "floating point", x)
  check.that(dtypes.accumulator[weights:dtype()], "experts", "weights", "floating point", weights)
  for name, size in pairs {gate_up_bias = 2 * hidden, down_bias = width} do
    if options[name] then
      check_shape(name, options[name], {count, size}, x)
      check.that(dtypes.accumulator[options[name]:dtype()], "experts", name, "floating point", options[name])
    end
  end
end

---@param gate tide.Tensor
---@param up tide.Tensor
---@return tide.Tensor
local function swiglu(gate, up)
  return gate:silu() * up
end

---The router's weight scales the hidden layer, so its gradient needs nothing of the down projection's output.
---@param activation function
---@param gate tide.Tensor
---@param up tide.Tensor
---@param share tide.Tensor
---@return tide.Tensor
local function weighted(activation, gate, up, share)
  local value = activation(gate, up)
  check.that(type(value) == "cdata", "experts", "the activation's result", "computed from gate and up", value)
  return (value * share):to(gate:dtype())
end
local fused_weighted

---@class tide.ExpertsOptions
---@field activation? fun(gate: tide.Tensor, up: tide.Tensor): tide.Tensor traced as by `tide.fuse`; by default
---  `gate:silu() * up`
---@field gate_up_bias? tide.Tensor [E,2*hidden]
---@field down_bias? tide.Tensor [E,C]

---A mixture of experts: for each token, the weighted sum of its chosen experts' outputs. No token is dropped, and
---nothing is read back. In plain ops, expert e gives:
---
---    local gate, up = unpack(x:linear(gate_up[e + 1]):split(hidden, -1))
---    activation(gate, up):linear(down[e + 1])
---
---Example:
---    local x, gate_up, down = tide.randn {5, 8}, tide.randn {4, 6, 8}, tide.randn {4, 8, 3}
---    local scores, chosen = x:linear(tide.randn {4, 8}):topk(2, {return_indices = true})
---    print(tide.experts(x, gate_up, down, chosen, scores:softmax()))
---@param x tide.Tensor [T,C]
---@param gate_up tide.Tensor [E,2*hidden,C]: each expert's gate, then its up projection
---@param down tide.Tensor [E,C,hidden]
---@param chosen tide.Tensor [T,top], counting from 0
---@param weights tide.Tensor [T,top]
---@param options? tide.ExpertsOptions
---@return tide.Tensor # [T,C]
function ops.experts(x, gate_up, down, chosen, weights, options)
  options = experts_options("experts", options)
  check_experts(x, gate_up, down, chosen, weights, options)
  local count, size, wide = down:size(1), down:size(3), dtypes.accumulator[x:dtype()]
  local offsets, tokens, places, order = kernels.experts_forward_route(chosen, count)
  local groups = {offsets = offsets, tokens = tokens, places = places}
  local shares = weights:to(wide):flatten():index_select(1, order):unsqueeze(2)

  local both = product(x, gate_up, options.gate_up_bias, groups, true)
  local gate, up = both:narrow(2, 1, size), both:narrow(2, size + 1, size)
  fused_weighted = fused_weighted or require "tide.fuse"(weighted)
  local hidden = fused_weighted(options.activation or swiglu, gate, up, shares)
  check_shape("the activation's result", hidden, gate:shape())
  local y = product(hidden, down, nil, groups, false)
  for _, large in ipairs {gate, up, both, hidden} do
    release(large)
  end
  if not options.down_bias then
    return y
  end
  local zeros = native.from_table(0, wide, x:device()):expand {x:size(1), count}
  local of_experts = zeros:scatter(2, chosen, weights:to(wide), {add = true})
  return y + of_experts:to(x:dtype()):matmul(options.down_bias:to(x:dtype()))
end

return {ops = ops, swiglu = swiglu}
