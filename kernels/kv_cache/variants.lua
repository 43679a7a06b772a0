local tide = require "tide"

for _, rows in ipairs {1, 64} do
  local chunk = tide.zeros({2, rows, 8, 128}, {dtype = "bf16"})
  tide.KVCache {batch = 2, capacity = 64, heads = 8, size = 128, dtype = "bf16"}:append(chunk, chunk)
end
