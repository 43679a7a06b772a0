-- Finds `a:lt(b) or c` in a function's bytecode. Tracing cannot: Lua takes the left side for true, and skips the right.
local util = require "jit.util"

local band, rshift = bit.band, bit.rshift

local FIRST_TEST, LAST_TEST, TGETS, CALLM, CALL = 12, 15, 57, 65, 66 -- LuaJIT 2.1's; the tests are ISTC to ISF
local TESTS = {}
for name in ("eq ne lt le gt ge isnan isinf isfinite logical_not logical_and logical_or logical_xor"):gmatch("%S+") do
  TESTS[name] = true
end

---@param fn function
---@return string? name of a comparison whose result Lua itself tests for truth
---@return string? place of that test
return function(fn)
  local names = {} -- of the field that each register was last loaded from
  for at = 1, (type(fn) == "function" and util.funcinfo(fn).bytecodes or 0) - 2 do
    local code, following = assert(util.funcbc(fn, at)), assert((util.funcbc(fn, at + 1)))
    local op, register, next_op = band(code, 255), band(rshift(code, 8), 255), band(following, 255)
    local tested = next_op >= FIRST_TEST and next_op <= LAST_TEST and rshift(following, 16) == register
    if (op == CALL or op == CALLM) and tested and TESTS[names[register]] then
      return names[register], util.funcinfo(fn, at).loc
    end
    names[register] = op == TGETS and util.funck(fn, -1 - band(rshift(code, 16), 255))
  end
end
