-- Valid calls, to be spoiled. Each is {name in tide, arguments...}, {object, method, arguments...} or
-- {callable, arguments...}. `use` tries the result. Files go in the current folder.
local fixture = require "spec.fixtures.tokenizer"
local tide = require "tide"

local function real(...)
  return tide.rand({...}, {requires_grad = true})
end

local function ints(values)
  return tide.tensor(values, {dtype = "i32"})
end

local function on(...)
  local arguments = {...}
  return function(callable)
    return (callable(unpack(arguments)))
  end
end

local function doubled(x)
  return x * 2
end

local x, row, mask, index = real(2, 3), real(3), tide.eye(3):slice(1, 1, 2):gt(0), ints {{0, 2, 1}, {1, 1, 0}}
local plain, heads, packed, offsets = x:detach(), real(2, 3, 4, 8), real(6, 4, 8), ints {0, 2, 6}
local few, stream, taps, lengths = real(2, 3, 2, 8), real(2, 3, 8), real(8, 4), ints {3, 1}
local gain, slopes, step = real(8), tide.rand {4}, tide.rand {2, 4, 8}

local seeds = {
  {"tensor", {{1, 2}, {3, 4}}, {dtype = "i32"}}, {"full", {2, 3}, 1}, {"full_like", x, 1}, {"arange", 1, 9, 2},
  {"linspace", 0, 1, 5}, {"eye", 3}, {"randint", 0, 5, {2, 3}}, {"randperm", 4}, {"one_hot", index, 3},
  {"to", x, "f16", "cpu"}, {"to", x, {dtype = "f64"}}, {"reshape", x, {3, -1}}, {"permute", x, {2, 1}},
  {"expand", row, {2, 3}}, {"flatten", heads, 2, 3}, {"transpose", heads, 2, 3}, {"narrow", heads, 4, 2, 3, 2},
  {"slice", heads, 4, 2, -2, 2}, {"select", x, 1, 2}, {"split", x, {1, 2}, 2}, {"cat", {x, x}, 2}, {"stack", {x, x}, 2},
  {"where", mask, x, row}, {"masked_fill", x, mask, 1}, {"masked_fill_", plain, mask, 1}, {"clamp", x, 0, 1},
  {"clamp_", plain, 0, 1}, {"topk", x, 2, 2}, {"gather", x, 2, index}, {"index_select", x, 2, {2, 0}},
  {"scatter", x, 2, index, x, {add = true}}, {"index_put", x, 1, ints {1, 0}, x}, {"embedding", index, real(3, 4)},
  {"matmul", heads, real(2, 1, 8, 5)}, {"linear", stream, real(5, 8), real(5), {activation = "gelu_tanh"}},
  {"searchsorted", row, x, {right = true}}, {"quantile", x, {0.2, 1}, 2}, {"bincount", index, x, {length = 3}},
  {"pick", x, {2, 0}}, {"pick", x, 1}, {"einsum", "ij,...kj->i...", x, real(2, 2, 3)}, {"lerp", x, row, 0.5},
  {"pad", x, {1, -1, 0, 1}, {mode = "reflect"}}, {"pad", x, {1, 2}, {value = 1}}, {"roll", x, {1, 2}, {1, 2}},
  {"repeat_interleave", x, 2, 1}, {"repeat_interleave", x, ints {1, 2}, 1, {output_size = 3}}, {"outer", row, row},
  {"lerp_", plain, plain, 0.5},
  {"quantize", plain, "f8e5m2"}, {"fp8_linear", stream, real(5, 8), real(5)},
  {"scaled_matmul", plain:to "f8e5m2", plain:to "f8e4m3":transpose(), {a_scale = tide.ones {}, bias = tide.ones {2}}},
  {"diag", row, 1}, {"diagonal", heads, 1, 2, 3}, {"normalize", x, 1, {p = 3}}, {"kl_div", x, x, {log_target = true}},
  {"dropout", x, 0.5}, {"multinomial", plain, 2}, {"sample", plain, {top_k = 2, top_p = 0.9}},
  {"attention", heads, few, few, {causal = true, window = {2, 0}, alibi = tide.rand {4}, softcap = 5, dropout = 0.2}},
  {"attention", heads, few, few, {bias = real(4, 3, 3), mask = tide.eye(3):gt(0), k_lengths = lengths}},
  {"attention", packed, packed, packed, {q_offsets = offsets, k_offsets = offsets, return_lse = true}},
  {"attention", heads, few, few, {
    score = function(score, _, head) return score * slopes[head] end,
    visible = function(_, _, query, key) return key:le(query) end,
  }},
  {"rotary", heads, {positions = index, size = 4}}, {"rotary", packed, {frequencies = tide.rand {4}, start = 2}},
  {"packed_positions", offsets, 6, {context = 5}},
  {"linear_attention", few, few, heads, {decay = -real(2, 3, 4), state = real(2, 4, 8, 8), return_state = true}},
  {"linear_attention", packed, packed, packed, {offsets = offsets, normalize = true}},
  {"linear_attention_update", step, step, step, tide.rand {2, 4, 8, 8}, {decay = -tide.rand {2, 4}}},
  {"delta_rule", few, few, heads, {beta = real(2, 3, 4), decay = -real(2, 3, 4, 8), state = real(2, 4, 8, 8)}},
  {"delta_rule", packed, packed, packed, {offsets = offsets, unit = true, return_state = true}},
  {"delta_rule_update", step, step, step, tide.rand {2, 4, 8, 8}, {beta = tide.rand {2, 4}, decay = -tide.rand {2, 4}}},
  {"causal_conv1d", stream, taps, {bias = gain, activation = "silu", state = real(2, 3, 8), return_state = true}},
  {"causal_conv1d", real(6, 8), taps, {offsets = offsets}}, {"causal_conv1d", stream, taps, {positions = index}},
  {"causal_conv1d", stream, taps, {sequence_ids = index}},
  {"causal_conv1d_update", tide.rand {2, 8}, stream:detach(), taps:detach()},
  {"add_norm", stream, gain, {bias = gain, residual = stream, dropout = 0.2, column_scale = gain, return_sum = true}},
  {"add_norm", x, row, {input_rows = ints {1, -1, 0}, output_rows = ints {0, 1, -1}, output_count = 2, row_scale = 2}},
  {"parallel_add_norm", x, x, row, row, {bias1 = row, residual = x, dropout = 0.2, kind = "rms"}},
  {"grouped_linear", real(6, 8), real(2, 3, 8), offsets, {bias = x}},
  {"experts", real(2, 8), real(3, 4, 8), real(3, 8, 2), index, x, {gate_up_bias = real(3, 4), down_bias = real(3, 8)}},
  {"cross_entropy", stream, index, {ignore = 1, reduction = "none"}},
  {"linear_cross_entropy", stream, real(5, 8), index},
  {"linear_cross_entropy", stream, real(5, 8), index, {reduction = "none", label_smoothing = 0.1, softcap = 5}},
  {"solve", real(2, 3, 3), x}, {"solve_triangular", real(2, 2), x, {upper = true}}, {"qr", plain, {return_r = true}},
  {"svd", plain, {return_vectors = true}}, {"eigh", tide.rand {3, 3}, {return_vectors = true}},
  {"backward", x, plain}, {"grad", {x}, {x}, {grads = {plain}}}, {"gradcheck", doubled, {row}},
  {"register_hook", x, doubled}, {"no_grad", doubled, x}, {"recompute", doubled, x}, {"anomaly", doubled, x},
  {"Function", {forward = function(_, a) return a * 2 end, backward = function(_, a) return a * 2 end}, use = on(x)},
  {"capture", doubled, use = on(plain)}, {tide.capture(tide.cat), {plain}, 1}, {"fuse", doubled, use = on(x)},
  {tide.fuse(tide.where), mask, x, row}, {tide.fuse(tide.clamp), x, 0, 1},
  {"kernel", {
    name = "k", arguments = "const T x[...n], f32 a, new T y[...n]", source = "", blocks = 1, shared = 0,
    constants = {A = 1}, configurations = {{THREADS = 32}},
  }},
  {"save", "saved", {x = x}, {metadata = {a = "b"}}}, {"load", "saved"}, {"help", "tide.add"}, {"Generator", 1},
}

local function add(list)
  table.move(list, 1, #list, #seeds + 1, seeds)
end

local metatable = debug.getmetatable(x)
for _, key in ipairs {2, {{}, {1, -1, 2}}, ints {1, 0}, mask, {ints {1, 0}, ints {2}}} do
  add {{metatable.__index, x, key}, {metatable.__newindex, plain, key, 1}}
end
add {{metatable.__newindex, x, "grad", plain}, {metatable.__newindex, plain, "requires_grad", true}}

local generator, shape = tide.Generator(1), {batch = 2, capacity = 64, heads = 2, size = 8}
local function append(cache)
  return cache:append(few:detach(), few:detach())
end
local cache = append(tide.KVCache(shape))
add {
  {generator, "load_state", generator:state()}, {generator, "key", "cpu"}, {"KVCache", shape, use = append},
  {cache, "attend", heads:detach()}, {cache, "append", few:detach(), few:detach(), {lengths = lengths}},
  {cache, "truncate", {64, 64}}, {cache, "attend", packed:detach(), {offsets = offsets}},
}

local norm = tide.nn.RMSNorm(8)
for _, layer in ipairs {
  {"Linear", 8, 4}, {"LayerNorm", 8}, {"RMSNorm", 8}, {"Dropout", 0.5}, {"MLP", {width = 8}},
  {"Attention", {width = 8, heads = 2, window = {2, 0}, rotary = {scaling = {kind = "linear", factor = 2}}}},
  {"Experts", {width = 8, hidden = 2, experts = 3, top = 2, shared = 1, bias = true, z_loss = 0.1}},
  {"GatedDeltaNet", {width = 8, heads = 2, key_heads = 1}},
  {"LinearAttention", {width = 8, heads = 2}}, {"CausalConv1d", 8, 4}, {"Sequential", norm, doubled},
  {"GatedMLP", {width = 8, hidden = 4, activation = "gelu"}}, {"ShortConv", {width = 8, bias = true}},
  {"Mamba2", {width = 8, heads = 2, state_size = 4, max_step = 1}},
  {"Block", {mixer = tide.nn.Attention {width = 8, heads = 2, gate = true, sinks = true}, feed_forward = norm}},
  {"ParallelNorm", norm, norm}, {"Embedding", 3, 4, input = index}, {"Rotary", 8, input = heads},
} do
  local input = layer.input or stream
  add {{"nn." .. layer[1], use = on(input), unpack(layer, 2)}, {tide.nn[layer[1]](unpack(layer, 2)), input}}
end
add {
  {"nn.Module", "Name", tide.nn.Linear, use = on(2, 2)}, {"nn.parameter", plain}, {"nn.router_loss", doubled, x},
  {"nn.fp8", tide.nn.Linear(3, 2), {filter = tostring}, use = on(x)},
  {"nn.new_parameter", {2}, tide.ones}, {norm, "load_state", norm:state()}, {tide.nn.Linear(2, 2), "to", "f16"},
}

local config = {vocab = 8, context = 16, layers = 2, heads = 2, width = 8, end_tokens = {7}}
for _, class in ipairs {"GPT", "Llama", "Hybrid"} do
  local model = tide.models[class](config)
  add {
    {"models." .. class, config, use = on(index)}, {model, index, {lengths = lengths, last_only = true}},
    {model, index:flatten(), {offsets = offsets}}, {model, "loss", index, index},
    {model, "new_cache", {batch = 2, capacity = 4}}, {model:new_cache {batch = 2, capacity = 4}, "truncate", lengths},
    {model, index:flatten(), {cache = model:new_cache {batch = 2, capacity = 16}, offsets = offsets}},
    {model, index, {cache = model:new_cache {batch = 2, capacity = 16}}},
    {"generate", model, {{1, 2}, {3}}, {max_tokens = 2, banned = {0}}}, {"models.save", model, class},
    {"models.load", class},
  }
end
for _, class in ipairs {
  "Gemma3", "Gemma4", "GptOss", "Lfm2", "Mamba2", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3_5", "Qwen3_5Moe",
  "SmolLM3",
} do
  add {{"models." .. class, config, use = on(index)}}
end
do
  local model = tide.models.Mistral(require("tide.util").merged(config, {window = 2}))
  local own, mixer = model.config, model.blocks[1].mixer
  add {
    {model, "log_probs", index, index, {positions = index}}, {model, "hidden", index, {block = {0, 1}}},
    {model, "attention_weights", index, {block = 1}}, {model, "unembed", stream},
    {model, index, {embeddings = model.tokens(index), cache = model:new_cache {batch = 2, capacity = 16}}},
    {"models.stored_parts", model, "blocks.1.mixer.qkv"}, {"models.save", model, "changed", {changed = true}},
    {"models.family", "mine", {like = "qwen3", keys = {gap = {"size", "gap"}}}, use = on(config)},
    {"models.parts.attention", own, 1, {gate = true}}, {"models.parts.mlp", own}, {"models.parts.options", own},
    {"models.parts.experts", tide.models.GptOss(config).config}, {"models.parts.block", own, {mixer = mixer}},
    {"models.parts.by_layer", own, tostring}, {"models.parts.every", own, 2, "a", "b"},
  }
end

local function descend(optimizer)
  optimizer:step()
  return optimizer:load_state(optimizer:state())
end
for _, rule in ipairs {"AdamW", "SGD", "Muon"} do
  local weight = tide.nn.parameter(tide.rand {2, 3})
  weight:sum():backward()
  local optimizer = tide.optim[rule]({weight}, {clip = 1})
  add {
    {"optim." .. rule, {x}, {lr = 0.1}, use = descend}, {optimizer, "step"}, {optimizer, "zero_grad"},
    {"optim." .. rule, {{parameters = {x}, lr = 0.1, rule = "AdamW", betas = {0.9, 0.9}}}, use = descend},
    {optimizer, "load_state", optimizer:state()}, {optimizer, "set_lr", 0.1},
  }
end

require("tide.files").replace("seeds", "text", ("some text\n"):rep(9))
tide.data.write_tokens("ids", tide.arange(99) % 8)
local text, tokens, tokenizer = tide.data.text "text", tide.data.tokens "ids", tide.tokenizer.load(fixture.write "bpe")
local batches = {batch = 2, length = 4, separator = 0}
local loader, model = tide.data.loader(tokens, batches), tide.models.GPT(config)
local parts = {model = model, optimizer = tide.optim.AdamW(model:parameters()), loader = loader}
local loss, batch = tide.train.language_loss(model), loader:next()
require("tide.files").replace("seeds", "talk", '{"prompt": "a", "completion": "b"}')
local packer = tide.data.packer(tide.data.conversations("talk", tokenizer), {batch = 2, tokens = 8})
local adapted = tide.lora.add(tide.nn.MLP {width = 2})
tide.lora.save(adapted, "adapter")
add {
  {"data.text", {"text"}}, {text, "encode", "some"}, {text, "decode", {1, 2}}, {text, "batch", "train", 2, 4},
  {"data.write_tokens", "more", {1, 2}}, {"data.write_tokens", "more", index}, {"data.tokens", {"ids", "ids"}},
  {tokens, "read", 1, 4}, {"data.loader", tokens, batches, use = loader.next}, {loader, "load_state", loader:state()},
  {"tokenizer.load", "bpe"}, {tokenizer, "encode", "in the"}, {tokenizer, "decode", {1, 2}}, {tokenizer, "id", "a"},
  {tokenizer, "decode", ints {1, 2}}, {tokenizer:stream(), 1}, {tokenizer:encoder(), "a"},
  {tokenizer, "save", "copy"}, {"json.decode", "[1]"}, {"json.encode", {a = {1}}}, {"json.array", {1}},
  {"json.object", {a = 1}, {"a"}}, {"hub.resolve", "bpe"},
  {tokenizer, "chat", {{role = "user", content = "a"}}, {chat_template = "{{ messages }}", tools = {{name = "f"}}}},
  {tokenizer, "encode_chat", {{role = "assistant", content = "a"}}, {
    chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}", continue_final_message = true,
  }},
  {"optim.schedule", {lr = 1, steps = 9, steady = 3}, use = on(2)}, {tide.optim.schedule {lr = 1, steps = 9}, 2},
  {"train.language_loss", model, use = on(batch)}, {"train.stepper", parts.optimizer, loss, use = on({batch}, 8)},
  {tide.train.stepper(parts.optimizer, loss), {batch}, 8}, {"train.evaluate", model, loss, {batch}, 8},
  {"train.check_losses", {row:sum()}, 1}, {"train.save", "checkpoint", parts, {notes = {a = 1}}},
  {"train.load", "checkpoint", parts}, {"train.metrics", "metrics", 0, use = on {step = 1, loss = 2}},
  {tide.train.metrics("metrics", 0), {step = 1, loss = 2}}, {"train.holding_signals", function() end},
  {loader, "peek", 2}, {"data.conversations", "talk", tokenizer, {plain = true}},
  {"data.packer", {{ids = lengths, targets = lengths}}, {batch = 2, tokens = 8, length = 4}, use = packer.next},
  {packer, "peek", 2}, {packer, "count", 2}, {packer, "load_state", packer:state()},
  {function(options) return tide.lora.add(tide.nn.MLP {width = 3}, options)(x) end, {rank = 2, targets = {"up"}}},
  {"lora.save", adapted, "adapter", {base = "base"}},
  {function(folder) return tide.lora.merge(tide.lora.load(tide.nn.MLP {width = 2}, folder)) end, "adapter"},
  {tide.nn.Dropout(0), "hook", doubled, {inputs = true}, use = on()},
  {tide.kernels.low_rank_backward, plain, plain, tide.ones {3, 1}, tide.ones {3, 1}, {0, 1}, {1, 2}, 2},
  {"plot.scatter", {1, 2}, {labels = {"a", "b"}, x_ticks = {"a"}}, use = tostring},
  {"plot.histogram", plain, {bins = 2}, use = tostring},
  {"plot.heatmap", {{1}}, {x_ticks = {"a"}, y_ticks = {2}, texts = {{"b"}}, diverging = true}, use = tostring},
  {"train.run", {model = model, optimizer = parts.optimizer, loader = loader, steps = 1, out = "run", quiet = true},
    use = function() os.remove "run/checkpoint.safetensors" end},
}

local function work()
  return plain + 1
end
local function draw(figure)
  return tostring(figure), figure:save "figure.svg"
end
local sweep = {grid = {n = {1, 2}}, contenders = {a = function() return work end}, samples = 1, batch = 1e-6}
local run, profile, progress = tide.bench.sweep(sweep), tide.profile(work), tide.Progress(9)
add {
  {"bench", work, {samples = 1, batch = 1e-6}, use = tostring}, {"bench.sweep", sweep, use = tostring},
  {"bench.collect", {tide.bench(work, {samples = 1, batch = 1e-6})}, use = tostring}, {run, "save_csv", "run.csv"},
  {run, "save_json", "run.json"}, {"bench.load", "run.json"}, {run, "compare", run, use = tostring},
  {"profile", work, {trace = "trace"}, use = tostring}, {profile, "table", 2},
  {"plot", {a = {1, 2}, b = {x = {1, 2}, y = row:slice(1, 2)}}, {log_y = true}, use = draw},
  {"plot", "metrics", use = draw}, {"plot", run, use = draw}, {"plot.heatmap", x, use = draw},
  {tide.plot {1, 2}, "save", "figure.svg"}, {"Progress", 9, {done = 1}}, {progress, "show", 1, tostring},
}

return seeds
