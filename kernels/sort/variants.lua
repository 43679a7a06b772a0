local randn, both_ways = ...

for _, dtype in ipairs {"bf16", "f32", "f64"} do
  for _, length in ipairs {384, 4096, 50000} do
    both_ways(randn({2, length}, dtype):sort())
  end
  both_ways(randn({2, 50000}, dtype):topk(8))
end
local row = randn({50000}, "f32"):detach()
row:sort():searchsorted(row)
row:to "i64":argsort()
row:narrow(1, 1, 2000):to "u8":sort()
