-- Trains a language model on token files, from scratch or from a Hugging Face folder. Run it again to resume.
--   tide examples/train.lua train.bin --validation val.bin --model llama --tokenizer FOLDER --out run
local setup = dofile((arg[0]:match("^.*/") or "") .. "training_setup.lua")
local tide = require "tide"
local flags = require "tide.flags"

local SIZES = tide.default_device() == "cuda" and {layers = 12, heads = 12, width = 768}
  or {layers = 2, heads = 2, width = 64}
local VOCAB_MULTIPLE = 64 -- for the tensor cores

local classes, names = {}, {}
for name, class in pairs(tide.models) do
  if type(class) == "table" and rawget(class, "class_name") and class.family then
    classes[name:lower()], names[#names + 1] = class, name:lower()
  end
end
table.sort(names)

local parser = setup.parser("Trains a language model on token files.")
parser:option("--from", "A Hugging Face folder or hf:owner/name to start from, in place of the flags below.")
parser:option("--model", "The family of a new model. By default, gpt."):choices(names)
for _, name in ipairs {"layers", "heads", "width"} do
  flags.number(parser, name, "count", nil, ("By default, %d."):format(SIZES[name]))
end
flags.number(parser, "dropout", "share", nil, "For gpt. By default, none.")
flags.number(parser, "vocab", "count", nil, "By default, the tokenizer's. Rounded up to a multiple of 64.")
parser:option("--tokenizer", "The folder of the tokenizer to save with the model. By default, that of --from.")
parser:flag("--fp8", "Trains the blocks' linear layers in 8-bit floats.")
local args = setup.parse(parser)

for _, name in ipairs {"model", "layers", "heads", "width", "dropout", "vocab"} do
  if args.from and args[name] then
    parser:error(("--%s cannot be used with --from, which sets it"):format(name))
  end
end
local tokenizer = setup.tokenizer(args.tokenizer, args.from)

local function new_model()
  local vocab = args.vocab or tokenizer and tokenizer.size or parser:error("give --tokenizer, --vocab or --from")
  if tokenizer and vocab < tokenizer.size then
    parser:error(("--vocab must be at least the tokenizer's %d, got %d"):format(tokenizer.size, vocab))
  elseif args.dropout and (args.model or "gpt") ~= "gpt" then
    parser:error("--dropout is only for --model gpt")
  end
  return classes[args.model or "gpt"] {
    vocab = VOCAB_MULTIPLE * math.ceil(vocab / VOCAB_MULTIPLE), context = args.context, dropout = args.dropout,
    layers = args.layers or SIZES.layers, heads = args.heads or SIZES.heads, width = args.width or SIZES.width,
    end_tokens = tokenizer and tokenizer.end_tokens,
  }:to(args.dtype)
end

local model = args.from and tide.models.load(args.from, {dtype = args.dtype}) or new_model()
setup.train(parser, args, args.fp8 and tide.nn.fp8(model) or model)
setup.save(args, model, tokenizer)
