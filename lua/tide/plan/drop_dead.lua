-- Drops the work whose results nobody reads, and finds what each group must load and store. It walks backwards, so that
-- a whole dead chain goes in one pass.
local views = require "tide.plan.views"

---@param group tide.Step
---@param needed table<tide.Storage, true> after the group
---@param overwrite fun(access: tide.Access)
local function trim(group, needed, overwrite)
  local members, wanted, written, stores, loads = {}, {}, {}, {}, {}
  for i = #group.members, 1, -1 do
    local member = group.members[i]
    local output = member.formula.output
    local stored = (needed[output.storage] or member.is_timed) and not written[output.key] and not member.is_repeat
    if stored or wanted[output.key] then
      table.insert(members, 1, member)
      stores[#stores + 1] = stored and output or nil
      wanted[output.key], written[output.key] = nil, true
      for _, input in ipairs(member.formula.inputs) do
        wanted[input.key] = input
      end
    end
  end
  group.members, group.stores, group.loads, group.reads, group.writes = members, stores, loads, {}, {}
  for i, output in ipairs(stores) do
    group.writes[i] = output.storage
    overwrite(output)
  end
  for _, member in ipairs(members) do
    for _, input in ipairs(member.formula.inputs) do
      if wanted[input.key] and not input.is_sum then
        loads[#loads + 1], group.reads[#loads + 1], wanted[input.key] = input, input.storage, nil
      end
    end
  end
  for _, factor in ipairs(group.product and group.product.factors or {}) do
    table.insert(group.reads, factor.storage)
  end
end

---@param step tide.Step a `zero_grad`
---@param needed table<tide.Storage, true>
local function trim_clearing(step, needed)
  local grads = {}
  step.reads = {}
  for _, grad in ipairs(step.arguments[1]) do
    if needed[grad.storage] then
      grads[#grads + 1], step.reads[#grads + 1] = grad, grad.storage
    end
  end
  step.arguments[1], step.writes = grads, step.reads
end

---@param program tide.Program
return function(program)
  local needed, tiles, live = {}, {}, {}
  for _, storage in ipairs(program.storages) do
    needed[storage] = storage.lasts or storage.returned or nil
  end
  ---@param access tide.Access
  local function overwrite(access)
    local storage = access.storage
    tiles[storage] = tiles[storage] or {}
    table.insert(tiles[storage], access)
    if (views.is_whole(access) or views.are_tiles(tiles[storage])) and not (storage.lasts and program.has_foreign) then
      needed[storage] = nil
    end
  end
  for i = #program.steps, 1, -1 do
    local step = program.steps[i]
    local group = step.members and step or step.formula and {members = {step}}
    local is_live = step.has_effects or step.is_timed
    if group then
      trim(group, needed, overwrite)
      is_live = group.stores[1]
    elseif step.name == "zero_grad" then
      trim_clearing(step, needed)
    end
    for _, storage in ipairs(step.writes) do
      is_live = is_live or needed[storage]
    end
    if is_live and step.overwrites then
      overwrite(step.overwrites)
    end
    for _, storage in ipairs(is_live and step.reads or {}) do
      needed[storage], tiles[storage] = true, nil
    end
    live[i] = is_live
  end
  local steps = {}
  for i, step in ipairs(program.steps) do
    steps[#steps + 1] = live[i] and step or nil
  end
  program.steps = steps
end
