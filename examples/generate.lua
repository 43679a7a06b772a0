-- Continues text with a model from a Hugging Face folder: tide examples/generate.lua FOLDER PROMPT... [--tokens N ...]
local tide = require "tide"
local flags = require "tide.flags"

local parser = require("argparse")("tide examples/generate.lua", "Continues text with a model from a folder.")
parser:argument("folder", "Holds config.json, the weights and tokenizer.json.")
parser:argument("prompt", "Several run as one batch. The first is shown as it grows, and the others after it."):args "+"
flags.number(parser, "tokens", "count", 128, "The most new tokens for each prompt.")
flags.number(parser, "temperature", "amount", 0.8, "0 takes the likeliest token.")
flags.number(parser, "top-k", "count", nil, "Draw among this many of the likeliest tokens.")
flags.number(parser, "top-p", "share", 0.95, "Draw among the likeliest that reach this probability.")
flags.number(parser, "seed", "whole", 0)
parser:option("--dtype", nil, tide.default_device() == "cuda" and "bf16" or "f32"):choices {"bf16", "f16", "f32"}
local args = parser:parse()

local tokenizer = tide.tokenizer.load(args.folder)
local prompts = {}
for row, text in ipairs(args.prompt) do
  local ids = tokenizer:encode(text)
  prompts[row] = ids[1] and ids or {tokenizer.start_token}
end
local model = tide.models.load(args.folder, {dtype = args.dtype})

local unknown = {} -- a model's vocabulary is often padded beyond its tokenizer's
for id = 0, model.config.vocab - 1 do
  unknown[#unknown + 1] = tokenizer:decode {id} == "" and id or nil
end

-- Control characters other than tab and newline could drive the terminal, so they are spelled out.
local function show(text)
  local function spelled(control)
    return ("\\x%02x"):format(control:byte())
  end
  io.write((text:gsub("[%z\1-\8\11-\31\127]", spelled):gsub("\194([\128-\159])", spelled)))
  io.flush()
end

local live, count, start, first = tokenizer:stream(), 0, tide.clock(), nil
local rows = tide.generate(model, prompts, {
  max_tokens = args.tokens, temperature = args.temperature, top_k = args.top_k, top_p = args.top_p, seed = args.seed,
  end_tokens = tokenizer.end_tokens[1] and tokenizer.end_tokens, banned = unknown,
  on_token = function(row, id)
    count, first = count + 1, first or tide.clock()
    if row == 1 then
      show(args.prompt[1] .. live(id))
      args.prompt[1] = ""
    end
  end,
})
local seconds = tide.clock() - start

show(args.prompt[1] .. live() .. "\n")
for row = 2, #rows do
  show("---\n" .. args.prompt[row] .. tokenizer:decode(rows[row]) .. "\n")
end
io.stderr:write(("%d tokens in %.2f s, the first after %.2f s: %.1f tokens/s\n"):format(count, seconds,
  (first or start + seconds) - start, count / seconds))
