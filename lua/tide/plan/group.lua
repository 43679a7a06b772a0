-- Joins ops greedily into groups that one kernel can run. Each op first takes in those that make its inputs, and then
-- those that use the same storages. Ops that cannot be fused keep their order.
local views = require "tide.plan.views"

local MAX_MEMBERS, MAX_LOADS, MAX_STORES, MAX_RANK = 48, 16, 8, 8
local NEAR = 4 -- unfused steps, over which more memory may be in use for the sake of fusion

local NONE = {}

local group = {MAX_MEMBERS = MAX_MEMBERS, MAX_LOADS = MAX_LOADS, MAX_RANK = MAX_RANK}

---The dimensions of one loop in which every access has strides.
---@param members tide.Member[]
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

---@param members tide.Member[]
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
    local is_for_each_row = along and not (formula.reduces or formula.row) and formula.count * row == count
    if formula.count ~= count and not is_for_each_row then
      return nil
    end
  end
  return group.dimensions(members, count, row) and count, row
end

---@param members tide.Member[]
---@param count integer
---@param uses table<tide.Storage, integer> how often the whole program reads or writes each
---@return string? # why their accesses cannot be in one kernel
local function clash(members, count, uses)
  local written, own_uses, loaded, seen, loads, stores = {}, {}, {}, {}, 0, 0
  for _, member in ipairs(members) do
    local formula = member.formula
    for _, input in ipairs(formula.inputs) do
      loads, loaded[input.key] = loads + (seen[input.key] and 0 or 1), loaded[input.key] or not seen[input.key]
      seen[input.key], own_uses[input.storage] = (seen[input.key] or 0) + 1, (own_uses[input.storage] or 0) + 1
    end
    local output = formula.output
    if loaded[output.key] and output.count ~= count then
      return "it changes a row's value in place"
    end
    seen[output.key], written[output.storage] = (seen[output.key] or 0) + 1, written[output.storage] or {}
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
    if formula.reduces == "across" and seen[formula.output.key] > 1 then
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

---@class tide.Grouping
---@field uses table<tide.Storage, integer> how often the whole program reads or writes each
---@field readers table<tide.Storage, tide.Step[]> members, and steps that are not fused
---@field unfused integer[] how many of those steps there are up to each position

---A use of a storage that later ones may have to wait for. Without an access, it counts for all of the storage.
---@alias tide.StorageUse {step: tide.Step, access: tide.Access?}

---@param step tide.Step
---@param access? tide.Access
---@param earlier? tide.StorageUse[]
---@param members? tide.Member[] gets those that it must follow
local function follow(step, access, earlier, members)
  for _, use in ipairs(earlier or NONE) do
    if not (access and use.access and views.are_disjoint(access, use.access)) then
      depend(step, use.step)
      if members and use.step.members then
        members[#members + 1] = use.step.members[1]
      end
    end
  end
end

---@param member tide.Member
---@param latest table<any, tide.Step> by what it had in common with this one
---@param common any
---@param relation "twins"|"siblings"
local function relate(member, latest, common, relation)
  member[relation][#member[relation] + 1], latest[common] = latest[common], member
end

---Notes what must run before what, and what might share a kernel.
---@param steps tide.Step[]
---@return tide.Grouping
local function link(steps)
  local self, writes, reads, latest = {uses = {}, readers = {}, unfused = {[0] = 0}}, {}, {}, {}
  local uses, epoch, unfused = self.uses, 0, nil
  for position, step in ipairs(steps) do
    local member = step.members and step.members[1]
    local formula = member and member.formula ---@type any
    epoch = epoch + (step.is_barrier and 1 or 0)
    step.position, step.epoch, step.needs, step.feeds = position, epoch, {}, {}
    self.unfused[position] = self.unfused[position - 1] + (member and 0 or 1)
    if member then
      member.group, member.index, member.makers, member.siblings, member.twins = step, position, {}, {}, {}
      step.count, step.row = formula.count, formula.row
      relate(member, latest, member.call or member, "twins")
      relate(member, latest, formula.output.storage.number, "siblings")
    else
      depend(step, unfused)
      unfused = step
    end
    for i, storage in ipairs((member or step).reads) do
      local access = formula and formula.inputs[i]
      follow(step, access, writes[storage], member and member.makers)
      reads[storage], self.readers[storage] = reads[storage] or {}, self.readers[storage] or {}
      table.insert(reads[storage], {step = step, access = access})
      table.insert(self.readers[storage], member or step)
      uses[storage] = (uses[storage] or 0) + 1
      if member and access and access.count == step.count and (formula.reduces or not formula.output.storage.lasts) then
        relate(member, latest, storage, "siblings")
      end
    end
    for _, storage in ipairs((member or step).writes) do
      local is_part = formula and not views.is_whole(formula.output) and #(writes[storage] or NONE) < MAX_STORES
      local access = is_part and formula.output or nil
      follow(step, access, writes[storage])
      follow(step, access, reads[storage])
      writes[storage], reads[storage] = is_part and writes[storage] or {}, is_part and reads[storage] or nil
      table.insert(writes[storage], {step = step, access = access})
      uses[storage] = (uses[storage] or 0) + 1
    end
    table.sort(member and member.makers or {}, function(a, b) return a.index > b.index end)
  end
  return self
end

---@param self tide.Grouping
---@param from number
---@param to number
---@return integer # how many steps that are not fused lie between two positions
local function distance(self, from, to)
  return self.unfused[math.floor(to)] - self.unfused[math.floor(from)]
end

---@param self tide.Grouping
---@param moved tide.Step a group
---@param other tide.Step the group that it joins
---@return integer # by how many bytes more is alive between the two, if it moves to the other
local function growth(self, moved, other)
  local seen, made, spent = {}, 0, 0
  for _, member in ipairs(moved.members) do
    for i = #member.formula.inputs, 0, -1 do
      local storage, is_shared, is_kept = (member.formula.inputs[i] or member.formula.output).storage, false, false
      for _, reader in ipairs(not (seen[storage] or storage.lasts) and self.readers[storage] or NONE) do
        local step = reader.group or reader
        is_shared = is_shared or step ~= moved
        is_kept = is_kept or step ~= moved and step.position >= math.max(moved.position, other.position)
      end
      if not (seen[storage] or storage.lasts) then
        made = made + (i == 0 and (is_shared or storage.returned) and storage.bytes or 0)
        spent = spent + (i > 0 and not (is_kept or storage.returned) and storage.bytes or 0)
      end
      seen[storage] = true
    end
  end
  return moved.position > other.position and made - spent or spent - made
end

---The small groups between a and b, such as those that make the gradient of a loss, if they could come first.
---@param a tide.Step
---@param b tide.Step
---@return tide.Step[]? # in order
---@return number after the position of the last of all that they and b need besides
local function preludes(a, b)
  local found, seen, after = {[0] = b}, {}, math.ceil(a.position) - 1
  for i = 0, MAX_MEMBERS do
    for other in pairs(found[i] and found[i].needs or NONE) do
      if other.position < a.position then
        after = math.max(after, other.position)
      elseif other == a and i > 0 or other ~= a and not (other.members and 16 * other.count <= b.count) then
        return nil, after
      elseif other ~= a and not seen[other] then
        found[#found + 1], seen[other] = other, true
      end
    end
  end
  table.sort(found, group.is_before)
  return #found <= MAX_MEMBERS and a.position - after > 1e-6 and found or nil, after
end

---Finds a position after all that either needs, and before all that needs either.
---@param self tide.Grouping
---@param a tide.Step
---@param b tide.Step no earlier
---@return number? position
---@return string? reason why there is none
---@return table<tide.Step, number>? moves what must come earlier for that
local function common_position(self, a, b)
  local after, before, moves = -math.huge, math.huge, nil
  for other in pairs(b.needs) do
    after = other ~= a and math.max(after, other.position) or after
  end
  for other in pairs(a.feeds) do
    before = other ~= b and math.min(before, other.position) or before
  end
  if after >= before then
    local first, last = preludes(a, b)
    if not first then
      return nil, "other work must run between them"
    end
    after, moves = last, {}
    for i, step in ipairs(first) do
      moves[step] = last + (a.position - last) * i / (#first + 1)
    end
  end
  local rises, sinks = after < a.position, before > b.position
  local apart = distance(self, a.position, b.position)
  local up, down = apart > 0 and growth(self, b, a) or 0, apart > 0 and growth(self, a, b) or 0
  local position, grows = (after + before) / 2, math.max(up, down)
  if rises and not (sinks and down < up) then
    position, grows = a.position, up
  elseif sinks then
    position, grows = b.position, down
  end
  if apart > NEAR and grows > math.max(a.count, b.count) / 8 then
    return nil, "it would keep more memory in use"
  end
  return after < position and position < before and position or nil, "other work must run between them", moves
end

---@param self tide.Grouping
---@param a tide.Step
---@param b tide.Step no earlier
---@return string? # why not
local function merge(self, a, b)
  if a.epoch ~= b.epoch or a.deterministic ~= b.deterministic then
    return "other work must run between them"
  elseif #a.members + #b.members > MAX_MEMBERS then
    return "the kernel would have too many ops"
  end
  local position, reason, moves = common_position(self, a, b)
  if not position then
    return reason
  end
  local members = {unpack(a.members)}
  table.move(b.members, 1, #b.members, #members + 1, members)
  table.sort(members, function(x, y) return x.index < y.index end)
  local count, row = loop_of(members)
  reason = not count and "their shapes or reductions differ" or clash(members, count or 0, self.uses)
  if reason then
    return reason
  end
  for step, earlier in pairs(moves or NONE) do
    step.position = earlier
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

---@param self tide.Grouping
---@param members tide.Member[]
---@param relation "twins"|"makers"|"siblings"
---@param reach number the greatest distance
---@param least number the count that the larger of two groups must have
---@return boolean # whether any two groups were joined
local function join_all(self, members, relation, reach, least)
  local joined = false
  for i = #members, 1, -1 do
    local member = members[i]
    member.apart = relation == "siblings" and member.apart or nil
    for _, other in ipairs(member[relation]) do
      local a, b = other.group, member.group
      if group.is_before(b, a) then
        a, b = b, a
      end
      if a ~= b and math.max(a.count, b.count) >= least and distance(self, a.position, b.position) <= reach then
        local reason = merge(self, a, b)
        joined = joined or not reason
        member.apart = member.apart or relation == "makers" and reason and {from = other, reason = reason} or nil
      end
    end
  end
  return joined
end

---@param a tide.Step
---@param b tide.Step
---@return boolean
function group.is_before(a, b)
  return a.position < b.position or a.position == b.position and a.order < b.order
end

---@param a tide.Step
---@param b tide.Step
---@return boolean # whether they may run in either order
function group.commute(a, b)
  for writer, other in pairs {[a] = b, [b] = a} do
    local written = {}
    for _, storage in ipairs(writer.writes) do
      written[storage] = true
    end
    for i = 1, #other.reads + #other.writes do
      if written[other.reads[i] or other.writes[i - #other.reads]] then
        return false
      end
    end
  end
  return not (a.is_barrier or b.is_barrier)
end

---@param step tide.Step
---@return tide.Step[] # the step; or the ops themselves, if it is a group of nothing but their substitutes
local function unless_substitutes(step)
  for _, member in ipairs(step.members or NONE) do
    if member.is_repeat or member.formula.needs_kernel or not member.formula.is_substitute then
      return {step}
    end
  end
  for _, member in ipairs(step.members or NONE) do
    member.formula, member.reads = nil, {}
    views.replace(member.arguments, views.is, function(view) table.insert(member.reads, view.storage) end)
  end
  return step.members or {step}
end

---@param program tide.Program
function group.run(program)
  local self, members, steps, largest = link(program.steps), {}, {}, 0
  for i, step in ipairs(program.steps) do
    members[#members + 1], step.order = step.members and step.members[1], i
    largest = math.max(largest, step.count or 0)
  end
  join_all(self, members, "twins", 0, 0)
  -- Neighbours go first, so that a sum that runs through all the layers does not pull their work together. Large ones
  -- go first, so that a row's statistics join their row and not each other.
  for _, reach in ipairs {0, math.huge} do
    for _, least in ipairs {largest / 16, largest / 256, 0} do
      repeat
        local joined = join_all(self, members, "makers", reach, least)
      until not (joined or join_all(self, members, "siblings", reach, least))
    end
  end
  for _, step in ipairs(program.steps) do
    steps[#steps + 1], step.needs, step.feeds = not step.is_merged and step or nil, nil, nil
  end
  table.sort(steps, group.is_before)
  program.steps = steps
end

---Has ops run as they are if nothing has joined their substitutes, not even a product.
---@param program tide.Program
function group.restore_ops(program)
  local steps = {}
  for _, step in ipairs(program.steps) do
    for _, kept in ipairs(unless_substitutes(step)) do
      steps[#steps + 1] = kept
    end
  end
  program.steps = steps
end

return group
