-- Trains a small Llama on the characters of a text twice, from one seed: in bf16, and with tide.nn.fp8. It fails if the
-- validation losses differ by more than 1%.
--   tide examples/bench/fp8.lua book.txt
local tide = require "tide"
local flags = require "tide.flags"

local SIZES = {{"steps", 2000}, {"batch", 32}, {"context", 256}, {"layers", 4}, {"heads", 6}, {"width", 384}}
local LIMIT, RATE, VOCAB_MULTIPLE = 0.01, 1e-3, 64

local parser = require("argparse")("tide examples/bench/fp8.lua", "Compares training in FP8 with training in bf16.")
parser:argument("text", "A UTF-8 file. Its last tenth is held out.")
for _, size in ipairs(SIZES) do
  flags.number(parser, size[1], "count", size[2])
end
local args = parser:parse()

local text = tide.data.text(args.text)
local windows = math.floor((#text.validation - 1) / args.context)
if windows < 1 then
  parser:error(("%s is too short for a context of %d"):format(args.text, args.context))
end

local function validation_loss(model)
  local total = 0
  for first = 0, windows - 1, args.batch do
    local shape = {math.min(args.batch, windows - first), args.context}
    local ids = text.validation:narrow(1, first * args.context + 1, shape[1] * args.context + 1)
    total = total + model:loss(ids:slice(1, 1, -2):reshape(shape), ids:slice(1, 2, -1):reshape(shape)) * shape[1]
  end
  return total:item() / windows
end

local function train(name, convert)
  local start = tide.clock()
  tide.seed(1)
  local model = convert(tide.models.Llama {
    vocab = VOCAB_MULTIPLE * math.ceil(#text.alphabet / VOCAB_MULTIPLE), layers = args.layers, heads = args.heads,
    width = args.width,
  }:to "bf16")
  local optimizer = tide.optim.AdamW(model:parameters(), {clip = 1, weight_decay = 0.1})
  local schedule = tide.optim.schedule {lr = RATE, steps = args.steps, warmup = math.floor(args.steps / 20)}
  local step = tide.capture(function()
    optimizer:zero_grad()
    model:loss(text:batch("train", args.batch, args.context)):backward()
    optimizer:step()
  end)
  for i = 1, args.steps do
    optimizer.lr = schedule(i)
    step()
  end
  local loss = tide.no_grad(validation_loss, model:eval())
  print(("%-4s  validation loss %.4f  %d steps skipped  %.1f s"):format(name, loss, optimizer:skipped_steps(),
    tide.clock() - start))
  return loss
end

local plain = train("bf16", function(model) return model end)
local difference = train("fp8", tide.nn.fp8) / plain - 1
print(("FP8 differs by %+.2f%%"):format(100 * difference))
os.exit(math.abs(difference) <= LIMIT, true)
