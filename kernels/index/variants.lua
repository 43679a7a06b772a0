local tide = require "tide"
local randn, both_ways = ...

local ids = tide.randint(0, 65, {4096})
for _, dtype in ipairs {"bf16", "f64"} do
  both_ways(tide.embedding(ids, randn({4096, 384}, dtype)):gelu {approximate = "tanh"})
end
local many = tide.randint(0, 4096, {1024, 4096})
both_ways(randn {1024, 4096}:gather(2, many))
both_ways(tide.embedding(many:select(1, 1), randn({16384, 4096}, "bf16")))
both_ways(randn({1024, 4095}, "bf16"):gather(2, many))
both_ways(randn({1024, 4096}, "f64"):scatter(2, many, 1))
tide.deterministic(true)
both_ways(tide.embedding(ids, randn {65, 3}))
both_ways(randn({65, 8}, "bf16"):index_put(1, ids, 1))
