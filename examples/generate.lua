-- Continues text with a model from a Hugging Face folder: tide generate FOLDER PROMPT... [--tokens N ...]
local setup = dofile((arg[0]:match("^.*/") or "") .. "generation_setup.lua")
local tide = require "tide"

local parser = setup.parser("Continues text with a model from a folder.", 128)
parser:argument("prompt", "Several run as one batch. The first is shown as it grows, and the others after it."):args "+"
local args = parser:parse()

local tokenizer, show = tide.tokenizer.load(args.folder), setup.show
local prompts, decoding = {}, {}
for row, text in ipairs(args.prompt) do
  local ids = tokenizer:encode(text)
  prompts[row], decoding[row] = ids[1] and ids or {tokenizer.start_token}, {continues = text ~= ""}
end
local model, options = setup.load(args, tokenizer)

local live, count, start, first = tokenizer:stream(decoding[1]), 0, tide.clock(), nil
function options.on_token(row, id)
  count, first = count + 1, first or tide.clock()
  if row == 1 then
    show(args.prompt[1] .. live(id))
    args.prompt[1] = ""
  end
end
local rows = tide.generate(model, prompts, options)
local seconds = tide.clock() - start

show(args.prompt[1] .. live() .. "\n")
for row = 2, #rows do
  show("---\n" .. args.prompt[row] .. tokenizer:decode(rows[row], decoding[row]) .. "\n")
end
io.stderr:write(("%d tokens in %.2f s, the first after %.2f s: %.1f tokens/s\n"):format(count, seconds,
  (first or start + seconds) - start, count / seconds))
