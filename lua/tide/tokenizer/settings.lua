-- Reads the settings of a tokenizer.json. Each is either carried out, known to change no id, or refused by name.
local check = require "tide.check"
local json = require "tide.json"
local native = require "tide.native"
local util = require "tide.util"

local GPT2_PATTERN = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]
local DIGIT = "[\\p{N}\u{11DE0}-\u{11DE9}\u{16FF4}-\u{16FF6}]" -- this step alone follows Unicode 17

-- For each kind of object, what each key may hold: a type, or {its only value}. Null counts as left out.
local BYTE_LEVEL = {add_prefix_space = "boolean", trim_offsets = "boolean", use_regex = "boolean"}
local FILE = {
  version = {"1.0"}, model = "object", normalizer = "object", pre_tokenizer = "object", post_processor = "object",
  decoder = "object", added_tokens = "list",
  padding = "object", truncation = "object", -- left by transformers' latest call; its next ignores them
}
local MODELS = {
  BPE = {
    dropout = {0}, byte_fallback = "boolean", continuing_subword_prefix = {""}, end_of_word_suffix = {""},
    unk_token = "string", fuse_unk = "boolean", ignore_merges = "boolean", vocab = "object", merges = "list",
  },
}
local REPLACE = {pattern = "object", content = "string"}
local METASPACE = {
  replacement = "string", prepend_scheme = "string", split = "boolean", add_prefix_space = "boolean",
  str_rep = "string",
}
local NORMALIZERS = {
  Sequence = {normalizers = "list"}, NFC = {}, NFD = {}, NFKC = {}, NFKD = {}, Replace = REPLACE,
  Prepend = {prepend = "string"},
}
local SPLITTERS = {
  Sequence = {pretokenizers = "list"}, Digits = {individual_digits = "boolean"},
  Split = {pattern = "object", behavior = "string", invert = "boolean"},
}
local BYTE_PRE_TOKENIZERS = util.merged(SPLITTERS, {ByteLevel = BYTE_LEVEL})
local CHARACTER_PRE_TOKENIZERS = util.merged(SPLITTERS, {Metaspace = METASPACE})
local DECODERS = {
  Sequence = {decoders = "list"}, ByteLevel = BYTE_LEVEL, Metaspace = METASPACE, Replace = REPLACE, ByteFallback = {},
  Fuse = {}, Strip = {content = "string", start = "number", stop = {0}},
}
-- The steps of a decoder may be left out, but come in this order. ByteFallback may also come first.
local DECODER_PLACES = {ByteLevel = 1, Metaspace = 1, Replace = 1, ByteFallback = 2, Fuse = 3, Strip = 4}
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
---@field steps table[] as runtime/text/tokenizer.h describes them
---@field decoder tide.DecoderSettings
---@field vocabulary table<string, integer>
---@field merges (string|string[])[] "left right", or a pair
---@field byte_level boolean
---@field spelled? boolean the ByteLevel pre-tokenizer has been read
---@field byte_fallback? boolean
---@field fuse_unk? boolean
---@field ignore_merges? boolean
---@field unk_token? string
---@field added {id: integer, content: string}[] with their flags
---@field start integer[] what the template puts before a text
---@field finish integer[] and after it
---@field looks_behind? boolean a step depends on the text around its match, so a text cannot be encoded in parts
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
    self.refuse("%s is %s, which is not supported", place, shown(object))
  end
  object.type = nil
  self:check(place, object, schemas[kind])
  return kind --[[@as string]]
end

-- Once escapes are out of the way: what Oniguruma, which the pattern was written for, reads otherwise than PCRE2.
local AMBIGUOUS = {
  "\\.?", "%[[^%]]*%[", "%[^?%]", "%[[^%]]*&&", "{,", "%d,?}%+", "{%d+}%?", "%(%*", "%(%?[^:=!<>i]", "%(%?i[^:]",
}

---@param text any
---@return boolean
local function is_character(text)
  return type(text) == "string" and text:find("^[^\128-\191][\128-\191]*$") ~= nil
end

---@param text string
---@return string # a pattern that matches just that
local function escaped(text)
  return (text:gsub("%p", "\\%0"))
end

---@param pattern table
---@return string # for PCRE2
function Settings:read_pattern(pattern)
  self:check("pre_tokenizer.pattern", pattern, {Regex = "string", String = "string"})
  if pattern.String then
    return escaped(pattern.String)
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

---@param place string
---@param step table a Replace
---@return string from
---@return string to
function Settings:read_replacement(place, step)
  self:check(place, step, REPLACE, "pattern", "content")
  if self:check(place .. ".pattern", step.pattern, {String = "string"}, "String").String == "" then
    self.refuse("%s.pattern is empty", place)
  end
  return step.pattern.String, step.content
end

---@param place string
---@param step table a Metaspace
---@return string # which pieces get the prefix: "always", "first" or "never"
function Settings:read_metaspace(place, step)
  local scheme = step.add_prefix_space == false and "never" or step.prepend_scheme or "always"
  if not is_character(step.replacement) then
    self.refuse("%s.replacement must be one character, got %s", place, shown(step.replacement))
  elseif scheme ~= "always" and scheme ~= "first" and scheme ~= "never" then
    self.refuse("%s.prepend_scheme is %s, which is not supported", place, shown(scheme))
  end
  return scheme
end

---@param step any
function Settings:read_normalizer(step)
  local kind = self:check_typed("normalizer", step, NORMALIZERS)
  if kind == "Sequence" then
    for _, inner in ipairs(step.normalizers or {}) do
      self:read_normalizer(inner)
    end
  elseif kind == "Replace" then
    local from, to = self:read_replacement("normalizer", step)
    self.looks_behind = self.looks_behind or not is_character(from) or to == ""
    table.insert(self.steps, {kind = "replace", from = from, to = to})
  elseif kind == "Prepend" then
    table.insert(self.steps, {kind = "prepend", to = step.prepend or self.refuse("normalizer.prepend is missing")})
  else
    table.insert(self.steps, {kind = "normalize", composes = kind:find("C$"), compatible = kind:find("K")})
  end
end

---@param step table a Split
function Settings:read_split(step)
  local pattern, behavior = self:read_pattern(step.pattern), step.behavior or "Isolated"
  local character = not step.invert and is_character(step.pattern.String) and step.pattern.String
  if character and (behavior == "MergedWithPrevious" or behavior == "MergedWithNext") then
    local normalizer = self.steps[#self.steps].kind == "added" and self.steps[#self.steps - 1] or {}
    if normalizer.from == character and not normalizer.to:find(character, 1, true) then
      return -- Gemma splits at the spaces that it has just replaced
    end
    pattern = (behavior == "MergedWithNext" and "@[^@]*" or "[^@]+@?|@"):gsub("@", {["@"] = pattern})
  elseif behavior ~= "Isolated" and not (behavior == "Removed" and step.invert) then
    self.refuse("pre_tokenizer.behavior is %s, which is not supported with this pattern", shown(behavior))
  end
  table.insert(self.steps, {kind = "split", from = pattern, drops_gaps = behavior == "Removed"})
end

---@param step any
function Settings:read_pre_tokenizer(step)
  local schemas, steps = self.byte_level and BYTE_PRE_TOKENIZERS or CHARACTER_PRE_TOKENIZERS, self.steps
  local kind = self:check_typed("pre_tokenizer", step, schemas)
  if self.spelled then
    self.refuse("pre_tokenizer has %s after ByteLevel, which is not supported", kind)
  elseif kind == "Sequence" then
    for _, inner in ipairs(step.pretokenizers or {}) do
      self:read_pre_tokenizer(inner)
    end
  elseif kind == "ByteLevel" then
    self.spelled = true
    steps[#steps + 1] = step.add_prefix_space and {kind = "prepend", to = " ", unless_present = true} or nil
    steps[#steps + 1] = step.use_regex ~= false and {kind = "split", from = GPT2_PATTERN} or nil
  elseif kind == "Metaspace" then
    local scheme, mark = self:read_metaspace("pre_tokenizer", step), step.replacement
    steps[#steps + 1] = {kind = "replace", from = " ", to = mark}
    if scheme ~= "never" then
      steps[#steps + 1] = {kind = "prepend", to = mark, unless_present = true, only_first = scheme == "first"}
    end
    if step.split ~= false then
      self:read_split {pattern = {String = mark}, behavior = "MergedWithNext"}
    end
  elseif kind == "Digits" then
    steps[#steps + 1] = {kind = "split", from = step.individual_digits and DIGIT or DIGIT .. "+"}
  else
    self:read_split(step)
  end
end

---@param step any
function Settings:read_decoder(step)
  local kind, decoder = self:check_typed("decoder", step, DECODERS), self.decoder
  if kind == "Sequence" then
    for _, inner in ipairs(step.decoders or {}) do
      self:read_decoder(inner)
    end
    return
  elseif decoder.last == "ByteFallback" and not decoder.from and (kind == "Replace" or kind == "Metaspace") then
    decoder.bytes_first = true
  elseif self.byte_level or DECODER_PLACES[kind] <= (DECODER_PLACES[decoder.last] or 0) then
    self.refuse("decoder has %s after %s, which is not supported", kind, decoder.last)
  end
  if kind == "Replace" then
    decoder.from, decoder.to = self:read_replacement("decoder", step)
  elseif kind == "Metaspace" then
    decoder.first_to = self:read_metaspace("decoder", step) ~= "never" and "" or nil
    decoder.from, decoder.to = step.replacement, " "
  elseif kind == "Strip" then
    if decoder.last ~= "Fuse" or not is_character(step.content) or not step.start then
      self.refuse("decoder's Strip must follow Fuse, and have one character and a count")
    end
    decoder.strip, decoder.strip_count = step.content, step.start
  end
  self.byte_level, decoder.last = kind == "ByteLevel", kind
  decoder.byte_fallback = decoder.byte_fallback or kind == "ByteFallback"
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
  local self = setmetatable({refuse = refuse, decoder = {}, start = {}, finish = {}}, Settings)
  self.steps = {{kind = "added"}}
  if not (json.is_object(file) and json.is_object(file.model)) then
    refuse("it has no model, so it is not a tokenizer.json")
  end
  local model = file.model
  model.type = model.type or "BPE" -- GPT-2's file is older than this key
  self:check("model", model, MODELS[self:check_typed("model", model, MODELS)], "vocab", "merges")
  self.vocabulary, self.merges = model.vocab, model.merges
  self.ignore_merges, self.unk_token = model.ignore_merges, model.unk_token
  self.byte_fallback, self.fuse_unk = model.byte_fallback, model.fuse_unk
  self:check("", file, FILE, "decoder")
  self:read_decoder(file.decoder)
  if file.normalizer then
    self:read_normalizer(file.normalizer)
  end
  table.insert(self.steps, {kind = "added"})
  if file.pre_tokenizer then
    self:read_pre_tokenizer(file.pre_tokenizer)
  end
  if self.byte_level and not self.spelled then
    refuse("pre_tokenizer has no ByteLevel step, though decoder has one")
  elseif self.byte_level and self.byte_fallback then
    refuse("model.byte_fallback is true, which is not supported with ByteLevel")
  end
  if file.post_processor then
    self:read_post_processor(file.post_processor)
  end
  self.added = file.added_tokens or {}
  for i, token in ipairs(self.added) do
    self:check(("added_tokens[%d]"):format(i), token, ADDED_TOKEN, "id", "content")
  end
  return self
end
