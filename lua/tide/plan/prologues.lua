-- Has the kernel of `quantize` compute its own input, where one group of elementwise ops makes that for it alone. The
-- matrix then exists only as 8-bit floats. The group may make it in two halves, as for a gated pair's gradient.
local util = require "tide.util"
local views = require "tide.plan.views"

local MAX_INPUTS, MAX_PARTS, UNIT = 6, 2, 16 -- as in kernels/float8/params.h
local NEAR = 8 -- steps, for which the group's inputs may be kept longer

---@param access tide.Access
---@param rows integer
---@param columns integer
---@return tide.View? # if two strides can say what it visits
local function as_matrix(access, rows, columns)
  local first, second = access.runs[1] or {size = rows, stride = 0}, access.runs[2]
  local strides = first.size == rows * columns and {first.stride * columns, first.stride}
    or first.size == rows and (not second or second.size == columns) and {first.stride, second and second.stride or 0}
  return strides and views.new(access.storage, access.dtype, access.offset, {rows, columns}, strides) or nil
end

---@param group tide.Step
---@param x tide.View
---@return tide.Access[]? # its stores from left to right, if they are just x, or the halves of x
local function parts_of(group, x)
  local shape, parts = {x.shape[1], x.shape[2] / #group.stores}, {}
  if #group.stores > MAX_PARTS or group.stores[2] and shape[2] % UNIT ~= 0 or views.count(shape) ~= group.count then
    return nil
  end
  for i = 1, #group.stores do
    local part = views.new(x.storage, x.dtype, x.offset + (i - 1) * shape[2] * x.strides[2], shape, x.strides)
    for _, store in ipairs(group.stores) do
      parts[i] = store.key == views.access(part, shape).key and store.count == group.count and store or parts[i]
    end
    if not parts[i] then
      return nil
    end
  end
  return parts
end

---@param group tide.Step
---@param cast tide.Step
---@return tide.Step? # the two as one
local function joined(group, cast)
  local x, dtype, options = unpack(cast.arguments, 1, 3)
  local parts, inputs = not group.product and group.loads[1] and #group.loads <= MAX_INPUTS and parts_of(group, x), {}
  for _, member in ipairs(group.members) do
    parts = not (member.formula.row or member.formula.reduces) and parts
  end
  for k, load in ipairs(group.loads) do
    inputs[k] = parts and load.storage ~= x.storage and as_matrix(load, x.shape[1], x.shape[2] / #parts)
    parts = inputs[k] and parts
  end
  if not parts then
    return nil
  end
  local both = util.merged(group, {stores = parts, reads = {unpack(group.reads)}, writes = cast.writes, cast = cast})
  both.reads[#both.reads + 1] = options and options.history and options.history.storage
  ---@param program tide.FusedProgram
  ---@param numbers number[]
  function both.use_program(program, numbers)
    ---@param given tide.Tensor[]
    ---@param own? table the options
    function both.op(given, own) program:run_as_prologue(given, numbers, x.dtype, dtype, own) end
    both.name, both.arguments = both.name .. " quantize", {n = 2, inputs, options}
    both.allocations, both.is_generated = cast.allocations, nil
    both.works_in_place = nil -- it may read its inputs twice
  end
  return both
end

---@param steps tide.Step[]
---@param at integer the place of a cast
---@return integer? # that of the group that makes its input, if the group could as well run here
local function maker_before(steps, at)
  local storage, written = steps[at].arguments[1].storage, {}
  for place = at, math.max(at - NEAR, 1), -1 do
    local step = steps[place]
    if step.members and not step.cast and step.writes[1] == storage then
      for _, input in ipairs(step.reads) do
        step = not written[input] and step
      end
      return step and place or nil
    elseif step.is_barrier then
      return nil
    end
    for _, output in ipairs(step.writes) do
      written[output] = true
    end
  end
end

---It comes after the last drop_dead.
---@param program tide.Program
return function(program)
  local steps, users, latest, kept = program.steps, {}, {}, {}
  for _, step in ipairs(steps) do
    for i = 1, #step.reads + #step.writes do
      local storage = step.reads[i] or step.writes[i - #step.reads]
      users[storage], latest[storage] = (users[storage] or 0) + (latest[storage] == step and 0 or 1), step
    end
  end
  for at, step in ipairs(program.device == "cuda" and steps or {}) do
    local storage = step.name == "quantize" and not step.is_barrier and step.arguments[1].storage
    local is_private = users[storage] == 2 and not (storage.lasts or storage.returned or storage.is_input)
    local place = is_private and maker_before(steps, at)
    local both = place and joined(steps[place], step)
    if both then
      steps[at], steps[place] = both, {reads = {}, writes = {}, is_moved = true}
    end
  end
  for _, step in ipairs(steps) do
    kept[#kept + 1] = not step.is_moved and step or nil
  end
  program.steps = kept
end
