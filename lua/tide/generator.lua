-- A source of keys for random ops. Its state, a seed and a count of the keys taken, lives on each device that uses it,
-- so a captured graph draws anew on every replay and follows a new seed.
local check = require "tide.check"
local native = require "tide.native"
local watch = require "tide.watch"

---@class tide.Generator
---@field package first_seed integer
---@field package states table<tide.Device, tide.Tensor>
local Generator = {}
Generator.__index = Generator

---Starts the sequence again, on every device.
---@param seed integer from 0 to 2^53
---@return tide.Generator self
function Generator:seed(seed)
  self.first_seed = check.integer("seed", "seed", seed, 0)
  for device, state in pairs(self.states) do
    if device == native.default_device() or not native.inside_capture() then
      native.kernels.ramp(seed, -seed, state) -- {seed, 0}
    else
      watch.write(self.states, device, nil)
    end
  end
  return self
end

---@param device tide.Device
---@return tide.Tensor # the next key, for the raw kernels
function Generator:key(device)
  local state = watch.read(self.states, device)
    or watch.write(self.states, device, native.from_table({self.first_seed, 0}, "i64", device))
  return native.kernels.random_key(state)
end

check.methods(Generator, "a generator")

local generator = {}

---@param seed? integer by default 0
---@return tide.Generator
function generator.new(seed)
  return setmetatable({first_seed = check.integer("Generator", "seed", seed or 0, 0), states = {}}, Generator)
end

generator.default = generator.new()

---@param name string the function
---@param options? {generator: tide.Generator?}
---@param device tide.Device
---@return tide.Tensor # the next key of the options' generator, or the default one
function generator.key_for(name, options, device)
  local chosen = options and options.generator or generator.default
  check.that(getmetatable(chosen) == Generator, name, "generator", "a tide.Generator", chosen)
  return chosen:key(device)
end

---@param name string the function
---@param x any the op's first tensor
---@param options any the op's options, not yet checked
---@return tide.Tensor? # a key, if they ask for dropout
function generator.dropout_key(name, x, options)
  local wanted = type(options) == "table" and options.dropout and options.dropout ~= 0 and native.is_tensor(x)
  return wanted and generator.key_for(name, options, x:device()) or nil
end

return generator
