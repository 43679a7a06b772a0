local tide = require "tide"
local randn = ...

for _, size in ipairs {8, 3} do
  local x = randn({1, 4, 1, size}, "f32")
  tide.linear_attention(x, x, x, {lengths = tide.ones({1}, {dtype = "i32"})})
end
