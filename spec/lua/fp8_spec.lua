local support = require "spec.support"
local tide = require "tide"

local nn = tide.nn
local has_products = not support.has_gpu or tide.gpu().architecture >= 89
local on_both, on_gpu = has_products and support.on_both or support.on_cpu, has_products and support.on_gpu or type

local function llama(changes)
  tide.seed(3)
  local config = {vocab = 50, layers = 2, heads = 2, width = 32, hidden = 48, tied = false}
  for key, value in pairs(changes or {}) do
    config[key] = value
  end
  return tide.models.Llama(config):to "bf16"
end

local function converted(model)
  local names = {}
  for name, layer in model:named_modules() do
    names[#names + 1] = rawget(layer, "forward") and name or nil
  end
  return names
end

local function train(model, steps, wrap)
  local optimizer, losses = tide.optim.AdamW(model:parameters(), {lr = 1e-2, clip = 1}), {}
  local step = (wrap or assert)(function(ids)
    optimizer:zero_grad()
    local loss = model:loss(ids, (ids + 1) % 50)
    loss:backward()
    optimizer:step()
    return loss
  end)
  for i = 1, steps do
    losses[i] = step(tide.randint(0, 50, {3, 11}, {generator = tide.Generator(i)})):item()
  end
  return losses, optimizer
end

describe("nn.fp8", function()
  support.on_cpu("converts the blocks' layers, or all but routers, or those chosen", function()
    assert.same({"blocks.1.attention.out", "blocks.1.attention.qkv", "blocks.1.down", "blocks.1.gate_up"},
      converted(nn.fp8(llama {layers = 1})))
    assert.same({"output"}, converted(nn.fp8(llama(), {filter = function(name) return name == "output" end})))
    local model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    model.router = nn.Linear(2, 2)
    assert.same({"1"}, converted(nn.fp8(nn.fp8(model))))
    support.fails(function() nn.fp8(nn.LayerNorm(2)) end, "fp8: this LayerNorm has no Linear layer")
    support.fails(function() nn.fp8(nn.Linear(2, 2):to "f64") end, "fp8: each layer's weight must be f32, f16 or bf16")
    support.fails(function() nn.fp8 {} end, "fp8: model must be a module")
  end)

  on_both("rounds in training alone, also in an MLP and in a function that was captured before", function()
    local layer, x = nn.MLP {width = 16, activation = "gelu_tanh"}, tide.randn {5, 16}
    local run = tide.capture(function() return layer(x):detach() end)
    local exact = run():clone()
    nn.fp8(layer)
    local error = support.relative_error(run(), exact)
    assert.is_true(error > 0.01 and error < 0.1, error)
    support.near(tide.no_grad(layer, x), exact, 1e-5)
    support.near(layer:eval()(x), exact, 1e-5)
  end)

  on_both("trains as bf16 does: eagerly, captured, recomputed, and with odd sizes", function()
    for _, case in ipairs {{{}}, {{}, tide.capture}, {{recompute = true, width = 28, hidden = 37}}} do
      local expected, losses = train(llama(case[1]), 12), train(nn.fp8(llama(case[1])), 12, case[2])
      assert.is_true(losses[12] < 0.7 * losses[1] and losses[1] ~= expected[1])
      support.near(tide.tensor(losses), tide.tensor(expected), 0.02)
    end
  end)

  on_both("leaves the state, saving and generation as they were", function()
    local model, folder, prompt = nn.fp8(llama()), support.temporary_folder(), tide.randint(0, 50, {1, 4})
    local _, optimizer = train(model, 2)
    assert.equal("f32", optimizer:state()["blocks.1.down.weight.master"]:dtype())
    tide.models.save(model, folder)
    for _, plain in ipairs {llama():load_state(model:state()), (tide.models.load(folder, {dtype = "bf16"}))} do
      local options = {max_tokens = 4, temperature = 0}
      assert.same(tide.generate(plain, prompt:totable(), options), tide.generate(model, prompt:totable(), options))
    end
  end)

  on_both("skips a step whose gradient overflows, and goes on", function()
    local layer, x = nn.fp8(nn.Linear(16, 16, {bias = false})), tide.randn {4, 16}
    local optimizer = tide.optim.AdamW(layer:parameters())
    for _, size in ipairs {1, math.huge, 1} do
      optimizer:zero_grad()
      layer(x):backward(tide.full({4, 16}, size))
      optimizer:step()
    end
    assert.same({1, true}, {optimizer:skipped_steps(), layer.weight:isfinite():all():item()})
  end)

  on_gpu("computes a cast's input in its kernel, where nothing else needs that", function()
    local kept
    for _, case in ipairs {
      {fused = 2, hidden = 144, function(h) return h:narrow(2, 1, 144):silu() * h:narrow(2, 145, 144) end},
      {fused = 1, hidden = 20, function(h) return h:narrow(2, 1, 20):silu() * h:narrow(2, 21, 20) end},
      {fused = 2, hidden = 38, function(h) return h:relu():square() * 0.5 * h:detach()[1] end, outputs = 38},
      {fused = 1, hidden = 32, function(h)
        kept = (h * 3):detach()
        return h * 3 + kept
      end, outputs = 32},
    } do
      local up = nn.fp8(nn.Linear(32, case.outputs or 2 * case.hidden, {bias = false}):to "bf16")
      local down, grad = nn.fp8(nn.Linear(case.hidden, 16):to "bf16"), tide.randn({130, 16}, {dtype = "bf16"})
      local function run(x)
        local y = down(case[1](up(x)))
        return y:detach(), unpack(tide.grad(y, {up.weight, down.weight}, {grads = {grad}}))
      end
      local captured, x = tide.capture(run), tide.randn({130, 32}, {dtype = "bf16"})
      assert.equal(case.fused, select(2, tide.explain(captured, x):gsub("%S quantize", "")))
      for _, size in ipairs {1, 1, 100, 0.01} do
        local expected = {run(x * size)}
        for i, result in ipairs {captured(x * size)} do
          support.near(result, expected[i], 0.03, "result " .. i)
        end
      end
    end
  end)
end)
