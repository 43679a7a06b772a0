local support = require "spec.support"
local tide = require "tide"
local variables = require "tide.capture.variables"

-- Each case gives a function of x, and one that makes it multiply x by k in place of 1.
local cases = {
  ["an upvalue"] = "local n = 1; return function(x) return x * n end, function(k) n = k end",
  ["a global"] = "N = 1; return function(x) return x * N end, function(k) N = k end",
  ["a global that was not set"] = "return function(x) return x * (N or 1) end, function(k) N = k end",
  ["a string"] = "local n = '1'; return function(x) return x * tonumber(n) end, function(k) n = tostring(k) end",
  ["a tensor"] = "local n = tide.ones {1}; return function(x) return x * n end, function(k) n = tide.tensor {k} end",
  ["a function"] = [[local f = function(x) return x * 1 end
    return function(x) return f(x) end, function(k) f = function(x) return x * k end end]],
  ["an upvalue of a function that it calls"] = [[local n = 1
    function helper(x) return (function() return x * n end)() end
    local kit = {apply = function(x) return helper(x) end}
    return function(x) return kit.apply(x) end, function(k) n = k end]],
  ["a nested field"] = "local c = {a = {n = 1}}; return function(x) return x * c.a.n end, function(k) c.a.n = k end",
  ["a new field"] = "local c = {}; return function(x) return x * (c.n or 1) end, function(k) c.n = k end",
  ["an entry of a list"] = "local c = {1}; return function(x) return x * c[1] end, function(k) c[1] = k end",
  ["a field of a large table"] = [[local c = tide.ones {100}:totable(); c.n = 1
    return function(x) return x * c.n end, function(k) c.n = k end]],
  ["an inherited field"] = [[local base = {n = 1}; local c = setmetatable({}, {__index = base})
    return function(x) return x * c.n end, function(k) base.n = k end]],
  ["an option that only the library reads"] = [[local options = {scale = 1}
    return function(x)
      local q = tide.ones {1, 1, 1, 1}
      return tide.linear_attention(q, q, q, options):sum() * x
    end, function(k) options.scale = k end]],
  ["a field of a module"] = [[local Scale = tide.nn.Module "Scale"
    function Scale:forward(x) return x * (self.n or 1) end
    local model = tide.nn.Sequential(Scale())
    return model, function(k) model[1].n = k end]],
  ["a field of a layer"] = [[local norm = tide.nn.RMSNorm(1, {eps = 0})
    return function(x) return x / norm(tide.ones {1}) end, function(k) norm.eps = k ^ 2 - 1 end]],
  ["an upvalue of a fused function"] = [[local n = 1
    return tide.fuse(function(x) return x * n end), function(k) n = k end]],
  ["an upvalue of a captured function inside it"] = [[local n = 1
    local inner = tide.capture(function(x) return x * n end)
    return function(x) return inner(x) end, function(k) n = k end]],
}

local function compiled(source)
  return assert(load(source, "=case", "t", setmetatable({tide = tide}, {__index = {
    tonumber = tonumber, tostring = tostring, setmetatable = setmetatable,
  }})))()
end

-- The name of a variable that a call of fn, and then of `between`, has changed.
local function changed_by(fn, between)
  local after = variables.find(fn, {})
  fn(tide.ones {1})
  local found = after()
  if between then
    between(2)
  end
  return variables.changed(found)
end

describe("capture and Lua variables", function()
  for what, source in pairs(cases) do
    support.on_both("follows " .. what, function()
      local fn, set = compiled(source)
      assert.is_nil(changed_by(fn))
      assert.is_string(changed_by(fn, set))
      fn, set = compiled(source)
      local captured, factor = tide.capture(fn), 1
      for call = 1, 16 do
        if call % 4 == 0 then
          factor = factor + 1
          set(factor)
        end
        assert.near(call * factor, captured(tide.tensor {call}):item(), 1e-3)
      end
    end)
  end

  support.on_cpu("does not take a script for tide's own, whatever its folders are called", function()
    local source = "local n = 1; return function(x) return x * n end, function(k) n = k end, function() tide.exp() end"
    local fn, set, mistake = assert(loadstring("local tide = ...; " .. source, "@/home/lua/tide/mine.lua"))(tide)
    assert.is_string(changed_by(fn, set))
    support.fails(mistake, "/home/lua/tide/mine.lua:1: ")
  end)

  support.on_cpu("passes over what cannot change a result", function()
    for _, source in ipairs {
      "local n = 0; return function() n = n + 1 end",
      "N = 0; return function() N = N + 1 end",
      "local t = {a = {n = 0}}; return function() t.a.n = t.a.n + 1 end",
      "local n = 0 / 0; return function(x) return x * n end",
      "local t = {n = 1, step = 0}; return function(x) return x * t.n end, function(k) t.step, t.other = k, k end",
      "local last; return function(x) last = x * 2; return last + 1 end",
      [[local Net = tide.nn.Module "Net"
        function Net:forward(x) self.calls = self.calls + 1; self.extra = x * 2 end
        local net = Net(); net.calls, net.extra = 0, tide.ones {1}
        return function(x) net(x); return net.extra end, function(k) net.step = k end]],
      [[local config, optimizer = {rate = 1}, tide.optim.SGD {tide.ones({1}, {requires_grad = true})}
        return function() optimizer:step(); return config.rate end, function(k) optimizer:set_lr(k) end]],
    } do
      assert.is_nil(changed_by(compiled(source)), source)
    end
  end)

  support.on_both("keeps up with a variable that the function itself changes", function()
    for source, expected in pairs {
      ["local n = 0; return function(x) n = n + 1; return x * n end"] = {1, 2, 3, 4, 5, 6},
      ["local n = 0; return function(x)\n local m = n + 1\n n = m\n return x * m end"] = {1, 2, 3, 4, 5, 6},
      ["local on = true; return function(x) on = not on; return x * (on and 1 or 0) end"] = {0, 1, 0, 1, 0, 1},
      ["local t = {}; return function(x) t[#t + 1] = 0; return x * #t end"] = {1, 2, 3, 4, 5, 6},
      ["local sum = tide.zeros {1}; return function(x) sum = sum + x; return sum end"] = {1, 2, 3, 4, 5, 6},
      [ [[local options = {scale = 0}; return function(x)
        options.scale = options.scale + 1
        local q = x:reshape(1, 1, 1, 1)
        return tide.linear_attention(q, q, q, options) end]] ] = {1, 2, 3, 4, 5, 6},
    } do
      assert.is_string(changed_by(compiled(source)), source)
      local captured = tide.capture(compiled(source))
      for _, value in ipairs(expected) do
        assert.near(value, captured(tide.ones {1}):item(), 1e-3, source)
      end
    end
  end)

  support.on_gpu("keeps a graph for each side of a flag", function()
    local doubles, runs = false, 0
    local captured = tide.capture(function(x)
      runs = runs + 1
      return x * (doubles and 2 or 1)
    end)
    for call = 1, 10 do
      doubles = call % 2 == 1
      assert.equal(call % 2 + 1, captured(tide.ones {1}):item())
    end
    assert.equal(4, runs)
  end)

  support.on_both("follows the optimiser's rate where it is read", function()
    local optimizer = tide.optim.SGD {tide.ones({1}, {requires_grad = true})}
    local captured = tide.capture(function(x) return x * optimizer.lr end)
    for _, lr in ipairs {1, 1, 1, 2, 2, 2, 1} do
      optimizer:set_lr(lr)
      assert.equal(lr, captured(tide.ones {1}):item())
    end
  end)

  local COUNT_GRAPHS = [[
    local tide, native = require "tide", require "tide.native"
    local record, graphs, recorded, n = native.record, setmetatable({}, {__mode = "v"}), 0, 0
    function native.record(fn)
      recorded = recorded + 1
      graphs[recorded] = record(fn)
      return graphs[recorded]
    end
    local captured, x, kept = tide.capture(function(x) return x:narrow(1, 1, n) end), tide.empty {400}, 0
    for call = 1, 300 do
      n = math.ceil(call / %d)
      assert(#captured(x) == n)
    end
    collectgarbage()
    for _ in pairs(graphs) do kept = kept + 1 end
    print(("recorded %%d, kept %%d"):format(recorded, kept))
  ]]

  support.on_gpu("records seldom, keeps two graphs and warns once, when a variable keeps changing", function()
    for period, expected in pairs {[1] = "recorded 0, kept 0", [3] = "recorded 5, kept 2"} do
      local output = support.shell('"$TIDE" ' .. support.temporary_file(COUNT_GRAPHS:format(period)))
      assert.matches(expected, output, 1, true)
      assert.equal(1, select(2, output:gsub("'n' keeps changing", "")), output)
    end
  end)
end)
