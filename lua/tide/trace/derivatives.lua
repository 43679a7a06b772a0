-- The derivative of every elementwise function that has one: for each operand, its gradient from the result's, `g`,
-- before any sum over a broadcast. `f` holds the functions of kernels/elementwise/functions.h: as kernels for an op's
-- backward, and as makers of nodes for a traced one.
local native = require "tide.native"

---@alias tide.Partial fun(f: table<string, function>, g: any, x: any, y: any, z: any): any

---@class tide.Derivative
---@field [integer] tide.Partial
---@field reads "nothing"|"first"|"other"|"all" the operands that each partial reads, and which an op must save

---@type tide.Partial
local function same(_, g) return g end
---@type tide.Partial
local function negated(f, g) return f.neg(g) end
---@type tide.Partial
local function if_x_is_larger(f, g, x, y) return f.maximum_backward(x, y, g) end
---@type tide.Partial
local function if_y_is_larger(f, g, x, y) return f.maximum_backward(y, x, g) end

---@type table<string, tide.Derivative>
local derivatives = {
  neg = {negated, reads = "nothing"},
  add = {same, same, reads = "nothing"},
  sub = {same, negated, reads = "nothing"},
  mul = {reads = "other",
    function(f, g, _, y) return f.mul_backward(y, g) end,
    function(f, g, x) return f.mul_backward(x, g) end},
  div = {reads = "all",
    function(f, g, _, y) return f.div_backward_x(y, g) end,
    function(f, g, x, y) return f.div_backward_y(x, y, g) end},
  mod = {same, function(f, g, x, y) return f.mul_backward(f.floor_divide(x, y), f.neg(g)) end, reads = "all"},
  pow = {reads = "all",
    function(f, g, x, y) return f.pow_backward_x(x, y, g) end,
    function(f, g, x, y) return f.pow_backward_y(x, y, g) end},
  atan2 = {reads = "all",
    function(f, g, x, y) return f.atan2_backward(x, y, g) end,
    function(f, g, x, y) return f.atan2_backward(y, x, f.neg(g)) end},
  maximum = {if_x_is_larger, if_y_is_larger, reads = "all"},
  minimum = {if_y_is_larger, if_x_is_larger, reads = "all"},
  at_least = {reads = "all",
    function(f, g, x, y) return f.where(f.lt(x, y), 0, g) end,
    function(f, g, x, y) return f.where(f.lt(x, y), g, 0) end},
  at_most = {reads = "all",
    function(f, g, x, y) return f.where(f.gt(x, y), 0, g) end,
    function(f, g, x, y) return f.where(f.gt(x, y), g, 0) end},
  leaky_relu = {function(f, g, x, y) return f.leaky_relu_backward(x, y, g) end, reads = "all"},
  lerp = {reads = "all",
    function(f, g, _, _, z) return f.lerp_backward(z, 1, g) end,
    function(f, g, _, _, z) return f.mul_backward(z, g) end,
    function(f, g, x, y) return f.lerp_backward(x, y, g) end},
  where = {reads = "first",
    [2] = function(f, g, condition) return f.where(condition, g, 0) end,
    [3] = function(f, g, condition) return f.where(condition, 0, g) end},
}

for name, about in pairs(native.elementwise) do
  local backward = name .. "_backward"
  if about.inputs == 1 and native.elementwise[backward] then
    derivatives[name] = {function(f, g, x) return f[backward](x, g) end, reads = "first"}
  end
end

return derivatives
