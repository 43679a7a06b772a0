local randn, both_ways = ...

for _, dtype in ipairs {"bf16", "f32", "f64"} do
  both_ways(randn({4096, 384}, dtype):cumsum(1))
end
both_ways(randn({2, 50000}, "f32"):cumsum())
both_ways(randn({4096, 384}, "f32"):cumprod())
randn({2, 50000}, "f32"):detach():gt(0):cumsum()
