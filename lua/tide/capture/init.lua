-- tide.capture: replays a function's GPU work as one CUDA graph.
local autograd = require "tide.autograd"
local check = require "tide.check"
local native = require "tide.native"
local util = require "tide.util"
local variables = require "tide.capture.variables"
local watch = require "tide.watch"

local kernels, pack = native.kernels, util.pack

local MAX_VARIANTS = 32 -- a graph keeps its memory, so the one that has been unused for longest is dropped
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
---@field graph? userdata
---@field inputs? tide.Tensor[]
---@field results? table

---Copies plain tables, in a fixed order, with each other value put through `change`.
---@param value any
---@param change fun(value: any, path: string): any
---@param path string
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

---@param values table
---@param made? tide.Tensor[] gets the copies
---@return table # the same values, with a fresh copy of each tensor
local function with_fresh_tensors(values, made)
  return map(values, function(value)
    if not native.is_tensor(value) then
      return value
    end
    local copy = kernels.clone(value)
    table.insert(made or {}, copy)
    return copy
  end, "", 0)
end

---@param arguments table
---@return string signature
---@return tide.Tensor[] tensors
local function describe(arguments)
  local words, tensors = {tostring(autograd.enabled()), tostring(native.deterministic())}, {}
  map(arguments, function(value, path)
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
  end, "", 0)
  return table.concat(words, " "), tensors
end

---A rehearsal may itself have set things up, such as the gradients, so for it the state that it left counts too.
---@param variant tide.Variant
---@return boolean
local function still_holds(variant)
  for _, entry in ipairs(variant.watched) do
    local now = entry.holder[entry.key]
    if entry.was_read and now ~= entry.before and (variant.graph or now ~= entry.after) then
      return false
    end
  end
  return true
end

---@param variant tide.Variant
---@param run fun(fn: function): any native.rehearse or native.record
---@param fn function
---@param arguments table
---@return any outcome of `run`
---@return table results of `fn`
local function run_watched(variant, run, fn, arguments)
  local results
  local watched, ok, outcome = watch.during(run, function()
    results = pack(fn(unpack(arguments, 1, arguments.n)))
  end)
  if ok then
    variant.watched = watched
    return outcome, results
  end
  for _, entry in ipairs(run == native.record and watched or {}) do
    entry.holder[entry.key] = entry.before -- none of the recorded work has run
  end
  if type(outcome) == "string" and outcome:find("attempt to yield across") then
    check.fail("capture: a captured function cannot yield")
  end
  error(outcome, 0)
end

---@param variant tide.Variant
---@param tensors tide.Tensor[]
---@return table results
local function replay(variant, tensors)
  for i, tensor in ipairs(tensors) do
    kernels.copy(tensor, variant.inputs[i])
  end
  native.replay(variant.graph)
  for _, entry in ipairs(variant.watched) do
    entry.holder[entry.key] = entry.after
  end
  return variant.results
end

---@class tide.Captured
---@field fn function
---@field variants tide.Variant[] most recently used first
---@field calls integer
---@field replaces_from integer the first call that may record a graph in place of one whose variables have changed
---@field changed? string the variable that last kept a variant from being used
---@field changing integer how many calls in a row have met a changed variable

---@param self tide.Captured
---@param signature string
---@return tide.Variant? # taken out of the list
local function take_variant(self, signature)
  for _, wants_graph in ipairs {true, false} do
    for i, variant in ipairs(self.variants) do
      if (variant.graph ~= nil) == wants_graph and variant.signature == signature and still_holds(variant) then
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
    local alike = (variant.graph ~= nil) == graphs and variant.signature == signature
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

---Runs the function's Lua: to record it if it has been rehearsed, and else op by op.
---@param self tide.Captured
---@param rehearsed? tide.Variant
---@param signature string
---@param arguments table
---@return tide.Variant
---@return table? results unless it was recorded
local function run_lua(self, rehearsed, signature, arguments)
  local variant = {signature = signature, uses_gpu = true, arguments = map(arguments, function(value)
    return not native.is_tensor(value) and value
  end, "", 0)}
  local on_cpu, results = rehearsed and not rehearsed.uses_gpu, nil
  local found = not on_cpu and variables.find(self.fn, variant.arguments)
  if rehearsed and not on_cpu and make_room(self, signature, true) then
    variant.inputs = {}
    local inputs = with_fresh_tensors(arguments, variant.inputs)
    variant.graph, variant.results = run_watched(variant, native.record, self.fn, inputs)
  else
    make_room(self, signature, false)
    variant.uses_gpu, results = run_watched(variant, native.rehearse, self.fn, with_fresh_tensors(arguments))
  end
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
  if watch.eager then
    return pack(self.fn(unpack(with_fresh_tensors(arguments), 1, arguments.n)))
  end
  self.calls, self.changed = self.calls + 1, nil
  local variant, results = take_variant(self, signature), nil
  if not (variant and variant.graph) then
    variant, results = run_lua(self, variant, signature, arguments)
  end
  if variant.variables then
    table.insert(self.variants, 1, variant)
    self.variants[MAX_VARIANTS + 1] = nil
  end
  self.changing = results and self.changed and self.changing + 1 or 0
  if self.changing == CALLS_BEFORE_WARNING and not warned[self.changed] then
    warned[self.changed] = true
    io.stderr:write(("tide: capture: '%s' keeps changing, so the function runs op by op; to replay it as a graph, "
      .. "keep what changes in a tensor\n"):format(self.changed))
  end
  return results or replay(variant, tensors)
end

---Wraps a function so that, for each signature, the first call runs it, the second records it, and later ones replay
---the record. Tensor arguments are copied in, and results are fresh and carry no gradient. Work that is all on the CPU
---is simply called. When a Lua variable that it reads has changed, it starts again from the first call; docs/api.md
---lists what a replay sees.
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
---@return F
local function capture(fn)
  check.callable("capture", "fn", fn)
  local self = {fn = fn, variants = {}, calls = 0, replaces_from = 0, changing = 0}
  return function(...)
    if native.inside_capture() then
      return fn(...)
    end
    local results = with_fresh_tensors(call(self, pack(...)))
    return unpack(results, 1, results.n)
  end
end

return capture
