-- Times batch-1 decoding of a Llama with random weights, by default of Llama 3.2 1B's shape. Every token reads every
-- weight once, so their bytes over the memory's bandwidth are a bound on its time. With --latency it times short
-- replies to prompts of new lengths instead.
local tide = require "tide"
local flags = require "tide.flags"

local SIZES = {
  {"layers", 16}, {"width", 2048}, {"heads", 32}, {"kv-heads", 8}, {"hidden", 8192}, {"vocab", 128256}, {"prompt", 128},
  {"tokens", 256}, {"copy-mib", 1024},
}
local WARMUP = 9 -- tokens, which cover the prefill and the capture
local REPLY = 16 -- tokens, for --latency

local parser = require("argparse")("tide examples/bench/decode.lua", "Times decoding against the bound set by memory.")
for _, size in ipairs(SIZES) do
  flags.number(parser, size[1], "count", size[2])
end
parser:option("--dtype", nil, "bf16"):choices {"bf16", "f16", "f32"}
flags.number(parser, "latency", "count", nil, "Time the first token and the 16th, after each prompt up to this length.")
local args = parser:parse()

-- In bytes a second, counting those read and those written.
local function copy_bandwidth()
  local from, to = tide.ones {args.copy_mib * 2 ^ 18}, tide.ones {args.copy_mib * 2 ^ 18}
  return 2 * args.copy_mib * 2 ^ 20 / tide.bench(function() to:copy_(from) end, {samples = 7, calls = 3}).seconds
end

local model = tide.models.Llama {
  layers = args.layers, width = args.width, heads = args.heads, kv_heads = args.kv_heads, hidden = args.hidden,
  vocab = args.vocab, rope_base = 500000,
}:to(args.dtype)

-- The seconds from the call to each token.
local function reply(length)
  local prompt, times = tide.randint(args.vocab, {length}):totable(), {}
  local start = tide.clock()
  tide.generate(model, {prompt}, {max_tokens = REPLY, top_k = 50, on_token = function()
    times[#times + 1] = tide.clock() - start
  end})
  return times
end

if args.latency then
  for _ = 1, 3 do -- with a length that is not timed
    reply(args.latency + 1)
  end
  local replies = {}
  for length = 1, args.latency do
    replies[length] = reply(length)
    replies[length].length = length
  end
  for _, token in ipairs {1, REPLY} do
    table.sort(replies, function(a, b) return a[token] < b[token] end)
    local function at(share) return 1e3 * replies[math.ceil(share * #replies)][token] end
    print(("token %2d: median %.2f ms, 99%% within %.2f, slowest %.2f, after a prompt of %d"):format(token, at(0.5),
      at(0.99), at(1), replies[#replies].length))
  end
  return
end

local prompt, bytes = tide.randint(args.vocab, {args.prompt}):totable(), 0
for _, parameter in ipairs(model:parameters()) do
  bytes = bytes + parameter:numel() * (parameter:dtype() == "f32" and 4 or 2)
end
local bandwidth = copy_bandwidth()
print(("%s: weights of %.4g GB in %s, copies at %.0f GB/s, so a bound of %.3f ms a token"):format(
  tide.default_device() == "cuda" and tide.gpu().name or "CPU", bytes / 1e9, args.dtype, bandwidth / 1e9,
  1e3 * bytes / bandwidth))

local function measure(name, options)
  local times = {}
  options.max_tokens = WARMUP + args.tokens
  function options.on_token()
    times[#times + 1] = tide.clock()
  end
  tide.generate(model, {prompt}, options)
  local seconds = (times[#times] - times[WARMUP]) / args.tokens
  print(("%-20s %8.3f ms a token %7.0f tokens/s %5.1f%% of the bound"):format(name, 1e3 * seconds, 1 / seconds,
    100 * bytes / bandwidth / seconds))
end

measure("greedy", {temperature = 0})
measure("top-k 50, top-p 0.9", {temperature = 0.8, top_k = 50, top_p = 0.9})
