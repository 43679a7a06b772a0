-- Turns text into token files: tide examples/tokenize.lua TOKENIZER TEXT... [--out FOLDER] [--documents line ...]
local tide = require "tide"
local files = require "tide.files"
local native = require "tide.native"

local BLOCK_BYTES, BLOCK_TOKENS = 2 ^ 16, 2 ^ 16

local parser = require("argparse")("tide examples/tokenize.lua", "Writes train.bin and val.bin for tide.data.tokens.")
parser:argument("tokenizer", "A tokenizer.json, or the folder that holds one.")
parser:argument("text", "UTF-8 files."):args("+")
parser:option("--out", "The folder for the token files.", ".")
parser:option("--documents", "What one document is. With jsonl, the `text` of each line's object.", "file")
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

-- Calls `use` with a file's text in pieces of whole characters, with no byte order mark and \n for each line end.
local function each_block(path, use)
  files.reading("tokenize", path, function(file, refuse)
    local held, at_start = "", true
    repeat
      local block, problem = file:read(BLOCK_BYTES)
      local bytes = held .. (block or "")
      local text, unfinished = native.repair_utf8(bytes, block ~= nil)
      if problem then
        refuse("%s", problem)
      elseif text .. unfinished ~= bytes or text:find("\0", 1, true) then
        refuse("it is not UTF-8 text; save it in that encoding")
      end
      held = unfinished
      if block and text:sub(-1) == "\r" then -- its \n may be in the next block
        text, held = text:sub(1, -2), "\r" .. held
      end
      use((text:gsub(at_start and "^\239\187\191" or "^$", ""):gsub("\r\n?", "\n")))
      at_start = false
    until not block
  end)
end

local function each_line(path, use)
  local parts, number = {}, 1
  each_block(path, function(text)
    for part, ending in text:gmatch("([^\n]*)(\n?)") do
      parts[#parts + 1] = part
      if ending ~= "" then
        use(table.concat(parts), number)
        parts, number = {}, number + 1
      end
    end
  end)
  use(table.concat(parts), number)
end

-- Writes each document as the start token, if the tokenizer adds one, then its text, then the end token.
local documents = 0
local function write_documents(write)
  local parts, bytes, begun = {}, 0, false
  local function flush()
    write(tokenizer:encode(table.concat(parts), {start = not begun, special = args.special == true}))
    parts, bytes, begun = {}, 0, true
  end
  local function add(text)
    -- A long document is encoded in parts. No token runs from a letter or digit into the space after it.
    local cut = bytes >= BLOCK_BYTES and text:find("%w ")
    if cut then
      parts[#parts + 1], text = text:sub(1, cut), text:sub(cut + 1)
      flush()
    end
    parts[#parts + 1], bytes = text, bytes + #text
  end
  local function finish()
    if bytes > 0 then
      flush()
      write {separator}
      documents, begun = documents + 1, false
    end
  end

  for _, path in ipairs(args.text) do
    if args.documents == "file" then
      each_block(path, add)
    else
      each_line(path, function(line, number)
        if not line:find("%S") then
          return finish()
        elseif args.documents == "paragraph" then
          return add(bytes > 0 and "\n" .. line or line)
        elseif args.documents == "jsonl" then
          local record, problem = native.json_decode(line)
          line = type(record) == "table" and type(record.text) == "string" and record.text
            or error(("%s:%d: %s"):format(path, number, problem or 'it is not an object with a "text" string'), 0)
        end
        add(line)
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

local function copy(name, first, last)
  local count = tide.data.write_tokens(args.out .. "/" .. name, function(write)
    for at = first, last, BLOCK_TOKENS do
      write(tokens:read(at, math.min(BLOCK_TOKENS, last - at + 1)))
    end
  end, format)
  print(("%s/%s: %d tokens"):format(args.out, name, count))
end

local kept = math.max(total - math.floor(total * args.validation + 0.5), 1)
copy("train.bin", 1, kept)
if kept < total then
  copy("val.bin", kept + 1, total)
else
  print("nothing is held out, so val.bin is not written")
end
print(("%d documents, each ended by the id %d"):format(documents, separator))
