local tide = require "tide"

for _, rows in ipairs {1, 64} do
  local chunk = tide.zeros({2, rows, 8, 128}, {dtype = "bf16"})
  tide.KVCache {batch = 2, capacity = 64, heads = 8, size = 128, dtype = "bf16"}:append(chunk, chunk)
end
local packed, offsets = tide.zeros {5, 2, 64}, tide.zeros({3}, {dtype = "i32"})
tide.KVCache {batch = 2, capacity = 8, heads = 2, size = 64}:append(packed, packed, {offsets = offsets}):truncate(0)
