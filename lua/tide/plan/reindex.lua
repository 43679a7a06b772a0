-- Ops share a kernel only if they walk a value in the same order. Where they do not, this gives one of them the other's
-- order: the reader of a value that was written in parts is done part by part, and the maker of a value that is read
-- through a view is done again for just that view. drop_dead then removes what nothing else needs.
local formulas = require "tide.plan.formulas"
local views = require "tide.plan.views"

local MAX_PARTS, MAX_DEPTH = 4, 8
local NEAR = 4 -- unfused steps; over more of them, what is read instead would be kept too long

---@class tide.Reindexing
---@field program tide.Program
---@field steps tide.Step[] so far
---@field unfused integer how many of them have no formula
---@field writers table<tide.Storage, tide.Step[]> since the last that wrote all of it
---@field is_stored table<tide.Storage, boolean> in any case
---@field is_compared table<tide.Storage, boolean> so all must see the very same value

---@param self tide.Reindexing
---@param step tide.Step
local function append(self, step)
  local formula = step.formula
  self.steps[#self.steps + 1], self.unfused = step, self.unfused + (formula and 0 or 1)
  step.index, step.unfused = #self.steps, self.unfused
  for _, storage in ipairs(step.writes) do
    local writers = {step}
    for _, other in ipairs(formula and not views.is_whole(formula.output) and self.writers[storage] or {}) do
      local is_replaced = formula and other.formula and other.formula.output.key == formula.output.key
      writers[#writers + 1] = not is_replaced and #writers <= MAX_PARTS and other or nil
    end
    self.writers[storage] = writers
  end
end

---@param step tide.Member
---@param order tide.Access
---@param count integer of the new loop
---@param output? tide.Access
---@return tide.Member? # the same op, at the counters that are the order's addresses
local function in_order(step, order, count, output)
  local formula, operands = step.formula, {}
  if formula.row or formula.reduces then
    return nil
  end
  for i, operand in ipairs(formula.operands) do
    operands[i] = type(operand) == "number" and operand
      or views.compose(operand --[[@as any]], formula.count, order)
    if not operands[i] then
      return nil
    end
  end
  output = output or views.compose(formula.output, formula.count, order)
  return output and formulas.changed(step, {operands = operands, count = count, output = output})
end

---@param writers? tide.Step[]
---@param dtype tide.Dtype
---@return tide.Access[]? # what each wrote, if together that is each element once
local function tiles_of(writers, dtype)
  local tiles = {}
  for i, writer in ipairs(writers or {}) do
    local formula = writer.formula
    if not formula or formula.output.count ~= formula.count or formula.output.dtype ~= dtype then
      return nil
    end
    tiles[i] = formula.output
  end
  return tiles[1] and views.are_tiles(tiles) and tiles or nil
end

---@param self tide.Reindexing
---@param access tide.Access
---@return tide.Member? # the one op that wrote those elements lately, if it would still give the same
local function maker_of(self, access)
  local storage, makers = access.storage, {}
  local writers = not (storage.lasts or self.is_compared[storage]) and self.writers[storage] or {}
  for i, tile in ipairs(tiles_of(writers, access.dtype) or {}) do
    makers[#makers + 1] = not views.are_disjoint(tile, access) and writers[i] or nil
  end
  local maker = makers[1]
  if #makers ~= 1 or self.unfused - maker.unfused > NEAR then
    return nil
  end
  local formula = maker.formula
  for _, input in ipairs(formula.inputs) do
    if self.writers[input.storage] and self.writers[input.storage][1].index >= maker.index then
      return nil
    end
  end
  return maker
end

---The cheaper of loading a value and computing it.
---@param self tide.Reindexing
---@param access tide.Access
---@param count integer of the loop
---@param depth integer
---@return number bytes that it moves
---@return tide.Access value
---@return tide.Step[] steps that give it
local function cheapest(self, access, count, depth)
  local storage = access.storage
  local load = views.bytes(access) * (self.is_stored[storage] and 1 or 2)
  local maker = depth < MAX_DEPTH and access.count == count and maker_of(self, access)
  local is_joined = maker and depth == 0 and maker.formula.output.key == access.key -- by grouping
  local order = maker and not is_joined and views.counters(maker.formula.output, access)
  local step = maker and order and in_order(maker, order, count, self.program:temporary(access.dtype, count))
  if not step then
    return load, access, {}
  end
  local bytes, operands, steps = 0, {}, {}
  for i, operand in ipairs(step.formula.operands) do
    operands[i] = operand
    if type(operand) == "table" then
      local cost, value, more = cheapest(self, operand, count, depth + 1)
      bytes, operands[i] = bytes + cost, value
      table.move(more, 1, #more, #steps + 1, steps)
    end
  end
  if bytes > load + views.bytes(access) / 4 then -- which allows for a weight, or a table
    return load, access, {}
  end
  steps[#steps + 1] = formulas.changed(step, {operands = operands})
  steps[#steps].is_timed, step.formula.output.rank = nil, access.rank
  return bytes, step.formula.output, steps
end

---@param self tide.Reindexing
---@param step tide.Member
local function append_with_makers(self, step)
  local formula, operands, is_changed = step.formula, {}, false
  for i, operand in ipairs(formula.operands) do
    operands[i] = operand
    if type(operand) == "table" and not views.is_whole(operand) then
      local _, value, steps = cheapest(self, operand, formula.count, 0)
      for _, maker in ipairs(steps) do
        append(self, maker)
      end
      operands[i], is_changed = value, is_changed or value ~= operand
    end
  end
  append(self, is_changed and formulas.changed(step, {operands = operands}) or step)
end

---@param self tide.Reindexing
---@param step tide.Member
---@param input tide.Access
---@return tide.Member[]? # the step for each part, if the input was written in parts
local function by_parts(self, step, input)
  local writers, steps = self.writers[input.storage] or {}, {}
  local tiles = writers[2] and #writers <= MAX_PARTS and views.is_whole(input) and input.count == step.formula.count
    and tiles_of(writers, input.dtype) or {}
  for i = #tiles, 1, -1 do
    local part = self.unfused - writers[i].unfused <= NEAR and in_order(step, tiles[i], tiles[i].count)
    if not part then
      return nil
    end
    steps[#steps + 1] = part
  end
  return steps[1] and steps or nil
end

---@param program tide.Program
return function(program)
  local self = {program = program, steps = {}, unfused = 0, writers = {}, is_stored = {}, is_compared = {}}
  for _, storage in ipairs(program.storages) do
    self.is_stored[storage] = storage.lasts or storage.returned or storage.is_input
  end
  for _, step in ipairs(program.steps) do
    for _, storage in ipairs(step.reads) do
      self.is_stored[storage] = self.is_stored[storage] or not step.formula
      self.is_compared[storage] = self.is_compared[storage] or step.formula and step.formula.is_discontinuous
    end
    for _, storage in ipairs(step.formula and {} or step.writes) do
      self.is_stored[storage] = true
    end
  end
  for _, step in ipairs(program.steps) do
    if step.formula then
      ---@cast step tide.Member
      local parts
      for _, input in ipairs(step.formula.inputs) do
        parts = parts or by_parts(self, step, input)
      end
      for _, part in ipairs(parts or {step}) do
        append_with_makers(self, part)
      end
    else
      append(self, step)
    end
  end
  program.steps = self.steps
end
