-- Low-rank adapters. A Linear that has one keeps it as `lora`, and keeps its own names.
local Adapter = require "tide.lora.adapter"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local module = require "tide.nn.module"
local native = require "tide.native"
local peft = require "tide.formats.peft"
local tide = require "tide"
local util = require "tide.util"
local watch = require "tide.watch"

---@class tide.lora
local lora = {}

---@class tide.LoRAOptions
---@field rank? tide.PositiveInteger by default 16
---@field alpha? number the change is scaled by alpha / rank; by default twice the rank
---@field dropout? number on each adapter's input, in training only
---@field rslora? boolean scale by alpha / sqrt(rank) instead
---@field targets? string[] projections by their stored names, or the ends of those, such as "q_proj". By default, all
---  in the blocks but routers, and Mamba2's out_proj, which peft refuses

local add_options = check.options "tide.LoRAOptions"
local save_options = check.options "lora.save"

---@param layer tide.Module
---@param x tide.Tensor
---@return tide.Tensor
local function forward(layer, x)
  return (layer.lora.own_forward or getmetatable(layer).forward)(layer, x) + layer.lora(x)
end

---@param name string the function
---@param model any
---@return {path: string, layer: tide.Module}[] # its Linear layers
local function linear_layers(name, model)
  check.that(module.is_module(model), name, "model", "a module", model)
  local list = {}
  for path, layer in model:named_modules() do
    list[#list + 1] = module.is_a(layer, tide.nn.Linear) and {path = path, layer = layer} or nil
  end
  return list
end

---@param name string the function
---@param model any
---@return tide.Module[] # its layers that have an adapter
local function adapted_layers(name, model)
  local list = {}
  for _, entry in ipairs(linear_layers(name, model)) do
    list[#list + 1] = entry.layer.lora and entry.layer or nil
  end
  return list[1] and list or check.fail("%s: this %s has no adapters", name, model.class_name)
end

---@param name string the function
---@param model any that has no adapters yet
---@return {path: string, layer: tide.Module, projections: tide.Projection[]}[]
local function candidates(name, model)
  local list = linear_layers(name, model) --[[@as table[] ]]
  for _, entry in ipairs(list) do
    if entry.layer.lora then
      check.fail("%s: %s has an adapter already; merge that first, or start from a clone", name, entry.path)
    end
    entry.projections = getmetatable(model).family and tide.models.stored_parts(model, entry.path)
      or {{name = entry.path, rows = #entry.layer.weight}}
  end
  return list
end

---Freezes the model, and gives an adapter to each layer with a projection that is marked `adapted`.
---@param model tide.Module
---@param layers table[] from `candidates`
---@param settings tide.AdapterSettings
local function attach(model, layers, settings)
  local adapters, learning, names = {}, {}, {}
  for _, entry in ipairs(layers) do
    for _, projection in ipairs(entry.projections) do
      if projection.adapted then
        names[#names + 1] = projection.name
        adapters[entry.layer] = adapters[entry.layer] or Adapter(entry.layer.weight, entry.projections, settings)
      end
    end
  end
  for path, parameter in model:named_parameters() do -- only now, as the adapters may have run out of memory
    learning[path], parameter.requires_grad = parameter.requires_grad, false
  end
  for layer, adapter in pairs(adapters) do
    adapter.own_forward, adapter.training = rawget(layer, "forward"), layer.training
    layer.lora, layer.forward = adapter, forward
  end
  model.frozen_by_lora = learning
  if getmetatable(model).family then -- so that a checkpoint of other adapters is refused
    model.config.lora = util.merged(settings, {targets = native.checksum(table.concat(names, " "))})
  end
  watch.change_world()
end

---Freezes a model, and gives its Linear layers low-rank changes to learn: one for each projection, even where a layer
---joins several. They start at zero. In a captured function each becomes part of its layer's own product.
---
---Example:
---    local model = tide.lora.add(tide.models.Qwen3 {vocab = 100, layers = 2, heads = 2, width = 32}, {rank = 8})
---    local optimizer = tide.optim.AdamW(model:parameters())
---@param model tide.Module of a family, or any other, whose layers then go by their own names
---@param options? tide.LoRAOptions
---@return tide.Module model
function lora.add(model, options)
  options = add_options("lora.add", options)
  local layers, rank, targets = candidates("lora.add", model), options.rank or 16, options.targets
  local settings = {
    rank = rank, alpha = check.number("lora.add", "alpha", options.alpha or (2 * rank), 0),
    dropout = check.number("lora.add", "dropout", options.dropout or 0, 0, 1), rslora = options.rslora or false,
  }
  check.list("lora.add", "targets", targets or {})
  local known, matched, any, unadapted = {}, {}, false, (getmetatable(model).family or {}).unadapted
  for _, entry in ipairs(layers) do
    local usual = (not model.blocks or entry.path:find "^blocks%.") and not entry.path:find "%f[^.%z]router$"
    for _, projection in ipairs(entry.projections) do
      known[projection.name:match "[^.]*$"] = true
      projection.adapted = not targets and usual and not (unadapted and projection.name:find(unadapted)) or nil
      for _, target in ipairs(targets or {}) do
        if type(target) == "string" and ("." .. projection.name):sub(-#target - 1) == "." .. target then
          projection.adapted, matched[target] = true, true
        end
      end
      any = any or projection.adapted or false
    end
  end
  for _, target in ipairs(targets or {}) do
    check.that(matched[target], "lora.add", "each of targets",
      "a projection of the model, such as " .. table.concat(check.sorted_keys(known), ", "), target)
  end
  if not any then
    check.fail("lora.add: %s", targets and "targets is empty" or "this " .. model.class_name .. " has no Linear in it")
  end
  attach(model, layers, settings)
  return model
end

---Adds each adapter's change to its layer's weight, and removes the adapters. What `add` froze can learn again.
---@param model tide.Module
---@return tide.Module model
function lora.merge(model)
  for _, layer in ipairs(adapted_layers("lora.merge", model)) do
    local adapter, wide = layer.lora, dtypes.accumulator[layer.weight:dtype()]
    tide.no_grad(function()
      layer.weight:copy_(layer.weight:to(wide) + adapter:spread(adapter.b:to(wide)):matmul(adapter.a:to(wide)))
    end)
    layer.lora, layer.forward = nil, adapter.own_forward
  end
  for path, parameter in model:named_parameters() do
    parameter.requires_grad = parameter.requires_grad or (model.frozen_by_lora or {})[path] or false
  end
  model.frozen_by_lora = nil
  if getmetatable(model).family then
    model.config.lora = nil
  end
  watch.change_world()
  return model
end

---Writes a model's adapters as a folder that peft opens.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    tide.lora.save(tide.lora.add(model:clone(), {targets = {"q_proj", "v_proj"}}), "adapter")
---    tide.lora.load(model, "adapter")
---@param model tide.Module
---@param folder string made if it does not exist
---@param options? {base: string?} the model's folder or its "hf:owner/name", to record in the adapter's config
function lora.save(model, folder, options)
  local layers, factors = adapted_layers("lora.save", model), {}
  files.check_path("lora.save", folder)
  options = save_options("lora.save", options)
  local settings = layers[1].lora.settings
  for _, layer in ipairs(layers) do
    for key, value in pairs(layer.lora.settings) do
      check.that(value == settings[key], "lora.save", "each adapter's " .. key, "the same", value)
    end
    for _, pair in ipairs(layer.lora:factors()) do
      factors[#factors + 1] = pair
    end
  end
  peft.save(folder, model, settings, factors, options.base)
end

---Gives a model the adapters in a folder that `save` or peft wrote, and freezes the rest, as `add` does. A setting that
---tide does not have is an error, and after an error the model is as it was.
---@param model tide.Module
---@param folder string or "hf:owner/name", which is downloaded
---@return tide.Module model
function lora.load(model, folder)
  local layers, projections = candidates("lora.load", model), {}
  files.check_hub_path("lora.load", folder)
  for _, entry in ipairs(layers) do
    for _, projection in ipairs(entry.projections) do
      projections[projection] = entry.layer.weight:size(2)
    end
  end
  local settings, stored = peft.load(tide.hub.resolve(folder), model, projections)
  for projection in pairs(stored) do
    projection.adapted = true
  end
  attach(model, layers, settings)
  for _, entry in ipairs(layers) do
    for _, pair in ipairs(entry.layer.lora and entry.layer.lora:factors() or {}) do
      pair.a:copy_(stored[pair.projection].a)
      pair.b:copy_(stored[pair.projection].b)
    end
  end
  return model
end

return lora
