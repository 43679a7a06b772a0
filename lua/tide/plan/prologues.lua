-- Has the kernel of `quantize` compute its own input, where one group of elementwise ops makes that for it alone. The
-- matrix then exists only as 8-bit floats. The group may make it in two halves, as for a gated pair's gradient.
local commute = require("tide.plan.group").commute
local kernels = require("tide.native").kernels
local util = require "tide.util"
local views = require "tide.plan.views"

local NEAR = 8 -- steps, for which the group's inputs may be kept longer

---@param group tide.Step
---@param x tide.View
---@return tide.Access[]? # its stores from left to right, if they are just x, or equal parts of x
local function parts_of(group, x)
  local shape, parts = {x.shape[1], x.shape[2] / #group.stores}, {}
  if shape[2] % 1 ~= 0 or views.count(shape) ~= group.count then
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

---@param plan tide.Program
---@param group tide.Step
---@param cast tide.Step
---@return tide.Step? # the two as one
local function joined(plan, group, cast)
  local x, dtype, options = unpack(cast.arguments, 1, 3)
  local parts, inputs = not group.product and parts_of(group, x), {}
  for _, member in ipairs(group.members) do
    parts = not (member.formula.row or member.formula.reduces) and parts
  end
  for k, load in ipairs(group.loads) do
    inputs[k] = parts and load.storage ~= x.storage and views.as_matrix(load, x.shape[1], x.shape[2] / #parts)
    parts = inputs[k] and parts
  end
  if not (parts and plan:trace_more(cast, kernels.quantize_fused, "", inputs, "", #parts, x.dtype, dtype)) then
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

---@param steps tide.Step[] those before a cast
---@param storage tide.Storage its input
---@return integer? # the place of the group that makes that, if the group could as well come last
local function maker_among(steps, storage)
  for place = #steps, math.max(#steps - NEAR, 1), -1 do
    local step = steps[place]
    if step.members and not step.cast and step.writes[1] == storage then
      for later = place + 1, #steps do
        if not commute(step, steps[later]) then
          return nil
        end
      end
      return place
    end
  end
end

---It comes after the last drop_dead.
---@param program tide.Program
return function(program)
  local steps, users = {}, program:users()
  for _, step in ipairs(program.steps) do
    if step.name == "quantize" and program.device == "cuda" and not step.is_barrier then
      local storage = step.arguments[1].storage
      local is_private = #users[storage] == 2 and not (storage.lasts or storage.returned or storage.is_input)
      local place = is_private and maker_among(steps, storage)
      local both = place and joined(program, steps[place], step)
      if place and both then
        table.remove(steps, place)
        step = both
      end
    end
    steps[#steps + 1] = step
  end
  program.steps = steps
end
