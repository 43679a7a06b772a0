local tide = require "tide"
local randn, both_ways = ...

local rms_norm = tide.fuse(function(x, weight)
  return x * (x:square():mean(-1, {keepdim = true}) + 1e-6):rsqrt() * weight
end)
both_ways(rms_norm(randn({4096, 768}, "bf16"), randn({768}, "bf16")))
both_ways(rms_norm(randn({4, 50001}, "f64"), randn({50001}, "f64")))
