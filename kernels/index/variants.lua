local tide = require "tide"
local randn, both_ways = ...

local ids = tide.randint(0, 65, {4096})
for _, dtype in ipairs {"bf16", "f64"} do
  both_ways(tide.embedding(ids, randn({4096, 384}, dtype)):gelu {approximate = "tanh"})
end
tide.deterministic(true)
both_ways(tide.embedding(ids, randn {65, 3}))
