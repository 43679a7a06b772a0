-- How each kind of optimiser updates a group of parameters.
local check = require "tide.check"
local native = require "tide.native"

local kernels = native.kernels

---`update` gets lists of the `parameters` that have gradients, their `grads`, their `master` weights, and each slot.
---@class tide.Rule
---@field options table<string, string> the type of each
---@field settings fun(given: table, parameters: tide.Tensor[]): table checks the options and fills in their defaults
---@field slot_names fun(settings: table): string[] the state that a parameter needs
---@field inexact? boolean its update may round differently from one rank to another
---@field update fun(lists: table<string, tide.Tensor[]>, verdict: tide.Tensor, lr: tide.Tensor, settings: table)

---@type table<string, tide.Rule>
local rules = {Muon = require "tide.optim.muon"}

rules.AdamW = {
  options = check.option_types "tide.AdamWOptions",
  settings = function(given)
    local betas = given.betas or {0.9, 0.999}
    for i = 1, 2 do
      local in_range = type(betas[i]) == "number" and betas[i] >= 0 and betas[i] < 1
      check.that(in_range, "AdamW", "beta " .. i, "at least 0 and below 1", betas[i])
    end
    return {
      beta1 = betas[1], beta2 = betas[2], eps = check.number("AdamW", "eps", given.eps or 1e-8, 0),
      weight_decay = check.number("AdamW", "weight_decay", given.weight_decay or 0.01, 0),
    }
  end,
  slot_names = function()
    return {"step", "first", "second"}
  end,
  update = function(lists, verdict, lr, s)
    kernels.adamw(lists.parameters, lists.grads, lists.master, verdict, lr, {
      firsts = lists.first, seconds = lists.second, steps = lists.step,
      beta1 = s.beta1, beta2 = s.beta2, eps = s.eps, weight_decay = s.weight_decay,
    })
  end,
}

rules.SGD = {
  options = check.option_types "tide.SGDOptions",
  settings = function(given)
    return {
      momentum = check.number("SGD", "momentum", given.momentum or 0, 0), nesterov = given.nesterov,
      weight_decay = check.number("SGD", "weight_decay", given.weight_decay or 0, 0),
    }
  end,
  slot_names = function(settings)
    return {settings.momentum > 0 and "velocity" or nil}
  end,
  update = function(lists, verdict, lr, s)
    kernels.sgd(lists.parameters, lists.grads, lists.master, verdict, lr, {
      velocity = lists.velocity, momentum = s.momentum, nesterov = s.nesterov, weight_decay = s.weight_decay,
    })
  end,
}

return rules
