-- Trains a character-level GPT on a text file: tide examples/train_gpt.lua [TEXT] [--steps N ...]
-- Under mpirun, the ranks share each batch.
local tide = require "tide"
local flags = require "tide.flags"

local dist, ranks = tide.dist, tide.dist.size()

-- On a GPU, nanoGPT's recipe for Shakespeare. On a CPU, a model small enough to show learning within a minute.
local on_gpu = tide.default_device() == "cuda"
local defaults = on_gpu
    and {layers = 6, heads = 6, width = 384, context = 256, batch = 64, dropout = 0.2, steps = 5000, lr = 1e-3}
  or {layers = 2, heads = 2, width = 64, context = 64, batch = 16, dropout = 0, steps = 1200, lr = 5e-3}
local WARMUP_STEPS, EVALUATIONS, SAMPLES = 100, on_gpu and 20 or 10, 3
local VALIDATION_BATCHES, SAMPLE_LENGTH = on_gpu and 200 or 20, 300

local parser = require("argparse")("tide examples/train_gpt.lua", "Trains a character-level GPT.")
parser:argument("text", "A UTF-8 file. By default, tide's own docs and sources."):args("?")
for _, name in ipairs {"layers", "heads", "width", "context", "batch", "steps"} do
  flags.number(parser, name, "count", defaults[name])
end
flags.number(parser, "dropout", "share", defaults.dropout)
flags.number(parser, "lr", "positive", defaults.lr)
flags.number(parser, "clip", "amount", 1, "The most that the gradients' norm may be, or 0 for no clipping.")
flags.number(parser, "seed", "whole", 1)
parser:option("--out", "Where the best weights go.", "gpt.safetensors")
parser:flag("--shard", "Under mpirun, saves memory by dealing the optimiser's state out among the ranks.")
local args = parser:parse()
if args.width % args.heads ~= 0 then
  parser:error(("--width must be a multiple of --heads, got %d and %d"):format(args.width, args.heads))
elseif args.batch % ranks ~= 0 then
  parser:error(("--batch must be a multiple of the %d ranks, got %d"):format(ranks, args.batch))
end

local function project_files()
  local root = (arg[0]:match("^(.*)/") or ".") .. "/.."
  local quoted, paths = "'" .. root:gsub("'", [['\'']]) .. "'", {}
  for name in assert(io.popen("cd -- " .. quoted .. " && find README.md docs lua kernels runtime -type f")):lines() do
    if name:find("%.md$") or name:find("%.lua$") or name:find("%.[chu]+$") then
      paths[#paths + 1] = root .. "/" .. name
    end
  end
  table.sort(paths, function(a, b) -- by reversed name, which shuffles them so that the held-out end is like the rest
    return a:gsub("%.%w+$", ""):reverse() .. a < b:gsub("%.%w+$", ""):reverse() .. b
  end)
  return paths
end

tide.seed(args.seed)
local text = tide.data.text(args.text or project_files())
local shortest = math.min(#text.train, #text.validation)
if shortest <= args.context then
  parser:error(("the text is too short for --context %d: it holds out %d characters"):format(args.context, shortest))
end

local config = {
  vocab = #text.alphabet, context = args.context, layers = args.layers, heads = args.heads, width = args.width,
  dropout = args.dropout, bias = false,
}
local model = tide.models.GPT(config):to(on_gpu and "bf16" or "f32")

local matrices, vectors, count = {}, {}, 0
for _, parameter in ipairs(model:parameters()) do
  table.insert(parameter:rank() == 2 and matrices or vectors, parameter)
  count = count + parameter:numel()
end
local groups = {{parameters = matrices, weight_decay = 0.1}, {parameters = vectors, weight_decay = 0}}
local optimizer = tide.optim.AdamW(groups, {lr = args.lr, betas = {0.9, 0.99}, clip = args.clip})
optimizer:distribute {shard = args.shard}
local schedule = tide.optim.schedule {lr = args.lr, final_lr = args.lr / 10, steps = args.steps, warmup = WARMUP_STEPS}

local train_step = tide.capture(function()
  optimizer:zero_grad()
  local ids, targets = text:batch("train", args.batch, args.context, {split = true})
  local loss = tide.cross_entropy(model(ids), targets, {overwrite = true})
  loss = ranks > 1 and loss / ranks or loss -- this rank's share of the batch's mean
  optimizer:backward(loss)
  optimizer:step()
  return dist.all_reduce(loss:detach())
end)

-- Each held-out window counts once. Of a long text, they are an even spread.
local windows = math.floor((#text.validation - 1) / args.context)
local stride = math.ceil(windows / (VALIDATION_BATCHES * args.batch))
local validation_batches, validation_targets = {}, 0
for first = dist.rank() * stride, windows - 1, args.batch * stride do
  local starts = tide.arange(first, math.min(first + args.batch * stride, windows), ranks * stride) * args.context
  local places = starts:unsqueeze(2) + tide.arange(args.context)
  table.insert(validation_batches, {ids = text.validation[places], targets = text.validation[places + 1]})
  validation_targets = validation_targets + places:numel()
end
local summed_loss = tide.capture(tide.train.language_loss(model))

local function sample()
  model:eval()
  local ids = text.validation:narrow(1, 1, 1):to("i64")
  for _ = 1, SAMPLE_LENGTH do
    local window = ids:slice(1, -math.min(#ids, args.context)):unsqueeze(1)
    ids = tide.cat {ids, model(window, {last_only = true})[1]:sample {temperature = 0.8}}
  end
  model:train()
  return (text:decode(ids):gsub("[%z\1-\8\11-\31\127]", "?")) -- control characters would drive the terminal
end

local function save(step, dry_run)
  local metadata = {
    format = "tide char gpt", version = "1", step = tostring(step), alphabet = table.concat(text.alphabet),
  }
  for name, value in pairs(config) do
    metadata[name] = tostring(value)
  end
  if dist.rank() == 0 then
    tide.save(args.out, model:state(), {metadata = metadata, dry_run = dry_run})
  end
end

local writable, problem = pcall(save, 0, true)
if not writable then
  parser:error("--out: " .. tostring(problem):gsub("^.-save: ", ""))
end
tide.train.lock(args.out, {file = true})

local device = (on_gpu and tide.gpu().name or "the CPU") .. (ranks > 1 and (", as %d ranks"):format(ranks) or "")
dist.print(("Training %.2fM parameters on %d characters, on %s"):format(count / 1e6, #text.train, device))
local progress, started, best = tide.Progress(args.steps), tide.clock(), math.huge
local function every(times, step)
  return step % math.ceil(args.steps / times) == 0 or step == args.steps
end
for step = 1, args.steps do
  optimizer:set_lr(schedule(step))
  local loss = train_step()
  if progress:due(step) then
    progress:show(step, function(rate)
      return ("loss %.3f  %.0fk tokens/s"):format(loss:item(), rate * args.batch * args.context / 1e3)
    end)
  end
  if every(EVALUATIONS, step) then
    local held_out = tide.train.evaluate(model, summed_loss, validation_batches, validation_targets)
    assert(held_out < math.huge, "the loss is no longer finite; try a lower --lr")
    if held_out < best then
      best = held_out
      save(step)
    end
    progress:print(("step %d: validation loss %.4f%s"):format(step, held_out, held_out == best and ", saved" or ""))
  end
  if every(SAMPLES, step) and dist.rank() == 0 then
    progress:print(("--- sample at step %d\n%s\n---"):format(step, tide.no_grad(sample)))
  end
end
local seconds = tide.clock() - started
dist.print(("Best validation loss %.4f, in %.0f s. Those weights are in %s"):format(best, seconds, args.out))
