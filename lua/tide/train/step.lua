-- One step of training, and the same loss measured on held-out batches.
local check = require "tide.check"
local module = require "tide.nn.module"
local native = require "tide.native"
local tide = require "tide"
local util = require "tide.util"

---@class tide.train
local train = {}

---Gives the sum of the losses of a batch's counted targets, not their mean; and perhaps other figures to log.
---@alias tide.Loss fun(batch: table): tide.Tensor, ...: any

local IGNORED = -100
local MOST_LOGGED = 1024 -- elements of a tensor; a larger one, such as the logits, is no figure
local stepper_options = check.options "train.stepper"

---Adds what can be logged of a value to `figures`. The entries of a plain table go by their dotted names.
---@param figures table<string, any>
---@param name string
---@param value any
---@param depth integer
local function collect(figures, name, value, depth)
  if tide.is_tensor(value) then
    figures[name] = value:numel() <= MOST_LOGGED and value:detach():clone() or nil
  elseif type(value) == "number" or type(value) == "string" or type(value) == "boolean" then
    figures[name] = value
  elseif type(value) == "table" and not getmetatable(value) and depth < 4 then
    for key, entry in pairs(value) do
      collect(figures, (depth == 0 and type(key) == "string" and "" or name .. ".") .. tostring(key), entry, depth + 1)
    end
  end
end

---@param earlier any the mean over the batches before
---@param value any
---@param count integer of batches, with this one
---@return any # the mean with this one, or the value itself where there is no such thing
local function running_mean(earlier, value, count)
  if tide.is_tensor(earlier) and tide.is_tensor(value) and native.same_shape(earlier, value) then
    return (earlier:to("f64"):lerp(value:to("f64"), 1 / count))
  end
  return type(earlier) == "number" and type(value) == "number" and earlier + (value - earlier) / count or value
end

---@param name string the function
---@param batches any
---@param targets any
---@param may_be_none? boolean
local function check_batches(name, batches, targets, may_be_none)
  local fits = type(batches) == "table" and (batches[1] or may_be_none and not next(batches))
  check.that(fits, name, "batches", "a list of one or more batches", batches)
  check.integer(name, "targets", targets, 0)
end

---@param model tide.Module
---@param batch tide.Batch
---@return tide.Tensor
local function summed_cross_entropy(model, batch)
  if type(model) == "table" and model.loss == tide.models.Decoder.loss then
    return model:loss(batch.ids, batch.targets, {offsets = batch.offsets, reduction = "sum"})
  end
  local logits = model(batch.ids, batch.offsets and {offsets = batch.offsets})
  return (tide.cross_entropy(logits, batch.targets, {reduction = "sum", overwrite = true}))
end

---The summed next-token loss of a model, on the batches of a `tide.data.loader`. In training mode it adds the
---`nn.router_loss` of any experts once for each counted target, and also gives that as the figure `router_loss`.
---@param model tide.Module
---@return tide.Loss
function train.language_loss(model)
  check.callable("language_loss", "model", model)
  return function(batch)
    check.that(type(batch) == "table", "language_loss", "a batch", "a table of ids and targets", batch)
    local routers, sum = tide.nn.router_loss(summed_cross_entropy, model, batch)
    if not tide.is_tensor(routers) then
      return sum
    end
    return sum + routers * batch.targets:ne(IGNORED):sum(), {router_loss = routers}
  end
end

---Takes the next batches from a loader, on into its next epoch. To validate, use `loader:peek`.
---@param loader tide.Loader or any object whose `next` gives a batch and its count of targets
---@param count integer
---@return table[] batches
---@return integer targets in all of them
function train.take(loader, count)
  check.that(type(loader) == "table" and loader.next, "take", "loader", "a loader", loader)
  local batches, targets = {}, 0
  for i = 1, check.integer("take", "count", count, 1) do
    local batch, counted = loader:next()
    batches[i], targets = batch, targets + check.integer("take", "the loader's count of targets", counted, 0)
  end
  return batches, targets
end

---Makes `step(batches, targets)`, which follows the gradient of the mean loss over all the batches' targets, however
---they are shared out, and returns that mean. It replays as CUDA graphs, and does not wait for the GPU. Of many
---ranks, each gives its own batches and their count of targets, and the mean is over those of all. If the loss returns
---more, so does the step: a table of [those figures](training.md#metrics), each a mean over this rank's batches.
---Example:
---    local layer = tide.nn.Linear(4, 1)
---    local step = tide.train.stepper(tide.optim.SGD(layer:parameters()), function(batch)
---      return layer(batch.x):square():sum()
---    end)
---    print(step({{x = tide.randn {3, 4}}, {x = tide.randn {5, 4}}}, 8))
---@param optimizer tide.Optimizer
---@param loss tide.Loss
---@param options? {capture: boolean?} false runs every step op by op, so that the loss may read values
---@return fun(batches: table[], targets: integer): tide.Tensor, table<string, any>?
function train.stepper(optimizer, loss, options)
  local capture = stepper_options("stepper", options).capture ~= false and tide.capture or function(fn) return fn end
  check.that(type(optimizer) == "table" and optimizer.step, "stepper", "optimizer", "an optimiser", optimizer)
  check.callable("stepper", "loss", loss)
  local many = tide.dist.size() > 1
  if many then
    optimizer:distribute()
  end
  local add_gradients = capture(function(batch, weight, sums_over_ranks)
    local results, figures = util.pack(loss(batch)), {}
    local sum = results[1]
    for i = 2, results.n do
      collect(figures, "extra" .. i - 1, results[i], 0)
    end
    check.that(tide.is_tensor(sum) and sum:rank() == 0, "step", "the loss", "a tensor with no dimensions", sum)
    local share = sum * weight
    if sums_over_ranks then
      optimizer:backward(share)
    else
      share:backward()
    end
    return share:detach(), figures
  end)
  local update = capture(function()
    optimizer:step()
  end)
  ---@param batches table[]
  ---@param weight tide.Tensor
  ---@return tide.Tensor
  ---@return table<string, any>
  local function step(batches, weight)
    local mean, means, counts = nil, {}, {}
    optimizer:zero_grad()
    for i, batch in ipairs(batches) do
      local share, figures = add_gradients(batch, weight, many and i == #batches)
      mean = mean and mean + share or share
      for _, name in ipairs(check.sorted_keys(figures)) do
        counts[name] = (counts[name] or 0) + 1
        means[name] = running_mean(means[name], figures[name], counts[name])
      end
    end
    update()
    return many and tide.dist.all_reduce(mean) or mean, means
  end
  -- With other ranks the last batch differs from the rest, and a graph of its own would hold the activations twice.
  local whole_step = many and capture(step) or step
  return function(batches, targets)
    check_batches("step", batches, targets)
    targets = many and tide.dist.all_reduce(targets) or targets
    -- A tensor, as each new number would need a graph of its own. The norm is f64, and on the parameters' device.
    local mean, figures = whole_step(batches, tide.full_like(optimizer:grad_norm(), 1 / math.max(targets, 1)))
    if next(figures) then
      return mean, figures
    end
    return mean
  end
end

---The mean loss per target, in eval mode and with no gradients. The modules' modes and the default generator are left
---as they were, so training goes the same way however often it is measured. Of many ranks, all call it, and the mean
---is over the batches of all; some may have none.
---@param model tide.Module
---@param loss tide.Loss
---@param batches table[] as `loader:peek` gives them
---@param targets integer in all the batches
---@return number
function train.evaluate(model, loss, batches, targets)
  check.that(type(model) == "table" and model.named_modules, "evaluate", "model", "a module", model)
  check.callable("evaluate", "loss", loss)
  check_batches("evaluate", batches, targets, tide.dist.size() > 1)
  local generator = tide.default_generator()
  local state = generator:state()
  return util.finally(function() generator:load_state(state) end, pcall(module.evaluating, model, function()
    local total = 0
    for _, batch in ipairs(batches) do
      local sum = loss(batch)
      local fits = tide.is_tensor(sum) and sum:dtype() ~= "bool"
      check.that(fits, "evaluate", "the loss", "a tensor of one number", sum)
      total = total + sum:item()
    end
    return tide.dist.all_reduce(total) / math.max(tide.dist.all_reduce(targets), 1)
  end))
end

return train
