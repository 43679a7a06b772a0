local support = require "spec.support"
local tide = require "tide"
local training = require "spec.fixtures.training"

local train, in_folder = tide.train, training.in_folder
local SIGINT, SIGKILL, SIGTERM = 2, 9, 15

local function saved_step(out)
  return tonumber(training.outcome(out).metadata.step)
end

describe("a loss that returns more", function()
  support.on_both("has those figures averaged over a step's batches, captured or not", function()
    for _, capture in ipairs {true, false} do
      local layer = tide.nn.Linear(2, 1)
      local step = train.stepper(tide.optim.SGD(layer:parameters()), function(batch)
        local figures = {sum = batch.x:sum(), by = {column = batch.x:sum(1)}, size = #batch.x, huge = tide.ones {2000}}
        return layer(batch.x):sum(), figures, not capture and batch.x:max():item() or "unread"
      end, {capture = capture})
      for i = 1, 4 do
        local _, figures = step({{x = tide.full({1, 2}, i)}, {x = tide.full({3, 2}, 3 * i)}}, 4)
        figures.sum, figures["by.column"] = figures.sum:item(), figures["by.column"]:totable()
        assert.same({sum = 10 * i, ["by.column"] = {5 * i, 5 * i}, size = 2, extra2 = capture and "unread" or 2 * i},
          figures)
      end
    end
  end)

  support.on_cpu("has them logged beside the run's own, which they never replace", function()
    local layer, out, calls = tide.nn.Linear(2, 1), support.temporary_folder(), 0
    local loader = {next = function() return {}, 1 end, state = function() return {} end, load_state = function() end}
    for _, steps in ipairs {1, 2} do
      train.run {
        model = layer, optimizer = tide.optim.SGD(layer:parameters()), loader = loader, steps = steps, out = out,
        quiet = true, capture = false, loss = function()
          calls = calls + layer.bias:isfinite():sum():item()
          return layer.bias:sum(), steps == 2 and {step = 7, note = '"a"\n=1', aux = tide.tensor {0.5, 2}} or nil
        end,
      }
    end
    local first, second = support.read_file(out .. "/metrics.jsonl"):match("^(.-)\n(.-)\n$")
    local record = require("tide.native").json_decode(second)
    assert.same({2, 7, '"a"\n=1', {0.5, 2}}, {record.step, record["extra.step"], record.note, record.aux})
    assert.same({nil, 4}, {first:find("extra"), calls})
    assert.matches("loss", tostring(tide.plot(out .. "/metrics.jsonl")))
  end)
end)

describe("train.stepper", function()
  support.on_both("follows the mean over all targets, however the batches share them", function(device)
    local layer, calls = tide.nn.Linear(5, 7):to("f64"), 0
    local step = train.stepper(tide.optim.SGD(layer:parameters(), {lr = 0.5}), function(batch)
      calls = calls + 1
      return train.language_loss(layer)(batch)
    end)
    for round = 1, 5 do
      local x, targets, batches = tide.randn({18, 5}, {dtype = "f64"}), tide.randint(0, 7, {18}), {}
      targets:narrow(1, 1, 6 + round):fill_(-100)
      for i = 1, 3 do
        batches[i] = {ids = x:narrow(1, 6 * i - 5, 6), targets = targets:narrow(1, 6 * i - 5, 6)}
      end
      local mean = tide.cross_entropy(layer(x), targets)
      local expected = layer.weight:detach() - 0.5 * tide.grad(mean, {layer.weight})[1]
      support.near(step(batches, 12 - round), mean, 1e-12)
      support.near(layer.weight, expected, 1e-12)
    end
    assert.equal(device == "cuda" and 2 or 15, calls)
  end)

  support.on_both("adds the routers' loss of a mixture to the mean, but not to a validation", function()
    local model = tide.models.Qwen3Moe {vocab = 16, layers = 2, heads = 2, width = 16, experts = 4, balance = 0.5}
    local batch, router = {ids = tide.randint(0, 16, {2, 6}), targets = tide.randint(0, 16, {2, 6})},
      model.blocks[1].feed_forward.router.weight
    batch.targets:narrow(2, 1, 2):fill_(-100)
    local step = train.stepper(tide.optim.SGD(model:parameters(), {lr = 0.5}), train.language_loss(model))
    for _ = 1, 3 do
      local extra, mean = tide.nn.router_loss(model.loss, model, batch.ids, batch.targets)
      local expected = router:detach() - 0.5 * tide.grad(mean + extra, {router})[1]
      assert.near(mean:item(), train.evaluate(model, train.language_loss(model), {batch}, 8), 1e-3)
      local loss, figures = step({batch}, 8)
      support.near(loss, mean + extra, 1e-3)
      support.near(figures.router_loss, extra, 1e-3)
      support.near(router, expected, 1e-3)
    end
  end)

  support.on_cpu("gives 0 with no targets, and refuses bad arguments", function()
    local layer = tide.nn.Linear(2, 2)
    local optimizer = tide.optim.SGD(layer:parameters())
    local step = train.stepper(optimizer, train.language_loss(layer))
    assert.equal(0, step({{ids = tide.ones {1, 2}, targets = tide.tensor({-100}, {dtype = "i32"})}}, 0):item())
    support.fails(function() step({}, 1) end, "step: batches must be")
    support.fails(function() step {{}} end, "step: targets must be")
    support.fails(function() train.stepper(optimizer, layer)({tide.ones {2}}, 1) end, "the loss must be")
  end)
end)

describe("train.evaluate", function()
  support.on_both("turns dropout off, and leaves the modes and the generator alone", function()
    local model = tide.nn.Sequential(tide.nn.Dropout(0.5), tide.nn.Dropout(0.5):eval())
    local before = tide.default_generator():state()
    local function loss(x)
      return model(x):sum() + 0 * tide.rand {}
    end
    assert.equal(3, train.evaluate(model, loss, {tide.full({6}, 1), tide.full({3}, 7)}, 9))
    support.fails(function() train.evaluate(model, loss, {"text"}, 1) end, "must be a tensor")
    local modes = {model.training}
    for _, module in model:named_modules() do
      modes[#modes + 1] = module.training
    end
    assert.same({{true, true, false}, before}, {modes, tide.default_generator():state()})
  end)
end)

describe("validation", function()
  for _, separator in ipairs {false, 0} do
    local name = "counts each window once" .. (separator and ", packed" or "")
    support.on_both(name, in_folder(function(folder)
      tide.data.write_tokens(folder .. "/three.bin", tide.arange(25) * tide.arange(25) % 11)
      local function loader(batch)
        local options = {batch = batch, length = 8, separator = separator or nil}
        return tide.data.loader(tide.data.tokens(folder .. "/three.bin"), options)
      end
      for _, count in ipairs {2, 1e9} do
        local options = training.options(folder, count)
        options.validation, options.validation_batches, options.steps = loader(2), count, 2
        train.run(options)
        local whole, model = loader(3):next(), options.model:eval()
        local expected = tide.cross_entropy(model(whole.ids, {offsets = whole.offsets}), whole.targets):item()
        assert.near(expected, training.metrics(options.out)[1].validation_loss, 1e-5)
        local captured = tide.capture(train.language_loss(model))
        for _ = 1, 3 do
          assert.near(expected, train.evaluate(model, captured, loader(2):peek(count)), 1e-5)
        end
      end
    end))
  end

  support.on_cpu("takes a loader of the user's own, and leaves it where it was", in_folder(function(folder)
    local options, plain = training.options(folder, "own"), training.options(folder, "").validation
    options.steps, options.validation = 1, {
      next = function() return plain:next() end, state = function() return plain:state() end,
      load_state = function(_, state) plain:load_state(state) end,
    }
    train.run(options)
    local expected = train.evaluate(options.model, train.language_loss(options.model), train.take(plain, 2))
    assert.equal(expected, training.metrics(options.out)[1].validation_loss)
  end))
end)

describe("train.metrics", function()
  support.on_cpu("drops later steps and a torn line, however the file was saved", function()
    for _, text in ipairs {
      '{"step":1}\n{"step":2}\n{"step":3}\n{"ste', '\239\187\191{"step":1}\r\n\r\n{"step":2}',
      '{"step":1}\n{"step":2}\n{',
    } do
      local path = support.temporary_file(text)
      train.metrics(path, 2) {step = 3, loss = 0 / 0}
      assert.equal('{"step":1}\n{"step":2}\n{"loss":null,"step":3,"version":1}\n', support.read_file(path))
    end
  end)
end)

describe("train.run", function()
  for _, choices in ipairs {{rule = "AdamW"}, {rule = "Muon"}, {dtype = "bf16"}, {rule = "Muon", dtype = "bf16"}} do
    local name = ("resumes bit for bit with %s in %s"):format(choices.rule or "AdamW", choices.dtype or "f32")
    support.on_both(name, in_folder(function(folder)
      train.run(training.options(folder, "whole", choices))
      local function run_until(step, action, message)
        choices.seed = step > 3 and step or nil -- only the first run's seed may matter
        local options = training.at_step(training.options(folder, "parts", choices), step, action)
        support.fails(function() train.run(options) end, message)
        return saved_step(options.out)
      end
      assert.equal(3, run_until(3, training.send(SIGINT), "interrupted after step 3"))
      assert.equal(4, run_until(8, function() error("a crash") end, "a crash"))
      assert.equal(9, run_until(9, training.send(SIGTERM), "interrupted after step 9"))
      train.run(training.options(folder, "parts", choices))
      choices.seed = nil
      assert.same(training.outcome(folder .. "/whole"), training.outcome(folder .. "/parts"))
    end))
  end

  support.on_both("learns, logs, and does nothing more once it is done", in_folder(function(folder)
    local options = training.options(folder, "new/out")
    local _, targets = train.take(training.options(folder, "").loader, 24)
    options.model:eval() -- as a loaded one is
    train.run(options)
    assert.is_true(options.model.training)
    local records, finished = training.metrics(options.out), training.outcome(options.out)
    local last = records[6]
    assert.same({6, 12, options.schedule(12), targets}, {#records, last.step, last.lr, last.tokens})
    assert.same({0.02, nil}, {records[1].lr, records[1].validation_loss})
    assert.is_true(last.validation_loss < records[3].validation_loss and last.loss < records[1].loss - 0.2)
    assert.is_true(last.grad_norm > 0 and last.tokens_per_second > 0 and last.seconds > records[5].seconds)
    train.run(options)
    assert.same(finished, training.outcome(options.out))
  end))

  support.on_both("learns in its only step, and with a clip of 0", in_folder(function(folder)
    local options = training.options(folder, "out")
    options.optimizer = tide.optim.AdamW(options.model:parameters(), {clip = 0, weight_decay = 0})
    options.steps, options.schedule = 1, tide.optim.schedule {lr = 0.01, steps = 1}
    local before = train.evaluate(options.model, train.language_loss(options.model), options.validation:peek(2))
    train.run(options)
    assert.is_true(training.metrics(options.out)[1].validation_loss < before - 0.02)
  end))

  support.on_both("stops at a loss that is not finite, and keeps the last checkpoint", in_folder(function(folder)
    for step, message in pairs {[5] = "NaN at step 6", [6] = "NaN after step 6", [8] = "NaN after step 8"} do
      local options = training.at_step(training.options(folder, step), step, function() return 1e300 end)
      support.fails(function() train.run(options) end, "train: the loss is " .. message)
      assert.equal(4, saved_step(options.out))
    end
    local losses = tide.tensor {1, math.huge, 0 / 0}:unbind()
    support.fails(function() train.check_losses(losses, 10) end, "infinite at step 9")
  end))

  support.on_cpu("outlives Ctrl-C, a kill and a failed write, as real processes", in_folder(function(folder)
    local out = folder .. "/parts"
    local function process(prefix, step, action)
      local code = "local t = require 'spec.fixtures.training'; local o = t.options('%s', 'parts'); "
        .. "tide.train.run(t.at_step(o, %d, function() %s end))"
      local command = '(%s exec $TIDE --device cpu -e "%s"); (exit $?)' -- keeps the shell from reporting a signal
      local output, status = support.shell(command:format(prefix, code:format(folder, step, action)))
      return {status, saved_step(out), select(2, support.shell("ls " .. out):gsub("partial", ""))}, output
    end
    local interrupt = ("t.send(%d)() "):format(SIGINT)
    assert.same({130, 3, 0}, (process("", 3, interrupt .. interrupt)))
    assert.same({128 + SIGKILL, 4, 0}, (process("", 7, ("t.send(%d)()"):format(SIGKILL))))
    assert.same({130, 4, 0}, (process("", 5, interrupt .. "tide.sleep(1.1) " .. interrupt)))
    for _ = 1, 2 do -- killed by SIGXFSZ in the middle of a save
      assert.same({153, 4, 0}, (process("ulimit -c 0; ulimit -f 16;", 0, "")))
    end
    local result, output = process("trap '' XFSZ; ulimit -f 16;", 0, "")
    assert.matches("cannot write " .. out .. "/checkpoint.safetensors: File too large", output, 1, true)
    assert.same({1, 4, 0}, result)
    assert.same({0, 12, 0}, (process("", 0, "")))
    train.run(training.options(folder, "whole"))
    assert.same(training.outcome(folder .. "/whole"), training.outcome(out))
  end))

  support.on_cpu("gives the signals back after an error", function()
    local code = "pcall(tide.train.holding_signals, error); require('spec.fixtures.training').send(%d)(); print 'alive'"
    local output, status = support.shell(('$TIDE --device cpu -e "%s"'):format(code:format(SIGTERM)))
    assert.same({128 + SIGTERM, nil}, {status, output:match "alive"})
  end)

  support.on_cpu("refuses bad options before it trains", in_folder(function(folder)
    for message, change in pairs {
      ["steps must be"] = {steps = 0}, ["accumulate must be"] = {accumulate = 0.5}, ["save_every"] = {save_evry = 1},
      ["validation must be a loader"] = {validation = {}}, ["Not a directory"] = {out = folder .. "/ids.bin/out"},
    } do
      local options = training.options(folder, "out")
      local key, value = next(change)
      options[key] = value
      support.fails(function() train.run(options) end, message)
      assert.equal(0, options.loader:state().position)
    end
  end))
end)
