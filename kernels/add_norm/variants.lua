local tide = require "tide"
local randn, both_ways = ...

local norms = {{384, "layer"}, {768, "layer"}, {4096, "rms"}, {8192, "layer"}, {16384, "rms"}, {1001, "layer", "f64"}}
for _, case in ipairs(norms) do
  local width, kind, dtype = unpack(case)
  local options = {kind = kind, residual = randn({64, width}), bias = randn {width}, dropout = 0.1, return_sum = true}
  local y, sum = tide.add_norm(randn({64, width}, dtype or "bf16"), randn {width}, options)
  both_ways(y + sum)
end
local wide = randn({64, 8192}, "bf16")
both_ways(tide.add_norm(wide, randn {8192}, {kind = "rms", residual = wide}))
for _, width in ipairs {768, 4096, 6144, 8192} do
  local x, weight, rows = randn({64, width}, "bf16"), randn {width}, tide.arange(64)
  local y, sum = tide.add_norm(x, weight, {
    residual = randn {64, width}, dropout = 0.1, return_sum = true, row_scale = 2, column_scale = weight,
    input_rows = rows, output_rows = rows, output_count = 64,
  })
  local y1, y2, total = tide.parallel_add_norm(x, y, weight, weight, {
    residual = sum, dropout = 0.1, return_sum = true, bias1 = weight, bias2 = weight,
  })
  both_ways(y1 + y2 + total)
end
