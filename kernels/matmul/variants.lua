local tide = require "tide"
local randn = ...

for _, inputs in ipairs {512, 8192} do
  tide.linear(randn({inputs == 512 and 2 or 1, inputs}, "bf16"), randn({64, inputs}, "bf16"))
end
