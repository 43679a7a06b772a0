local jit_util = require "jit.util"

describe("the guard against LuaJIT's bad traces", function()
  -- No Lua is known that makes the compiler err so at will, so the guard is shown made-up machine code.
  local function traces_left(code, start)
    local tracemc, numbers, sum = jit_util.tracemc, {}, 0
    for i = 1, 1000 do
      numbers["key" .. i] = i
    end
    local add_up = assert(load "local sum = 0 for _, x in pairs(...) do sum = sum + x end return sum")
    jit.flush()
    jit_util.tracemc = function() return code, start end
    for _ = 1, 3 do
      sum = sum + add_up(numbers)
    end
    jit_util.tracemc = tracemc
    local is_left = jit_util.traceinfo(1) ~= nil
    assert.equal(3 * 500500, sum)
    return is_left
  end

  local spec = jit.arch == "x64" and jit.version_num == 20100 and it or pending
  spec("drops a trace that exchanges a helper's result, and no other", function()
    local helper = jit_util.ircalladdr(0)
    assert.is_false(traces_left("\x90\xE8\xF0\xFF\xFF\xFF\x92", helper + 10))
    assert.is_true(traces_left("\x90\xE8\xF0\xFF\xFF\xFF\x92", helper + 11))
    assert.is_true(traces_left("\x90\xE8\xF0\xFF\xFF\xFF\x90", helper + 10))
  end)

  spec("drops a side trace that returns through a recursion, and no other", function()
    local function side_traces(linktype)
      local traceinfo, count = jit_util.traceinfo, 0
      local branching = assert(load "local n = 0 for i = 1, 999 do n = n + (i % 3 == 0 and 1 or 2) end return n")
      jit.flush()
      jit_util.traceinfo = function() return {linktype = linktype} end
      assert.equal(1665, branching())
      jit_util.traceinfo = traceinfo
      while traceinfo(count + 2) do
        count = count + 1
      end
      return count
    end
    assert.equal(0, side_traces "down-recursion")
    assert.is_true(side_traces "root" > 0)
  end)

  it("keeps a loop over pairs whole after the compiler gives up on it", function()
    local first_wrong_round = assert(load [[
      local rows = {a = {1, 2, 3}, b = {4, 5, 6}, c = {7, 8, 9}, d = {1, 2, 3}, e = {4, 5, 6}}
      local function leave_trace(...) for _ = 1, 100 do end end
      for round = 1, 2e5 do
        leave_trace()
        local seen = 0
        for _, row in pairs(rows) do
          for _ in pairs(row) do end
          seen = seen + 1
          if seen > 5 then break end
        end
        if seen ~= 5 then return round end
      end
    ]])
    jit.flush()
    assert.is_nil(first_wrong_round())
  end)
end)
