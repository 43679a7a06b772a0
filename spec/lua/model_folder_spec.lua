local check = require "tide.check"
local files = require "tide.files"
local json = require "tide.json"
local stopped_at = require "spec.fixtures.stopped_at"
local support = require "spec.support"
local tide = require "tide"

local on_both, on_cpu, fails, near = support.on_both, support.on_cpu, support.fails, support.near

local LLAMA3 = {kind = "llama3", factor = 4, original_context = 16, low_turns = 0.5, high_turns = 2}
local INDEX = "/model.safetensors.index.json"

describe("a model's folder", function()
  local folder, weights_path

  before_each(function()
    folder = support.temporary_folder() .. "/model"
    weights_path = folder .. "/model.safetensors"
  end)

  local function saved(name, config)
    config = config or {}
    config.vocab, config.layers, config.heads, config.width = config.vocab or 11, 2, 2, 16
    config.context = name == "GPT" and 8 or nil
    local model = tide.models[name](config):eval()
    for _, parameter in ipairs(model:parameters()) do
      parameter:detach():add_(tide.randn(parameter:shape()) * 0.3)
    end
    tide.models.save(model, folder)
    return model
  end

  local function load()
    return tide.models.load(folder)
  end

  local function loads_as(model)
    local ids, loaded = tide.randint(0, 11, {2, 8}), load()
    near(loaded(ids), model(ids), 1e-5)
    return loaded
  end

  local function write_json(name, value)
    files.replace("spec", folder .. name, json.encode("spec", value))
  end

  local function change_config(changes)
    local config = json.read("spec", folder .. "/config.json")
    for key, value in pairs(changes) do
      config[key] = value
    end
    write_json("/config.json", config)
  end

  local function change_weights(change)
    local tensors = tide.load(weights_path)
    tide.save(weights_path, change(tensors) or tensors)
  end

  -- Splits the weights in two files, and gives the index's map.
  local function shard()
    local parts, places = {a = {}, b = {}}, {}
    for name, tensor in pairs(tide.load(weights_path)) do
      local part = name:find("k_proj") and "a" or "b"
      parts[part][name], places[name] = tensor, part .. ".safetensors"
    end
    tide.save(folder .. "/a.safetensors", parts.a)
    tide.save(folder .. "/b.safetensors", parts.b)
    os.remove(weights_path)
    write_json(INDEX, {weight_map = places})
    return places
  end

  on_both("gives back each kind of model, in eval mode and ready to train", function()
    for _, case in ipairs {
      {"GPT", {dropout = 0.5, hidden = 24, activation = "relu", eps = 0.1, tied = false}}, {"GPT", {bias = false}},
      {"Llama", {kv_heads = 1, head_size = 16, rope_base = 50, rope_scaling = LLAMA3, tied = false}},
      {"Llama", {rope_scaling = {kind = "linear", factor = 3}, start_token = 0, end_tokens = {3, 4}}},
      {"Llama", {attention_bias = true, kv_heads = 1}}, {"Llama", {mlp_bias = true}},
      {"Hybrid", {window = 3, state_size = 8, end_tokens = {5}}},
    } do
      local model = saved(unpack(case))
      local loaded = loads_as(model)
      for key, value in pairs(model.config) do
        if key ~= "bias" then -- missing biases are stored as zeros
          assert.same(value, loaded.config[key], key)
        end
      end
      loaded(tide.randint(0, 11, {2, 8})):sum():backward()
      for name, parameter in loaded:named_parameters() do
        assert.is_true(parameter:is_contiguous() and parameter.grad:device() == parameter:device(), name)
      end
    end
  end)

  on_both("converts as it loads, draws no random numbers, and takes little more memory than the model", function(device)
    local model = saved("Llama", {vocab = 2 ^ 16}):to("bf16")
    tide.seed(5)
    local expected = tide.rand {}:item()
    tide.seed(5)
    local loaded = tide.models.load(folder, {dtype = "bf16", device = device})
    assert.equal(expected, tide.rand {}:item())
    for name, tensor in pairs(model:state()) do
      assert.equal(tensor:dtype(), loaded:state()[name]:dtype())
      near(loaded:state()[name], tensor, 0, name)
    end
    tide.models.save(model, folder)
    tide.trim_memory()
    local before = tide.memory().live
    load()
    assert.is_true(tide.memory().peak - before < 1.6 * 2 ^ 22) -- 4 MiB of f32, and the 2 MiB being read
  end)

  on_cpu("lays tensors out as transformers does", function()
    local out = saved("GPT").blocks[2].attention.out
    near(tide.load(weights_path)["transformer.h.1.attn.c_proj.weight"], out.weight:transpose(), 0)
    local block = saved("Llama", {kv_heads = 1, hidden = 24}).blocks[1]
    local tensors = tide.load(weights_path)
    near(tensors["model.layers.0.self_attn.v_proj.weight"], block.attention.qkv.weight:slice(1, 25), 0)
    near(tensors["model.layers.0.mlp.gate_proj.weight"], block.gate_up.weight:slice(1, 1, 24), 0)
    assert.is_nil(tensors["lm_head.weight"])
    block = saved("Llama", {kv_heads = 1, hidden = 24, attention_bias = true, mlp_bias = true}).blocks[1]
    tensors = tide.load(weights_path)
    near(tensors["model.layers.0.self_attn.k_proj.bias"], block.attention.qkv.bias:slice(1, 17, 24), 0)
    near(tensors["model.layers.0.mlp.up_proj.bias"], block.gate_up.bias:slice(1, 25), 0)
    near(tensors["model.layers.0.mlp.down_proj.bias"], block.down.bias, 0)
  end)

  on_cpu("reads GPT-2 with no prefix, with its masks, and with its tied output layer stored", function()
    local model = saved("GPT")
    change_weights(function(tensors)
      local renamed = {["h.0.attn.bias"] = tide.ones {1, 1, 8, 8}:gt(0), ["h.0.attn.masked_bias"] = tide.ones {}}
      for name, tensor in pairs(tensors) do
        renamed[name:gsub("^transformer%.", "")] = tensor
      end
      renamed["lm_head.weight"] = renamed["wte.weight"]
      return renamed
    end)
    loads_as(model)
    change_weights(function(tensors) tensors["wte.weight"] = nil end)
    loads_as(model)
    change_weights(function(tensors) tensors["wte.weight"] = tensors["lm_head.weight"] + 1 end)
    fails(load, "lm_head.weight differs from wte.weight")
  end)

  on_cpu("reads each spelling of the rotary settings, and the tokens of generation_config.json", function()
    local model = saved("Llama", {rope_base = 50, rope_scaling = {kind = "linear", factor = 3}, end_tokens = {1}})
    change_config {rope_scaling = {type = "linear", factor = 3}}
    loads_as(model)
    change_config {
      rope_scaling = json.null, rope_theta = 7, rope_parameters = {rope_type = "linear", factor = 3, rope_theta = 50},
    }
    write_json("/generation_config.json", {eos_token_id = {2, 3}, temperature = 0.6})
    assert.same({2, 3}, loads_as(model).config.end_tokens)
    tide.models.save(model, folder)
    assert.same({1}, load().config.end_tokens)
    assert.equal(0.6, json.read("spec", folder .. "/generation_config.json").temperature)
  end)

  on_cpu("has no format for a Llama with qk_norm", function()
    support.fails(function() saved("Llama", {qk_norm = true}) end, "models.save: qk_norm", "tide.save")
  end)

  on_cpu("reads shards, and leaves none when it is saved over", function()
    local model = saved("Llama")
    shard()
    loads_as(model)
    loads_as(saved("GPT"))
    assert.equal("config.json\nmodel.safetensors\n", (support.shell(("ls '%s'"):format(folder))))
  end)

  local function shell(command)
    return (support.shell(("cd %s || exit; export LC_ALL=C; %s"):format(folder, command)))
  end

  on_cpu("is the old model, the new one or an error, wherever a save is stopped", function()
    local ids, new = tide.randint(0, 11, {2, 8}), saved("Llama", {rope_base = 50, end_tokens = {2}})
    for _, case in ipairs {{base = 7}, {base = 7, sharded = true}, {base = 50, ends = {2}, atomic = true}} do
      shell "rm -rf ./* ../old; echo {} >generation_config.json; echo mine | tee tokenizer.json own.safetensors"
      local old, seen = saved("Llama", {rope_base = case.base, end_tokens = case.ends or {1}}), {}
      local _ = case.sharded and shard()
      shell "cp -r . ../old"
      for step = 1, math.huge do
        shell "rm ./*; ln ../old/* ."
        local stopped = stopped_at(step, tide.models.save, new, folder)
        local ok, loaded = pcall(load)
        if ok then
          local model = stopped and loaded.tokens.weight:allclose(old.tokens.weight) and old or new
          near(loaded(ids), model(ids), 1e-5)
          assert.same(model.config.end_tokens, loaded.config.end_tokens)
        else -- config.json is no JSON then, so transformers refuses it too
          assert.matches("config.json: a save into its folder was cut short", loaded)
          seen.error = true
          tide.models.save(new, folder)
        end
        assert.equal("mine\n", support.read_file(folder .. "/tokenizer.json"))
        if not (stopped and ok) then
          assert.equal("config.json generation_config.json model.safetensors own.safetensors tokenizer.json",
            table.concat(check.sorted_keys(files.names_in(folder)), " "))
        end
        if not stopped then
          break
        end
      end
      assert.equal(not case.atomic or nil, seen.error)
    end
  end)

  on_cpu("replaces links to shared files, and leaves those files alone", function()
    for _, case in ipairs {{"ln -s"}, {"ln -s", sharded = true}, {"ln"}} do
      saved("Llama")
      local _ = case.sharded and shard()
      write_json("/generation_config.json", {eos_token_id = 3})
      shell("rm -rf ../blobs; mkdir ../blobs; mv * ../blobs; " .. case[1] .. " ../blobs/* .")
      local blobs = shell "cksum ../blobs/*"
      loads_as(saved("GPT"))
      assert.equal(blobs, shell "cksum ../blobs/*; find . -type l")
    end
  end)

  on_cpu("keeps the keys that a model was loaded with, and writes floats as floats", function()
    local model = saved("Llama", {rope_scaling = LLAMA3, eps = 1})
    local text = support.read_file(folder .. "/config.json")
    for _, piece in ipairs {
      '"factor":4.0', '"high_freq_factor":2.0', '"original_max_position_embeddings":16,', '"rope_theta":10000.0',
      '"rms_norm_eps":1.0', '"torch_dtype":"float32"', '"dtype":"float32"',
    } do
      assert.matches(piece, text, 1, true)
    end
    change_config {
      pad_token_id = 0, eos_token_id = 4, initializer_range = json.float(1), task = {a = json.array {}},
      rope_scaling = json.null, rope_parameters = {rope_type = "linear", factor = 9}, auto_map = {AutoModel = "a.B"},
    }
    write_json("/generation_config.json", {eos_token_id = {4, 5}, pad_token_id = 0, temperature = json.float(2)})
    local loaded = load():to("bf16")
    folder, loaded.config.rope_scaling = folder .. "/copy", model.config.rope_scaling
    tide.models.save(loaded, folder)
    local config = json.read("spec", folder .. "/config.json")
    assert.same({0, 4, "bfloat16"}, {config.pad_token_id, config.eos_token_id, config.torch_dtype})
    assert.is_nil(config.rope_parameters or config.auto_map)
    assert.matches('"initializer_range":1%.0,.*"task":{"a":%[%]}', support.read_file(folder .. "/config.json"))
    assert.equal('{"bos_token_id":null,"eos_token_id":[4,5],"pad_token_id":0,"temperature":2.0}\n',
      support.read_file(folder .. "/generation_config.json"))
    assert.same(LLAMA3, load().config.rope_scaling)
    loaded.config.end_tokens = nil
    tide.models.save(loaded, folder)
    assert.is_nil(load().config.end_tokens)
  end)

  on_cpu("opens the configs that transformers runs as the same model, and saves them so", function()
    for _, case in ipairs {
      {"Llama", {architectures = {"FSDPLlamaForCausalLM"}, auto_map = {AutoConfig = "own.Config"}}},
      {"Llama", {architectures = json.array {}, bos_token_id = -1, eos_token_id = -1, pad_token_id = -1}},
      {"Llama", {sliding_window = 8, max_position_embeddings = 8, layer_types = {"full_attention", "full_attention"}}},
      {"Llama", {sliding_window = 2, use_sliding_window = false}},
      {"Llama", {rope_scaling = {rope_type = "default", factor = 2, original_max_position_embeddings = 4}}},
      {"GPT", {activation_function = "gelu_accurate", hidden_size = 16, n_embd = 768, n_ctx = 4}},
      {"Llama", {rope_scaling = {type = "dynamic", factor = 2}}},
    } do
      local model = saved(case[1])
      change_config(case[2])
      tide.models.save(loads_as(model), folder)
      loads_as(model)
    end
    assert.same({rope_type = "dynamic", factor = 2}, json.read("spec", folder .. "/config.json").rope_scaling)
    assert.equal(2048, load().config.context)
  end)

  on_cpu("names a Git LFS pointer or a broken link in place of any file", function()
    for _, name in ipairs {"model.safetensors", "config.json", "generation_config.json"} do
      saved("Llama")
      files.replace("spec", folder .. "/" .. name, "version https://git-lfs.github.com/spec/v1\noid sha256:0a\n")
      fails(load, name .. ": it is a Git LFS pointer")
      shell("ln -sf ../blobs/gone " .. name)
      fails(load, name .. ": No such file", "a link to ../blobs/gone")
    end
  end)

  on_cpu("refuses a bad index", function()
    saved("Llama")
    local places = shard()
    for _, name in ipairs {"../b.safetensors", folder .. "/b.safetensors", "config.json"} do
      places["model.norm.weight"] = name
      write_json(INDEX, {weight_map = places})
      fails(load, "model.norm.weight is put in " .. name, "not a .safetensors file in this folder")
    end
    places["model.norm.weight"], places.extra = "b.safetensors", "a.safetensors"
    write_json(INDEX, {weight_map = places})
    fails(load, "a.safetensors: extra is missing")
    os.remove(folder .. "/b.safetensors")
    fails(load, "b.safetensors: No such file")
    os.remove(folder .. INDEX)
    fails(load, "neither model.safetensors nor")
  end)

  on_cpu("names a setting that it does not have, or that the files contradict, before taking memory", function()
    for _, case in ipairs {
      {"GPT", {model_type = "bloom"}, 'model_type is "bloom"'},
      {"GPT", {architectures = {"GPT2ForSequenceClassification"}}, "architectures"},
      {"GPT", {scale_attn_weights = false}, "scale_attn_weights is false"},
      {"GPT", {scale_attn_by_inverse_layer_idx = true}, "scale_attn_by_inverse_layer_idx"},
      {"GPT", {activation_function = "mish"}, 'activation_function is "mish"'},
      {"GPT", {n_head = 3}, "a multiple of the 3 heads"},
      {"GPT", {n_embd = "16"}, "n_embd"},
      {"GPT", {n_embd = 2 ^ 24}, "but config.json makes it"},
      {"GPT", {n_layer = 2 ^ 30}, "1073741824 layers"},
      {"GPT", {n_layer = 3}, "transformer.h.2.attn.c_proj.bias is missing"},
      {"GPT", {n_layer = 1}, "transformer.h.1.attn.c_attn.bias is not part of the model"},
      {"Llama", {vocab_size = 2 ^ 31 - 1}, "model.embed_tokens.weight is [11,16], but config.json makes it"},
      {"Llama", {tie_word_embeddings = false}, "lm_head.weight is missing"},
      {"Llama", {hidden_act = "mish"}, "hidden_act"},
      {"Llama", {attention_bias = true}, "model.layers.0.self_attn.o_proj.bias is missing"},
      {"Llama", {sliding_window = 4}, "sliding_window"},
      {"Llama", {sliding_window = 7, max_position_embeddings = 8}, "sliding_window"},
      {"Llama", {layer_types = {"full_attention", "sliding_attention"}}, "layer_types"},
      {"Llama", {quantization_config = {bits = 4}}, "quantization_config"},
      {"Llama", {eos_token_id = {1, "2"}}, "eos_token_id"},
      {"Llama", {rope_scaling = {rope_type = "longrope"}}, 'in rope_scaling, rope_type is "longrope"'},
      {"Llama", {rope_scaling = {rope_type = "llama3", factor = 2}}, "high_freq_factor is missing"},
      {"Llama", {rope_parameters = {partial_rotary_factor = 0.5}}, "partial_rotary_factor"},
      {"Llama", {rope_parameters = {factor = 2}}, "factor is not supported"},
      {"Hybrid", {format_version = 2}, "format_version is 2"},
      {"Hybrid", {model = {depth = 2}}, "depth"},
    } do
      saved(case[1])
      change_config(case[2])
      tide.trim_memory()
      local before = tide.memory().live
      fails(load, "models.load: cannot read " .. folder, case[3])
      assert.is_true(tide.memory().peak - before < 4096, case[3])
    end
    assert.is_true(tide.nn.Linear(3, 2).weight:is_contiguous())
  end)

  on_cpu("names a damaged file, and weights that are not floating point", function()
    saved("Llama")
    change_weights(function(tensors) tensors["model.norm.weight"] = tide.ones({16}, {dtype = "u8"}) end)
    fails(load, "model.norm.weight is u8")
    files.replace("spec", weights_path, support.read_file(weights_path):sub(1, -5))
    fails(load, "model.safetensors: it is truncated")
    files.replace("spec", folder .. "/config.json", "{")
    fails(load, "config.json: it is not a JSON object")
    fails(function() tide.models.load(folder, {dtype = "i32"}) end, "models.load: dtype")
  end)

  on_cpu("refuses to save what the format cannot hold, and keeps the earlier model", function()
    local model, changed = saved("Llama"), load()
    changed.blocks[1].extra = tide.nn.Linear(2, 2)
    fails(function() tide.models.save(changed, folder) end, "no place for blocks.1.extra.bias")
    changed.blocks[1].extra, changed.config.vocab = nil, 12
    fails(function() tide.models.save(changed, folder) end, "tokens.weight must be [12,16]")
    fails(function() tide.models.save(tide.nn.Linear(2, 2), folder) end, "a GPT, Llama or Hybrid")
    loads_as(model)
  end)
end)
