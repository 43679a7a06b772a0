-- Trains a Llama on batches of many lengths, in several orders, and fails if that reserves much more memory than the
-- longest does alone. It also times each length's first step, in which a kernel that had to be compiled would show.
local tide = require "tide"
local flags = require "tide.flags"

local SIZES = {
  {"lengths", 16}, {"longest", 2048}, {"batch", 16}, {"layers", 12}, {"heads", 12}, {"width", 768}, {"vocab", 32000},
}
local LIMIT, ROUNDS = 1.25, 3 -- a length is planned, recorded, and replayed

local parser = require("argparse")("tide examples/bench/lengths.lua", "Shows that all lengths share their memory.")
for _, size in ipairs(SIZES) do
  flags.number(parser, size[1], "count", size[2])
end
local args = parser:parse()

local model = tide.models.Llama {vocab = args.vocab, layers = args.layers, heads = args.heads, width = args.width}
model:to(tide.default_device() == "cuda" and "bf16" or "f32")
local optimizer = tide.optim.AdamW(model:parameters(), {clip = 1})

-- Gives the most bytes that were reserved, and the seconds of the slowest first step.
local function train(count, share_of)
  local step = tide.capture(function(ids, targets)
    optimizer:zero_grad()
    local loss = model:loss(ids, targets)
    loss:backward()
    optimizer:step()
    return loss
  end)
  tide.trim_memory()
  local slowest = 0
  for round = 1, ROUNDS do
    for i = 1, count do
      local shape, start = {args.batch, math.ceil(args.longest * share_of(i))}, tide.clock()
      step(tide.randint(0, args.vocab, shape), tide.randint(0, args.vocab, shape)):item()
      slowest = round == 1 and math.max(slowest, tide.clock() - start) or slowest
    end
  end
  return tide.memory().peak_reserved, slowest
end

local count, alone, worst = args.lengths, nil, 0
for _, order in ipairs {
  {"the longest alone", 1, function() return 1 end},
  {"growing", count, function(i) return i / count end},
  {"shrinking", count, function(i) return (count + 1 - i) / count end},
  {"short and long in turn", count, function(i) return (i % 2 == 1 and (i + 1) / 2 or (count + i) / 2) / count end},
} do
  local reserved, slowest = train(order[2], order[3])
  alone = alone or reserved
  worst = math.max(worst, reserved / alone)
  print(("%-24s %7.2f GiB reserved %5.2f times   slowest first step %6.2f s"):format(order[1], reserved / 2 ^ 30,
    reserved / alone, slowest))
end
if worst > LIMIT then
  io.stderr:write(("lengths: many lengths reserved %.2f times what the longest does\n"):format(worst))
  os.exit(1)
end
