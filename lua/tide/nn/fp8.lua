-- Training with 8-bit floats.
local autograd = require "tide.autograd"
local check = require "tide.check"
local module = require "tide.nn.module"
local nn = require "tide.nn.basic"
local tide = require "tide"
local watch = require "tide.watch"

local FIRST_ARCHITECTURE = 89
local fp8_options = check.options "fp8"

---@param self tide.Module a Linear
---@param x tide.Tensor
---@return tide.Tensor
local function forward(self, x)
  return (self.training and autograd.enabled() and tide.fp8_linear or tide.linear)(x, self.weight, self.bias)
end

---Makes a model's `Linear` layers train with `tide.fp8_linear`: those in `model.blocks`, or all if it has no blocks,
---but none named `router`. The parameters do not change, so optimisers, checkpoints and saving work as before. In eval
---mode, or without gradients, the layers compute in their own dtype. On the GPU it needs sm_89 or later.
---
---Example: no-run
---    local model = tide.nn.fp8(tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}:to "bf16")
---@param model tide.Module
---@param options? {filter: function?} `filter(name, layer)` chooses among all the `Linear` layers instead
---@return tide.Module model
local function fp8(model, options)
  check.that(module.is_module(model), "fp8", "model", "a module", model)
  local filter = fp8_options("fp8", options).filter or function(name, _)
    return (not model.blocks or name:find "^blocks%.") and not name:find "%f[^.%z]router$"
  end
  local layers = {}
  ---@param name string
  ---@param layer tide.Module
  local function consider(name, layer)
    if (layer.forward == nn.Linear.forward or layer.forward == forward) and filter(name, layer) then
      local weight = layer.weight
      check.that(weight:dtype() ~= "f64", "fp8", "each layer's weight", "f32, f16 or bf16", weight)
      if weight:device() == "cuda" and tide.gpu().architecture < FIRST_ARCHITECTURE then
        check.fail("fp8: it needs a GPU of sm_%d or later, and this one is sm_%d; train in bf16", FIRST_ARCHITECTURE,
          tide.gpu().architecture)
      end
      layers[#layers + 1] = layer
    end
  end
  consider("", model)
  for name, layer in model:named_modules() do
    consider(name, layer)
  end
  if not layers[1] then
    check.fail("fp8: this %s has no Linear layer to convert", model.class_name)
  end
  for _, layer in ipairs(layers) do
    layer.forward = forward
  end
  watch.change_world()
  return model
end

return fp8
