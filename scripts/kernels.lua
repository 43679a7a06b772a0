-- Calls a covering set of kernel variants. Under `tide --compile-for TARGET` that compiles them with no GPU.
local tide = require "tide"

local function randn(shape, dtype)
  return tide.randn(shape, {dtype = dtype, requires_grad = true})
end

local function both_ways(output)
  output:sum():backward()
end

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
attention("bf16", 128, {}, 1)
attention("bf16", 256, {offsets = tide.zeros({3}, {dtype = "i32"}), deterministic = true})
attention("f32", 32, {softcap = 30, alibi = tide.ones {8}, bias = randn({4096, 4096}), mask = tide.full({4096}, true)})

for _, case in ipairs {{"bf16", 64}, {"bf16", 128, true}, {"f16", 256}, {"f32", 64, true}} do
  local x = randn({1, 4096, 2, case[2]}, case[1])
  both_ways(tide.linear_attention(x, x, x, {decay = case[3] and randn {1, 4096, 2}}))
end

for _, case in ipairs {{"bf16", 4}, {"f16", 3}, {"f32", 4}} do
  local dtype, width = unpack(case)
  for _, x in ipairs {randn({2, 64, 64}, dtype), randn({2, 64, 64}, dtype):transpose(2, 3)} do
    local weight, state = randn {64, width}, randn({2, width - 1, 64}, dtype)
    both_ways(tide.causal_conv1d(x, weight, {activation = "silu"}))
    both_ways(tide.causal_conv1d(x, weight, {activation = "silu", state = state, return_state = true}))
  end
end
both_ways(tide.causal_conv1d(randn({2, 9, 3}, "f64"), randn {3, 5}))
tide.causal_conv1d_update(tide.ones {2, 8}, tide.ones {2, 3, 8}, tide.ones {8, 4})

local norms = {{384, "layer"}, {768, "layer"}, {4096, "rms"}, {8192, "layer"}, {16384, "rms"}, {1001, "layer", "f64"}}
for _, case in ipairs(norms) do
  local width, kind, dtype = unpack(case)
  local options = {kind = kind, residual = randn({64, width}), bias = randn {width}, dropout = 0.1, return_sum = true}
  local y, sum = tide.add_norm(randn({64, width}, dtype or "bf16"), randn {width}, options)
  both_ways(y + sum)
end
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

attention("bf16", 256, {causal = true})
attention("bf16", 64, {bias = randn({4096, 4096}, "bf16")})
both_ways(randn({2, 64, 32, 128}, "bf16"):rotary():rotary {interleaved = true, size = 64})
for _, rows in ipairs {1, 64} do
  local chunk = tide.zeros({2, rows, 8, 128}, {dtype = "bf16"})
  tide.KVCache {batch = 2, capacity = 64, heads = 8, size = 128, dtype = "bf16"}:append(chunk, chunk)
end

local ids = tide.randint(0, 65, {4096})
for _, case in ipairs {{65, "f32"}, {50257, "bf16"}} do
  both_ways(tide.cross_entropy(randn({4096, case[1]}, case[2]), ids))
end

for _, dtype in ipairs {"bf16", "f64"} do
  local x = randn({4096, 384}, dtype)
  both_ways(tide.embedding(ids, x):gelu {approximate = "tanh"}:dropout(0.1):softmax():cumsum(1):sort():max(1))
  tide.optim.AdamW {x}:step()
  local optimizer = tide.optim.SGD {x}
  optimizer:step()
  optimizer:zero_grad()
end
tide.deterministic(true)
both_ways(tide.embedding(ids, randn {65, 3}):transpose():log_softmax())
tide.rand {4, 9}:multinomial(2):floor_divide(2):cumsum():argmax()

local prefix, biases = tide.zeros({2}, {dtype = "i32"}), tide.zeros {8, 129}
attention("bf16", 64, {visible = function(b, _, i, j) return j:lt(prefix[b]):logical_or(j:le(i)) end})
attention("bf16", 128, {score = function(s, _, h, i, j) return s + biases[h][(i - j):clamp(-64, 64) + 64] end})

for _, inputs in ipairs {512, 8192} do
  tide.linear(randn({inputs == 512 and 2 or 1, inputs}, "bf16"), randn({64, inputs}, "bf16"))
end
local rows = randn({4096, 64}, "bf16")
both_ways(rows:gelu_mlp(randn({256, 64}, "bf16"), randn {256}, randn({64, 256}, "bf16")))
for _, classes in ipairs {65, 50257} do
  both_ways(tide.linear_cross_entropy(rows, randn({classes, 64}, "bf16"), ids))
end
tide.optim.Muon {rows}:step()

for _, case in ipairs {{"bf16", 128256}, {"f32", 50257}, {"f64", 100}} do
  tide.zeros({2, case[2]}, {dtype = case[1]}):sample {top_k = 5, top_p = 0.9}
end
tide.packed_positions(prefix, 100)
tide.kernels.delay(0)

both_ways(tide.fuse(function(a, b) return a:silu() * b end)(unpack(rows:split(32, 2))))
both_ways(tide.fuse(function(x, bias, scale)
  return tide.where(x:gt(0), (x * scale + bias):gelu(), x:tanh() / bias), x:to("i32") % 3
end)(randn({64, 256}, "f16"), randn({256}, "f64"), 0.5))
tide.kernel {arguments = "T x[...n]", blocks = 1, source = "x[0] = convert<T>(team_sum<THREADS>(1.F));"}(tide.ones {4})
