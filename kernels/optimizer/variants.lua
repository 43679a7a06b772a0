local tide = require "tide"
local randn, both_ways = ...

for _, dtype in ipairs {
  "bf16", "f64"
}
do
  local x = randn({4096, 384}, dtype)
  both_ways(x)
  for _, rule in ipairs {
    "AdamW", "SGD", dtype == "bf16" and "Muon" or nil
  }
do tide.optim[rule]{x} : step() end tide.optim.SGD{x} : zero_grad() end
