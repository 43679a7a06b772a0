local reference = require "spec.reference.experts"
local support = require "spec.support"
local tide = require "tide"

local fails, i32, maybe, pick, random = support.fails, support.i32, support.maybe, support.pick, support.random

local function dtypes_on(device)
  return device == "cpu" and support.FLOATS or {"f32", "bf16", "f16"}
end

local function randn(shape, dtype, scale)
  return (tide.randn(shape) * (scale or 1)):to(dtype)
end

local function offsets_of(sizes)
  local offsets = {0}
  for group, size in ipairs(sizes) do
    offsets[group + 1] = offsets[group] + size
  end
  return offsets
end

local function grouped(x, weight, offsets, bias)
  return tide.grouped_linear(x, weight, offsets, {bias = bias})
end

local function mixture(x, gate_up, down, chosen, weights, gate_up_bias, down_bias, activation)
  return tide.experts(x, gate_up, down, chosen, weights,
    {gate_up_bias = gate_up_bias, down_bias = down_bias, activation = activation})
end

-- As gpt-oss has it.
local function clamped(gate, up)
  gate = gate:minimum(1.5)
  return gate * (1.702 * gate):sigmoid() * (up:clamp(-1.5, 1.5) + 1)
end

-- As support.matches_cpu, whose random strides would mostly keep Hopper's kernel from running.
local function matches_as_laid_out(what, tolerance, op, ...)
  local actual = support.results(op, {...}, tide.detach)
  for i, expected in ipairs(support.results(op, {...}, support.exact_on_cpu)) do
    support.near(actual[i], expected, tolerance, ("%s, result %d"):format(what, i))
  end
end

local function mixture_inputs(dtype, tokens, width, hidden, count, top)
  return randn({tokens, width}, dtype), randn({count, 2 * hidden, width}, dtype, width ^ -0.5),
    randn({count, width, hidden}, dtype, hidden ^ -0.5), tide.randint(0, count, {tokens, top}), tide.rand {tokens, top}
end

describe("grouped_linear", function()
  support.on_both("agrees with its definition, with empty groups and spare rows", function(device)
    for _, dtype in ipairs(dtypes_on(device)) do
      for _ = 1, device == "cpu" and 5 or 2 do
        local groups, inputs, outputs, sizes = math.random(4), pick {1, 5, 8}, pick {1, 3, 8}, {}
        for group = 1, groups do
          sizes[group] = pick {0, 1, 2, 5}
        end
        local offsets = offsets_of(sizes)
        support.agrees("grouped_linear", dtype, function(x, weight, bias)
          return grouped(x, weight, support.strided(i32(offsets):to("f32")):to("i32"), bias)
        end, function(x, weight, bias)
          return reference.grouped_linear(x, weight, offsets, bias)
        end, random {offsets[#offsets] + math.random(2), inputs}, random {groups, outputs, inputs},
          maybe(random {groups, outputs}))
      end
    end
  end)

  support.on_gpu("matches the CPU across tiles and their tails", function()
    for _, case in ipairs {
      {"bf16", {300, 0, 1, 128, 77}, 200, 264}, {"f16", {0, 515, 0}, 72, 136}, {"f32", {129, 40}, 70, 131},
      {"bf16", {5, 190, 63}, 67, 130}, {"bf16", {700, 0, 1, 256, 333}, 328, 520},
    } do
      local dtype, sizes, inputs, outputs = unpack(case)
      local offsets = offsets_of(sizes)
      local matches = inputs == 328 and matches_as_laid_out or support.matches_cpu
      matches(dtype, support.TOLERANCE[dtype] / 4, function(x, weight, bias)
        return grouped(x, weight, i32(offsets):to(x:device()), bias)
      end, randn({offsets[#offsets] + 3, inputs}, dtype), randn({#sizes, outputs, inputs}, dtype),
        randn({#sizes, outputs}, dtype))
    end
  end)

  support.on_both("keeps a NaN within its group, and adds to a gradient that is there", function()
    local x, weight = tide.ones({700, 64}, {dtype = "bf16"}), tide.ones({3, 64, 64}, {dtype = "bf16"})
    x:narrow(1, 301, 1):fill_(0 / 0)
    x:narrow(1, 691, 10):fill_(0 / 0)
    weight.requires_grad = true
    for _ = 1, 2 do
      local y = grouped(x, weight, i32 {0, 300, 301, 690})
      assert.same({64, 0}, {y:ne(y):sum():item(), y:narrow(1, 691, 10):abs():sum():item()})
      y:backward(tide.ones_like(y))
    end
    assert.same({600, 600, 778, 778}, {weight.grad[1]:min():item(), weight.grad[1]:max():item(),
      weight.grad[3]:min():item(), weight.grad[3]:max():item()})
  end)

  support.on_both("takes empty tensors", function()
    for _, sizes in ipairs {{0, 3, 4}, {2, 0, 4}, {2, 3, 0}} do
      local total, inputs, outputs = unpack(sizes)
      local x, weight = tide.ones({total, inputs}, {requires_grad = true}), tide.ones {2, outputs, inputs}
      weight.requires_grad = true
      local y = grouped(x, weight, i32 {0, total, total})
      y:sum():backward()
      assert.same({total, outputs}, y:shape())
      assert.same({0, 0, 0}, {y:sum():item(), x.grad:sum():item(), weight.grad:sum():item()})
    end
  end)

  support.on_both("refuses bad arguments, and reports bad offsets", function(device)
    for _, dtype in ipairs {"f32", "bf16"} do
      local x, weight = randn({600, 64}, dtype), randn({3, 64, 64}, dtype)
      for _, offsets in ipairs {{0, 400, 2, 600}, {1, 2, 3, 600}, {0, 2, 3, 601}, {0, -9, 2 ^ 31 - 1, 600}} do
        fails(function() grouped(x, weight, i32(offsets)) end, "grouped_linear", "offsets holds")
        fails(function() tide.kernels.grouped_outer(x, x, i32(offsets)) end, "offsets holds")
      end
      fails(function() tide.kernels.grouped_linear_forward(x, weight, i32 {0, 1, 2, 2}, i32 {0, 600}) end,
        "picks holds 600")
    end
    local x, weight, offsets = tide.ones {6, 4}, tide.ones {3, 2, 4}, i32 {0, 1, 2, 6}
    assert.equal(48, grouped(x, weight, offsets):sum():item())
    fails(function() grouped(x, weight, i32 {0, 6}) end, "offsets must have shape [4]")
    fails(function() grouped(x, weight, offsets:to("i64")) end, "offsets must be i32")
    fails(function() grouped(x, weight[1], offsets) end, "[total,in] and [groups,out,in]")
    fails(function() grouped(x, weight:to("bf16"), offsets) end, "x is f32, but weight is bf16")
    fails(function() grouped(x, weight, offsets, tide.ones {2}) end, "bias must have shape [3,2]")
    if device == "cuda" then
      fails(function() grouped(x:to("f64"), weight:to("f64"), offsets) end, "f64, for which the GPU has no kernel")
    end
  end)

  support.on_gpu("reaches rows past 2^31 elements #large", function()
    local rows, weight = 2 ^ 21 + 300, randn({2, 1024, 1024}, "bf16", 1 / 32)
    local x = tide.randn({rows, 1024}, {dtype = "bf16"})
    local y, last = grouped(x, weight, i32 {0, rows - 200, rows}), x:narrow(1, rows - 199, 200)
    support.near(y:narrow(1, rows - 199, 200), last:linear(weight[2]), 1e-2)
    support.near(tide.kernels.grouped_outer(x, x, i32 {0, rows - 200, rows})[2], last:transpose():matmul(last), 1e-2)
  end)
end)

describe("experts", function()
  support.on_both("agrees with its definition, with biases and any activation", function(device)
    for _, dtype in ipairs(dtypes_on(device)) do
      for trial = 1, device == "cpu" and 4 or 1 do
        local tokens, count, top = math.random(6), math.random(5), math.random(5)
        local width, hidden, own = pick {3, 8}, pick {1, 8}, trial % 2 == 0 or dtype == "f16"
        support.agrees("experts", dtype, function(x, gate_up, down, chosen, weights, gate_up_bias, down_bias)
          return mixture(x, gate_up, down, chosen, weights, gate_up_bias, down_bias, own and function(gate, up)
            return gate:tanh() * (up + 0.5)
          end or nil)
        end, function(x, gate_up, down, chosen, weights, gate_up_bias, down_bias)
          return reference.experts(x, gate_up, down, chosen, weights, gate_up_bias, down_bias, function(gate, up)
            return own and math.tanh(gate) * (up + 0.5) or reference.swiglu(gate, up)
          end)
        end, random {tokens, width}, random({count, 2 * hidden, width}, -0.5, 0.5), random {count, width, hidden},
          support.integers({tokens, top}, 0, count - 1, pick {"i64", "i32"}), random {tokens, top},
          maybe(random {count, 2 * hidden}), maybe(random {count, width}))
      end
    end
  end)

  support.on_gpu("matches the CPU across tiles, however the load lies", function()
    support.matches_cpu("f32", 1e-5, mixture, mixture_inputs("f32", 150, 36, 20, 300, 3))
    support.matches_cpu("odd sizes", 1e-2, mixture, mixture_inputs("bf16", 150, 70, 35, 3, 2))
    local x, gate_up, down, chosen, weights = mixture_inputs("bf16", 500, 264, 136, 4, 2)
    support.matches_cpu("strided", 1e-2, mixture, x, gate_up, down, chosen, weights)
    matches_as_laid_out("spread", 1e-2, mixture, x, gate_up, down, chosen, weights)
    matches_as_laid_out("one has all", 1e-2, mixture, x, gate_up, down, tide.full_like(chosen, 2), weights)
    matches_as_laid_out("wide", 1e-2, mixture, mixture_inputs("bf16", 70, 40, 1288, 2, 2))
  end)

  support.on_gpu("matches the CPU with biases, transposed weights, frozen weights and no gradients", function()
    local x, gate_up, down, chosen, weights = mixture_inputs("f16", 300, 136, 200, 5, 3)
    gate_up, down = gate_up:transpose():contiguous():transpose(), down:transpose():contiguous():transpose()
    matches_as_laid_out("biases", 2e-2, function(a, b, c, d, e, f, g)
      return mixture(a, b, c, d, e, f, g, clamped)
    end, x, gate_up, down, chosen, weights, randn({5, 400}, "f16"), randn({5, 136}, "f32"))
    matches_as_laid_out("frozen", 2e-3, function(a, e)
      local b, c, d = gate_up:to(a:dtype(), a:device()), down:to(a:dtype(), a:device()), chosen:to(a:device())
      local function gate_alone(gate) return gate:gelu() end
      return mixture(a, b, c, d, e, nil, nil, gate_alone) + tide.no_grad(mixture, a, b, c, d, e)
    end, x, weights)
  end)

  support.on_both("trains a tensor that the activation uses", function()
    local x, gate_up, down, chosen, weights = mixture_inputs("bf16", 600, 64, 64, 3, 2)
    local scale = tide.ones({}, {requires_grad = true})
    local y = mixture(x, gate_up, down, chosen, weights, nil, nil, function(gate, up) return gate * up * scale end)
    y:backward(y:detach())
    support.near(scale.grad, (y:to("f32") ^ 2):sum(), 1e-2)
  end)

  support.on_both("gives the same bits each time, captured or not, as the choices change", function()
    tide.deterministic(true)
    local x, gate_up, down, _, weights = mixture_inputs("bf16", 300, 64, 64, 4, 2)
    local inputs, grad = {x, gate_up, down, weights}, randn({300, 64}, "bf16")
    for _, input in ipairs(inputs) do
      input.requires_grad = true
    end
    local function run(chosen)
      local y = mixture(x, gate_up, down, chosen, weights)
      return y:detach(), unpack(tide.grad({y}, inputs, {grads = {grad}}))
    end
    local captured = tide.capture(run)
    for _, most in ipairs {4, 1, 3} do
      local chosen = tide.randint(0, most, {300, 2})
      local first, again, planned = {run(chosen)}, {run(chosen)}, {captured(chosen)}
      for i, result in ipairs(first) do
        assert.is_true(result:eq(again[i]):all():item())
        support.near(planned[i], result, 1e-2)
      end
    end
  end)

  support.on_both("leaves no old gradient with an expert that a captured step gives no tokens", function()
    for _, dtype in ipairs {"bf16", "f32"} do
      local x, gate_up, down, chosen, weights = mixture_inputs(dtype, 300, 64, 64, 3, 2)
      gate_up.requires_grad, down.requires_grad = true, true
      local optimizer, grad = tide.optim.SGD {gate_up, down}, randn({300, 64}, dtype)
      local step = tide.capture(function(ids)
        optimizer:zero_grad()
        mixture(x, gate_up, down, ids, weights):backward(grad)
      end)
      for _, ids in ipairs {chosen, chosen, chosen % 2} do
        step(ids)
        local expected = tide.grad({mixture(x, gate_up, down, ids, weights)}, {gate_up, down}, {grads = {grad}})
        support.near(gate_up.grad, expected[1], 1e-2)
        support.near(down.grad, expected[2], 1e-2)
      end
      assert.equal(0, down.grad[3]:abs():sum():item())
    end
  end)

  support.on_both("takes no tokens, and no choices", function()
    for _, sizes in ipairs {{0, 2}, {3, 0}} do
      local results = support.results(mixture, {mixture_inputs("bf16", sizes[1], 8, 8, 2, sizes[2])}, tide.detach)
      assert.same({sizes[1], 8}, results[1]:shape())
      for _, result in ipairs(results) do
        assert.equal(0, result:abs():sum():item())
      end
    end
  end)

  support.on_both("refuses bad arguments, and reports a bad id", function()
    local x, gate_up, down, chosen, weights = mixture_inputs("bf16", 300, 64, 64, 3, 2)
    for _, id in ipairs {3, -1, 256, 2 ^ 32} do
      local bad = chosen:clone()
      bad[{7, 2}] = id
      fails(function() mixture(x, gate_up, down, bad, weights) end, "experts", ("chosen holds %d"):format(id))
    end
    assert.is_true(mixture(x, gate_up, down, chosen, weights):isfinite():all():item())
    fails(function() mixture(x:unsqueeze(1), gate_up, down, chosen, weights) end, "experts: x must be [T,C]")
    fails(function() mixture(x, down, down, chosen, weights) end, "gate_up must be [3,128,64]")
    fails(function() mixture(x, gate_up, down:to("f32"), chosen, weights) end, "down must be bf16")
    fails(function() mixture(x, gate_up, down, weights, weights) end, "experts: chosen must be i64, i32 or u8")
    fails(function() mixture(x, gate_up, down, chosen, weights[1]) end, "weights must be [300,2]")
    fails(function() mixture(x, gate_up, down, chosen, weights, weights) end, "gate_up_bias must be [3,128]")
    fails(function() mixture(x, gate_up, down, chosen, weights, nil, nil, function() return 1 end) end,
      "the activation's result must be computed from gate and up")
  end)
end)

describe("nn.Experts", function()
  support.on_both("routes, adds its shared experts, and gives the losses of their definitions", function()
    for _, normalize in ipairs {true, false} do
      local layer = tide.nn.Experts {
        width = 6, hidden = 4, experts = 5, top = 2, shared = 2, bias = true, normalize = normalize, balance = 0.3,
        z_loss = 0.2,
      }
      local x = tide.randn {2, 7, 6}
      local loss, y = tide.nn.router_loss(layer, x)
      local rows = x:reshape {14, 6}
      local exponentials = layer.router(rows):exp()
      local probabilities = exponentials / exponentials:sum(2, {keepdim = true})
      local used = probabilities:ge(probabilities:sort():narrow(2, 4, 1)):to("f32")
      local weights = probabilities * used / (normalize and (probabilities * used):sum(2, {keepdim = true}) or 1)
      local function gated(both)
        local gate, up = unpack(both:split(both:size(2) / 2, 2))
        return gate:silu() * up
      end
      local expected = layer.shared.down(gated(layer.shared.gate_up(rows)))
      for e = 1, 5 do
        local hidden = gated(rows:linear(layer.gate_up[e], layer.gate_up_bias[e]))
        expected = expected + hidden:linear(layer.down[e], layer.down_bias[e]) * weights:narrow(2, e, 1)
      end
      local expected_loss = 0.3 * 5 * (used:mean(1) / 2 * probabilities:mean(1)):sum()
        + 0.2 * (exponentials:sum(2):log() ^ 2):mean()
      support.near(y, expected:reshape {2, 7, 6}, 1e-5)
      support.near(loss, expected_loss, 1e-5)
      local wanted = tide.grad((expected ^ 2):sum() + expected_loss, layer:parameters())
      loss, y = tide.nn.router_loss(tide.recompute, layer, x)
      for i, grad in ipairs(tide.grad((y ^ 2):sum() + loss, layer:parameters())) do
        support.near(grad, wanted[i], 1e-4)
      end
      assert.equal(0, (tide.nn.router_loss(layer:eval(), x)))
    end
    fails(function() tide.nn.Experts {width = 4, hidden = 4, experts = 2, top = 3} end, "Experts: top")
  end)

  support.on_both("trains under capture, and its balancing loss evens a load that starts lopsided", function()
    local x = tide.randn {256, 16} + 1
    local target = x:linear(tide.randn {16, 16} / 4):tanh()
    local function train(balance)
      tide.seed(3)
      local layer = tide.nn.Experts {width = 16, hidden = 16, experts = 8, top = 2, balance = balance}
      layer.router.weight:detach():narrow(1, 1, 2):add_(0.3)
      local optimizer = tide.optim.AdamW(layer:parameters(), {lr = 0.02})
      local step = tide.capture(function()
        optimizer:zero_grad()
        local extra, y = tide.nn.router_loss(layer, x)
        local loss = ((y - target) ^ 2):mean()
        tide.backward(loss + extra)
        optimizer:step()
        return loss:detach()
      end)
      local first = step():item()
      for _ = 1, 60 do
        step()
      end
      assert.is_true(step():item() < first / 5)
      return layer:route(x):bincount {length = 8}:max():item() / 64
    end
    assert.is_true(train(0) > 2.5)
    assert.is_true(train(0.1) < 1.3)
  end)

  support.on_cpu("stands in for a block's MLP", function()
    local model = tide.models.GPT {vocab = 11, context = 8, layers = 2, heads = 2, width = 8, recompute = true}
    for _, block in ipairs(model.blocks) do
      block.mlp = tide.nn.Experts {width = 8, hidden = 4, experts = 4, top = 2, balance = 1}
    end
    local ids = tide.randint(0, 11, {3, 8})
    local extra, loss = tide.nn.router_loss(model.loss, model, ids, ids)
    tide.backward(loss + extra)
    assert.near(2.2, extra:item(), 0.3)
    assert.is_true(model.blocks[1].mlp.down.grad:norm():item() > 0)
  end)
end)
