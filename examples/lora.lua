-- LoRA written by hand, as a pattern for other changes to a model's layers; tide.lora is the ready one. The weights are
-- frozen, and each linear layer learns a low-rank change to its own, on token files.
--   tide examples/lora.lua train.bin --from FOLDER --out run
local setup = dofile((arg[0]:match("^.*/") or "") .. "training_setup.lua")
local tide = require "tide"
local flags = require "tide.flags"

local nn = tide.nn

local parser = setup.parser("Fine-tunes a model with LoRA, and saves it with the changes merged in.")
parser:option("--from", "The Hugging Face folder of the model, or hf:owner/name."):count(1)
flags.number(parser, "rank", "count", 16, "Of each layer's change.")
flags.number(parser, "alpha", "positive", 32, "The change is scaled by alpha / rank.")
local args = setup.parse(parser)

if args.from:gsub("/+$", "") == args.out:gsub("/+$", "") .. "/model" then
  parser:error("the result would replace --from, without which the checkpoint is of no use; choose another --out")
end

local LoRA = nn.Module("LoRA")

function LoRA:init(base)
  local outputs, inputs = unpack(base.weight:shape())
  self.base = base
  self.down = nn.Linear(inputs, args.rank, {bias = false}):to(args.dtype)
  self.up = nn.Linear(args.rank, outputs, {bias = false, std = 0}):to(args.dtype) -- so it starts as the base
  self.scale = args.alpha / args.rank
end

function LoRA:forward(x)
  return self.base(x) + self.up(self.down(x) * self.scale)
end

function LoRA:merged()
  local weight, up, down = self.base.weight, self.up.weight:to("f32"), self.down.weight:to("f32")
  weight:copy_(weight:to("f32") + up:matmul(down) * self.scale)
  return self.base
end

-- Replaces each layer of a class in the model's blocks.
local function replace(model, class_name, replacement)
  local modules = {}
  for name, layer in model:named_modules() do -- parents come first
    modules[name] = layer
    if layer.class_name == class_name and name:find("^blocks%.") then
      local parent = modules[name:match("^(.*)%.")]
      parent[name:match("[^.]*$")] = replacement(layer)
    end
  end
end

local tokenizer, model = setup.tokenizer(nil, args.from), tide.models.load(args.from, {dtype = args.dtype})
for _, parameter in ipairs(model:parameters()) do
  parameter.requires_grad = false
end
replace(model, "Linear", LoRA)
model.config.lora_alpha = args.alpha -- so that a checkpoint of another is refused
setup.train(parser, args, model)
model.config.lora_alpha = nil
tide.no_grad(replace, model, "LoRA", LoRA.merged)
setup.save(args, model, tokenizer)
