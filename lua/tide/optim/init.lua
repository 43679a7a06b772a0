-- Optimisers and learning-rate schedules.
local new_optimizer = require "tide.optim.optimizer"

---@class tide.optim
local optim = {schedule = require "tide.optim.schedule"}

---@class tide.OptimizerOptions
---@field lr? number by default 1e-3
---@field clip? number bounds the norm of all gradients together; by default 0, for no bound

---@class tide.AdamWOptions: tide.OptimizerOptions
---@field betas? number[] by default {0.9, 0.999}
---@field eps? number by default 1e-8
---@field weight_decay? number by default 0.01

---Adam with decoupled weight decay.
---
---In place of parameters, every optimiser takes a list of groups such as `{parameters = list, weight_decay = 0}`. A
---group can set any option but `clip`, and can follow another `rule`: "AdamW", "Muon" or "SGD".
---Example:
---    local layer = tide.nn.Linear(4, 2)
---    local optimizer = tide.optim.AdamW(layer:parameters(), {lr = 3e-4, clip = 1})
---    layer(tide.randn {8, 4}):square():mean():backward()
---    optimizer:step()
---@param parameters tide.Tensor[]|table[]
---@param options? tide.AdamWOptions
---@return tide.Optimizer
function optim.AdamW(parameters, options)
  return (new_optimizer("AdamW", parameters, options))
end

---@class tide.SGDOptions: tide.OptimizerOptions
---@field momentum? number by default 0
---@field nesterov? boolean
---@field weight_decay? number by default 0

---Gradient descent. It takes groups as AdamW does.
---@param parameters tide.Tensor[]|table[]
---@param options? tide.SGDOptions
---@return tide.Optimizer
function optim.SGD(parameters, options)
  return (new_optimizer("SGD", parameters, options))
end

---@class tide.MuonOptions: tide.OptimizerOptions
---@field momentum? number by default 0.95
---@field nesterov? boolean by default true
---@field weight_decay? number decoupled; by default 0.1
---@field iterations? integer of Newton-Schulz; by default 5
---@field scaling? "aspect"|"adamw" sqrt(max(1, rows / columns)), the default; or 0.2 sqrt(max(rows, columns))

---Momentum made nearly orthogonal, for a model's hidden matrices. Put embeddings and vectors in a group with
---`rule = "AdamW"`. With `scaling = "adamw"` the updates are about as large as AdamW's, so one rate suits both.
---Example:
---    local layer = tide.nn.Linear(4, 2)
---    local groups = {{parameters = {layer.weight}}, {parameters = {layer.bias}, rule = "AdamW", weight_decay = 0}}
---    local optimizer = tide.optim.Muon(groups, {lr = 1e-3, scaling = "adamw", clip = 1})
---@param parameters tide.Tensor[]|table[] matrices, or groups as AdamW takes them
---@param options? tide.MuonOptions
---@return tide.Optimizer
function optim.Muon(parameters, options)
  return (new_optimizer("Muon", parameters, options))
end

return optim
