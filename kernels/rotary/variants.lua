local tide = require "tide"
local randn, both_ways = ...

both_ways(randn({2, 64, 32, 128}, "bf16"):rotary {heads = 24}:rotary {interleaved = true, size = 64})
tide.packed_positions(tide.zeros({2}, {dtype = "i32"}), 100)
