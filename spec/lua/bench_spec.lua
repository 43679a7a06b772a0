local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"

local bench = tide.bench

-- Runs `body` on a clock that moves only when told to. The GPU's queue is modelled too, with a cost for each mark.
local function simulated(body)
  local world, marks, real = {now = 0, gpu = 0, uses = 0, slept = 0}, {}, {}
  function world.launch(seconds) -- the host takes 20 us, and the GPU starts when it is free
    world.now, world.uses = world.now + 20e-6, world.uses + 1
    world.gpu = math.max(world.gpu, world.now) + seconds
  end
  local function wait()
    world.now = math.max(world.now, world.gpu)
  end
  local fakes = {
    [native] = {
      clock = function() return world.now end,
      sleep = function(seconds) world.slept = world.slept + seconds end,
      synchronize = wait,
      gpu_uses = function() return world.uses end,
      mark = function(mark)
        world.gpu = math.max(world.gpu, world.now) + 3e-6
        marks[mark] = world.gpu
      end,
      between = function(from, to) return wait() or marks[to] - marks[from] end,
    },
    [native.kernels] = {delay = world.launch, empty = function() end, copy = function() world.launch(90e-6) end},
    [bench] = {limits = function() return {gbps = 2000, tflops = 800} end},
  }
  for holder, fields in pairs(fakes) do
    for key, fake in pairs(fields) do
      real[#real + 1], holder[key] = {holder, key, holder[key]}, fake
    end
  end
  local ok, result = pcall(body, world)
  for _, entry in ipairs(real) do
    entry[1][entry[2]] = entry[3]
  end
  return assert(ok, result) and result
end

-- A run in which each contender takes n times its number of seconds, or fails with its text.
local function run_of(costs, grid)
  return simulated(function(world)
    local contenders = {}
    for name, cost in pairs(costs) do
      contenders[name] = function(point)
        return function()
          world.now = world.now + (tonumber(cost) or error(cost, 0)) * (point.n or 1)
        end
      end
    end
    return bench.sweep {grid = grid, contenders = contenders}
  end)
end

describe("tide.bench", function()
  support.on_cpu("gives the median, spread and rates, without the warm-up", function()
    simulated(function(world)
      local costs = {500, 400, 300, 9, 5, 1, 3, 100, 2} -- three to warm up, one to size the batch, and five samples
      local result = bench(function()
        world.now = world.now + table.remove(costs, 1)
      end, {samples = 5, flops = 600e12, bytes = 3000e9, name = "case", pause = 2})
      assert.same({{}, 3, 1, 100, 1, 10}, {costs, result.seconds, result.min, result.max, result.spread, world.slept})
      assert.equal("case: 3.000 s, spread 100.0%, 200 TFLOP/s (25% of matmul), 1000 GB/s (50% of copy) "
        .. "(median of 5 x 1 calls on cpu, by clock)", tostring(result))
    end)
  end)

  support.on_cpu("leaves launches, marks and flushes out of the GPU's time", function()
    for _, seconds in ipairs {2e-6, 50e-6, 5e-3} do
      for _, flush in ipairs {false, true} do
        simulated(function(world)
          local calls = 0
          local result = bench(function()
            calls = calls + 1
            world.launch(calls == 32 and 1 or seconds) -- as when a matmul is tuned
          end, {flush = flush})
          assert.same({"events", "cuda"}, {result.mode, result.device})
          assert.near(1, result.min / seconds, 1e-6)
          assert.near(1, result.max / seconds, 1e-6)
        end)
      end
    end
    simulated(function(world)
      assert.near(20e-6, bench(function() world.launch(2e-6) end, {mode = "clock"}).seconds, 1e-6)
    end)
  end)

  support.on_gpu("calls the function as often as it says, in every mode", function()
    for _, options in ipairs {{}, {flush = true}, {mode = "graph"}, {mode = "graph", flush = true}, {mode = "clock"}} do
      local count = tide.zeros {1}
      options.samples, options.bytes = 3, 8
      local result = bench(function() count:add_(1) end, options)
      assert.same({options.mode or "events", "cuda"}, {result.mode, result.device})
      assert.is_true(count:item() >= 33 + 3 * result.calls and result.seconds >= 0)
      assert.equal(tide.gpu().name, bench.collect({result}).machine.card)
    end
    assert.equal("clock", bench(function() end, {samples = 1}).mode)
    assert.is_true(bench.limits().gbps > 0 and bench.limits().tflops > 0)
  end)

  support.on_cpu("refuses bad options", function()
    for message, options in pairs {
      ["did you mean 'flops'"] = {flop = 1}, ["mode must be one of"] = {mode = "fast"},
      ["samples must"] = {samples = 0},
      ["bytes must"] = {bytes = -1}, ["seconds must"] = {seconds = 0 / 0}, ["does not use it"] = {mode = "events"},
    } do
      support.fails(function() bench(function() end, options) end, "bench: ", message)
    end
    support.fails(tide.capture(function() bench(print) end), "inside a captured function")
    support.fails(function() bench.sweep {contenders = {print}} end, "name must be a string")
    support.fails(function() bench.sweep {contenders = {a = print}, grid = {n = 3}} end, "grid.n must be a list")
  end)
end)

describe("tide.bench.sweep", function()
  support.on_cpu("visits every point, and alternates the contenders", function()
    simulated(function(world)
      local order = ""
      local function contender(letter)
        return function()
          return function()
            order, world.now = order .. letter, world.now + 1
          end
        end
      end
      local run = bench.sweep {grid = {n = {1, 2}, on = {false, true}}, samples = 3, warmup = 1,
        contenders = {a = contender "a", b = contender "b"}, flops = function(point) return point.n * 1e12 end}
      assert.equal(("aabb" .. "ab" .. "ba" .. "ab"):rep(4), order)
      local result = run.results[6]
      assert.same({"n=2 on=false", {n = 2, on = false}, "b", 2},
        {result.name, result.point, result.contender, result.tflops})
    end)
  end)

  support.on_cpu("records a failure and goes on, but stops for Ctrl-C", function()
    local run = run_of({bad = "no room", fast = 1, slow = 3}, {n = {2}})
    assert.same({"no room", 2, 6}, {run.results[1].error, run.results[2].seconds, run.results[3].seconds})
    assert.matches("n=2: bad +failed +no room\nn=2: fast +2.000 s +0.0%% +1.00x\nn=2: slow .* 3.00x", tostring(run))
    support.fails(function() run_of {stopped = "interrupted"} end, "interrupted")
  end)
end)

describe("a run of tide.bench", function()
  support.on_cpu("writes CSV in which text stays text", function()
    local path = support.temporary_file()
    run_of({["=1+1"] = 2, ['a,"b"'] = "@cmd"}, {shift = {-1}}):save_csv(path)
    local heading, first, second = support.read_file(path):match("^(.-)\r\n(.-)\r\n(.-)\r\n$")
    assert.matches("^name,contender,seconds,.*,card,driver,cuda,tide,version,point.shift$", heading)
    assert.equal("shift=-1,'=1+1,2,2,2,0,,,,,5,1,clock,false,,CPU,,," .. tide.version .. ",1,-1", first)
    assert.matches('^shift=%-1,"a,""b""",,*\'@cmd,CPU,', second)
  end)

  support.on_cpu("reads its JSON back, with a BOM and CRLF too, and names what is wrong with others", function()
    local run, path = run_of({a = 1, b = "broken"}, {n = {1, 2}}), support.temporary_file()
    run:save_json(path)
    local text = support.read_file(path)
    assert.same(run, bench.load(support.temporary_file("\239\187\191" .. text:gsub(",", ",\r\n"))))
    for message, changed in pairs {
      ["version 2 of the format"] = text:gsub('"version":1', '"version":2'), ["not a JSON object"] = "name,contender",
      ["result 1 is damaged"] = text:gsub('"seconds":1', '"seconds":"1"'), ["not a run"] = "{}",
    } do
      support.fails(function() run:compare(support.temporary_file(changed)) end, message)
    end
  end)

  support.on_cpu("finds regressions, missing cases and another card", function()
    local before = run_of {same = 100, slower = 100, broken = 1, gone = 1, mended = "no"}
    local now = run_of {same = 104, slower = 106, broken = "no", added = 1, mended = 1}
    before.machine.card = "H100"
    local comparison = now:compare(before)
    assert.same({false, {"broken", "slower"}, {"gone"}}, {comparison.ok, comparison.regressions, comparison.missing})
    assert.matches("slower +100.0 s +106.0 s +%+6.0%% +REGRESSION", tostring(comparison))
    assert.matches("card differs: it was H100, and is CPU", tostring(comparison))
    assert.is_true(run_of({slower = 106}):compare(before, {tolerance = 0.1}).ok)
    assert.is_false(run_of({other = 1}):compare(before).ok)
  end)

  support.on_cpu("compares with a stored run of version 1", function()
    local path = "spec/fixtures/bench_1.json"
    local stored = bench.load(path).results[1]
    assert.same({"exp", 5}, {stored.name, stored.samples})
    assert.is_true(run_of {exp = stored.seconds}:compare(path).ok)
    assert.same({"exp"}, run_of {exp = 1}:compare(path).regressions)
  end)

  support.on_cpu("calls no change within either run's spread a regression", function()
    local function compare(seconds, old_spread, new_spread)
      local before, now, path = run_of {case = 100}, run_of {case = seconds}, support.temporary_file()
      before.results[1].spread, now.results[1].spread = old_spread, new_spread
      before:save_json(path)
      return now:compare(path)
    end
    assert.same({true, true, false}, {compare(115, 0.2, 0).ok, compare(115, 0, 0.2).ok, compare(125, 0.2, 0.2).ok})
    assert.matches("%+15.0%% +within the spread of 20.0%%", tostring(compare(115, 0.2, 0.1)))
  end)
end)

describe("tide.memory", function()
  support.on_cpu("prints its sizes", function()
    local use = tide.memory()
    use.live, use.cached, use.peak, use.peak_reserved = 12, 1536, 3 * 2 ^ 20, 80.5 * 2 ^ 30
    assert.equal("live 12 B, cached 1.5 KiB, peak 3 MiB, peak reserved 80.5 GiB", tostring(use))
  end)
end)
