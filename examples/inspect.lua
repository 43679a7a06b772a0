-- Looks inside a model: a logit lens, an attention map, and activations patched in from another prompt.
--   tide examples/inspect.lua hf:HuggingFaceTB/SmolLM2-135M-Instruct
local tide = require "tide"

local parser = require("argparse")("tide " .. arg[0], "Shows where a model works out its next token.")
parser:argument("folder", "The model's Hugging Face folder, or hf:owner/name.")
parser:argument("prompt", nil, "The capital of France is")
parser:argument("other", "A prompt of as many tokens, with another answer.", "The capital of Italy is")
parser:option("--out", "A folder for the figures as SVG.")
local args = parser:parse()

local tokenizer = tide.tokenizer.load(args.folder)
local list, other = tokenizer:encode(args.prompt), tokenizer:encode(args.other)
if #list ~= #other or #list == 0 then
  parser:error(("the prompts must have as many tokens, and some; they have %d and %d"):format(#list, #other))
end
local model = tide.models.load(args.folder)
local ids, other_ids = tide.tensor({list}, {dtype = "i64"}), tide.tensor({other}, {dtype = "i64"})

local function texts(row)
  local words = {}
  for i, id in ipairs(row) do
    words[i] = tokenizer:decode {id}
  end
  return words
end

local function show(name, matrix, options)
  options.x_ticks, options.x_label, options.width = texts(list), "tokens", 80
  local figure = tide.plot.heatmap(matrix, options)
  print(tostring(figure) .. "\n")
  if args.out then
    require("tide.files").make_folder("--out", args.out)
    figure:save(("%s/%s.svg"):format(args.out, name))
  end
end

local blocks, attending = {}, nil -- at most 12, evenly spaced, and the last with attention
for row = 1, math.min(#model.blocks, 12) do
  blocks[row] = math.ceil(row * #model.blocks / math.min(#model.blocks, 12))
end
for name, layer in model:named_modules() do
  attending = layer.attend and math.max(attending or 0, tonumber(name:match "%d+")) or attending
end

tide.no_grad(function()
  -- The lens: what the model would say next, if it ended after each block.
  local streams, confidence, guesses = model:hidden(ids, {block = blocks}), {}, {}
  for row, stream in ipairs(streams) do
    local probabilities = model:unembed(stream[1]):softmax()
    confidence[row], guesses[row] = probabilities:max(-1), texts(probabilities:argmax(-1):totable())
  end
  show("lens", tide.stack(confidence), {title = "The likeliest next token", y_label = "blocks", y_ticks = blocks,
    texts = guesses})

  if attending then
    show("attention", model:attention_weights(ids, {block = attending})[1]:mean(1), {
      title = ("Attention in block %d, as a mean over its heads"):format(attending), y_label = "queries",
      y_ticks = texts(list),
    })
  end

  -- Patching: the other prompt runs with one token's stream taken from the first. Row i of a batch patches token i.
  local answer = model(ids, {last_only = true}):argmax(-1):item()
  local function belief(batch)
    return model(batch, {last_only = true}):log_softmax():select(-1, answer + 1):flatten()
  end
  local patched, before, effects = tide.eye(#list):gt(0):unsqueeze(-1), belief(other_ids), {}
  for row, block in ipairs(blocks) do
    local remove = model.blocks[block]:hook(function(branch, residual) -- the stream is their sum
      return branch:masked_fill(patched, 0), tide.where(patched, streams[row], residual)
    end)
    effects[row] = belief(other_ids:expand {#list, #list}) - before
    remove()
  end
  show("patching", tide.stack(effects), {y_label = "blocks", y_ticks = blocks, diverging = true,
    title = ("The gain in log p(%q) from each patch"):format(tokenizer:decode {answer})})
end)
