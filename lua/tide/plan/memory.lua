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
---@field host? tide.Storage in whose memory it lies, in place of the arena

---A group loads each element before it stores.
---@param group tide.Step
---@param old tide.Storage
---@param new tide.Storage
---@return boolean # whether it would run as well with the two in one place
local function can_share(group, old, new)
  for _, output in ipairs(group.stores) do
    if output.storage == old then
      return false
    end
    for _, input in ipairs(output.storage == new and group.loads or {}) do
      local is_same = input.count == group.count and dtypes.bytes[input.dtype] == dtypes.bytes[output.dtype]
        and input.pattern:match "%+.*" == output.pattern:match "%+.*"
      if input.storage == old and not (is_same or views.are_disjoint(input, output)) then
        return false
      end
    end
  end
  for _, factor in ipairs(group.product and group.product.factors or {}) do
    if factor.storage == old then
      return false
    end
  end
  return old.bytes == new.bytes
end

---A group may write a result over an input that it is the last to read.
---@param group tide.Step
---@param at integer
---@param last_use table<tide.Storage, integer>
local function reuse_inputs(group, at, last_use)
  local taken = {}
  for _, output in ipairs(group.stores) do
    local new = output.storage
    for _, input in ipairs(group.loads) do
      local old = input.storage
      if not (new.block or new.lasts or taken[old]) and old.block and last_use[old] == at
        and output.count == group.count and (group.is_generated or views.is_whole(input) and views.is_whole(output))
        and can_share(group, old, new) then
        new.block, old.block.last, taken[old] = old.block, last_use[new], true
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

---@param step tide.Step
---@param storage tide.Storage that it writes
---@return tide.Block? # of an input that it could write that over
local function source_of(step, storage)
  for _, input in ipairs(step.works_in_place and step.loads or {}) do
    if input.storage.block and input.count == step.count and (step.is_generated or views.is_whole(input))
      and can_share(step, input.storage, storage) then
      return input.storage.block
    end
  end
end

---A gradient is cleared as a step begins, but nothing needs it until backward writes it whole.
---@param program tide.Program
---@return {storage: tide.Storage, needed: integer, used: integer, source: tide.Block?}[] # such storages, by the step
---that first needs them. That step could as well make one in place from its `source`
local function find_hosts(program)
  local hosts, touched = {}, {}
  for at, step in ipairs(program.has_foreign and {} or program.steps) do
    if step.is_barrier then
      break
    end
    for _, storage in ipairs(step.reads) do
      touched[storage] = true
    end
    for _, output in ipairs(step.stores or {step.overwrites}) do
      local storage = output.storage
      if storage.lasts and storage.is_cleared and not touched[storage] and views.is_whole(output) then
        hosts[#hosts + 1] = {storage = storage, needed = at, used = 0, source = source_of(step, storage)}
      end
      touched[storage] = true
    end
    for _, storage in ipairs(step.writes) do
      touched[storage] = true
    end
  end
  return hosts
end

---@param blocks tide.Block[]
---@param finish integer
---@return integer # the step at which the most is in use
local function busiest_step(blocks, finish)
  local changes, busiest, most, bytes = {}, 0, 0, 0
  for _, block in ipairs(blocks) do
    changes[block.first] = (changes[block.first] or 0) + block.bytes
    changes[block.last + 1] = (changes[block.last + 1] or 0) - block.bytes
  end
  for at = 0, finish do
    bytes = bytes + (changes[at] or 0)
    busiest, most = bytes > most and at or busiest, math.max(most, bytes)
  end
  return busiest
end

---Puts what is in use at the busiest step into hosts: a later layer's activations lie in an earlier one's gradients.
---@param program tide.Program
---@param blocks tide.Block[] largest first
---@return tide.Block[] # the rest
local function lodge(program, blocks)
  local hosts, busiest, rest = find_hosts(program), busiest_step(blocks, #program.steps + 1), {}
  for _, block in ipairs(blocks) do
    for _, host in ipairs(0 < block.first and block.first <= busiest and busiest <= block.last and hosts or {}) do
      local last_free = block == host.source and host.needed or host.needed - 1
      if block.last <= last_free and host.used + block.bytes <= host.storage.bytes then
        block.host, block.offset, host.used = host.storage, host.used, host.used + block.bytes
        break
      end
    end
    rest[#rest + 1] = not block.host and block or nil
  end
  return rest
end

---Largest first, each at the lowest offset that is free throughout its life.
---@param program tide.Program
---@return integer bytes of the arena
return function(program)
  local blocks, placed, total = find_lifetimes(program), {}, 0
  table.sort(blocks, function(a, b)
    return a.bytes > b.bytes or a.bytes == b.bytes and a.number < b.number
  end)
  for _, block in ipairs(lodge(program, blocks)) do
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
