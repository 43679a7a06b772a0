-- What the planner does around matrix products: epilogues, and the memory of a training step.
local epilogues = require "tide.plan.epilogues"
local plan = require "tide.plan"
local support = require "spec.support"
local tide = require "tide"

local IS_HOPPER = support.has_gpu and tide.gpu().architecture == 90

-- With `always`, the GPU takes every epilogue that it can, as the CPU does, though none pays at these sizes.
local function planned(name, body, always)
  support.on_both(name, function(device)
    local on_cpu, pays, is_hidden = plan.on_cpu, epilogues.pays, epilogues.is_hidden
    plan.on_cpu = true
    if always then
      epilogues.pays, epilogues.is_hidden = function() return true end, function() return true end
    end
    local ok, problem = xpcall(body, debug.traceback, device == "cpu" or IS_HOPPER)
    plan.on_cpu, epilogues.pays, epilogues.is_hidden = on_cpu, pays, is_hidden
    assert(ok, problem)
  end)
end

local function randn(shape, dtype, scale)
  return (tide.randn(shape) * (scale or 1)):to(dtype or "bf16"):clone()
end

-- Compares fn's result and gradients, planned, with those in f64 on the CPU. Gives the plan's text.
local function check(fn, ...)
  local inputs, wide = {...}, {}
  for i, x in ipairs(inputs) do
    wide[i] = x:to "cpu":to "f64"
    x.requires_grad, wide[i].requires_grad = true, true
  end
  local y = tide.no_grad(fn, ...)
  local seed = randn(y:shape(), y:dtype())
  local function results(tensors, grad)
    local value = fn(unpack(tensors))
    return {value, unpack(tide.grad({value}, tensors, {grads = {grad}}))}
  end
  local captured = tide.capture(function() return results(inputs, seed) end)
  local expected = results(wide, seed:to "cpu":to "f64")
  for _ = 1, 3 do
    for i, actual in ipairs(captured()) do
      support.near(actual, expected[i]:detach(), support.TOLERANCE[inputs[1]:dtype()], "result " .. i)
    end
  end
  return tide.explain(captured)
end

local function gated(x, gate_up, bias, down)
  local gate, up = unpack(x:linear(gate_up, bias):split(#gate_up / 2, -1))
  return (gate:silu() * up):linear(down)
end

describe("the ops after a product", function()
  planned("join it with its bias and keep their slope, and in backward sum the bias's gradient", function(fuses)
    local text = check(function(x, up, bias, down)
      return (x:matmul(up) + bias):gelu {approximate = "tanh"}:linear(down)
    end, randn {3, 47, 40}, randn({40, 200}, "bf16", 0.2), randn {200}, randn {24, 200})
    assert.equal(fuses, text:find "  matmul add gelu_tanh gelu_tanh_backward\n" ~= nil, text)
    assert.equal(fuses, text:find "  linear_forward mul_backward sum" ~= nil, text)
  end, true)

  planned("may read tensors of any dtype, for each element, row or column, and a scalar", function(fuses)
    local of_row, scalar, mask = randn({130, 1}, "f32"), randn({}, "f32"), tide.rand {130, 72}:gt(0.2)
    local text = check(function(x, weight, bias, residual, of_column)
      local y = (x:linear(weight, bias) * of_row:to(x:device()) + of_column):tanh() * scalar:to(x:device())
      return residual:narrow(2, 9, 72) + tide.where(mask:to(x:device()), y, 0)
    end, randn({130, 16}, "f16"), randn({72, 16}, "f16", 0.2), randn({72}, "f32"), randn({130, 96}, "f32"),
      randn({72}, "f16"))
    assert.equal(fuses, text:find "  linear_forward mul add tanh mul where add" ~= nil, text)
  end, true)

  planned("may be a gate of its two halves, whose result backward makes again", function(fuses)
    local text = check(function(x, gate_up, bias, down)
      for _ = 1, 2 do
        x = gated(x, gate_up, bias, down)
      end
      return x
    end, randn {2, 75, 32}, randn({272, 32}, "bf16", 0.2), randn({272}, "bf16", 0.2), randn({32, 136}, "bf16", 0.1))
    assert.equal(fuses, text:find "  linear_forward linear_forward silu mul\n" ~= nil, text)
    assert.equal(fuses, text:find "  %(silu%) %(mul%) linear_forward [%w_ ]*silu_backward copy copy copy" ~= nil, text)
  end, true)

  planned("join a product of few rows, or of one", function(fuses)
    for _, rows in ipairs {1, 11} do
      local text = check(gated, randn {rows, 1, 264}, randn({272, 264}, "bf16", 0.05), randn({272}, "bf16", 0.2),
        randn({32, 136}, "bf16", 0.1))
      assert.equal(fuses, text:find "  linear_forward linear_forward silu mul" ~= nil, text)
    end
  end)

  planned("leave the reductions of one row to a kernel of their own", function()
    local x, weight = randn {1, 264}, randn({200, 264}, "bf16", 0.1)
    for _, after in ipairs {
      function(y) return y:relu():sum(-1) end, function(y) return y:relu():sum(1) end,
      function(y) return y:exp():sum() end, function(y) return y:softmax(-1) end,
      function(y) return y:reshape {25, 8} * y:narrow(2, 1, 8) end,
    } do
      local function run() return after(x:linear(weight)) end
      support.near(tide.capture(run)(), run(), 2e-2)
    end
  end, true)

  planned("may reduce its rows, and what they do to those results comes after", function(fuses)
    local x, weight, of_column = randn {130, 16}, randn({200, 16}, "bf16", 0.5), randn({200}, "f32")
    local function statistics(a, b, scales)
      local y = a:linear(b) * scales
      return {y:logsumexp(-1), y:max(-1), (y:square():mean(-1) + 1):rsqrt(), y:relu():sum(-1, {keepdim = true})}
    end
    local captured = tide.capture(function() return statistics(x, weight, of_column) end)
    local expected = statistics(x:to "cpu":to "f64", weight:to "cpu":to "f64", of_column:to "cpu":to "f64")
    for i, actual in ipairs(captured()) do
      support.near(actual, expected[i], 1e-2, "result " .. i)
    end
    local text = tide.explain(captured)
    local steps = "  linear_forward mul logsumexp max square mean relu sum *\n.-  add rsqrt"
    assert.equal(fuses, text:find(steps) ~= nil, text)
  end, true)

  planned("may turn whole heads or the leading ones, also with a bias or a second term", function(fuses)
    for _, case in ipairs {{size = 16, heads = 7}, {size = 128, turned = 3}, {size = 256, is_pair = true}} do
      local heads, options = case.heads or 4, {heads = case.turned, start = 5}
      local width = heads * case.size
      local text = check(function(x, weight, bias)
        local y = case.is_pair and x:linear(weight, bias) + x:tanh():linear(weight) or x:linear(weight, bias)
        return y:reshape(4, 9, heads, case.size):rotary(options)
      end, randn {4, 9, 24}, randn({width, 24}, "bf16", 0.2), randn {width})
      local maker = case.is_pair and "matmul_pair" or "linear_forward"
      assert.equal(fuses, text:find("  " .. maker .. " rotary_forward") ~= nil, text)
    end
  end, true)

  planned("may be rotary alone, as in an attention layer, and leave the product for others", function(fuses)
    local layer, x = tide.nn.Attention {width = 64, heads = 4, kv_heads = 2, rotary = {}}:to "bf16", randn {2, 70, 64}
    local function both()
      local y = x:linear(layer.out.weight):reshape(4, 35, 4, 16)
      return {y, y:rotary(), layer:project(x)}
    end
    local captured = tide.capture(function() return tide.no_grad(both) end)
    for i, expected in ipairs(tide.no_grad(both)) do
      support.near(captured()[i], expected, 2e-2, "result " .. i)
    end
    local text = tide.explain(captured)
    assert.equal(fuses and 2 or 0, select(2, text:gsub("  linear_forward rotary_forward%f[ \n]", "")), text)
  end, true)

  planned("may read tensors that repeat along its rows or columns", function(fuses)
    local of_head, of_position = randn {24}, randn {50, 1, 24}
    local text = check(function(x, weight)
      return (x:linear(weight):reshape(3, 50, 5, 24) * of_head:to(x:device()) + of_position:to(x:device())):tanh()
    end, randn {3, 50, 16}, randn({120, 16}, "bf16", 0.2))
    assert.equal(fuses, text:find "  linear_forward mul add tanh" ~= nil, text)
  end, true)

  planned("never write over a factor, though they are the last to read it", function()
    local x, weight = randn {300, 264}, randn({264, 264}, "bf16", 0.1)
    local function layers()
      local y = x:linear(weight)
      y = y + y:linear(weight)
      return y:add_(y:linear(weight)):linear(weight)
    end
    support.near(tide.capture(layers)(), layers(), 3e-2)
  end, true)

  planned("stay apart for a reason that explain gives", function(fuses)
    local x, weight = randn {16, 16}, randn {16, 16}
    for reason, fn in pairs {
      ["need whole rows"] = function() return x:linear(weight):softmax() end,
      ["use another view of its result"] = function() return x:linear(weight):narrow(2, 1, 4):exp() end,
      ["write to what it reads"] = function() return x:copy_(x:linear(weight):tanh()) end,
      ["walk their tensors in another order"] = function()
        return x:linear(weight):reshape(4, 4, 16) * x:narrow(1, 1, 4):unsqueeze(2)
      end,
    } do
      assert.matches("linear_forward +has no epilogue: the ops after it " .. reason, tide.explain(tide.capture(fn)))
    end
    if fuses and x:device() == "cuda" then
      local text = tide.explain(tide.capture(function() return x:linear(weight):relu() end))
      assert.matches("has no epilogue: two kernels are faster", text)
    end
  end)
end)

describe("the gradient of a bias", function()
  planned("is summed by the norm that follows its layer", function()
    for _, width in ipairs {24, 37, 4104} do
      local text = check(function(x, weight, bias, residual, scale)
        local y, sum = tide.add_norm(x:linear(weight, bias), scale, {residual = residual, return_sum = true})
        return y + sum
      end, randn({3, 50, 8}, "f32"), randn({width, 8}, "f32"), randn({width}, "f32"), randn({3, 50, width}, "f32"),
        randn({width}, "f32"))
      assert.is_nil(text:find "sum_into", text)
    end
  end)

  planned("is otherwise summed with its weight's, and is added to what was there", function()
    local layer, x, mix = tide.nn.Linear(24, 40), randn({3, 50, 24}, "f32"), randn({8, 40}, "f32")
    local step = tide.capture(function() layer(x):linear(mix):sum():backward() end)
    local grad = mix:to "f64":sum(1)
    for calls = 1, 3 do
      step()
      support.near(layer.bias.grad, grad * (150 * calls), 1e-5)
      support.near(layer.weight.grad, grad:unsqueeze(2) * x:to "f64":sum {1, 2} * calls, 1e-5)
    end
    assert.is_nil(tide.explain(step):find "sum_into")
  end)
end)

describe("attention's gradient of v", function()
  planned("is written into that of the joined projection, unless something else reads it", function()
    for _, case in ipairs {{64, 1}, {20, 1}, {64, 2}} do
      local size, readers = unpack(case)
      local text = check(function(x, weight)
        local q, k, v = unpack(x:linear(weight):reshape(2, 70, 3, 2, size):unbind(3))
        local y = tide.attention(q:tanh(), k:tanh(), v, {causal = true})
        return readers == 2 and y + v or y
      end, randn {2, 70, 16}, randn({6 * size, 16}, "bf16", 0.2))
      if size == 64 and readers == 1 then
        assert.equal(2, select(2, text:match "attention_backward(.-)matmul":gsub(" copy", "")), text)
      end
    end
  end)
end)

describe("a sum of two products", function()
  planned("is one product, with its epilogue, and so is the gradient of their input", function(fuses)
    local text = check(function(x, weight, bias, down, up)
      local gate, value = unpack((x:linear(weight, bias) + (x:linear(down) * 2):linear(up)):split(72, -1))
      return gate:silu() * value
    end, randn {2, 70, 40}, randn({144, 40}, "bf16", 0.2), randn {144}, randn({8, 40}, "bf16", 0.2),
      randn({144, 8}, "bf16", 0.2))
    assert.equal(fuses, text:find "  matmul_pair matmul_pair silu mul" ~= nil, text)
    assert.matches("backward +matmul_pair", text)
  end, true)

  planned("stays apart if a term is needed, or a factor changes before the sum", function()
    local x, weight = randn({20, 16}, "f32"), randn({16, 16}, "f32")
    for _, fn in ipairs {
      function()
        local first = x:linear(weight)
        return (first + x:matmul(weight)) * first
      end,
      function()
        local own = x:clone()
        local first = own:linear(weight)
        return first + own:mul_(2):matmul(weight)
      end,
    } do
      support.near(tide.capture(fn)(), fn(), 1e-5)
      assert.is_nil(tide.explain(tide.capture(fn)):find "matmul_pair")
    end
  end)
end)

describe("the cross-entropy of a product", function()
  local function gradients(loss_of, x, weight, targets)
    x, weight = x:detach(), weight:detach()
    x.requires_grad, weight.requires_grad = true, true
    local loss, other = loss_of(x, weight, targets)
    return {loss, other or loss, unpack(tide.grad({loss * 3}, {x, weight}))}
  end

  -- The GPU's kernel takes only many logits. Gives whether the plan has it.
  local function is_fused(loss_of, is_large)
    local rows, classes = is_large and 1030 or 9, is_large and 16395 or 12
    local x, weight = randn({2, rows, 16}, is_large and "bf16" or "f32"), randn({classes, 16}, "f32", 0.3)
    local targets = tide.randint(0, classes, {2, rows})
    weight, targets[{1, 2}] = weight:to(x:dtype()), -100
    x[{2, 3}] = weight[targets[{2, 3}]:item() + 1] * -60 -- odds beyond 2^80, unless they are capped
    local step = tide.capture(function() return gradients(loss_of, x, weight, targets) end)
    local expected = gradients(loss_of, x:to "f64", weight:to "f64", targets)
    for i, actual in ipairs(step()) do
      support.near(actual, expected[i]:detach(), not is_large and 1e-4 or i == 1 and 2e-3 or 4e-2, "result " .. i)
    end
    return tide.explain(step):find " linear_cross_entropy " ~= nil
  end

  local function squashed(y) return y:sigmoid() * 20 + y / 4 end
  for name, loss_of in pairs {
    ["a softcap"] = function(x, weight, targets)
      return tide.cross_entropy(15 * (x:linear(weight) / 15):tanh(), targets)
    end,
    ["any function"] = function(x, weight, targets)
      local curve = x:device() == "cuda" and tide.fuse(squashed) or squashed -- the CPU's has its numbers as tensors
      return tide.cross_entropy(curve(x:matmul(weight:transpose())), targets, {reduction = "sum", overwrite = true})
    end,
    ["nothing"] = function(x, weight, targets) return tide.cross_entropy(x:linear(weight), targets, {softcap = 90}) end,
  } do
    planned("keeps no logits, with " .. name .. " between the two", function(fuses)
      assert.equal(fuses, is_fused(loss_of, tide.ones {1}:device() == "cuda"))
    end)
  end

  planned("is left as it is if more depends on the logits, or their gradient is changed", function()
    for _, loss_of in ipairs {
      function(x, weight, targets)
        local logits = x:linear(weight):tanh()
        return tide.cross_entropy(logits, targets), logits:max()
      end,
      function(x, weight, targets)
        local logits = x:linear(weight)
        return tide.cross_entropy(logits, targets) + logits:square():mean()
      end,
      function(x, weight, targets)
        local logits = x:linear(weight)
        logits:register_hook(function(grad) return grad:clamp(-0.01, 0.01) end)
        return tide.cross_entropy(logits * 2, targets)
      end,
      function(x, weight, targets) return tide.cross_entropy(x:linear(weight), targets, {label_smoothing = 0.1}) end,
    } do
      assert.is_false(is_fused(loss_of))
    end
  end)
end)

describe("a planned training step", function()
  local function trainer(wrap)
    tide.seed(2)
    local model = tide.models.Llama {vocab = 32, layers = 4, heads = 4, kv_heads = 2, width = 64, qk_norm = true}
    local optimizer, ids = tide.optim.SGD(model:parameters(), {lr = 0.01}), tide.randint(0, 32, {8, 4})
    return model, wrap(function(clears)
      if clears then
        optimizer:zero_grad()
      end
      model:loss(ids, ids):backward()
      optimizer:step()
    end)
  end

  planned("keeps activations in the gradients that it has cleared, and joins the heads' norms to rotary", function()
    local model, step = trainer(tide.capture)
    local plain, plain_step = trainer(function(fn) return fn end)
    for _, clears in ipairs {true, true, true, true, false, true} do
      step(clears)
      plain_step(clears)
    end
    for i, parameter in ipairs(model:parameters()) do
      support.near(parameter.grad, plain:parameters()[i].grad, 2e-4)
    end
    local text = tide.explain(step, true)
    local function arena(plan_text) return tonumber(plan_text:match "arena of ([%d.]+) MiB") end
    assert.is_true(arena(text) <= arena(tide.explain(step, false)) / 2, text)
    assert.matches("mean [%w ]*rotary_forward", text)
  end)

  planned("keeps the sums for an output layer's gradient in that gradient, and scales them there", function()
    local weight, x, targets = tide.randn({1024, 256}, {requires_grad = true}), tide.randn {4, 256}, tide.arange(4)
    local optimizer = tide.optim.SGD({weight}, {lr = 0})
    local function gradient()
      optimizer:zero_grad()
      tide.linear_cross_entropy(x, weight, targets):backward()
    end
    gradient()
    local expected, step = weight.grad:clone(), tide.capture(gradient)
    for _ = 1, 3 do
      step()
      support.near(weight.grad, expected, 1e-5)
    end
    local text = tide.explain(step)
    assert.is_true(tonumber(text:match "arena of ([%d.]+) MiB") < 0.5, text)
  end)

  planned("normalises a view whose squares overflow", function()
    local x = tide.tensor {{3e30, 4e30, 0}, {3, 4, 0}}
    local y = tide.capture(function() return tide.add_norm(x:narrow(2, 1, 2), nil, {kind = "rms"}) end)()
    support.near(y, tide.tensor {{3, 4}, {3, 4}} / 12.5 ^ 0.5, 1e-5)
  end)
end)
