local tide = require "tide"
local randn = ...

randn({5, 7}, "f32"):detach():quantize "f8e4m3"
local gated = tide.capture(function(x) -- the planner fuses both halves into the cast
  local gate, up = unpack(x:split(128, 2))
  return tide.cat({gate:silu() * up, up:relu()}, 2):quantize "f8e5m2"
end)
gated(randn({128, 256}, "bf16"):detach())
