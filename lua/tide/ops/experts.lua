-- The ops grouped_linear and experts.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local grouped = require "tide.experts.grouped"
local native = require "tide.native"

---@class tide.Ops
local ops = {}

local grouped_options = check.options "ops.grouped_linear"
local experts_options = check.options "tide.ExpertsOptions"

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
  return (grouped.product(x, weight, grouped_options("grouped_linear", options).bias, {offsets = offsets}, true))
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
  local count, wide = down:size(1), dtypes.accumulator[x:dtype()]
  local offsets, tokens, places, order = native.kernels.experts_forward_route(chosen, count)
  local groups = {offsets = offsets, tokens = tokens, places = places}
  local shares = weights:to(wide):flatten():index_select(1, order):unsqueeze(2)
  local mix = require "tide.experts.mixture"
  local y = mix(x, gate_up, options.gate_up_bias, down, shares, groups, options.activation or swiglu)
  if not options.down_bias then
    return y
  end
  local zeros = native.from_table(0, wide, x:device()):expand {x:size(1), count}
  local of_experts = zeros:scatter(2, chosen, weights:to(wide), {add = true})
  return y + of_experts:to(x:dtype()):matmul(options.down_bias:to(x:dtype()))
end

return {ops = ops, swiglu = swiglu}
