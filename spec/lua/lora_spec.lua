local files = require "tide.files"
local json = require "tide.json"
local support = require "spec.support"
local tide = require "tide"
local util = require "tide.util"

local fails, near, lora, models = support.fails, support.near, tide.lora, tide.models

local SIZES = {vocab = 23, layers = 2, heads = 2, width = 16}
local FAMILIES = {
  GPT = {context = 16}, Llama = {kv_heads = 1, tied = false}, Hybrid = {state_size = 8}, Qwen2 = {},
  Qwen3_5Moe = {experts = 3, layer_types = {"linear_attention", "full_attention"}}, GptOss = {window = 3, experts = 3},
  Gemma4 = {window = 3, keys_as_values = true, layer_width = 4}, Mamba2 = {state_size = 8, head_size = 8, heads = 4},
  Lfm2 = {layer_types = {"conv", "full_attention"}},
}
local WEIGHTS, CONFIG = "/adapter_model.safetensors", "/adapter_config.json"
local ATTENTION = "base_model.model.model.layers.1.self_attn."

local function new_model(family, changes)
  return models[family or "Llama"](util.merged(SIZES, FAMILIES[family or "Llama"], changes))
end

local function trained(model, options)
  for name, parameter in lora.add(model, options):named_parameters() do
    if name:find "%.lora%.b$" then
      parameter:detach():copy_(tide.randn(parameter:shape()) * 0.1)
    end
  end
  return model
end

local function saved(model, options)
  local folder = support.temporary_folder()
  lora.save(model, folder, options)
  return folder
end

local function batch()
  return tide.randint(0, SIZES.vocab, {2, 6}), tide.randint(0, SIZES.vocab, {2, 6})
end

describe("tide.lora", function()
  for family in pairs(FAMILIES) do
    support.on_both("adapts, saves, loads and merges a " .. family, function()
      local base, ids = new_model(family), batch()
      local start = base(ids)
      near(lora.add(base:clone())(ids), start, 1e-5)
      local model = trained(base:clone(), {rank = 3, alpha = 5})
      local logits, folder = model(ids), saved(model)
      assert.is_true(support.relative_error(logits, start) > 1e-2)
      for name, parameter in model:named_parameters() do
        assert.equal(name:find "%.lora%." ~= nil, parameter.requires_grad, name)
        assert.is_nil(name:find "router%.lora")
      end
      near(lora.load(base:clone(), folder)(ids), logits, 1e-5)
      near(lora.merge(model:clone())(ids), logits, 1e-4)

      -- Each stored weight has gained its own factors' product, and `add` is undone.
      local before, after = support.temporary_folder(), support.temporary_folder()
      local factors = tide.load(folder .. WEIGHTS)
      models.save(base, before)
      models.save(lora.merge(model), after)
      before, after = tide.load(before .. "/model.safetensors"), tide.load(after .. "/model.safetensors")
      for name, weight in pairs(before) do
        local a, b = factors["base_model.model." .. name:gsub("weight$", "lora_A.%0")],
          factors["base_model.model." .. name:gsub("weight$", "lora_B.%0")]
        local change = a and b:matmul(a) * (5 / 3)
        near(after[name], weight + (change and family == "GPT" and change:transpose() or change or 0), 1e-5, name)
      end
      assert.same(base.config, model.config)
      for i, parameter in ipairs(base:parameters()) do
        assert.equal(parameter.requires_grad, model:parameters()[i].requires_grad)
      end
    end)
  end

  for _, case in ipairs {{rank = 8}, {rank = 3, targets = {"q_proj", "v_proj", "1.mlp.up_proj", "lm_head"}}} do
    support.on_cpu("gives the gradients of the merged weights' factors, at rank " .. case.rank, function()
      local model, ids, targets = trained(new_model():to "f64", util.merged(case, {rslora = true, alpha = 3})), batch()
      local merged, count = lora.merge(model:clone()), 0
      merged:loss(ids, targets):backward()
      model:loss(ids, targets):backward()
      local wholes = merged:parameters()
      for name, parameter in merged:named_parameters() do
        wholes[name] = parameter.grad
      end
      for name, layer in model:named_modules() do
        local adapter, scale, row = layer.lora, 3 / math.sqrt(case.rank), 1
        for i, pair in ipairs(adapter and adapter:factors() or {}) do
          local whole = wholes[name .. ".weight"]:narrow(1, adapter.firsts[i] + 1, #pair.b) * scale
          near(adapter.a.grad:split(case.rank)[i], pair.b:transpose():matmul(whole), 1e-9, name)
          near(adapter.b.grad:narrow(1, row, #pair.b), whole:matmul(pair.a:transpose()), 1e-9, name)
          count, row = count + 1, row + #pair.b
        end
      end
      assert.equal(case.targets and 6 or 14, count)
    end)
  end

  for width, length in pairs {[64] = 6, [1024] = 2048} do -- the larger joins each adapter to its layer's product
    support.on_gpu("gives the same gradients in half precision, captured, at width " .. width, function()
      local model = trained(new_model("Qwen2", {width = width, heads = width / 64}), {alpha = 2})
      local ids, targets = unpack(tide.randint(0, SIZES.vocab, {2, 2, length}):unbind())
      local function gradients(copy)
        local learning = {}
        for _, parameter in ipairs(copy:parameters()) do
          learning[#learning + 1] = parameter.requires_grad and parameter or nil
        end
        return tide.grad(copy:loss(ids, targets), learning)
      end
      local expected, half = gradients(model), model:clone():to "bf16"
      for _, recompute in ipairs {false, true} do
        half.config.recompute = recompute
        for i, grad in ipairs(tide.capture(gradients)(half)) do
          near(grad, expected[i], 0.05)
        end
      end
    end)
  end

  support.on_cpu("writes peft's names, shapes and settings", function()
    local folder = saved(trained(new_model(), {rank = 4, dropout = 0.5, targets = {"k_proj"}}), {base = "hf:a/b@v1"})
    local tensors, config = tide.load(folder .. WEIGHTS), json.read("spec", folder .. CONFIG)
    assert.same({4, 16}, tensors[ATTENTION .. "k_proj.lora_A.weight"]:shape())
    assert.same({8, 4}, tensors[ATTENTION .. "k_proj.lora_B.weight"]:shape())
    assert.same({"model.layers.0.self_attn.k_proj", "model.layers.1.self_attn.k_proj"}, config.target_modules)
    assert.same({4, 8, 0.5, "a/b", "v1"},
      {config.r, config.lora_alpha, config.lora_dropout, config.base_model_name_or_path, config.revision})
    local model, ids = lora.load(new_model():eval(), folder), batch()
    near(model(ids), model(ids), 0)
    assert.is_false(model:train()(ids):allclose(model(ids)))
  end)

  support.on_cpu("adapts any module, by its layers' own names", function()
    local base, x = tide.nn.MLP {width = 4, activation = "gelu_tanh"}, tide.randn {3, 4}
    local model = trained(base:clone(), {targets = {"up"}})
    local inner = base.up(x) + 2 * x:linear(model.up.lora.a):linear(model.up.lora.b)
    near(lora.load(base:clone(), saved(model))(x), base.down(inner:gelu {approximate = "tanh"}), 1e-5)
  end)

  support.on_cpu("reads a text model's adapters from among towers", function()
    local base, ids = new_model(), batch()
    local model, tensors = trained(base:clone()), {}
    local folder = saved(model)
    for name, tensor in pairs(tide.load(folder .. WEIGHTS)) do
      tensors[name:gsub("layers", "language_model.layers")] = tensor
      tensors[name:gsub("layers", "visual.blocks")] = tensor
    end
    tide.save(folder .. WEIGHTS, tensors)
    near(lora.load(base, folder)(ids), model(ids), 1e-5)
  end)

  support.on_cpu("refuses by name what it does not have, and leaves the model alone", function()
    local model = new_model()
    local function refused(message, settings, tensors)
      local folder = saved(trained(model:clone(), {rank = 2}))
      files.replace("spec", folder .. CONFIG, json.encode("spec", util.merged(json.read("spec", folder .. CONFIG),
        {rank_pattern = {}, use_dora = false, modules_to_save = json.null}, settings)))
      local all = util.merged(tide.load(folder .. WEIGHTS), tensors)
      for name, tensor in pairs(all) do
        all[name] = tensor or nil
      end
      tide.save(folder .. WEIGHTS, all)
      fails(function() lora.load(model, folder) end, "lora.load: ", message)
      assert.is_true(model.tokens.weight.requires_grad and not model.blocks[1].down.lora)
    end
    for key, value in pairs {
      use_dora = true, bias = "all", peft_type = "IA3", modules_to_save = {"lm_head"}, rank_pattern = {q_proj = 4},
      init_lora_weights = "pissa", a_later_variant = {size = 1}, r = 0,
    } do
      refused(key .. " is ", {[key] = value})
    end
    refused("a rank of 3 need floating point [3,", {r = 3})
    refused("q_proj has no lora_B", nil, {[ATTENTION .. "q_proj.lora_B.weight"] = false})
    refused("lora_embedding_A is not a factor", nil, {["model.embed_tokens.lora_embedding_A"] = tide.ones {2, 23}})
    fails(function() lora.add(model, {targets = {"proj"}}) end, "such as down_proj, gate_proj", "'proj'")
    fails(function() lora.add(model, {rank = 0}) end, "rank")
    fails(function() lora.merge(model) end, "has no adapters")
    fails(function() lora.add(lora.add(model)) end, "has an adapter already")
    fails(function() models.save(model, support.temporary_folder()) end, "merge it")
  end)
end)
