-- Learning-rate schedules.
local check = require "tide.check"

---@class tide.ScheduleOptions
---@field lr number the peak; required
---@field steps integer where the decay ends; required
---@field warmup? integer by default 0
---@field steady? integer steps at the peak, between the warm-up and the decay; by default 0
---@field final_lr? number by default 0
---@field decay? "cosine"|"linear"|"sqrt"|"constant" by default "cosine"; "sqrt" falls as 1 - sqrt(t)

local schedule_options = check.options "tide.ScheduleOptions"

---From the share of the decay that has passed to the share of the fall that is left.
---@type table<string, fun(passed: number): number>
local decays = {
  cosine = function(passed)
    return (1 + math.cos(math.pi * passed)) / 2
  end,
  linear = function(passed)
    return 1 - passed
  end,
  sqrt = function(passed)
    return 1 - math.sqrt(passed)
  end,
  constant = function()
    return 1
  end,
}

---A rate that rises linearly to `lr` over `warmup` steps, holds for `steady` more, then falls to `final_lr` at step
---`steps` and stays there. Every step up to `steps` learns: where the fall ends at 0, the last one keeps the rate of
---the step before it.
---@param options tide.ScheduleOptions
---@return fun(step: integer): number # the rate for a step, counted from 1
local function schedule(options)
  options = schedule_options("schedule", options)
  local lr = check.number("schedule", "lr", options.lr, 0)
  local final = check.number("schedule", "final_lr", options.final_lr or 0, 0)
  local steps = check.integer("schedule", "steps", options.steps, 1)
  local warmup = check.integer("schedule", "warmup", options.warmup or 0, 0)
  local steady = check.integer("schedule", "steady", options.steady or 0, 0)
  check.that(steady <= math.max(steps - warmup, 0), "schedule", "steady", "at most steps - warmup", steady)
  local left = check.choice("schedule", "decay", options.decay or "cosine", decays)
  return function(step)
    if check.number("schedule", "step", step, 0) < warmup then
      return lr * step / warmup
    end
    local fallen = math.max(step - warmup - steady - (step == steps and final == 0 and 1 or 0), 0)
    return final + (lr - final) * left(math.min(fallen / math.max(steps - warmup - steady, 1), 1))
  end
end

return schedule
