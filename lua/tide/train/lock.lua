-- Keeps two runs from writing to one place.
local check = require "tide.check"
local files = require "tide.files"
local native = require "tide.native"
local tide = require "tide"

---@class tide.train
local train = {}

local lock_options = check.options "train.lock"
local held = {} -- so that the collector unlocks none

---Claims a run's folder, which is made if need be, and raises an error if another run has it. The lock ends with the
---process, however that ends. Of many ranks, all call it.
---Example:
---    local unlock = tide.train.lock "run"
---    assert(not pcall(tide.train.lock, "run"))
---    unlock()
---@param out string
---@param options? {file: boolean?} whether `out` is one file instead
---@return fun() unlock ends it sooner
function train.lock(out, options)
  files.check_path("lock", out)
  local is_file = lock_options("lock", options).file
  if not is_file then
    files.make_folder("train", out)
  end
  local lock, reason
  if tide.dist.rank() == 0 and not files.discards then
    lock, reason = native.lock_file(out .. (is_file and ".lock" or "/.lock"))
  end
  if reason then
    check.fail("train: cannot write %s: %s", out, reason)
  elseif tide.dist.broadcast(lock == false and 1 or 0) == 1 then
    check.fail("train: %s is in use by another run; wait for that to end, or choose another out", out)
  end
  local function unlock()
    if held[unlock] then
      native.unlock_file(held[unlock])
      held[unlock] = nil
    end
  end
  held[unlock] = lock
  return unlock
end

return train
