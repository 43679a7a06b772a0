-- The layer of tide.rotary, with the scalings that stretch a model's context.
local check = require "tide.check"
local module = require "tide.nn.module"
local observe = require "tide.observe"
local tide = require "tide"
local util = require "tide.util"

---@class tide.RopeScaling
---@field kind "linear"|"llama3"|"yarn"|"proportional"
---@field factor number how much slower the pairs turn: all of them, or for "llama3" and "yarn" the slow ones
---@field original_context? number "llama3" and "yarn": the context before scaling
---@field low_turns? number pairs that turn fewer times than this in that context get the whole factor; for "yarn", by
---  default 1
---@field high_turns? number pairs that turn more times than this are left alone; for "yarn", by default 32
---@field gain? number "yarn": multiplies the turned columns; by default 1 + log(factor) / 10
---@field rounded? boolean "yarn": whether the blend between those starts and ends at whole pairs; by default it does
---@field fraction? number "proportional": the share of the pairs that turn at all, which are the fastest

local rotary_options = check.options "Rotary:init"
local forward_options = check.options "Rotary:forward"
local SCALING_NUMBERS = {
  linear = {"factor"}, llama3 = {"factor", "original_context", "low_turns", "high_turns"},
  yarn = {"factor", "original_context", "low_turns", "high_turns", "gain"}, proportional = {"factor", "fraction"},
}

---@param name string
---@param value any
local function check_positive(name, value)
  check.that(type(value) == "number" and value > 0 and value < math.huge, "Rotary", name, "a number above 0", value)
end

---@param scaling tide.RopeScaling
---@return tide.RopeScaling # a copy, with its defaults
local function checked_scaling(scaling)
  local types, defaults = {kind = "string"}, nil
  local numbers = check.choice("Rotary", "scaling.kind", scaling.kind, SCALING_NUMBERS)
  if scaling.kind == "yarn" then
    check_positive("scaling.factor", scaling.factor)
    defaults = {low_turns = 1, high_turns = 32, gain = 1 + math.max(math.log(scaling.factor), 0) / 10, rounded = true}
    types.rounded = "boolean"
  end
  scaling = util.merged(defaults, scaling)
  for _, name in ipairs(numbers) do
    check_positive("scaling." .. name, scaling[name])
    types[name] = "number"
  end
  check.options(types)("Rotary", scaling)
  local ordered = not scaling.high_turns or scaling.high_turns > scaling.low_turns
  check.that(ordered, "Rotary", "scaling.high_turns", "above low_turns", scaling.high_turns)
  check.number("Rotary", "scaling.fraction", scaling.fraction or 1, 0, 1)
  return scaling
end

---@param pair integer from 0
---@param size integer
---@param base number
---@param scaling? tide.RopeScaling
---@return number # in radians per position
local function frequency_of(pair, size, base, scaling)
  local frequency, kept = base ^ (-2 * pair / size), 0
  if not scaling then
    return frequency
  elseif scaling.kind == "proportional" and pair >= math.floor(scaling.fraction * size / 2) then
    return 0
  elseif scaling.kind == "llama3" then
    local turns = frequency * scaling.original_context / (2 * math.pi)
    kept = (turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns)
  elseif scaling.kind == "yarn" then -- its blend is even in the pair's number, not in its turns
    local once, pairs_per_log = scaling.original_context / (2 * math.pi), size / 2 / math.log(base)
    local first, last = math.log(once / scaling.high_turns), math.log(once / scaling.low_turns)
    first, last = math.max(first * pairs_per_log, 0), math.min(last * pairs_per_log, size - 1)
    if scaling.rounded then
      first, last = math.floor(first), math.ceil(last)
    end
    kept = 1 - (pair - first) / (last == first and 0.001 or last - first)
  end
  kept = math.min(math.max(kept, 0), 1)
  return frequency * (kept + (1 - kept) / scaling.factor)
end

---Rotary position embedding. It has no parameters, and its frequencies stay f64 in any model.
local Rotary = module.new_class("Rotary")

---@param size integer the leading columns of a head that are turned; even, and at most 65536
---@param options? {base: number?, scaling: tide.RopeScaling?} the base is 10000 by default
function Rotary:init(size, options)
  options = rotary_options("Rotary", options)
  check.that(check.integer("Rotary", "size", size, 2) % 2 == 0, "Rotary", "the size of a head", "even", size)
  check.number("Rotary", "size", size, 2, 2 ^ 16)
  local base, scaling = options.base or 10000, options.scaling and checked_scaling(options.scaling)
  check_positive("base", base)
  self.size, self.base, self.scaling = size, base, scaling
  self.gain = scaling and scaling.gain ~= 1 and scaling.gain or nil
  self.frequencies = setmetatable({}, { -- by device; the metatable also hides them from `state` and `to`
    __index = function(made, device)
      local list = {}
      for pair = 1, size / 2 do
        list[pair] = frequency_of(pair - 1, size, base, scaling)
      end
      made[device] = observe.constant(list, "f64", device)
      return made[device]
    end,
  })
end

---@param x tide.Tensor [B,L,H,D], or packed [total,H,D]
---@param options? {offsets: tide.Tensor?, positions: tide.Tensor?, start: integer|tide.Tensor|nil} as for tide.rotary
---@return tide.Tensor
function Rotary:forward(x, options)
  check.tensor("Rotary", "x", x)
  x = x:rotary(util.merged(forward_options("Rotary", options), {frequencies = self.frequencies[x:device()]}))
  if not self.gain or x:size(-1) == self.size then
    return self.gain and x * self.gain or x
  end
  local turned = tide.arange(x:size(-1), {device = x:device()}):lt(self.size)
  return tide.where(turned, x * self.gain, x)
end

return Rotary
