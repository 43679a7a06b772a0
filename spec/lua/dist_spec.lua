local mpirun = require "spec.fixtures.mpirun"
local support = require "spec.support"
local tide = require "tide"
local training = require "spec.fixtures.training"

local function agrees(ranks, device, script)
  local output, status = mpirun(ranks, device, ("spec/fixtures/%s.lua %d"):format(script, ranks))
  assert.same({0, 1}, {status, select(2, output:gsub("all agree", ""))}, output)
end

describe("tide.dist", function()
  support.on_both("gives one rank its own values back", function(device)
    agrees(1, device, "collectives")
  end)

  support.on_both("matches plain references", function(device)
    agrees(device == "cpu" and 3 or 2, device, "collectives")
  end)

  support.on_both("trains as one rank would, in buckets that start before backward ends", function(device)
    agrees(device == "cpu" and 3 or 2, device, "data_parallel")
  end)

  support.on_cpu("loads neither MPI nor NCCL for one rank", function()
    assert.same({0, 1, 0, 5}, {tide.dist.rank(), tide.dist.size(), tide.dist.local_rank(), tide.dist.all_reduce(5)})
    local libraries = support.read_file "/proc/self/maps"
    assert.is_nil(libraries:match "libmpi" or libraries:match "libnccl")
  end)

  support.on_cpu("names a bad argument", function()
    local dist, x = tide.dist, tide.zeros {2}
    support.fails(function() dist.all_reduce({}) end, "all_reduce: x must be a tensor")
    support.fails(function() dist.all_reduce(x, {op = "mean"}) end, "op must be sum, max or min")
    support.fails(function() dist.all_reduce(x:expand {2, 2}) end, "an expanded view")
    support.fails(function() dist.broadcast(x, {from = 1}) end, "from must be a rank from 0 to 0")
    support.fails(function() dist.reduce_scatter(x:sum()) end, "x must have a first dimension")
    support.fails(function() dist.all_gather(tide.nn.parameter(x)) end, "x requires a gradient")
    support.fails(function() tide.kernels.broadcast({x, x}, {roots = "0"}) end, "a rank from 0 to 0 for each")
  end)

  support.on_cpu("refuses to run as copies without its plug-in", training.in_folder(function(folder)
    support.shell(('mkdir -p %s/a/b/c && cp "$TIDE" %s/a/b/c/tide'):format(folder, folder))
    local output, status = mpirun(2, "cpu", "-e 'print(1234 + 1)'", folder .. "/a/b/c/tide")
    assert.matches("started as 2 ranks, but its MPI plug-in", output, 1, true)
    assert.same({1, nil}, {status, output:match "1235\n"})
  end))

  support.on_cpu("does not count a program that a rank starts as a rank", function()
    local code = [[-e 'os.execute(arg[-5] .. " -e \"print(tide.dist.size() + 40)\"")']]
    assert.same({"41\n41\n", 0}, {mpirun(2, "cpu", code)})
  end)
end)

describe("a job of two ranks", function()
  local SCRIPT = [[
    local tide, training = require "tide", require "spec.fixtures.training"
    local options = training.options(arg[1], "out")
    options.shard = true
    tide.train.run(training.at_step(options, tide.dist.rank() == 1 and 6, function() %s end))
  ]]

  local function run(folder, device, action)
    local output, status = mpirun(2, device, support.temporary_file(SCRIPT:format(action)) .. " " .. folder)
    local options = training.options(folder, "out")
    local parts = {model = options.model, optimizer = options.optimizer, loader = options.loader}
    return output, status, (tide.train.load(folder .. "/out/checkpoint.safetensors", parts))
  end

  for _, case in ipairs {
    {"an error", 'error("out of luck")', 1, "tide: rank 1: [^\n]*out of luck", on = support.on_both},
    {"os.exit", "os.exit(7)", 7, "rank 1: exit with status 7"},
    {"an early end", "os.exit(0)", 1, "rank 1 is at the end of its script"},
    {"SIGKILL", "training.send(9)()", 137, "rank 1 .*signal 9"},
    {"NaN", "options.model:state()[next(options.model:state())]:fill_(0 / 0)", 1, "the loss is NaN at step 6"},
  } do
    local name, action, expected, message = unpack(case)
    local on = case.on or support.on_cpu
    on(("ends on %s in one, and keeps its checkpoint"):format(name), training.in_folder(function(folder, device)
      local output, status, saved = run(folder, device, action)
      assert.same({expected, 4}, {status, saved}, output)
      assert.matches(message, output)
    end))
  end

  support.on_both("saves on SIGTERM to one, and goes on as if unbroken", training.in_folder(function(folder, device)
    local output, status, saved = run(folder, device, "training.send(15)()")
    assert.same({130, 6}, {status, saved}, output)
    assert.equal(0, select(2, run(folder, device, "")))
    os.rename(folder .. "/out", folder .. "/resumed")
    assert.equal(0, select(2, run(folder, device, "")))
    assert.same(training.outcome(folder .. "/out"), training.outcome(folder .. "/resumed"))
  end))

  support.on_both("ends when one leaves a loop of captured steps early", function(device)
    local output, status = mpirun(2, device, support.temporary_file [[
      local tide = require "tide"
      local step = tide.capture(tide.dist.all_reduce)
      for _ = 1, 5 - tide.dist.rank() do
        step(tide.ones {2}):totable()
      end
    ]])
    assert.equal(1, status, output)
    assert.matches("rank 1 is at the end of its script", output)
  end)
end)
