-- From a step's logits to its ids. What that needs of each request stays on the device, in the row of its slot.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local slots = require "tide.engine.slots"
local tide = require "tide"

local kernels = tide.kernels

---@class tide.Sampler
---@field device tide.Device
---@field vocab integer
---@field newest tide.Tensor i64 [slots,1]: the id that the next step takes
---@field wanted tide.Tensor i32 [slots]: 1 if the slot has a request, and otherwise 0
---@field streams tide.Tensor i64 [slots,3]
---@field banned tide.Tensor bool [vocab]
---@field yes tide.Tensor true
---@field seen? tide.Tensor bool [slots,vocab], once a call has had a repetition penalty
---@field options tide.GenerateOptions of the call
local Sampler = {}
Sampler.__index = Sampler

---Empties the slots for a new call.
---@param options tide.GenerateOptions checked
---@return table # all that a step's graph depends on
function Sampler:start(options)
  local greedy, penalty = options.temperature == 0, options.repetition_penalty ~= 1 and options.repetition_penalty
  self.options = options
  self.wanted:zero_()
  if penalty and not self.seen then
    self.seen = tide.zeros({#self.wanted, self.vocab}, {dtype = "bool", device = self.device})
  end
  if options.banned[1] then
    slots.put(self.banned:zero_(), tide.tensor(options.banned, {dtype = "i64", device = self.device}), 1)
  end
  return {
    -- Unlike argmax, a draw among one class reports NaN logits.
    sampling = greedy and {top_k = 1}
      or {temperature = options.temperature, top_k = options.top_k, top_p = options.top_p, min_p = options.min_p},
    penalty = penalty, bans = options.banned[1] ~= nil, scores = options.details, hooked = options.on_logits ~= nil,
  }
end

---@return tide.Tensor[] # those with a row for each slot
function Sampler:by_slot()
  return {self.newest, self.wanted, self.streams, self.seen}
end

---@param requests tide.Request[]
function Sampler:join(requests)
  local rows, newest, streams, seen = slots.of(requests, self.device), {}, {}, {}
  for i, request in ipairs(requests) do
    newest[i], streams[i] = {request.prompt[#request.prompt]}, request.stream
    for _, id in ipairs(self.options.repetition_penalty ~= 1 and request.prompt or {}) do
      seen[#seen + 1] = (request.slot - 1) * self.vocab + id
    end
  end
  slots.put(self.newest, rows, newest)
  slots.put(self.streams, rows, streams)
  slots.put(self.wanted, rows, 1)
  if seen[1] then
    slots.put(self.seen, rows, 0)
    slots.put(self.seen:flatten(), tide.tensor(seen, {dtype = "i64", device = self.device}), 1)
  end
end

---@param requests tide.Request[]
function Sampler:leave(requests)
  slots.put(self.wanted, slots.of(requests, self.device), 0)
end

---@param logits tide.Tensor [rows,vocab]
---@param requests tide.Request[]
---@param hook function
---@return tide.Tensor # a copy, as the hook leaves it
local function hooked(logits, requests, hook)
  logits = logits:clone()
  for _, request in ipairs(requests) do
    local own = logits[request.slot]
    local given = hook(request.row, own, request.ids)
    if given then
      local fits = tide.is_tensor(given) and given:rank() == 1 and #given == #own
      check.that(fits, "generate", "what on_logits returns", ("nil, or a tensor of [%d]"):format(#own), given)
      own:copy_(given)
    end
  end
  return logits
end

---Draws for the first slots, and leaves the ids in `newest`.
---@param raw tide.Tensor [rows,vocab], the model's logits
---@param settings table
---@param requests? tide.Request[] those in the slots, if there is a hook
---@return tide.Tensor ids [rows]
---@return tide.Tensor? log_probs
function Sampler:draw(raw, settings, requests)
  local rows, logits = #raw, requests and hooked(raw, requests, self.options.on_logits) or raw
  local newest, penalty = self.newest:narrow(1, 1, rows), settings.penalty
  if penalty then
    local seen, wide = self.seen:narrow(1, 1, rows), logits:to(dtypes.accumulator[logits:dtype()])
    kernels.scatter(seen, 2, newest, self.yes)
    logits = seen:where(wide:gt(0):where(wide / penalty, wide * penalty), wide)
  end
  logits = settings.bans and logits:masked_fill(self.banned, -math.huge) or logits
  local ids = kernels.sample_streams(logits, self.streams:narrow(1, 1, rows), self.wanted:narrow(1, 1, rows),
    settings.sampling)
  newest:copy_(ids:unsqueeze(2))
  return ids, settings.scores and 0 - tide.cross_entropy(raw, ids, {reduction = "none"}) or nil
end

---@param count integer of slots
---@param vocab integer
---@param device tide.Device
---@return tide.Sampler
return function(count, vocab, device)
  local ids, flags = {dtype = "i64", device = device}, {dtype = "bool", device = device}
  return setmetatable({
    device = device, vocab = vocab, newest = tide.zeros({count, 1}, ids), streams = tide.zeros({count, 3}, ids),
    wanted = tide.zeros({count}, {dtype = "i32", device = device}), banned = tide.zeros({vocab}, flags),
    yes = tide.ones({}, flags),
  }, Sampler)
end
