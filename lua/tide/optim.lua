-- Optimisers and learning-rate schedules. The rate, the step counts and the verdict on each step's gradients live on
-- the parameters' device, so a step never waits for the GPU and can be captured.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local in_place = require "tide.ops.in_place"
local native = require "tide.native"
local watch = require "tide.watch"

local kernels = native.kernels

---@class tide.optim
local optim = {}

---@class tide.ParameterGroup
---@field parameters tide.Tensor[]
---@field settings table<string, any>
---@field lr_scale number its rate over the optimiser's
---@field lr? tide.Tensor

---@class tide.Optimizer
---@field lr number assigning to it calls `set_lr`
---@field package rate number
---@field package first_parameter tide.Tensor
---@field package name string
---@field package groups tide.ParameterGroup[]
---@field package names table<tide.Tensor, string>
---@field package slots table<tide.Tensor, table<string, tide.Tensor>> each parameter's state
---@field package max_norm number|false
---@field package verdict tide.Tensor|false the norm, the clipping scale, whether to skip, and the steps skipped
---@field package slot_names fun(settings: table): string[]
---@field package update fun(lists: table<string, tide.Tensor[]>, verdict: tide.Tensor, group: tide.ParameterGroup)
local Optimizer = {}

---@param key any
---@return any
function Optimizer:__index(key)
  return key == "lr" and self.rate or Optimizer[key]
end

---@param key any
---@param value any
function Optimizer:__newindex(key, value)
  if key ~= "lr" then
    check.fail("%s: cannot set '%s'; only lr can change once an optimiser is made", self.name, tostring(key))
  end
  self:set_lr(value)
end

local NORM, SKIPPED_STEPS = 1, 4

---@param self tide.Optimizer
---@param parameter tide.Tensor
---@param settings table
---@return table<string, tide.Tensor> # made on first use, and converted if the parameter has been
local function slots_of(self, parameter, settings)
  local slots = watch.read(self.slots, parameter)
  local dtype, device = dtypes.accumulator[parameter:dtype()], parameter:device()
  local is_half = dtype ~= parameter:dtype()
  if slots and slots.made_for == parameter:dtype() .. device then
    return slots
  end
  local old, fresh = slots or {}, {made_for = parameter:dtype() .. device}
  fresh.master = is_half and kernels.clone(old.master or parameter, dtype, device) or nil
  for _, name in ipairs(self.slot_names(settings)) do
    local like = name == "step" and native.from_table(0, "f64", device)
      or kernels.expand(native.from_table(0, dtype, device), parameter:shape())
    fresh[name] = kernels.clone(old[name] or like, like:dtype(), device)
  end
  return watch.write(self.slots, parameter, fresh)
end

---@param self tide.Optimizer
---@return tide.Tensor verdict
local function place_on_device(self)
  local device = self.first_parameter:device()
  local verdict = watch.read(self, "verdict")
  if not verdict or verdict:device() ~= device then
    for _, group in ipairs(self.groups) do
      watch.write(group, "lr", native.from_table(self.rate * group.lr_scale, "f64", device))
    end
    verdict = verdict and verdict:to(device) or native.from_table({0, 0, 0, 0}, "f64", device)
    watch.write(self, "verdict", verdict)
  end
  return verdict
end

---@param self tide.Optimizer
---@return tide.Tensor[]
local function gradients(self)
  local grads = {}
  for _, group in ipairs(self.groups) do
    for _, parameter in ipairs(group.parameters) do
      grads[#grads + 1] = parameter.grad
    end
  end
  return grads
end

---Zeros the gradients in place, so that captured steps keep finding them.
function Optimizer:zero_grad()
  kernels.zero_grad(gradients(self))
end

---Updates each parameter that has a gradient. The whole step is skipped if the gradients' norm is not finite, or if a
---kernel has reported an error that is yet to be raised.
function Optimizer:step()
  local verdict = place_on_device(self)
  kernels.judge_gradients(gradients(self), verdict, {clip = self.max_norm or nil})
  for _, group in ipairs(self.groups) do
    local lists = {parameters = {}, grads = {}, master = {}, step = {}, first = {}, second = {}, velocity = {}}
    for _, parameter in ipairs(group.parameters) do
      if parameter.grad then
        local slots, at = slots_of(self, parameter, group.settings), #lists.parameters + 1
        lists.parameters[at], lists.grads[at], lists.master[at] = parameter, parameter.grad, slots.master or parameter
        for _, name in ipairs(self.slot_names(group.settings)) do
          lists[name][at] = slots[name]
        end
      end
    end
    self.update(lists, verdict, group)
  end
end

---Sets the learning rate. A group that was given its own keeps its proportion to it.
---@param lr number
function Optimizer:set_lr(lr)
  self.rate = check.number("set_lr", "lr", lr, 0)
  place_on_device(self)
  for _, group in ipairs(self.groups) do
    kernels.copy(lr * group.lr_scale, group.lr)
  end
end

---@return tide.Tensor # the norm of all gradients at the last step, before clipping
function Optimizer:grad_norm()
  return place_on_device(self)[NORM]:clone()
end

---Waits for the GPU.
---@return integer # how many steps have been skipped
function Optimizer:skipped_steps()
  return place_on_device(self)[SKIPPED_STEPS]:item()
end

---@return table<string, tide.Tensor> # named "<parameter>.<slot>", sharing the optimiser's memory
function Optimizer:state()
  local state = {}
  for _, group in ipairs(self.groups) do
    for _, parameter in ipairs(group.parameters) do
      for slot, tensor in pairs(slots_of(self, parameter, group.settings)) do
        state[self.names[parameter] .. "." .. slot] = slot ~= "made_for" and tensor or nil
      end
    end
  end
  return state
end

---Copies in what `state` gave. If anything is wrong, nothing changes.
---@param tensors table<string, tide.Tensor>
function Optimizer:load_state(tensors)
  check.that(type(tensors) == "table", "load_state", "tensors", "a table from names to tensors", tensors)
  local state, copies = self:state(), {}
  for _, name in ipairs(check.sorted_keys(state)) do
    local fits = native.is_tensor(tensors[name]) and native.same_shape(tensors[name], state[name])
    check.that(fits, "load_state", name, "a tensor of shape " .. check.shape_text(state[name]:shape()), tensors[name])
    copies[#copies + 1] = {name = name, target = state[name], source = tensors[name]}
  end
  for _, name in ipairs(check.sorted_keys(tensors)) do
    if not state[name] then
      check.fail("load_state: this %s has no state named %s", self.name, name)
    end
  end
  in_place.load_together(copies)
end

check.methods(Optimizer, "an optimiser")

---@param self tide.Optimizer
---@param parameters any
---@param taken table<string, boolean> the names given so far
local function name_parameters(self, parameters, taken)
  check.that(type(parameters) == "table", self.name, "parameters", "a list of tensors", parameters)
  check.list(self.name, "parameters", parameters)
  for i, parameter in ipairs(parameters) do
    local node = autograd.node_of(parameter)
    local marked = native.is_tensor(parameter) and autograd.peek(parameter).parameter
    local argument = "parameter " .. i
    check.that(node and node.leaf or marked, self.name, argument, "a tensor that was given requires_grad", parameter)
    check.that(parameter:is_contiguous(), self.name, argument, "contiguous", parameter)
    check.that(not self.names[parameter], self.name, argument, "listed only once", parameter)
    local name = marked and marked.name or tostring(i)
    while taken[name] do
      name = name .. "'"
    end
    self.names[parameter], taken[name] = name, true
  end
end

---@param name string
---@param types table<string, string> of the settings, besides lr
---@param validate fun(settings: table): table gives the kernel's options
---@param rule table the methods slot_names and update
---@return fun(parameters: table, options: table?): tide.Optimizer
local function optimizer(name, types, validate, rule)
  local for_all, for_group = {lr = "number", clip = "number"}, {lr = "number", parameters = "table"}
  for key, kind in pairs(types) do
    for_all[key], for_group[key] = kind, kind
  end
  local read_options, read_group = check.options(for_all), check.options(for_group)
  return function(parameters, options)
    options = read_options(name, options)
    local self = setmetatable({
      name = name,
      rate = check.number(name, "lr", options.lr or 1e-3, 0),
      max_norm = options.clip and check.number(name, "clip", options.clip, 0) or false,
      groups = {}, names = {}, slots = {}, verdict = false, first_parameter = false,
      slot_names = rule.slot_names, update = rule.update,
    }, Optimizer)
    local grouped, taken = type(parameters) == "table" and type(parameters[1]) == "table", {}
    if grouped then
      check.list(name, "groups", parameters)
    end
    for i, group in ipairs(grouped and parameters or {{parameters = parameters}}) do
      name_parameters(self, (grouped and read_group(name, group) or group).parameters, taken)
      self.first_parameter = self.first_parameter or group.parameters[1] or false
      check.that(not group.lr or self.rate > 0, name, "lr", "above 0 when a group has its own", self.rate)
      self.groups[i] = {
        parameters = table.move(group.parameters, 1, #group.parameters, 1, {}),
        lr_scale = group.lr and check.number(name, "lr", group.lr, 0) / self.rate or 1,
        settings = validate(setmetatable({}, {__index = function(_, key)
          if group[key] == nil then
            return options[key]
          end
          return group[key]
        end})),
      }
    end
    if not self.first_parameter then
      check.fail("%s: parameters must hold one or more tensors, got none", name)
    end
    return self
  end
end

---`AdamW(parameters, {lr = 1e-3, betas = {0.9, 0.999}, eps = 1e-8, weight_decay = 0.01, clip = nil})`.
---`clip` bounds the norm of all gradients together. In place of parameters, it takes a list of groups such as
---`{parameters = ..., weight_decay = 0}`.
optim.AdamW = optimizer("AdamW", {betas = "table", eps = "number", weight_decay = "number"}, function(given)
  local betas = given.betas or {0.9, 0.999}
  for i = 1, 2 do
    local in_range = type(betas[i]) == "number" and betas[i] >= 0 and betas[i] < 1
    check.that(in_range, "AdamW", "beta " .. i, "at least 0 and below 1", betas[i])
  end
  return {
    beta1 = betas[1], beta2 = betas[2], eps = check.number("AdamW", "eps", given.eps or 1e-8, 0),
    weight_decay = check.number("AdamW", "weight_decay", given.weight_decay or 0.01, 0),
  }
end, {
  slot_names = function()
    return {"step", "first", "second"}
  end,
  update = function(lists, verdict, group)
    local s = group.settings
    kernels.adamw(lists.parameters, lists.grads, lists.master, verdict, group.lr, {
      firsts = lists.first, seconds = lists.second, steps = lists.step,
      beta1 = s.beta1, beta2 = s.beta2, eps = s.eps, weight_decay = s.weight_decay,
    })
  end,
})

---`SGD(parameters, {lr = 1e-3, momentum = 0, nesterov = false, weight_decay = 0, clip = nil})`.
---It takes groups as AdamW does.
optim.SGD = optimizer("SGD", {momentum = "number", nesterov = "boolean", weight_decay = "number"}, function(given)
  return {
    momentum = check.number("SGD", "momentum", given.momentum or 0, 0), nesterov = given.nesterov,
    weight_decay = check.number("SGD", "weight_decay", given.weight_decay or 0, 0),
  }
end, {
  slot_names = function(settings)
    return {settings.momentum > 0 and "velocity" or nil}
  end,
  update = function(lists, verdict, group)
    local s = group.settings
    kernels.sgd(lists.parameters, lists.grads, lists.master, verdict, group.lr, {
      velocity = lists.velocity, momentum = s.momentum, nesterov = s.nesterov, weight_decay = s.weight_decay,
    })
  end,
})

---@class tide.ScheduleOptions
---@field lr number
---@field steps integer
---@field warmup? integer by default 0
---@field final_lr? number by default 0
---@field decay? "cosine"|"linear"|"constant" by default "cosine"

local schedule_options = check.options {
  lr = "number", final_lr = "number", steps = "number", warmup = "number", decay = "string",
}

---From the share of the decay that has passed to the share of the fall that is left.
---@type table<string, fun(passed: number): number>
local decays = {
  cosine = function(passed)
    return (1 + math.cos(math.pi * passed)) / 2
  end,
  linear = function(passed)
    return 1 - passed
  end,
  constant = function()
    return 1
  end,
}

---A rate that rises linearly to `lr` over `warmup` steps, then falls to `final_lr` at step `steps` and stays there.
---@param options tide.ScheduleOptions
---@return fun(step: integer): number # the rate for a step, counted from 1
function optim.schedule(options)
  options = schedule_options("schedule", options)
  local lr = check.number("schedule", "lr", options.lr, 0)
  local final = check.number("schedule", "final_lr", options.final_lr or 0, 0)
  local steps = check.integer("schedule", "steps", options.steps, 1)
  local warmup = check.integer("schedule", "warmup", options.warmup or 0, 0)
  local left = check.choice("schedule", "decay", options.decay or "cosine", decays)
  return function(step)
    if check.number("schedule", "step", step, 0) < warmup then
      return lr * step / warmup
    end
    return final + (lr - final) * left(math.min((step - warmup) / math.max(steps - warmup, 1), 1))
  end
end

return optim
