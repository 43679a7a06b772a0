-- The derivative of every elementwise function that has one: for each operand, its gradient from the result's, before
-- any sum over a broadcast. `f` holds the functions of kernels/elementwise/functions.h: as kernels for an op's
-- backward, and as makers of nodes for a traced one.
local native = require "tide.native"

---@alias tide.Partial fun(f: table<string, function>, grad: any, x: any, y: any): any

---@class tide.Derivative
---@field [integer] tide.Partial
---@field reads "nothing"|"first"|"other"|"all" the operands that each partial reads, and which an op must save

---@type table<string, tide.Partial>
local by = {
  same = function(_, grad) return grad end,
  negated = function(f, grad) return f.neg(grad) end,
  times_y = function(f, grad, _, y) return f.mul_backward(y, grad) end,
  times_x = function(f, grad, x) return f.mul_backward(x, grad) end,
  over_y = function(f, grad, _, y) return f.div_backward_x(y, grad) end,
  divisor = function(f, grad, x, y) return f.div_backward_y(x, y, grad) end,
  modulus = function(f, grad, x, y) return f.mul_backward(f.floor_divide(x, y), f.neg(grad)) end,
  base = function(f, grad, x, y) return f.pow_backward_x(x, y, grad) end,
  exponent = function(f, grad, x, y) return f.pow_backward_y(x, y, grad) end,
  rise = function(f, grad, x, y) return f.atan2_backward(x, y, grad) end,
  run = function(f, grad, x, y) return f.atan2_backward(y, x, f.neg(grad)) end,
  x_larger = function(f, grad, x, y) return f.maximum_backward(x, y, grad) end,
  y_larger = function(f, grad, x, y) return f.maximum_backward(y, x, grad) end,
  leaky = function(f, grad, x, y) return f.leaky_relu_backward(x, y, grad) end,
  if_true = function(f, grad, condition) return f.where(condition, grad, 0) end,
  if_false = function(f, grad, condition) return f.where(condition, 0, grad) end,
  if_below = function(f, grad, x, y) return f.where(f.lt(x, y), grad, 0) end,
  unless_below = function(f, grad, x, y) return f.where(f.lt(x, y), 0, grad) end,
  if_above = function(f, grad, x, y) return f.where(f.gt(x, y), grad, 0) end,
  unless_above = function(f, grad, x, y) return f.where(f.gt(x, y), 0, grad) end,
}

---@type table<string, tide.Derivative>
local derivatives = {
  neg = {by.negated, reads = "nothing"},
  add = {by.same, by.same, reads = "nothing"},
  sub = {by.same, by.negated, reads = "nothing"},
  mul = {by.times_y, by.times_x, reads = "other"},
  div = {by.over_y, by.divisor, reads = "all"},
  mod = {by.same, by.modulus, reads = "all"},
  pow = {by.base, by.exponent, reads = "all"},
  atan2 = {by.rise, by.run, reads = "all"},
  maximum = {by.x_larger, by.y_larger, reads = "all"},
  minimum = {by.y_larger, by.x_larger, reads = "all"},
  at_least = {by.unless_below, by.if_below, reads = "all"},
  at_most = {by.unless_above, by.if_above, reads = "all"},
  leaky_relu = {by.leaky, reads = "all"},
  where = {[2] = by.if_true, [3] = by.if_false, reads = "first"},
}

for name, about in pairs(native.elementwise) do
  local backward = name .. "_backward"
  if about.inputs == 1 and native.elementwise[backward] then
    derivatives[name] = {function(f, grad, x) return f[backward](x, grad) end, reads = "first"}
  end
end

return derivatives
