-- Times fused functions in bf16 against a plain copy, and the cost of a tiny call:
--   TIDE_CACHE=$(mktemp -d) tide examples/bench/fuse.lua [--rows N] [--columns N]
-- With an empty cache, as here, the first call's time is a cold compile.
local tide = require "tide"
local flags = require "tide.flags"

local parser = require("argparse")("tide examples/bench/fuse.lua", "Times fused elementwise functions.")
flags.number(parser, "rows", "count", 16384, "The rows of each input.")
flags.number(parser, "columns", "count", 8192, "The columns of each input.")
local args = parser:parse()
local rows, columns = args.rows, args.columns

local function graph_seconds(run)
  local mode = tide.default_device() == "cuda" and "graph" or "clock"
  return tide.bench(run, {mode = mode, warmup = 3, samples = 7, batch = 0.005}).seconds
end

local function randn(...)
  return tide.randn({...}, {dtype = "bf16"})
end

local function leaf(x)
  x = x:detach()
  x.requires_grad = true
  return x
end

local swiglu = tide.fuse(function(a, b)
  return a:silu() * b
end)

local chain = tide.fuse(function(a, b)
  return ((a * 0.5 + b):tanh() * a - 1):sigmoid():square() + b
end)

local a, b, grad, joined = randn(rows, columns), randn(rows, columns), randn(rows, columns), randn(rows, 2 * columns)
local tensor_bytes = 2 * rows * columns
local copy_rate = 2 * tensor_bytes / graph_seconds(function() b:copy_(a) end)
b:copy_(randn(rows, columns))
print(("%-16s %-9s %9s %8s %8s %11s"):format("function", "pass", "ms", "GB/s", "of copy", "first call"))
print(("%-26s %9.4f %8.0f"):format("copy", 2e3 * tensor_bytes / copy_rate, copy_rate / 1e9))

local function report(name, pass, tensors_moved, run)
  tide.synchronize()
  local start = tide.clock()
  run()
  tide.synchronize()
  local first = tide.clock() - start
  local seconds = graph_seconds(run)
  local rate = tensors_moved * tensor_bytes / seconds
  print(("%-16s %-9s %9.4f %8.0f %7.1f%% %9.2f s"):format(name, pass, seconds * 1e3, rate / 1e9, 100 * rate / copy_rate,
    first))
end

for _, case in ipairs {
  {"swiglu", swiglu, a, b},
  {"swiglu of halves", swiglu, joined:narrow(2, 1, columns), joined:narrow(2, columns + 1, columns)},
  {"eight ops", chain, a, b},
} do
  local name, fused, inputs = case[1], case[2], {leaf(case[3]), leaf(case[4])}
  report(name, "forward", 3, function() fused(case[3], case[4]) end)
  local y = fused(unpack(inputs))
  report(name, "backward", 5, function() tide.grad(y, inputs, {grads = grad, retain = true}) end)
end

local small_a, small_b = randn(8192), randn(8192)
print(("\n%-26s %9s %12s"):format("8,192 elements", "us eager", "us in graph"))
for _, case in ipairs {{"a + b", tide.add}, {"swiglu", swiglu}, {"eight ops", chain}} do
  local function run() case[2](small_a, small_b) end
  local eager = tide.bench(run, {mode = "clock", samples = 7, calls = 1000}).seconds
  print(("%-26s %9.2f %12.2f"):format(case[1], 1e6 * eager, 1e6 * graph_seconds(run)))
end
