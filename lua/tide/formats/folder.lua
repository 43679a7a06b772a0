-- Models in Hugging Face's folders: config.json beside safetensors. Each type's keys and names are in its own file.
-- Nothing here requires the models: their classes are passed in.
local check = require "tide.check"
local configs = require "tide.formats.config"
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local module = require "tide.nn.module"
local shards = require "tide.formats.shards"
local tide = require "tide"
local util = require "tide.util"

---A stored tensor that holds a parameter, or its next `rows` rows.
---@alias tide.StoredPart {name: string, rows: integer?, transposed: boolean?}

---@class tide.ModelFormat
---@field class string its name in tide.models
---@field model_type string
---@field architecture string its class in transformers
---@field prefix string of every name but the output layer's; optional when reading
---@field ignored string[] patterns for the names of stored tensors that are not weights
---@field stored_config? table what the files always have, whatever the model's config
---@field read_config? fun(settings: tide.Settings): table
---@field write_config? fun(config: table, kept: table): table removes from `kept`, the keys that it was loaded
---  with, those that would override what it gives
---@field parts? fun(layer: string, field: string, block: integer?, config: table): tide.StoredPart[]

local folders = {}

local OUTPUT = "lm_head.weight"

---@param format tide.ModelFormat
---@param config table
---@param name string of a parameter
---@param tensor tide.Tensor of its shape
---@return {name: string, view: tide.Tensor}[] # the stored tensors that hold it, as views of `tensor`
local function stored_views(format, config, name, tensor)
  if name == "output.weight" then
    return {{name = OUTPUT, view = tensor}}
  end
  local block, rest = name:match("^blocks%.(%d+)%.(.*)")
  local layer, field = (rest or name):match("^(.-)%.?([^.]*)$")
  local views, first = {}, 1
  for i, part in ipairs(format.parts(layer, field, tonumber(block), config)) do
    local view = tensor:narrow(1, first, part.rows or #tensor)
    views[i], first = {name = part.name, view = part.transposed and view:transpose() or view}, first + #view
  end
  return views
end

---@param folder string
---@param format tide.ModelFormat
---@return table<string, tide.ShardEntry> # by name, less the format's prefix
local function list_weights(folder, format)
  local stored, weights = shards.list(folder), {}
  for _, name in ipairs(check.sorted_keys(stored)) do
    local short = name:sub(1, #format.prefix) == format.prefix and name:sub(#format.prefix + 1) or name
    if weights[short] then
      files.refuser("models.load", folder)("it has both %s and %s", weights[short].name, name)
    end
    weights[short] = stored[name]
    for _, pattern in ipairs(format.ignored) do
      weights[short] = not name:find(pattern) and weights[short] or nil
    end
  end
  return weights
end

---@param entry tide.ShardEntry
---@param shape integer[]
local function check_entry(entry, shape)
  local refuse = files.refuser("models.load", entry.path)
  local found, wanted = check.shape_text(entry.shape), check.shape_text(shape)
  if found ~= wanted then
    refuse("%s is %s, but config.json makes it %s", entry.name, found, wanted)
  elseif not dtypes.accumulator[entry.dtype] then
    refuse("%s is %s, and only floating-point weights are supported", entry.name, entry.dtype)
  end
end

---Checks that the files hold just the model's parameters.
---@param model tide.Module
---@param format tide.ModelFormat
---@param weights table<string, tide.ShardEntry>
---@param refuse fun(message: string, ...: any)
local function check_weights(model, format, weights, refuse)
  local used = {[OUTPUT] = true}
  for name, parameter in model:named_parameters() do
    for _, part in ipairs(stored_views(format, model.config, name, parameter:detach())) do
      local full_name = part.name == OUTPUT and OUTPUT or format.prefix .. part.name
      check_entry(weights[part.name] or refuse("the tensor %s is missing", full_name), part.view:shape())
      used[part.name] = true
    end
  end
  for _, name in ipairs(check.sorted_keys(weights)) do
    if not used[name] then
      refuse("the tensor %s is not part of the model that config.json describes", weights[name].name)
    end
  end
  if weights[OUTPUT] then
    check_entry(weights[OUTPUT], model.tokens.weight:shape())
  end
end

---@param classes table<string, tide.Module>
---@param folder string
---@param options {dtype: tide.Dtype?, device: tide.Device?}
---@return tide.Module
function folders.load(classes, folder, options)
  files.check_path("models.load", folder)
  local dtype, device = options.dtype or "f32", options.device or tide.default_device()
  check.that(dtypes.of_models[dtype], "models.load", "dtype", dtypes.listed(dtypes.of_models), dtype)
  check.choice("models.load", "device", device, {cpu = true, cuda = true})
  local format, config, source = configs.read(folder)
  local weights, refuse = list_weights(folder, format), files.refuser("models.load", folder)
  local count = #check.sorted_keys(weights)
  if type(config.layers) == "number" and config.layers > count then
    refuse("config.json asks for %d layers, but there are only %d tensors", config.layers, count)
  end
  local ok, model = pcall(module.without_values, classes[format.class], config)
  if not ok then
    files.refuser("models.load", folder .. "/config.json")("%s", (tostring(model):gsub("^.-:%d+: ", "")))
  end
  local embedding = format.parts("tokens", "weight", nil, model.config)[1].name
  if model.config.tied then -- either name may stand for both
    weights[embedding] = weights[embedding] or weights[OUTPUT]
  end
  check_weights(model, format, weights, refuse)
  for name, parameter in model:named_parameters() do
    local values = tide.empty(parameter:shape(), {dtype = module.dtype_in(parameter, dtype), device = device})
    for _, part in ipairs(stored_views(format, model.config, name, values)) do
      shards.read(weights[part.name], part.view, tide.copy_)
    end
    module.set_values(parameter, values)
  end
  if model.config.tied and weights[OUTPUT] then
    shards.read(weights[OUTPUT], model.tokens.weight:detach(), function(place, values)
      if not place:allclose(values:to(dtype), {rtol = 0, atol = 0, equal_nan = true}) then
        refuse("config.json ties the embeddings, but %s differs from %s", OUTPUT, weights[embedding].name)
      end
    end)
  end
  model.source_files = source
  return model:eval()
end

---@param model tide.Module
---@param format tide.ModelFormat
---@param config table
---@return table<string, tide.Tensor> # views of the parameters, by their stored names
local function stored_tensors(model, format, config)
  local state, tensors = model:state(), {}
  local expected = module.without_values(getmetatable(model), config):state()
  for _, name in ipairs(check.sorted_keys(state)) do
    if not expected[name] then
      check.fail("models.save: the format has no place for %s; merge it into the weights, or use tide.save", name)
    end
  end
  for _, name in ipairs(check.sorted_keys(expected)) do
    local tensor, shape = state[name], expected[name]:shape()
    if not tensor and model.config.bias == false and name:find("%.bias$") then
      tensor = tide.zeros(shape, {dtype = model.tokens.weight:dtype(), device = "cpu"})
    end
    local fits = tensor and check.shape_text(tensor:shape()) == check.shape_text(shape)
    check.that(fits, "models.save", name, check.shape_text(shape) .. ", as the model's config has it", tensor)
    for _, part in ipairs(stored_views(format, config, name, tensor)) do
      tensors[part.name == OUTPUT and OUTPUT or format.prefix .. part.name] = part.view
    end
  end
  return tensors
end

---@param classes table<string, tide.Module>
---@param model tide.Module
---@param folder string
function folders.save(classes, model, folder)
  local format
  for _, candidate in pairs(configs.FORMATS) do
    format = getmetatable(model) == classes[candidate.class] and candidate or format
  end
  check.that(format, "models.save", "model", "a GPT, Llama or Hybrid (tide.save takes any model's state)", model)
  ---@cast format -nil
  files.check_path("models.save", folder)
  local config = util.merged(model.config, format.stored_config)
  config.recompute, config.start_token, config.end_tokens = nil, nil, nil
  local weights = shards.contents(folder, stored_tensors(model, format, config))
  local texts = configs.texts(model, format, config, folder)
  files.replace_together("models.save", folder, util.merged(weights, texts), "config.json")
end

return folders
