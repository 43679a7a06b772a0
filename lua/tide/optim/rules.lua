-- How each kind of optimiser updates a group of parameters.
local check = require "tide.check"
local merged = require("tide.util").merged
local native = require "tide.native"

local kernels = native.kernels

---`update` gets lists of the `parameters` that have gradients, their `grads`, their `master` weights, and each slot.
---@class tide.Rule
---@field options table<string, string> the type of each
---@field settings fun(given: table, parameters: tide.Tensor[]): table, string[] checks the options and fills in their
---  defaults; and names the slots of state that a parameter needs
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
    }, {"step", "first", "second"}
  end,
  update = function(lists, verdict, lr, settings)
    local options = merged(settings, {firsts = lists.first, seconds = lists.second, steps = lists.step})
    kernels.adamw(lists.parameters, lists.grads, lists.master, verdict, lr, options)
  end,
}

rules.SGD = {
  options = check.option_types "tide.SGDOptions",
  settings = function(given)
    local momentum = check.number("SGD", "momentum", given.momentum or 0, 0)
    local weight_decay = check.number("SGD", "weight_decay", given.weight_decay or 0, 0)
    local slot_names = momentum > 0 and {"velocity"} or {}
    return {momentum = momentum, nesterov = given.nesterov, weight_decay = weight_decay}, slot_names
  end,
  update = function(lists, verdict, lr, settings)
    kernels.sgd(lists.parameters, lists.grads, lists.master, verdict, lr, merged(settings, {velocity = lists.velocity}))
  end,
}

return rules
