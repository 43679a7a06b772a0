-- The LuaJIT that Debian 12 has compiles two kinds of trace that crash the process. Now and then `pairs` gets a 32-bit
-- exchange of the pointer that its helper returns (LuaJIT's bug 829). And a side trace that returns through a recursion
-- moves the C stack each time round (bug 1169). Such a trace is thrown away before it runs, and its function is left to
-- the interpreter.
--
-- When it gives up on a loop over `pairs`, the loop goes on by key instead of by index. Older traces still take that
-- key for an index, and so end the loop early or never (bug 827). They are thrown away too.
local jit, jit_util = jit --[[@as any]], require "jit.util" --[[@as any]] -- LuaLS declares them wrongly

local CALL_THEN_EXCHANGE = "\xE8()....\x92" -- call rel32; xchg edx, eax
local ITERN = 70 -- the bytecode of a loop that goes by index

---@param address number
---@return boolean # whether one of the VM's helpers starts there, so that the bytes are not parts of other code
local function is_helper(address)
  local index = 0
  while jit_util.ircalladdr(index) and jit_util.ircalladdr(index) ~= address do
    index = index + 1
  end
  return jit_util.ircalladdr(index) ~= nil
end

-- Not where the trace stops, which may be a C function. It is weak, as a closure may hold tensors.
local started = setmetatable({}, {__mode = "v"})

---@param trace integer
---@return boolean
local function exchanges_result(trace)
  local code, start = jit_util.tracemc(trace)
  for at in code:gmatch(CALL_THEN_EXCHANGE) do
    local a, b, c, d = code:byte(at, at + 3)
    if is_helper(start + at + 3 + bit.tobit(a + 256 * (b + 256 * (c + 256 * d)))) then
      return true
    end
  end
  return false
end

---@param fn function
---@param pc integer
---@return boolean
local function goes_by_index(fn, pc)
  return bit.band(jit_util.funcbc(fn, pc), 0xFF) == ITERN
end

---@param event string
---@param trace integer
---@param fn function
---@param pc integer
---@param parent? integer
local function check_trace(event, trace, fn, pc, parent)
  if event == "start" then
    started.within, started.is_side = jit_util.funcinfo(fn).linedefined and fn or started.within, parent ~= nil
    started.loop = not parent and started.within == fn and goes_by_index(fn, pc) and pc
  elseif event == "abort" and started.loop and not goes_by_index(started.within, started.loop) then
    jit.flush()
  elseif event == "stop"
    and (started.is_side and jit_util.traceinfo(trace).linktype == "down-recursion" or exchanges_result(trace)) then
    if started.within then
      jit.off(started.within)
    end
    jit.flush()
  end
end

if jit.arch == "x64" and jit.version_num == 20100 then -- later ones are numbered 20199
  jit.attach(check_trace, "trace")
end
