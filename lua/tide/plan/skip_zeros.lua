-- Has what is added to zeros written over them instead. The zeros are then dead, as are most of those of `zero_grad`.
local dtypes = require "tide.dtypes"
local formulas = require "tide.plan.formulas"
local util = require "tide.util"
local views = require "tide.plan.views"

---For each op that adds: the step that does the same, if the sum so far is zero.
---@type table<string, fun(step: tide.Step, is_zero: fun(access: tide.Access|number): boolean): tide.Step?>
local onto_zeros = {}

---A sum with zeros is a copy of its other term.
function onto_zeros.add(step, is_zero)
  local formula = step.formula
  if not formula or formula.is_copy then
    return nil
  end
  for i, zeros in ipairs(formula.operands) do
    local other, dtype = formula.operands[3 - i], formula.output.dtype
    if is_zero(zeros) and zeros.dtype == dtype and type(other) == "table" and dtypes.accumulator[dtype]
      and dtypes.accumulator[other.dtype] then
      return formulas.changed(step, {operands = {other}, is_copy = true, build = function(f, x)
        return f.convert(x, dtype)
      end})
    end
  end
end

---A product that is added to zeros overwrites them instead.
function onto_zeros.matmul(step, is_zero)
  local last = step.arguments.n
  local options = step.arguments[last]
  local into, reads = options and options.into and views.access(options.into, options.into.shape), {}
  views.replace(step.arguments, views.is, function(view)
    reads[#reads + 1] = not (into and view == options.into) and view.storage or nil
  end)
  return into and is_zero(into) and util.merged(step, {
    arguments = util.merged(step.arguments, {[last] = util.merged(options, {overwrite = true})}), reads = reads,
    overwrites = into, is_cold = true, is_generated = true,
  }) or nil
end
onto_zeros.scaled_matmul, onto_zeros.grouped_outer = onto_zeros.matmul, onto_zeros.matmul

---@param step tide.Step
---@return tide.Storage[] # that it fills with zeros
local function cleared_by(step)
  local storages = {formulas.clears(step) and step.writes[1] or nil}
  for _, grad in ipairs(step.name == "zero_grad" and step.arguments[1] or {}) do
    storages[#storages + 1] = views.is_whole(views.access(grad, grad.shape)) and grad.storage or nil
  end
  return storages
end

---@param program tide.Program
return function(program)
  local since_cleared = {} -- the writes to each storage
  ---@param access tide.Access|number
  ---@return boolean
  local function is_zero(access)
    local writes = type(access) == "table" and since_cleared[access.storage]
    for _, write in ipairs(writes or {}) do
      writes = views.are_disjoint(write, access --[[@as tide.Access]]) and writes
    end
    return writes and true or false
  end
  for i, step in ipairs(program.steps) do
    step = onto_zeros[step.name] and onto_zeros[step.name](step, is_zero) or step
    program.steps[i] = step
    for _, storage in ipairs(step.writes) do
      local writes = step.formula and since_cleared[storage]
      since_cleared[storage] = writes and #writes < 8 and {step.formula.output, unpack(writes)} or nil
    end
    -- A first call may clear what later ones do not, and must give the same bits.
    for _, storage in ipairs(cleared_by(step)) do
      since_cleared[storage], storage.is_cleared = not (storage.lasts and step.deterministic) and {} or nil, true
    end
  end
end
