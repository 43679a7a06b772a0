-- Gives each storage that does not last, and each op's temporaries, a place in the arena by their lifetimes.
local dtypes = require "tide.dtypes"
local views = require "tide.plan.views"

local ALIGNMENT = 256

---@class tide.Block
---@field bytes integer
---@field first integer the step from which it is in use
---@field last integer
---@field number integer
---@field offset? integer

---A group may write a result over an input that it is the last to read, since it loads each element before it stores.
---@param group tide.Step
---@param at integer
---@param last_use table<tide.Storage, integer>
local function reuse_inputs(group, at, last_use)
  local loads_of = {}
  for _, input in ipairs(group.loads) do
    loads_of[input.storage] = (loads_of[input.storage] or 0) + 1
  end
  for _, output in ipairs(group.stores) do
    loads_of[output.storage] = nil
  end
  for _, output in ipairs(group.stores) do
    local new = output.storage
    for _, input in ipairs(group.loads) do
      local old = input.storage
      if not (new.block or new.lasts) and old.block and last_use[old] == at and loads_of[old] == 1
        and views.is_whole(input) and views.is_whole(output) and input.count == group.count
        and output.count == group.count and dtypes.bytes[input.dtype] == dtypes.bytes[output.dtype] then
        new.block, old.block.last, loads_of[old] = old.block, last_use[new], nil
      end
    end
  end
end

---@param program tide.Program
---@return tide.Block[]
local function find_lifetimes(program)
  local blocks, last_use, finish = {}, {}, #program.steps + 1
  for at, step in ipairs(program.steps) do
    for _, list in ipairs {step.reads, step.writes} do
      for _, storage in ipairs(list) do -- a transfer may go on in the background
        last_use[storage] = math.max(last_use[storage] or 0, (storage.returned or step.is_barrier) and finish or at)
      end
    end
  end
  ---@param storage tide.Storage|{bytes: integer}
  ---@param at integer
  local function begin(storage, at)
    if not (storage.lasts or storage.block) then
      local bytes = math.ceil(math.max(storage.bytes, 1) / ALIGNMENT) * ALIGNMENT
      local last = storage.returned and finish or last_use[storage] or at
      storage.block = {bytes = bytes, first = at, last = last, number = #blocks + 1}
      blocks[#blocks + 1] = storage.block
    end
  end
  for _, storage in ipairs(program.storages) do
    if storage.is_input then
      begin(storage, 0)
    end
  end
  for at, step in ipairs(program.steps) do
    for _, storage in ipairs(step.reads) do
      begin(storage, at)
    end
    if step.works_in_place then
      reuse_inputs(step, at, last_use)
    end
    for _, storage in ipairs(step.writes) do
      begin(storage, at)
    end
    for i, allocation in ipairs(step.allocations) do
      step.allocations[i] = type(allocation) == "number" and {bytes = allocation} or allocation
      begin(step.allocations[i], at)
    end
  end
  for _, storage in ipairs(program.storages) do
    if storage.returned then
      begin(storage, finish)
    end
  end
  return blocks
end

---Largest first, each at the lowest offset that is free throughout its life.
---@param program tide.Program
---@return integer bytes of the arena
return function(program)
  local blocks, placed, total = find_lifetimes(program), {}, 0
  table.sort(blocks, function(a, b)
    return a.bytes > b.bytes or a.bytes == b.bytes and a.number < b.number
  end)
  for _, block in ipairs(blocks) do
    local offset, position = 0, #placed + 1
    for i = 1, #placed do -- by offset
      local other = placed[i]
      if other.offset >= offset + block.bytes then
        position = i
        break
      elseif other.first <= block.last and block.first <= other.last then
        offset = math.max(offset, other.offset + other.bytes)
      end
    end
    while position > 1 and placed[position - 1].offset > offset do
      position = position - 1
    end
    block.offset, total = offset, math.max(total, offset + block.bytes)
    table.insert(placed, position, block)
  end
  return total
end
