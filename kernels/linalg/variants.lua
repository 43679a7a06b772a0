local tide = require "tide"
local randn = ...

tide.solve(randn({3, 4, 4}, "f32"), randn({3, 4, 2}, "f32"))
tide.eigh(randn({4, 4}, "f64"):detach())
