local array = require "spec.reference.array"
local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

describe("cross_entropy", function()
  support.on_both("follows its definition under random options", function()
    for case = 1, 12 do
      local classes = support.pick {3, 11, 65}
      local reduction = ({"mean", "sum", "none"})[case % 3 + 1]
      local options = {reduction = reduction, ignore = support.maybe(1), overwrite = support.maybe(true)}
      options.label_smoothing, options.softcap = support.maybe(support.pick {0.2, 1}), support.maybe(3)
      support.agrees("cross_entropy", support.FLOATS[case % 4 + 1], tide.cross_entropy, layers.cross_entropy,
        support.random({2, 3, classes}, -5, 5), support.integers({2, 3}, 0, 2, support.pick {"i64", "i32"}), options)
    end
  end)

  support.on_both("is 0 when every target is ignored, and survives huge logits", function()
    local logits = tide.randn({1, 3}, {dtype = "bf16", requires_grad = true})
    local loss = tide.cross_entropy(logits, tide.tensor({-100}, {dtype = "i64"}))
    assert.same({0, "f32", {{0, 0, 0}}}, {loss:item(), loss:dtype(), tide.grad(loss, logits):totable()})
    logits = tide.tensor({{1e30, 1e30, -math.huge}}, {requires_grad = true})
    loss = tide.cross_entropy(logits, tide.tensor({0}, {dtype = "i64"}))
    assert.near(math.log(2), loss:item(), 1e-6)
    support.near(tide.grad(loss, logits), tide.tensor {{-0.5, 0.5, 0}}, 1e-6)
  end)

  support.on_both("refuses bad targets", function()
    local logits = tide.randn {2, 3}
    support.fails(function() return tide.cross_entropy(logits, tide.tensor({0, 3}, {dtype = "i64"})) end,
      "cross_entropy", "targets holds 3, out of range for 3 classes")
    support.fails(function() return tide.cross_entropy(logits, tide.arange(3)) end,
      "targets must have shape [2], got [3]")
    for name, value in pairs {label_smoothing = 1.5, softcap = -1} do
      support.fails(function() return logits:cross_entropy(tide.arange(2), {[name] = value}) end, name .. " must be")
    end
  end)

  support.on_both("linear_cross_entropy is the loss of linear's result, in chunks of any size", function()
    for case = 1, 12 do
      local classes, width = support.pick {3, 11, 65}, math.random(9)
      local options = {reduction = ({"mean", "sum", "none"})[case % 3 + 1], ignore = support.maybe(1)}
      options.label_smoothing, options.softcap = support.maybe(0.2), support.maybe(2)
      options.chunk = support.maybe(math.random(7))
      support.agrees("linear_cross_entropy", support.FLOATS[case % 4 + 1], tide.linear_cross_entropy,
        function(x, weight, targets)
          local turned = array.build({width, classes}, function(at) return array.get(weight, {at[2], at[1]}) end)
          return layers.cross_entropy(layers.matmul(x, turned), targets, options)
        end, support.random {2, 3, width}, support.random({classes, width}, -1, 1), support.integers({2, 3}, 0, 2),
        options)
    end
  end)

  support.on_both("linear_cross_entropy takes no rows, frozen inputs and a second backward", function()
    local x, weight, targets = tide.randn {5, 4}, tide.randn({7, 4}, {requires_grad = true}), tide.arange(5)
    local empty = tide.linear_cross_entropy(x:narrow(1, 1, 0), weight, targets:narrow(1, 1, 0))
    assert.same({0, 0}, {empty:item(), tide.grad(empty, weight):norm():item()})
    local loss = tide.linear_cross_entropy(x, weight, targets) * 3
    loss:backward(nil, {retain = true})
    loss:backward()
    support.near(weight.grad, tide.grad(tide.cross_entropy(x:linear(weight), targets), weight) * 6, 1e-5)
    local by_row = {reduction = "none"}
    support.near(tide.linear_cross_entropy(x, weight:detach(), targets, by_row),
      tide.cross_entropy(x:linear(weight), targets, by_row), 1e-5)
    local mean = tide.linear_cross_entropy(x, weight, targets, by_row):mean()
    support.near(tide.grad(mean, weight) * 6, weight.grad, 1e-5)
    support.fails(function() return tide.linear_cross_entropy(x, weight, targets + 3) end,
      "linear_cross_entropy", "targets holds 7, out of range for 7 classes")
  end)

  support.on_gpu("linear_cross_entropy matches the CPU on whole vocabularies", function()
    for _, classes in ipairs {65, 4099, 50257} do
      local x, weight = tide.randn({300, 64}, {dtype = "bf16"}), tide.randn({classes, 64}, {dtype = "bf16"}) / 4
      support.matches_cpu("classes " .. classes, 1e-2, function(a, b, targets)
        return tide.linear_cross_entropy(a, b, targets, {chunk = 200})
      end, x, weight, tide.randint(0, classes, {300}))
    end
  end)

  support.on_gpu("linear_cross_entropy takes many rows of bf16, ignored, certain or hopeless", function()
    local rows, chunk = 2100, 2048
    for _, case in ipairs {{16392, "mean", 0}, {16395, "sum", 40}, {16395, "mean", 40, softcap = 50}} do
      local x, weight = tide.randn {rows, 24}, (tide.randn {case[1], 24} / 4):to "bf16"
      local targets = tide.randint(0, case[1], {rows})
      targets[1], targets[2], targets[3], targets[rows] = -100, 0, case[1] - 1, -100
      x[4], x[5] = weight[targets[4]:item() + 1] * 30, weight[targets[5]:item() + 1] * -case[3] -- odds beyond 2^80
      local function results(dtype)
        local inputs = {x:to "bf16":to(dtype):clone(), weight:to(dtype):clone()}
        inputs[1].requires_grad, inputs[2].requires_grad = true, true
        local loss = tide.linear_cross_entropy(inputs[1], inputs[2], targets,
          {chunk = chunk, reduction = case[2], softcap = case.softcap})
        return {loss, unpack(tide.grad({loss}, inputs))}
      end
      local actual, expected = results "bf16", results "f64"
      support.near(actual[1], expected[1], 1e-3)
      support.near(actual[2], expected[2], 3e-2)
      support.near(actual[3], expected[3], 3e-2)
      assert.equal(0, actual[2][1]:abs():max():item())
      targets[7] = case[1]
      support.fails(function() return results "bf16"[1]:item() end, "linear_cross_entropy", "out of range")
    end
  end)

  support.on_gpu("smoothing and a softcap match the CPU on long rows", function()
    local options = {label_smoothing = 0.1, softcap = 3}
    for _, case in ipairs {{4099, "none"}, {20001, "mean"}} do
      local x, weight = tide.randn({5, 8}, {dtype = "bf16"}), tide.randn({case[1], 8}, {dtype = "bf16"})
      options.reduction = case[2]
      support.matches_cpu("classes " .. case[1], 1e-2, function(a, b, targets)
        return tide.linear_cross_entropy(a, b, targets, options), a:linear(b):cross_entropy(targets, options)
      end, x, weight, tide.randint(0, case[1], {5}))
    end
  end)

  support.on_gpu("rows of any alignment match the CPU", function()
    for _, classes in ipairs {65, 2048, 50257, 50304} do
      local logits, targets = tide.randn({37, classes}, {dtype = "bf16"}) * 4, tide.randint(0, classes, {37})
      support.matches_cpu("classes " .. classes, 4e-3, tide.cross_entropy, logits, targets)
    end
  end)

  support.on_gpu("reaches past 2^31 elements #large", function()
    local logits = tide.randn({49152, 50257}, {dtype = "bf16", requires_grad = true})
    local targets = tide.randint(0, 50257, {49152})
    local last = logits[-1]:detach():clone()
    last.requires_grad = true
    local losses = tide.cross_entropy(logits, targets, {reduction = "none"})
    local alone = tide.cross_entropy(last, targets[-1])
    assert.is_true(losses:isfinite():all():item())
    support.near(losses[-1], alone, 1e-6)
    support.near(tide.grad(losses:sum(), logits)[-1], tide.grad(alone, last), 1e-3)
  end)
end)
