-- Drops the copy of a value that only that copy reads, and has the value's makers write to the copy's target. Grouping
-- does as much for one elementwise maker; this is for parts, and for sums over the rows, which end a kernel.
local dtypes = require "tide.dtypes"
local formulas = require "tide.plan.formulas"
local views = require "tide.plan.views"

---@param step tide.Step that uses the target's storage
---@param target tide.Access
---@return boolean # whether it only writes another part of it
local function writes_beside(step, target)
  for _, storage in ipairs(step.reads) do
    if storage == target.storage then
      return false
    end
  end
  return step.formula ~= nil and views.are_disjoint(step.formula.output, target)
end

---@param steps tide.Step[]
---@param uses table<tide.Storage, integer[]> the steps that read or write each, in order
---@param at integer the copy's place
---@return table<integer, tide.Step>? # the makers, changed
local function retargeted(steps, uses, at)
  local copy = assert(steps[at].formula)
  local from, to = copy.inputs[1], copy.output
  local storage, makers, parts = from.storage, {}, {}
  local own = uses[storage]
  if storage.lasts or storage.returned or storage.is_input or own[#own] ~= at or #own < 2 or #own > 9
    or storage == to.storage or from.count ~= copy.count or views.bytes(from) ~= storage.bytes then
    return nil
  end
  for i = 1, #own - 1 do
    local maker = steps[own[i]]
    local formula = maker.formula
    if not formula then
      return nil
    end
    local sums = formula.reduces == "across"
    local converts = sums and dtypes.accumulator[to.dtype] and from.dtype == dtypes.accumulator[from.dtype]
    local counters = formula.output.storage == storage and formula.output.dtype == from.dtype
      and (from.dtype == to.dtype or converts) and (sums or #own > 2) and views.counters(from, formula.output)
    local output = counters and views.compose(to, copy.count, counters)
    for _, input in ipairs(output and formula.inputs or {}) do
      output = input.storage ~= storage and output
    end
    if not output or maker.epoch ~= steps[at].epoch then
      return nil
    end
    makers[own[i]], parts[i] = formulas.changed(maker, {output = output}), formula.output
    makers[own[i]].is_timed = steps[at].is_timed
  end
  for _, other in ipairs(uses[to.storage]) do
    if other >= own[1] and other < at and not writes_beside(steps[other], to) then
      return nil
    end
  end
  return views.are_tiles(parts) and makers or nil
end

---@param program tide.Program
return function(program)
  local steps, uses, epoch, kept = program.steps, {}, 0, {}
  for at, step in ipairs(steps) do
    epoch = epoch + (step.is_barrier and 1 or 0)
    step.epoch = epoch
    for _, list in ipairs {step.reads, step.writes} do
      for _, storage in ipairs(list) do
        local own = uses[storage] or {}
        uses[storage], own[#own + 1] = own, own[#own] ~= at and at or nil
      end
    end
  end
  local dropped = {}
  for at, step in ipairs(steps) do
    local makers = step.formula and step.formula.is_copy and step.formula.inputs[1] and retargeted(steps, uses, at)
    if makers then
      local list = {}
      for _, other in ipairs(uses[step.writes[1]]) do
        list[#list + 1] = other ~= at and other or nil
      end
      for place, maker in pairs(makers) do
        steps[place], list[#list + 1] = maker, place
      end
      table.sort(list)
      uses[step.writes[1]], dropped[at] = list, true
    end
  end
  for at, step in ipairs(steps) do
    kept[#kept + 1] = not dropped[at] and step or nil
  end
  program.steps = kept
end
