-- A progress bar on standard error: redrawn in place on a terminal, and a line now and then in a log. Of many ranks,
-- only rank 0 shows it.
local check = require "tide.check"
local native = require "tide.native"

---A progress bar on standard error, for `total` steps of which `done` are behind. When `due`, call `show`.
---@class tide.Progress
---@field package total integer
---@field package live boolean whether it is on a terminal
---@field package hidden boolean
---@field package first_step integer
---@field package shown_at number
---@field package shown_step integer
---@field package rate? number steps a second
---@overload fun(total: integer, options?: tide.ProgressOptions): tide.Progress
local Progress = {}
Progress.__index = Progress

local BAR_WIDTH, SECONDS_ON_TERMINAL, SECONDS_IN_LOG = 20, 0.2, 5
local CLEAR_LINE = "\r\27[K"
---@class tide.ProgressOptions
---@field done? integer the steps that an earlier run took

local read_options = check.options "tide.ProgressOptions"

---Reading a loss waits for the GPU, so a loop asks this first.
---@param step integer
---@return boolean # whether it is time to call `show`
function Progress:due(step)
  local interval = self.live and SECONDS_ON_TERMINAL or SECONDS_IN_LOG
  local due = step == self.first_step or step == self.total or native.clock() - self.shown_at >= interval
  return due and not self.hidden
end

---Waits for the GPU, and draws the bar.
---@param step integer the steps that are done
---@param describe fun(steps_per_second: number): string the text after the bar
function Progress:show(step, describe)
  check.number("show", "step", step, 0, 2 ^ 53)
  check.callable("show", "describe", describe)
  if self.hidden then
    return
  end
  native.synchronize()
  local now = native.clock()
  local rate = (step - self.shown_step) / (now - self.shown_at)
  self.rate = self.shown_step > self.first_step and (self.rate + rate) / 2 or rate -- the first step also compiles
  self.shown_at, self.shown_step = now, step
  local filled, left = math.floor(BAR_WIDTH * step / self.total), math.ceil((self.total - step) / self.rate)
  local bar = ("#"):rep(math.min(filled, BAR_WIDTH)) .. (" "):rep(math.max(BAR_WIDTH - filled, 0))
  local line = ("[%s] %d/%d  %s"):format(bar, step, self.total, describe(self.rate))
  if step > self.first_step then
    line = line .. ("  %d:%02d left"):format(left / 60, left % 60)
  end
  io.stderr:write(self.live and CLEAR_LINE or "", line, (not self.live or step == self.total) and "\n" or "")
end

---Prints a line to standard output, above the bar.
---@param text string
function Progress:print(text)
  check.that(type(text) == "string" or type(text) == "number", "print", "text", "a string", text)
  if self.hidden then
    return
  end
  io.stderr:write(self.live and CLEAR_LINE or "")
  io.stdout:write(text, "\n")
  io.stdout:flush()
end

check.methods(Progress --[[@as table]], "a progress bar")

return setmetatable(Progress --[[@as table]], {
  __call = function(_, total, options)
    check.integer("Progress", "total", total, 1)
    local done = check.integer("Progress", "done", read_options("Progress", options).done or 0, 0)
    local progress = {
      total = total, live = native.is_terminal(io.stderr), first_step = done + 1, shown_step = done,
      shown_at = native.clock(), hidden = native.launched_as() > 0,
    }
    return setmetatable(progress, Progress --[[@as table]])
  end,
})
