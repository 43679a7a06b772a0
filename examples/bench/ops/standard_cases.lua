-- The cases that ops.lua times unless it is given others.
local gpu = require("tide").gpu()
local cases, has_fp8 = {}, not gpu or gpu.architecture >= 89
local function add(format, ...)
  cases[#cases + 1] = format:format(...)
end
for _, size in ipairs {64, 128} do -- 16,384 tokens of width 2,048
  for _, mask in ipairs {"", " causal=1"} do
    for _, length in ipairs {1024, 4096, 16384} do
      add("attention B=%d L=%d H=%d D=%d%s", 16384 / length, length, 2048 / size, size, mask)
    end
  end
end
for _, causal in ipairs {
  {4, 4096, "H=8 D=256", ""}, {2, 8192, "H=32 Hkv=8 D=128", ""}, {16, 1024, "H=32 D=64", " dropout=0.1"},
  {1, 16384, "H=16 D=128", " window=1024"}, {1, 32768, "H=16 D=128", " documents=24"},
} do
  add("attention B=%d L=%d %s causal=1%s", unpack(causal))
end
for _, other in ipairs {{8, "bias=1"}, {4, "causal=1 dtype=f32"}} do
  add("attention B=%d L=2048 H=16 D=64 %s", unpack(other))
end
add("attention B=8 Lq=1 L=%d H=32 Hkv=8 D=128 only=fwd", 2 ^ 15)
for _, case in ipairs {
  "B=8 L=4096 H=32 D=64", "B=8 L=4096 H=16 D=128", "B=1 L=65536 H=8 D=64", "B=8 L=4096 H=16 D=128 decay=1",
  "B=8 L=4096 H=32 D=64 dtype=f32", "B=1 L=65536 H=8 D=64 dtype=f32",
} do
  add("linear_attention %s", case)
end
for _, sides in ipairs {{1, 2 ^ 13}, {1, 2 ^ 15}, {8, 2 ^ 12}} do
  add("gated_delta B=%d L=%d H=16 Hv=32 D=128", unpack(sides))
end
for _, sides in ipairs {"B=1 L=8192", "B=8 L=4096"} do -- KDA and GLA
  add("gated_delta %s H=32 Hv=32 D=128 channels=1", sides)
  add("linear_attention %s H=32 D=128 decay=1 channels=1", sides)
end
for _, conv in ipairs {
  {8, 4096, 4096, " channels_last=1"}, {8, 4096, 4096, ""}, {1, 65536, 1536, " channels_last=1"},
} do
  add("causal_conv1d B=%d L=%d C=%d%s", unpack(conv))
end
for _, shape in ipairs {{2 ^ 17, 768}, {2 ^ 15, 4096}} do
  add("add_norm rows=%d C=%d kind=layer dropout=0.1 residual=f32", unpack(shape))
end
for _, width in ipairs {4096, 8192} do
  add("add_norm rows=%d C=%d kind=rms residual=bf16", 2 ^ 27 / width, width)
end
add("cross_entropy rows=%d C=50304", 2 ^ 14)
for _, mixture in ipairs {{2 ^ 15, 2048, 768, 128, 8}, {2 ^ 15, 2048, 1024, 64, 8}, {2 ^ 14, 4096, 14336, 8, 2}} do
  add("experts tokens=%d C=%d hidden=%d experts=%d top=%d", unpack(mixture))
end
for _, model in ipairs {{12, 50304, 32, 1024, ""}, {6, 65, 64, 256, " dropout=0.2"}} do
  local layers = model[1]
  add("train layers=%d H=%d C=%d vocab=%d B=%d L=%d%s", layers, layers, 64 * layers, unpack(model, 2))
end
for _, model in ipairs {
  {16, "H=32 Hkv=8 C=2048 hidden=8192 vocab=128256", 4}, {4, "H=32 Hkv=8 C=4096 hidden=14336 vocab=32000", 2},
  {28, "H=16 Hkv=8 D=128 C=1024 hidden=3072 vocab=151936 qk_norm=1", 8},
} do
  add("decoder layers=%d %s B=%d L=%d", model[1], model[2], model[3], 2 ^ 14 / model[3])
  if has_fp8 and model[3] < 8 then
    add("%s fp8=1", cases[#cases])
  end
end
add("%s lora=16", cases[#cases])
add("qwen3_5 layers=24 H=8 Hkv=2 D=256 Hdelta=16 Ddelta=128 C=1024 hidden=3584 vocab=248320 B=4 L=%d", 2 ^ 11)
add("lab layers=12 H=6 C=768 vocab=50304 B=16 L=%d", 2 ^ 11)
for _, sides in ipairs {{16384, 2048}, {4096, 14336}} do
  for _, operands in ipairs {"", has_fp8 and " fp8=1" or nil} do
    add("matmul M=16384 N=%d K=%d%s", sides[1], sides[2], operands)
    if gpu and gpu.architecture == 90 then
      add("%s own=1", cases[#cases])
    end
  end
end
for _, sides in ipairs {{1, 128}, {4, 128}, {16, 512}, {64, 512}, {256, 512}, {1, 16384}} do
  add("decode batch=%d prompt=%d", unpack(sides))
end
add("generate requests=%d", 256)
return cases
