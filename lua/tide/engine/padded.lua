-- Runs a model through its own `new_cache`, which is all that a user's model need have. No row of that cache can be
-- started again, so requests go in waves: a new cache, one padded batch of prompts, and steps until all have ended.
-- That also shows a hook the plain batches that it expects.
local new_sampler = require "tide.engine.sampler"
local sizes = require "tide.engine.sizes"
local tide = require "tide"

---@class tide.PaddedRunner: tide.Runner
---@field model tide.Module
---@field captures boolean false if the model has Lua that must run at every step
---@field left integer how many of the wave's requests have not ended
---@field next_step? fun(settings: table): tide.Tensor, tide.Tensor?
local Padded = {}
Padded.__index = Padded

function Padded:reserve()
  return self.left == 0
end

---@param requests tide.Request[]
function Padded:join(requests)
  local model, sampler, batch, rows, lengths, longest, capacity = self.model, self.sampler, #requests, {}, {}, 0, 0
  for row, request in ipairs(requests) do
    rows[row], lengths[row] = {}, #request.prompt
    longest, capacity = math.max(longest, lengths[row]), math.max(capacity, lengths[row] + request.limit)
  end
  for row, request in ipairs(requests) do
    for i = 1, longest do
      rows[row][i] = request.prompt[i] or 0
    end
  end
  local cache = model:new_cache {batch = batch, capacity = capacity}
  ---@param settings table
  ---@param ids tide.Tensor
  ---@param counts tide.Tensor
  ---@return tide.Tensor
  ---@return tide.Tensor?
  local function feed(settings, ids, counts)
    local logits = model(ids, {cache = cache, lengths = batch > 1 and counts or nil, last_only = true}):squeeze(2)
    if settings.hooked then
      return logits
    end
    return sampler:draw(logits, settings)
  end
  self.left, self.next_step = batch, function(settings)
    local function step()
      return feed(settings, sampler.newest:narrow(1, 1, batch), sampler.wanted:narrow(1, 1, batch))
    end
    local run = self.captures and tide.capture(step) or step
    function self.next_step() return run() end
    return feed(settings, tide.tensor(rows, {dtype = "i64", device = sampler.device}),
      tide.tensor(lengths, {dtype = "i32", device = sampler.device}))
  end
end

---@param requests tide.Request[]
function Padded:leave(requests)
  self.left = self.left - #requests
  self.next_step = self.left > 0 and self.next_step or nil
end

---@param _ tide.Request[]
---@param settings table
---@return tide.Tensor
---@return tide.Tensor?
function Padded:step(_, settings)
  return self.next_step(settings)
end

---@param model tide.Module
---@param slots integer
---@param device tide.Device
---@param captures boolean
---@return tide.PaddedRunner
return function(model, slots, device, captures)
  return setmetatable({
    model = model, slots = slots, captures = captures, replays = sizes.replays(device), left = 0,
    sampler = new_sampler(slots, model.config.vocab, device),
  }, Padded)
end
