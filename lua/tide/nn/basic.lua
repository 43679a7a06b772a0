-- The layers that others are built of.
local check = require "tide.check"
local module = require "tide.nn.module"
local tide = require "tide"
local util = require "tide.util"

---@class tide.nn
local nn = {}

local linear_options = check.options "nn.Linear:init"
local embedding_options = check.options "nn.Embedding:init"
local norm_options = check.options "nn.LayerNorm:init"

---@param std number
---@return fun(shape: integer[]): tide.Tensor
local function normal(std)
  return function(shape)
    return tide.randn(shape):mul_(std)
  end
end

---y = x weight^T + bias
nn.Linear = module.new_class("Linear")

---Values start uniform within 1 / sqrt(inputs). With `std`, the weights start normal and the bias at zero.
---@param inputs integer
---@param outputs integer
---@param options? {bias: boolean?, std: number?} it has a bias by default
function nn.Linear:init(inputs, outputs, options)
  options = linear_options("Linear", options)
  local shape = {check.integer("Linear", "outputs", outputs, 1), check.integer("Linear", "inputs", inputs, 1)}
  ---@param size integer[]
  ---@return tide.Tensor
  local function uniform(size)
    return (tide.rand(size) * 2 - 1) / math.sqrt(inputs)
  end
  self.weight = module.new_parameter(shape, options.std and normal(options.std) or uniform)
  if options.bias ~= false then
    self.bias = module.new_parameter({outputs}, options.std and tide.zeros or uniform)
  end
end

---@param x tide.Tensor [...,inputs]
---@return tide.Tensor # [...,outputs]
function nn.Linear:forward(x)
  return tide.linear(x, self.weight, self.bias)
end

---A row of weights for each id.
nn.Embedding = module.new_class("Embedding")

---@param rows integer
---@param width integer
---@param options? {std: number?, scale: number?, padding: integer?} the values start normal with that `std`, by default
---  1. Each result is multiplied by `scale`. Looking up the id `padding` gives its row no gradient
function nn.Embedding:init(rows, width, options)
  local shape = {check.integer("Embedding", "rows", rows, 1), check.integer("Embedding", "width", width, 1)}
  options = embedding_options("Embedding", options)
  self.scale = options.scale and check.number("Embedding", "scale", options.scale)
  self.padding = options.padding and check.integer("Embedding", "padding", options.padding, 0)
  self.weight = module.new_parameter(shape, normal(options.std or 1))
end

---@param ids tide.Tensor from 0
---@return tide.Tensor # [...,width]
function nn.Embedding:forward(ids)
  local x = tide.embedding(ids, self.weight)
  if self.padding and x.requires_grad then
    x = tide.where(ids:eq(self.padding):unsqueeze(-1), x:detach(), x)
  end
  return self.scale and x * self.scale or x
end

---@param norm tide.Module
---@return tide.Tensor
local function factor_of(norm)
  return norm.zero_centered and norm.weight + 1 or norm.weight
end

---Normalises the last dimension. Its weights stay f32 in a half-precision model.
nn.LayerNorm = module.new_class("LayerNorm")
nn.LayerNorm.kind = "layer"

---@param width integer
---@param options? {eps: number?, bias: boolean?, zero_centered: boolean?} by default, eps is 1e-5 and only LayerNorm
---  has a bias. If `zero_centered`, the weight starts at 0 and the factor is 1 more, as in Gemma 3 and Qwen3.5
function nn.LayerNorm:init(width, options)
  options = norm_options(self.class_name, options)
  self.eps = check.number(self.class_name, "eps", options.eps or 1e-5, 0)
  self.zero_centered = options.zero_centered or nil
  check.integer(self.class_name, "width", width, 1)
  self.weight = module.new_parameter({width}, self.zero_centered and tide.zeros or tide.ones, {f32 = true})
  if options.bias or options.bias == nil and self.kind == "layer" then
    self.bias = module.new_parameter({width}, tide.zeros, {f32 = true})
  end
end

---@param x tide.Tensor [...,width]
---@param options? tide.AddNormOptions to fuse a residual and dropout, which applies only in training
---@return tide.Tensor ... as from tide.add_norm
function nn.LayerNorm:forward(x, options)
  options = check.with_defaults("forward", {kind = self.kind, eps = self.eps, bias = self.bias}, options)
  options.dropout = self.training and options.dropout or nil
  return tide.add_norm(x, factor_of(self), options)
end

---Divides the last dimension by its root mean square. It is made and called as LayerNorm is.
nn.RMSNorm = module.new_class("RMSNorm", nn.LayerNorm)
nn.RMSNorm.kind = "rms"

---The norms of a block with parallel branches, fused: one for each branch, or one that they share.
nn.ParallelNorm = module.new_class("ParallelNorm")

---@param first table a LayerNorm or RMSNorm
---@param second? table another, of the same kind and eps
function nn.ParallelNorm:init(first, second)
  check.that(type(first) == "table" and first.kind ~= nil, "ParallelNorm", "first", "a LayerNorm or RMSNorm", first)
  local alike = second == nil or type(second) == "table" and second.kind == first.kind and second.eps == first.eps
  check.that(alike, "ParallelNorm", "second", "a norm of the first one's kind and eps", second)
  self.first, self.second = first, second
end

---@param x1 tide.Tensor [...,width]
---@param x2? tide.Tensor
---@param options? tide.ParallelAddNormOptions dropout applies only in training
---@return tide.Tensor ... as from tide.parallel_add_norm
function nn.ParallelNorm:forward(x1, x2, options)
  local first, second = self.first, self.second
  local own = {kind = first.kind, eps = first.eps, bias1 = first.bias, bias2 = second and second.bias}
  options = check.with_defaults("forward", own, options)
  options.dropout = self.training and options.dropout or nil
  if module.may_bypass(first) and module.may_bypass(second or first) then
    return tide.parallel_add_norm(x1, x2, factor_of(first), second and factor_of(second), options)
  end
  local given = util.merged(options)
  given.bias1, given.bias2 = nil, nil
  local results = {tide.parallel_add_norm(x1, x2, nil, nil, util.merged(given, {return_sum = true}))}
  local sum = options.return_sum and results[3] or table.remove(results, 3)
  results[1] = first(sum):to(x1:dtype())
  results[2] = second and second(sum):to(x1:dtype()) or results[1]
  return unpack(results)
end

---Dropout in training, and nothing in evaluation.
nn.Dropout = module.new_class("Dropout")

---@param probability number
function nn.Dropout:init(probability)
  self.probability = check.number("Dropout", "probability", probability, 0, 1)
end

---@param x tide.Tensor
---@return tide.Tensor
function nn.Dropout:forward(x)
  return tide.dropout(x, self.training and self.probability or 0)
end

---Calls its layers in turn. Layer i is `sequence[i]`.
nn.Sequential = module.new_class("Sequential")

---@param ... any modules or functions, or one list of them
function nn.Sequential:init(...)
  local first = ...
  local layers = select("#", ...) == 1 and type(first) == "table" and not getmetatable(first) and first or {...}
  for i = 1, table.maxn(layers) do
    check.callable("Sequential", "layer " .. i, layers[i])
    self[i] = layers[i]
  end
  check.list("Sequential", "layers", layers)
end

---@param x tide.Tensor
---@return tide.Tensor
function nn.Sequential:forward(x)
  for _, layer in ipairs(self) do
    x = layer(x)
  end
  return x
end

return nn
