local layers = require "spec.reference.layers"
local support = require "spec.support"
local tide = require "tide"

describe("cross_entropy", function()
  support.on_both("follows its definition under random options", function()
    for case = 1, 12 do
      local classes = support.pick {3, 11, 65}
      local reduction = ({"mean", "sum", "none"})[case % 3 + 1]
      local options = {reduction = reduction, ignore = support.maybe(1), overwrite = support.maybe(true)}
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
