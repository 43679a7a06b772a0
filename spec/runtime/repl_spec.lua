local start = require "spec.terminal"
local support = require "spec.support"

describe("the prompt on a terminal", function()
  local state, started

  before_each(function()
    state, started = support.temporary_folder(), {}
  end)

  after_each(function()
    for _, terminal in ipairs(started) do
      terminal:kill()
    end
  end)

  local function open(device, arguments, variables)
    local terminal = start(("XDG_STATE_HOME='%s' TIDE_DEVICE=%s %s"):format(state, device, variables or ""),
      arguments or "")
    started[#started + 1] = terminal
    return terminal, terminal:prompt()
  end

  local function pasted(text)
    return "\27[200~" .. text .. "\27[201~"
  end

  support.on_cpu("edits UTF-8 lines, whatever the locale", function(device)
    local terminal = open(device, "", "LC_ALL=C")
    assert.equal("é→\n", terminal:enter("'é日\127→'"))
    assert.equal("ab\n", terminal:enter("'a\233b'")) -- Latin-1
    assert.equal("123\n", terminal:enter("13\27[D2"))
    assert.equal("7\n", terminal:enter("97\1\27[3~"))
    assert.equal(0, terminal:leave())
  end)

  support.on_gpu("appears before CUDA is loaded", function()
    local terminal = open("")
    local maps = ("/proc/%d/maps"):format(terminal.process)
    assert.is_nil(support.read_file(maps):find("libcuda"))
    assert.equal("cuda\n", terminal:enter("tide.ones {1}:device()"))
    assert.matches("libcuda", support.read_file(maps))
  end)

  support.on_cpu("keeps the history of prompts that are open together, with whole statements", function(device)
    local first, second = open(device), open(device)
    first:enter("'one\\\\n'")
    second:enter("1 + -- two lines")
    second:enter("1")
    first:enter("3")
    second:kill()
    local third = open(device)
    assert.equal("one\\n\n", third:enter("\27[A\27[A\27[A"))
    assert.equal("2\n", third:enter("\27[A\27[A\27[A"))
    assert.equal("600\n", (support.shell(("stat -c %%a '%s/tide/history-v1'"):format(state))))
  end)

  support.on_cpu("works where history cannot be written", function(device)
    local terminal, greeting = open(device, "", "XDG_STATE_HOME=" .. support.temporary_file())
    assert.matches("^tide [^\n]*\n$", greeting)
    assert.equal("4\n", terminal:enter("2 + 2"))
    assert.equal("4\n", terminal:enter("\27[A"))
  end)

  support.on_cpu("completes globals, locals, fields, methods and options", function(device)
    local terminal = open(device)
    terminal:enter("local vector, model = tide.ones {3}, tide.nn.Sequential(tide.nn.Linear(2, 2))")
    for typed, rest in pairs {
      ["collectg"] = "arbage", ["1 + vec"] = "tor", ["tide.opti"] = "m", ["tide.optim.Ada"] = "mW",
      ["vector:nume"] = "l", ["vector.requ"] = "ires_grad", ["model:named_p"] = "arameters", ["model[1].wei"] = "ght",
      ["tide.ones {2}:exp():log_s"] = "oftmax", ["tide.attention(f(a), {1}, v, {causal = true, softc"] = "ap = ",
      ["tide.nn.Attention {kv_h"] = "eads = ", ["vector:sort {desc"] = "ending = ", ["tide.ones {vec"] = "tor",
      ["?tide.cross_e"] = "ntropy", ["%ti"] = "me ",
    } do
      terminal:send(typed .. "\t")
      terminal:expect(typed:gsub("%p", "%%%0") .. ".-" .. rest)
      terminal:send("\3")
      terminal:prompt()
    end
    terminal:send("vector:arg\t")
    terminal:expect("argmax +argmin +argsort\n.-> vector:arg")
  end)

  support.on_cpu("runs none of the user's code to complete", function(device)
    local terminal = open(device)
    terminal:enter("calls = 0; function f() calls = calls + 1 return {name = 1} end")
    terminal:enter("t = setmetatable({}, {__index = f, __call = f})")
    for _, typed in ipairs {"f().na", "t.a.na", "t[f()].na", "t {zzz"} do
      terminal:send(typed .. "\t")
      terminal:expect("\a")
      terminal:send("\3")
      terminal:prompt()
    end
    assert.equal("0\n", terminal:enter("calls"))
  end)

  support.on_cpu("takes a paste as one input, with its tabs, blank lines and line ends", function(device)
    local terminal = open(device)
    local block = "local s = [[a\tb\n\nc]] -- it's text\n\nlocal y = tide\t.ones {3}\n\t:sum()\n\t+ 1\n#s\ny:item()\n"
    for _, line_end in ipairs {"\r", "\n", "\r\n"} do
      assert.equal("6\n4\n", terminal:enter(pasted(block:gsub("\n", line_end))))
    end
    assert.equal("", terminal:enter(pasted("for i = 1, 2 do\r\tprint(i)")))
    assert.equal("1\n2\n", terminal:enter("end"))
    assert.equal("a\tb\n", terminal:enter("tid\t= 'a\tb'; tid")) -- not announced as a paste
  end)

  support.on_cpu("shows the line of an error, in an earlier input too", function(device)
    local terminal = open(device)
    terminal:enter("function f(x)")
    terminal:enter("  local y = x + tide.ones {2}")
    terminal:enter("end")
    assert.matches("^input:2: add: [^\n]*\n  |   local y = x [^\n]*\n  called from input:4\n$",
      terminal:enter("f(tide.ones {3})"))
    assert.matches("^\27%[31minput:1: ", open(device, "", "NO_COLOR="):enter("error 'red'"))
  end)

  local function interrupt(terminal, code)
    terminal:send(code .. "\r")
    terminal:expect("\n[^\n]*RUNNING\n")
    terminal:send("\3")
    assert.matches("interrupted", terminal:prompt())
  end

  local SPIN = "local function spin(n) for i = 1, n or 1 / 0 do if i == 1e4 then print 'RUNNING' end end end"

  support.on_both("stops any loop at Ctrl-C, and keeps the variables", function(device)
    local terminal = open(device)
    terminal:enter("x = 1; local y = tide.ones({1}, {requires_grad = true}) " .. SPIN)
    for _, loop in ipairs {
      "spin()", "coroutine.wrap(spin)()", "while true do pcall(spin) end", "tide.no_grad(spin)",
      "while true do coroutine.resume(coroutine.create(spin)) end", "while true do xpcall(spin, spin) end",
      "while true do pcall(tide.no_grad, spin) end", "print 'RUNNING' while true do local z = y * 2 end",
    } do
      interrupt(terminal, loop)
      assert.equal("1\t2\ttrue\n", terminal:enter("x, (y * 2):item(), (y * 2).requires_grad"), loop)
    end
    terminal:enter("if x then")
    terminal:send("abandoned\3")
    terminal:prompt()
    assert.equal("1\n", terminal:enter("x"))
  end)

  support.on_cpu("opens after a script with its variables, and stops loops that it compiled", function(device)
    local script = support.temporary_file("\239\187\191#!/usr/bin/env tide\r\njit.on() " .. SPIN .. [[

      local count = ...
      function bump() count = count + 1 end
      spin(9999)
      error "late"
      local never = 1]])
    local terminal, output = open(device, "-i " .. script .. " 5")
    assert.matches(script .. ":6: late", output, 1, true)
    assert.equal("6\n", terminal:enter("bump(); count"))
    assert.matches("undefined global 'never'", terminal:enter("never"))
    interrupt(terminal, "spin()")
  end)

  support.on_both("reports a bad index after the line that caused it, and then works", function(device)
    local terminal = open(device)
    terminal:enter("table_, layer = tide.nn.Embedding(10, 4), tide.nn.Linear(4, 2)")
    assert.matches("^input:2: [^\n]*embedding[^\n]*10", terminal:enter("y = layer(table_(tide.arange(11)))"))
    assert.equal("3\n", terminal:enter("tide.ones {3}:sum():item()"))
  end)

  support.on_gpu("survives running out of memory", function(device)
    local terminal = open(device)
    assert.matches("^input:1: [^\n]*memory", terminal:enter("x = tide.zeros {tide.gpu().memory}"))
    assert.equal("64\n", terminal:enter("tide.ones {4, 4}:matmul(tide.ones {4, 4}):sum():item()"))
  end)
end)

describe("the prompt on a pipe", function()
  local function typed(...)
    return support.shell("$TIDE --device cpu < " .. support.temporary_file(table.concat({...}, "\n")))
  end

  support.on_cpu("keeps top-level locals as Lua would in one file", function()
    assert.equal("2\n11\t11\n12\t0\n120\nnil\tfunction\n", (typed(
      "local a, type = 1", "local function bump() a = a + 1 return a end", "bump()", "a = 10", "bump(), a",
      "local a = a - 11", "bump(), a",
      "local function factorial(n) return n < 2 and 1 or n * factorial(n - 1) end (print)(factorial(5));",
      "for i = 1, 1 do local a = 5 end repeat local a = 6 until a", "rawget(_G, 'a'), _G.type(_G.type)")))
    assert.matches("early\n1\n$", (typed("local a = 1 error 'early'", "a")))
  end)

  support.on_cpu("keeps more locals than a function can have", function()
    local lines = {}
    for i = 1, 250 do
      lines[i] = ("local v%d = %d"):format(i, i)
    end
    assert.equal("251\n", (typed(table.concat(lines, "\n"), "v1 + v250")))
  end)

  support.on_cpu("reads a file with a byte order mark and CRLF as a clean one", function()
    assert.same({"3\n", 0}, {typed("\239\187\191s = [[a\r", "b]] -- note\r", "\r", "#s\r")})
  end)

  support.on_cpu("compiles a long input as often as a short one", function()
    local COUNT = "n = 0; do local real = load; _G.load = function(...) n = n + 1 return real(...) end end"
    for _, form in ipairs {
      {"t = {", "{a = 1},", "}; #t"}, {"#{", "1, -- }", "}"}, {"s = [=[", "]] {", "]=]; #s / 5"},
      {"do local x = 0", "if x then x = x + 1 end", "print(x) end"}, {"0 +", "1 +", "0"},
    } do
      local function loads(lines)
        local output = typed(COUNT, form[1], (form[2] .. "\n"):rep(lines) .. form[3], "n")
        return (assert(output:match("^" .. lines .. "\n(%d+)\n$"), output))
      end
      assert.equal(loads(3), loads(300), form[1])
    end
  end)

  support.on_cpu("ends an unfinished input at the line of its error, and runs the next", function()
    assert.same({"input:3: unexpected symbol near '*'\n5\n", 1}, {typed("t = {(", "1 +", "*", "5")})
  end)

  support.on_cpu("has the last value in _, and shows nothing after a semicolon", function()
    assert.equal("2\nnil\n6\n", (typed("1 + 1", "nil", "tostring(5);", "local _ = 0", "_ * 3")))
  end)

  support.on_cpu("words syntax errors in the user's terms", function()
    assert.equal("input:1: '=' expected near 'y'\ninput:2: unexpected symbol near '+'\n", (typed("x y", "1 + + 2")))
  end)

  support.on_cpu("shows tables and models briefly", function()
    assert.equal('{1, "a\\n", deep = {b = {c = {...}}}, self = <cycle>, x = <tensor f32 [9,2] cpu>}\n',
      (typed("t = {1, 'a\\n', deep = {b = {c = {1}}}, x = tide.ones {9, 2}}; t.self = t; t")))
    assert.matches("^{0, 1, .*, 29, ... 970 more}\n$", (typed("tide.arange(1000):totable()")))
    assert.equal(table.concat({
      "Sequential, 3,030 parameters", "  1 to 3, each: Embedding (weight: f32 [10,100] cpu)",
      "  4: Embedding (weight: f32 [10,3] cpu)", "",
    }, "\n"), (typed("E = tide.nn.Embedding", "tide.nn.Sequential(E(10, 100), E(10, 100), E(10, 100), E(10, 3))")))
  end)

  support.on_cpu("times code with %time and %bench", function()
    assert.matches("^time: [%d.]+ ms\n3\n$", (typed("%time local n = 1 +", "2", "n")))
    assert.equal("two calls\n2\n", (typed("n = 0", "tide.bench = function(f) f() f() return 'two calls' end",
      "%bench n = n + 1", "n")))
    assert.matches("%%time CODE and %%bench CODE", (typed("%timeit 1")))
  end)

  support.on_cpu("answers questions", function()
    assert.matches("^tide.attention%(q, k, v, %[options%]%).*\n  softcap +number", (typed("?tide.attention")))
    assert.matches("^tide.sum%(.*keepdim", (typed("local x = tide.ones {1}", "?x:sum")))
    assert.matches("did you mean 'tide.attention'", (typed("?tide.atention")))
    assert.matches("%%time CODE", (typed("?")))
  end)
end)
