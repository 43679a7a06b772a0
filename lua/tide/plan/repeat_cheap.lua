-- Has a group compute a value again, where that moves fewer bytes than storing and loading it, and keeps no more of
-- them alive. So backward finds an activation from what is kept anyway.
local epilogues = require "tide.plan.epilogues"
local formulas = require "tide.plan.formulas"
local group = require "tide.plan.group"
local util = require "tide.util"
local views = require "tide.plan.views"

local MAX_DEPTH = 8
local FAR = 4 -- steps, beyond which keeping a value is worth avoiding

---@class tide.Usage what the grouped program does with one storage
---@field writes {at: integer, member: tide.Member?}[]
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
    for _, storage in ipairs(step.is_foreign and program.storages or {}) do -- it may be any that lasts
      usage[storage].writes[#usage[storage].writes + 1] = storage.lasts and {at = at} or nil
    end
    for _, member in ipairs(step.members or {}) do
      local writes = usage[member.formula.output.storage].writes
      writes[#writes + 1] = not member.is_repeat and {at = at, member = member} or nil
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
---@field step tide.Step the group
---@field held table<string|integer, true> the keys that it loads, and the indices of its members
---@field members? tide.Step[] all, with those that are repeated
---@field loads? tide.Access[] those that are new
---@field bytes? integer of these

---@param way tide.Repeat
---@param access tide.Access
---@return tide.Member? # the one op that makes it, if that would give the same when run in the group
local function maker_of(way, access)
  local use = way.usage[access.storage]
  local made = use.writes[1]
  local member = #use.writes == 1 and made.at < way.at and not (access.storage.lasts or use.is_compared) and made.member
  if not member then
    return nil
  end
  local formula = member.formula
  if formula.output.key ~= access.key or formula.count ~= way.step.count
    or access.count ~= formula.count or formula.row and formula.row ~= way.step.row then
    return nil
  end
  for _, input in ipairs(formula.inputs) do
    for _, write in ipairs(way.usage[input.storage].writes) do
      local is_before = write.at < made.at or write.at == made.at and write.member.index < member.index
      if not (is_before or write.at > way.at) then
        return nil
      end
    end
  end
  return member
end

---The cheapest way to compute a value from others.
---@param way tide.Repeat
---@param member tide.Member its maker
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

---@param usage table<tide.Storage, tide.Usage>
---@param step tide.Step
---@param at integer
---@param value tide.Access
---@return tide.Repeat? # nil unless the step is a group that loads just that view of the storage, and can compute it
local function way_to(usage, step, at, value)
  local way, members, loads = {usage = usage, step = step, at = at, held = {}}, {}, {}
  for _, input in ipairs(step.loads or {}) do
    if input.storage == value.storage and input.key ~= value.key then
      return nil
    end
    way.held[input.key] = true
  end
  local maker = step.members and maker_of(way, value)
  if not maker or expand(way, maker, 1, members, loads) == math.huge then
    return nil
  end
  way.members, way.loads, way.bytes = {unpack(step.members)}, {}, 0
  for _, member in ipairs(step.members) do
    way.held[member.index] = true
  end
  for _, member in ipairs(members) do
    way.members[#way.members + 1] = not way.held[member.index] and util.merged(member, {is_repeat = true}) or nil
    way.held[member.index] = true
  end
  for _, input in ipairs(loads) do
    if not way.held[input.key] then
      way.loads[#way.loads + 1], way.bytes, way.held[input.key] = input, way.bytes + views.bytes(input), true
    end
  end
  table.sort(way.members, function(a, b) return a.index < b.index end)
  local fits = #way.members <= group.MAX_MEMBERS and #step.loads + #way.loads <= group.MAX_LOADS + 1
  return fits and group.dimensions(way.members, step.count, step.row) and way or nil
end

---@param use tide.Usage
---@param ways tide.Repeat[]
---@return integer? # the last step that would still load it
local function last_without(use, ways)
  local gone, last = {}, nil
  for _, way in ipairs(ways) do
    gone[way.at] = true
  end
  for at in pairs(use.loads) do
    last = not gone[at] and math.max(last or 0, at) or last
  end
  return last
end

---@param value tide.Access
---@param ways tide.Repeat[]
---@param aim "traffic"|"memory"
---@return boolean # whether they save that, and cost neither
local function pays(value, ways, aim)
  local usage, bytes, read, until_step = ways[1].usage, views.bytes(value), 0, {}
  local use = usage[value.storage]
  for _, way in ipairs(ways) do
    read = read + way.bytes
    for _, input in ipairs(way.loads) do
      until_step[input.storage] = not input.storage.lasts and way.at or nil
    end
  end
  local last, kept = value.storage.returned and use.last or last_without(use, ways), 0 -- in bytes times steps
  for storage, at in pairs(until_step) do
    kept = kept + storage.bytes * math.max(at - usage[storage].last, 0)
  end
  local saved, freed = bytes * (#ways + (last and 0 or 1)), bytes * (use.last - (last or use.writes[1].at))
  local slack = 1 + 1 / 16 -- for a row's statistics, or a weight
  return read <= saved * slack and kept <= freed * slack + bytes * (use.last - use.writes[1].at) / 16
    and (read * slack < saved or aim == "memory" and kept * slack < freed)
end

---@param value tide.Access
---@param way tide.Repeat
local function take(value, way)
  local step, use, loads = way.step, way.usage[value.storage], assert(way.loads)
  for _, input in ipairs(loads) do
    local other = way.usage[input.storage]
    other.loads[way.at], other.last = true, math.max(other.last or 0, way.at)
  end
  for _, input in ipairs(step.loads) do
    loads[#loads + 1] = input.key ~= value.key and input or nil
  end
  step.members, step.loads, use.last = way.members, loads, last_without(use, {way})
  use.loads[way.at] = nil
end

---@param steps tide.Step[]
---@param usage table<tide.Storage, tide.Usage>
---@param value tide.Access that a group stores
---@param aim "traffic"|"memory"
local function consider(steps, usage, value, aim)
  local ways = {}
  for at in pairs(usage[value.storage].loads) do
    ways[#ways + 1] = way_to(usage, steps[at], at, value)
  end
  table.sort(ways, function(a, b) return a.at < b.at end)
  local all = ways[1] and pays(value, ways, aim)
  for i = #ways, 1, -1 do
    if all or pays(value, {ways[i]}, aim) then
      take(value, ways[i])
    end
  end
end

---@param program tide.Program
local function in_groups(program)
  local usage = survey(program)
  for _, aim in ipairs {"traffic", "memory"} do
    for _, step in ipairs(program.steps) do
      for i = #(step.stores or {}), 1, -1 do -- in the order of their makers
        consider(program.steps, usage, step.stores[i], aim)
      end
    end
  end
end

---@param program tide.Program
---@param usage table<tide.Storage, tide.Usage>
---@param at integer the place of an epilogue
---@param storage tide.Storage that the step before it reads
---@return boolean # whether the epilogue now stores the same values, and that step has been given those instead
local function store_again(program, usage, at, storage)
  local step, reader, use = program.steps[at], program.steps[at - 1], usage[storage]
  local maker = use.last == at - 1 and not storage.returned and use.writes[1] and use.writes[1].member
  if not (maker and views.is_whole(maker.formula.output)) then
    return false
  end
  local value, before = maker.formula.output, use.writes[1].at
  for place in pairs(use.loads) do
    before = place < use.last and math.max(before, place) or before
  end
  local way = at - before > FAR and way_to(usage, step, at, value)
  if not way or way.bytes > 0 then
    return false
  end
  local copy = program:temporary(value.dtype, value.count)
  table.insert(way.members, formulas.step(util.merged {name = "copy", place = reader.place, index = math.huge}, {
    count = value.count, operands = {value}, inputs = {value}, output = copy, is_copy = true, needs_kernel = true,
    build = function(_, x) return x end,
  }))
  local larger = util.merged(step, {members = way.members, stores = {copy, unpack(step.stores)}})
  if program.device == "cuda" and (not epilogues.is_hidden(larger) or epilogues.kernel_obstacle(program, larger)) then
    return false
  end
  step.members = way.members
  reader.arguments = views.replace(reader.arguments, views.is, function(view)
    return views.new(view.storage == storage and copy.storage or view.storage, view.dtype, view.offset, view.shape,
      view.strides)
  end)
  for i, read in ipairs(reader.reads) do
    reader.reads[i] = read == storage and copy.storage or read
  end
  return true
end

---An op that is not fused, such as a weight's gradient, can take its input from an epilogue beside it. So a hidden
---layer is not kept beside what it was made from.
---@param program tide.Program
local function for_neighbours(program)
  local steps, usage, swapped = program.steps, survey(program), {}
  for at = 2, #steps do
    local reader = steps[at - 1]
    for _, storage in ipairs(steps[at].product and not reader.members and group.commute(reader, steps[at])
      and reader.reads or {}) do
      if store_again(program, usage, at, storage) then
        swapped[#swapped + 1] = at
        break
      end
    end
  end
  for _, at in ipairs(swapped) do
    steps[at - 1], steps[at] = steps[at], steps[at - 1]
  end
end

return {in_groups = in_groups, for_neighbours = for_neighbours}
