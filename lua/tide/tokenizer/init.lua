-- Byte-level BPE from a Hugging Face tokenizer.json. The vocabulary stays in C, where the collector need not walk it.
local check = require "tide.check"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local read_settings = require "tide.tokenizer.settings"

local LOAD = "tokenizer.load"
local CONFIGS = {"generation_config.json", "config.json", "tokenizer_config.json", "special_tokens_map.json"}
local COPIED = {"tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.jinja"}

local encode_options = check.options {start = "boolean", special = "boolean"}
local decode_options = check.options {special = "boolean"}

---@class tide.tokenizer
local tokenizer = {}

---@class tide.Tokenizer
---@field size integer one more than the largest id
---@field start_token? integer the first that `encode` puts before a text, or else the one that the configs name
---@field end_tokens integer[] those that end a generated text
---@field package tables userdata
---@field package start integer[]
---@field package added table<string, integer>
---@field package files table<string, string> what `save` writes, by name
local Tokenizer = {}
Tokenizer.__index = Tokenizer

---Takes tokens from the first config that names any that the tokenizer has.
---@param self tide.Tokenizer
---@param configs table[]
---@param role "bos"|"eos"
---@return integer[]
local function configured(self, configs, role)
  local ids = {}
  for _, config in ipairs(configs) do
    local given = config[role .. "_token_id"] or config[role .. "_token"]
    for _, token in ipairs(json.is_array(given) and given or {json.is_object(given) and given.content or given}) do
      local id = type(token) == "string" and self:id(token) or token
      ids[#ids + 1] = native.token_bytes(self.tables, id) and id or nil
    end
    if ids[1] then
      break
    end
  end
  return ids
end

---GPT-2's files leave the end token to transformers' class for that model, so beside another model it must be named.
---@param self tide.Tokenizer
local function name_end_token(self)
  local config = native.json_decode(self.files["tokenizer_config.json"] or "{}")
  for text, id in pairs(self.added) do
    if id == self.end_tokens[1] and config.eos_token == nil and not self.files["special_tokens_map.json"] then
      config.eos_token = text
      self.files["tokenizer_config.json"] = json.encode(LOAD, config)
    end
  end
end

---@param self tide.Tokenizer
---@param folder string
local function read_neighbours(self, folder)
  local configs = {}
  for _, name in ipairs(CONFIGS) do
    configs[#configs + 1] = files.can_open(folder .. name) and json.read(LOAD, folder .. name) or nil
  end
  for _, name in ipairs(COPIED) do
    self.files[name] = files.can_open(folder .. name) and files.read_text(LOAD, folder .. name) or nil
  end
  self.start_token = self.start[1] or configured(self, configs, "bos")[1]
  self.end_tokens = configured(self, configs, "eos")
  name_end_token(self)
  -- Saving config.json is the model's job, so what it says of tokens is kept in a file of their own.
  if files.can_open(folder .. "config.json") and not self.files["generation_config.json"] then
    local ids = {bos_token_id = self.start_token, eos_token_id = self.end_tokens[1] and self.end_tokens}
    self.files["generation_config.json"] = json.encode(LOAD, ids)
  end
end

---Reads a byte-level BPE tokenizer, such as GPT-2's, SmolLM2's or Llama 3's. An unsupported setting is an error.
---Example: no-run
---    local tokenizer = tide.tokenizer.load "gpt2"
---    print(tokenizer:decode(tokenizer:encode "Hello, world"))
---@param path string a tokenizer.json, or the folder that holds one
---@return tide.Tokenizer
function tokenizer.load(path)
  files.check_path(LOAD, path)
  path = files.can_open(path .. "/.") and path:gsub("/*$", "/tokenizer.json", 1) or path
  local text, refuse = files.read_text(LOAD, path), files.refuser(LOAD, path)
  local file, problem = native.json_decode(text)
  if problem then
    refuse("it is not JSON (%s)", problem)
  end
  local settings = read_settings(file, refuse)
  local ok, tables, size, has_every_byte = pcall(native.build_tokenizer, settings)
  if not ok then
    refuse("%s", tables)
  elseif settings.unk_token and not has_every_byte then
    refuse("model.unk_token stands for bytes that have no token, which is not supported")
  end
  local self = {size = size, tables = tables, start = settings.start, added = {}, files = {["tokenizer.json"] = text}}
  for _, token in ipairs(settings.added) do
    if self.added[token.content] then
      refuse("added_tokens has %s twice", native.describe(token.content))
    end
    self.added[token.content] = token.id
  end
  for _, id in ipairs(settings.start) do
    if not native.token_bytes(tables, id) then
      refuse("post_processor adds %s, which is no token's id", native.describe(id))
    end
  end
  read_neighbours(setmetatable(self, Tokenizer), path:match("^.*/") or "")
  return self
end

---Turns text into ids.
---@param text string UTF-8
---@param options? {start: boolean?, special: boolean?} `start` (true) puts the start token first, if the file asks for
---one; `special` (true) gives special tokens in the text their ids, and false treats them as plain text
---@return integer[]
function Tokenizer:encode(text, options)
  check.that(type(text) == "string", "encode", "text", "a string", text)
  options = encode_options("encode", options)
  local encoded = native.encode_text(self.tables, text, options.special ~= false)
  local ids = encoded:totable() --[[@as integer[] ]]
  native.release(encoded)
  for i, id in ipairs(options.start ~= false and self.start or {}) do
    table.insert(ids, i, id)
  end
  return ids
end

---@param name string the function
---@param self tide.Tokenizer
---@param id any
---@param options {special: boolean?}
---@return string
local function bytes_of(name, self, id, options)
  local bytes, special = native.token_bytes(self.tables, id)
  if not bytes then
    check.that(false, name, "an id", ("that of a token, from 0 to %d"):format(self.size - 1), id)
  end
  return special and options.special == false and "" or bytes --[[@as string]]
end

---Turns ids into text. Bytes that are not UTF-8 become U+FFFD.
---@param ids integer[]|tide.Tensor
---@param options? {special: boolean?} `special` (true) keeps special tokens, and false leaves them out
---@return string
function Tokenizer:decode(ids, options)
  check.that(type(ids) == "table" or native.is_tensor(ids), "decode", "ids", "a tensor or a list", ids)
  options = decode_options("decode", options)
  local list, parts = type(ids) == "table" and ids or ids:flatten():totable(), {}
  check.list("decode", "ids", list)
  for i, id in ipairs(list) do
    parts[i] = bytes_of("decode", self, id, options)
  end
  return (native.repair_utf8(table.concat(parts), false))
end

---Decodes one id at a time, holding back a character until its last byte comes. The pieces join to what `decode` gives.
---@param options? {special: boolean?} as for `decode`
---@return fun(id: integer?): string # gives the text that is now complete; with nil, whatever is left
function Tokenizer:stream(options)
  options = decode_options("stream", options)
  local held = ""
  return function(id)
    local text
    text, held = native.repair_utf8(id == nil and held or held .. bytes_of("stream", self, id, options), id ~= nil)
    return text
  end
end

---Looks up one token.
---@param token string as tokenizer.json spells it, such as "<|endoftext|>" or "Ġthe"
---@return integer? # nil if there is no such token
function Tokenizer:id(token)
  check.that(type(token) == "string", "id", "token", "a string", token)
  return self.added[token] or not token:find("%z") and native.token_id(self.tables, token) or nil
end

---Writes tokenizer.json and the configs that were beside it, as they were when it was loaded.
---@param folder string made if need be
function Tokenizer:save(folder)
  files.make_folder("save", folder)
  for _, name in ipairs(check.sorted_keys(self.files)) do
    files.replace("save", folder .. "/" .. name, self.files[name])
  end
end

check.methods(Tokenizer, "a tokenizer")

return tokenizer
