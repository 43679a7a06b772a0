-- What generate.lua and chat.lua share: their common flags, the model that those name, and how its text is shown.
local tide = require "tide"
local flags = require "tide.flags"
local util = require "tide.util"

local setup = {}

local SAMPLING = {temperature = 0.8, top_p = 0.95} -- for a folder that has no settings of its own
local AFTER_TEXT = {continues = true} -- or a lone space might give no text

function setup.parser(description, max_tokens)
  local parser = require("argparse")("tide " .. arg[0], description)
  parser:argument("folder", "Holds config.json, the weights and tokenizer.json; or hf:owner/name.")
  parser:option("--adapter", "The folder of a LoRA adapter to merge in, or its hf:owner/name.")
  flags.number(parser, "tokens", "count", max_tokens, "The most new tokens for each prompt.")
  flags.number(parser, "temperature", "amount", nil, "0 takes the likeliest token. By default the folder's, or 0.8.")
  flags.number(parser, "top-k", "count", nil, "Draw among this many of the likeliest tokens.")
  flags.number(parser, "top-p", "share", nil, "Draw among the likeliest that reach this probability.")
  flags.number(parser, "min-p", "share", nil, "Draw among those that have this share of the best one's probability.")
  flags.number(parser, "repetition-penalty", "positive", nil, "Above 1, makes tokens that have been seen less likely.")
  parser:option("--stop", "A text that ends a reply; it is shown."):count "*"
  flags.number(parser, "seed", "whole", 0)
  parser:option("--dtype", nil, tide.default_device() == "cuda" and "bf16" or "f32"):choices {"bf16", "f16", "f32"}
  return parser
end

-- Gives the model, and the options of tide.generate.
function setup.load(args, tokenizer)
  local model = tide.models.load(args.folder, {dtype = args.dtype})
  if args.adapter then
    tide.lora.merge(tide.lora.load(model, args.adapter))
  end
  local unknown = {} -- a model's vocabulary is often padded beyond its tokenizer's
  for id = 0, model.config.vocab - 1 do
    unknown[#unknown + 1] = tokenizer:decode({id}, AFTER_TEXT) == "" and id or nil
  end
  local own = tide.models.sampling(model)
  return model, util.merged(next(own) and own or SAMPLING, {
    min_p = args.min_p, repetition_penalty = args.repetition_penalty, stop = args.stop, tokenizer = tokenizer,
    max_tokens = args.tokens, temperature = args.temperature, top_k = args.top_k, top_p = args.top_p, seed = args.seed,
    end_tokens = tokenizer.end_tokens[1] and tokenizer.end_tokens, banned = unknown,
  })
end

-- Control characters other than tab and newline could drive the terminal, so they are spelled out.
function setup.show(text)
  local function spelled(control)
    return ("\\x%02x"):format(control:byte())
  end
  io.write((text:gsub("[%z\1-\8\11-\31\127]", spelled):gsub("\194([\128-\159])", spelled)))
  io.flush()
end

return setup
