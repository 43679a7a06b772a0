-- The low-rank change to one Linear, which may join several projections. Each of those has factors of its own, but
-- they are stacked, so that the whole change is one thin product. The planner makes that part of the layer's own.
local as_matrix = require("tide.ops.matmul").as_matrix
local autograd = require "tide.autograd"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local module = require "tide.nn.module"
local native = require "tide.native"
local tide = require "tide"

local ALIGNMENT = 8 -- half-precision elements in the vectors that the fast matrix kernels load

---Rows of a Linear that are stored as a layer of their own.
---@class tide.Projection
---@field name string
---@field rows integer
---@field transposed? boolean
---@field adapted? boolean

---@class tide.AdapterSettings
---@field rank integer
---@field alpha number
---@field dropout number
---@field rslora boolean

local Adapter = module.new_class("LoRA")

---@param weight tide.Tensor the layer's
---@param projections tide.Projection[]
---@param settings tide.AdapterSettings
function Adapter:init(weight, projections, settings)
  local inputs, rank, like = weight:size(2), settings.rank, {dtype = weight:dtype(), device = weight:device()}
  local count, rows, owners = 0, 0, {}
  self.outputs, self.firsts, self.counts = 0, {}, {} -- where the adapted projections lie among the outputs
  for i, projection in ipairs(projections) do
    if projection.adapted then
      count, rows = count + 1, rows + projection.rows
      self.firsts[count], self.counts[count] = self.outputs, projection.rows
    end
    self.outputs = self.outputs + projection.rows
    owners[i] = tide.full({projection.rows, 1, 1}, count, {dtype = "i32", device = like.device})
  end
  self.projections, self.settings = projections, settings
  self.scale = settings.alpha / (settings.rslora and math.sqrt(rank) or rank)
  self.a = module.parameter(((tide.rand {count * rank, inputs} * 2 - 1) / math.sqrt(inputs)):to(like))
  self.b = module.parameter(tide.zeros({rows, rank}, like)) -- so the layer starts as it was
  self.diagonal = count > 1 and tide.cat(owners):eq(tide.arange(count, {device = like.device}):unsqueeze(2) + 1) or nil
end

---@return {projection: tide.Projection, a: tide.Tensor, b: tide.Tensor}[] # views, for each adapted projection
function Adapter:factors()
  local list, rank, row = {}, self.settings.rank, 1
  for _, projection in ipairs(self.projections) do
    if projection.adapted then
      local a, b = self.a:detach():narrow(1, #list * rank + 1, rank), self.b:detach():narrow(1, row, projection.rows)
      list[#list + 1], row = {projection = projection, a = a, b = b}, row + projection.rows
    end
  end
  return list
end

---@param b tide.Tensor the parameter, in any dtype
---@return tide.Tensor # [outputs,#a]: scaled, with each projection's rows in the columns of its part of `a`
function Adapter:spread(b)
  local pieces, row = {}, 1
  for i, projection in ipairs(self.outputs > #b and self.projections or {}) do
    pieces[i] = projection.adapted and b:narrow(1, row, projection.rows)
      or tide.zeros({projection.rows, b:size(2)}, {dtype = b:dtype(), device = b:device()})
    row = row + (projection.adapted and projection.rows or 0)
  end
  b = pieces[1] and tide.cat(pieces) or b
  if not self.diagonal then
    return b * self.scale
  end
  return (tide.where(self.diagonal, b:unsqueeze(2):expand {#b, #self.counts, b:size(2)} * self.scale, 0):flatten(2))
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor low
---@return tide.Tensor? b
local function backward(node, grad)
  local low, b, adapter = node.saved[1], node.saved[2], node.adapter
  local wide, rows, low_rows = dtypes.accumulator[b:dtype()], as_matrix(grad), as_matrix(low)
  local sums, b_grad = engine.accumulator(node, 2, b:shape(), wide, b:device())
  sums = sums or tide.zeros(b:shape(), {dtype = wide, device = b:device()})
  local low_grad = tide.kernels.low_rank_backward(rows, low_rows, b, sums, adapter.firsts, adapter.counts,
    adapter.scale)
  native.release(rows) -- or it would keep a large gradient until the next collection
  native.release(low_rows)
  return tide.kernels.reshape(low_grad, low:shape()), b_grad
end

---@param x tide.Tensor [...,inputs]
---@return tide.Tensor # [...,outputs], to add to the layer's
function Adapter:forward(x)
  local a, b, dropout, missing = self.a, self:spread(self.b:detach()), self.settings.dropout, -#self.a % ALIGNMENT
  if missing > 0 then
    a, b = a:pad {0, 0, 0, missing}, b:pad {0, missing}
  end
  local low = tide.linear(self.training and dropout > 0 and tide.dropout(x, dropout) or x, a)
  local y = tide.kernels.linear_forward(low, b)
  if autograd.tracks(low, self.b) then
    autograd.record(y, {name = "lora", backward = backward, saved = {low, self.b}, adapter = self}, low, self.b)
  end
  return y
end

return Adapter
