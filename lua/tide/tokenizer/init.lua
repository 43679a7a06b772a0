-- BPE from a Hugging Face tokenizer.json. The vocabulary stays in C, where the collector need not walk it.
local Folder = require "tide.tokenizer.folder"
local Chat = require "tide.tokenizer.chat"
local check = require "tide.check"
local decoding = require "tide.tokenizer.decoding"
local files = require "tide.files"
local hub = require "tide.hub"
local native = require "tide.native"
local read_settings = require "tide.tokenizer.settings"

local LOAD = "tokenizer.load"
local LEAST_PART_BYTES = 2 ^ 16

local encode_options = check.options "tide.EncodeOptions"
local decode_options = check.options "Tokenizer:decode"

---@class tide.tokenizer
local tokenizer = {}

---@class tide.Tokenizer
---@field size integer one more than the largest id
---@field start_token? integer the first that `encode` puts before a text, or else the one that the configs name
---@field end_tokens integer[] those that end a generated text
---@field has_chat_template boolean
---@field package chats tide.Chat
---@field package tables userdata
---@field package start integer[] what goes before a text
---@field package finish integer[] what goes after it
---@field package decoder? tide.DecoderSettings none for a byte-level tokenizer
---@field package looks_behind? boolean
---@field package added table<string, integer>
---@field package folder tide.TokenizerFolder
local Tokenizer = {}
Tokenizer.__index = Tokenizer

---Reads a BPE tokenizer, of bytes as Llama 3's is or of characters as Gemma's is. An unsupported setting is an error.
---Example: no-run
---    local tokenizer = tide.tokenizer.load "gpt2"
---    print(tokenizer:decode(tokenizer:encode "Hello, world"))
---@param path string a tokenizer.json, the folder that holds one, or "hf:owner/name"; the configs beside it count too
---@return tide.Tokenizer
function tokenizer.load(path)
  files.check_hub_path(LOAD, path)
  path = hub.resolve(path, {weights = false})
  path = native.list_folder(path) and path:gsub("/*$", "/tokenizer.json", 1) or path
  local folder, refuse = Folder.read(path:match("^.*/") or ""), files.refuser(LOAD, path)
  local file, problem = native.json_decode(folder:read_description(path))
  if problem then
    refuse("it is not JSON (%s)", problem)
  end
  folder:override_prefix_space(file)
  local settings = read_settings(file, refuse)
  folder:add_tokens(settings)
  local ok, tables, size, has_every_byte = pcall(native.build_tokenizer, settings)
  if not ok then
    refuse("%s", tables)
  elseif settings.unk_token and not has_every_byte and not settings.byte_level then
    local _ = settings.vocabulary[settings.unk_token] or refuse("model.unk_token is not in model.vocab")
  elseif settings.unk_token and not has_every_byte then
    refuse("model.unk_token stands for bytes that have no token, which is not supported")
  end
  local self = setmetatable({
    size = size, tables = tables, start = settings.start, finish = settings.finish, added = {}, folder = folder,
    looks_behind = settings.looks_behind, decoder = not settings.byte_level and settings.decoder or nil,
  }, Tokenizer)
  self.chats = Chat.new(folder)
  self.has_chat_template = next(self.chats.templates) ~= nil
  for _, token in ipairs(settings.added) do
    if self.added[token.content] then
      refuse("added_tokens has %s twice", native.describe(token.content))
    end
    self.added[token.content] = token.id
  end
  for _, ids in ipairs {settings.start, settings.finish} do
    for _, id in ipairs(ids) do
      if not native.token_bytes(tables, id) then
        refuse("post_processor adds %s, which is no token's id", native.describe(id))
      end
    end
  end
  ---@param token any
  ---@return integer?
  local function id_of(token)
    local id = type(token) == "string" and self:id(token) or token
    return native.token_bytes(tables, id) and id or nil
  end
  self.start_token, self.end_tokens = self.start[1] or folder:ids_for("bos", id_of)[1], folder:ids_for("eos", id_of)
  return self
end

---@class tide.EncodeOptions
---@field start? boolean puts first the tokens, if any, that the file puts before a text; true by default
---@field finish? boolean puts last those that it puts after one; by default as `start`
---@field special? boolean true, the default, gives special tokens in the text their ids; false leaves them plain text

---@param self tide.Tokenizer
---@param text string
---@param options tide.EncodeOptions
---@param more boolean whether the text goes on
---@param position {bytes: integer, cut_steps: integer?, begun: boolean?} which it moves past what it encodes
---@return integer[]
local function encode_part(self, text, options, more, position)
  local special = options.special or options.special == nil and not self.folder.splits_special
  local encoded
  encoded, position.bytes, position.cut_steps =
    native.encode_text(self.tables, text, special, more, position.bytes, position.cut_steps)
  local ids = encoded:totable() --[[@as integer[] ]]
  native.release(encoded)
  for i, id in ipairs(not position.begun and options.start ~= false and self.start or {}) do
    table.insert(ids, i, id)
  end
  local finish = options.finish or options.finish == nil and options.start ~= false
  for _, id in ipairs(not more and finish and self.finish or {}) do
    table.insert(ids, id)
  end
  position.begun = true
  return ids
end

---Turns text into ids. They count from 0.
---@param text string UTF-8
---@param options? tide.EncodeOptions
---@return integer[]
function Tokenizer:encode(text, options)
  check.that(type(text) == "string", "encode", "text", "a string", text)
  return encode_part(self, text, encode_options("encode", options), false, {bytes = 0})
end

---Encodes a text of any size in parts, which may end at any byte. The ids join to what `encode` gives for the whole.
---@param options? tide.EncodeOptions
---@return fun(part: string?): integer[] # gives ids that no later part can change; nil ends the text and gives the rest
function Tokenizer:encoder(options)
  options = encode_options("encoder", options)
  local parts, held, enough, position = {}, 0, LEAST_PART_BYTES, {bytes = 0}
  return function(part)
    check.that(part == nil or type(part) == "string", "encoder", "part", "a string or nil", part)
    parts[#parts + 1], held = part, held + #(part or "")
    if part and (held < enough or self.looks_behind) then
      return {}
    end
    local text, from, before = table.concat(parts), position, position.bytes
    parts, held, enough, position = {}, 0, LEAST_PART_BYTES, {bytes = 0} -- a new text starts after an error too
    local ids = encode_part(self, text, options, part ~= nil, from)
    if part then
      parts[1], position = text:sub(from.bytes - before + 1), from
      held, enough = #parts[1], math.max(enough, 2 * #parts[1]) -- so that one long word is not scanned again and again
    end
    return ids
  end
end

---@class tide.ChatOptions
---@field add_generation_prompt? boolean ends with what starts the assistant's turn
---@field continue_final_message? boolean ends inside the last message, for the model to go on with it
---@field tools? table[] the JSON schemas of functions that the model may call
---@field documents? table[] for the templates that take them
---@field chat_template? string the name of one of the folder's templates, or the text of another

---Writes a conversation with the folder's chat template. The text has its own start token, so encode it with
---`{start = false}`. Any other option is a variable of the template, such as `enable_thinking`.
---Example: no-run
---    local text = tokenizer:chat({{role = "user", content = "Hello"}}, {add_generation_prompt = true})
---@param messages {role: string, content: any}[]
---@param options? tide.ChatOptions
---@return string
function Tokenizer:chat(messages, options)
  return (self.chats:render("chat", messages, options))
end

---Gives the ids of `chat`'s text, and which are the assistant's: those in the template's `{% generation %}` blocks, or
---else those of each of its turns but for the header.
---@param messages {role: string, content: any}[]
---@param options? tide.ChatOptions
---@return integer[] ids
---@return boolean[] mask true for each id of the assistant's
function Tokenizer:encode_chat(messages, options)
  local text, spans = self.chats:render("encode_chat", messages, options, true)
  local encoded = native.encode_text(self.tables, text, not self.folder.splits_special, false, 0, 0, true)
  local ids, starts = unpack(encoded:totable())
  native.release(encoded)
  return ids, Chat.mask(ids, starts, #text, spans, self.end_tokens)
end

---@param name string the function
---@param self tide.Tokenizer
---@param id any
---@param options {special: boolean?}
---@return string? # nil if it is left out
local function bytes_of(name, self, id, options)
  local bytes, special = native.token_bytes(self.tables, id)
  if not bytes then -- models' vocabularies are often padded past their tokenizers'
    check.integer(name, "an id", id, 0)
  end
  return not (special and options.special == false) and bytes or nil
end

---Turns ids into text. Bytes that are not UTF-8 become U+FFFD, and an id with no token gives no text.
---@param ids integer[]|tide.Tensor
---@param options? {special: boolean?, continues: boolean?} `special` (true) keeps special tokens, and false leaves them
---out. `continues` says that the ids follow others, so that a space at their start is kept
---@return string
function Tokenizer:decode(ids, options)
  check.that(type(ids) == "table" or native.is_tensor(ids), "decode", "ids", "a tensor or a list", ids)
  options = decode_options("decode", options)
  local list, parts = type(ids) == "table" and ids or ids:flatten():totable(), {}
  check.list("decode", "ids", list)
  for _, id in ipairs(list) do
    parts[#parts + 1] = bytes_of("decode", self, id, options)
  end
  return decoding(self.decoder, options.continues)(parts, false)
end

---Decodes one id at a time, holding back bytes until their text is certain. The pieces join to what `decode` gives.
---@param options? {special: boolean?, continues: boolean?} as for `decode`
---@return fun(id: integer?): string # gives the text that is now complete; with nil, whatever is left
function Tokenizer:stream(options)
  options = decode_options("stream", options)
  local decode = decoding(self.decoder, options.continues)
  return function(id)
    return decode({id ~= nil and bytes_of("stream", self, id, options) or nil}, id ~= nil)
  end
end

---Looks up one token.
---@param token string as tokenizer.json spells it, such as "<|endoftext|>" or "Ġthe"
---@return integer? # nil if there is no such token
function Tokenizer:id(token)
  check.that(type(token) == "string", "id", "token", "a string", token)
  return self.added[token] or not token:find("%z") and native.token_id(self.tables, token) or nil
end

---Writes tokenizer.json, and the configs and chat templates that were beside it, for tide and for transformers.
---@param folder string made if need be
function Tokenizer:save(folder)
  files.check_path("save", folder)
  self.folder:write(folder, self, self.added)
end

check.methods(Tokenizer, "a tokenizer")

return tokenizer
