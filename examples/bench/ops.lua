-- Times the benchmark cases that match a pattern, and prints case, pass, "tide" and milliseconds:
--   tide examples/bench/ops.lua [PATTERN] [--cases FILE]
-- A case is a line such as `attention B=4 L=4096 H=16 D=128 causal=1`. docs/performance.md gives the method.
local tide = require "tide"

local parser = require("argparse")("tide examples/bench/ops.lua", "Times ops and whole training steps.")
parser:argument("pattern", "Plain text that a case must contain; separate alternatives with |.", "")
local folder = arg[0]:match("^(.*)/") or "."
parser:option("--cases", "A file with one case on each line.", folder .. "/../../../shared/yardstick/cases.txt")
parser:option("--case", "A case to time instead of those in the file."):count("*")
local args = parser:parse()

-- The median of seven batches of about 20 ms, each after a pause that lets the card cool.
local function milliseconds(run)
  local function batch(count)
    tide.synchronize()
    local start = tide.clock()
    for _ = 1, count do
      run()
    end
    tide.synchronize()
    return (tide.clock() - start) * 1e3 / count
  end
  batch(2)
  local count, times = math.max(3, math.floor(20 / batch(2))), {}
  for i = 1, 7 do
    tide.sleep(0.02)
    times[i] = batch(count)
  end
  table.sort(times)
  return times[4]
end

local function report(name, pass, run)
  io.write(("%s\t%s\ttide\t%.4f\n"):format(name, pass, milliseconds(run)))
  io.flush()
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
  options.bias = c.bias and randn(c, {1, c.H, c.L, c.L})
  return {q, k, v, options.bias}, function()
    return tide.attention(q, k, v, options)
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
    tide.cross_entropy(model(ids), targets, {overwrite = true}):backward()
    optimizer:step()
  end)
  local start = tide.clock()
  step()
  tide.synchronize()
  print(("# %s: tide: first step %.1f s"):format(name, tide.clock() - start))
  report(name, "step", step)
  local memory = tide.memory()
  local peak, reserved = memory.peak / 2 ^ 30, memory.peak_reserved / 2 ^ 30
  print(("# %s: tide: peak %.2f GiB, %.2f GiB reserved"):format(name, peak, reserved))
end

local function time_case(name)
  local op, case = name:match("^%S+"), {}
  for key, value in name:gmatch("(%S+)=(%S+)") do
    case[key] = tonumber(value) or value
  end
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
  local file, cases = io.open(path), {}
  if not file then
    return parser:error(("cannot read %s; name a file with --cases, or give a --case"):format(path))
  end
  for line in file:read("*a"):gsub("^\239\187\191", ""):gmatch("[^\r\n]+") do
    if line:find("^%s*[^#%s]") then -- neither blank nor a comment
      cases[#cases + 1] = line:gsub("%s+", " "):match("^ ?(.-) ?$")
    end
  end
  return cases
end

local cases, timed = args.case[1] and args.case or cases_in(args.cases), 0
print(("# %s, tide %s"):format(tide.default_device() == "cuda" and tide.gpu().name or "CPU", tide.version))
for _, name in ipairs(cases) do
  if matches(name) then
    time_case(name)
    timed = timed + 1
  end
end
if timed == 0 then
  parser:error(("no case contains '%s'"):format(args.pattern))
end
