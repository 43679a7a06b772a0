-- Continues text with a model from a Hugging Face folder: tide examples/generate.lua FOLDER PROMPT... [--tokens N ...]
local tide = require "tide"

local parser = require("argparse")("tide examples/generate.lua", "Continues text with a GPT-2 or Llama-type model.")
parser:argument("folder", "Holds config.json, the weights and tokenizer.json.")
parser:argument("prompt", "Several run as one batch. The first is shown as it grows, and the others after it."):args "+"
local function number_flag(name, description, default, expected, accepts)
  parser:option("--" .. name, description, default, function(word)
    local value = tonumber(word)
    if value and value >= 0 and value <= 2 ^ 53 and accepts(value) then
      return value
    end
    return nil, ("--%s must be %s, got '%s'"):format(name, expected, word)
  end)
end
local function is_count(n)
  return n >= 1 and n % 1 == 0
end
number_flag("tokens", "The most new tokens for each prompt.", "128", "an integer of at least 1", is_count)
number_flag("temperature", "0 takes the likeliest token.", "0.8", "a number of at least 0", tonumber)
number_flag("top-k", "Draw among this many of the likeliest tokens.", nil, "an integer of at least 1", is_count)
number_flag("top-p", "Draw among the likeliest that reach this probability.", "0.95", "from 0 to 1", function(p)
  return p <= 1
end)
number_flag("seed", nil, "0", "an integer of at least 0", function(n) return n % 1 == 0 end)
parser:option("--dtype", nil, tide.default_device() == "cuda" and "bf16" or "f32"):choices {"bf16", "f16", "f32"}
local args = parser:parse()

local tokenizer = tide.tokenizer.load(args.folder)
local prompts = {}
for row, text in ipairs(args.prompt) do
  local ids = tokenizer:encode(text)
  prompts[row] = ids[1] and ids or {tokenizer.start_token}
end
local model = tide.models.load(args.folder, {dtype = args.dtype})

local unknown, probe = {}, tokenizer:stream() -- a model's vocabulary is often padded beyond its tokenizer's
for id = 0, model.config.vocab - 1 do
  unknown[#unknown + 1] = (id >= tokenizer.size or not pcall(probe, id)) and id or nil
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
