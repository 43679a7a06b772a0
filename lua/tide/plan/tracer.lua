-- Runs a function's Lua with each op checking its arguments and giving results that have no memory, and lists the ops
-- as steps. On the CPU, where planning only serves tests, the ops do run, and what they wrote is then put back.
local dtypes = require "tide.dtypes"
local expansions = require "tide.plan.expansions"
local formulas = require "tide.plan.formulas"
local native = require "tide.native"
local observe = require "tide.observe"
local util = require "tide.util"
local views = require "tide.plan.views"

local kernels, is_tensor, pack = native.kernels, native.is_tensor, util.pack

---A call of an op, or later of a group's kernel.
---@class tide.Step
---@field name string
---@field op? function
---@field arguments table with views for tensors, and its length in `n`
---@field reads tide.Storage[]
---@field writes tide.Storage[]
---@field allocations any[] in order: the storages of its results, and the bytes of its temporaries
---@field formula? tide.Formula what it computes, if it can join a group
---@field members? tide.Member[] of a group
---@field cast? tide.Step of a group: the `quantize` in whose kernel it runs
---@field product? tide.Product of which a group is the epilogue
---@field within? tide.Step the op whose expansion it is part of
---@field results? tide.View[] that an op gave
---@field call? table the same for the steps of all the results of one op
---@field overwrites? tide.Access what it writes without reading, if it has no formula
---@field is_incidental? boolean nobody asked for it: it serves an expansion, or guards a gradient against writes
---@field has_effects? boolean it runs even if nothing reads what it writes
---@field is_barrier? boolean nothing moves past it
---@field is_cold? boolean it may need a kernel that is not loaded
---@field deterministic boolean
---@field place? string
---@field backward? string
---@field [string] any what the passes note

---A step that has a formula.
---@class tide.Member: tide.Step
---@field formula tide.Formula

---@class tide.Program
---@field device tide.Device
---@field steps tide.Step[]
---@field storages tide.Storage[]
---@field inputs table<integer, tide.View> by the number of the tensor argument
---@field results table with views for tensors
---@field fuses boolean
---@field kernels tide.Kernels which add to the trace, for use inside the observer
---@field package known table<number, tide.Storage>
---@field package originals table<tide.Storage, tide.Tensor> on the CPU, the values of what was there before
---@field prepared table<string, any> what expansions have made, and later ones may use
---@field has_foreign? boolean another library lent a storage, which may overlap any other that lasts
---@field uses_host? boolean an op was given a tensor of the other device
---@field package outer? function the observer that the trace has displaced
---@field package gpu_only boolean
---@field located boolean whether steps get their lines
local Program = {}
Program.__index = Program

---@param fn function
---@param ... any
---@return any ... the results of fn, whose ops really run
function Program:untraced(fn, ...)
  native.tracing(nil, self.gpu_only)
  return util.finally(function() native.tracing(self.device, self.gpu_only) end, pcall(fn, ...))
end

---@param storage tide.Storage
---@return tide.Tensor
local function bytes_of(storage)
  return native.borrow(storage.root, 0, storage.bytes)
end

---@param x tide.Tensor
---@return tide.Storage
---@return integer? allocation if it is new, which of its op's it is
function Program:storage(x)
  local address, bytes, allocation, foreign = native.storage_of(x)
  if self.known[address] then
    return self.known[address]
  end
  local storage = {
    number = #self.storages + 1, address = address, bytes = bytes, root = native.alias(x), traced = allocation > 0,
    lasts = allocation == 0, foreign = foreign, dtype = native.dtype(x),
  }
  self.known[address], self.storages[storage.number] = storage, storage
  if self.device == "cpu" and storage.lasts then
    self.originals[storage] = self:untraced(kernels.clone, bytes_of(storage))
  end
  return storage, allocation
end

---@param x tide.Tensor
---@return tide.View
function Program:view(x)
  return views.new(self:storage(x), native.dtype(x), native.offset(x), native.shape(x), native.strides(x))
end

---@param dtype tide.Dtype
---@param count integer
---@return tide.Access # to all of a new storage, for a value that a pass adds
function Program:temporary(dtype, count)
  local storage = {number = #self.storages + 1, bytes = count * dtypes.bytes[dtype], traced = true, lasts = false}
  self.storages[storage.number] = storage
  return views.access(views.new(storage, dtype, 0, {count}, {1}), {count})
end

---@param step tide.Step
---@param of_results tide.Formula[] if the op has any, it becomes a step for each
function Program:append(step, of_results)
  for _, storage in ipairs(step.reads) do
    step.is_foreign = step.is_foreign or storage.foreign
  end
  self.has_foreign = self.has_foreign or step.is_foreign
  step.is_barrier = step.is_barrier or step.is_foreign
  step.has_effects = step.has_effects or step.is_barrier
  local steps = {step}
  for i, formula in ipairs(not step.is_barrier and of_results or {}) do
    steps[i] = formula and formulas.step(step, formula) or step
    steps[i].call = of_results[2] and of_results
  end
  for _, new in ipairs(steps) do
    for _, storage in ipairs(new.writes) do
      storage.writer = new
      for _, formula in ipairs(storage.substitutes or {}) do
        formula.needs_kernel = true -- the op would have to run before this write
      end
    end
    self.steps[#self.steps + 1] = new
  end
end

---Values that come from the host are put on the device at once, and each call starts from a copy of them.
---@param ... any a function and its arguments
---@return any ...
function Program:call_on_host(...)
  local results = pack(self:untraced(...))
  if is_tensor(results[1]) and native.device(results[1]) == self.device then
    return self:call("clone", kernels.clone, results[1])
  end
  return unpack(results, 1, results.n)
end

---The observer.
---@param name string
---@param op function
---@param ... any
---@return any ... the op's results
function Program:call(name, op, ...)
  local given, tensors, counts = pack(...), {}, {}
  if name == "from_table" then
    return self:call_on_host(op, ...)
  end
  views.replace(given, is_tensor, function(x)
    tensors[#tensors + 1], counts[#tensors + 1] = x, native.write_count(x)
  end)
  if tensors[1] and native.device(tensors[1]) ~= self.device then
    self.uses_host = true
    if self.outer then
      return self:call_on_host(self.outer, name, op, ...)
    end
    return self:call_on_host(op, ...)
  end
  local step = {name = name, op = op, reads = {}, writes = {}, is_incidental = name == "clone_gradient"}
  for i, x in ipairs(tensors) do
    step.reads[i] = self:storage(x)
  end
  native.take_log() -- of an op that failed
  local results, made = pack(op(...)), {}
  step.allocations, step.has_effects, step.is_barrier, step.is_cold = native.take_log()
  for i, x in ipairs(tensors) do
    step.writes[#step.writes + 1] = native.write_count(x) ~= counts[i] and step.reads[i] or nil
  end
  for i = 1, results.n do
    if is_tensor(results[i]) and native.device(results[i]) == self.device then
      local storage, allocation = self:storage(results[i])
      if allocation then
        step.allocations[allocation], step.writes[#step.writes + 1] = storage --[[@as any]], storage
      end
      made[i] = step.writes[1] and self:view(results[i])
    end
  end
  -- An op that is given no tensors, and gives none, waits for something.
  step.is_barrier = step.is_barrier or results.n == 0 and not tensors[1] and type(given[1]) ~= "table"
  if name == "empty" or not (step.writes[1] or step.has_effects or step.is_barrier) then
    return unpack(results, 1, results.n)
  end
  step.arguments, step.results = views.replace(given, is_tensor, function(x) return self:view(x) end), made
  step.deterministic = native.deterministic()
  if self.located then
    step.place, step.backward = observe.origin()
  end
  local expand, define = self.fuses and expansions[name], self.fuses and formulas.of[name]
  local count = #self.steps
  local expanded = expand and expand(self, results, ...)
  for i = count + 1, #self.steps do
    local written = self.steps[i].writes[1]
    self.steps[i].within = step
    self.steps[i].is_incidental = written ~= step.writes[1] and not (made[1] and written == made[1].storage)
  end
  for i = 2, type(expanded) == "table" and expanded.is_substitute and #step.reads or 0 do
    step.reads[i].substitutes = step.reads[i].substitutes or {}
    table.insert(step.reads[i].substitutes, expanded)
  end
  if expanded ~= true then
    step.has_effects = step.has_effects and not expanded -- an expansion checks what the op would
    self:append(step, expanded and {expanded} or define and {define(made[1], unpack(step.arguments, 1, given.n))} or {})
  end
  return unpack(results, 1, results.n)
end

---For an expansion: adds a call that is itself neither expanded nor fused.
---@param name string
---@param ... any
---@return any ...
function Program:as_it_is(name, ...)
  self.fuses = false
  return util.finally(function() self.fuses = true end, pcall(self.call, self, name, kernels[name], ...))
end

---Finds the storages that Lua can still reach, and leaves all that were traced without memory.
function Program:finish()
  for storage, original in pairs(self.originals) do
    if storage.writer then
      kernels.copy(original, bytes_of(storage))
    end
  end
  self.prepared = {}
  if self.storages[1] then
    collectgarbage()
  end
  for _, storage in ipairs(self.storages) do
    storage.lasts = not storage.traced or native.vacate(storage.root)
  end
  self.known, self.originals = {}, {}
end

---For a pass: traces more ops, on tensors that stand for views. It leaves `steps` as they are.
---@param like tide.Step gives them its line and its mode
---@param fn function is given the other arguments
---@param ... any
---@return tide.Step[]? # nil if an op refuses its arguments
---@return any ... the results, with views for tensors; or the refusal
function Program:trace_more(like, fn, ...)
  local steps, located, first, given = self.steps, self.located, #self.storages + 1, pack(...)
  local outer, deterministic, stand_ins, writers = native.observe(nil), native.deterministic(), {}, {}
  ---@param view tide.View
  ---@return tide.Tensor
  local function tensor(view)
    local storage = view.storage
    if not stand_ins[storage] then
      stand_ins[storage], writers[storage] = kernels.empty({storage.bytes}, "u8", self.device), storage.writer
      self.known[native.storage_of(stand_ins[storage])] = storage
      local _ = self.device == "cpu" and kernels.copy(0, stand_ins[storage]) -- where the ops do run
    end
    return native.view(stand_ins[storage], dtypes.traits[view.dtype].code, view.offset, view.shape, view.strides)
  end
  self.steps, self.located = {}, false
  native.deterministic(like.deterministic)
  native.tracing(self.device)
  local outcome = pack(pcall(function() return fn(unpack(views.replace(given, views.is, tensor), 1, given.n)) end))
  outcome = views.replace(outcome, is_tensor, function(x) return self:view(x) end)
  native.tracing()
  native.observe(outer)
  native.deterministic(deterministic)
  native.settle_kernels(false)
  for storage in pairs(stand_ins) do
    storage.writer = writers[storage]
  end
  for number = first, #self.storages do
    native.vacate(self.storages[number].root)
  end
  for _, step in ipairs(self.steps) do
    step.place, step.backward = like.place, like.backward
  end
  outcome[1] = outcome[1] and self.steps or nil
  self.steps, self.located, self.known = steps, located, {}
  return unpack(outcome, 1, outcome.n)
end

---For a pass.
---@param changes table<tide.Step, tide.Step[]> what takes the place of each
function Program:replace(changes)
  local steps = {}
  for _, step in ipairs(self.steps) do
    for _, new in ipairs(changes[step] or {step}) do
      steps[#steps + 1] = new
      for _, storage in ipairs(new.writes) do
        storage.writer = new
      end
    end
  end
  self.steps = steps
end

---It also gives each step its `position`, and its `epoch`: how many barriers there are up to it.
---@return table<tide.Storage, tide.Step[]> # the steps that read or write each, in order
function Program:users()
  local users, epoch = {}, 0
  for position, step in ipairs(self.steps) do
    epoch = epoch + (step.is_barrier and 1 or 0)
    step.position, step.epoch = position, epoch
    for i = 1, #step.reads + #step.writes do
      local storage = step.reads[i] or step.writes[i - #step.reads]
      local own = users[storage] or {}
      users[storage], own[#own + 1] = own, own[#own] ~= step and step or nil
    end
  end
  return users
end

---Calls a function under the rules of capture. It must be followed by `finish`, even if it raises.
---@param fn function
---@return boolean # whether it used the GPU
function Program:trace(fn)
  -- Autograd adds in place to a gradient that nothing else holds, and compiled Lua may keep a tensor for a constant. So
  -- with the collector or the compiler running, one function could give different programs.
  ---@diagnostic disable-next-line: param-type-mismatch
  local collects, compiles = collectgarbage("isrunning"), jit.status()
  collectgarbage("stop")
  jit.off()
  self.outer, observe.trace = native.observe(function(...) return self:call(...) end), self
  native.tracing(self.device, self.gpu_only)
  return util.finally(function()
    observe.trace = nil
    native.tracing()
    native.observe(self.outer)
    native.settle_kernels(false)
    if compiles then
      jit.on()
    end
    if collects then
      collectgarbage("restart")
    end
  end, pcall(native.rehearse, fn))
end

---@param x tide.Tensor an argument
---@param number integer
---@return tide.Tensor # the function's own copy
function Program:input(x, number)
  if native.device(x) ~= self.device then
    return kernels.clone(x)
  end
  local outer = native.observe(nil)
  native.tracing(self.device)
  local copy = util.finally(function()
    native.tracing()
    native.observe(outer)
  end, pcall(kernels.clone, x))
  self.inputs[number] = self:view(copy)
  self.inputs[number].storage.is_input = true
  return copy
end

---@param x tide.Tensor a result
---@return tide.View|tide.Tensor
function Program:output(x)
  if native.device(x) ~= self.device then
    return x
  end
  self:storage(x).returned = true
  return self:view(x)
end

---@param options {device: tide.Device, fuses: boolean, gpu_only: boolean, located: boolean}
---@return tide.Program
return function(options)
  local lists = {steps = {}, storages = {}, inputs = {}, results = {}, known = {}, originals = {}, prepared = {}}
  local program = setmetatable(util.merged(options, lists), Program)
  program.kernels = setmetatable({}, {__index = function(_, name)
    return function(...) return program:call(name, kernels[name], ...) end
  end})
  return program
end
