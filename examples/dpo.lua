-- Direct preference optimisation: a LoRA adapter learns to prefer each chosen answer to the rejected one, by more than
-- the model did at first.
--   tide examples/dpo.lua FOLDER pairs.jsonl --out preferred
local tide = require "tide"
local flags = require "tide.flags"

local parser = require("argparse")("tide " .. arg[0], "Trains a LoRA adapter on preferences, by DPO.")
parser:argument("folder", "The model's Hugging Face folder, or hf:owner/name.")
parser:argument("data", 'JSON lines, each with "prompt", "chosen" and "rejected".'):args "+"
parser:option("--out", "The folder for the adapter.", "preferred")
flags.number(parser, "beta", "positive", 0.1, "The larger it is, the nearer the model stays to its start.")
flags.number(parser, "lr", "positive", 5e-5)
flags.number(parser, "rank", "count", 16)
flags.number(parser, "epochs", "count", 1)
flags.number(parser, "batch", "count", 4, "Pairs in a step.")
flags.number(parser, "seed", "whole", 1)
local args = parser:parse()

tide.seed(args.seed)
local device, tokenizer = tide.default_device(), tide.tokenizer.load(args.folder)
local chosen = tide.data.conversations(args.data, tokenizer, {completion = "chosen"})
local rejected = tide.data.conversations(args.data, tokenizer, {completion = "rejected"})
local reference = tide.models.load(args.folder, {dtype = device == "cuda" and "bf16" or "f32"})
local policy = tide.lora.add(reference:clone(), {rank = args.rank})
local optimizer = tide.optim.AdamW(policy:parameters(), {lr = args.lr, weight_decay = 0, clip = 1})

-- Packs the two answers of each pair. `signs` is [pairs,total]: 1 on a pair's chosen tokens, and -1 on its rejected.
local function batch_of(numbers)
  local ids, targets, offsets = {}, {}, {0}
  for _, number in ipairs(numbers) do
    for _, example in ipairs {chosen[number], rejected[number]} do
      ids[#ids + 1], targets[#targets + 1] = example.ids, example.targets
      offsets[#offsets + 1] = offsets[#offsets] + #example.ids
    end
  end
  local signs = tide.zeros({#numbers, offsets[#offsets]}, {device = "cpu"})
  for i = 1, #ids do
    signs[math.ceil(i / 2)]:narrow(1, offsets[i] + 1, #ids[i]):fill_(i % 2 == 1 and 1 or -1)
  end
  return {
    ids = tide.cat(ids):to(device), targets = tide.cat(targets):to(device), signs = signs:to(device),
    offsets = tide.tensor(offsets, {dtype = "i32"}),
  }
end

-- For each pair, the log-probability of the chosen answer less that of the rejected.
local function preference(model, batch)
  return (batch.signs * model:log_probs(batch.ids, batch.targets, {offsets = batch.offsets})):sum(2)
end

for epoch = 1, args.epochs do
  for step, numbers in ipairs((tide.randperm(#chosen) + 1):split(args.batch)) do
    local batch = batch_of(numbers:totable())
    local margin = preference(policy, batch):sub(tide.no_grad(preference, reference, batch)):mul(args.beta)
    local loss = margin:neg():softplus():mean()
    optimizer:zero_grad()
    loss:backward()
    optimizer:step()
    print(("epoch %d, step %d: loss %.4f, margin %.4f"):format(epoch, step, loss:item(), margin:mean():item()))
  end
end
tide.lora.save(policy, args.out, {base = args.folder})
print("The adapter is in " .. args.out)
