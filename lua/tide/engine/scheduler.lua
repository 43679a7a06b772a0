-- The loop under tide.generate. At every step, requests that have ended leave their slots, waiting ones join in order
-- while there is room, and each that has a slot draws a token.
--
-- A request sets aside all the room that it may need when it joins, so none is ever put back. On a GPU a step's ids
-- are read only once the next step is queued, so a request that draws an end token takes part in one more.
local native = require "tide.native"

---@class tide.Request
---@field row integer its place among the results
---@field number integer that of its prompt
---@field prompt integer[]
---@field limit integer the most tokens that it may draw
---@field at_limit string the reason that it gives if it draws them all
---@field stream integer[] its seed, count and number, for the draws
---@field ids integer[] those that have been read
---@field drawn integer how many steps it has taken part in
---@field details tide.GenerateDetails
---@field slot? integer from 1
---@field pages? tide.Page[]
---@field twin? tide.Request one with the same prompt, which is fed in its place
---@field cached? integer how many tokens of its prompt are in the cache
---@field text? fun(id: integer?): string decodes its ids

---What runs a model for the requests in some slots.
---@class tide.Runner
---@field sampler tide.Sampler
---@field slots integer how many the call may use
---@field replays boolean whether it runs as on a GPU
---@field reserve fun(self: any, request: tide.Request): boolean sets room aside, if there is enough
---@field join fun(self: any, requests: tide.Request[])
---@field leave fun(self: any, requests: tide.Request[])
---@field step fun(self: any, running: tide.Request[], settings: table): tide.Tensor, tide.Tensor? may change their
---  slots. It gives what the sampler drew, or with `settings.hooked` the logits

---@param x tide.Tensor
---@param milestone? integer
---@return table
local function read(x, milestone)
  return milestone and native.totable_at(x, milestone) or x:totable()
end

---Queues a step.
---@param runner tide.Runner
---@param running tide.Request[]
---@param settings table
---@param take fun(request: tide.Request, id: integer, log_prob: number?)
---@return fun() # waits for it, and hands out its ids
local function launch(runner, running, settings, take)
  local ids, log_probs = runner:step(running, settings)
  if settings.hooked then
    ids, log_probs = runner.sampler:draw(ids, settings, running)
  end
  local milestone, slots = ids:device() == "cuda" and native.milestone() or nil, {}
  for i, request in ipairs(running) do
    slots[i], request.drawn = request.slot, request.drawn + 1
  end
  return function()
    local drawn, scores = read(ids, milestone), log_probs and read(log_probs, milestone) or {}
    for i, request in ipairs(running) do
      if not request.details.reason then
        take(request, drawn[slots[i]], scores[slots[i]])
      end
    end
  end
end

---@param runner tide.Runner
---@param running tide.Request[]
---@return tide.Request[] # those that stay
local function dismiss(runner, running)
  local staying, leaving = {}, {}
  for _, request in ipairs(running) do
    table.insert((request.details.reason or request.drawn == request.limit) and leaving or staying, request)
  end
  if leaving[1] then
    runner.sampler:leave(leaving)
    runner:leave(leaving)
  end
  return staying
end

---Moves requests from `waiting` to the lowest free slots.
---@param runner tide.Runner
---@param running tide.Request[]
---@param waiting tide.Request[] the first is last
local function admit(runner, running, waiting)
  local joining, used, slot = {}, {}, 0
  for _, request in ipairs(waiting[1] and running or joining) do
    used[request.slot] = true
  end
  while waiting[1] and #running < runner.slots and runner:reserve(waiting[#waiting]) do
    repeat
      slot = slot + 1
    until not used[slot]
    local request = table.remove(waiting)
    request.slot, running[#running + 1], joining[#joining + 1] = slot, request, request
  end
  if joining[1] then
    runner.sampler:join(joining)
    runner:join(joining)
  end
end

---@param runner tide.Runner any one request fits in it alone
---@param requests tide.Request[]
---@param settings table from the sampler's `start`
---@param take fun(request: tide.Request, id: integer, log_prob: number?) sets `details.reason` to end the request
return function(runner, requests, settings, take)
  local waiting, running, unread = {}, {}, nil
  for i, request in ipairs(requests) do
    waiting[#requests + 1 - i] = request
  end
  local runs_ahead = runner.replays and not settings.hooked -- a hook is shown the ids so far
  repeat
    running = dismiss(runner, running)
    admit(runner, running, waiting)
    local queued = running[1] and launch(runner, running, settings, take)
    local due = not runs_ahead and queued or unread
    if due then
      due()
    end
    unread = runs_ahead and queued
  until not queued
end
