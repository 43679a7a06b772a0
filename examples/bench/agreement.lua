-- Checks tide.bench against the profiler, which times kernels by other means: tide examples/bench/agreement.lua
-- It prints both times and their ratio, and exits with 1 if they differ by more than 5% on a kernel above 50 us.
local tide = require "tide"

if tide.default_device() ~= "cuda" then
  io.stderr:write("agreement.lua compares two ways of timing the GPU, and no GPU is in use\n")
  os.exit(1)
end

local function random(shape)
  return tide.randn(shape, {dtype = "bf16"})
end

local cases = {}
local function add(name, options, run)
  options.pause = 0.02 -- so that the card is equally cool for both
  cases[#cases + 1] = {name = name, options = options, run = run}
end

for _, megabytes in ipairs {80, 256, 2048} do
  local x = random {megabytes * 2 ^ 19}
  for _, way in ipairs {{"events"}, {"graph"}, {"events", true}} do
    add(("scale %d MiB, %s%s"):format(megabytes, way[1], way[2] and ", flushed" or ""), {mode = way[1], flush = way[2]},
      function()
        x:mul_(-1)
      end)
  end
end
for _, side in ipairs {3072, 8192} do
  local a, b = random {side, side}, random {side, side}
  add("matmul " .. side, {}, function()
    a:matmul(b)
  end)
end
local q, k, v = random {4, 8192, 16, 128}, random {4, 8192, 16, 128}, random {4, 8192, 16, 128}
add("attention", {}, function()
  tide.attention(q, k, v)
end)

for _, case in ipairs(cases) do -- all before the profiler is loaded, which could slow launches
  case.result = tide.bench(case.run, case.options)
end

local cache = tide.zeros {2 ^ 26}
local function profiled_seconds(case)
  local times = {}
  for i = 1, 7 do
    local total = 0
    for _, row in ipairs(tide.profile(function()
      tide.sleep(case.options.pause)
      tide.kernels.delay(0.004)
      for _ = 1, case.result.calls do
        if case.options.flush then
          cache:fill_(0)
        end
        case.run()
      end
    end).rows) do
      total = total + ((row.op == "delay" or row.op == "copy") and 0 or row.seconds)
    end
    times[i] = total / case.result.calls
  end
  table.sort(times)
  return times[4]
end

print(("# %s\n%-32s %12s %12s %7s"):format(tide.gpu().name, "case", "bench, us", "profile, us", "ratio"))
local agrees = true
for _, case in ipairs(cases) do
  local bench, profile = case.result.seconds, profiled_seconds(case)
  print(("%-32s %12.1f %12.1f %7.3f"):format(case.name, bench * 1e6, profile * 1e6, bench / profile))
  agrees = agrees and (math.max(bench, profile) < 50e-6 or math.abs(bench / profile - 1) <= 0.05)
end
os.exit(agrees, true)
