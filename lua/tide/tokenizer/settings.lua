-- Reads the settings of a tokenizer.json. Each is either carried out, known to change no id, or refused by name.
local check = require "tide.check"
local json = require "tide.json"
local native = require "tide.native"

local GPT2_PATTERN = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]
local DIGIT = "[\\p{N}\u{11DE0}-\u{11DE9}\u{16FF4}-\u{16FF6}]" -- this step alone follows Unicode 17

-- For each kind of object, what each key may hold: a type, or {its only value}. Null counts as left out.
local BYTE_LEVEL = {add_prefix_space = "boolean", trim_offsets = "boolean", use_regex = "boolean"}
local FILE = {
  version = {"1.0"}, model = "object", pre_tokenizer = "object", post_processor = "object", decoder = "object",
  added_tokens = "list",
  padding = "object", truncation = "object", -- left by transformers' latest call; its next ignores them
}
local MODELS = {
  BPE = {
    dropout = {0}, byte_fallback = {false}, continuing_subword_prefix = {""}, end_of_word_suffix = {""},
    unk_token = "string", fuse_unk = "boolean", ignore_merges = "boolean", vocab = "object", merges = "list",
  },
}
local PRE_TOKENIZERS = {
  Sequence = {pretokenizers = "list"}, ByteLevel = BYTE_LEVEL, Digits = {individual_digits = "boolean"},
  Split = {pattern = "object", behavior = {"Isolated"}, invert = {false}},
}
local POST_PROCESSORS = {
  Sequence = {processors = "list"}, ByteLevel = BYTE_LEVEL,
  TemplateProcessing = {single = "list", pair = "list", special_tokens = "object"},
  RobertaProcessing = {cls = "list", sep = "list", trim_offsets = "boolean", add_prefix_space = "boolean"},
}
local ADDED_TOKEN = {
  id = "number", content = "string", special = "boolean", normalized = "boolean", single_word = "boolean",
  lstrip = "boolean", rstrip = "boolean",
}

---@class tide.TokenizerSettings
---@field refuse fun(message: string, ...: any)
---@field patterns string[] each splits the pieces that the one before made
---@field prefix_space_at? integer how many patterns come before the prefix space, if there is one
---@field vocabulary table<string, integer>
---@field merges (string|string[])[] "left right", or a pair
---@field byte_level? boolean
---@field ignore_merges? boolean
---@field unk_token? string
---@field added {id: integer, content: string}[] with their flags
---@field start integer[] what the template puts before a text
---@field finish integer[] and after it
---@field looks_behind? boolean a pattern depends on the text before its match, so a text cannot be encoded in parts
local Settings = {}
Settings.__index = Settings

---@param value any
---@return string
local function shown(value)
  if json.is_object(value) and type(value.type) == "string" then
    value = value.type
  end
  return json.is_array(value) and "a list" or value == json.null and "null" or native.describe(value)
end

---Checks an object, and removes its nulls.
---@param place string the object's path, for messages
---@param object any
---@param schema table<string, string|any[]>
---@param ... string the keys that it must have
---@return table object
function Settings:check(place, object, schema, ...)
  if not json.is_object(object) then
    self.refuse("%s must be an object, got %s", place, shown(object))
  end
  local prefix = place == "" and "" or place .. "."
  for _, key in ipairs(check.sorted_keys(object)) do
    local value, allowed = object[key], schema[key]
    if value == json.null then
      object[key] = nil
    elseif type(allowed) == "string" then
      if allowed ~= (json.is_array(value) and "list" or json.is_object(value) and "object" or type(value)) then
        self.refuse("%s%s must be of type %s, got %s", prefix, key, allowed, shown(value))
      end
    elseif not (allowed and allowed[1] == value) then
      self.refuse("%s%s is %s, which is not supported", prefix, key, shown(value))
    end
  end
  for _, key in ipairs {...} do
    if object[key] == nil then
      self.refuse("%s%s is missing", prefix, key)
    end
  end
  return object
end

---Checks an object against the schema that its type names.
---@param place string
---@param object any
---@param schemas table<string, table>
---@return string type
function Settings:check_typed(place, object, schemas)
  local kind = json.is_object(object) and object.type
  if not schemas[kind] then
    self.refuse("%s is %s, which is not supported; only byte-level BPE is", place, shown(object))
  end
  object.type = nil
  self:check(place, object, schemas[kind])
  return kind --[[@as string]]
end

-- Once escapes are out of the way: what Oniguruma, which the pattern was written for, reads otherwise than PCRE2.
local AMBIGUOUS = {
  "\\.?", "%[[^%]]*%[", "%[^?%]", "%[[^%]]*&&", "{,", "%d,?}%+", "{%d+}%?", "%(%*", "%(%?[^:=!<>i]", "%(%?i[^:]",
}

---@param pattern table
---@return string # for PCRE2
function Settings:read_pattern(pattern)
  self:check("pre_tokenizer.pattern", pattern, {Regex = "string", String = "string"})
  if pattern.String then
    return (pattern.String:gsub("%p", "\\%0"))
  end
  local regex = pattern.Regex or self.refuse("pre_tokenizer.pattern is empty")
  local bare = regex:gsub("\\[%psSdDrntf]", "_"):gsub("\\[pP]{[LMNPSZC]%l?}", "_")
  for _, construct in ipairs(AMBIGUOUS) do
    if bare:find(construct) then
      self.refuse("pre_tokenizer.pattern uses '%s', which is not supported", bare:match(construct):sub(-4))
    end
  end
  self.looks_behind = self.looks_behind or bare:gsub("%[^", ""):find("%^") ~= nil or bare:find("%(%?<") ~= nil
  return "(?m)" .. regex
end

---@param step any
function Settings:read_pre_tokenizer(step)
  local kind = self:check_typed("pre_tokenizer", step, PRE_TOKENIZERS)
  if self.byte_level then
    self.refuse("pre_tokenizer has %s after ByteLevel, which is not supported", kind)
  elseif kind == "Sequence" then
    for _, inner in ipairs(step.pretokenizers or {}) do
      self:read_pre_tokenizer(inner)
    end
  elseif kind == "ByteLevel" then
    self.byte_level, self.prefix_space_at = true, step.add_prefix_space and #self.patterns or nil
    self.patterns[#self.patterns + 1] = step.use_regex ~= false and GPT2_PATTERN or nil
  elseif kind == "Digits" then
    table.insert(self.patterns, step.individual_digits and DIGIT or DIGIT .. "+")
  else
    table.insert(self.patterns, self:read_pattern(step.pattern))
  end
end

---@param step any
function Settings:read_post_processor(step)
  local kind = self:check_typed("post_processor", step, POST_PROCESSORS)
  for _, inner in ipairs(step.processors or {}) do
    self:read_post_processor(inner)
  end
  if kind == "ByteLevel" or kind == "Sequence" then
    return
  elseif self.start[1] or self.finish[1] then
    self.refuse("post_processor has two templates, which is not supported")
  elseif kind == "RobertaProcessing" then
    self:check("post_processor", step, POST_PROCESSORS[kind], "cls", "sep")
    self.start, self.finish = {step.cls[2] or json.null}, {step.sep[2] or json.null}
    return
  end
  local side, texts = self.start, 0
  for _, piece in ipairs(step.single or {}) do
    self:check("post_processor.single", piece, {SpecialToken = "object", Sequence = "object"})
    if piece.Sequence then
      side, texts = self.finish, texts + 1
    else
      local token = (step.special_tokens or {})[(piece.SpecialToken or piece).id]
      self:check("post_processor.special_tokens", token, {id = "string", ids = "list", tokens = "list"}, "ids")
      for _, id in ipairs(token.ids) do
        table.insert(side, id)
      end
    end
  end
  if texts ~= 1 then
    self.refuse("post_processor.single must have the text once, and has it %d times", texts)
  end
end

---@param file any a decoded tokenizer.json
---@param refuse fun(message: string, ...: any)
---@return tide.TokenizerSettings
return function(file, refuse)
  local self = setmetatable({refuse = refuse, patterns = {}, start = {}, finish = {}}, Settings)
  if not (json.is_object(file) and json.is_object(file.model)) then
    refuse("it has no model, so it is not a tokenizer.json")
  end
  local model = file.model
  model.type = model.type or "BPE" -- GPT-2's file is older than this key
  self:check("model", model, MODELS[self:check_typed("model", model, MODELS)], "vocab", "merges")
  self.vocabulary, self.merges = model.vocab, model.merges
  self.ignore_merges, self.unk_token = model.ignore_merges, model.unk_token
  if json.is_object(file.normalizer) and json.is_array(file.normalizer.normalizers) then
    file.normalizer = file.normalizer.normalizers[1] and file.normalizer -- an empty Sequence does nothing
  end
  self:check("", file, FILE, "pre_tokenizer", "decoder")
  self:read_pre_tokenizer(file.pre_tokenizer)
  if not self.byte_level then
    refuse("pre_tokenizer has no ByteLevel step; only byte-level BPE is supported")
  end
  self:check_typed("decoder", file.decoder, {ByteLevel = BYTE_LEVEL})
  if file.post_processor then
    self:read_post_processor(file.post_processor)
  end
  self.added = file.added_tokens or {}
  for i, token in ipairs(self.added) do
    self:check(("added_tokens[%d]"):format(i), token, ADDED_TOKEN, "id", "content")
  end
  return self
end
