-- What train.lua, finetune.lua and lora.lua share: their common flags, and the run that those describe.
local tide = require "tide"
local files = require "tide.files"
local flags = require "tide.flags"

local setup = {}

local on_gpu = tide.default_device() == "cuda"

-- The flags of any run. `defaults` has those of steps, lr and weight_decay.
function setup.run_flags(parser, defaults)
  parser:option("--out", "The folder for the checkpoint, the metrics and the model. A run there is resumed.", "run")
  parser:option("--optimizer", "muon leaves embeddings, experts and vectors to AdamW.", "adamw")
    :choices {"adamw", "muon"}
  parser:option("--dtype", "Of the weights.", on_gpu and "bf16" or "f32"):choices {"bf16", "f32"}
  parser:flag("--recompute", "Saves memory by running each block again in backward.")
  parser:flag("--shard", "Under mpirun, saves memory by dealing the optimiser's state out among the ranks.")
  parser:flag("--keep-best", "Also keeps the checkpoint with the lowest validation loss.")
  parser:flag("--deterministic", "Makes a GPU run repeat bit for bit.")
  for _, flag in ipairs {
    {"accumulate", "count", 1, "Batches in a step."},
    {"steps", "count", defaults.steps, "The step to end at."},
    {"lr", "positive", defaults.lr, "The peak learning rate, which falls to a tenth."},
    {"warmup", "whole", nil, "Steps to reach it. By default, a twentieth of them."},
    {"weight-decay", "amount", defaults.weight_decay, "Of matrices and embeddings."},
    {"clip", "amount", 1, "The most that the gradients' norm may be, or 0 for no clipping."},
    {"seed", "whole", 1, "Of the weights, dropout and the order of the data."},
    {"log-every", "count", 10, "Steps between lines of metrics."},
    {"validate-every", "count", 250, "Steps between validations."},
    {"validation-batches", "count", 20, "The most batches in a validation. Nothing counts twice."},
    {"save-every", "count", 250, "Steps between checkpoints."},
    {"keep", "count", nil, "Also keeps this many of the last checkpoints, numbered by step."},
  } do
    flags.number(parser, flag[1], flag[2], flag[3], flag[4])
  end
end

-- A parser for a run on token files.
function setup.parser(description)
  local parser = require("argparse")("tide " .. arg[0], description)
  parser:argument("tokens", "Token files to train on, from tide tokenize or NumPy."):args("+")
  parser:option("--validation", "A token file to measure the loss on. May be repeated."):count("*")
  parser:option("--token-dtype", "Of the ids in token files with no header. By default, u16.")
    :choices {"u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64"}
  flags.number(parser, "separator", "whole", nil,
    "The id that ends a document. With it, documents do not see each other.")
  flags.number(parser, "context", "count", on_gpu and 1024 or 64, "Tokens in a window.")
  flags.number(parser, "batch", "count", 8, "Windows in a batch, over all ranks.")
  setup.run_flags(parser, {steps = 1000, lr = 6e-4, weight_decay = 0.1})
  return parser
end

function setup.parse(parser)
  local args = parser:parse()
  if args.batch % tide.dist.size() ~= 0 then
    parser:error(("--batch must be a multiple of the %d ranks, got %d"):format(tide.dist.size(), args.batch))
  elseif args.keep_best and not args.validation[1] then
    parser:error("--keep-best needs --validation")
  end
  tide.train.lock(args.out) -- from before the model is loaded until after it is saved
  tide.seed(args.seed)
  tide.deterministic(args.deterministic or false)
  return args
end

-- The one in `folder`, or else the model's, if its folder has one.
function setup.tokenizer(folder, model_folder)
  model_folder = model_folder and tide.hub.resolve(model_folder, {weights = false})
  folder = folder or model_folder and files.exists(model_folder .. "/tokenizer.json") and model_folder
  return folder and tide.tokenizer.load(folder) or nil
end

local function new_optimizer(model, args)
  local hidden = args.optimizer == "muon" and {parameters = {}, rule = "Muon", scaling = "adamw"} or {parameters = {}}
  local embeddings, others, group_of, count = {parameters = {}}, {parameters = {}, weight_decay = 0}, {}, 0
  for _, layer in model:named_modules() do
    if layer.class_name == "Linear" or layer.class_name == "Embedding" then
      group_of[layer.weight] = layer.class_name == "Linear" and layer ~= model.output and hidden or embeddings
    elseif layer.class_name == "LoRA" and layer.a then
      group_of[layer.a], group_of[layer.b] = hidden, hidden
    elseif layer.route then -- the stacked matrices of experts, which Muon does not take
      group_of[layer.gate_up], group_of[layer.down] = embeddings, embeddings
    end
  end
  for _, parameter in ipairs(model:parameters()) do
    table.insert((group_of[parameter] or others).parameters, parameter)
    count = count + (parameter.requires_grad and parameter:numel() or 0)
  end
  local options = {lr = args.lr, betas = {0.9, 0.95}, weight_decay = args.weight_decay, clip = args.clip}
  return tide.optim.AdamW({hidden, embeddings, others}, options), count
end

function setup.run(args, model, training, validation)
  local optimizer, count = new_optimizer(model, args)
  local device = tide.default_device() == "cuda" and tide.gpu().name or "the CPU"
  local ranks = tide.dist.size() > 1 and (", as %d ranks"):format(tide.dist.size()) or ""
  tide.dist.print(("Training %.2fM parameters of a %s, on %s"):format(count / 1e6, model.class_name, device .. ranks))
  model:train().config.recompute = args.recompute
  tide.train.run {
    model = model, optimizer = optimizer, loader = training, validation = validation, out = args.out,
    steps = args.steps, accumulate = args.accumulate, skip_frozen = true, shard = args.shard,
    schedule = tide.optim.schedule {
      lr = args.lr, final_lr = args.lr / 10, steps = args.steps, warmup = args.warmup or math.floor(args.steps / 20),
    },
    log_every = args.log_every, save_every = args.save_every, validate_every = args.validate_every,
    validation_batches = args.validation_batches, keep = args.keep, keep_best = args.keep_best, locked = true,
  }
  model.config.recompute = nil
end

-- Runs on the token files.
function setup.train(parser, args, model)
  if args.context > (model.config.context or math.huge) then
    parser:error(("--context must be at most the model's %d, got %d"):format(model.config.context, args.context))
  elseif (args.separator or 0) >= model.config.vocab then
    parser:error(("--separator must be below the vocabulary's %d, got %d"):format(model.config.vocab, args.separator))
  end
  local function loader(paths)
    return tide.data.loader(tide.data.tokens(paths, {dtype = args.token_dtype}), {
      batch = args.batch / tide.dist.size(), length = args.context, separator = args.separator, seed = args.seed,
    })
  end
  setup.run(args, model, loader(args.tokens), args.validation[1] and loader(args.validation))
end

function setup.save(args, model, tokenizer)
  if tide.dist.rank() > 0 then
    return
  end
  local folder = args.out .. "/model"
  tide.models.save(model, folder)
  if tokenizer then
    tokenizer:save(folder)
  end
  print("The model is in " .. folder)
end

return setup
