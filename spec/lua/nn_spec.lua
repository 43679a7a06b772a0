local support = require "spec.support"
local tide = require "tide"

local nn = tide.nn

local function names(iterator)
  local list = {}
  for name in iterator do
    list[#list + 1] = name
  end
  return list
end

local function holding(layer, values)
  for name, value in pairs(values) do
    values[name] = tide.tensor(value)
  end
  return layer:load_state(values)
end

describe("layers", function()
  support.on_both("Linear is x weight^T + bias", function()
    local layer = holding(nn.Linear(2, 3), {weight = {{1, 2}, {3, 4}, {5, 6}}, bias = {10, 20, 30}})
    local y = layer(tide.tensor {{{1, -2}}})
    y:sum():backward()
    assert.same({{{7, 15, 23}}}, y:totable())
    assert.same({{{1, -2}, {1, -2}, {1, -2}}, {1, 1, 1}}, {layer.weight.grad:totable(), layer.bias.grad:totable()})
    assert.is_nil(nn.Linear(2, 3, {bias = false}).bias)
    assert.near(0.1, nn.Linear(100, 100).weight:abs():max():item(), 1e-3)
    assert.near(0.25, nn.Linear(100, 100, {std = 0.5}).weight:var():item(), 0.02)
  end)

  support.on_both("Embedding looks rows up from 0", function()
    local layer = holding(nn.Embedding(3, 2), {weight = {{1, 2}, {3, 4}, {5, 6}}})
    local y = layer(tide.tensor({2, 0, 2}, {dtype = "i64"}))
    y:sum():backward()
    assert.same({{{5, 6}, {1, 2}, {5, 6}}, {{1, 1}, {0, 0}, {2, 2}}}, {y:totable(), layer.weight.grad:totable()})
  end)

  support.on_both("LayerNorm and RMSNorm normalise the last dimension", function()
    local x = tide.tensor {{1, 7}}
    local layer = holding(nn.LayerNorm(2, {eps = 7}), {weight = {4, 8}, bias = {1, 2}})
    support.near(layer(x), tide.tensor {{-2, 8}}, 1e-5)
    support.near(nn.RMSNorm(2)(x), tide.tensor {{0.2, 1.4}}, 1e-5)
    assert.same({"weight"}, names(nn.RMSNorm(2):named_parameters()))
  end)

  support.on_both("Attention is causal softmax attention between two projections", function()
    local layer, x = nn.Attention {width = 8, heads = 2, kv_heads = 1, causal = true}, tide.randn {1, 5, 8}
    local qkv, heads = layer.qkv(x)[1], {}
    for head = 1, 2 do
      local scores = qkv:narrow(2, 4 * head - 3, 4):matmul(qkv:narrow(2, 9, 4):transpose(1, 2)) / 2
      local weights = scores:exp():tril()
      heads[head] = (weights / weights:sum(2, {keepdim = true})):matmul(qkv:narrow(2, 13, 4))
    end
    support.near(layer(x)[1], layer.out(tide.cat(heads, 2)), 1e-4)
  end)

  support.on_both("Attention with qk_norm normalises each head of q and k before it turns them", function()
    local layer = nn.Attention {width = 8, heads = 2, kv_heads = 1, qk_norm = true, eps = 0.5, rotary = {}}
    local x = tide.randn {1, 5, 8}
    local projected = layer.qkv(x):reshape(1, 5, 4, 4):split({2, 1, 1}, 3)
    for i, norm in ipairs {layer.q_norm, layer.k_norm} do
      norm.weight:detach():copy_(tide.randn {4})
      local unit = projected[i] / (projected[i]:square():mean(-1, {keepdim = true}) + 0.5):sqrt()
      support.near((select(i, layer:project(x))), (unit * norm.weight):rotary(), 1e-4)
    end
  end)

  support.on_both("Attention passes on the results that are asked for", function()
    local layer, x = nn.Attention {width = 8, heads = 2, dropout = 0.5}, tide.randn {1, 3, 8}
    local _, lse, mask = layer(x, {return_lse = true, return_mask = true})
    assert.same({{1, 2, 3}, {1, 2, 3, 3}, 1}, {lse:shape(), mask:shape(), select("#", layer(x))})
  end)

  support.on_both("MLP and Sequential call their parts in turn", function()
    local mlp = holding(nn.MLP {width = 1, hidden = 2, activation = "relu", bias = false},
      {["up.weight"] = {{1}, {-1}}, ["down.weight"] = {{2, 3}}})
    assert.same({{-2}, {-6}}, nn.Sequential(mlp, tide.neg)(tide.tensor {{1}, {-2}}):totable())
    assert.same({12, 3}, nn.MLP {width = 3}.up.weight:shape())
  end)

  support.on_both("dropout applies only in training", function()
    local x, dropout = tide.randn {1, 32, 8}, nn.Dropout(0.5)
    local layers = {dropout, nn.MLP {width = 8, dropout = 0.5}, nn.Attention {width = 8, heads = 2, dropout = 0.5}}
    local model = nn.Sequential(layers)
    for _, layer in ipairs(layers) do
      model:eval()
      assert.same(layer(x):totable(), layer(x):totable())
      model:train()
      assert.are_not.same(layer(x):totable(), layer(x):totable())
    end
    assert.equal(2, dropout(tide.ones {100}):max():item())
  end)

  support.on_cpu("refuse bad arguments", function()
    support.fails(function() nn.Sequential {tide.neg, last = tide.neg} end, "must be a list", "'last'")
    support.fails(function() nn.Linear(1, 1).parameters() end, "parameters: self must be a module, got nil", "colon")
    support.fails(function() nn.Linear(0, 2) end, "Linear: inputs must be an integer of at least 1")
    support.fails(function() nn.Attention {width = 10, heads = 3} end, "a multiple of the 3 heads")
    support.fails(function() nn.Attention {width = 8, heads = 2, casual = true} end, "casual", "causal")
    support.fails(function() nn.MLP {width = 2, activation = "swish"} end, "one of gelu")
    support.fails(function() nn.Dropout(1.5) end, "from 0 to 1")
    support.fails(function() nn.Sequential(tide.neg, 3) end, "layer 2")
    support.fails(function() nn.Module "Bare"()() end, "Bare", "no forward")
  end)
end)

describe("a module", function()
  local Net = nn.Module("Net")

  function Net:init()
    self.tokens, self.head = nn.Embedding(3, 2), nn.Linear(2, 3, {bias = false})
    self.head.weight = self.tokens.weight
    self.blocks = {nn.LayerNorm(2), nn.Linear(2, 2)}
    self.blocks[1].owner, self.count = self, tide.arange(2)
  end

  support.on_cpu("lists its members by name, with tied weights once", function()
    local net = Net()
    assert.same({"blocks.1.bias", "blocks.1.weight", "blocks.2.bias", "blocks.2.weight", "head.weight"},
      names(net:named_parameters()))
    assert.same({"blocks.1", "blocks.2", "head", "tokens"}, names(net:named_modules()))
    assert.is_true(#net:parameters() == 5 and rawequal(net:parameters()[5], net.tokens.weight))
  end)

  support.on_both("takes another's state through a file", function()
    local source, target, path = Net(), Net(), support.temporary_file()
    source.count:fill_(9)
    tide.save(path, source:state())
    target:load_state(tide.load(path, {device = "cpu"}))
    assert.same({source.head.weight:totable(), {9, 9}}, {target.tokens.weight:totable(), target.count:totable()})
    assert.is_true(target.tokens.weight.requires_grad)
  end)

  support.on_both("is unchanged by a state that does not fit", function()
    local layer, weight = holding(nn.Linear(1, 1), {weight = {{1}}, bias = {2}}), tide.tensor {{5}}
    support.fails(function() layer:load_state {weight = weight} end, "bias is missing")
    support.fails(function() layer:load_state {weight = weight, bias = weight} end, "bias must be", "shape [1]")
    support.fails(function() layer:load_state {weight = weight, bias = weight[1], gain = weight} end, "named gain")
    assert.same({1, 2}, {layer.weight:item(), layer.bias:item()})
    layer:load_state({weight = weight, gain = weight}, {strict = false})
    assert.same({5, 2}, {layer.weight:item(), layer.bias:item()})
  end)

  support.on_both("refuses different values for tied names", function()
    local layer, values = holding(nn.Linear(1, 1), {weight = {{1}}, bias = {2}}), tide.tensor {{0 / 0}}
    for _, twin in ipairs {layer.weight, layer.weight:detach()} do
      layer.twin = twin
      support.fails(function() layer:load_state {bias = values[1], twin = values, weight = tide.ones {1, 1}} end,
        "twin and weight are tied")
      assert.same({1, 2}, {layer.weight:item(), layer.bias:item()})
    end
    layer:load_state {bias = values[1], twin = values, weight = values:clone()}
    assert.is_true(layer.weight:isnan():item())
  end)

  support.on_both("loads from its own tensors under other names", function()
    local layer = holding(nn.Linear(1, 1), {weight = {{1}}, bias = {2}})
    layer:load_state {weight = layer.bias:unsqueeze(1), bias = layer.weight[1]}
    assert.same({2, 1}, {layer.weight:item(), layer.bias:item()})
  end)

  support.on_both("converts in place, sparing f32 parameters and integers", function()
    local net = Net()
    local function dtypes()
      return {net.head.weight:dtype(), net.tokens.weight:dtype(), net.blocks[1].weight:dtype(), net.count:dtype()}
    end
    net.head.weight:sum():backward()
    net:to("bf16")
    assert.same({"bf16", "bf16", "f32", "i64"}, dtypes())
    assert.same({"f32", 6}, {net.head.weight.grad:dtype(), net.head.weight.grad:sum():item()})
    net:to("f64", "cpu")
    assert.same({"f64", "f64", "f64", "i64"}, dtypes())
    assert.same({"cpu", "cpu"}, {net.count:device(), net.head.weight.grad:device()})
    support.fails(function() net:to("i32") end, "floating point")
  end)

  support.on_cpu("prints its tensors", function()
    assert.equal("Linear, 9 parameters\n  bias  f32 [3]\n  weight  f32 [3,2]", tostring(nn.Linear(2, 3)))
  end)
end)
