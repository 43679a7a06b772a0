-- The files that transformers keeps beside a tokenizer.json: what they change in it, and what to save of them.
local check = require "tide.check"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local util = require "tide.util"

local LOAD = "tokenizer.load"
local MAIN, CONFIG, GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
local SPECIAL, ADDED, MODEL = "special_tokens_map.json", "added_tokens.json", "config.json"
local TEMPLATES = "additional_chat_templates/"
local ROLES = {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}
local MAX_ADDED_BYTES = 1024 -- as in runtime/text/tokenizer.h
local GENERIC_CLASS = "TokenizersBackend" -- transformers 5's name for PreTrainedTokenizerFast, which 4 does not know

---@class tide.TokenizerFolder
---@field path string empty, or with a slash at its end
---@field texts table<string, string> each file, by name
---@field configs table<string, table> the JSON files but tokenizer.json, decoded; one that is absent is empty
---@field prefix_space? boolean that of a pre-tokenizer that is ByteLevel alone, once the config has had its say
---@field splits_special boolean whether special tokens in a text are plain text, unless the caller says otherwise
---@field changes? table what that changed in tokenizer.json
local Folder = {}
Folder.__index = Folder

---@param path string
---@return tide.TokenizerFolder
function Folder.read(path)
  local self = setmetatable({path = path, texts = {}, configs = {}}, Folder)
  local names = {CONFIG, GENERATION, SPECIAL, ADDED, MODEL, "chat_template.jinja", "chat_template.json"}
  for name in pairs(files.names_in(path .. TEMPLATES)) do
    names[#names + 1] = name:find("%.jinja$") and TEMPLATES .. name or nil
  end
  for _, name in ipairs(names) do
    self.configs[name] = {}
    if files.exists(path .. name) and name:find("%.json$") then
      self.configs[name], self.texts[name] = json.read(LOAD, path .. name)
    elseif files.exists(path .. name) then
      self.texts[name] = files.read_text(LOAD, path .. name)
    end
  end
  self.splits_special = self.configs[CONFIG].split_special_tokens == true
  return self
end

---@param path string a tokenizer.json
---@return string # its text, or the same made from the vocab.json and merges.txt that GPT-2's older tokenizer saves
function Folder:read_description(path)
  if path ~= self.path .. MAIN or files.exists(path) or not files.exists(self.path .. "merges.txt") then
    self.texts[MAIN] = files.read_text(LOAD, path)
    return self.texts[MAIN]
  end
  local vocab, merges, added = json.read(LOAD, self.path .. "vocab.json"), json.array {}, json.array {}
  for line in files.read_text(LOAD, self.path .. "merges.txt"):gsub("^#version[^\n]*", ""):gmatch("[^\r\n]+") do
    merges[#merges + 1] = line
  end
  added[1] = vocab["<|endoftext|>"] and {
    id = vocab["<|endoftext|>"], content = "<|endoftext|>", special = true, normalized = false, single_word = false,
    lstrip = false, rstrip = false,
  }
  local byte_level = {type = "ByteLevel", add_prefix_space = false, trim_offsets = true}
  self.texts[MAIN] = json.encode(LOAD, {
    model = {type = "BPE", vocab = vocab, merges = merges}, added_tokens = added, pre_tokenizer = byte_level,
    decoder = byte_level,
  })
  return self.texts[MAIN]
end

---Lets the config's `add_prefix_space` override that of tokenizer.json, where transformers does.
---@param file any the decoded tokenizer.json
function Folder:override_prefix_space(file)
  local config, step = self.configs[CONFIG], json.is_object(file) and file.pre_tokenizer or {}
  if not (json.is_object(step) and step.type == "ByteLevel") then
    return
  elseif config.add_prefix_space == not step.add_prefix_space and config.tokenizer_class ~= GENERIC_CLASS then
    step.add_prefix_space = config.add_prefix_space
    self.changes = {pre_tokenizer = util.merged(step)}
  end
  self.prefix_space = step.add_prefix_space == true
end

---@param given any a token's text, or an object with that as its `content`
---@return table? token
local function as_token(given)
  local token = json.is_object(given) and given or {content = given}
  return type(token.content) == "string" and token.content ~= "" and token or nil
end

---@param config table
---@return table[] # the special tokens that it names, in the order in which transformers numbers new ones
local function named_tokens(config)
  local tokens = {}
  for _, keys in ipairs {ROLES, check.sorted_keys(config)} do
    for _, key in ipairs(keys) do
      tokens[#tokens + 1] = key:find("_token$") and as_token(config[key]) or nil
    end
  end
  for _, key in ipairs {"extra_special_tokens", "additional_special_tokens"} do
    local more = type(config[key]) == "table" and config[key] or {}
    for i, name in ipairs(check.sorted_keys(more)) do
      tokens[#tokens + 1] = as_token(more[i] or more[name]) -- a list or an object
    end
  end
  return tokens
end

---Adds the tokens that only the configs have. Like transformers, it gives a new one the next id, whatever they say.
---@param settings tide.TokenizerSettings
function Folder:add_tokens(settings)
  local config, known, next_id = self.configs[CONFIG], {}, 0
  for _, id in pairs(settings.vocabulary) do
    next_id = type(id) == "number" and id >= next_id and id + 1 or next_id
  end
  for _, token in ipairs(settings.added) do
    known[token.content], next_id = token, math.max(next_id, token.id + 1)
  end
  ---@param given table
  ---@param special boolean
  ---@param blamed string a file
  local function add(given, special, blamed)
    local token = known[given.content]
    if #given.content > MAX_ADDED_BYTES or given.content:find("%z") then
      files.refuser(LOAD, self.path .. blamed)("the token %s has a zero byte, or more than %d bytes",
        native.describe(given.content), MAX_ADDED_BYTES)
    elseif not token then
      token = {content = given.content, id = settings.vocabulary[given.content] or next_id}
      known[token.content], next_id = token, token.id == next_id and next_id + 1 or next_id
      table.insert(settings.added, token)
    end
    token.special, token.normalized = special, given.normalized == true or given.normalized == nil and not special
    token.single_word, token.lstrip, token.rstrip = given.single_word, given.lstrip, given.rstrip
  end

  -- added_tokens_decoder took the place of two older files.
  local listed = config.added_tokens_decoder
  local named, is_named = named_tokens(listed and config or util.merged(config, self.configs[SPECIAL])), {}
  for _, token in ipairs(named) do
    is_named[token.content] = true
  end
  local source, numbered = listed and CONFIG or ADDED, {}
  local entries, refuse = listed or self.configs[ADDED], files.refuser(LOAD, self.path .. source)
  for key, value in pairs(json.is_object(entries) and entries or refuse("added_tokens_decoder must be an object")) do
    local id, token = tonumber(listed and key or value), as_token(listed and value or not listed and key)
    if not (id and token) then
      refuse("the entry %s is not a token with its id", native.describe(key))
    end
    numbered[#numbered + 1] = util.merged(token, {id = id})
  end
  table.sort(numbered, function(a, b) return a.id < b.id end)
  for _, token in ipairs(numbered) do
    if listed or not known[token.content] then
      add(token, token.special == true or is_named[token.content] == true, source)
    end
  end
  for _, token in ipairs(named) do
    if not known[token.content] then
      add(token, true, not listed and self.texts[SPECIAL] and CONFIG .. " or " .. SPECIAL or CONFIG)
    end
  end
end

---@param role "bos"|"eos"
---@param id_of fun(token: any): integer? takes a token's text or id, and gives the id if there is such a token
---@return integer[] # from the first config that names any that exist
function Folder:ids_for(role, id_of)
  local ids = {}
  for _, name in ipairs {GENERATION, MODEL, CONFIG, SPECIAL} do
    local given = self.configs[name][role .. "_token_id"] or self.configs[name][role .. "_token"]
    for _, token in ipairs(json.is_array(given) and given or {json.is_object(given) and given.content or given}) do
      ids[#ids + 1] = id_of(token)
    end
    if ids[1] then
      break
    end
  end
  return ids
end

---@return table<string, string> # the chat templates, by name
function Folder:templates()
  local templates = {default = self.texts["chat_template.jinja"]}
  for name, text in pairs(self.texts) do
    if name:find("^" .. TEMPLATES) then
      templates[name:sub(#TEMPLATES + 1, -#".jinja" - 1)] = text
    end
  end
  local given = self.configs[CONFIG].chat_template
  if given == nil or given == json.null then
    given = self.configs["chat_template.json"].chat_template
  end
  for key, entry in pairs(next(templates) and {} or type(given) == "table" and given or {default = given}) do
    local named = type(entry) == "table" and entry or {name = key, template = entry}
    if type(named.name) == "string" and type(named.template) == "string" then
      templates[named.name] = named.template
    end
  end
  return templates
end

---@return table<string, string> # bos_token and the like, which a chat template may use
function Folder:tokens_by_role()
  local config, tokens = self.configs[CONFIG], {}
  config = config.added_tokens_decoder and config or util.merged(config, self.configs[SPECIAL])
  for _, named in ipairs {config, config.extra_special_tokens or {}, config.model_specific_special_tokens} do
    for key, given in pairs(json.is_object(named) and named or {}) do
      tokens[key] = key:find("_token$") and (as_token(given) or {}).content or nil
    end
  end
  return tokens
end

---Writes the files so that they mean the same beside any model. Left to itself, transformers would take a class, and
---with it a start token, an end token and a prefix space, from the model's type.
---@param path string
---@param tokenizer tide.Tokenizer
---@param added table<string, integer> its added tokens
function Folder:write(path, tokenizer, added)
  local config = self.configs[CONFIG]
  local changes = {add_prefix_space = self.prefix_space} ---@type table<string, any>
  if type(config.tokenizer_class) ~= "string" or config.tokenizer_class == GENERIC_CLASS then
    changes.tokenizer_class = "PreTrainedTokenizerFast"
  end
  for key, wanted in pairs {bos_token = tokenizer.start_token, eos_token = tokenizer.end_tokens[1]} do
    for text, id in pairs(added) do
      if id == wanted and config[key] == nil and self.configs[SPECIAL][key] == nil then
        changes[key] = text
      end
    end
  end
  local contents = util.merged({[SPECIAL] = false, [ADDED] = false}, self.texts) -- another tokenizer's would add tokens
  contents[CONFIG] = json.amend("save", self.texts[CONFIG] or "{}", changes) .. "\n"
  contents[MAIN] = self.changes and json.amend("save", self.texts[MAIN], self.changes) or self.texts[MAIN]
  -- Saving config.json is the model's job, so what it says of tokens is kept in a file of their own.
  contents[MODEL], contents[GENERATION] = nil, self.texts[GENERATION] or self.texts[MODEL] and json.encode("save", {
    bos_token_id = tokenizer.start_token, eos_token_id = tokenizer.end_tokens[1] and tokenizer.end_tokens,
    pad_token_id = self.configs[MODEL].pad_token_id,
  })
  files.replace_together("save", path, contents, MAIN)
end

return Folder
