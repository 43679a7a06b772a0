-- Times the benchmark cases that match a pattern, and prints case, pass, "tide" and milliseconds:
--   tide examples/bench/ops.lua [PATTERN] [--cases FILE] [--case CASE] [--family mma]
--     [--csv FILE] [--json FILE] [--compare FILE] [--tolerance SHARE]
-- A case is a line such as `attention B=4 L=4096 H=16 D=128 causal=1`. docs/performance.md gives the method.
local tide = require "tide"
local files = require "tide.files"

local folder = arg[0]:gsub("%.lua$", "/")
local operators, models = dofile(folder .. "operators.lua"), dofile(folder .. "models.lua")
local generation = dofile(folder .. "generation.lua")

local parser = require("argparse")("tide examples/bench/ops.lua", "Times ops, training steps and generation.")
parser:argument("pattern", "Plain text that a case must contain; separate alternatives with |.", "")
parser:option("--cases", "A file with one case on each line, to time instead of the standard ones.")
parser:option("--case", "A case to time instead of the standard ones or the file's."):count("*")
parser:option("--family", "The attention kernels that every case uses."):choices {"best", "mma"}
parser:option("--csv", "A file to write the results to, as CSV.")
parser:option("--json", "A file to write the results to, as JSON.")
parser:option("--compare", "A file from --json. The exit status is 1 if a case has become slower.")
parser:option("--tolerance", "The share by which a case may be slower.", "0.05")
local args = parser:parse()

local tolerance = tonumber(args.tolerance) or -1
if not (tolerance >= 0 and tolerance < math.huge) then
  parser:error(("--tolerance must be a number of at least 0, got '%s'"):format(args.tolerance))
end

-- Files are tried first, so that a bad name does not cost a run.
local saved = args.compare and tide.bench.load(args.compare) --[[@as tide.BenchRun?]]
for _, option in ipairs {"csv", "json"} do
  if args[option] then
    files.replace("--" .. option, args[option], "", true)
  end
end

if args.family then -- here, so that it also reaches the layers of a model
  local attention = tide.attention
  rawset(tide, "attention", function(q, k, v, options)
    options.family = args.family
    return attention(q, k, v, options)
  end)
end

local results = {}

-- The median of seven batches of about 20 ms, each after a pause that lets the card cool.
local function report(name, pass, run)
  local method = {mode = "clock", warmup = 3, samples = 7, batch = 0.02, calls = 3, pause = 0.02}
  method.name = name .. " " .. pass
  local result = tide.bench(run, method)
  io.write(("%s\t%s\ttide\t%.4f\n"):format(name, pass, result.seconds * 1e3))
  io.flush()
  results[#results + 1] = result
  return result.seconds
end

local function time_operator(name, case, inputs, run)
  report(name, "fwd", tide.capture(function()
    tide.no_grad(run)
  end))
  if case.only == "fwd" or not inputs[1] then
    return
  end
  local grads = {}
  for i, output in ipairs {tide.no_grad(run)} do
    grads[i] = tide.randn(output:shape(), {dtype = output:dtype()})
  end
  report(name, "fwd+bwd", tide.capture(function()
    tide.grad({run()}, inputs, {grads = grads})
  end))
end

-- A whole step: forward, backward, gradient clipping and AdamW on f32 master weights.
local function time_training(name, c, model, flops_a_token)
  local ids, targets = tide.randint(0, c.vocab, {c.B, c.L}), tide.randint(0, c.vocab, {c.B, c.L})
  local optimizer = tide.optim.AdamW(model:parameters(), {lr = 1e-4, clip = 1})
  local step = tide.capture(function()
    optimizer:zero_grad()
    model:loss(ids, targets):backward()
    optimizer:step()
  end)
  local start = tide.clock()
  step()
  tide.synchronize()
  print(("# %s: tide: first step %.1f s"):format(name, tide.clock() - start))
  local seconds = report(name, "step", step)
  local memory = tide.memory() -- before the limits are measured, which takes memory of its own
  local peak, reserved = memory.peak / 2 ^ 30, memory.peak_reserved / 2 ^ 30
  print(("# %s: tide: peak %.2f GiB, %.2f GiB reserved"):format(name, peak, reserved))
  local tokens = c.B * c.L / seconds
  local tflops = tokens * flops_a_token / 1e12
  local limit = tide.bench.limits().tflops
  print(("# %s: tide: %.0f tokens/s, %.1f TFLOP/s, %.0f%% of the measured matmul rate (%.1f TFLOP/s)"):format(name,
    tokens, tflops, 100 * tflops / limit, limit))
end

local BOUND_FLOPS = 800e12

-- The best of two calls after one that warms up, and then the bound, as a peer.
local function time_generation(name, pass, run, bytes, flops)
  local seconds = {}
  local result = tide.bench(function() seconds[#seconds + 1] = run() end,
    {name = name .. " " .. pass, mode = "clock", warmup = 1, samples = 2, batch = 1e-9})
  result.min, result.max = math.min(unpack(seconds, 2)), math.max(unpack(seconds, 2))
  result.seconds, results[#results + 1] = result.min, result
  local bound = bytes / (tide.bench.limits().gbps * 1e9) + flops / BOUND_FLOPS
  print(("%s\t%s\ttide\t%.4f\n%s\t%s\tbound\t%.4f"):format(name, pass, result.min * 1e3, name, pass, bound * 1e3))
  print(("# %s: tide: %.1f%% of the bound"):format(name, 100 * bound / result.min))
  io.flush()
end

local TAKES_WORD = {dtype = true, family = true, kind = true, only = true, residual = true}

local function parse_case(name)
  local op, settings = name:match("^%s*(%S*)(.*)")
  local keys, case = operators[op] or models[op] or generation[op], {}
  local function must(ok, problem, ...)
    return ok or parser:error(("case '%s': " .. problem):format(name, ...))
  end
  for word in (keys and settings or ""):gmatch("%S+") do
    local key, value = word:match("^([^=]*)=?(.*)")
    local known = keys.needed .. " " .. keys.optional
    must((" " .. known .. " "):find(" " .. key .. " ", 1, true), "unknown key '%s'; %s takes %s", key, op, known)
    case[key] = TAKES_WORD[key] and value or tonumber(value)
    must(case[key], "%s must be a number, got '%s'", key, value)
  end
  for key in (keys and keys.needed or ""):gmatch("%S+") do
    must(case[key], "%s is missing", key)
  end
  must((case.only or "fwd") == "fwd", "only must be fwd, got '%s'", case.only)
  return {name, op, case}
end

local function time_case(name, op, case)
  tide.trim_memory()
  if models[op] then
    time_training(name, case, models[op].make(case))
  elseif generation[op] then
    time_generation(name, generation[op].pass, generation[op].make(case))
  elseif operators[op] then
    time_operator(name, case, operators[op].make(case))
  else
    print(("# %s: tide has no %s"):format(name, op))
  end
end

local function matches(name)
  for alternative in (args.pattern .. "|"):gmatch("([^|]*)|") do
    if name:find(alternative, 1, true) then
      return true
    end
  end
  return false
end

local function cases_in(path)
  local cases = {}
  for line in files.read_text("--cases", path):gmatch("[^\r\n]+") do
    if line:find("^%s*[^#%s]") then -- neither blank nor a comment
      cases[#cases + 1] = line:gsub("%s+", " "):match("^ ?(.-) ?$")
    end
  end
  return cases[1] and cases or parser:error(("--cases: %s has no cases"):format(path))
end

local chosen, standard = {}, dofile(folder .. "standard_cases.lua")
for _, name in ipairs(args.case[1] and args.case or args.cases and cases_in(args.cases) or standard) do
  chosen[#chosen + 1] = matches(name) and parse_case(name) or nil
end
if not chosen[1] then
  parser:error(("no case contains '%s'"):format(args.pattern))
end
local device = tide.default_device() == "cuda" and tide.gpu().name or "CPU"
print(("# %s, tide %s%s"):format(device, tide.version, args.family and ", family " .. args.family or ""))
for _, case in ipairs(chosen) do
  time_case(unpack(case))
end
local run = tide.bench.collect(results)
if args.csv then
  run:save_csv(args.csv)
end
if args.json then
  run:save_json(args.json)
end
if saved then
  local comparison = run:compare(saved, {tolerance = tolerance})
  print("# " .. tostring(comparison):gsub("\n", "\n# "))
  os.exit(comparison.ok, true)
end
