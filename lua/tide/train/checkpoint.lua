-- All that a run needs in order to go on, as one safetensors file. docs/training.md describes the format.
local check = require "tide.check"
local DataParallel = require "tide.dist.data_parallel"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local parameter_names = require "tide.nn.parameter_names"
local tide = require "tide"

---@class tide.train
local train = {}

local FORMAT, VERSION = "tide checkpoint", 1
local FROZEN_SAMPLES = 64
local EXACTLY = {rtol = 0, atol = 0, equal_nan = true}

---@class tide.CheckpointParts
---@field model tide.Module
---@field optimizer tide.Optimizer
---@field loader? tide.Loader or any object with `state` and `load_state`

local read_parts = check.options "tide.CheckpointParts"
local save_options = check.options "train.save"

---@param name string the function
---@param parts any
---@return tide.CheckpointParts
local function checked(name, parts)
  parts = read_parts(name, parts)
  local model, optimizer, loader = parts.model, parts.optimizer, parts.loader
  check.that(model and model.named_parameters, name, "model", "a module", model)
  check.that(optimizer and optimizer.step, name, "optimizer", "an optimiser", optimizer)
  check.that(not loader or loader.state and loader.load_state, name, "loader", "a loader", loader)
  return parts
end

---@param model tide.Module
---@return table # the entries of its `config` that JSON can hold, less `recompute`, which changes no result
local function config_of(model)
  local config = {}
  for key, value in pairs(type(model.config) == "table" and model.config or {}) do
    if type(key) == "string" and key ~= "recompute" and pcall(json.encode, "config", value) then
      config[key] = value
    end
  end
  return config
end

---@param parts tide.CheckpointParts
---@param optimizer_state table<string, tide.Tensor>
---@param skip_frozen? boolean
---@return table<string, tide.Tensor> # by their names in the file
local function tensors_of(parts, optimizer_state, skip_frozen)
  local tensors = {}
  for part, state in pairs {model = parts.model:state(), optimizer = optimizer_state} do
    for name, tensor in pairs(state) do
      tensors[part .. "." .. name] = tensor
    end
  end
  for name, parameter in parts.model:named_parameters() do
    if skip_frozen and not parameter.requires_grad then -- a few values, to tell it from another base model
      local count = math.min(parameter:numel(), FROZEN_SAMPLES)
      local stride = math.max(math.floor(parameter:numel() / FROZEN_SAMPLES), 1)
      tensors["model." .. name], tensors["frozen." .. name] = nil, parameter:flatten():narrow(1, 1, count, stride)
    end
  end
  return tensors
end

---The notes hold timings, and are left out so that two runs that agree bit for bit have the same checksum.
---@param tensors table<string, tide.Tensor>
---@param metadata table<string, string>
---@return string
local function checksum_of(tensors, metadata)
  local lines = {}
  for i, key in ipairs {"step", "generator", "loader"} do
    lines[i] = tostring(metadata[key] or "")
  end
  for _, name in ipairs(check.sorted_keys(tensors)) do
    lines[#lines + 1] = name .. " " .. native.checksum(tensors[name])
  end
  return native.checksum(table.concat(lines, "\n"))
end

---Writes the weights, the optimiser's state, the default generator's and the loader's. The file that was there is
---replaced only once the new one is whole on disk. Of many ranks, all call it and rank 0 writes.
---Example:
---    local model = tide.nn.Linear(4, 2)
---    local parts = {model = model, optimizer = tide.optim.AdamW(model:parameters())}
---    tide.train.save("checkpoint.safetensors", parts, {step = 100})
---    assert(tide.train.load("checkpoint.safetensors", parts) == 100)
---@param path string
---@param parts tide.CheckpointParts
---@param options? {step: integer?, notes: table?, skip_frozen: boolean?} `step` is 0 by default; `notes` is any table
---that JSON can hold; `skip_frozen` leaves out frozen parameters, which the model must then have before `load`
function train.save(path, parts, options)
  parts, options = checked("save", parts), save_options("save", options)
  local metadata = {
    format = FORMAT, version = tostring(VERSION), model = parts.model.class_name,
    step = json.encode("save", check.integer("save", "step", options.step or 0, 0)),
    config = json.encode("save", config_of(parts.model)),
    generator = json.encode("save", tide.default_generator():state()),
    loader = parts.loader and json.encode("save", parts.loader:state()),
    notes = json.encode("save", options.notes or {}),
  }
  local tensors = tensors_of(parts, parts.optimizer:state {whole = true}, options.skip_frozen)
  tide.dist.barrier() -- a rank whose GPU has an error to report ends the job here
  if tide.dist.rank() == 0 then
    metadata.checksum = checksum_of(tensors, metadata)
    tide.save(path, tensors, {metadata = metadata})
  end
  tide.dist.barrier()
end

---@param metadata table<string, string>
---@param key string
---@param refuse fun(message: string, ...: any)
---@return table
local function decoded(metadata, key, refuse)
  local value = type(metadata[key]) == "string" and native.json_decode(metadata[key])
  return type(value) == "table" and value or refuse("its metadata %q is missing or damaged", key)
end

---@param metadata table<string, string>
---@param model tide.Module
---@param refuse fun(message: string, ...: any)
local function check_identity(metadata, model, refuse)
  if metadata.format ~= FORMAT then
    refuse("it is not a training checkpoint: its format is %s", native.describe(metadata.format))
  elseif metadata.version ~= tostring(VERSION) then
    refuse("it has version %s, and this tide reads version %d; use a newer tide", tostring(metadata.version), VERSION)
  elseif metadata.model ~= model.class_name then
    refuse("it is for a %s, and this model is a %s", tostring(metadata.model), model.class_name)
  end
  local saved, own = decoded(metadata, "config", refuse), config_of(model)
  saved.pad_token = saved.pad_token or own.pad_token -- older files of a Llama do not have it
  for _, config in ipairs {saved, own} do
    for _, key in ipairs(check.sorted_keys(config)) do
      local was, is = json.encode("load", {saved[key]}), json.encode("load", {own[key]})
      if was ~= is then
        refuse("it is for another %s: its %s is %s, and this model's is %s", model.class_name, key,
          was:match("^%[(.*)%]$") or "not set", is:match("^%[(.*)%]$") or "not set")
      end
    end
  end
end

---@param tensor? tide.Tensor
---@return string
local function outline(tensor)
  return tensor and tensor:dtype() .. " " .. check.shape_text(tensor:shape()) or "absent"
end

---@param saved table<string, tide.Tensor>
---@param parts tide.CheckpointParts
---@param intact boolean whether its values can be trusted
---@param refuse fun(message: string, ...: any)
---@return table<string, table<string, tide.Tensor>> # by part, and then by that part's own names
local function check_tensors(saved, parts, intact, refuse)
  local by_part = {model = {}, optimizer = {}, frozen = {}}
  saved = parameter_names.migrated(parts.optimizer, saved, "optimizer.")
  for name, tensor in pairs(saved) do
    local part, rest = name:match("^(%a+)%.(.*)")
    if by_part[part] then
      by_part[part][rest] = tensor
    end
  end
  local own = tensors_of(parts, parts.optimizer:state {outline = true}, next(by_part.frozen) ~= nil)
  for _, tensors in ipairs {own, saved} do
    for _, name in ipairs(check.sorted_keys(tensors)) do
      if outline(saved[name]) ~= outline(own[name]) then
        refuse("%s is %s in it, and %s in this run", name, outline(saved[name]), outline(own[name]))
      elseif intact and name:find("^frozen%.") and not saved[name]:allclose(own[name], EXACTLY) then
        refuse("it was trained on another base model: %s has other values", name)
      end
    end
  end
  return by_part
end

---Restores what `save` wrote. It refuses a damaged file, a newer version, and another model, optimiser or data;
---nothing changes then. Of many ranks, all call it, and there may be more or fewer than saved it.
---@param path string
---@param parts tide.CheckpointParts without a loader, the position in the data is passed over
---@return integer step
---@return table notes
function train.load(path, parts)
  parts = checked("load", parts)
  local saved, metadata = tide.load(path, {device = "cpu", return_metadata = true})
  local refuse = files.refuser("load", path)
  ---@cast metadata -nil
  check_identity(metadata, parts.model, refuse)
  local intact = not metadata.checksum or metadata.checksum == checksum_of(saved, metadata)
  local by_part, step = check_tensors(saved, parts, intact, refuse), tostring(metadata.step):match("^%d+$")
  local notes, random_state = decoded(metadata, "notes", refuse), decoded(metadata, "generator", refuse)
  if not step then
    refuse('its metadata "step" is missing or damaged')
  end
  local position = parts.loader and decoded(metadata, "loader", refuse)
  local earlier_position = position and not intact and parts.loader:state()
  local ok, problem = pcall(function()
    tide.Generator():load_state(random_state)
    if position then
      parts.loader:load_state(position) -- the last check, and the first change
    end
  end)
  if not ok then
    refuse("%s", (tostring(problem):gsub("^.-load_state: ", "")))
  elseif not intact then -- said last, as the other checks name the fault
    if earlier_position then
      parts.loader:load_state(earlier_position)
    end
    refuse("it is damaged: its contents do not match its checksum")
  end
  parts.model:load_state(by_part.model, {strict = false})
  parts.optimizer:load_state(by_part.optimizer)
  tide.default_generator():load_state(random_state)
  DataParallel.seed_ranks()
  for _, tensor in pairs(saved) do
    native.release(tensor)
  end
  return tonumber(step) --[[@as integer]], notes
end

return train
