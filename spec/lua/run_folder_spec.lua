local support = require "spec.support"
local tide = require "tide"
local training = require "spec.fixtures.training"
local util = require "tide.util"

local train, in_folder, listing = tide.train, training.in_folder, training.listing

local function options_with(folder, changes)
  return util.merged(training.options(folder, "out"), changes)
end

local function step_in(folder, name)
  local options = training.options(folder, "out")
  local parts = {model = options.model, optimizer = options.optimizer, loader = options.loader}
  return train.load(("%s/%s.safetensors"):format(options.out, name), parts)
end

-- Options whose validation loss at step i is losses[i].
local function scripted(folder, losses, changes)
  local options, step = options_with(folder, changes), 0
  local loss, _, targets = train.language_loss(options.model), options.validation:peek(1)
  options.validate_every, options.validation_batches, options.keep_best = 1, 1, true
  function options.schedule(now)
    step = now
    return 0.01
  end
  function options.loss(batch)
    return options.model.training and loss(batch) or tide.tensor(assert(losses[step], "a crash") * targets)
  end
  return options
end

describe("a run's folder", function()
  support.on_cpu("is refused to a second run, under any name, until the first ends", in_folder(function(folder)
    local code = "tide.train.run(require('spec.fixtures.training').options('%s', 'out'))"
    local function second_runs()
      collectgarbage()
      local before = training.outcome(folder .. "/out")
      local output, status = support.shell(('$TIDE --device cpu -e "%s"'):format(code:format(folder)))
      assert.same({1, "in use by another run"}, {status, output:match "in use by another run"})
      support.fails(function() train.run(training.options(folder, "out/../out/")) end, "in use by another run")
      assert.same(before, training.outcome(folder .. "/out"))
      error("the first run's end")
    end
    local first = training.at_step(training.options(folder, "out"), 7, second_runs)
    support.fails(function() train.run(first) end, "the first run's end")
    train.run(training.options(folder, "out"))
    assert.same({12, "checkpoint metrics.jsonl"}, {step_in(folder, "checkpoint"), listing(folder .. "/out")})
  end))

  support.on_cpu("is free after a kill, though a child lives on", in_folder(function(folder)
    local code = "tide.train.lock('%s'); os.execute('sleep 3 >/dev/null 2>&1 &'); "
      .. "require('spec.fixtures.training').send(9)()"
    support.shell(('$TIDE --device cpu -e "%s"'):format(code:format(folder)))
    assert.equal(".lock ids.bin", listing(folder))
    local unlock = train.lock(folder)
    unlock()
    local second = train.lock(folder)
    unlock() -- is spent, and leaves the second alone
    support.fails(function() train.lock(folder) end, "in use")
    second()
    support.fails(function() train.lock(folder .. "/absent/file", {file = true}) end, "cannot write", "No such file")
  end))

  support.on_both("keeps the last checkpoints, and removes only its own", in_folder(function(folder)
    local out = folder .. "/out"
    train.run(options_with(folder, {steps = 1}))
    support.shell(("cd %s; cp checkpoint.safetensors checkpoint-1.safetensors"):format(out))
    train.run(options_with(folder, {steps = 5, save_every = 1, keep = 3}))
    assert.equal("checkpoint-1 checkpoint-3 checkpoint-4 checkpoint-5 checkpoint metrics.jsonl", listing(out))
    train.run(options_with(folder, {steps = 6}))
    train.run(options_with(folder, {steps = 8, keep = 2}))
    assert.equal("checkpoint-1 checkpoint-5 checkpoint-8 checkpoint metrics.jsonl", listing(out))
    local finished = training.outcome(out).values
    support.shell(("cd %s; cp checkpoint-5.safetensors checkpoint.safetensors"):format(out))
    assert.same({5, 8}, {step_in(folder, "checkpoint"), (step_in(folder, "checkpoint-8"))})
    train.run(options_with(folder, {steps = 8, keep = 2}))
    assert.same(finished, training.outcome(out).values)
  end))

  support.on_cpu("keeps the best checkpoint, and remembers it after a resume", in_folder(function(folder)
    local function best()
      local step, notes = step_in(folder, "best")
      return {step, notes.validation_loss}
    end
    train.run(scripted(folder, {5, 3, 4, 3}, {steps = 4}))
    assert.same({2, 3}, best())
    support.fails(function() train.run(scripted(folder, {[5] = 4, [6] = 2})) end, "a crash")
    assert.same({{6, 2}, 4}, {best(), (step_in(folder, "checkpoint"))})
    train.run(scripted(folder, {[5] = 2.5, [6] = 2.5}, {steps = 6}))
    assert.same({6, 2}, best())
    os.remove(folder .. "/out/checkpoint.safetensors") -- to start afresh
    train.run(scripted(folder, {9}, {steps = 1}))
    assert.same({1, 9}, best())
  end))

  support.on_cpu("resumes from a checkpoint with no checksum", in_folder(function(folder)
    train.run(options_with(folder, {steps = 4}))
    local path = folder .. "/out/checkpoint.safetensors"
    local tensors, metadata = tide.load(path, {return_metadata = true})
    metadata.checksum = nil
    tide.save(path, tensors, {metadata = metadata})
    train.run(options_with(folder, {keep = 1, keep_best = true}))
    assert.equal("best checkpoint-12 checkpoint metrics.jsonl", listing(folder .. "/out"))
    train.run(training.options(folder, "whole"))
    assert.same(training.outcome(folder .. "/whole").values, training.outcome(folder .. "/out").values)
  end))

  support.on_cpu("leaves alone the run that its links lead to", in_folder(function(folder)
    train.run(options_with(folder, {steps = 4, out = folder .. "/trunk"}))
    local before = training.outcome(folder .. "/trunk")
    support.shell(("cd %s; mkdir out; ln -s ../trunk/checkpoint.safetensors ../trunk/metrics.jsonl out"):format(folder))
    train.run(training.options(folder, "out"))
    assert.same(before, training.outcome(folder .. "/trunk"))
    assert.same({12, 6}, {step_in(folder, "checkpoint"), #training.metrics(folder .. "/out")})
    assert.equal("checkpoint metrics.jsonl", listing(folder .. "/out"))
  end))

  support.on_cpu("is not made for bad options", in_folder(function(folder)
    support.fails(function() train.run(options_with(folder, {keep = 0})) end, "run: keep must be")
    local options = options_with(folder, {keep_best = true})
    options.validation = nil
    support.fails(function() train.run(options) end, "validation must be a loader, for keep_best")
    assert.equal("ids.bin", listing(folder))
  end))
end)
