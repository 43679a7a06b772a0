-- Times the benchmark cases that match a pattern, and prints case, pass, "tide" and milliseconds:
--   tide examples/bench/ops.lua [PATTERN] [--cases FILE] [--case CASE] [--family mma]
--     [--csv FILE] [--json FILE] [--compare FILE] [--tolerance SHARE]
-- A case is a line such as `attention B=4 L=4096 H=16 D=128 causal=1`. docs/performance.md gives the method.
local tide = require "tide"
local files = require "tide.files"

local parser = require("argparse")("tide examples/bench/ops.lua", "Times ops and whole training steps.")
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

local function standard_cases()
  local cases = {}
  local function add(format, ...)
    cases[#cases + 1] = format:format(...)
  end
  for _, size in ipairs {64, 128} do -- 16,384 tokens of width 2,048
    for _, mask in ipairs {"", " causal=1"} do
      for _, length in ipairs {1024, 4096, 16384} do
        add("attention B=%d L=%d H=%d D=%d%s", 16384 / length, length, 2048 / size, size, mask)
      end
    end
  end
  for _, causal in ipairs {
    {4, 4096, "H=8 D=256", ""}, {2, 8192, "H=32 Hkv=8 D=128", ""}, {16, 1024, "H=32 D=64", " dropout=0.1"},
    {1, 16384, "H=16 D=128", " window=1024"}, {1, 32768, "H=16 D=128", " documents=24"},
  } do
    add("attention B=%d L=%d %s causal=1%s", unpack(causal))
  end
  for _, other in ipairs {{8, "bias=1"}, {4, "causal=1 dtype=f32"}} do
    add("attention B=%d L=2048 H=16 D=64 %s", unpack(other))
  end
  add("attention B=8 Lq=1 L=%d H=32 Hkv=8 D=128 only=fwd", 2 ^ 15)
  for _, case in ipairs {
    "B=8 L=4096 H=32 D=64", "B=8 L=4096 H=16 D=128", "B=1 L=65536 H=8 D=64", "B=8 L=4096 H=16 D=128 decay=1",
    "B=8 L=4096 H=32 D=64 dtype=f32", "B=1 L=65536 H=8 D=64 dtype=f32",
  } do
    add("linear_attention %s", case)
  end
  for _, conv in ipairs {
    {8, 4096, 4096, " channels_last=1"}, {8, 4096, 4096, ""}, {1, 65536, 1536, " channels_last=1"},
  } do
    add("causal_conv1d B=%d L=%d C=%d%s", unpack(conv))
  end
  for _, shape in ipairs {{2 ^ 17, 768}, {2 ^ 15, 4096}} do
    add("add_norm rows=%d C=%d kind=layer dropout=0.1 residual=f32", unpack(shape))
  end
  for _, width in ipairs {4096, 8192} do
    add("add_norm rows=%d C=%d kind=rms residual=bf16", 2 ^ 27 / width, width)
  end
  add("cross_entropy rows=%d C=50304", 2 ^ 14)
  for _, model in ipairs {{12, 50304, 32, 1024, ""}, {6, 65, 64, 256, " dropout=0.2"}} do
    local layers = model[1]
    add("train layers=%d H=%d C=%d vocab=%d B=%d L=%d%s", layers, layers, 64 * layers, unpack(model, 2))
  end
  return cases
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

local function randn(case, shape, dtype)
  return tide.randn(shape, {dtype = dtype or case.dtype or "bf16", requires_grad = true})
end

-- Each gives the inputs, and a function from them to the outputs.
local operators = {}

function operators.attention(c)
  local options = {causal = c.causal == 1, dropout = c.dropout, window = c.window and {c.window, 0}, family = c.family}
  local batch = c.B
  if c.documents then -- their lengths grow linearly
    local offsets = {}
    for i = 0, c.documents do
      offsets[i + 1] = math.floor(c.L * i * (i + 1) / (c.documents * (c.documents + 1)))
    end
    options.offsets, batch = tide.tensor(offsets, {dtype = "i32"}), nil
  end
  local function heads(length, count)
    return randn(c, batch and {batch, length, count, c.D} or {length, count, c.D})
  end
  local q, k, v = heads(c.Lq or c.L, c.H), heads(c.L, c.Hkv or c.H), heads(c.L, c.Hkv or c.H)
  options.bias = c.bias == 1 and randn(c, {1, c.H, c.Lq or c.L, c.L}) or nil
  return {q, k, v, options.bias}, function()
    return tide.attention(q, k, v, options)
  end
end

function operators.linear_attention(c)
  local shape = {c.B, c.L, c.H, c.D}
  local q, k, v = randn(c, shape), randn(c, shape), randn(c, shape)
  local decay = c.decay == 1 and tide.rand {c.B, c.L, c.H} * -0.1 or nil
  if decay then
    decay.requires_grad = true
  end
  return {q, k, v, decay}, function()
    return tide.linear_attention(q, k, v, {decay = decay})
  end
end

function operators.causal_conv1d(c)
  local last = c.channels_last == 1
  local x = randn(c, last and {c.B, c.L, c.C} or {c.B, c.C, c.L})
  local weight, bias = randn(c, {c.C, c.width or 4}, "f32"), randn(c, {c.C}, "f32")
  return {x, weight, bias}, function() -- y is given in the order of its memory, so its gradient has that layout too
    local y = tide.causal_conv1d(last and x or x:transpose(2, 3), weight, {bias = bias, activation = "silu"})
    return last and y or y:transpose(2, 3)
  end
end

function operators.add_norm(c)
  local x, residual = randn(c, {c.rows, c.C}), randn(c, {c.rows, c.C}, c.residual)
  local weight, bias = randn(c, {c.C}, "f32"), c.kind == "layer" and randn(c, {c.C}, "f32") or nil
  return {x, residual, weight, bias}, function()
    local options = {kind = c.kind, bias = bias, residual = residual, dropout = c.dropout, return_sum = true}
    return tide.add_norm(x, weight, options)
  end
end

function operators.cross_entropy(c)
  local logits, targets = randn(c, {c.rows, c.C}), tide.randint(0, c.C, {c.rows})
  return {logits}, function()
    return tide.cross_entropy(logits, targets)
  end
end

local function time_operator(name, case, inputs, run)
  report(name, "fwd", tide.capture(function()
    tide.no_grad(run)
  end))
  if case.only == "fwd" then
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

-- A whole GPT-2 step: forward, backward, gradient clipping and AdamW on f32 master weights.
local function time_training(name, c)
  local ids, targets = tide.randint(0, c.vocab, {c.B, c.L}), tide.randint(0, c.vocab, {c.B, c.L})
  local model = tide.models.GPT {
    vocab = c.vocab, context = c.L, layers = c.layers, heads = c.H, width = c.C, dropout = c.dropout,
  }
  local optimizer = tide.optim.AdamW(model:to(c.dtype or "bf16"):parameters(), {lr = 1e-4, clip = 1})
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
  -- Each token costs 6 for each weight of a matrix product, and the causal half of 12 L C for each attention.
  local tokens = c.B * c.L / seconds
  local tflops = tokens * (6 * (12 * c.layers * c.C + c.vocab) * c.C + 6 * c.layers * c.L * c.C) / 1e12
  local limit = tide.bench.limits().tflops
  print(("# %s: tide: %.0f tokens/s, %.1f TFLOP/s, %.0f%% of the measured matmul rate (%.1f TFLOP/s)"):format(name,
    tokens, tflops, 100 * tflops / limit, limit))
end

local KEYS = {
  attention = {needed = "B L H D", optional = "Lq Hkv causal dropout window documents bias family dtype only"},
  linear_attention = {needed = "B L H D", optional = "decay dtype only"},
  causal_conv1d = {needed = "B L C", optional = "channels_last width dtype only"},
  add_norm = {needed = "rows C", optional = "kind dropout residual dtype only"},
  cross_entropy = {needed = "rows C", optional = "dtype only"},
  train = {needed = "layers H C vocab B L", optional = "dropout dtype"},
}
local TAKES_WORD = {dtype = true, family = true, kind = true, only = true, residual = true}

local function parse_case(name)
  local op, settings = name:match("^%s*(%S*)(.*)")
  local keys, case = KEYS[op], {}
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
  if op == "train" then
    time_training(name, case)
  elseif operators[op] then
    time_operator(name, case, operators[op](case))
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

local chosen = {}
for _, name in ipairs(args.case[1] and args.case or args.cases and cases_in(args.cases) or standard_cases()) do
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
