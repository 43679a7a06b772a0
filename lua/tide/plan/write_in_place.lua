-- Drops the copy of a value that only that copy reads, and has the value's makers write to the copy's target. Grouping
-- does as much for one elementwise maker; this is for parts, and for sums over the rows, which end a kernel.
local dtypes = require "tide.dtypes"
local formulas = require "tide.plan.formulas"
local util = require "tide.util"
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
local function of_formulas(program)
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

---@param users table<tide.Storage, tide.Step[]>
---@param attention tide.Step a backward pass
---@return tide.Step? copy of v's gradient, if nothing else reads that
---@return tide.View? target as a matrix, if the pass could as well write there
local function copy_of_dv(users, attention)
  local dv = attention.results[3]
  local storage, own = dv.storage, users[dv.storage]
  local copy = not (own[3] or storage.lasts or storage.returned) and own[2]
  for i = 1, 2 do
    copy = not attention.results[i].storage.lasts and copy
  end
  local formula, count = copy and copy.epoch == attention.epoch and copy.formula, views.count(dv.shape)
  if not (formula and formula.is_copy and formula.count == count and count > 0 and formula.inputs[1]) then
    return nil
  end
  local from, to, width = formula.inputs[1], formula.output, views.count(dv.shape, #dv.shape - 1)
  local fits = from.key == views.access(dv, dv.shape).key and views.is_whole(from) and to.storage ~= storage
    and not views.is_whole(to) -- which is for drop_copies
  for _, step in ipairs(users[to.storage]) do
    fits = fits and (step.position < attention.position or step.position >= copy.position or writes_beside(step, to))
  end
  return copy, fits and views.as_matrix(to, count / width, width) or nil
end

---Between a joined projection and attention, q and k often pass through other ops, and v does not.
---@param program tide.Program
local function of_attention(program)
  local users, changes, k = program:users(), {}, program.kernels
  for _, step in ipairs(program.steps) do
    local copy, target
    if step.name == "attention_backward" and not (step.results[4] or step.is_barrier) then
      copy, target = copy_of_dv(users, step)
    end
    if copy and target then
      local arguments = util.merged(step.arguments, {[10] = util.merged(step.arguments[10] or {}, {v_grad = target})})
      changes[step] = program:trace_more(step, function(dq, dk, ...)
        local new_dq, new_dk = k.attention_backward(...)
        k.copy(new_dq, dq) -- which drop_copies takes out
        k.copy(new_dk, dk)
      end, step.results[1], step.results[2], unpack(arguments, 1, 10))
      changes[copy] = changes[step] and {}
    end
  end
  program:replace(changes)
end

return {of_formulas = of_formulas, of_attention = of_attention}
