-- The two reasons to stop early: a signal, and a loss that is no longer finite.
local check = require "tide.check"
local native = require "tide.native"
local tide = require "tide"
local util = require "tide.util"

---@class tide.train
local train = {}

---@return boolean # whether any rank has been
local function signalled()
  return tide.dist.all_reduce(native.was_signalled() and 1 or 0) > 0
end

---Calls `fn(signalled)`. Until it ends, Ctrl-C, SIGTERM and SIGUSR1 only make `signalled()` true. Another Ctrl-C, a
---second or more later, ends the process. Of many ranks, all call `signalled` together, and learn of a signal to any.
---
---A signal that `fn` never learnt of takes effect when it ends. After one that it did, the script may clean up, but is
---ended at its next `signalled()`, so a sweep of runs stops. A signal that the script sends itself stops one run only.
---@param fn fun(signalled: fun(): boolean): ...: any
---@return any ... fn's results
function train.holding_signals(fn)
  check.callable("holding_signals", "fn", fn)
  native.hold_signals()
  return util.finally(native.release_signals, pcall(fn, tide.dist.size() > 1 and signalled or native.was_signalled))
end

---Raises an error that names the first step whose loss is NaN or infinite. It waits for the GPU once, so a loop keeps
---its losses and checks them every few steps, and before it saves.
---@param losses tide.Tensor[] of consecutive steps
---@param last_step integer that of the last loss
function train.check_losses(losses, last_step)
  check.that(type(losses) == "table", "check_losses", "losses", "a list of tensors", losses)
  check.integer("check_losses", "last_step", last_step, #losses)
  for _, loss in ipairs(losses) do
    local fits = tide.is_tensor(loss) and loss:rank() == 0 and loss:dtype() ~= "bool"
    check.that(fits, "check_losses", "each loss", "a tensor of one number, with no dimensions", loss)
  end
  for i, loss in ipairs(losses[1] and tide.stack(losses):totable() or {}) do
    if loss * 0 ~= 0 then
      check.fail("train: the loss is %s at step %d, so nothing more is saved; try a lower learning rate",
        loss ~= loss and "NaN" or "infinite", last_step - #losses + i)
    end
  end
end

return train
