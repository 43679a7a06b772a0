-- A mixture of experts as the feed-forward part of a block, and the losses that train its router.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local module = require "tide.nn.module"
local native = require "tide.native"
local nn = require "tide.nn.basic"
local swiglu = require("tide.ops.experts").swiglu
local tide = require "tide"
local util = require "tide.util"

local experts_options = check.options "tide.ExpertsConfig"

---@type {[integer]: tide.Tensor|number, captured: boolean}? the losses for the innermost `router_loss`
local collecting

---@class tide.ExpertsConfig
---@field width integer of the input and the output
---@field hidden integer the width inside each expert
---@field experts integer their number
---@field top integer how many each token uses
---@field shared? integer how many more experts every token uses, each with a weight of 1; by default none
---@field activation? fun(gate: tide.Tensor, up: tide.Tensor): tide.Tensor by default SwiGLU
---@field bias? boolean whether the experts and the router have one; by default not
---@field normalize? boolean whether a token's weights sum to 1, as by default, or are its share among all the experts
---@field balance? number the factor of the balancing loss; by default 0.01
---@field z_loss? number the factor of the router's z-loss; by default 0
---@field std? number as for nn.Linear
---@field out_std? number that of the experts' second layers; by default `std`

---Gated feed-forward experts, of which a router chooses `top` for each token. See `tide.nn.router_loss`.
local Experts = module.new_class("Experts")

---Values start as those of `Linear` do.
---@param options tide.ExpertsConfig
function Experts:init(options)
  options = experts_options("Experts", options)
  local width = check.integer("Experts", "width", options.width, 1)
  local hidden = check.integer("Experts", "hidden", options.hidden, 1)
  local count = check.integer("Experts", "experts", options.experts, 1)
  local shared = check.integer("Experts", "shared", options.shared or 0, 0)
  self.top = check.number("Experts", "top", check.integer("Experts", "top", options.top, 1), 1, count)
  self.balance = check.number("Experts", "balance", options.balance or 0.01, 0)
  self.z_loss = check.number("Experts", "z_loss", options.z_loss or 0, 0)
  self.activation, self.normalize = options.activation or swiglu, options.normalize ~= false
  ---@param shape integer[]
  ---@param inputs integer
  ---@param std? number
  ---@return tide.Tensor
  local function parameter(shape, inputs, std)
    return module.new_parameter(shape, function()
      return std and tide.randn(shape):mul_(std) or tide.rand(shape):sub_(0.5):mul_(2 / math.sqrt(inputs))
    end)
  end
  local std, linear = options.std, {bias = options.bias == true, std = options.std}
  self.router = nn.Linear(width, count, linear)
  self.gate_up = parameter({count, 2 * hidden, width}, width, std)
  self.down = parameter({count, width, hidden}, hidden, options.out_std or std)
  if options.bias then
    self.gate_up_bias = parameter({count, 2 * hidden}, width, std and 0)
    self.down_bias = parameter({count, width}, hidden, std and 0)
  end
  if shared > 0 then
    self.shared = {
      gate_up = nn.Linear(width, 2 * shared * hidden, linear), down = nn.Linear(shared * hidden, width, linear),
    }
  end
end

---Chooses each token's experts. A subclass may do it another way.
---@param x tide.Tensor [T,width]
---@return tide.Tensor chosen [T,top], counting from 0
---@return tide.Tensor weights [T,top]
---@return tide.Tensor logits [T,experts], never in half precision
function Experts:route(x)
  local logits = self.router(x)
  logits = logits:to(dtypes.accumulator[logits:dtype()])
  local scores, chosen = logits:topk(self.top, {return_indices = true})
  local weights = self.normalize and scores:softmax() or (scores - logits:logsumexp(-1, {keepdim = true})):exp()
  return chosen, weights, logits
end

---@param self tide.Module
---@param chosen tide.Tensor
---@param logits tide.Tensor
---@return tide.Tensor|number
local function loss_of(self, chosen, logits)
  local loss, count = 0, logits:size(2)
  if self.balance > 0 then
    local load = chosen:bincount(nil, {length = count}):to(logits:dtype())
    loss = (load * logits:softmax():mean(1)):sum() * (self.balance * count / chosen:numel())
  end
  return self.z_loss > 0 and loss + self.z_loss * (logits:logsumexp(-1) ^ 2):mean() or loss
end

---@param x tide.Tensor [...,width]
---@param routed? tide.Tensor of x's shape: what the router reads, if that is not x
---@return tide.Tensor # of x's shape
function Experts:forward(x, routed)
  local width = self.down:size(2)
  local fits = tide.is_tensor(x) and x:rank() > 0 and x:size(-1) == width
  check.that(fits, "Experts", "x", "[...," .. width .. "]", x)
  local rows = x:reshape {x:numel() / width, width}
  local chosen, weights, logits = self:route(routed and tide.reshape(routed, rows:shape()) or rows)
  local y = tide.experts(rows, self.gate_up, self.down, chosen, weights,
    {activation = self.activation, gate_up_bias = self.gate_up_bias, down_bias = self.down_bias})
  if self.shared then
    local both = self.shared.gate_up(rows)
    y = y + self.shared.down(self.activation(unpack(both:split(both:size(2) / 2, 2))):to(y:dtype()))
  end
  -- Even if nothing collects it, as tide.recompute must see the same ops in its second run.
  local loss = self.training and x:numel() > 0 and loss_of(self, chosen, logits)
  if loss and collecting then
    if collecting.captured ~= native.inside_capture() then
      check.fail("router_loss: it cannot see into a captured function; call it inside that function")
    end
    table.insert(collecting, loss)
  end
  return (y:reshape(x:shape()))
end

---Calls `fn(...)`, and sums the routers' losses of the `Experts` that it runs in training mode. Each layer gives
---`balance` times the sum over experts of E (share of choices) (mean probability), which is 1 for an even load, and
---`z_loss` times the mean square of its logits' log-sum-exp.
---
---Example:
---    local layer = tide.nn.Experts {width = 8, hidden = 4, experts = 4, top = 2}
---    local extra, y = tide.nn.router_loss(layer, tide.randn {16, 8})
---    local loss = (y ^ 2):mean() + extra
---@param fn function|tide.Module
---@param ... any its arguments
---@return tide.Tensor|number loss 0 if there is none
---@return any ... fn's results
local function router_loss(fn, ...)
  check.callable("router_loss", "fn", fn)
  local outer, own = collecting, {captured = native.inside_capture()}
  collecting = own
  local results = util.pack(util.finally(function() collecting = outer end, pcall(fn --[[@as function]], ...)))
  local total = 0
  for _, loss in ipairs(own) do
    total = total + loss
  end
  return total, unpack(results, 1, results.n)
end

return {Experts = Experts, router_loss = router_loss}
