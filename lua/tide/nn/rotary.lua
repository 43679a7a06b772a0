-- The layer of tide.rotary, with the scalings that stretch a model's context.
local check = require "tide.check"
local module = require "tide.nn.module"
local tide = require "tide"
local util = require "tide.util"

---@class tide.RopeScaling
---@field kind "linear"|"llama3"
---@field factor number how much slower the pairs turn: all of them, or for "llama3" the slow ones
---@field original_context? number "llama3": the context before scaling
---@field low_turns? number "llama3": pairs that turn fewer times than this in the original context get the whole factor
---@field high_turns? number "llama3": pairs that turn more times than this are left alone

local rotary_options = check.options "Rotary:init"
local forward_options = check.options "Rotary:forward"
local SCALING_NUMBERS = {linear = {"factor"}, llama3 = {"factor", "original_context", "low_turns", "high_turns"}}

---@param name string
---@param value any
local function check_positive(name, value)
  check.that(type(value) == "number" and value > 0 and value < math.huge, "Rotary", name, "a number above 0", value)
end

---@param scaling tide.RopeScaling
local function check_scaling(scaling)
  local types = {kind = "string"}
  for _, name in ipairs(check.choice("Rotary", "scaling.kind", scaling.kind, SCALING_NUMBERS)) do
    check_positive("scaling." .. name, scaling[name])
    types[name] = "number"
  end
  check.options(types)("Rotary", scaling)
  local ordered = scaling.kind == "linear" or scaling.high_turns > scaling.low_turns
  check.that(ordered, "Rotary", "scaling.high_turns", "above low_turns", scaling.high_turns)
end

---@param frequency number in radians per position
---@param scaling tide.RopeScaling
---@return number
local function scaled(frequency, scaling)
  local kept = 0
  if scaling.kind == "llama3" then
    local turns = frequency * scaling.original_context / (2 * math.pi)
    kept = math.min(math.max((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns), 0), 1)
  end
  return frequency * (kept + (1 - kept) / scaling.factor)
end

---Rotary position embedding of whole heads. It has no parameters, and its frequencies stay f64 in any model.
local Rotary = module.new_class("Rotary")

---@param size integer of a head; even, and at most 65536
---@param options? {base: number?, scaling: tide.RopeScaling?} the base is 10000 by default
function Rotary:init(size, options)
  options = rotary_options("Rotary", options)
  check.that(check.integer("Rotary", "size", size, 2) % 2 == 0, "Rotary", "the size of a head", "even", size)
  check.number("Rotary", "size", size, 2, 2 ^ 16)
  local base, scaling = options.base or 10000, options.scaling
  check_positive("base", base)
  if scaling then
    check_scaling(scaling)
  end
  self.frequencies = setmetatable({}, { -- by device; the metatable also hides them from `state` and `to`
    __index = function(made, device)
      local list = {}
      for pair = 1, size / 2 do
        local frequency = base ^ (-2 * (pair - 1) / size)
        list[pair] = scaling and scaled(frequency, scaling) or frequency
      end
      made[device] = tide.tensor(list, {dtype = "f64", device = device})
      return made[device]
    end,
  })
end

---@param x tide.Tensor [B,L,H,size], or packed [total,H,size]
---@param options? {offsets: tide.Tensor?, positions: tide.Tensor?, start: integer|tide.Tensor|nil} as for tide.rotary
---@return tide.Tensor
function Rotary:forward(x, options)
  check.tensor("Rotary", "x", x)
  return x:rotary(util.merged(forward_options("Rotary", options), {frequencies = self.frequencies[x:device()]}))
end

return Rotary
