-- Joins ops greedily into groups that one kernel can run. Each op first takes in those that make its inputs, and then
-- those that read the same inputs. Ops that cannot be fused keep their order.
local views = require "tide.plan.views"

local MAX_MEMBERS, MAX_LOADS, MAX_STORES, MAX_RANK = 48, 16, 8, 8

local NONE = {}

local group = {MAX_MEMBERS = MAX_MEMBERS, MAX_LOADS = MAX_LOADS, MAX_RANK = MAX_RANK}

---The dimensions of one loop in which every access has strides.
---@param members tide.Step[]
---@param count integer
---@param row? integer
---@return integer[]? # for each dimension, the product of the sizes up to and with it
function group.dimensions(members, count, row)
  local ends, sorted = {[count] = true, [count / (row or 1)] = true}, {}
  for _, member in ipairs(members) do
    for i = 0, #member.formula.inputs do
      local product = 1
      for _, run in ipairs((member.formula.inputs[i] or member.formula.output).runs) do
        product = product * run.size
        ends[product] = true
      end
    end
  end
  for product in pairs(ends) do
    sorted[#sorted + 1] = (product > 1 or count == 1) and product or nil
  end
  table.sort(sorted)
  for i = 2, #sorted do
    if sorted[i] % sorted[i - 1] ~= 0 then
      return nil
    end
  end
  return #sorted <= MAX_RANK and sorted or nil
end

---@param members tide.Step[]
---@return integer? count of the loop; nil if they cannot share one
---@return integer? row the length of its rows, if it has reductions along or across them
local function loop_of(members)
  local count, row, along = 0, nil, false
  for _, member in ipairs(members) do
    local formula = member.formula
    if row and formula.row and formula.row ~= row then
      return nil
    end
    count, row, along = math.max(count, formula.count), row or formula.row, along or formula.reduces == "along"
  end
  for _, member in ipairs(members) do
    local formula = member.formula
    if formula.count ~= count and not (along and not formula.reduces and formula.count * row == count) then
      return nil
    end
  end
  return group.dimensions(members, count, row) and count, row
end

---@param members tide.Step[]
---@param count integer
---@param uses table<tide.Storage, integer> how often the whole program reads or writes each
---@return string? # why their accesses cannot be in one kernel
local function clash(members, count, uses)
  local written, own_uses, loaded, seen, loads, stores = {}, {}, {}, {}, 0, 0
  for _, member in ipairs(members) do
    local formula = member.formula
    for _, input in ipairs(formula.inputs) do
      loads, loaded[input.key] = loads + (seen[input.key] and 0 or 1), loaded[input.key] or not seen[input.key]
      seen[input.key], own_uses[input.storage] = true, (own_uses[input.storage] or 0) + 1
    end
    local output = formula.output
    if loaded[output.key] and output.count ~= count then
      return "it changes a row's value in place"
    end
    seen[output.key], written[output.storage] = true, written[output.storage] or {}
    written[output.storage][output.key] = output
    own_uses[output.storage] = (own_uses[output.storage] or 0) + 1
  end
  for _, member in ipairs(members) do
    local formula = member.formula
    for i = 0, #formula.inputs do
      local access = formula.inputs[i] or formula.output
      for key, output in pairs(written[access.storage] or NONE) do
        if key ~= access.key and not views.are_disjoint(output, access) then
          return "it uses another view of what is written"
        end
      end
    end
    if formula.reduces == "across" and own_uses[formula.output.storage] > 1 then
      return "it needs a sum over all rows"
    end
  end
  for storage, outputs in pairs(written) do
    for _ in pairs((storage.lasts or storage.returned or uses[storage] > own_uses[storage]) and outputs or NONE) do
      stores = stores + 1
    end
  end
  return (loads > MAX_LOADS or stores > MAX_STORES) and "the kernel would have too many tensors" or nil
end

---@param later tide.Step
---@param earlier? tide.Step
local function depend(later, earlier)
  if earlier and earlier ~= later then
    later.needs[earlier], earlier.feeds[later] = true, true
  end
end

---Notes what must run before what. Any write orders all the uses of its storage.
---@param steps tide.Step[]
---@return table<tide.Storage, integer> uses
local function link(steps)
  local writer, readers, uses, last_reader, epoch, unfused = {}, {}, {}, {}, 0, nil
  for position, step in ipairs(steps) do
    local member = step.members and step.members[1]
    epoch = epoch + (step.is_barrier and 1 or 0)
    step.position, step.epoch, step.needs, step.feeds = position, epoch, {}, {}
    if member then
      member.group, member.index, member.makers, member.siblings = step, position, {}, {}
      step.count, step.row = member.formula.count, member.formula.row
      for _, input in ipairs(member.formula.inputs) do
        local maker = writer[input.storage]
        member.makers[#member.makers + 1] = maker and maker.members and maker.members[1] or nil
        if input.count == step.count and not member.formula.output.storage.lasts then
          member.siblings[#member.siblings + 1], last_reader[input.key] = last_reader[input.key], member
        end
        uses[input.storage] = (uses[input.storage] or 0) + 1
      end
      table.sort(member.makers, function(a, b) return a.index > b.index end)
    else
      depend(step, unfused)
      unfused = step
    end
    for _, storage in ipairs(step.reads) do
      depend(step, writer[storage])
      readers[storage], uses[storage] = readers[storage] or {}, (uses[storage] or 0) + (member and 0 or 1)
      table.insert(readers[storage], step)
    end
    for _, storage in ipairs(step.writes) do
      depend(step, writer[storage])
      for _, reader in ipairs(readers[storage] or {}) do
        depend(step, reader)
      end
      writer[storage], readers[storage], uses[storage] = step, nil, (uses[storage] or 0) + 1
    end
  end
  return uses
end

---@param a tide.Step
---@param b tide.Step no earlier
---@return number? # a position after all that either needs, and before all that needs either
local function common_position(a, b)
  local after, before = -math.huge, math.huge
  for other in pairs(b.needs) do
    after = other ~= a and math.max(after, other.position) or after
  end
  for other in pairs(a.feeds) do
    before = other ~= b and math.min(before, other.position) or before
  end
  local position = after < a.position and a.position or before > b.position and b.position or (after + before) / 2
  return after < position and position < before and position or nil
end

---@param a tide.Step
---@param b tide.Step
---@param uses table<tide.Storage, integer>
---@return string? # why not
local function merge(a, b, uses)
  if a.position > b.position then
    a, b = b, a
  end
  local position = a.epoch == b.epoch and a.deterministic == b.deterministic and common_position(a, b)
  if not position then
    return "other work must run between them"
  elseif #a.members + #b.members > MAX_MEMBERS then
    return "the kernel would have too many ops"
  end
  local members = {unpack(a.members)}
  for _, member in ipairs(b.members) do
    members[#members + 1] = member
  end
  table.sort(members, function(x, y) return x.index < y.index end)
  local count, row = loop_of(members)
  local reason = not count and "their shapes or reductions differ" or clash(members, count or 0, uses)
  if reason then
    return reason
  end
  for _, member in ipairs(b.members) do
    member.group = a
  end
  for other in pairs(b.needs) do
    other.feeds[b] = nil
    depend(a, other)
  end
  for other in pairs(b.feeds) do
    other.needs[b] = nil
    depend(other, a)
  end
  a.members, a.count, a.row, a.position, b.is_merged = members, count, row, position, true
end

---@param members tide.Step[]
---@param relation "makers"|"siblings"
---@param uses table<tide.Storage, integer>
---@return boolean # whether any two groups were joined
local function join_all(members, relation, uses)
  local joined = false
  for i = #members, 1, -1 do
    local member = members[i]
    member.apart = relation == "siblings" and member.apart or nil
    for _, other in ipairs(member[relation]) do
      if other.group ~= member.group then
        local reason = merge(other.group, member.group, uses)
        joined = joined or not reason
        member.apart = member.apart or relation == "makers" and reason and {from = other, reason = reason} or nil
      end
    end
  end
  return joined
end

---@param program tide.Program
function group.run(program)
  local uses, members, steps = link(program.steps), {}, {}
  for i, step in ipairs(program.steps) do
    members[#members + 1], step.order = step.members and step.members[1], i
  end
  repeat
    local joined = join_all(members, "makers", uses) or join_all(members, "siblings", uses)
  until not joined
  for _, step in ipairs(program.steps) do
    steps[#steps + 1], step.needs, step.feeds = not step.is_merged and step or nil, nil, nil
  end
  table.sort(steps, function(a, b)
    return a.position < b.position or a.position == b.position and a.order < b.order
  end)
  program.steps = steps
end

return group
