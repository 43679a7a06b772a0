-- Runs trials in a process of their own: a crash or a hang ends only that, and the file `trial` says where.
local ffi = require "ffi"

ffi.cdef [[
  unsigned alarm(unsigned seconds);
  int setrlimit(int resource, const uint64_t limits[2]);
]]

local harness = {}

local RLIMIT_AS, SPARE_BYTES, PATIENCE_SECONDS = 9, 2 ^ 29, 120

local journal, reported, faults, trials = assert(io.open("trial", "w")), {}, 0, 0

-- Makes an allocation of gigabytes fail, where it would otherwise be granted and filled.
function harness.limit_memory()
  local status = assert(io.open "/proc/self/status")
  local bytes = status:read("*a"):match("VmSize:%s*(%d+)") * 1024 + SPARE_BYTES
  status:close()
  assert(ffi.C.setrlimit(RLIMIT_AS, ffi.new("uint64_t[2]", bytes, bytes)) == 0)
end

-- Gives what pcall gives.
function harness.try(description, fn, ...)
  trials = trials + 1
  journal:seek "set"
  journal:write(description, (" "):rep(2000 - #description))
  journal:flush()
  ffi.C.alarm(PATIENCE_SECONDS)
  return pcall(fn, ...)
end

-- Whether Lua itself raised it, from inside tide.
function harness.is_raw(message)
  return message:find("lua/tide/[%w_/]+%.lua:%d+:") or message:find("bad argument #") or message == "not enough memory"
end

function harness.fault(description, message)
  local kind = description:match("^%S*") .. message:gsub("%d+", ""):sub(1, 50)
  if not reported[kind] then
    reported[kind], faults = true, faults + 1
    print(("FAULT %s\n  in %s"):format(message:sub(1, 300), description))
  end
end

function harness.finish()
  print(("%d trials, %d faults"):format(trials, faults))
  io.stdout:flush() -- a sanitizer that finds a leak ends the process first
  os.exit(faults == 0, true)
end

return harness
