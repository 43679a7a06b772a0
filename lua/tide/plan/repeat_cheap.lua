-- Has a group compute a value again, where that moves fewer bytes than storing and loading it, and keeps no more of
-- them alive. So backward finds an activation from what is kept anyway.
local group = require "tide.plan.group"
local util = require "tide.util"
local views = require "tide.plan.views"

local MAX_DEPTH = 8

---@class tide.Usage what the grouped program does with one storage
---@field writes {at: integer, member: tide.Step?}[]
---@field loads table<integer, true> by the number of the step
---@field last integer? the last step that loads it
---@field is_compared? boolean so all must see the very same value

---@param program tide.Program
---@return table<tide.Storage, tide.Usage>
local function survey(program)
  local usage = {}
  for _, storage in ipairs(program.storages) do
    usage[storage] = {writes = {}, loads = {}}
  end
  for at, step in ipairs(program.steps) do
    for _, storage in ipairs(step.reads) do
      usage[storage].loads[at], usage[storage].last = true, at
    end
    for _, storage in ipairs(not step.members and step.writes or {}) do
      table.insert(usage[storage].writes, {at = at})
    end
    for _, member in ipairs(step.members or {}) do
      table.insert(usage[member.formula.output.storage].writes, {at = at, member = member})
      for _, input in ipairs(member.formula.is_discontinuous and member.formula.inputs or {}) do
        usage[input.storage].is_compared = true
      end
    end
  end
  return usage
end

---@class tide.Repeat a way to get a value in one group
---@field usage table<tide.Storage, tide.Usage>
---@field at integer the group's place
---@field count integer of its loop
---@field foreign integer the last step before it that was given another library's memory
---@field held table<string, any> the keys that it loads or computes already

---@param way tide.Repeat
---@param access tide.Access
---@return tide.Step? # the one op that makes it, if that would give the same when run in the group
local function maker_of(way, access)
  local use = way.usage[access.storage]
  local made = #use.writes == 1 and use.writes[1]
  local member = made and made.at < way.at and not (access.storage.lasts or use.is_compared) and made.member
  local formula = member and member.formula
  if not formula or formula.reduces or formula.count ~= way.count or formula.output.key ~= access.key then
    return nil
  end
  for _, input in ipairs(formula.inputs) do
    for _, write in ipairs(way.usage[input.storage].writes) do
      local is_before = write.at < made.at or write.at == made.at and write.member.index < member.index
      if not (is_before or write.at > way.at) then
        return nil
      end
    end
    if input.storage.lasts and way.foreign > made.at then
      return nil
    end
  end
  return member
end

---The cheapest way to compute a value from others.
---@param way tide.Repeat
---@param member tide.Step its maker
---@param depth integer
---@param members tide.Step[] gets the ops, in order
---@param loads tide.Access[] gets what they load
---@return number bytes that are loaded
local function expand(way, member, depth, members, loads)
  local total = 0
  for _, input in ipairs(member.formula.inputs) do
    if not way.held[input.key] then
      local use, storage = way.usage[input.storage], input.storage
      local cost = (use.last or storage.lasts) and views.bytes(input) or math.huge
      local maker, member_count, load_count = depth < MAX_DEPTH and maker_of(way, input), #members, #loads
      local computed = maker and expand(way, maker, depth + 1, members, loads) or math.huge
      if computed >= cost then
        for i = math.max(#members, #loads), 1, -1 do
          members[i], loads[i] = i <= member_count and members[i] or nil, i <= load_count and loads[i] or nil
        end
        loads[#loads + 1] = input
      end
      total = total + math.min(cost, computed)
    end
  end
  members[#members + 1] = member
  return total
end

---@param way tide.Repeat
---@param step tide.Step
---@param value tide.Access one that the group loads
---@return boolean # whether it is now computed instead
local function try(way, step, value)
  local maker, use, members, loads = maker_of(way, value), way.usage[value.storage], {}, {}
  if not maker or expand(way, maker, 1, members, loads) == math.huge then
    return false
  end
  local bytes, read, kept, counted = views.bytes(value), 0, 0, {}
  for _, input in ipairs(loads) do
    if not counted[input.key] then
      local is_kept_anyway = input.storage.lasts or way.usage[input.storage].last >= way.at
      read, kept = read + views.bytes(input), kept + (is_kept_anyway and 0 or input.storage.bytes)
      counted[input.key] = true
    end
  end
  local is_alone = not value.storage.returned and next(use.loads) == way.at and next(use.loads, way.at) == nil
  local added = {}
  for _, member in ipairs(members) do
    added[#added + 1] = not counted[member] and util.merged(member, {is_repeat = true}) or nil
    counted[member] = true
  end
  for _, member in ipairs(step.members) do
    added[#added + 1] = member
  end
  table.sort(added, function(a, b) return a.index < b.index end)
  local slack = bytes / 16 -- for a row's statistics, or a weight
  if read > (is_alone and 2 or 1) * bytes + slack or kept > (use.last == way.at and bytes or 0) + slack
    or #added > group.MAX_MEMBERS or #step.loads + #loads > group.MAX_LOADS + 1
    or not group.dimensions(added, step.count, step.row) then
    return false
  end
  step.members, use.loads[way.at] = added, nil
  for _, member in ipairs(members) do
    way.held[member.formula.output.key] = true
  end
  for _, input in ipairs(loads) do
    local other = way.usage[input.storage]
    step.loads[#step.loads + 1], way.held[input.key] = not way.held[input.key] and input or nil, true
    other.loads[way.at], other.last = true, math.max(other.last or 0, way.at)
  end
  return true
end

---@param program tide.Program
return function(program)
  local usage, foreign = survey(program), 0
  for at, step in ipairs(program.steps) do
    foreign = step.is_foreign and at or foreign
    local way, i = {usage = usage, at = at, count = step.count, foreign = foreign, held = {}}, 1
    for _, input in ipairs(step.loads or {}) do
      way.held[input.key] = true
    end
    while step.members and step.loads[i] do
      if try(way, step, step.loads[i]) then
        table.remove(step.loads, i)
        i = 1
      else
        i = i + 1
      end
    end
  end
end
