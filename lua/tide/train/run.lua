-- A whole training run, built of the other pieces of tide.train and meant to be copied.
local check = require "tide.check"
local Folder = require "tide.train.folder"
local tide = require "tide"
local util = require "tide.util"

---@class tide.train
local train = {}

---@class tide.RunOptions
---@field model tide.Module
---@field optimizer tide.Optimizer
---@field loader tide.Loader or any object with `next`, `state` and `load_state`
---@field steps integer the step to end at
---@field out string the folder of checkpoint.safetensors and metrics.jsonl
---@field loss? tide.Loss by default `tide.train.language_loss(model)`
---@field capture? boolean false runs every step op by op, so that the loss may read values
---@field schedule? fun(step: integer): number by default the optimiser's rate stays
---@field accumulate? integer batches in a step; by default 1
---@field validation? tide.Loader its next batches are measured every time, and it is left where it was
---@field validation_batches? integer at most, as no window counts twice; by default 20
---@field log_every? integer steps; by default 10
---@field validate_every? integer steps; by default 250
---@field save_every? integer steps; by default 1000
---@field keep? integer also keeps that many of the last checkpoints, as checkpoint-STEP.safetensors
---@field keep_best? boolean also keeps the one with the lowest validation loss, as best.safetensors
---@field locked? boolean the caller already holds `tide.train.lock(out)`
---@field skip_frozen? boolean leaves frozen parameters out of the checkpoint
---@field shard? boolean deals the optimiser's state out among the ranks
---@field quiet? boolean prints nothing

local COUNTS = {accumulate = 1, validation_batches = 20, log_every = 10, validate_every = 250, save_every = 1000}
local read_options = check.options "tide.RunOptions"

---@param options any
---@return table # a copy, with the defaults filled in
local function with_defaults(options)
  local run = util.merged(read_options("run", options))
  for key, default in pairs(COUNTS) do
    run[key] = check.integer("run", key, run[key] or default, 1)
  end
  check.integer("run", "steps", run.steps, 1)
  check.integer("run", "keep", run.keep or 1, 1)
  check.that(run.validation or not run.keep_best, "run", "validation", "a loader, for keep_best", run.validation)
  check.that(run.out and run.out:find("^%Z+$"), "run", "out", "a folder's name", run.out)
  check.that(run.model and run.model.named_modules, "run", "model", "a module", run.model)
  for name, loader in pairs {loader = run.loader or {}, validation = run.validation} do
    check.that(loader.next and loader.state and loader.load_state, "run", name, "a loader", run[name])
  end
  run.loss = run.loss or tide.train.language_loss(run.model)
  return run
end

---@param loader tide.Loader|table
---@param count integer
---@return table[] batches the next ones, without moving it
---@return integer targets
local function peek(loader, count)
  if loader.peek and (loader.windows or loader.examples) then -- one of tide's, which knows where its data ends
    return loader:peek(count)
  end
  local position = loader:state()
  local batches, targets = tide.train.take(loader, count)
  loader:load_state(position)
  return batches, targets
end

---@param run table
---@param step integer
---@param batches table[]
---@param targets integer
---@return number # the loss of the weights as they are after that step
local function finite_loss(run, step, batches, targets)
  local loss = tide.train.evaluate(run.model, run.loss, batches, targets)
  if loss * 0 ~= 0 then
    check.fail("train: the loss is %s after step %d, so nothing more is saved; try a lower learning rate",
      loss ~= loss and "NaN" or "infinite", step)
  end
  return loss
end

---@param run table
---@param folder tide.RunFolder
---@param done integer steps
---@param signalled fun(): boolean
local function loop(run, folder, done, signalled)
  local step_on, totals = tide.train.stepper(run.optimizer, run.loss, {capture = run.capture}), folder.notes
  local held_out = run.validation and {peek(run.validation, run.validation_batches)}
  local log = folder:metrics(done)
  local progress = not run.quiet and tide.Progress(run.steps, {done = done})
  local losses, since, tokens_before = {}, tide.clock(), totals.tokens
  for step = done + 1, run.steps do
    if run.schedule then
      run.optimizer:set_lr(run.schedule(step))
    end
    local batches, targets = tide.train.take(run.loader, run.accumulate)
    local loss, figures = step_on(batches, targets)
    local all_targets = tide.dist.all_reduce(targets)
    losses[#losses + 1], totals.tokens = loss, totals.tokens + all_targets
    if progress and progress:due(step) then
      progress:show(step, function(rate)
        local tokens = rate * all_targets
        local speed = tokens < 1e3 and ("%.0f"):format(tokens) or ("%.1fk"):format(tokens / 1e3)
        return ("loss %.3f  %s tokens/s"):format(loss:item(), speed)
      end)
    end

    local last, stopping = step == run.steps, signalled()
    local validating = held_out and (last or step % run.validate_every == 0)
    local logging = last or validating or step % run.log_every == 0
    local saving = last or stopping or step % run.save_every == 0
    if logging or saving then
      tide.train.check_losses(losses, step) -- the GPU catches up here
      local seconds = tide.clock() - since
      totals.seconds = totals.seconds + seconds
      local record = {
        step = step, loss = loss:item(), lr = run.optimizer.lr, grad_norm = run.optimizer:grad_norm():item(),
        skipped_steps = run.optimizer:skipped_steps(), tokens = totals.tokens, seconds = totals.seconds,
        tokens_per_second = (totals.tokens - tokens_before) / seconds,
        validation_loss = validating and finite_loss(run, step, unpack(held_out)) or nil,
      }
      if logging then
        for name, value in pairs(figures or {}) do
          local taken = record[name] ~= nil or name == "version" or name == "validation_loss"
          if tide.is_tensor(value) then
            value = value:totable()
          end
          record[taken and "extra." .. name or name] = value
        end
        log(record)
      end
      if progress and validating then
        progress:print(("step %d: loss %.4f, validation loss %.4f"):format(step, record.loss, record.validation_loss))
      end
      if validating then -- before the latest, or a kill between the two would lose it
        folder:save_if_best(step, record.validation_loss)
      end
      if saving then
        finite_loss(run, step, {batches[1]}, 1) -- the step's own loss came before its update
        folder:save(step)
      end
      if stopping or saving and signalled() then
        if progress then
          progress:print(("Saved step %d in %s"):format(step, folder.latest))
        end
        tide.dist.barrier() -- the first rank to raise ends the others
        error(("interrupted after step %d; run it again to go on"):format(step), 0)
      end
      losses, since, tokens_before = {}, tide.clock(), totals.tokens
    end
  end
end

---@param run table
local function resume_and_train(run)
  if not run.model.training then -- as a loaded one is; parts that are in eval mode by themselves stay so
    run.model:train()
  end
  if tide.dist.size() > 1 then
    local state = run.model:state()
    for _, name in ipairs(check.sorted_keys(state)) do -- with the buffers, which the optimiser does not have
      tide.dist.broadcast(state[name])
    end
    run.optimizer:distribute {shard = run.shard}
  end
  local folder = Folder.new(run)
  local done = folder:resume()
  if done and not run.quiet then
    tide.dist.print(("Resuming after step %d of %d, from %s"):format(done, run.steps, folder.latest))
  end
  tide.train.holding_signals(function(signalled)
    loop(run, folder, done or 0, signalled)
  end)
end

---Trains up to step `steps`, going on from the checkpoint in `out` if there is one. It logs, validates and saves at
---the intervals given, and after the last step. Ctrl-C ends the step, saves, and raises "interrupted". A loss that is
---not finite raises an error, and leaves the last checkpoint as it was. It refuses an `out` that another run is
---using. Under mpirun the ranks train one model.
---Example:
---    tide.data.write_tokens("ids.bin", tide.arange(1000) % 16)
---    local model = tide.models.GPT {vocab = 16, context = 8, layers = 1, heads = 1, width = 16}
---    tide.train.run {
---      model = model, optimizer = tide.optim.AdamW(model:parameters()), steps = 20, out = "run",
---      loader = tide.data.loader(tide.data.tokens "ids.bin", {batch = 4, length = 8}),
---    }
---@param options tide.RunOptions
function train.run(options)
  local run = with_defaults(options)
  local unlock = run.locked and function() end or tide.train.lock(run.out)
  util.finally(unlock, pcall(resume_and_train, run))
end

return train
