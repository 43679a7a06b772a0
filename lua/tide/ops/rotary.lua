-- Rotary position embedding.
local autograd = require "tide.autograd"
local check = require "tide.check"
local native = require "tide.native"
local util = require "tide.util"

local kernels = native.kernels

---@class tide.Ops
local ops = {}
---@class tide.Functions
local functions = {}

---@class tide.RotaryOptions
---@field interleaved? boolean pair neighbouring columns; by default column i pairs with column i + R/2
---@field offsets? tide.Tensor i32 [sequences+1], for packed x: positions then restart with each sequence
---@field positions? tide.Tensor integers, [L], [B,L] or packed [total]; instead of `offsets`. By default 0 to L - 1
---@field start? integer|tide.Tensor added to the positions; a tensor is i32 [B], or with `offsets` [sequences]
---@field frequencies? tide.Tensor f32 or f64 [R/2], in radians per position; instead of `base` and `size`
---@field base? number pair i, from 0, has the frequency base ^ (-2i / R); by default 10000
---@field size? integer R, the columns that are turned; by default D
---@field heads? integer the leading heads that are turned, such as q's and k's in a projection that has v too; by
---  default H

local NO_OPTIONS = {}

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function rotary_backward(node, grad)
  return kernels.rotary_backward(grad, node.saved)
end

---Turns each pair among a head's first R columns by its token's position times the pair's frequency. With a and b the
---two halves of those columns, or if `interleaved` the even and the odd ones, it is:
---
---    angle = (start + positions) * frequencies
---    a, b = a * angle:cos() - b * angle:sin(), a * angle:sin() + b * angle:cos()
---
---Example:
---    local q = tide.randn {2, 16, 4, 8}:rotary {start = 100}
---@param x tide.Tensor [B,L,H,D], or packed [total,H,D]
---@param options? tide.RotaryOptions
---@return tide.Tensor # same shape and dtype as x
function ops.rotary(x, options)
  local y = kernels.rotary_forward(x, options)
  local given = options or NO_OPTIONS
  if autograd.tracks(given.frequencies) then
    check.fail("rotary: frequencies requires a gradient, but only x gets one; pass frequencies:detach()")
  end
  if autograd.tracks(x) then
    autograd.record(y, {name = "rotary", backward = rotary_backward, saved = util.merged(given)}, x)
  end
  return y
end

---Each packed token's place in its own sequence, from 0, and 0 past the last offset. Nothing is read back.
---
---Example:
---    print(tide.packed_positions(tide.tensor({0, 3, 5}, {dtype = "i32"}), 6)) -- 0 1 2 0 1 0
---@param offsets tide.Tensor i32 [sequences+1]
---@param total integer the number of tokens
---@param options? {context: integer?, start: tide.Tensor?} a sequence longer than `context` is an error; `start`,
---  i32 [sequences], is added
---@return tide.Tensor # i32 [total]
function functions.packed_positions(offsets, total, options)
  return (kernels.packed_positions(offsets, total, options))
end

return {ops = ops, functions = functions}
