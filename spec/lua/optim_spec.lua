local support = require "spec.support"
local tide = require "tide"

local optim = tide.optim

-- One step of one weight, as PyTorch documents it. `s` holds the weight and its state.
local rules = {}

function rules.SGD(s, grad, lr, o)
  grad = grad + o.weight_decay * s.weight
  s.velocity = (o.momentum or 0) * (s.velocity or 0) + grad
  s.weight = s.weight - lr * (o.nesterov and grad + o.momentum * s.velocity or s.velocity)
end

function rules.AdamW(s, grad, lr, o, step)
  local beta1, beta2 = unpack(o.betas or {0.9, 0.999})
  s.first, s.second = beta1 * (s.first or 0) + (1 - beta1) * grad, beta2 * (s.second or 0) + (1 - beta2) * grad ^ 2
  local direction = s.first / (1 - beta1 ^ step) / (math.sqrt(s.second / (1 - beta2 ^ step)) + (o.eps or 1e-8))
  s.weight = s.weight - lr * (direction + o.weight_decay * s.weight)
end

-- The last tensor is in a group of its own, with half the rate and no decay.
local function follows_rule(name, options, dtypes, sizes)
  local parameters, states = {}, {}
  for i, size in ipairs(sizes) do
    parameters[i], states[i] = tide.randn({size}, {dtype = dtypes[i % #dtypes + 1], requires_grad = true}), {}
    for at, weight in ipairs(parameters[i]:totable()) do
      states[i][at] = {weight = weight}
    end
  end
  options.lr, options.weight_decay = 0.1, 0.2
  local optimizer = optim[name]({
    {parameters = {unpack(parameters, 1, #sizes - 1)}},
    {parameters = {parameters[#sizes]}, lr = 0.05, weight_decay = 0},
  }, options)
  local undecayed = setmetatable({weight_decay = 0}, {__index = options})
  for step = 1, 4 do
    local grads, squares = {}, 0
    for i, parameter in ipairs(parameters) do
      parameter.grad = tide.randn {sizes[i]} * step
      grads[i] = parameter.grad:totable()
      for _, grad in ipairs(grads[i]) do
        squares = squares + grad ^ 2
      end
    end
    optimizer:set_lr(0.1 / step)
    optimizer:step()
    assert.near(1, optimizer:grad_norm():item() / math.sqrt(squares), 1e-5)
    local scale = math.min(1, (options.clip or math.huge) / math.sqrt(squares))
    for i, list in ipairs(states) do
      for at, state in ipairs(list) do
        local last = i == #sizes
        rules[name](state, grads[i][at] * scale, (last and 0.05 or 0.1) / step, last and undecayed or options, step)
      end
    end
  end
  local slots = optimizer:state()
  for i, parameter in ipairs(parameters) do
    local expected, master = {shape = {sizes[i]}, data = {}}, i < #sizes and slots[i .. ".master"]
    for at, state in ipairs(states[i]) do
      expected.data[at] = state.weight
    end
    local tolerance = math.max(support.TOLERANCE[parameter:dtype()], 1e-6)
    support.close(support.to_array(parameter), expected, tolerance, name .. " parameter " .. i, 1)
    if master then
      support.close(support.to_array(master), expected, 2e-5, name .. " master " .. i, 1)
    end
  end
end

local function leaf(values, dtype)
  return tide.tensor(values, {dtype = dtype, requires_grad = true})
end

describe("optimisers", function()
  support.on_both("follow their rules in every dtype, with groups, clipping and a changing rate", function()
    local sizes = {3, 4099, 0, 9001, 8192, 1, 17, 5}
    follows_rule("SGD", {}, support.FLOATS, sizes)
    follows_rule("SGD", {momentum = 0.9, clip = 200}, support.FLOATS, sizes)
    follows_rule("SGD", {momentum = 0.5, nesterov = true}, support.FLOATS, sizes)
    follows_rule("AdamW", {}, support.FLOATS, sizes)
    follows_rule("AdamW", {betas = {0.5, 0.8}, eps = 0.01, clip = 200}, support.FLOATS, sizes)
  end)

  support.on_both("take more tensors than one launch holds", function()
    local sizes = support.shape(120, 9)
    sizes[56], sizes[57], sizes[58] = 0, 5000, 0
    follows_rule("AdamW", {clip = 1}, {"f32"}, sizes)
    follows_rule("SGD", {momentum = 0.9}, {"bf16"}, sizes)
  end)

  support.on_both("add up steps too small for bf16, and follow a write to the parameter", function()
    local x = leaf({1, 1}, "bf16")
    local optimizer = optim.SGD({x}, {lr = 2 ^ -12})
    x.grad = tide.ones {2}
    for _ = 1, 64 do
      optimizer:step()
    end
    assert.same({1 - 2 ^ -6, 1 - 2 ^ -6}, x:totable())
    x:detach()[1] = 4
    optimizer:step()
    assert.same({4 - 2 ^ -12, 1 - 65 * 2 ^ -12}, optimizer:state()["1.master"]:totable())
  end)

  support.on_both("zero gradients in place, and pass over a parameter with none", function()
    local used, unused = leaf {1}, leaf {1}
    local optimizer = optim.AdamW({used, unused}, {lr = 0.5, weight_decay = 1})
    optimizer:step()
    used:sum():backward()
    local grad = used.grad
    optimizer:zero_grad()
    optimizer:step()
    assert.same({0, 1, 1}, {grad:item(), used:item(), unused:item()})
  end)

  -- The reference has an optimiser for each weight, which steps only when that weight takes part.
  support.on_both("leave a parameter and its state alone in steps that give it no gradient", function()
    local function plain(fn) return fn end
    for name, options in pairs {AdamW = {}, SGD = {momentum = 0.9}, Muon = {}} do
      for _, wraps in ipairs {{plain, plain}, {tide.capture, plain}, {plain, tide.capture}} do
        options.lr, options.weight_decay = 0.1, 0.5
        local weights, twins = {leaf {{1, 2}}, leaf {{3}, {-4}}}, {leaf {{1, 2}}, leaf {{3}, {-4}}}
        local optimizer = optim[name](weights, options)
        local alone = {optim[name]({twins[1]}, options), optim[name]({twins[2]}, options)}
        local whole, part = unpack(wraps)
        local backward = part(function(i) weights[i]:square():sum():backward() end)
        local update = part(function() optimizer:step() end)
        local step = whole(function(used)
          optimizer:zero_grad()
          for _, i in ipairs(used) do
            backward(i)
          end
          update()
        end)
        for _, used in ipairs {{1, 2}, {1}, {1}, {1}, {1}, {1, 2}, {1, 2}, {2}, {}, {1, 2}, {1}, {2}, {2}, {2}, {1}} do
          step(used)
          for _, i in ipairs(used) do
            twins[i].grad = twins[i]:detach() * 2
            alone[i]:step()
          end
          for i, twin in ipairs(twins) do
            support.near(weights[i], twin, 1e-6, name)
          end
        end
        for key, slot in pairs(alone[2]:state()) do
          support.near(optimizer:state()[key:gsub("^1", "2")], slot, 1e-6, name .. " " .. key)
        end
      end
    end
  end)

  support.on_both("count a gradient of 0, and one that is written by hand, but not one that is only read", function()
    local held
    for expected, give in pairs {
      [0.5] = {
        function(x) (x * 0):sum():backward() end, function(x) x.grad = tide.zeros {1} end,
        function(x) x.grad:add_(0) end, function() held:fill_(0) end,
        function(x) x.grad = nil; x.grad = tide.zeros {1} end,
      },
      [1] = {function(x) return x.grad:norm() end, function(x) tide.grad(x * 2, x) end},
    } do
      for _, action in ipairs(give) do
        local x = leaf {1}
        local optimizer = optim.SGD({x}, {lr = 0.5, weight_decay = 1})
        x.grad = tide.ones {1}
        held = x.grad
        local captured = tide.capture(function() action(x) end)
        for step = 1, 5 do
          optimizer:zero_grad()
          captured()
          optimizer:step()
          assert.equal(expected ^ step, x:item())
        end
      end
    end
  end)

  support.on_both("remember that there is no gradient when a model is converted", function()
    local layer = tide.nn.Linear(1, 1, {bias = false})
    local optimizer, before = optim.AdamW(layer:parameters()), layer.weight:item()
    layer.weight:sum():backward()
    optimizer:zero_grad()
    layer:to "f64"
    optimizer:step()
    assert.equal(before, layer.weight:item())
  end)

  support.on_both("take a clip of 0 as none, and an eps of 0 with a gradient of 0", function()
    for _, name in ipairs {"SGD", "AdamW", "Muon"} do
      local ends = {}
      for i, options in ipairs {{lr = 0.1}, {lr = 0.1, clip = 0}} do
        local x = leaf {{1, 2}}
        x.grad = tide.tensor {{30, -40}}
        optim[name]({x}, options):step()
        ends[i] = x:totable()
      end
      assert.same(ends[1], ends[2])
    end
    local x = leaf {1, 1}
    x.grad = tide.tensor {0, 3}
    optim.AdamW({x}, {lr = 0.25, eps = 0, weight_decay = 0}):step()
    support.near(x, tide.tensor {1, 0.75}, 1e-6)
  end)

  support.on_both("skip a step whose gradients are not finite", function()
    local x, y = leaf {1}, leaf {1}
    local optimizer = optim.AdamW({x, y}, {lr = 0.25, weight_decay = 0})
    for _, bad in ipairs {0 / 0, math.huge} do
      x.grad, y.grad = tide.ones {1}, tide.tensor {bad}
      optimizer:step()
    end
    assert.same({1, 1, 2}, {x:item(), y:item(), optimizer:skipped_steps()})
    y.grad = tide.tensor {-3}
    optimizer:step() -- a first step moves each weight by the rate
    support.near(tide.cat {x, y}, tide.tensor {0.75, 1.25}, 1e-6)
  end)

  support.on_gpu("skip a step that looked up a bad id", function()
    local weight = tide.ones({10, 4}, {requires_grad = true})
    local optimizer = optim.SGD({weight}, {lr = 1})
    local good, bad = tide.tensor({0, 1}, {dtype = "i64"}), tide.tensor({0, 10}, {dtype = "i64"})
    local function step(ids)
      optimizer:zero_grad()
      tide.embedding(ids, weight):sum():backward()
      optimizer:step()
    end
    step(good)
    support.fails(function() step(bad) end, "embedding", "10")
    assert.same({32, 1}, {weight:sum():item(), optimizer:skipped_steps()})
    step(good)
    assert.equal(24, weight:sum():item())
  end)

  support.on_both("resume from a saved state, which is keyed by name", function()
    local x, path = tide.randn({4, 3}, {dtype = "bf16"}), support.temporary_file()
    local function trained(model, optimizer)
      for _ = 1, 3 do
        optimizer:zero_grad()
        model.weight.grad, model.bias.grad = x * model.weight:detach(), x:sum(2)
        optimizer:step()
      end
      return {optimizer:state()["weight.master"]:totable(), model.bias:totable()}
    end
    local model, copy = tide.nn.Linear(3, 4):to("bf16"), tide.nn.Linear(3, 4):to("bf16")
    local original, resumed = optim.AdamW(model:parameters()), optim.AdamW(copy:parameters())
    trained(model, original)
    tide.save(path, original:state())
    resumed:load_state(tide.load(path))
    copy:load_state(model:state())
    assert.same(trained(model, original), trained(copy, resumed))
    assert.equal(6, resumed:state()["bias.step"]:item())
    support.fails(function() resumed:load_state {} end, "bias.first must be a tensor")
  end)

  support.on_cpu("keep their parameters' names when a part of the model lists its own", function()
    local model = tide.nn.Sequential(tide.nn.Linear(1, 1, {bias = false}), tide.nn.Linear(1, 1, {bias = false}))
    local function names(parameters)
      return require("tide.check").sorted_keys(optim.SGD(parameters, {momentum = 0.9}):state())
    end
    local all, part = model:parameters(), model[2]:parameters()
    assert.same({"1.weight.velocity", "2.weight.velocity", "skipped_steps"}, names(all))
    assert.same(names(all), names {{parameters = {all[1]}}, {parameters = {all[2]}}})
    assert.same({"skipped_steps", "weight.velocity"}, names(part))
    tide.nn.Sequential(model):parameters()
    assert.same({"1.weight.velocity", "2.weight.velocity", "skipped_steps"}, names(all))
  end)

  support.on_cpu("load a state that names parameters as an inner or outer module does", function()
    for _, saved in ipairs {{"weight", "weight'"}, {"1.weight", "weight"}, {"net.1.weight", "net.2.weight"}} do
      local model = tide.nn.Sequential(tide.nn.Linear(1, 1, {bias = false}), tide.nn.Linear(1, 1, {bias = false}))
      local optimizer = optim.SGD(model:parameters(), {momentum = 0.9})
      local first, second = saved[1] .. ".velocity", saved[2] .. ".velocity"
      optimizer:load_state {[first] = tide.tensor {{3}}, [second] = tide.tensor {{4}}}
      local state = optimizer:state()
      assert.same({3, 4}, {state["1.weight.velocity"]:item(), state["2.weight.velocity"]:item()})
      support.fails(function()
        optimizer:load_state {[first] = tide.tensor {{3}}, ["bias.velocity"] = tide.tensor {{4}}}
      end, "2.weight.velocity must be a tensor")
    end
  end)

  support.on_both("restore the count of skipped steps, and take a state that has none", function()
    local x = leaf {1}
    local original, resumed = optim.AdamW {x}, optim.AdamW {x}
    x.grad = tide.tensor {math.huge}
    original:step()
    local state = original:state()
    resumed:load_state(state)
    state.skipped_steps = nil
    resumed:load_state(state)
    assert.equal(1, resumed:skipped_steps())
  end)

  support.on_both("give a frozen parameter no gradient, state or decay", function()
    for _, name in ipairs {"SGD", "AdamW", "Muon"} do
      local model = tide.nn.Sequential(tide.nn.Linear(3, 3, {bias = false}), tide.nn.Linear(3, 3, {bias = false}))
      local learning, frozen = unpack(model:to("bf16"):parameters())
      local optimizer = optim[name](model:parameters(), {lr = 0.1, weight_decay = 1})
      local unfrozen_state, before = optimizer:state(), {learning:totable(), frozen:totable()}
      frozen.requires_grad = false
      model(tide.ones({2, 3}, {dtype = "bf16"})):sum():backward()
      optimizer:step()
      assert.is_nil(frozen.grad)
      assert.are_not.same(before[1], learning:totable())
      assert.same(before[2], frozen:totable())
      for slot in pairs(optimizer:state()) do
        assert.is_nil(slot:find("2.weight", 1, true))
      end
      optimizer:load_state(unfrozen_state)
    end
  end)

  support.on_cpu("spend no matmul on a frozen weight's gradient", function()
    local function products(requires_grad)
      local weight, count, matmul = tide.ones({2, 2}, {requires_grad = requires_grad}), 0, tide.kernels.matmul
      local loss = leaf {{1, 2}}:linear(weight):sum()
      tide.kernels.matmul = function(...)
        count = count + 1
        return matmul(...)
      end
      loss:backward()
      tide.kernels.matmul = matmul
      return count
    end
    assert.equal(products(true) - 1, products(false))
  end)

  support.on_both("take a new lr by assignment, and no other setting", function()
    local x = leaf {1}
    local optimizer = optim.SGD({x}, {lr = 1})
    x:sum():backward()
    optimizer:step()
    optimizer.lr = 0.25
    optimizer:step()
    assert.same({0.25, -0.25}, {optimizer.lr, x:item()})
    support.fails(function() optimizer.lr = -1 end, "lr must be")
    support.fails(function() optimizer.momentum = 0.9 end, "SGD: cannot set 'momentum'")
  end)

  support.on_both("pass over an empty group", function()
    for _, name in ipairs {"SGD", "AdamW"} do
      local x = leaf {1}
      local optimizer = optim[name]({{parameters = {}}, {parameters = {x}}}, {lr = 0.5, weight_decay = 0})
      x:sum():backward()
      optimizer:step()
      assert.near(0.5, x:item(), 1e-6)
      support.fails(function() optim[name] {{parameters = {}}} end, "one or more tensors")
    end
  end)

  support.on_cpu("refuse bad arguments", function()
    local x = leaf {1}
    support.fails(function() optim.AdamW(tide.nn.Linear(1, 1)) end, "AdamW: ", "pass model:parameters()")
    support.fails(function() optim.SGD {} end, "one or more tensors")
    support.fails(function() optim.SGD {x * 2} end, "parameter 1", "requires_grad")
    support.fails(function() optim.SGD {x, lr = 5} end, "must be a list", "'lr'")
    support.fails(function() optim.SGD {x}.step() end, "step: self must be an optimiser, got nil", "colon")
    support.fails(function() optim.SGD {x, x} end, "only once")
    support.fails(function() optim.AdamW({x}, {betas = {0.9, 1}}) end, "beta 2")
    support.fails(function() optim.AdamW({x}, {weight_decy = 1}) end, "weight_decay")
    support.fails(function() optim.AdamW {x}:set_lr(0 / 0) end, "finite")
  end)
end)

describe("schedule", function()
  it("warms up, decays and stays at its final rate", function()
    local rates = {
      cosine = {0.3, 3, 2 + math.sqrt(0.5), 1, 1}, linear = {0.3, 3, 2.5, 1, 1}, constant = {0.3, 3, 3, 3, 3},
    }
    for decay, expected in pairs(rates) do
      local rate = optim.schedule {lr = 3, final_lr = 1, warmup = 10, steps = 110, decay = decay}
      for i, step in ipairs {1, 10, 35, 110, 999} do
        assert.near(expected[i], rate(step), 1e-12)
      end
    end
    support.fails(function() optim.schedule {lr = 1} end, "steps must be an integer")
  end)

  it("holds the peak between the warm-up and the decay", function()
    local rate = optim.schedule {lr = 3, final_lr = 1, warmup = 2, steady = 4, steps = 10, decay = "sqrt"}
    assert.same({1.5, 3, 3, 2, 1, 1}, {rate(1), rate(2), rate(6), rate(7), rate(10), rate(11)})
    support.fails(function() optim.schedule {lr = 1, steps = 4, warmup = 2, steady = 3} end, "steady must be at most")
  end)

  it("gives every step of a run a rate above 0", function()
    for _, decay in ipairs {"cosine", "linear", "constant"} do
      assert.equal(1, optim.schedule {lr = 1, steps = 1, decay = decay}(1))
      for steps = 1, 5 do
        for warmup = 0, steps + 1 do
          local rate = optim.schedule {lr = 1, steps = steps, warmup = warmup, decay = decay}
          for step = 1, steps do
            assert.is_true(rate(step) > 0 and rate(step) <= (step > math.max(warmup, 1) and rate(step - 1) or 1))
          end
        end
      end
    end
    local rate = optim.schedule {lr = 4, steps = 4, decay = "linear"}
    assert.same({3, 2, 1, 1, 0}, {rate(1), rate(2), rate(3), rate(4), rate(5)})
  end)
end)
