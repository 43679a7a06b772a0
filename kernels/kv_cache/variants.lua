local tide = require "tide"

for _, rows in ipairs {1, 64} do
  local chunk = tide.zeros({2, rows, 8, 128}, {dtype = "bf16"})
  tide.KVCache {batch = 2, capacity = 64, heads = 8, size = 128, dtype = "bf16"}:append(chunk, chunk)
end
local packed, offsets = tide.zeros {5, 2, 64}, tide.zeros({3}, {dtype = "i32"})
tide.KVCache {batch = 2, capacity = 8, heads = 2, size = 64}:append(packed, packed, {offsets = offsets}):truncate(0)

local pool, pages = tide.zeros({4, 32, 8, 128}, {dtype = "bf16"}), tide.zeros({2, 64}, {dtype = "i32"})
local step, lengths = tide.zeros({2, 1, 8, 128}, {dtype = "bf16"}), tide.zeros({2}, {dtype = "i32"})
local q = tide.kernels.paged_write(pool, pool, pages, lengths, lengths, step, step,
  {q = tide.zeros({2, 1, 32, 128}, {dtype = "bf16"}), frequencies = tide.zeros({64}, {dtype = "f64"})})
tide.kernels.paged_attention(q, pool, pool, pages, lengths)

for _, size in ipairs(tide.gpu().architecture == 90 and {64, 128, 256} or {}) do
  local heads, narrow = tide.zeros({2, 1, 32, size}, {dtype = "bf16"}), tide.zeros({4, 32, 8, size}, {dtype = "bf16"})
  tide.kernels.paged_step(narrow, narrow, pages, lengths, lengths, heads, heads:narrow(3, 1, 8), heads:narrow(3, 1, 8),
    {frequencies = tide.zeros({size / 2}, {dtype = "f64"})})
end
