local tide = require "tide"
local randn, both_ways = ...

local function attention(dtype, size, options, queries)
  local function heads(length, count)
    return randn(options.offsets and {length, count, size} or {2, length, count, size}, dtype)
  end
  both_ways(tide.attention(heads(queries or 4096, 8), heads(4096, 2), heads(4096, 2), options))
end

local families = tide.gpu().architecture == 90 and {"best", "mma"} or {"best"}
for _, family in ipairs(families) do
  for _, size in ipairs {64, 128} do
    attention("bf16", size, {family = family, causal = true})
    attention("f16", size, {family = family, causal = true, dropout = 0.1})
  end
end
attention("bf16", 128, {sinks = tide.zeros {8}}, 1)
attention("bf16", 128, {}, 128)
attention("f32", 512, {}, 1)
attention("bf16", 256, {offsets = tide.zeros({3}, {dtype = "i32"}), deterministic = true})
attention("f32", 32, {softcap = 30, alibi = tide.ones {8}, bias = randn({4096, 4096}), mask = tide.full({4096}, true)})
attention("bf16", 256, {causal = true})
attention("bf16", 160, {causal = true})
attention("bf16", 64, {bias = randn({4096, 4096}, "bf16")})
attention("bf16", 128, {mask = tide.full({4096, 4096}, true)})

local pool, pages = tide.zeros({4, 32, 2, 64}, {dtype = "bf16"}), tide.zeros({2, 64}, {dtype = "i32"})
tide.kernels.paged_attention(tide.zeros({2, 100, 4, 64}, {dtype = "bf16"}), pool, pool, pages,
  tide.zeros({2}, {dtype = "i32"}), {causal = true, splits = 2})

tide.deterministic(true)
local prefix, biases = tide.zeros({2}, {dtype = "i32"}), tide.zeros {8, 129}
attention("bf16", 64, {visible = function(b, _, i, j) return j:lt(prefix[b]):logical_or(j:le(i)) end})
attention("bf16", 128, {score = function(s, _, h, i, j) return s + biases[h][(i - j):clamp(-64, 64) + 64] end})
