-- Shows that the specs notice a wrong gradient. Each differentiable op is broken in turn, in three ways, and the specs
-- that use it run again until one fails. Arguments go to busted, in place of the kernels' and autograd's specs.
local autograd = require "tide.autograd"
local native = require "tide.native"
local tide = require "tide"

local FAULTS = {"no gradient", "zero", "scaled by 1.1"}
local FACTORS = {zero = 0, ["scaled by 1.1"] = 1.1}

local ops = {} -- each has its name, a call that the specs made, and the spec that caught each fault
local used, broken, fault -- the ops that a repeated spec has differentiated; the op to break, and how
local inside = false -- within an op, which may be made of others

local function spoil(result)
  local factor = FACTORS[fault]
  if factor then
    autograd.record(result, {backward = function(_, grad) return grad * factor end}, result)
  else
    autograd.record_of(result).node = nil
  end
end

local function is_float(x)
  return native.is_tensor(x) and x:dtype():find "f%d" ~= nil
end

-- The tensors among some values, and in the lists among them.
local function tensors_in(values)
  local found = {}
  for _, value in pairs(values) do
    for _, x in pairs(type(value) == "table" and value or {value}) do
      found[#found + 1] = native.is_tensor(x) and x or nil
    end
  end
  return found
end

-- The results that got their history from this call, rather than being an input that was passed through.
local function recorded(results, earlier)
  local found = {}
  for _, x in ipairs(tensors_in(results)) do
    local node = autograd.node_of(x)
    found[#found + 1] = node and not node.leaf and not earlier[node] and x or nil
  end
  return found
end

local function finish(op, earlier, ok, ...)
  inside = false
  if not ok then
    error((...), 0)
  end
  for _, result in ipairs(recorded({...}, earlier)) do
    used[op] = true
    if op == broken then
      spoil(op.name:find "_$" and autograd.peek(result).base or result) -- a write through a view is its base's history
    end
  end
  return ...
end

local function wrap(name, call)
  local op = {name = name, caught = {}}
  ops[#ops + 1] = op
  local function wrapper(...)
    if inside or not used or type((...)) == "function" then
      return call(...)
    end
    local earlier, inputs = {}, tensors_in {...}
    for _, x in ipairs(inputs) do
      earlier[autograd.node_of(x) or x] = true
    end
    op.called, inside = true, true
    op.sample = op.sample or inputs[1] and is_float(inputs[1]) and {n = select("#", ...), ...} or nil
    return finish(op, earlier, pcall(call, ...))
  end
  native.public_names[wrapper] = name
  return wrapper
end

local methods = getmetatable(tide).__tensor_methods
for name, call in pairs(tide) do
  if type(call) == "function" then
    local operator = name == "neg" and "__unm" or "__" .. name
    tide[name] = wrap(name, call)
    methods[name] = methods[name] and tide[name]
    if native.metatable[operator] == call then
      native.metatable[operator] = tide[name]
    end
  end
end

local function try_faults(spec)
  used = {}
  if not pcall(spec.run) then -- it cannot be repeated, so a failure would show nothing
    return
  end
  local candidates = used
  used = {}
  for op in pairs(candidates) do
    op.differentiable = true
    for _, kind in ipairs(FAULTS) do
      broken, fault = op, kind
      op.caught[kind] = op.caught[kind] or not pcall(spec.run) and spec.name
    end
  end
  broken = nil
end

-- For an op that no spec has differentiated: whether it could have been.
local function has_gradient(op)
  local arguments = op.sample or {n = 0}
  for i = 1, arguments.n do
    if is_float(arguments[i]) then
      arguments[i] = arguments[i]:detach():clone()
      arguments[i].requires_grad = true
      arguments[i] = arguments[i]:clone() -- not a leaf, so that it can be written
    end
  end
  used = {}
  pcall(tide[op.name], unpack(arguments, 1, arguments.n))
  return used[op]
end

local function report()
  table.sort(ops, function(a, b) return a.name < b.name end)
  local caught, missed = 0, 0
  for _, op in ipairs(ops) do
    if methods[op.name] and not op.called then
      missed = missed + 1
      print(("MISSED  %s: no spec calls it"):format(op.name))
    end
    for _, kind in ipairs((op.differentiable or has_gradient(op)) and FAULTS or {}) do
      local spec = op.caught[kind]
      caught, missed = caught + (spec and 1 or 0), missed + (spec and 0 or 1)
      print(("%-7s %s, %s%s"):format(spec and "caught" or "MISSED", op.name, kind, spec and ": " .. spec or ""))
    end
  end
  print(("%d faults caught, %d missed"):format(caught, missed))
  return missed == 0 and caught > 0
end

function package.preload.break_ops()
  require("busted").subscribe({"test", "end"}, function(spec, _, status)
    if status == "success" then
      try_faults(spec)
      used = nil
    end
    return nil, true
  end)
end

for _, argument in ipairs(arg[1] and {} or {"spec/kernels", "spec/lua/autograd_spec.lua"}) do
  table.insert(arg, argument)
end
table.insert(arg, "--helper=break_ops")
table.insert(arg, "--suppress-pending")
dofile "spec/run.lua"
os.exit(report() and 0 or 1, true)
