-- Watches every op that a function runs, and works out which Lua line each is for.
local autograd = require "tide.autograd"
local check = require "tide.check"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local util = require "tide.util"

local observe = {}

---@type "planned"|"unplanned"|nil how captured functions run meanwhile, in place of their graphs
observe.captures = nil

---@type tide.Step? the step of a plan that is running
observe.step = nil

---@type fun(plan: tide.Plan)? is given each plan that is made
observe.on_plan = nil

---@type tide.Program? the trace that is being made
observe.trace = nil

local ENGINE = debug.getinfo(engine.run, "S").source

local places = setmetatable({}, {__mode = "k"}) -- of the nodes that were recorded under observation
local observed ---@type function? the function that is being run

---@param frame debuginfo
---@return boolean # whether it is the user's code, or a model's, which says more than the line that called the model
local function is_telling(frame)
  local module = check.library_file(frame.source)
  return frame.currentline > 0 and (not module or module:find("^models/") ~= nil or module == "nn/block.lua")
end

---For an observer: where the running op comes from.
---@return string place such as "train.lua:12"; in a backward pass, that of the forward op where it is known
---@return string? backward the op whose backward pass this is
function observe.origin()
  local step, place, node = observe.step, nil, nil
  if step then
    return step.place or "?", step.backward
  end
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "Slf")
    if not frame or frame.func == observe.run then -- a tail call has left no line
      local start = type(observed) == "function" and debug.getinfo(observed, "S")
      place = start and start.short_src .. ":" .. start.linedefined or "?"
      break
    elseif is_telling(frame) then
      place = frame.short_src .. ":" .. frame.currentline
      break
    elseif frame.source == ENGINE then
      node = engine.visiting()
    end
  end
  return places[node] or place or "?", node and (node.name or node.leaf and "leaf" or "view")
end

---@param record function takes a node second
---@return function # the same, but it notes where the node was made
local function noting_place(record)
  return function(output, node, ...)
    places[node] = observe.origin()
    return record(output, node, ...)
  end
end

---For a table of values that is made on first use, and then kept. It gets its memory at once, even inside a captured
---function, whose plan may never run: Ctrl-C is likeliest while its kernels compile.
---@param values number[]
---@param dtype tide.Dtype
---@param device tide.Device
---@return tide.Tensor
function observe.constant(values, dtype, device)
  if observe.trace then
    return observe.trace:untraced(native.from_table, values, dtype, device)
  end
  return native.from_table(values, dtype, device)
end

---@return boolean
function observe.is_running()
  return observed ~= nil
end

---Refuses to start an observation where none can be made.
---@param name string the function
---@param fn any
function observe.check(name, fn)
  check.callable(name, "fn", fn)
  if observed then
    check.fail("%s: tide.profile or tide.anomaly is already running", name)
  elseif native.inside_capture() then
    check.fail("%s: it cannot start inside a captured function; put it around the call instead", name)
  end
end

---Calls `fn`, with `observer(name, op, ...)` in place of each op.
---@param observer function
---@param captures? "planned"|"unplanned"
---@param fn function
---@param ... any its arguments
---@return any ... its results
function observe.run(observer, captures, fn, ...)
  local record, record_many = autograd.record, autograd.record_many
  autograd.record, autograd.record_many = noting_place(record), noting_place(record_many)
  observed, observe.captures = fn, captures
  native.observe(observer)
  return util.finally(function()
    native.observe(nil)
    observed, observe.captures = nil, nil
    autograd.record, autograd.record_many = record, record_many
  end, native.pcall_without_yield(fn, ...)) -- a coroutine left suspended here would leave every op observed
end

return observe
