-- Fine-tunes a model on conversations, with LoRA or whole. Run it again to resume.
--   tide finetune hf:HuggingFaceTB/SmolLM2-135M-Instruct examples/conversations.jsonl --lr 1e-3 --out run
local setup = dofile((arg[0]:match("^.*/") or "") .. "training_setup.lua")
local tide = require "tide"
local files = require "tide.files"
local flags = require "tide.flags"

local on_gpu = tide.default_device() == "cuda"

local parser = require("argparse")("tide " .. arg[0], "Fine-tunes a model on the assistant's part of conversations. "
  .. "The learning rate is by default 2e-4, or 2e-5 with --whole.")
parser:argument("folder", "The model's Hugging Face folder, or hf:owner/name.")
parser:argument("data", 'JSON lines, each with "messages", or with "prompt" and "completion".'):args "+"
parser:option("--validation", "A file of conversations to measure the loss on. May be repeated."):count "*"
parser:option("--template", "A file with a Jinja chat template, in place of the folder's.")
parser:flag("--plain", "Joins each prompt and completion as they are, with no template.")
parser:flag("--whole", "Trains every weight, and saves a model in place of an adapter.")
parser:flag("--merge", "Also saves the model with the adapter merged in.")
flags.number(parser, "rank", "count", nil, "Of each projection's adapter. By default, 16.")
flags.number(parser, "alpha", "positive", nil, "Its change is scaled by alpha / rank. By default, twice the rank.")
flags.number(parser, "dropout", "share", nil, "On its input. By default, none.")
parser:option("--targets", "The projections to adapt, as in q_proj,v_proj. By default, all in the blocks.")
flags.number(parser, "epochs", "positive", 3, "Passes over the data, unless --steps is given.")
flags.number(parser, "batch", "count", on_gpu and 16 or 4, "The most conversations in a batch, over all ranks.")
flags.number(parser, "tokens", "count", on_gpu and 8192 or 1024,
  "The most tokens in a rank's batch. A longer conversation is cut.")
setup.run_flags(parser, {weight_decay = 0})
local args = setup.parse(parser)

for _, name in ipairs {"merge", "rank", "alpha", "dropout", "targets"} do
  if args.whole and args[name] then
    parser:error(("--%s is for LoRA, and cannot be used with --whole"):format(name))
  end
end
if args.merge and args.folder:gsub("/+$", "") == args.out:gsub("/+$", "") .. "/model" then
  parser:error("the result would replace the model, without which the checkpoint is of no use; choose another --out")
end

local tokenizer = tide.tokenizer.load(args.folder)
local template = args.template and files.read_text("--template", args.template)
local examples = {}
for _, name in ipairs {"data", "validation"} do -- before the model, so that a bad line is reported at once
  examples[name] = args[name][1]
    and tide.data.conversations(args[name], tokenizer, {plain = args.plain, chat_template = template})
end

local model = tide.models.load(args.folder, {dtype = args.dtype})
if not args.whole then
  local targets = args.targets and {}
  for name in (args.targets or ""):gmatch("[^,%s]+") do
    table.insert(targets, name)
  end
  tide.lora.add(model, {rank = args.rank, alpha = args.alpha, dropout = args.dropout, targets = targets})
end

local function packer(name)
  local made = tide.data.packer(examples[name], {
    batch = args.batch / tide.dist.size(), tokens = args.tokens, seed = args.seed,
    length = math.min(args.tokens, model.config.context or args.tokens),
  })
  tide.dist.print(("%s: %d conversations, with %d of the assistant's tokens"):format(table.concat(args[name], ", "),
    #made.examples, made.targets) .. (made.cut > 0 and ("; %d cut to %d tokens"):format(made.cut, made.length) or "")
    .. (made.skipped > 0 and ("; %d left out, as their first %d tokens have none"):format(made.skipped, made.length)
      or ""))
  return made
end

local training, validation = packer "data", examples.validation and packer "validation"

local function teaches_to_stop(example)
  for _, id in ipairs(tokenizer.end_tokens) do
    if example.targets:eq(id):any():item() then
      return true
    end
  end
end

local stops = false
for _, example in ipairs(training.examples) do
  stops = stops or teaches_to_stop(example)
end
if not stops then
  tide.dist.print("Warning: no answer has one of the model's end tokens, so replies will not stop. End each turn "
    .. "of the template with eos_token, or add the id that ends it to eos_token_id in generation_config.json.")
end

args.steps = args.steps or math.ceil(training:count(args.epochs) / (args.accumulate * tide.dist.size()))
args.lr = args.lr or args.whole and 2e-5 or 2e-4
setup.run(args, model, training, validation)

if tide.dist.rank() == 0 then
  local function save_template(folder)
    return template and files.replace_together("--template", folder, {["chat_template.jinja"] = template})
  end
  if not args.whole then
    tide.lora.save(model, args.out .. "/adapter", {base = args.folder})
    save_template(args.out .. "/adapter")
    print(("The adapter is in %s/adapter. Try it: tide chat %s --adapter %s/adapter"):format(args.out, args.folder,
      args.out))
  end
  if args.whole or args.merge then
    setup.save(args, args.merge and tide.lora.merge(model) or model, tokenizer)
    save_template(args.out .. "/model")
  end
end
