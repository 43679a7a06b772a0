local randn, both_ways = ...
local tide = require "tide"

local chosen = tide.zeros({64, 2}, {dtype = "i64"})
both_ways(tide.experts(randn({64, 64}, "bf16"), randn({4, 128, 64}, "bf16"), randn({4, 64, 64}, "bf16"), chosen,
  randn {64, 2}))
tide.grouped_linear(randn {64, 64}, randn {4, 64, 64}:transpose(), tide.zeros({5}, {dtype = "i32"}))
