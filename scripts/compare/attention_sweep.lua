-- Times bf16 attention on seeded random shapes like those of models, to find cliffs between the benchmark's cases:
--   tide scripts/compare/attention_sweep.lua [COUNT] [SEED] > tide.tsv
--   python scripts/compare/attention_sweep.py tide.tsv
local tide = require "tide"
local attention = dofile("examples/bench/ops/operators.lua").attention

local KEYS = {"B", "Lq", "L", "H", "Hkv", "D", "Dv", "causal", "only"}
local HEADS = {{4, 1}, {6, 6}, {8, 1}, {8, 4}, {9, 3}, {12, 12}, {14, 2}, {16, 2}, {16, 8}, {16, 16}, {20, 20}, {28, 4},
  {32, 4}, {32, 8}, {32, 32}, {40, 8}, {64, 8}}
local SIZES = {{32}, {48}, {64}, {64}, {64}, {64}, {80}, {96}, {112}, {128}, {128}, {128}, {128}, {128}, {160},
  {192, 128}, {256}, {256}}
local MOST_FLOPS, MOST_KEY_ELEMENTS = 1e12, 2 ^ 28

local function pick(list)
  return list[math.random(#list)]
end

-- Uniform in its logarithm, and half the time a power of two.
local function magnitude(least, most)
  local exponent = math.log(least * (most / least) ^ math.random(), 2)
  return math.floor(2 ^ (math.random() < 0.5 and math.floor(exponent + 0.5) or exponent) + 0.5)
end

local function random_case()
  local c, kind = {L = magnitude(64, 16384)}, math.random()
  c.H, c.Hkv = unpack(pick(HEADS))
  c.D, c.Dv = unpack(pick(SIZES))
  if kind < 0.15 then -- decoding
    c.B, c.Lq, c.L, c.only = magnitude(1, 128), pick {1, 1, 1, 4, 16}, magnitude(256, 65536), "fwd"
  elseif kind < 0.25 then -- cross-attention
    c.B, c.Lq = magnitude(1, 32), magnitude(32, 4096)
  else
    c.B, c.causal = math.ceil(magnitude(512, 65536) / c.L), kind < 0.8 and 1 or nil
  end
  local keys = c.B * c.L * c.D
  return (4 * keys * (c.Lq or c.L) * c.H <= MOST_FLOPS and keys * c.Hkv <= MOST_KEY_ELEMENTS) and c or random_case()
end

local function report(c, pass, run)
  local words = {"attention"}
  for _, key in ipairs(KEYS) do
    words[#words + 1] = c[key] and key .. "=" .. c[key]
  end
  local result = tide.bench(tide.capture(run), {mode = "clock", warmup = 2, samples = 3, batch = 0.004, calls = 2})
  io.write(("%s\t%s\ttide\t%.4f\n"):format(table.concat(words, " "), pass, result.seconds * 1e3))
  io.flush()
end

local cases = {}
math.randomseed(math.floor(assert(tonumber(arg[2] or 1), "SEED must be a number")))
for i = 1, tonumber(arg[1] or 300) do
  cases[i] = random_case()
end
for _, c in ipairs(cases) do
  local inputs, run = attention.make(c)
  report(c, "fwd", function() tide.no_grad(run) end)
  if not c.only then
    local grad = tide.randn(tide.no_grad(run):shape(), {dtype = "bf16"})
    report(c, "fwd+bwd", function() tide.grad(run(), inputs, {grads = grad}) end)
  end
end
