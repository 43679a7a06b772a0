-- Families: for each model_type of config.json, a class of models and how its folders are laid out.
local Decoder = require "tide.models.decoder"
local check = require "tide.check"
local json = require "tide.json"
local keys = require "tide.formats.keys"
local standard = require "tide.models.standard"
local tide = require "tide"
local util = require "tide.util"

local nn = tide.nn

---@class tide.FamilyDefinition
---@field like? string|false the family that this one differs from; by default Llama's design, in nn.Block. Its tables
---  are merged with these, in which `false` removes an entry, and its `configure`, `read` and `write` run first
---@field class? string|tide.Module the name of the class to make, by default the family's; or a subclass of Decoder
---  that builds itself
---@field model_type? string in config.json; by default the family's name
---@field architecture? string its class in transformers; by default the class's name and "ForCausalLM"
---@field block? fun(config: table, layer: integer): tide.Module makes each block
---@field keys? table<string, tide.FamilyKey|false> those of its config, each as {kind, name in config.json}
---@field defaults? table of those keys, for a model that is made in Lua
---@field always? table what `block` finds in the config besides, such as `qk_norm` or `zero_centered`
---@field configure? fun(config: table) fills in the defaults that depend on other keys
---@field assumed? table what transformers takes for a key that config.json leaves out
---@field fixed? table<string, string|false> keys of config.json that may have only one value, as JSON
---@field read? fun(settings: tide.Settings, config: table) completes a config from config.json
---@field write? fun(config: table, stored: table) completes config.json
---@field names? table<string, tide.NameRule|false> the stored name of each parameter or layer, with * for a block
---@field prefix? string of those names, which a folder may leave out
---@field tower_prefix? string what transformers' causal model has in its place, if it loads a folder's towers too
---@field unadapted? string a pattern for the stored names that LoRA leaves out by default, as peft refuses them
---@field ignored? table<string, string|function|false> patterns for stored tensors that are passed over, or functions
---  of a name and the config
---@field mxfp4? boolean whether its experts may be stored so
---@field stored_config? table what the files always have, whatever the model's config
---@field types? table<string, string> for a class that builds itself, those of its config's keys

---A definition, with all that it has from the family that it is like.
---@class tide.Family: tide.FamilyDefinition
---@field name string
---@field class tide.Module
---@field keys table<string, tide.FamilyKey>
---@field given_names? table the `names` of a script's own definition, which must fit its layers
---@field steps {configure: function[], read: function[], write: function[]}

---@class tide.FamilyConfig: tide.DecoderConfig
---@field kv_heads? tide.PositiveInteger by default as many as heads
---@field head_size? tide.PositiveInteger by default width / heads
---@field activation? string a name that nn.GatedMLP knows
---@field rope_base? number by default the family's usual one
---@field rope_scaling? tide.RopeScaling as for nn.Rotary
---@field attention_dropout? number on the attention weights
---@field attention_bias? boolean whether attention's projections have a bias, where the family leaves that open
---@field pad_token? integer an id whose lookup gives its embedding no gradient

local STD = 0.02
local TABLES = {"keys", "defaults", "always", "assumed", "fixed", "names", "ignored"}
local SHARED_TYPES = check.option_types "tide.DecoderConfig"
local definition_options = check.options "tide.FamilyDefinition"

local families = {by_name = {}} ---@type {by_name: table<string, tide.Family>, define: function}

---The model of a family that has a `block`.
local Stack = nn.Module("Stack", Decoder)

---Gives equal nn.Rotary layers one module, so that a plan makes one table of angles.
---@param model tide.Module
local function share_rotaries(model)
  local made = {}
  for _, layer in model:named_modules() do
    local rotary = layer.attend and layer.rotary
    if rotary and getmetatable(rotary) == nn.Rotary then
      local key = json.encode(model.class_name, {rotary.size, rotary.base, rotary.scaling})
      made[key] = made[key] or rotary
      layer.rotary = made[key]
    end
  end
end

---docs/models.md lists its own keys. It takes those below only if it has the part that they are for.
---@param config tide.FamilyConfig
function Stack:init(config)
  local family = self.family
  config = self:configure(config, family.types, family.defaults)
  config.hidden = config.hidden or family.keys.hidden and 64 * math.ceil(config.width / 24) -- whole tensor core tiles
  for _, configure in ipairs(family.steps.configure) do
    configure(config)
  end
  config.kv_heads = config.kv_heads or family.keys.kv_heads and config.heads
  config.head_size = config.head_size or config.width % config.heads == 0 and config.width / config.heads or nil
  keys.check(self.class_name, family.keys, config)
  local all = util.merged(config, family.always)
  self.tokens, self.blocks = nn.Embedding(config.vocab, config.width,
    {std = STD, padding = config.pad_token, scale = all.scaled_embedding and math.sqrt(config.width) or nil}), {}
  for layer = 1, config.layers do
    self.blocks[layer] = family.block(all, layer)
    check.callable(self.class_name, "what `block` gives", self.blocks[layer])
  end
  self.norm = nn.RMSNorm(config.width, {eps = config.eps, zero_centered = all.zero_centered})
  self.output = not config.tied and nn.Linear(config.width, config.vocab, {bias = false, std = STD}) or nil
  check.that(config.logit_cap ~= 0, self.class_name, "logit_cap", "above 0", config.logit_cap)
  self.logit_cap = config.logit_cap
  share_rotaries(self)
end

---@param parent table
---@param definition tide.FamilyDefinition
---@return tide.Family
local function derived(parent, definition)
  local family = util.merged({prefix = ""}, parent, definition, {steps = {}})
  for _, field in ipairs(TABLES) do
    family[field] = util.merged(parent[field], definition[field])
    for key, value in pairs(family[field]) do
      if value == false and field ~= "assumed" and field ~= "defaults" then
        family[field][key] = nil
      end
    end
  end
  for _, step in ipairs {"configure", "read", "write"} do
    family.steps[step] = {unpack(parent.steps and parent.steps[step] or {})}
    family.steps[step][#family.steps[step] + 1] = definition[step]
  end
  return family
end

---@param name string
---@param definition tide.FamilyDefinition
---@return tide.Module
function families.define(name, definition)
  check.that(type(name) == "string" and name:find("^[%w_%-]+$"), "models.family", "name", "a word", name)
  check.that(type(definition) == "table", "models.family", "definition", "a table", definition)
  local like, class = definition_options("models.family", definition).like, definition.class or name
  local parent = like == nil and standard or {} ---@type table
  if like then
    parent = check.choice("models.family", "like", like, families.by_name)
  end
  local family = derived(parent, definition)
  if type(class) == "string" then
    class = nn.Module(class, parent.class or Stack)
    check.that(family.block or parent.class, "models.family", "block", "a function", nil)
  end
  local decodes = type(class) == "table" and rawget(class, "class_name") and class.new_cache
  check.that(decodes, "models.family", "class", "a name, or a subclass of Decoder", class)
  family.name, family.class, family.model_type = name, class, definition.model_type or name
  family.architecture = definition.architecture or class.class_name .. "ForCausalLM"
  family.types = util.merged(SHARED_TYPES, definition.types or not next(family.keys) and parent.types or nil,
    keys.types(family.keys))
  for key in pairs(family.defaults) do
    family.defaults[key] = family.types[key] and family.defaults[key]
  end
  class.family, families.by_name[name], families.by_name[family.model_type] = family, family, family
  return class
end

return families
