-- What all optimisers share: groups, clipping and state. The rate, the step counts and the verdict on each step's
-- gradients live on the parameters' device, so a step never waits for the GPU and can be captured.
local autograd = require "tide.autograd"
local check = require "tide.check"
local DataParallel = require "tide.dist.data_parallel"
local dtypes = require "tide.dtypes"
local in_place = require "tide.ops.in_place"
local native = require "tide.native"
local parameter_names = require "tide.nn.parameter_names"
local rules = require "tide.optim.rules"
local util = require "tide.util"
local watch = require "tide.watch"

local kernels = native.kernels

---@class tide.ParameterGroup
---@field parameters tide.Tensor[]
---@field rule tide.Rule
---@field settings table<string, any>
---@field slot_names string[]
---@field lr_scale number its rate over the optimiser's
---@field lr? tide.Tensor

---@class tide.Optimizer
---@field lr number assigning to it calls `set_lr`
---@field package rate number
---@field package parameters tide.Tensor[] of all groups
---@field package name string
---@field package groups tide.ParameterGroup[]
---@field package names table<tide.Tensor, string>
---@field package slots table<tide.Tensor, table<string, tide.Tensor>> each parameter's state
---@field package max_norm number 0 for none
---@field package verdict tide.Tensor|false the norm, the clipping scale, whether to skip, and the steps skipped
---@field package ranks tide.DataParallel|false the other ranks, after `distribute`
local Optimizer = {}

---@param key any
---@return any
function Optimizer:__index(key)
  return key == "lr" and watch.read(self, "rate") or Optimizer[key]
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
local distribute_options = check.options "Optimizer:distribute"
local state_options = check.options "Optimizer:state"

---@param parameter tide.Tensor
---@param group tide.ParameterGroup
---@return table<string, tide.Tensor> # zeros like each tensor of its state, which take no memory
local function blank_slots(parameter, group)
  local dtype, device = dtypes.accumulator[parameter:dtype()], parameter:device()
  local zeros = kernels.expand(native.from_table(0, dtype, device), parameter:shape())
  local slots = {master = dtype ~= parameter:dtype() and zeros or nil}
  for _, name in ipairs(group.slot_names) do
    slots[name] = name == "step" and native.from_table(0, "f64", device) or zeros
  end
  return slots
end

---@param self tide.Optimizer
---@param parameter tide.Tensor
---@return boolean # whether this rank updates it, and has its state
local function keeps(self, parameter)
  return not self.ranks or self.ranks:keeps(parameter)
end

---@param self tide.Optimizer
---@param parameter tide.Tensor
---@param group tide.ParameterGroup
---@return table<string, tide.Tensor> # made on first use, and converted if the parameter has been
local function slots_of(self, parameter, group)
  local slots = watch.read(self.slots, parameter)
  local device = parameter:device()
  if slots and slots.made_for == parameter:dtype() .. device then
    return slots
  end
  local old, fresh = slots or {}, {made_for = parameter:dtype() .. device}
  for name, zeros in pairs(blank_slots(parameter, group)) do
    fresh[name] = kernels.clone(old[name] or name == "master" and parameter or zeros, zeros:dtype(), device)
  end
  return watch.write(self.slots, parameter, fresh)
end

---@param self tide.Optimizer
---@return tide.Tensor verdict
local function place_on_device(self)
  local device = self.parameters[1]:device()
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

---Zeros the gradients in place, so that captured steps keep finding them. A parameter then counts as having none,
---until a backward reaches it or its `.grad` is written to.
function Optimizer:zero_grad()
  autograd.zero_grad(self.parameters)
  if self.ranks then
    watch.write(self.ranks, "summed", false)
  end
end

---Makes all ranks train one model. They take rank 0's parameters, and each gets random numbers of its own. From then
---on, give the last loss of each step to `backward`. With one rank it does nothing.
---@param options? {shard: boolean?, bucket_bytes: integer?} `shard` keeps each parameter's state on one rank, for good,
---as Muon always does; gradients are sent once `bucket_bytes` of them are ready, by default 16 MiB
function Optimizer:distribute(options)
  options = distribute_options("distribute", options)
  check.integer("distribute", "bucket_bytes", options.bucket_bytes or 0, 0)
  local shard = options.shard
  for _, group in ipairs(self.groups) do
    shard = shard or group.rule.inexact
  end
  self.ranks = self.ranks or select(2, native.join_ranks()) > 1 and DataParallel.new(self.parameters)
  local ranks = self.ranks
  if ranks then
    ranks.sharded, ranks.bucket_bytes = ranks.sharded or shard or false, options.bucket_bytes or ranks.bucket_bytes
    for _, parameter in ipairs(self.parameters) do
      self.slots[parameter] = ranks:keeps(parameter) and self.slots[parameter] or nil
    end
    watch.change_world()
  end
end

---Runs `loss:backward()`, and after `distribute` also sums the gradients over the ranks, in buckets as they become
---ready. So divide a mean loss by `tide.dist.size()`. With sharded state, only a parameter's owner gets its sum.
---@param loss tide.Tensor
function Optimizer:backward(loss)
  check.tensor("backward", "loss", loss)
  if self.ranks then
    self.ranks:backward(loss)
  else
    loss:backward()
  end
end

---Updates each parameter that has had a gradient since `zero_grad`; the others, and their state, stay as they are. The
---whole step is skipped if the gradients' norm is not finite, or if a kernel has reported an error that is yet to be
---raised.
function Optimizer:step()
  local verdict, ranks, grads = place_on_device(self), self.ranks, {}
  for _, parameter in ipairs(self.parameters) do
    grads[#grads + 1] = autograd.gradient(parameter)
  end
  kernels.judge_gradients(ranks and ranks:norm_of_all() or grads, verdict, {clip = self.max_norm})
  for _, group in ipairs(self.groups) do
    local lists = {parameters = {}, grads = {}, master = {}, step = {}, first = {}, second = {}, velocity = {}}
    for _, parameter in ipairs(group.parameters) do
      local grad = autograd.gradient(parameter)
      if grad and keeps(self, parameter) then
        local slots, at = slots_of(self, parameter, group), #lists.parameters + 1
        lists.parameters[at], lists.grads[at], lists.master[at] = parameter, grad, slots.master or parameter
        for _, name in ipairs(group.slot_names) do
          lists[name][at] = slots[name]
        end
      end
    end
    group.rule.update(lists, verdict, group.lr, group.settings)
  end
  if ranks then
    ranks:share_updates()
  end
end

---Sets the learning rate. A group that was given its own keeps its proportion to it.
---@param lr number
function Optimizer:set_lr(lr)
  watch.write(self, "rate", check.number("set_lr", "lr", lr, 0))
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

---All that the optimiser has learnt, sharing its memory. A frozen parameter has no state, and the rate is left out.
---Of sharded state it gives this rank's part.
---@param options? {whole: boolean?, outline: boolean?} with `whole`, all ranks call it, and rank 0 gets every part;
---with `outline`, zeros stand for the other ranks' parts
---@return table<string, tide.Tensor> # named "<parameter>.<slot>", and "skipped_steps"
function Optimizer:state(options)
  options = state_options("state", options)
  local state = {skipped_steps = place_on_device(self)[SKIPPED_STEPS]}
  for _, group in ipairs(self.groups) do
    for _, parameter in ipairs(group.parameters) do
      local slots = parameter.requires_grad and (keeps(self, parameter) and slots_of(self, parameter, group)
        or (options.whole or options.outline) and blank_slots(parameter, group)) or {}
      for _, slot in ipairs(check.sorted_keys(slots)) do
        local tensor = slot ~= "made_for" and slots[slot] or nil
        if tensor and options.whole and self.ranks then
          tensor = self.ranks:fetch(parameter, tensor)
        end
        state[self.names[parameter] .. "." .. slot] = tensor
      end
    end
  end
  return state
end

---Copies in what `state` gave. If anything is wrong, nothing changes. `skipped_steps` may be missing, and the state of
---a parameter that is now frozen, or that another rank keeps, is passed over.
---@param tensors table<string, tide.Tensor>
function Optimizer:load_state(tensors)
  check.that(type(tensors) == "table", "load_state", "tensors", "a table from names to tensors", tensors)
  tensors = parameter_names.migrated(self, tensors, "")
  local state, copies, passed_over = self:state(), {}, {}
  if tensors.skipped_steps == nil then
    state.skipped_steps = nil
  end
  for parameter, name in pairs(self.names) do
    passed_over[name] = not (parameter.requires_grad and keeps(self, parameter))
  end
  for _, name in ipairs(check.sorted_keys(state)) do
    local fits = native.is_tensor(tensors[name]) and native.same_shape(tensors[name], state[name])
    check.that(fits, "load_state", name, "a tensor of shape " .. check.shape_text(state[name]:shape()), tensors[name])
    copies[#copies + 1] = {name = name, target = state[name], source = tensors[name]}
  end
  for _, name in ipairs(check.sorted_keys(tensors)) do
    if not state[name] and not passed_over[name:match("^(.*)%.")] then
      check.fail("load_state: this %s has no state named %s", self.name, name)
    end
  end
  in_place.load_together(copies)
end

check.methods(Optimizer, "an optimiser")

---@param self tide.Optimizer
---@param group any
---@param options table the optimiser's, which fill in what the group leaves out
---@param taken table<string, boolean> the names given so far
local function add_group(self, group, options, taken)
  local name = self.name
  check.that(type(group) == "table", name, "each group", "a table", group)
  local rule = check.choice(name, "rule", group.rule or name, rules)
  local types = util.merged(rule.options, {parameters = "table", rule = "string"})
  types.clip = nil -- it is over all groups
  check.options(types)(name, group)
  local parameters = group.parameters
  check.that(type(parameters) == "table", name, "parameters", "a list of tensors", parameters)
  check.list(name, "parameters", parameters)
  for i, parameter in ipairs(parameters) do
    local node = autograd.node_of(parameter)
    local marked = native.is_tensor(parameter) and autograd.peek(parameter).parameter
    local argument, key = "parameter " .. i, parameter_names.of(parameters, i)
    check.that(node and node.leaf or marked, name, argument, "a tensor that was given requires_grad", parameter)
    check.that(parameter:is_contiguous(), name, argument, "contiguous", parameter)
    check.that(not self.names[parameter], name, argument, "listed only once", parameter)
    while taken[key] do
      key = key .. "'"
    end
    self.parameters[#self.parameters + 1], self.names[parameter], taken[key] = parameter, key, true
  end
  check.that(not group.lr or self.rate > 0, name, "lr", "above 0 when a group has its own", self.rate)
  local added = {
    parameters = table.move(parameters, 1, #parameters, 1, {}), rule = rule,
    lr_scale = group.lr and check.number(name, "lr", group.lr, 0) / self.rate or 1,
  }
  added.settings, added.slot_names = rule.settings(util.merged(options, group), parameters)
  table.insert(self.groups, added)
end

---@param name string the rule of the groups that name none
---@param parameters any a list of tensors, or of groups
---@param options? table
---@return tide.Optimizer
return function(name, parameters, options)
  options = check.options(rules[name].options)(name, options)
  local self = setmetatable({
    name = name,
    rate = check.number(name, "lr", options.lr or 1e-3, 0),
    max_norm = check.number(name, "clip", options.clip or 0, 0),
    parameters = {}, groups = {}, names = {}, slots = {}, verdict = false, ranks = false,
  }, Optimizer)
  check.that(type(parameters) == "table", name, "parameters", "a list of tensors", parameters)
  if parameters.named_parameters then
    check.fail("%s: parameters must be a list of tensors, got a module; pass model:parameters()", name)
  end
  local grouped, taken = type(parameters[1]) == "table", {}
  if grouped then
    check.list(name, "groups", parameters)
  end
  for _, group in ipairs(grouped and parameters or {{parameters = parameters}}) do
    add_group(self, group, options, taken)
  end
  if not self.parameters[1] then
    check.fail("%s: parameters must hold one or more tensors, got none", name)
  end
  return self
end
