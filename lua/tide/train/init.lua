-- The pieces of a training loop, and `run`, a loop built of them.
---@class tide.train
local train = {}

for _, part in ipairs {"checkpoint", "lock", "metrics", "run", "step", "stopping"} do
  for name, fn in pairs(require("tide.train." .. part)) do
    train[name] = fn
  end
end

return train
