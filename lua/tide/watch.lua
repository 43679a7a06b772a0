-- The Lua state that a captured function depends on. A graph replays only GPU work, so code that branches on a field
-- reads it through here, and the graph is then used only while that field is unchanged. Writes are made again.
local watch = {}

---@class tide.Watched
---@field holder table
---@field key any
---@field before any
---@field after any
---@field was_read boolean whether it was read before it was written

---@type {list: tide.Watched[], index: table<table, table<any, tide.Watched>>}?
local log

---Counts the changes that outdate every graph, such as a parameter moving to new memory.
watch.world = {changes = 0}

---While this is set, captured functions run op by op, so that each op can be observed.
watch.eager = false

---@param holder table
---@param key any
---@param reading boolean
local function note(holder, key, reading)
  if not log then
    return
  end
  local keys = log.index[holder] or {}
  log.index[holder] = keys
  if not keys[key] then
    keys[key] = {holder = holder, key = key, before = holder[key], was_read = reading}
    log.list[#log.list + 1] = keys[key]
  end
end

---@param holder table
---@param key any
---@return any
function watch.read(holder, key)
  note(holder, key, true)
  return holder[key]
end

---@generic T
---@param holder table
---@param key any
---@param value T
---@return T value
function watch.write(holder, key, value)
  note(holder, key, false)
  holder[key] = value
  return value
end

---Outdates every graph.
function watch.change_world()
  watch.world.changes = watch.world.changes + 1
end

---Calls a function in protected mode, and notes what it reads and writes.
---@param fn function
---@param argument any
---@return tide.Watched[] watched
---@return boolean ok
---@return any result or the error
function watch.during(fn, argument)
  local list = {}
  log = {list = list, index = {}}
  watch.read(watch.world, "changes")
  local ok, result = pcall(fn, argument)
  log = nil
  for _, entry in ipairs(list) do
    entry.after = entry.holder[entry.key]
  end
  return list, ok, result
end

return watch
