-- Random tensors, dropout and sampling. Each takes a `generator` option.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local generator = require "tide.generator"
local native = require "tide.native"

local kernels = native.kernels

---@class tide.Ops
local ops = {}
---@class tide.Functions
local functions = {}

---@class tide.RandomOptions: tide.CreateOptions
---@field generator? tide.Generator by default the one that `tide.seed` seeds

local create_options = check.options "tide.RandomOptions"
local dropout_options = check.options "ops.dropout"
local multinomial_options = check.options "ops.multinomial"
local sample_options = check.options "tide.SampleOptions"

functions.Generator = generator.new

---The generator that random ops use unless they are given another, and that `tide.seed` seeds.
---@return tide.Generator
function functions.default_generator()
  return generator.default
end

---Seeds the default generator, which starts at 0.
---@param seed integer
function functions.seed(seed)
  generator.default:seed(seed)
end

---@param name "rand"|"randn"|"randint"
---@param shape integer|integer[]
---@param options? tide.RandomOptions
---@param dtype tide.Dtype unless the options give one
---@param ... integer for the kernel
---@return tide.Tensor
local function drawn(name, shape, options, dtype, ...)
  options = create_options(name, options)
  local x = kernels.empty(shape, options.dtype or dtype, options.device)
  kernels[name](x, generator.key_for(name, options, x:device()), ...)
  if options.requires_grad then
    autograd.set_requires_grad(x, true)
  end
  return x
end

---@param shape integer|integer[]
---@param options? tide.RandomOptions
---@return tide.Tensor # uniform from 0 up to but not including 1
function functions.rand(shape, options)
  return (drawn("rand", shape, options, "f32"))
end

---@param shape integer|integer[]
---@param options? tide.RandomOptions
---@return tide.Tensor # standard normal
function functions.randn(shape, options)
  return (drawn("randn", shape, options, "f32"))
end

---Integers from low up to but not including high. `randint(high, shape)` starts at 0.
---@param low integer
---@param high integer|integer[]
---@param shape? integer|integer[]|tide.RandomOptions
---@param options? tide.RandomOptions
---@return tide.Tensor # i64, unless the options say otherwise
function functions.randint(low, high, shape, options)
  if type(high) == "table" then
    return (drawn("randint", high, shape --[[@as table?]], "i64", 0, low))
  end
  return (drawn("randint", shape --[[@as table]], options, "i64", low, high))
end

---@param count integer
---@param options? tide.RandomOptions
---@return tide.Tensor # i64: 0 to count - 1 in a random order
function functions.randperm(count, options)
  options = create_options("randperm", options)
  local keys = drawn("rand", {count}, {device = options.device, generator = options.generator}, "f64")
  local order = keys:argsort():to(options.dtype or "i64")
  autograd.set_requires_grad(order, options.requires_grad or false)
  return order
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor
local function dropout_backward(node, grad)
  return kernels.dropout(grad, node.probability, node.saved[1])
end

---Zeros each element with the given probability, and scales the others by 1 / (1 - probability).
---In simple ops, `tide.rand(x:shape()):ge(probability):where(x / (1 - probability), 0)`.
---It always drops; nn.Dropout follows the training mode.
---@param x tide.Tensor
---@param probability number
---@param options? {generator: tide.Generator?}
---@return tide.Tensor
function ops.dropout(x, probability, options)
  check.tensor("dropout", "x", x)
  options = dropout_options("dropout", options)
  if check.number("dropout", "probability", probability, 0, 1) == 0 then
    return x
  end
  local key = generator.key_for("dropout", options, x:device())
  local y = kernels.dropout(x, probability, key)
  if autograd.tracks(x) then
    autograd.record(y, {name = "dropout", backward = dropout_backward, probability = probability, saved = {key}}, x)
  end
  return y
end

---Draws indices in proportion to weights, which need not sum to 1.
---@param weights tide.Tensor [...,choices]
---@param count? integer by default 1
---@param options? {replacement: boolean?, generator: tide.Generator?}
---@return tide.Tensor # i64 [...,count]
function ops.multinomial(weights, count, options)
  check.tensor("multinomial", "weights", weights)
  local shape = weights:shape()
  local choices = shape[native.dimension(weights, -1, "multinomial")]
  options = multinomial_options("multinomial", options)
  count = check.integer("multinomial", "count", count or 1, 1)
  if choices == 0 or count > choices and not options.replacement then
    check.fail("multinomial: cannot draw %d from weights %s", count, check.shape_text(shape))
  end
  shape[#shape] = count
  local rows = weights:detach():reshape {weights:numel() / choices, choices}
  local sums = kernels.cumulative_weights(rows, 2) -- a negative weight spoils its row, which the kernel reports
  local uniform = {device = weights:device(), generator = options.generator}
  if count == 1 or options.replacement then
    return kernels.multinomial(sums, drawn("rand", {rows:size(1), count}, uniform, "f64")):reshape(shape)
  end
  -- Each choice arrives after an exponential wait at its weight's rate, and the first arrivals are the draws.
  local rates = rows / -(-drawn("rand", rows:shape(), uniform, "f64")):log1p()
  local order = select(2, rates:topk(count, {return_indices = true}))
  local last = rows:gather(2, order:narrow(2, count, 1)):to "f64"
  kernels.multinomial(last + sums:narrow(2, choices, 1) * 0, last * 0) -- for its check that there were enough
  return (order:reshape(shape))
end

---@class tide.SampleOptions
---@field temperature? number divides the logits; by default 1. At 0, the likeliest class is taken
---@field top_k? integer keeps only this many of the likeliest classes; of equal ones, those with lower ids
---@field top_p? number from 0 to 1: of those, keeps the fewest of the likeliest that hold this probability, and at
---  least one; of equal ones, those with lower ids
---@field min_p? number from 0 to 1: of those, keeps the ones that are at least this many times as likely as the first
---@field generator? tide.Generator by default the one that `tide.seed` seeds

---Draws one class from the softmax of each row of logits. A logit of -inf is never drawn. Unless the temperature is 0,
---a row with a NaN or +inf, or with only -inf, is an error.
---
---In simple ops: let p be `(logits / temperature):softmax()`, sorted downwards, cut to the `top_k` and divided by
---its sum. The draw is then `(p:cumsum() - p):lt(top_p):where(p, 0):multinomial()`.
---
---Example:
---    local ids = tide.randn {2, 100}:sample {temperature = 0.8, top_k = 40, top_p = 0.9}
---@param logits tide.Tensor [...,classes]
---@param options? tide.SampleOptions
---@return tide.Tensor # i64 [...]
function ops.sample(logits, options)
  local floating = native.is_tensor(logits) and dtypes.accumulator[logits:dtype()]
  check.that(floating, "sample", "logits", "a floating-point tensor", logits)
  options = sample_options("sample", options)
  local temperature = check.number("sample", "temperature", options.temperature or 1, 0)
  if temperature == 0 then
    return (logits:argmax(-1))
  end
  return (kernels.sample(logits, generator.key_for("sample", options, logits:device()), {
    temperature = temperature, top_k = options.top_k, top_p = options.top_p, min_p = options.min_p,
  }))
end

return {ops = ops, functions = functions}
