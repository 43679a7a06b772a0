-- Turns text into token files: tide examples/tokenize.lua TOKENIZER TEXT... [--out FOLDER] [--documents line ...]
local tide = require "tide"
local files = require "tide.files"
local fill_with_tokens = require("tide.data.write_tokens").fill
local native = require "tide.native"
local text_file = require "tide.data.text_file"

local BLOCK_BYTES, BLOCK_TOKENS = 2 ^ 16, 2 ^ 16

local parser = require("argparse")("tide " .. arg[0], "Writes train.bin and val.bin for tide.data.tokens.")
parser:argument("tokenizer", "A tokenizer.json, the folder that holds one, or hf:owner/name.")
parser:argument("text", "UTF-8 files, plain or gzipped."):args("+")
parser:option("--out", "The folder for the token files.", ".")
parser:option("--documents", "What one document is. With jsonl, the `text` of each line's object. "
  .. "By default jsonl for a .jsonl or .ndjson file, and otherwise file.")
  :choices {"file", "paragraph", "line", "jsonl"}
parser:option("--validation", "The share of the tokens, from the end, that goes to val.bin.", "0.1", function(word)
  local share = tonumber(word) or -1
  if share >= 0 and share < 1 then
    return share
  end
  return nil, ("--validation must be at least 0 and below 1, got '%s'"):format(word)
end)
parser:flag("--special", "Gives special tokens in the text, such as <|endoftext|>, their ids.")
local args = parser:parse()

local tokenizer = tide.tokenizer.load(args.tokenizer)
local separator = tokenizer.end_tokens[1] or tokenizer:id "<|endoftext|>"
  or error(args.tokenizer .. " has no end token; name one as eos_token in tokenizer_config.json", 0)
local format = {dtype = tokenizer.size > 65536 and "u32" or "u16"}

local function text_of_record(line, path, number)
  local record, problem = native.json_decode(line)
  return type(record) == "table" and type(record.text) == "string" and record.text
    or error(("%s:%d: %s"):format(path, number, problem or 'it is not an object with a "text" string'), 0)
end

-- Writes each document as the start token, if the tokenizer adds one, then its text, then the end token.
local documents = 0
local function write_documents(write)
  local encode, begun = tokenizer:encoder {finish = false, special = args.special == true}, false
  local function add(text)
    for first = 1, #text, BLOCK_BYTES do
      local ids = encode(text:sub(first, first + BLOCK_BYTES - 1))
      if ids[1] then
        write(ids)
      end
      begun = true
    end
  end
  local function finish()
    if begun then
      local ids = encode(nil)
      ids[#ids + 1] = separator
      write(ids)
      documents, begun = documents + 1, false
    end
  end

  for _, path in ipairs(args.text) do
    local extension = path:lower():gsub("%.gz$", ""):match("%.(%w+)$")
    local unit = args.documents or (extension == "jsonl" or extension == "ndjson") and "jsonl" or "file"
    if unit == "file" then
      text_file.each_block("tokenize", path, add)
    else
      text_file.each_line("tokenize", path, function(line, number)
        line = unit == "jsonl" and line:gsub("^\239\187\191", "") or line -- each file that was joined brings its own
        if not line:find("%S") then
          return finish()
        elseif unit == "paragraph" then
          return add(begun and "\n" .. line or line)
        end
        add(unit == "jsonl" and text_of_record(line, path, number) or line)
        finish()
      end)
    end
    finish()
  end
  if documents == 0 then
    error("there is no text in " .. table.concat(args.text, ", "), 0)
  end
end

-- The split needs the total, so everything goes to one file first. It stays readable after its name is removed.
files.make_folder("tokenize", args.out)
local whole = ("%s/all.%d.partial"):format(args.out, native.process_id())
local total = tide.data.write_tokens(whole, write_documents, format)
local tokens = tide.data.tokens(whole)
os.remove(whole)

local function part(first, last)
  return function(file, must)
    fill_with_tokens(file, must, function(write)
      for at = first, last, BLOCK_TOKENS do
        write(tokens:read(at, math.min(BLOCK_TOKENS, last - at + 1)))
      end
    end, format.dtype)
  end
end

local kept = math.max(total - math.floor(total * args.validation + 0.5), 1)
local parts = {["train.bin"] = part(1, kept), ["val.bin"] = kept < total and part(kept + 1, total) or nil}
files.replace_together("tokenize", args.out, parts, "train.bin")
print(("%s/train.bin: %d tokens"):format(args.out, kept))
print(kept < total and ("%s/val.bin: %d tokens"):format(args.out, total - kept)
  or "nothing is held out, so val.bin is not written")
print(("%d documents, each ended by the id %d"):format(documents, separator))
