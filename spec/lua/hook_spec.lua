local support = require "spec.support"
local tide = require "tide"
local util = require "tide.util"

local fails, near, nn = support.fails, support.near, tide.nn

local SIZES = {vocab = 11, layers = 2, heads = 2, width = 16, tied = false}

describe("module:hook", function()
  support.on_both("reads and replaces results and arguments, in order, until it is removed", function()
    local layer, x, seen = nn.Linear(3, 2), tide.randn {4, 3}, nil
    local y, doubled = layer(x), layer(2 * x)
    local removers = {
      layer:hook(function(result) return result + 1 end), layer:hook(function(result) seen = result end),
      layer:hook(function(result) return result * 3 end),
      layer:hook(function(input) return 2 * input end, {inputs = true}),
    }
    near(layer(x), 3 * (doubled + 1), 1e-5)
    near(seen, doubled + 1, 1e-5)
    layer(x):sum():backward()
    near(layer.bias.grad, tide.full({2}, 12), 1e-6)
    assert.same({"bias", "weight"}, require("tide.check").sorted_keys(layer:state()))
    for _, i in ipairs {1, 1, 4} do
      removers[i]()
    end
    near(layer(x), 3 * y, 1e-5)
  end)

  support.on_cpu("keeps the results for which it gives nil, and may remove itself", function()
    local block, x = nn.Block {mixer = nn.Attention {width = 4, heads = 1}}, tide.randn {1, 2, 4}
    local branch, remove = block(x), nil
    remove = block:hook(function(_, residual)
      remove()
      return nil, residual * 0
    end)
    local kept, replaced = block(x)
    assert.is_true(kept:allclose(branch) and replaced:abs():sum():item() == 0 and select(2, block(x)):allclose(x))
    block:hook(function() return 1 end)
    fails(function() block(x) end, "hook: what replaces a tensor must be a tensor, got 1")
    fails(function() block:hook "name" end, "hook: fn must be")
  end)

  for family, config in pairs {
    GPT = {context = 8}, Llama = {}, Hybrid = {state_size = 8}, Qwen3_5Moe = {layers = 4, experts = 3}, Mamba2 = {},
    Gemma4 = {window = 3, layer_width = 4, experts = 3, top = 2}, Lfm2 = {layer_types = {"conv", "full_attention"}},
  } do
    support.on_both("fires on every module of a " .. family .. ", fused or not", function()
      local model, ids = tide.models[family](util.merged(SIZES, config)), tide.randint(0, 11, {2, 4})
      local function decode()
        local cache = model:new_cache {batch = 2, capacity = 8}
        model(ids, {cache = cache})
        return function() return model(ids:slice(2, 1, 1), {cache = cache}) end
      end
      local expected, calls = {model:loss(ids, ids), decode()()}, {function() return model:loss(ids, ids) end, decode()}
      local modules, fired = {model = model}, {}
      for name, part in model:named_modules() do
        modules[name] = part
      end
      for name, part in pairs(modules) do
        part:hook(function() fired[name] = true end)
      end
      for i, call in ipairs(calls) do
        near(call(), expected[i], 1e-4)
        for name in pairs(modules) do
          assert.is_truthy(fired[name], name)
          fired[name] = nil
        end
      end
    end)
  end

  support.on_cpu("fires on the norms inside a ParallelNorm", function()
    local norm, x, residual = nn.ParallelNorm(nn.LayerNorm(4), nn.LayerNorm(4)), tide.randn {2, 4}, tide.randn {2, 4}
    norm.first.bias:detach():fill_(2)
    local first, second, sum = norm(x, x, {residual = residual, return_sum = true})
    norm.second:hook(function(y) return -y end)
    near(tide.stack {norm(x, x, {residual = residual, return_sum = true})}, tide.stack {first, -second, sum}, 1e-5)
    assert.equal(2, select("#", norm(x, x)))
  end)

  support.on_both("is followed by a captured function, with its variables", function()
    local model, x, factor = tide.models.Llama(SIZES), tide.randint(0, 11, {1, 3}), 2
    local run = tide.capture(function() return tide.no_grad(model, x) end)
    local function settles_at(expected)
      for _ = 1, 3 do
        near(run(), expected, 1e-4)
      end
    end
    local plain = run():clone()
    settles_at(plain)
    local remove = model.output:hook(function(y) return y * factor end)
    settles_at(2 * plain)
    factor = 3
    settles_at(3 * plain)
    remove()
    settles_at(plain)
  end)
end)

describe("module:clone", function()
  support.on_both("shares no tensor, and keeps ties, marks and modes but no gradient or hook", function()
    local layer, x = nn.Linear(3, 3), tide.randn {2, 3}
    local model = nn.Sequential(layer, nn.LayerNorm(3):eval(), layer, nn.Linear(3, 3))
    model[4].weight, model[4].bias.requires_grad, model.counts = layer.weight, false, {tide.arange(3)}
    local y = model(x)
    y:sum():backward()
    model:hook(function() error "copied" end)
    local copy = model:clone()
    for _, tensor in pairs(model:state()) do
      tensor:zero_()
    end
    near(copy(x), y, 1e-6)
    assert.is_true(copy[1] == copy[3] and rawequal(copy[1].weight, copy[4].weight) and copy[1].weight.requires_grad)
    assert.same({{0, 1, 2}, false, false, #model:parameters()},
      {copy.counts[1]:totable(), copy[4].bias.requires_grad, copy[2].training, #copy:parameters()})
    assert.is_nil(copy[1].weight.grad)
    assert.same({"f32", "bf16", "f32"}, {copy:to("bf16")[2].weight:dtype(), copy[1].bias:dtype(), layer.bias:dtype()})
  end)
end)
