-- Drops a plain copy of a whole storage if neither side changes afterwards, and has its readers read the original.
local views = require "tide.plan.views"

---@param step tide.Step
---@param first_write table<tide.Storage, tide.Step>
---@param written table<tide.Storage, tide.Step> the last write so far
---@return boolean
local function is_needless(step, first_write, written)
  local formula = step.formula
  if not (formula and formula.is_copy and formula.inputs[1]) or step.is_timed then
    return false
  end
  local from, to = formula.inputs[1], formula.output
  return from.pattern == to.pattern and views.is_whole(from) and views.is_whole(to) and not to.storage.lasts
    and not to.storage.is_input and from.storage ~= to.storage and first_write[to.storage] == step
    and to.storage.writer == step and written[from.storage] == from.storage.writer
end

---@param program tide.Program
return function(program)
  local original, first_write, written, steps = {}, {}, {}, {}
  ---@param view tide.View|tide.Access
  local function redirect(view)
    view.storage = original[view.storage] or view.storage
    view.key = view.pattern and view.storage.number .. view.pattern
  end
  for _, step in ipairs(program.steps) do
    if next(original) then
      views.replace(step.arguments, views.is, redirect)
      for i, storage in ipairs(step.reads) do
        step.reads[i] = original[storage] or storage
      end
      for _, input in ipairs(step.formula and step.formula.inputs or {}) do
        redirect(input)
      end
    end
    for _, storage in ipairs(step.writes) do
      first_write[storage], written[storage] = first_write[storage] or step, step
    end
    if is_needless(step, first_write, written) then
      local from, to = step.formula.inputs[1].storage, step.formula.output.storage
      original[to], from.returned, to.returned = from, from.returned or to.returned, nil
    else
      steps[#steps + 1] = step
    end
  end
  views.replace(program.results, views.is, redirect, -math.huge)
  program.steps = steps
end
