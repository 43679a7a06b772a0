local randn, both_ways = ...

both_ways(randn({4096, 384}, "bf16"):softmax())
both_ways(randn({64, 512, 64}, "f64"):softmax(2))
both_ways(randn {4, 50257}:log_softmax())
