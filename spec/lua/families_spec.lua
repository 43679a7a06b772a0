local files = require "tide.files"
local fixture = require "spec.fixtures.families"
local json = require "tide.json"
local reference = require "spec.reference.families"
local support = require "spec.support"
local tide = require "tide"
local util = require "tide.util"

local on_both, on_cpu, on_gpu = support.on_both, support.on_cpu, support.on_gpu
local fails, near, i32, models, nn = support.fails, support.near, support.i32, tide.models, tide.nn

local VOCAB, CASES, new_model, TOLERANCE = fixture.VOCAB, fixture.CASES, fixture.new_model, 2e-4
local FULL = "full_attention"

local function case_of(name)
  for _, case in ipairs(CASES) do
    if case[1] == name then
      return case
    end
  end
end

local function saved(model, options)
  local folder = support.temporary_folder()
  models.save(model, folder, options)
  return folder, folder .. "/model.safetensors"
end

local function read_config(folder)
  return (json.read("spec", folder .. "/config.json"))
end

local function write_config(folder, config)
  files.replace("spec", folder .. "/config.json", json.encode("spec", config))
end

local function learned(model)
  local list = {}
  for _, parameter in ipairs(model:parameters()) do
    list[#list + 1] = parameter.requires_grad and parameter or nil
  end
  return list
end

local function flat(tensors)
  for i, tensor in ipairs(tensors) do
    tensors[i] = tensor:flatten():to("cpu", "f64")
  end
  return tide.cat(tensors)
end

for number, case in ipairs(CASES) do
  describe(("%s (case %d)"):format(case[1], number), function()
    on_cpu("is what its saved folder defines, in values and slope, and is loaded from it", function()
      local model, ids = new_model(case):to("f64"), tide.randint(0, VOCAB, {6})
      local mix = tide.randn({6, VOCAB}, {dtype = "f64"})
      local folder, path = saved(model)
      local config, weights = read_config(folder), {}
      for key, value in pairs(config) do
        if value == json.null then
          config[key] = nil
        end
      end
      for name, tensor in pairs(tide.load(path)) do
        weights[name] = tensor:totable()
      end
      local logits = model(ids:unsqueeze(1))[1]
      near(logits, tide.tensor(reference(config, weights, ids:totable()), {dtype = "f64"}), 1e-10)
      local loaded = models.load(folder, {dtype = "f64"})
      near(loaded(ids:unsqueeze(1))[1], logits, 0)
      assert.equal(getmetatable(model), getmetatable(loaded))
      near(models[case[1]](loaded.config):to("f64"):load_state(model:state())(ids:unsqueeze(1))[1], logits, 0)

      local parameters, directions, slope, sides = learned(model), {}, 0, {}
      for i, grad in ipairs(tide.grad((logits * mix):sum(), parameters)) do
        directions[i] = tide.randn(grad:shape(), {dtype = "f64"})
        slope = slope + (grad * directions[i]):sum():item()
      end
      for side, step in ipairs {1e-7, -2e-7} do
        for i, parameter in ipairs(parameters) do
          parameter:detach():add_(directions[i] * step)
        end
        sides[side] = (tide.no_grad(model, ids:unsqueeze(1))[1] * mix):sum():item()
      end
      assert.near((sides[1] - sides[2]) / 2e-7, slope, 1e-5 * (1 + math.abs(slope)))
    end)

    on_both("gives packed documents, recomputed, the losses and gradients that they have alone", function()
      local model, ids = new_model(case), tide.randint(0, VOCAB, {14})
      local targets, alone = (ids + 1) % VOCAB, 0
      targets:slice(1, 13):fill_(-100)
      for _, bounds in ipairs {{1, 5}, {6, 6}, {7, 12}} do
        local logits = model(ids:slice(1, unpack(bounds)):unsqueeze(1))[1]
        alone = alone + tide.cross_entropy(logits, targets:slice(1, unpack(bounds)), {reduction = "sum"})
      end
      model.config.recompute = true
      local packed = -model:log_probs(ids, targets, {offsets = i32 {0, 5, 5, 6, 12}}):sum()
      near(packed, alone, TOLERANCE)
      near(flat(tide.grad(packed, learned(model))), flat(tide.grad(alone, learned(model))), 10 * TOLERANCE)
    end)

    on_both("gives ragged, packed and single tokens through a cache what it gives whole rows", function()
      local model, ids = new_model(case):eval(), tide.randint(0, VOCAB, {2, 13})
      local whole, cache, used = tide.no_grad(model, ids), model:new_cache {batch = 2, capacity = 13}, {0, 0}
      local function append(chunk, lengths)
        return model(chunk, {cache = cache, lengths = lengths})
      end
      local step = tide.capture(append)
      for _, lengths in ipairs {{2, 0}, {1, 1}, {1, 5, packed = true}, {1, 0}, {4, 2}, {1, 1}, {2, 4, packed = true}} do
        local chunk, own = tide.zeros({2, math.max(unpack(lengths))}, {dtype = "i64"}), {}
        for row, length in ipairs(lengths) do
          own[row] = ids[row]:narrow(1, used[row] + 1, length)
          chunk[row]:narrow(1, 1, length):copy_(own[row])
        end
        local logits
        if lengths.packed then
          local offsets = i32 {0, lengths[1], lengths[1] + lengths[2]}
          logits = model(tide.cat(own), {cache = cache, offsets = offsets}):split {unpack(lengths)}
        else
          logits = (chunk:size(2) == 1 and step or append)(chunk, i32(lengths))
        end
        for row, length in ipairs(lengths) do
          near(logits[row]:narrow(1, 1, length), whole[row]:narrow(1, used[row] + 1, length), TOLERANCE)
          used[row] = used[row] + length
        end
      end
    end)

    on_gpu("agrees with the CPU in a captured step, in f32 and bf16", function()
      local ids, offsets, expected = tide.randint(0, VOCAB, {24}), i32 {0, 9, 24}, nil
      for _, way in ipairs {{"cpu", "f64"}, {"cuda", "f32", 1e-3}, {"cuda", "bf16", 0.05}} do
        local model = new_model(case):to(way[1], way[2])
        local loss, grads = tide.capture(function(tokens, bounds)
          local extra, own = nn.router_loss(model.loss, model, tokens, (tokens + 1) % VOCAB, {offsets = bounds})
          local all = tide.grad(own + extra, learned(model))
          for i, grad in ipairs(all) do
            all[i] = grad:flatten():to("f32")
          end
          return own, tide.cat(all)
        end)(ids:to(way[1]), offsets:to(way[1]))
        expected = expected or {loss, grads}
        near(loss:to("cpu"), expected[1], way[3] or 0, way[2])
        near(grads:to("cpu"), expected[2], 10 * (way[3] or 0), way[2])
      end
    end)
  end)
end

describe("three layers of the delta rule to one of attention", function()
  on_both("learn packed text in a captured step, and generate it from their state", function(device)
    tide.seed(1)
    local model = models.Qwen3_5 {vocab = 12, layers = 4, heads = 2, width = 32, hidden = 16}
    model:to(device == "cuda" and "bf16" or "f32")
    local optimizer = tide.optim.AdamW(model:parameters(), {lr = 0.01, clip = 1})
    local texts = {{1, 5, 6, 7, 2, 8, 9}, {3, 5, 6, 7, 4, 8, 10}} -- what follows 7 and 8 depends on earlier tokens
    local both = tide.tensor(texts, {dtype = "i64"})
    local step = tide.capture(function(ids, targets, offsets)
      optimizer:zero_grad()
      model:loss(ids, targets, {offsets = offsets}):backward()
      optimizer:step()
    end)
    for _ = 1, 80 do
      step(both:slice(2, 1, -2):flatten(), both:slice(2, 2):flatten(), i32 {0, 6, 12})
    end
    local kinds = {}
    for i, state in ipairs(model:new_cache {batch = 1, capacity = 8}.blocks) do
      kinds[i] = state.k and "keys" or "state"
    end
    assert.same({"state", "state", "state", "keys"}, kinds)
    assert.same({{5, 6, 7, 2, 8, 9}, {6, 7, 4, 8, 10}}, {
      tide.generate(model, {{1}}, {max_tokens = 6, temperature = 0})[1],
      tide.generate(model, {{3, 5}, {1}}, {max_tokens = 5, temperature = 0})[1],
    })
  end)
end)

describe("a windowed block's cache", function()
  on_both("holds only the window, and is truncated until that moves on, or if it is rewindable", function()
    for _, case in ipairs {case_of "Mistral", {"Hybrid", window = 3, attention_every = 1}} do
      local model, ids = new_model(case), tide.randint(0, VOCAB, {2, 7})
      local whole, cache = model(ids), model:new_cache {batch = 2, capacity = 1000, rewindable = false}
      assert.equal(3, cache.blocks[2].k:size(2))
      model((ids:narrow(2, 1, 3) + tide.tensor({0, 1, 1}, {dtype = "i64"})) % VOCAB, {cache = cache})
      near(model(ids:narrow(2, 2, 4), {cache = cache:truncate(1)}), whole:narrow(2, 2, 4), TOLERANCE)
      fails(function() cache:truncate(2) end, "from 2 tokens", "windows have moved on to 5", "rewindable")
      local chunk = tide.stack {ids[1]:narrow(1, 1, 2), ids[2]:narrow(1, 6, 2)}
      local expected = tide.stack {whole[1]:narrow(1, 1, 2), whole[2]:narrow(1, 6, 2)}
      near(model(chunk, {cache = cache:truncate {0, 5}}), expected, TOLERANCE)
      cache = model:new_cache {batch = 2, capacity = 7, rewindable = case[1] ~= "Hybrid" or nil}
      model(ids, {cache = cache})
      near(model(ids:narrow(2, 3, 5), {cache = cache:truncate(2)}), whole:narrow(2, 3, 5), TOLERANCE)
    end
  end)

  on_both("serves a block that has no model, and refuses what needs positions", function()
    local block = nn.Block {mixer = nn.Attention {width = 8, heads = 2, causal = true, window = {1, 0}, rotary = {}}}
    local x, cache = tide.randn {1, 5, 8}, block:new_cache {batch = 1, capacity = 6}
    for _, span in ipairs {{1, 3}, {4, 4}, {5, 5}} do
      near(tide.no_grad(block, x:slice(2, unpack(span)), nil, nil, cache), block(x):slice(2, unpack(span)), TOLERANCE)
    end
    fails(function() tide.no_grad(block.mixer, x:slice(2, 1, 1), {cache = cache, alibi = tide.ones {2}}) end, "alibi")
  end)
end)

describe("looking inside a model", function()
  for _, case in ipairs {{"GPT", context = 8}, case_of "Gemma3", case_of "Gemma4"} do
    on_both("takes embeddings and positions, and gives the stream, in " .. case[1], function()
      local model, ids = new_model(case), tide.randint(0, VOCAB, {2, 6})
      local logits, embeddings = model(ids), model.tokens(ids):detach()
      embeddings.requires_grad = true
      local from_embeddings = model(model.layer_tokens and ids, {embeddings = embeddings})
      near(from_embeddings, logits, 0)
      assert.is_true(tide.grad(from_embeddings:square():sum(), {embeddings})[1]:norm():item() > 0)
      near(model(ids, {positions = tide.arange(6):expand(2, 6)}), logits, TOLERANCE)
      assert.is_true(support.relative_error(model(ids, {positions = tide.arange(6):flip(1)}), logits) > 0.01)
      near(model:unembed(model:hidden(ids)), logits, TOLERANCE)
      local layout = model:layout(ids)
      local streams, x = model:hidden(ids, {block = {1, 0}}), model:embed(ids, layout)
      local branch, residual = model.blocks[1](x, nil, layout)
      near(streams[2], x, 0)
      near(streams[1], residual + branch, 0)
      local cache = model:new_cache {batch = 2, capacity = 6}
      near(model:hidden(ids:slice(2, 1, 4), {block = 1, cache = cache}), streams[1]:slice(2, 1, 4), TOLERANCE)
      near(model(ids:slice(2, 5), {cache = cache}), logits:slice(2, 5), TOLERANCE)
      fails(function() model:hidden(ids, {block = 9}) end, "hidden: block must be")
      fails(function() model(ids, {embeddings = embeddings:slice(3, 2)}) end, "embeddings must be", "[batch,length,16]")
      fails(function() model(ids:slice(2, 2), {embeddings = embeddings}) end, "one for each of the embeddings")
      fails(function() model(ids, {positions = tide.arange(5)}) end, "positions must be")
    end)
  end

  on_both("gives the weights of a block's attention", function()
    local model, ids = new_model(case_of "Qwen2"), tide.randint(0, VOCAB, {2, 5})
    local block, at = model.blocks[2], tide.arange(5)
    local q, k = block.mixer:project(block.mixer_norm(model:hidden(ids, {block = 1})))
    local scores, distance = tide.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(8), at:unsqueeze(2) - at
    near(model:attention_weights(ids, {block = 2}),
      scores:masked_fill(distance:lt(0):logical_or(distance:ge(3)), -math.huge):softmax(), TOLERANCE)
    assert.is_nil(rawget(block.mixer, "attend"))
    fails(function() new_model(case_of "Lfm2"):attention_weights(ids, {block = 1}) end, "with an nn.Attention")
  end)

  on_both("gives log-probabilities, of a subclass's logits too", function()
    local model, ids = new_model(case_of "Gemma4"), tide.randint(0, VOCAB, {2, 5})
    local targets = (ids + 1) % VOCAB
    targets[1]:narrow(1, 1, 2):fill_(-100)
    for _ = 1, 2 do
      local expected = model(ids):log_softmax():pick(targets:clamp(0)) * targets:ge(0)
      near(model:log_probs(ids, targets), expected, TOLERANCE)
      function model:forward(...)
        return models.Decoder.forward(self, ...) * 3
      end
    end
    assert.equal("f32", model:to("bf16"):log_probs(ids, targets):dtype())
  end)

  on_cpu("gives the padding token's embedding no gradient from its lookup", function()
    for _, name in ipairs {"Qwen3", "Llama"} do
      local model = models.load((saved(new_model {name, pad_token = 2, tied = false})))
      local ids = tide.arange(4):unsqueeze(1)
      model:loss(ids, ids):backward()
      assert.same({true, true, false, true}, model.tokens.weight.grad:slice(1, 1, 4):norm(2):gt(0):totable())
    end
  end)
end)

describe("a family's folder", function()
  local function loads_as(folder, model, options)
    local ids, loaded = tide.randint(0, VOCAB, {2, 6}), models.load(folder, options)
    near(loaded(ids), model(ids), 1e-5)
    return loaded
  end

  on_cpu("is written and read for a family that a script registers", function()
    local Narrow = models.family("spec_narrow", {
      like = "llama", keys = {taps = {"size", "conv_taps"}}, defaults = {taps = 2},
      names = {["blocks.*.ShortConv.input"] = "model.layers.*.gates"},
      block = function(config, layer)
        local mixer = layer == 1 and nn.ShortConv {width = config.width, conv_width = config.taps}
          or models.parts.attention(config, layer)
        return nn.Block {mixer = mixer, feed_forward = models.parts.mlp(config)}
      end,
    })
    local model = new_model({}, {taps = 5}, Narrow)
    local folder, path = saved(model)
    local tensors = tide.load(path)
    assert.same({"spec_narrow", 5}, {read_config(folder).model_type, read_config(folder).conv_taps})
    assert.truthy(tensors["model.layers.0.gates.weight"] and tensors["model.blocks.1.mixer.conv.weight"])
    assert.equal(Narrow, getmetatable(loads_as(folder, model)))
    assert.same({
      {name = "model.layers.1.mlp.gate_proj", rows = 16}, {name = "model.layers.1.mlp.up_proj", rows = 16},
    }, models.stored_parts(model, "blocks.2.feed_forward.gate_up"))
    fails(function() models.family("other", {like = "nothing"}) end, "like must be one of", "qwen3")
    fails(function() models.family("other", {keys = {taps = {"integer"}}}) end, "the kind of taps")
    fails(function() Narrow {vocab = 2, layers = 1, heads = 1, width = 2, tap = 1} end, "tap")
  end)

  on_cpu("holds layers whose fields are named as those that join projections", function()
    local function block(config, layer)
      local mixer = models.parts.attention(config, layer)
      mixer.qkv = nn.Linear(config.width, 3 * config.width)
      return nn.Block {mixer = mixer, feed_forward = nn.Experts {width = 16, hidden = 4, experts = 3, top = 2}}
    end
    local model = new_model({}, nil, models.family("spec_mixed", {block = block}))
    loads_as(saved(model), model)
    local Joined = models.family("spec_mixed", {block = block, names = {["blocks.*.mixer.qkv"] = {"q.*", "kv.*"}}})
    fails(function() saved(new_model({}, nil, Joined)) end, "is stored as 2 tensors")
  end)

  on_both("holds a subclass, or a changed model", function()
    local Scaled = nn.Module("Scaled", models.Qwen3)
    function Scaled:init(config)
      models.Qwen3.init(self, config)
      self.factor, self.count = nn.new_parameter({}, tide.ones), tide.arange(3)
    end
    function Scaled:forward(...)
      return models.Qwen3.forward(self, ...) * self.factor
    end
    local model = new_model({}, nil, Scaled)
    model.count:add_(4)
    local folder = saved(model)
    assert.same({4, 5, 6}, loads_as(folder, model, {class = Scaled}).count:totable())
    fails(function() models.load(folder) end, "model.count is not part of the model", "class or change")

    local function change(own)
      own.blocks[2].mixer = nn.Mamba2 {width = 16, heads = 2, state_size = 4}
    end
    model = new_model {"Qwen3"}
    change(model)
    fails(function() saved(model) end, "no place for blocks.2.mixer.conv.bias", "the option changed")
    loads_as(saved(model, {changed = true}), model, {change = change})
    model.blocks[2], model.config.layers = nil, 1
    loads_as(saved(model), model)
  end)

  on_cpu("is not written in silence if a layer's settings would be lost", function()
    for message, case in pairs {
      ["window of blocks.1.mixer"] = {"GptOss", function(own) own.blocks = {own.blocks[2], own.blocks[1]} end},
      ["rotary of blocks.1.mixer"] = {"SmolLM3", function(own) own.blocks[1].mixer.rotary = nil end},
      ["base of blocks.2.mixer.rotary"] = {"Qwen3", function(own) own.blocks[2].mixer.rotary = nn.Rotary(8) end},
      ["top of blocks.2.feed_forward"] = {"Qwen3Moe", function(own) own.blocks[2].feed_forward.top = 1 end},
      ["activation of blocks.1.feed"] = {"Qwen3", function(own) own.blocks[1].feed_forward.activation = tide.mul end},
      ["logit_cap of the model"] = {"Gemma3", function(own) own.logit_cap = 2 end},
    } do
      local model = new_model(case_of(case[1]))
      case[2](model)
      fails(function() saved(model) end, message, "the option changed")
      saved(model, {changed = true})
    end
    local model = new_model(case_of "Qwen3Moe")
    model.blocks[2].feed_forward.top, model.config.top = 1, 1
    loads_as(saved(model), model)
    model.config.rope_base = 7 -- which its layers do not have
    assert.equal(7, read_config(saved(model)).rope_theta)
  end)

  on_cpu("may have Mamba-2's embedding under its authors' name", function()
    local model = new_model(case_of "Mamba2")
    local folder, path = saved(model)
    local tensors, name = tide.load(path), "backbone.embeddings.weight"
    tensors["backbone.embedding.weight"], tensors[name] = tensors[name], nil
    tide.save(path, tensors)
    loads_as(folder, model)
  end)

  on_cpu("may leave out the sizes that are transformers' defaults", function()
    for name, layers in pairs {Qwen3 = 32, Qwen3Moe = 24, Qwen3_5 = 32, Qwen3_5Moe = 40, GptOss = 36, Mamba2 = 64} do
      local folder = support.temporary_folder()
      files.make_folder("spec", folder)
      write_config(folder, {model_type = models[name].family.model_type})
      tide.save(folder .. "/model.safetensors", {x = tide.ones {1}})
      fails(function() models.load(folder) end, ("asks for %d layers"):format(layers))
    end
  end)

  on_cpu("gives the text model, if there are other towers", function()
    for _, prefix in ipairs {"model.language_model.", "language_model.model."} do
      local model = new_model(case_of "Gemma3", {end_tokens = {1}})
      local folder, path = saved(model)
      local tensors, text = {["model.vision_tower.norm.weight"] = tide.ones {3}}, read_config(folder)
      for name, tensor in pairs(tide.load(path)) do
        tensors[name:gsub("^model%.", prefix)] = tensor
      end
      tide.save(path, tensors)
      write_config(folder, {
        model_type = "gemma3", architectures = {"Gemma3ForConditionalGeneration"}, text_config = text,
        eos_token_id = {1, 2},
      })
      local again = saved(loads_as(folder, model))
      assert.same({1, 2}, loads_as(again, model).config.end_tokens)
      assert.equal("gemma3_text", read_config(again).model_type)
      tensors[prefix .. "extra.weight"] = tide.ones {3}
      tide.save(path, tensors)
      fails(function() models.load(folder) end, "extra.weight is not part of the model")
    end
  end)

  on_both("may hold experts whole, or in MXFP4", function()
    local model = new_model(case_of "Qwen3Moe")
    local folder, path = saved(model)
    local tensors, experts = tide.load(path), model.blocks[2].feed_forward
    for name in pairs(tensors) do
      tensors[name] = not name:find("experts") and tensors[name] or nil
    end
    tensors["model.layers.1.mlp.experts.gate_up_proj"] = experts.gate_up
    tensors["model.layers.1.mlp.experts.down_proj"] = experts.down
    tide.save(path, tensors)
    loads_as(folder, model)

    folder, path = saved(new_model {"GptOss", layers = 1, width = 32, hidden = 32, experts = 2})
    tensors = tide.load(path)
    local name, codes = "model.layers.0.mlp.experts.gate_up_proj", tide.randint(0, 256, {2, 64, 1, 16})
    local powers = tide.randint(120, 130, {2, 64, 1})
    tensors[name], tensors[name .. "_blocks"], tensors[name .. "_scales"] = nil, codes:to("u8"), powers:to("u8")
    tide.save(path, tensors)
    fails(function() models.load(folder) end, "gate_up_proj is missing")
    write_config(folder, util.merged(read_config(folder), {quantization_config = {quant_method = "mxfp4"}}))
    local loaded = models.load(folder)
    local values = loaded.blocks[1].feed_forward.gate_up[2]:totable()
    for row, bytes in ipairs(codes[2]:squeeze(2):totable()) do -- the gate's rows and the up projection's, in turn
      local own, factor = values[row % 2 == 1 and (row + 1) / 2 or 32 + row / 2], 2 ^ (powers[{2, row, 1}]:item() - 127)
      for column, value in ipairs(own) do
        local code = math.floor(bytes[math.ceil(column / 2)] / (column % 2 == 1 and 1 or 16)) % 16
        local exponent, mantissa = math.floor(code % 8 / 2), code % 2 / 2
        local size = exponent == 0 and mantissa or (1 + mantissa) * 2 ^ (exponent - 1)
        assert.equal((code < 8 and size or -size) * factor, value)
      end
    end
    loads_as(saved(loaded), loaded)
    tensors[name .. "_scales"] = powers:slice(2, 2):to("u8")
    tide.save(path, tensors)
    fails(function() models.load(folder) end, "which is not MXFP4")
  end)

  on_cpu("is read in its older spellings", function()
    local gone = json.null
    for _, case in ipairs {
      {"Qwen2", {layer_types = gone, max_window_layers = 1, rope_scaling = {type = "yarn", factor = 4},
        max_position_embeddings = 64}},
      {"Mistral", {model_type = "ministral"}},
      {"Qwen3Moe", {num_experts = gone, num_local_experts = 3, mlp_only_layers = gone, decoder_sparse_step = 2}},
      {"Qwen3_5Moe", {layer_types = gone, full_attention_interval = 2}},
      {"SmolLM3", {layer_types = gone, no_rope_layers = gone, no_rope_layer_interval = 2}},
      {"Gemma3", {layer_types = gone, sliding_window_pattern = 2, rope_parameters = gone}},
      {"Gemma4", {global_head_dim = 512, per_layer_config = {["1"] = {head_dim = 8}, ["03"] = {head_dim = 8}}}},
      {"Gemma4", {layer_types = gone, sliding_window_pattern = 1},
        {layers = 2, shared_layers = 0, layer_types = {"sliding_attention", FULL}}},
      {"Lfm2", {layer_types = gone, full_attn_idxs = {1}, block_ff_dim = 20, block_auto_adjust_ff_dim = true,
        block_multiple_of = 8}},
    } do
      local model = new_model(case_of(case[1]), case[3])
      local folder = saved(model)
      write_config(folder, util.merged(read_config(folder), case[2]))
      loads_as(saved(loads_as(folder, model)), model)
    end
  end)

  on_cpu("is refused, by name, with a setting that the family does not have", function()
    for _, case in ipairs {
      {"Qwen2", {layer_types = {FULL, "chunked_attention"}}, "layer_types"},
      {"Qwen2", {layer_types = {FULL}}, "for each of the 2 layers"},
      {"Qwen2", {use_sliding_window = false}, "window must be given"},
      {"Qwen3", {rope_scaling = {type = "yarn", factor = 4}}, "original_max_position_embeddings is missing"},
      {"Gemma3", {rope_scaling = {rope_type = "yarn", factor = 4, truncate = false}, max_position_embeddings = 64},
        "truncate is false"},
      {"Qwen3", {partial_rotary_factor = 0.5}, "partial_rotary_factor is 0.5"},
      {"Qwen3", {quantization_config = {quant_method = "mxfp4"}}, "quantization_config"},
      {"Qwen3Moe", {num_experts = 2 ^ 30}, "experts.1073741823.down_proj.weight is missing"},
      {"Qwen3_5", {hidden_act = "gelu"}, "hidden_act"},
      {"Gemma3", {use_bidirectional_attention = true}, "use_bidirectional_attention"},
      {"Gemma3", {attn_logit_softcapping = 50}, "attn_logit_softcapping"},
      {"Gemma3", {num_kv_shared_layers = 1}, "num_kv_shared_layers"},
      {"Gemma4", {use_bidirectional_attention = "all"}, "use_bidirectional_attention"},
      {"Gemma4", {num_kv_shared_layers = 3}, "shared_layers"},
      {"Gemma4", {per_layer_config = {["0"] = {head_dim = 2}}}, "per_layer_config"},
      {"GptOss", {quantization_config = {quant_method = "awq"}}, 'quant_method is "awq"'},
      {"GptOss", {swiglu_limit = 5}, "swiglu_limit"},
      {"Mamba2", {time_step_limit = {0}}, "time_step_limit"},
    } do
      local folder = saved(new_model(case_of(case[1])))
      write_config(folder, util.merged(read_config(folder), case[2]))
      fails(function() models.load(folder) end, "models.load: cannot read " .. folder, case[3])
    end
  end)
end)
