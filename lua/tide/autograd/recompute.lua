-- tide.recompute: activation checkpointing. The graph is recorded as usual, but its nodes drop what they would save.
-- When backward first needs one of them, the function runs again, and each node takes what its twin in that run saved.
local autograd = require "tide.autograd"
local check = require "tide.check"
local native = require "tide.native"
local util = require "tide.util"

local is_tensor, write_count = native.is_tensor, native.write_count

---One run of a function. It sees every node that is recorded and every key that is drawn meanwhile.
---@class tide.Run
---@field first? tide.Run in a second run, the one that it repeats
---@field outer? tide.Run the second run that this first run lies inside
---@field steps table[] the facts of each node; in a second run, the nodes
---@field keys tide.Tensor[]
---@field fn? function
---@field arguments? table
---@field guards? table<tide.Tensor, integer> the write count of each tensor among the arguments
---@field finished? boolean
---@field twins? tide.Node[] the nodes of the second run
local Run = {}
Run.__index = Run

---@param what string
local function differs(what)
  check.fail("backward: a function given to recompute %s the second time; what it depends on, such as train or eval "
    .. "mode, must stay the same until backward", what)
end

---@param node tide.Node
---@param inputs any[]
---@param count integer
---@return {name: string?, writes: integer, saved: table} # enough to tell whether another node repeats this one
local function facts_of(node, inputs, count)
  local writes, saved = 0, {}
  for i = 1, count do
    writes = writes + (is_tensor(inputs[i]) and write_count(inputs[i]) or 0)
  end
  for key, value in next, node.saved or native.no_record do
    if is_tensor(value) then
      writes, saved[key] = writes + write_count(value), value:dtype() .. check.shape_text(value:shape())
    elseif type(value) == "number" and value == value then
      saved[key] = value
    end
  end
  return {name = node.name, writes = writes, saved = saved}
end

---@param facts table
---@param expected table?
local function compare(facts, expected)
  local same = expected and facts.name == expected.name
  for key, value in pairs(expected and expected.saved or native.no_record) do
    same = same and facts.saved[key] == value
  end
  if not (same and expected) then
    differs("ran other ops")
  elseif facts.writes ~= expected.writes then
    check.fail("backward: a tensor given to %s inside recompute has since been changed in place", facts.name or "an op")
  end
end

---@param node tide.Node
---@param inputs any[]
---@param count integer
function Run:note(node, inputs, count)
  local facts, second = facts_of(node, inputs, count), self.first and self or self.outer
  if second then
    table.insert(second.steps, node)
    compare(facts, second.first.steps[#second.steps])
  end
  if not self.first then
    table.insert(self.steps, facts)
    if node.saved then
      node.saved, node.run, node.place_in_run = nil, self, #self.steps
    end
  end
end

---A second run gets the keys of the first, and so leaves every generator alone.
---@param draw fun(generator: tide.Generator, device: tide.Device): tide.Tensor
---@param generator tide.Generator
---@param device tide.Device
---@return tide.Tensor
function Run:key(draw, generator, device)
  local key
  if self.first then
    key = self.first.keys[#self.keys + 1] or differs("drew more random numbers")
  else
    key = self.outer and self.outer:key(draw, generator, device) or draw(generator, device)
  end
  table.insert(self.keys, key)
  return key
end

---@param before tide.Run?
---@param ok boolean
---@param ... any
---@return any ...
local function leave(before, ok, ...)
  autograd.run = before
  if ok then
    return ...
  elseif type((...)) == "string" and (...):find("attempt to yield across") then
    check.fail("recompute: fn cannot yield")
  end
  error((...), 0)
end

---@param fn any
---@param ... any
---@return any ... fn's results
function Run:call(fn, ...)
  local before = autograd.run
  autograd.run = self
  return leave(before, native.pcall_without_yield(fn, ...))
end

---@param when string
function Run:check_arguments(when)
  for tensor, writes in pairs(self.guards) do
    if write_count(tensor) ~= writes then
      check.fail("recompute: an argument of recompute's fn, %s, was changed in place %s", native.describe(tensor), when)
    end
  end
end

---Gives a node back what it dropped.
---@param node tide.Node
function Run:restore(node)
  if not self.finished then
    check.fail("backward: cannot pass through a function given to recompute until it has returned")
  elseif not self.twins then
    self:check_arguments("before backward")
    local second = setmetatable({first = self, steps = {}, keys = {}}, Run)
    autograd.with_mode(true, second.call, second, self.fn, unpack(self.arguments, 1, self.arguments.n))
    if #second.steps < #self.steps or #second.keys < #self.keys then
      differs("ran fewer ops")
    end
    self.twins, self.fn, self.arguments, self.guards = second.steps, nil, nil, nil
  end
  local twin = self.twins[node.place_in_run]
  if twin.run then
    twin.run:restore(twin)
  end
  node.saved, node.run = twin.saved, nil
end

---Copies plain tables, which the caller may change before backward, and notes the tensors in them.
---@param value any
---@param guards table<tide.Tensor, integer>
---@param copies table<table, table>
---@return any
local function kept(value, guards, copies)
  if is_tensor(value) then
    guards[value] = write_count(value)
  elseif type(value) == "table" and not getmetatable(value) and not copies[value] then
    copies[value] = {}
    for key, member in pairs(value) do
      copies[value][key] = kept(member, guards, copies)
    end
  end
  return copies[value] or value
end

---@param run tide.Run
---@param ... any
---@return any ...
local function finish(run, ...)
  run:check_arguments("by fn")
  run.finished, run.outer = true, nil
  return ...
end

---Calls `fn(...)` and returns its results, but keeps only the arguments for backward, which calls fn again. That trades
---one more forward pass for the memory of fn's activations. Gradients are those of a plain call, also for parameters
---that are not arguments. The second call gets the same random numbers, and advances no generator. Calls may nest.
---
---Both calls must do the same work. Backward raises an error if the second runs other ops, as after a change between
---train and eval mode, or if an argument or a tensor given to a recorded op has been changed in place. Any other
---effects of fn happen twice. It cannot yield.
---
---Example:
---    local layer = tide.nn.Linear(8, 8)
---    local y = tide.recompute(function(x) return layer(x):gelu():dropout(0.1) end, tide.randn {4, 8})
---    y:sum():backward()
---@param fn function|tide.Module
---@param ... any its arguments, of any type
---@return any ... its results
local function recompute(fn, ...)
  check.callable("recompute", "fn", fn)
  local outer = autograd.run
  if not autograd.enabled() or outer and not outer.first then -- an enclosing first run drops everything already
    return fn(...)
  end
  local run = setmetatable({outer = outer, steps = {}, keys = {}, fn = fn, guards = {}}, Run)
  run.arguments = kept(util.pack(...), run.guards, {})
  return finish(run, run:call(fn, ...))
end

return recompute
