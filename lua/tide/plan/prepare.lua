-- Readies a trace for the other passes.
local dtypes = require "tide.dtypes"

---A function that gives no tensor and changes no real number can only be there to be timed. So what it computes last
---is kept, though nothing reads it.
---@param program tide.Program
local function keep_timed_work(program)
  for _, storage in ipairs(program.storages) do
    if storage.returned or storage.lasts and storage.writer and dtypes.accumulator[storage.dtype] then
      return
    end
  end
  local read = {}
  for i = #program.steps, 1, -1 do
    local step = program.steps[i]
    if not step.is_incidental or read[step.writes[1]] then
      step.is_timed = step.writes[1] and not read[step.writes[1]]
      for _, storage in ipairs(step.reads) do
        read[storage] = read[storage] or step.formula == nil or storage ~= step.formula.output.storage
      end
    end
  end
end

---A first call makes the gradients that later calls only clear. Either is done first, and alone, so that the rest is
---grouped alike in every call, and gives the same bits. Each other step with a formula becomes a group of one.
---@param program tide.Program
local function clear_first(program)
  local first, rest, touched, blocked = {}, {}, {}, false
  for _, step in ipairs(program.steps) do
    local clears = step.op ~= nil and not (blocked or step.has_effects or step.formula and step.formula.inputs[1])
    for _, list in ipairs {step.reads, step.writes} do
      for _, storage in ipairs(list) do
        clears = clears and storage.lasts and (touched[storage] or step) == step
        touched[storage] = touched[storage] or step
      end
    end
    step.formula, blocked = not clears and step.formula or nil, blocked or step.is_barrier == true
    table.insert(clears and first or rest, step)
  end
  for _, step in ipairs(rest) do
    first[#first + 1] = step.formula and {members = {step}, deterministic = step.deterministic} or step
  end
  program.steps = first
end

return {keep_timed_work = keep_timed_work, clear_first = clear_first}
