-- The Lua state that a captured function depends on. A graph replays only GPU work, so code that branches on a field
-- reads it through here, and the graph is then used only while that field is unchanged. Writes are made again.
local native = require "tide.native"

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

---The modules' hooks. A captured function may run any of them, so their variables count as its own.
---@type table<{fn: function}, true>
watch.hooks = setmetatable({}, {__mode = "k"})

---@type table<tide.Tensor, integer> the write count of each marked tensor, as it was then
local marks = setmetatable({}, {__mode = "k"})

---Whether each tensor is marked and unwritten since, as a field that can be watched like any other.
local unwritten = setmetatable({}, {
  __index = function(_, x)
    return marks[x] ~= nil and marks[x] == native.write_count(x)
  end,
  __newindex = function(_, x, marked)
    marks[x] = marked and native.write_count(x) or nil
  end,
})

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
  if log and native.is_tensor(value) then -- it may lie in the graph's own memory, where a replay counts no writes
    note(unwritten, value, false)
  end
  return value
end

---Marks a tensor until the next write to it, or takes the mark off.
---@param x tide.Tensor
---@param marked boolean
function watch.mark(x, marked)
  watch.write(unwritten, x, marked)
end

---@param x tide.Tensor
---@return boolean
function watch.is_marked(x)
  if marks[x] and not unwritten[x] then -- the function that is being watched wrote it, and so will its replays
    watch.mark(x, false)
  end
  return watch.read(unwritten, x)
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
  for x, count in pairs(marks) do -- drops the outdated, so that is_marked can tell fn's writes from earlier ones
    marks[x] = select(2, pcall(native.write_count, x)) == count and count or nil -- a weak key outlives its finaliser
  end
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
