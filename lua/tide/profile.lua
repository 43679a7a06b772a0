-- tide.profile: where a function's time goes, kernel by kernel.
local check = require "tide.check"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local observe = require "tide.observe"
local report = require "tide.report"
local util = require "tide.util"

local PRINTED_ROWS, NAME_WIDTH, MAX_OPS = 40, 56, 1e6
local TRACKS = {"host ops", "GPU kernels", "transfers between GPUs"}

---One run of a kernel on the GPU, or of an op on the host.
---@class tide.ProfileEvent
---@field kernel string on the host, the op's name
---@field op string
---@field backward? string the op whose backward pass it belongs to
---@field place string such as "train.lua:12"
---@field shapes string of the op's tensor arguments
---@field start number seconds since the profile began
---@field seconds number
---@field waited? number seconds before `start` in which the kernel was launched, but waited for the one before it
---@field launch? integer
---@field blocks? integer
---@field threads? integer
---@field registers? integer
---@field shared_bytes? integer

---@class tide.ProfileRow
---@field kernel string
---@field op string
---@field backward? string
---@field place string
---@field calls integer
---@field seconds number of all its calls

---@class tide.Profile
---@field device tide.Device
---@field rows tide.ProfileRow[] one for each kernel, op and line, longest first
---@field events tide.ProfileEvent[] what the device ran, in order
---@field ops tide.ProfileEvent[] what the host ran, in order; on the CPU these are the events
---@field seconds number the sum of the events' times
---@field span number from the start of the first event to the end of the last
local Profile = {}
Profile.__index = Profile

---@param event tide.ProfileEvent on the GPU
---@return integer # its place in TRACKS. NCCL has its own stream, and all other work shares one
local function track_of(event)
  return event.kernel:find("^nccl") and 3 or 2
end

---@param event tide.ProfileEvent|tide.ProfileRow
---@return string kernel
---@return string op
local function names(event)
  local kernel = #event.kernel > NAME_WIDTH and event.kernel:sub(1, NAME_WIDTH - 3) .. "..." or event.kernel
  return kernel, event.op .. (event.backward and " (backward of " .. event.backward .. ")" or "")
end

---@param self tide.Profile
---@param rows any[][]
---@param alignment string
---@param kernel_column integer left out on the CPU, where it repeats the op
---@return string
local function tabulate(self, rows, alignment, kernel_column)
  for _, row in ipairs(self.device == "cpu" and rows or {}) do
    table.remove(row, kernel_column)
  end
  return ("%s\n%d %s on %s took %s, over a span of %s"):format(report.table(rows, alignment), #self.events,
    self.device == "cpu" and "ops" or "kernels", self.device, report.duration(self.seconds), report.duration(self.span))
end

---The kernels by time, as `print` shows them.
---@param most? integer how many rows; default 40, and the rest are summed in one more
---@return string
function Profile:table(most)
  most = check.integer("table", "most", most or PRINTED_ROWS, 0)
  local rows, shown = {{"share", "total", "calls", "mean", "kernel", "op", "line"}}, {}
  local rest = {kernel = "", op = ("(%d more rows)"):format(#self.rows - most), place = "", calls = 0, seconds = 0}
  for i, row in ipairs(self.rows) do
    shown[math.min(i, most + 1)] = i <= most and row or rest
    if i > most then
      rest.calls, rest.seconds = rest.calls + row.calls, rest.seconds + row.seconds
    end
  end
  for i, row in ipairs(shown) do
    local kernel, op = names(row)
    rows[i + 1] = {("%.1f%%"):format(100 * row.seconds / self.seconds), report.duration(row.seconds), row.calls,
      report.duration(row.seconds / row.calls), kernel, op, row.place}
  end
  return tabulate(self, rows, "rrrr", 5)
end

---Every kernel in the order that it ran, with its start, the idle gap before it, and its time, in microseconds.
---@return string
function Profile:timeline()
  local rows, first = {{"start", "gap", "time", "blocks", "kernel", "op", "line", "inputs"}}, self.events[1]
  local finish = first and first.start
  for i, event in ipairs(self.events) do
    local kernel, op = names(event)
    rows[i + 1] = {("%.1f"):format((event.start - first.start) * 1e6), ("%.1f"):format((event.start - finish) * 1e6),
      ("%.1f"):format(event.seconds * 1e6), event.blocks and event.blocks .. "x" .. event.threads or "", kernel, op,
      event.place, event.shapes}
    finish = math.max(finish, event.start + event.seconds)
  end
  return tabulate(self, rows, "rrrr", 5)
end

---Writes a Chrome trace, which Perfetto opens, with the host's ops, the GPU's kernels and NCCL's on a track each.
---@param path string
function Profile:save(path)
  local entries, named = {}, {}
  for side, events in ipairs {self.ops, self.device == "cuda" and self.events or nil} do
    for _, event in ipairs(events) do
      local track = side == 1 and 1 or track_of(event)
      if not named[track] then
        entries[#entries + 1] = {ph = "M", name = "thread_name", pid = 1, tid = track, args = {name = TRACKS[track]}}
        named[track] = true
      end
      -- Perfetto drops slices that overlap at all, so each is a nanosecond short, which its rounding cannot undo.
      local first, last = math.floor(event.start * 1e9 + 0.5), math.floor((event.start + event.seconds) * 1e9 + 0.5)
      entries[#entries + 1] = {ph = "X", name = report.utf8(event.kernel), pid = 1, tid = track,
        ts = first / 1e3, dur = math.max(last - first - 1, 0) / 1e3,
        args = {op = report.utf8(select(2, names(event))), line = report.utf8(event.place), inputs = event.shapes,
          blocks = event.blocks, threads = event.threads, registers = event.registers,
          shared_bytes = event.shared_bytes, waited_us = event.waited and event.waited * 1e6}}
    end
  end
  files.replace("profile", path, json.encode("profile", {traceEvents = entries}) .. "\n")
end

check.methods(Profile, "a profile")
Profile.__tostring = Profile.table

---@param events tide.ProfileEvent[]
---@param ops tide.ProfileEvent[]
---@param device tide.Device
---@return tide.Profile
local function summarise(events, ops, device)
  local rows, by_key, seconds, span = {}, {}, 0, 0
  for _, event in ipairs(events) do
    local key = table.concat({event.kernel, event.op, event.backward or "", event.place}, "\0")
    local row = by_key[key]
    if not row then
      row = {kernel = event.kernel, op = event.op, backward = event.backward, place = event.place, calls = 0,
        seconds = 0}
      by_key[key], rows[#rows + 1] = row, row
    end
    row.calls, row.seconds = row.calls + 1, row.seconds + event.seconds
    seconds, span = seconds + event.seconds, math.max(span, event.start + event.seconds - events[1].start)
  end
  table.sort(rows, function(a, b)
    return a.seconds > b.seconds
  end)
  local result = {device = device, rows = rows, events = events, ops = ops, seconds = seconds, span = span}
  return setmetatable(result, Profile)
end

---@param a tide.ProfileEvent
---@param b tide.ProfileEvent
---@return boolean
local function starts_first(a, b)
  return a.start < b.start or a.start == b.start and a.seconds < b.seconds
end

---A graph may launch a kernel early, which then only waits until the earlier ones of its stream have ended.
---@param events tide.ProfileEvent[] get the times of their work alone, and are sorted by those
local function leave_out_waits(events)
  local busy_until = {}
  table.sort(events, starts_first)
  for _, event in ipairs(events) do
    local track, finish = track_of(event), event.start + event.seconds
    local free = busy_until[track] or event.start
    if free > event.start then
      event.waited, event.start, event.seconds = free - event.start, free, math.max(finish - free, 0)
    end
    busy_until[track] = math.max(free, finish)
  end
  table.sort(events, starts_first)
end

---@param ops tide.ProfileEvent[]
---@return tide.ProfileEvent[] # what the GPU ran, each with the op that launched it
local function finish_trace(ops)
  local events, tags = native.stop_trace()
  for _, event in ipairs(events) do
    local op = ops[tags[event.launch]] or {op = "-", place = "", shapes = ""}
    event.op, event.backward, event.place, event.shapes = op.op, op.backward, op.place, op.shapes
  end
  leave_out_waits(events)
  return events
end

---@param ops tide.ProfileEvent[] gets an entry for each call
---@return function observer
local function recorder(ops)
  local began = native.clock()
  ---@param entry table
  ---@param ... any
  ---@return any ...
  local function finish(entry, ...)
    entry.seconds = native.clock() - began - entry.start
    native.tag_launches(0)
    return ...
  end
  return function(name, op, ...)
    if #ops >= MAX_OPS then
      check.fail("profile: the function ran more than %d ops; profile less work", MAX_OPS)
    end
    local entry, shapes = {kernel = name, op = name, seconds = 0}, {}
    for i = 1, select("#", ...) do
      local x = select(i, ...)
      shapes[#shapes + 1] = native.is_tensor(x) and x:dtype() .. check.shape_text(x:shape()) or nil
    end
    entry.shapes, entry.place, entry.backward = table.concat(shapes, " "), observe.origin()
    entry.start, ops[#ops + 1] = native.clock() - began, entry
    native.tag_launches(#ops)
    return finish(entry, op(...))
  end
end

local check_options = check.options "profile"

---Calls a function once, and gives its kernels by time, each with the op and the Lua line that launched it. On the CPU
---it times the ops. Call the function beforehand, or the profile includes compilation and tuning.
---
---Options: `trace`, a file for a Chrome trace; `graphs` (default false) lets captured functions replay their graphs,
---which shows the true gaps between kernels but not their lines; `device` (default the default device).
---
---Example:
---    local x = tide.randn {256, 256}
---    print(tide.profile(function() x:matmul(x):relu() end))
---@param fn function
---@param options? {trace: string?, graphs: boolean?, device: tide.Device?}
---@return tide.Profile
local function profile(fn, options)
  observe.check("profile", fn)
  options = check_options("profile", options)
  local device = options.device or native.default_device()
  local on_gpu = check.choice("profile", "device", device, {cpu = false, cuda = true})
  if options.trace then
    files.replace("profile", options.trace, "", true) -- a bad path should not cost the run
  end
  if on_gpu then
    native.start_trace()
  end
  local ops, events = {}, {}
  util.finally(function()
    events = on_gpu and finish_trace(ops) or ops
  end, pcall(observe.run, recorder(ops), not options.graphs and "planned" or nil, fn))
  native.synchronize()
  local result = summarise(events, ops, device)
  if options.trace then
    result:save(options.trace)
  end
  return result
end

return profile
