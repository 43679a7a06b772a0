-- tide: tensors, gradients and GPU kernels. An op whose first argument is a tensor is a function here and a method.
local check = require "tide.check"
local native = require "tide.native"
require "tide.jit_guard"

---@class tide: tide.Ops, tide.Functions
---@field nn tide.nn
---@field optim tide.optim
---@field data tide.data
---@field models tide.models
---@field Progress tide.Progress
---@field train tide.train
---@field anomaly fun(fn: function, ...: any): ...
---@field explain fun(fn: function, ...: any): string
---@field bench tide.bench
---@field plot tide.plot
---@field profile fun(fn: function, options?: table): tide.Profile
---@field tokenizer tide.tokenizer
---@field dist tide.dist
---@field json tide.json
---@field hub tide.hub
---@field lora tide.lora
local tide = {
  version = native.version,
  ---The raw forward and backward kernels, which record no gradients.
  kernels = native.kernels,
  is_tensor = native.is_tensor,
  synchronize = native.synchronize,
  clock = native.clock,
  sleep = native.sleep,
  deterministic = native.deterministic,
  default_device = native.default_device,
  gpu = native.gpu,
  memory = native.memory,
  trim_memory = native.trim_memory,
  capture = require "tide.capture",
}

-- Each gives `ops`, `functions` or both. Every module in lua/tide/ops/ joins them.
local modules = {"tide.autograd.api", "tide.dlpack", "tide.kv_cache", "tide.safetensors"}
for name in pairs(package.preload) do
  modules[#modules + 1] = name:match("^tide%.ops%.[%w_]+$")
end
table.sort(modules)

local LOADED_ON_USE = {
  anomaly = "tide.anomaly", bench = "tide.bench", data = "tide.data", dist = "tide.dist", fuse = "tide.fuse",
  generate = "tide.generate", help = "tide.help", kernel = "tide.kernel", models = "tide.models", nn = "tide.nn",
  optim = "tide.optim", plot = "tide.plot", profile = "tide.profile", Progress = "tide.progress",
  recompute = "tide.autograd.recompute", tokenizer = "tide.tokenizer", train = "tide.train",
  explain = "tide.plan.explain", json = "tide.json.api", hub = "tide.hub", lora = "tide.lora",
}
local NATIVE_METHODS = {
  "shape", "size", "rank", "numel", "strides", "dtype", "device", "is_contiguous", "item", "totable",
}

local methods = {}
for _, name in ipairs(NATIVE_METHODS) do
  methods[name] = native[name]
end
for _, path in ipairs(modules) do
  local module = require(path)
  for name, op in pairs(module.ops or {}) do
    tide[name], methods[name], native.public_names[op] = op, op, name
  end
  for name, fn in pairs(module.functions or {}) do
    tide[name], native.public_names[fn] = fn, name
  end
end
require("tide.tensor")(methods)

local device = os.getenv("TIDE_DEVICE")
if device and device ~= "" and not package.loaded["tide.cli"] then -- the program has read it already, beside --device
  check.that(device == "cpu" or device == "cuda", "tide", "TIDE_DEVICE", "cpu or cuda", device)
  native.default_device(device)
end

return setmetatable(tide, {
  __tensor_methods = methods, __loaded_on_use = LOADED_ON_USE, -- for help, which lists names without calling __index
  __index = function(_, key)
    if not LOADED_ON_USE[key] then
      local names = check.sorted_keys(tide)
      for name in pairs(LOADED_ON_USE) do
        names[#names + 1] = name
      end
      native.raise_unknown("tide", "name", tostring(key), names)
    end
    tide[key] = require(LOADED_ON_USE[key])
    return tide[key]
  end,
})
