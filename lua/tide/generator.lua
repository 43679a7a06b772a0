-- A source of keys for random ops. Its state, a seed and a count of the keys taken, lives on each device that uses it,
-- so a captured graph draws anew on every replay and follows a new seed.
local autograd = require "tide.autograd"
local check = require "tide.check"
local native = require "tide.native"
local watch = require "tide.watch"

---@class tide.Generator
---@field package first_seed integer
---@field package first_draws table<tide.Device, integer> where the count starts on a device with no state yet
---@field package states table<tide.Device, tide.Tensor>
local Generator = {}
Generator.__index = Generator

local STATE_VERSION = 1

---@param self tide.Generator
---@param seed integer
---@param draws table<tide.Device, integer>
---@return tide.Generator self
local function restart(self, seed, draws)
  if autograd.run and (autograd.run.first or autograd.run.outer) then -- tide.recompute is repeating this call
    return self
  end
  self.first_seed, self.first_draws = seed, draws
  for device, state in pairs(self.states) do
    if device == native.default_device() or not native.inside_capture() then
      native.kernels.ramp(seed, (draws[device] or 0) - seed, state) -- {seed, draws}
    else
      watch.write(self.states, device, nil)
    end
  end
  return self
end

---Starts the sequence again, on every device.
---@param seed integer from 0 to 2^53
---@return tide.Generator self
function Generator:seed(seed)
  return (restart(self, check.integer("seed", "seed", seed, 0), {}))
end

---@class tide.GeneratorState
---@field version integer
---@field seed integer
---@field draws table<tide.Device, integer> how many random ops have run on each device

---Where the sequence stands, as a plain table that JSON can hold. This waits for the GPU.
---@return tide.GeneratorState
function Generator:state()
  local draws = {}
  for _, device in ipairs {"cpu", "cuda"} do
    draws[device] = self.states[device] and self.states[device]:totable()[2] or self.first_draws[device] or 0
  end
  return {version = STATE_VERSION, seed = self.first_seed, draws = draws}
end

---Continues from what `state` gave. Captured functions that draw from this generator follow.
---@param state tide.GeneratorState
---@return tide.Generator self
function Generator:load_state(state)
  local fits = type(state) == "table" and type(state.draws) == "table"
  check.that(fits, "load_state", "state", "a table from a generator's :state()", state)
  check.that(state.version == STATE_VERSION, "load_state", "state.version", tostring(STATE_VERSION), state.version)
  return (restart(self, check.integer("load_state", "state.seed", state.seed, 0), {
    cpu = check.integer("load_state", "state.draws.cpu", state.draws.cpu, 0),
    cuda = check.integer("load_state", "state.draws.cuda", state.draws.cuda, 0),
  }))
end

---@param self tide.Generator
---@param device tide.Device
---@return tide.Tensor
local function draw(self, device)
  if not watch.read(self.states, device) then
    watch.write(self.states, device, native.from_table({self.first_seed, self.first_draws[device] or 0}, "i64", device))
  end
  return native.kernels.random_key(self.states[device])
end

---@param device tide.Device
---@return tide.Tensor # the next key, for the raw kernels
function Generator:key(device)
  check.that(device == "cpu" or device == "cuda", "key", "device", "cpu or cuda", device)
  return autograd.run and autograd.run:key(draw, self, device) or draw(self, device)
end

check.methods(Generator, "a generator")

local generator = {}

---A separate stream of random numbers, for the option `generator`.
---@param seed? integer by default 0
---@return tide.Generator
function generator.new(seed)
  seed = check.integer("Generator", "seed", seed or 0, 0)
  return setmetatable({first_seed = seed, first_draws = {}, states = {}}, Generator)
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
