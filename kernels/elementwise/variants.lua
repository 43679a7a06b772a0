local tide = require "tide"
local randn, both_ways = ...

for _, dtype in ipairs {"bf16", "f64"} do
  both_ways(randn({4096, 384}, dtype):gelu {approximate = "tanh"})
end
for _, case in ipairs {{"bf16", 512}, {"f32", 511}} do
  local x = randn({case[2], case[2]}, case[1])
  both_ways(x:transpose():contiguous():flip(2) + x:transpose())
  both_ways(x:slice(2, 1, -2, 2) * x:slice(2, 2, -1, 2))
end
tide.arange(8):floor_divide(2)

both_ways(tide.fuse(function(a, b) return a:silu() * b end)(unpack(randn({4096, 64}, "bf16"):split(32, 2))))
both_ways(tide.fuse(function(x, bias, scale)
  return tide.where(x:gt(0), (x * scale + bias):gelu(), x:tanh() / bias), x:to("i32") % 3
end)(randn({64, 256}, "f16"), randn({256}, "f64"), 0.5))
tide.kernel {arguments = "T x[...n]", blocks = 1, source = "x[0] = convert<T>(team_sum<THREADS>(1.F));"}(tide.ones {4})
