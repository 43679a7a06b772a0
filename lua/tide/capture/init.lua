-- tide.capture: replays a function's GPU work as one CUDA graph.
local autograd = require "tide.autograd"
local check = require "tide.check"
local native = require "tide.native"
local observe = require "tide.observe"
local util = require "tide.util"
local variables = require "tide.capture.variables"
local watch = require "tide.watch"

local kernels, pack = native.kernels, util.pack

-- The first capture loads these, to keep them out of start-up.
local plan ---@module "tide.plan"
local new_program ---@module "tide.plan.tracer"

local MAX_VARIANTS = 32 -- the one that has been unused for longest is dropped
local MAX_DEPTH = 16
local CALLS_PER_REPLACEMENT = 100 -- of a graph whose variables have changed, as recording costs more than a call
local CALLS_BEFORE_WARNING = 20

local warned = {} -- by the variable's name

---@class tide.Variant
---@field signature string
---@field watched tide.Watched[]
---@field variables? tide.Variables nil if it can serve no other call
---@field uses_gpu boolean
---@field arguments table kept, since the signature names objects by address
---@field plan? tide.Plan which is replayed as a graph

---Copies plain tables, in a fixed order, with each other value put through `change`.
---@param value any
---@param change fun(value: any, path: string|integer): any
---@param path string|integer
---@param depth integer
---@return any
local function map(value, change, path, depth)
  if type(value) ~= "table" or getmetatable(value) then
    return change(value, path)
  elseif depth > MAX_DEPTH then
    check.fail("capture: arguments and results may be nested at most %d tables deep", MAX_DEPTH)
  end
  local keys, copy = {}, {}
  for key in pairs(value) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    return type(a) .. tostring(a) < type(b) .. tostring(b)
  end)
  for _, key in ipairs(keys) do
    copy[key] = map(value[key], change, ("%s[%q]"):format(path, tostring(key)), depth + 1)
  end
  return copy
end

---As `map`, for a call's arguments or results. Every replay comes here, so it sorts and formats nothing.
---@param values table with its length in `n`
---@param change fun(value: any, path: string|integer): any
---@return table
local function map_list(values, change)
  local copy = {n = values.n}
  for i = 1, values.n do
    copy[i] = map(values[i], change, i, 1)
  end
  return copy
end

---@param value any
---@return any # a copy, if it is a tensor
local function fresh(value)
  return native.is_tensor(value) and kernels.clone(value) or value
end

---@param arguments table
---@return string signature
---@return tide.Tensor[] tensors
local function describe(arguments)
  local modes = (autograd.enabled() and "tracked" or "") .. (native.deterministic() and "deterministic" or "")
  if arguments.n == 0 then
    return modes, {}
  end
  local words, tensors = {modes}, {}
  map_list(arguments, function(value, path)
    local kind = type(value)
    if native.is_tensor(value) then
      if autograd.tracks(value) then
        check.fail("capture: an argument requires a gradient, but arguments are copied in; use it from outside instead")
      end
      tensors[#tensors + 1] = value
      value = value:dtype() .. value:device() .. check.shape_text(value:shape())
    elseif kind == "number" then
      value = ("%a"):format(value)
    elseif kind == "string" or kind == "boolean" then
      value = ("%q"):format(tostring(value))
    else
      value = ("%p"):format(value)
    end
    words[#words + 1] = path .. kind .. value
  end)
  return table.concat(words, " "), tensors
end

---A rehearsal may itself have set things up, such as the gradients, so for it the state that it left counts too.
---@param variant tide.Variant
---@return boolean
local function still_holds(variant)
  for _, entry in ipairs(variant.watched) do
    local now = entry.holder[entry.key]
    if entry.was_read and now ~= entry.before and (variant.plan or now ~= entry.after) then
      return false
    end
  end
  return true
end

---@param watched tide.Watched[]
---@param moment "before"|"after"
local function set_watched(watched, moment)
  for _, entry in ipairs(watched) do
    entry.holder[entry.key] = entry[moment]
  end
end

---@param problem any
local function raise(problem)
  if type(problem) == "string" and problem:find("attempt to yield across") then
    check.fail("capture: a captured function cannot yield")
  end
  error(problem, 0)
end

---@class tide.Captured
---@field fn function
---@field fuses boolean
---@field warm? boolean
---@field arena tide.Arena
---@field variants tide.Variant[] most recently used first
---@field calls integer
---@field replaces_from integer the first call that may record a graph in place of one whose variables have changed
---@field changed? string the variable that last kept a variant from being used
---@field changing integer how many calls in a row have met a changed variable

---@param self tide.Captured
---@param signature string
---@return tide.Variant? # taken out of the list
local function take_variant(self, signature)
  for round = 1, 2 do -- those with a graph first
    for i, variant in ipairs(self.variants) do
      if (variant.plan ~= nil) == (round == 1) and variant.signature == signature and still_holds(variant) then
        local changed = variables.changed(variant.variables)
        if not changed then
          return table.remove(self.variants, i)
        end
        self.changed = changed
      end
    end
  end
end

---Drops the variants whose variables have changed, but for the latest, as a flag may soon change back.
---@param self tide.Captured
---@param signature string
---@param graphs boolean whether those with a graph, or those without
---@return boolean # false if it is too soon to drop another graph
local function make_room(self, signature, graphs)
  local outdated = {}
  for i, variant in ipairs(self.variants) do
    local alike = (variant.plan ~= nil) == graphs and variant.signature == signature
    outdated[#outdated + 1] = alike and variables.changed(variant.variables) and i or nil
  end
  if graphs and outdated[2] then
    if self.calls < self.replaces_from then
      return false
    end
    self.replaces_from = self.calls + CALLS_PER_REPLACEMENT
  end
  for i = #outdated, 2, -1 do
    table.remove(self.variants, outdated[i])
  end
  return true
end

---Runs the function's Lua. No tensor of the call is left on the stack, where it would seem to be wanted afterwards.
---@param self tide.Captured
---@param program tide.Program gets the steps and the results
---@param arguments table
---@return boolean # whether it used the GPU
local function trace(self, program, arguments)
  local count = 0
  local copies = map_list(arguments, function(value)
    count = count + (native.is_tensor(value) and 1 or 0)
    return native.is_tensor(value) and program:input(value, count) or value
  end)
  return (program:trace(function()
    program.results = map_list(pack(self.fn(unpack(copies, 1, copies.n))), function(value)
      return native.is_tensor(value) and program:output(value) or value
    end)
  end))
end

---Traces, plans and runs the function. If it raises, what it did before that still runs.
---@param self tide.Captured
---@param variant table gets what was watched, and the plan if that is to be replayed
---@param arguments table
---@param tensors tide.Tensor[]
---@param as_graph boolean
---@return table results
local function run_planned(self, variant, arguments, tensors, as_graph)
  local device = plan.on_cpu and native.default_device() or "cuda"
  local program = new_program {
    device = device, fuses = self.fuses,
    gpu_only = as_graph and device == "cuda", located = observe.is_running(),
  }
  local watched, traced, outcome = watch.during(function()
    return (trace(self, program, arguments))
  end)
  program:finish()
  local ran, results = pcall(function()
    return plan.run(plan.make(program), self.arena, tensors, as_graph and traced)
  end)
  set_watched(watched, ran and "after" or "before")
  if not (traced and ran) then
    raise(traced and results or outcome)
  end
  local is_settled = self.warm and outcome and not program.uses_host
  for _, entry in ipairs(watched) do
    is_settled = is_settled and entry.before == entry.after
  end
  variant.watched, variant.uses_gpu = watched, outcome or device == "cpu"
  variant.plan = (as_graph or is_settled) and program or nil
  return results
end

---@param self tide.Captured
---@param variant tide.Variant
---@param arguments table
---@return table results
local function run_plain(self, variant, arguments)
  local copies, results = map_list(arguments, fresh), {}
  local watched, ok, outcome = watch.during(native.rehearse, function()
    results = pack(self.fn(unpack(copies, 1, copies.n)))
  end)
  if not ok then
    raise(outcome)
  end
  variant.watched, variant.uses_gpu = watched, outcome
  return results
end

---Runs the function's Lua, and makes a graph if it has been rehearsed.
---@param self tide.Captured
---@param rehearsed? tide.Variant
---@param signature string
---@param arguments table
---@param tensors tide.Tensor[]
---@return tide.Variant
---@return table results
local function run_lua(self, rehearsed, signature, arguments, tensors)
  local variant = {signature = signature, arguments = map_list(arguments, function(value)
    return not native.is_tensor(value) and value
  end)}
  local on_cpu = rehearsed and not rehearsed.uses_gpu
  local found = not on_cpu and variables.find(self.fn, variant.arguments)
  local as_graph = rehearsed ~= nil and not on_cpu and make_room(self, signature, true)
  if not as_graph then
    make_room(self, signature, false)
  end
  -- Planning every call would cost more than it saves, but other kernels would give other bits.
  local is_plain = on_cpu or not as_graph and self.changing >= CALLS_BEFORE_WARNING and not native.deterministic()
  local results = is_plain and run_plain(self, variant, arguments)
    or run_planned(self, variant, arguments, tensors, as_graph)
  variant.variables = not variant.uses_gpu and {} or found and found() or nil
  local changed = variant.variables and variables.changed(variant.variables)
  if changed then -- by the function itself, as no replay would
    self.changed, variant.variables = changed, nil
  end
  return variant, results
end

---@param self tide.Captured
---@param arguments table
---@return table results
local function call(self, arguments)
  local signature, tensors = describe(arguments)
  if observe.captures == "unplanned" then
    return pack(self.fn(unpack(map_list(arguments, fresh), 1, arguments.n)))
  elseif observe.captures == "planned" then
    return run_planned(self, {}, arguments, tensors, false)
  end
  self.calls, self.changed = self.calls + 1, nil
  local variant, results = take_variant(self, signature), nil
  if not (variant and variant.plan) then
    variant, results = run_lua(self, variant, signature, arguments, tensors)
  end
  if variant.variables then
    table.insert(self.variants, 1, variant)
    self.variants[MAX_VARIANTS + 1] = nil
  end
  self.changing = not variant.plan and self.changed and self.changing + 1 or 0
  if self.changing == CALLS_BEFORE_WARNING and not warned[self.changed] then
    warned[self.changed] = true
    io.stderr:write(("tide: capture: '%s' keeps changing, so the function runs op by op; to replay it as a graph, "
      .. "keep what changes in a tensor\n"):format(self.changed))
  end
  if not results then
    results = plan.run(variant.plan, self.arena, tensors, true)
    set_watched(variant.watched, "after")
  end
  return results
end

local check_options = check.options "capture"

---Wraps a function so that its GPU work is planned: ops are fused, unless `fuse` is false, and memory is shared. For
---each signature, the first call runs a plan, the second records one as a graph, and later ones replay that. Tensor
---arguments are copied in, and results are fresh and carry no gradient. Work that is all on the CPU is simply called.
---When a Lua variable that it reads has changed, it starts again from the first call; docs/api.md lists what a replay
---sees.
---
---Example:
---    local model = tide.nn.Linear(4, 3)
---    local optimizer = tide.optim.SGD(model:parameters(), {lr = 0.1})
---    local step = tide.capture(function(x, targets)
---      optimizer:zero_grad()
---      local loss = tide.cross_entropy(model(x), targets)
---      loss:backward()
---      optimizer:step()
---      return loss
---    end)
---    for _ = 1, 3 do print(step(tide.randn {8, 4}, tide.randint(0, 3, {8})):item()) end
---@generic F: function
---@param fn F
---@param options? {fuse: boolean?, warm: boolean?} `warm` says that fn has nothing left to set up, such as a table that
---it makes on first use; then its Lua need not run in the second call
---@return F
local function capture(fn, options)
  check.callable("capture", "fn", fn)
  options = check_options("capture", options)
  plan, new_program = require "tide.plan", require "tide.plan.tracer"
  local self = {
    fn = fn, fuses = options.fuse ~= false, warm = options.warm, arena = {}, variants = {}, calls = 0,
    replaces_from = 0, changing = 0,
  }
  return function(...)
    if native.inside_capture() then
      return fn(...)
    end
    local results = map_list(call(self, pack(...)), fresh)
    return unpack(results, 1, results.n)
  end
end

return capture
