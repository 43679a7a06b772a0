-- Models in Hugging Face's folders: config.json beside safetensors. A model's family says how both are laid out.
-- Nothing here requires the models: the families are passed in.
local check = require "tide.check"
local configs = require "tide.formats.config"
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local json = require "tide.json"
local module = require "tide.nn.module"
local mxfp4 = require "tide.formats.mxfp4"
local names = require "tide.formats.names"
local shards = require "tide.formats.shards"
local tide = require "tide"
local util = require "tide.util"

local folders = {}

local OUTPUT = "lm_head.weight"
-- The fields of layers that change their results, but no tensor's shape.
local SETTINGS = {
  "activation", "base", "causal", "eps", "gain", "heads", "limits", "logit_cap", "normalize", "rotary", "scale", "size",
  "scaling", "softcap", "top", "window", "zero_centered",
}

---@param folder string
---@param found tide.FolderConfig
---@return table<string, tide.ShardEntry> # by their short names
local function list_weights(folder, found)
  local stored, weights, family, has_text = shards.list(folder), {}, found.family, false
  if found.mxfp4 then
    mxfp4.join(stored)
  end
  for name in pairs(stored) do
    has_text = has_text or found.outer ~= nil and select(2, names.short(name, family.prefix))
  end
  for _, name in ipairs(check.sorted_keys(stored)) do
    local short, is_text = names.short(name, family.prefix)
    local wanted = is_text or not has_text or short == OUTPUT
    for _, rule in pairs(family.ignored) do
      wanted = wanted and not (type(rule) == "string" and short:find(rule) or type(rule) == "function"
        and rule(short, found.config))
    end
    if wanted and weights[short] then
      files.refuser("models.load", folder)("it has both %s and %s", weights[short].name, name)
    end
    weights[short] = wanted and stored[name] or weights[short]
  end
  return weights
end

---@param entry tide.ShardEntry
---@param shape integer[]
---@param dtype tide.Dtype that of the tensor it is for
local function check_entry(entry, shape, dtype)
  local refuse = files.refuser("models.load", entry.path)
  local found, wanted = check.shape_text(entry.shape), check.shape_text(shape)
  if found ~= wanted then
    refuse("%s is %s, but config.json makes it %s", entry.name, found, wanted)
  elseif dtypes.accumulator[dtype] and not dtypes.accumulator[entry.dtype] then
    refuse("%s is %s, and only floating-point weights are supported", entry.name, entry.dtype)
  end
end

---Checks that the files hold just the model's tensors.
---@param model tide.Module
---@param parts_of fun(name: string, tensor: tide.Tensor): table[]
---@param weights table<string, tide.ShardEntry>
---@param refuse fun(message: string, ...: any)
local function check_weights(model, parts_of, weights, refuse)
  local used, state = {[weights[OUTPUT] or OUTPUT] = true}, model:state()
  for _, name in ipairs(check.sorted_keys(state)) do
    for _, part in ipairs(parts_of(name, state[name])) do
      check_entry(part.entry or refuse("the tensor %s is missing", part.name), part.shape or part.view:shape(),
        part.view:dtype())
      used[part.entry] = true
    end
  end
  for _, name in ipairs(check.sorted_keys(weights)) do
    if not used[weights[name]] then
      refuse("the tensor %s is not part of the model that config.json describes; a subclass or a changed model needs "
        .. "the option class or change", weights[name].name)
    end
  end
  if weights[OUTPUT] and not model.output then
    check_entry(weights[OUTPUT], model.tokens.weight:shape(), "f32")
  end
end

---@param found tide.FolderConfig
---@param options tide.LoadOptions
---@param folder string
---@return tide.Module # whose parameters have no memory
local function build(found, options, folder)
  local ok, model = pcall(module.without_values, options.class or found.family.class, found.config)
  if not ok then
    files.refuser("models.load", folder .. "/config.json")("%s", (tostring(model):gsub("^.-:%d+: ", "")))
  end
  check.that(module.is_module(model) and model.tokens, "models.load", "class", "a subclass of the folder's", model)
  if options.change then
    module.without_values(options.change --[[@as tide.Module]], model)
  end
  return model
end

---@param families table<string, tide.Family>
---@param folder string
---@param options tide.LoadOptions
---@return tide.Module
function folders.load(families, folder, options)
  local dtype, device = options.dtype or "f32", options.device or tide.default_device()
  check.that(dtypes.of_models[dtype], "models.load", "dtype", dtypes.listed(dtypes.of_models), dtype)
  check.choice("models.load", "device", device, {cpu = true, cuda = true})
  local found = configs.read(families, folder)
  local family, config = found.family, found.config
  local weights, refuse = list_weights(folder, found), files.refuser("models.load", folder)
  local count = #check.sorted_keys(weights)
  if type(config.layers) == "number" and config.layers > count then
    refuse("config.json asks for %d layers, but there are only %d tensors", config.layers, count)
  elseif found.outer then -- either config may be the one that is kept up to date
    local tied = found.outer:flag("tie_word_embeddings", config.tied)
    config.tied = tied and config.tied or not weights[OUTPUT] and (tied or config.tied)
  end
  local model = build(found, options, folder)
  ---@param name string
  ---@return tide.ShardEntry?
  local function entry_of(name)
    return weights[names.short(name, family.prefix)]
  end
  ---@param name string
  ---@param tensor tide.Tensor
  ---@return table[]
  local function parts_of(name, tensor)
    local parts = names.parts(family, model, name, tensor, entry_of) --[[@as table[] ]]
    for _, part in ipairs(parts) do
      part.entry = entry_of(part.name)
    end
    return parts
  end
  local embedding = names.short(parts_of("tokens.weight", model.tokens.weight:detach())[1].name, family.prefix)
  if not model.output then -- either name may stand for both
    weights[embedding] = weights[embedding] or weights[OUTPUT]
  end
  check_weights(model, parts_of, weights, refuse)
  for name in pairs(model:state()) do
    local tensor = names.member(model, name)
    local own = dtypes.accumulator[tensor:dtype()] and module.dtype_in(tensor, dtype) or tensor:dtype()
    local values = tide.empty(tensor:shape(), {dtype = own, device = device})
    for _, part in ipairs(parts_of(name, values)) do
      if part.entry.blocks then
        mxfp4.read(part.entry, part.view)
      else
        shards.read(part.entry, part.view, tide.copy_)
      end
    end
    module.set_values(tensor, values)
  end
  if not model.output and weights[OUTPUT] then
    shards.read(weights[OUTPUT], model.tokens.weight:detach(), function(place, values)
      if not place:allclose(values:to(dtype), {rtol = 0, atol = 0, equal_nan = true}) then
        refuse("config.json ties the embeddings, but %s differs from %s", OUTPUT, weights[embedding].name)
      end
    end)
  end
  model.source_files = found.source
  return model:eval()
end

---Checks that a model has the tensors that its config gives. A subclass may have more.
---@param model tide.Module
---@param plain tide.Module of its family and config
---@param state table<string, tide.Tensor> gets the biases that the files always have
---@param changed? boolean skips the checks
local function complete(model, plain, state, changed)
  local expected, advice = plain:state(), "change model.config to match, or give the option changed"
  for _, name in ipairs(check.sorted_keys(state)) do
    if not (expected[name] or changed or getmetatable(model) ~= getmetatable(plain)) then
      check.fail("models.save: the format has no place for %s; merge it into the weights, %s", name, advice)
    end
  end
  for _, name in ipairs(check.sorted_keys(expected)) do
    local shape = expected[name]:shape()
    if model.config.bias == false and name:find("%.bias$") and names.member(model, name:match("^(.*)%.")) then
      state[name] = state[name] or tide.zeros(shape, {dtype = model.tokens.weight:dtype(), device = "cpu"})
    end
    local fits = changed or state[name] and check.shape_text(state[name]:shape()) == check.shape_text(shape)
    check.that(fits, "models.save", name, ("%s, as the model's config has it (%s)"):format(check.shape_text(shape),
      advice), state[name])
  end
end

---@param layer any
---@param key string
---@return any # its setting, in a form that == compares
local function setting_of(layer, key)
  local value = type(layer) == "table" and layer[key] or nil
  if module.is_module(value) or tide.is_tensor(value) then
    return true
  end
  return type(value) == "table" and not getmetatable(value) and select(2, pcall(json.encode, "save", value)) or value
end

---Checks that no layer has been given settings that config.json would lose, as by swapping two kinds of block. Those
---that it was made with pass, so a config may be edited in order to be saved.
---@param model tide.Module
---@param plain tide.Module of its family and config
local function check_settings(model, plain)
  local made, first = pcall(module.without_values, getmetatable(model), model.first_config)
  first = made and first or plain
  local paths = {""}
  for path in model:named_modules() do
    paths[#paths + 1] = names.member(plain, path) and path or nil
  end
  for _, path in ipairs(paths) do
    for _, key in ipairs(SETTINGS) do
      local own, saved = setting_of(names.member(model, path), key), setting_of(names.member(plain, path), key)
      local was = setting_of(names.member(first, path), key)
      if own ~= saved and own ~= was and (saved == was or key ~= "activation") then -- a closure is new in each model
        check.fail("models.save: the %s of %s is not what the model's config gives, and would be lost; change "
          .. "model.config to match, or give the option changed", key, path == "" and "the model" or path)
      end
    end
  end
end

---@param model tide.Module one with a family
---@param folder string
---@param changed? boolean
function folders.save(model, folder, changed)
  local family, config = model.family, {}
  for key in pairs(family.types) do
    config[key] = model.config[key]
  end
  config = util.merged(config, family.stored_config)
  config.recompute, config.start_token, config.end_tokens = nil, nil, nil
  local plain, state, tensors, shapes = module.without_values(family.class, config), model:state(), {}, {}
  local texts = configs.texts(model, plain.config, folder)
  complete(model, plain, state, changed)
  if not changed and getmetatable(model) == getmetatable(plain) then
    check_settings(model, plain)
  end
  for name, tensor in pairs(state) do
    local from = not changed and names.member(plain, name) and plain or model -- its layers may have lost their `sizes`
    for _, part in ipairs(names.parts(family, from, name, tensor)) do
      check.that(not tensors[part.name], "models.save", name, "stored under a name of its own", part.name)
      tensors[part.name], shapes[part.name] = part.view, part.shape
    end
  end
  local weights = shards.contents(folder, tensors, shapes)
  files.replace_together("models.save", folder, util.merged(weights, texts), "config.json")
end

return folders
