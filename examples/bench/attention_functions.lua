-- Times attention with `score` and `visible` functions in bf16, and prints case, pass, "tide" and milliseconds:
--   tide examples/bench/attention_functions.lua [CASE ...] [--size D ...]
-- scripts/compare/flex_attention.py times FlexAttention on the same cases.
local tide = require "tide"

local BATCH, LENGTH, HEADS, REACH, DOCUMENTS = 4, 4096, 16, 64, 6
local NAMES = {"prefix", "relative", "buckets", "documents"}

local parser = require("argparse")("tide examples/bench/attention_functions.lua", "Times attention's functions.")
parser:argument("cases", "By default, all."):args("*"):choices(NAMES)
parser:option("--size", "Head sizes; by default 128 and 64.", nil, tonumber):args("+")
parser:option("--family", "The kernels to use."):choices {"best", "mma"}
local args = parser:parse()

-- Each gives the options.
local cases = {}

function cases.prefix()
  local lengths = ((tide.arange(BATCH) + 1) * 300):to("i32")
  return {visible = function(batch, _, query, key) return key:lt(lengths[batch]):logical_or(key:le(query)) end}
end

function cases.relative()
  local slopes = (tide.arange(HEADS) + 1) / 4096
  return {score = function(score, _, head, query, key) return score + slopes[head] * (key - query) end}
end

function cases.buckets()
  local biases = tide.randn {HEADS, 2 * REACH + 1}
  return {
    score = function(score, _, head, query, key)
      return score + biases[head][(query - key):clamp(-REACH, REACH) + REACH]
    end,
  }
end

function cases.documents()
  local ids = tide.arange(BATCH * LENGTH):floor_divide(math.floor(LENGTH / DOCUMENTS) + 7):to("i32"):reshape {BATCH, -1}
  return {
    visible = function(batch, _, query, key)
      return ids[{batch, query}]:eq(ids[{batch, key}]):logical_and(key:le(query))
    end,
  }
end

-- Replays `work` as a graph, and gives the median of seven batches of about 20 ms, with pauses between.
local function milliseconds(work)
  local method = {mode = "clock", warmup = 3, samples = 7, batch = 0.02, calls = 3, pause = 0.02}
  return tide.bench(tide.capture(work), method).seconds * 1e3
end

for _, name in ipairs(args.cases[1] and args.cases or NAMES) do
  for _, size in ipairs(args.size or {128, 64}) do
    local function heads(requires_grad)
      return tide.randn({BATCH, LENGTH, HEADS, size}, {dtype = "bf16", requires_grad = requires_grad})
    end
    local q, k, v, grad, options = heads(true), heads(true), heads(true), heads(false), cases[name]()
    options.family = args.family
    local function report(pass, work)
      print(("%s D=%d\t%s\ttide\t%.4f"):format(name, size, pass, milliseconds(work)))
    end
    report("fwd", function() tide.no_grad(tide.attention, q, k, v, options) end)
    report("fwd+bwd", function() tide.grad({tide.attention(q, k, v, options)}, {q, k, v}, {grads = {grad}}) end)
  end
end
