local engine = require "tide.engine"
local fixture = require "spec.fixtures.families"
local plan = require "tide.plan"
local sizes = require "tide.engine.sizes"
local support = require "spec.support"
local tide = require "tide"
local tokenizer_fixture = require "spec.fixtures.tokenizer"
local util = require "tide.util"

local on_both, on_cpu, on_gpu = support.on_both, support.on_cpu, support.on_gpu
local fails, merged, new_model, VOCAB = support.fails, util.merged, fixture.new_model, fixture.VOCAB

local LLAMA, GREEDY = {"Llama", kv_heads = 1}, {temperature = 0, max_tokens = 6}
local CASES = {{"GPT", context = 128}, LLAMA, {"Hybrid", window = 4, state_size = 16}, unpack(fixture.CASES)}

local function random_ids(count, start)
  local ids = {unpack(start or {})}
  for _ = 1, count do
    ids[#ids + 1] = math.random(0, VOCAB - 1)
  end
  return ids
end

-- Prompts of which some start alike, and how many tokens each wants.
local function random_load(count, longest)
  local prompts, wanted, common = {}, {}, random_ids(34)
  for i = 1, count do
    prompts[i] = i % 3 == 0 and random_ids(math.random(0, 9), common) or random_ids(math.random(i % 2 * longest + 2))
    wanted[i] = math.random(0, 9)
  end
  return prompts, wanted
end

-- The logits from which a row's ids were drawn, with no cache.
local function logits_of(model, prompt, ids)
  local all = table.move(ids, 1, #ids - 1, #prompt + 1, {unpack(prompt)})
  return tide.no_grad(model, tide.tensor({all}, {dtype = "i64"}))[1]:narrow(1, #prompt, #ids), all
end

-- Each id must be the likeliest, to within the tolerance, and have the log-probability that the model gives it.
local function check_greedy(model, prompts, rows, details, tolerance)
  for row, ids in ipairs(rows) do
    if ids[1] then
      local logits, all = logits_of(model, prompts[row], ids)
      local drawn = tide.tensor(ids, {dtype = "i64"})
      support.near(logits:pick(drawn), (logits:max(2)), tolerance)
      local targets = tide.cat {tide.full({#prompts[row] - 1}, -100, {dtype = "i64"}), drawn}
      local expected = tide.no_grad(model.log_probs, model, tide.tensor({all}, {dtype = "i64"}), targets:unsqueeze(1))
      support.near(tide.tensor(details[row].log_probs, {dtype = expected:dtype()}),
        expected[1]:narrow(1, #prompts[row], #ids), tolerance + 1e-12)
    end
  end
end

local function assert_no_leak(model)
  local pages = engine.runner_of(model).pages
  local listed, page = pages.count - pages.untouched, pages.ring.after
  while page ~= pages.ring do
    assert.equal(0, page.users)
    listed, page = listed + 1, page.after
  end
  assert.same({pages.count, pages.count}, {pages.free, listed})
end

-- How many tokens go through the model, on the CPU, where nothing is padded.
local function tokens_fed(model, ...)
  local runner, count = engine.runner_of(model), 0
  local prefill = runner.prefill
  function runner.prefill(_, ids, ...)
    count = count + #ids
    return prefill(model, ids, ...)
  end
  local rows = tide.generate(model, ...)
  runner.prefill = prefill
  assert.equal(runner, engine.runner_of(model))
  return count, rows
end

local function with_field(holder, key, value, body, ...)
  local before = holder[key]
  holder[key] = value
  return util.finally(function() holder[key] = before end, pcall(body, ...))
end

-- With the rounded batches, padded chunks and late reads of a GPU, on a copy of the model.
local function generate_as_on_gpu(model, ...)
  return with_field(sizes, "replays", function() return true end, with_field, tide, "capture",
    function(fn) return fn end, function(...)
      local copy = model:clone()
      local rows, details = tide.generate(copy, ...)
      assert_no_leak(copy)
      return rows, details
    end, ...)
end

describe("the engine", function()
  it("is tried on every family", function()
    local untried = {}
    for name, class in pairs(tide.models) do
      untried[name] = type(class) == "table" and rawget(class, "family") and true or nil
    end
    assert.is_true(untried.Qwen3)
    for _, case in ipairs(CASES) do
      untried[case[1]] = nil
    end
    assert.same({}, untried)
  end)

  for number, case in ipairs(CASES) do
    on_both("gives each request its own ids when memory is short, in " .. case[1] .. " " .. number, function(device)
      math.randomseed(number)
      local model = new_model(case):to(device == "cpu" and "f64" or "f32"):eval()
      local prompts, wanted = random_load(9, 60)
      prompts[4], prompts[7] = prompts[3], prompts[6] -- as with `samples`
      local options = {temperature = 0, max_tokens = wanted, batch = 4, cache_tokens = 128, chunk = 24, details = true}
      local rows, details = tide.generate(model, prompts, options)
      assert_no_leak(model)
      check_greedy(model, prompts, rows, details, device == "cpu" and 0 or 2e-3)
      for row, prompt in ipairs(prompts) do
        assert.equal(wanted[row], #rows[row])
        if device == "cpu" then
          assert.same(rows[row], tide.generate(model, {prompt}, {temperature = 0, max_tokens = wanted[row]})[1])
        end
      end
      if device == "cpu" then
        local late_rows, late = generate_as_on_gpu(model, prompts, options)
        assert.same(rows, late_rows)
        for row, own in ipairs(details) do
          for i, log_prob in ipairs(own.log_probs) do
            assert.near(log_prob, late[row].log_probs[i], 1e-12)
          end
        end
      end
    end)
  end

  on_both("keeps a window in a ring that it goes round, and moves it with its request", function()
    local model = new_model {"Gemma3", window = 5, layer_types = {"sliding_attention", "full_attention"}}:eval()
    local prompts = {random_ids(3), random_ids(150), random_ids(90)}
    prompts[4] = prompts[3]
    local rows, details = tide.generate(model, prompts,
      {temperature = 0, max_tokens = {2, 4, 3, 12}, chunk = 16, details = true})
    check_greedy(model, prompts, rows, details, 2e-3)
    local blocks = engine.runner_of(model).blocks
    assert.equal(2 * 5, #blocks[1].k) -- for four slots and the spare one
    assert.are_not.equal(blocks[1].table, blocks[2].table)
  end)

  on_cpu("ends rows a step late and moves the others down, as on a GPU", function()
    math.randomseed(4)
    local model, prompts = new_model(CASES[3]):to "f64", random_load(12, 9)
    local options = {seed = 1, samples = 3, max_tokens = 9, end_tokens = {1, 2, 3}, repetition_penalty = 2, batch = 33}
    local rows, copy = tide.generate(model, prompts, options), model:clone()
    assert.same(rows, (generate_as_on_gpu(model, prompts, options)))
    copy.paged = false
    assert.same(rows, tide.generate(copy, prompts, options))
  end)

  on_gpu("serves a batch that shrinks, and a long prompt, in half precision", function()
    math.randomseed(1)
    local model = new_model {"Qwen3", width = 128, head_size = 64, heads = 4, kv_heads = 2}:to "bf16":eval()
    local prompts, wanted = random_load(40, 100)
    prompts[1], wanted[1], wanted[39] = random_ids(1200), 12, 14
    for _ = 1, 2 do -- the second time from its graphs
      local rows, details = tide.generate(model, prompts,
        {temperature = 0, max_tokens = wanted, chunk = 1024, details = true})
      check_greedy(model, prompts, rows, details, 0.1)
      assert_no_leak(model)
    end
  end)

  on_gpu("serves models that are wide enough for the products of few rows, from 100 rows down to one", function()
    for _, family in ipairs {"Qwen2", "Gemma3"} do
      local config = {vocab = VOCAB, layers = 2, width = 256, hidden = 512, head_size = 64, heads = 4, kv_heads = 2}
      local model, prompts, wanted = tide.models[family](config):to "bf16":eval(), random_load(100, 8)
      wanted[7] = 12
      local rows, details = tide.generate(model, prompts, {temperature = 0, max_tokens = wanted, details = true})
      check_greedy(model, prompts, rows, details, support.TOLERANCE.bf16)
      assert_no_leak(model)
    end
  end)

  on_cpu("feeds what prompts have in common once, and a chat's earlier turns too", function()
    local model, prompt, options = new_model(LLAMA), random_ids(70), merged(GREEDY, {samples = 3})
    local alone = tide.generate(model, {prompt}, options)[1]
    assert.same({69 + 5 + 5, {alone, alone, alone}}, {tokens_fed(model, {prompt}, options)})

    options = {temperature = 0, max_tokens = 30, reuse = true, cache_tokens = 512}
    local turn = random_ids(4, table.move(tide.generate(model, {prompt}, options)[1], 1, 30, 71, {unpack(prompt)}))
    assert.same({103 - 96, tide.generate(new_model(LLAMA), {turn}, options)}, {tokens_fed(model, {turn}, options)})
    model.blocks[1].down.weight:detach():mul_(-1)
    assert.equal(103, (tokens_fed(model, {turn}, options)))
    assert_no_leak(model)
  end)

  on_both("shares a page only if all before it agree, and it still holds all its ids", function()
    local model, a, b = new_model(LLAMA):eval(), random_ids(32), random_ids(32)
    local function joined(first, second) return table.move(second, 1, #second, #first + 1, {unpack(first)}) end
    local function check(prompt)
      local rows, details = tide.generate(model, {prompt},
        {temperature = 0, max_tokens = 2, reuse = true, cache_tokens = 128, details = true})
      check_greedy(model, {prompt}, rows, details, 2e-3)
      return joined(prompt, rows[1])
    end
    check(random_ids(3, joined(a, b)))
    check(random_ids(3, joined(b, a))) -- the same pages in other places
    check(random_ids(120)) -- takes them all
    check(random_ids(3, joined(b, a)))
    check(random_ids(3, check(random_ids(30)))) -- a page's last id was drawn, but never fed
    assert_no_leak(model)
  end)

  on_cpu("feeds a prompt once for all its samples, with recurrent layers too", function()
    local model, prompt, options = new_model(CASES[3]), random_ids(70), merged(GREEDY, {samples = 3})
    local alone = tide.generate(model, {prompt}, options)[1]
    assert.same({69, {alone, alone, alone}}, {tokens_fed(model, {prompt}, options)})
    assert_no_leak(model)
  end)

  on_both("keeps its graphs, which see new weights, until the model's parts change or memory is trimmed", function()
    local model, prompts = new_model(LLAMA), {random_ids(5), random_ids(9)}
    local options = merged(GREEDY, {details = true})
    local function check()
      local rows, details = tide.generate(model, prompts, options)
      check_greedy(model, prompts, rows, details, 2e-3)
      return engine.runner_of(model)
    end
    local runner = check()
    model.blocks[2].down.weight:detach():mul_(-3)
    assert.equal(runner, check())
    model.blocks[2].attention.scale = 3
    assert.are_not.equal(runner, check())
    runner = engine.runner_of(model)
    local clone = model:clone()
    tide.generate(clone, prompts, options)
    assert.is_true(engine.runner_of(clone).model == clone and engine.runner_of(model) == runner)
    tide.trim_memory()
    assert.is_nil(engine.runner_of(model))
    local weak = setmetatable({check()}, {__mode = "v"})
    clone, model, runner = model:clone(), nil, nil -- luacheck: ignore 311
    jit.flush()
    collectgarbage()
    collectgarbage()
    assert.is_true(weak[1] == nil and engine.runner_of(clone) == nil)
  end)

  on_both("is usable after an error in a callback, and from inside one", function()
    local model, prompts = new_model(LLAMA), {random_ids(40), random_ids(3), random_ids(8)}
    local options = merged(GREEDY, {batch = 2})
    local expected, inner = tide.generate(model, prompts, options), nil
    local failing = merged(options, {stop = function() error "enough" end})
    fails(function() tide.generate(model, prompts, failing) end, "enough")
    assert.same(expected, tide.generate(model, prompts, merged(options, {on_token = function()
      inner = inner or tide.generate(model, {prompts[3]}, GREEDY)[1]
    end})))
    assert.same(expected[3], inner)
    assert_no_leak(model)
  end)

  on_both("is usable after Ctrl-C while its first graph is planned", function()
    local model, prompts = new_model(LLAMA), {random_ids(5)}
    with_field(plan, "on_cpu", true, function()
      fails(function()
        with_field(plan, "make", function() error "interrupted" end, tide.generate, model, prompts, {chunk = 4})
      end, "interrupted")
    end)
    assert.same(tide.generate(new_model(LLAMA), prompts, GREEDY), tide.generate(model:clone(), prompts, GREEDY))
  end)

  on_cpu("gives the collector its pace back before a callback, and after an error", function()
    local model, before, seen = new_model(LLAMA), collectgarbage("setstepmul", 250), nil
    tide.generate(model, {{1}}, {max_tokens = 1, on_token = function() seen = collectgarbage("setstepmul", 250) end})
    fails(function() tide.generate(model, {{1}}, {on_logits = function() error "early" end}) end, "early")
    assert.same({250, 250}, {seen, collectgarbage("setstepmul", before)})
  end)

  on_both("lets a callback append to the prompts", function()
    local model, prompt, options = new_model(LLAMA), random_ids(5), {seed = 1, max_tokens = 6, samples = 3, batch = 1}
    local expected = tide.generate(model, {prompt}, options)
    function options.on_token(_, id) table.insert(prompt, id) end
    assert.same(expected, tide.generate(model, {prompt}, options))
  end)

  on_cpu("fits its cache to the memory that is free", function()
    local model, other, prompts = new_model(LLAMA), new_model(LLAMA), {random_ids(600)}
    for i = 2, 200 do
      prompts[i] = {i % VOCAB}
    end
    local options, memory = {temperature = 0, max_tokens = 2}, sizes.memory
    local expected = tide.generate(model, prompts, options)
    local free, most = memory "cpu"
    assert.is_true(0 < free and free <= most and most < 2 ^ 50)
    local page, total = 2 * 2 * 32 * 8 * 4, nil
    with_field(sizes, "memory", function()
      local left = total - (engine.runner_of(other) and 25 * page or 0)
      return left, left
    end, function()
      tide.trim_memory()
      total = 30 * page -- the long prompt needs 19, and so leaves room for few slots
      tide.generate(other, {{1}}, options)
      assert.same(expected, tide.generate(model, prompts, options))
      local made = engine.runner_of(model).sizes
      assert.is_true(made.pages >= 19 and made.pages <= 24 and made.slots < 100)
      total = 1000 * page
      assert.same(expected, tide.generate(model, prompts, options))
      assert.equal(256, engine.runner_of(model).sizes.slots)
      total = 20 * page
      fails(function() tide.generate(other, prompts, options) end, "prompt 1 can never fit")
    end)
  end)

  on_both("refuses a request that can never fit", function()
    local model = new_model(LLAMA)
    fails(function() tide.generate(model, {{1}, random_ids(60)}, {max_tokens = 6, cache_tokens = 64}) end,
      "generate: prompt 2 can never fit: it has 60 tokens and may draw 6 more, but the cache has room for 64")
    fails(function() tide.generate(model, {{1}}, {max_tokens = 2 ^ 40}) end, "prompt 1 can never fit")
    assert.equal(5, #tide.generate(model, {random_ids(60)}, {max_tokens = 5, cache_tokens = 64})[1])
  end)

  on_both("serves a model of the user's own, in waves", function()
    local inner, Own = new_model(LLAMA), tide.nn.Module "Own"
    function Own:init() self.inner, self.config = inner, {vocab = VOCAB} end
    function Own:new_cache(options) return {of_inner = self.inner:new_cache(options)} end
    function Own:forward(ids, options)
      assert.same({2, true, #ids > 1}, {ids:rank(), options.last_only, options.lengths ~= nil})
      return self.inner(ids, merged(options, {cache = options.cache.of_inner}))
    end
    local own, prompts = Own(), {random_ids(5), random_ids(1), random_ids(9)}
    local options = {max_tokens = {3, 7, 4}, seed = 5, batch = 2, repetition_penalty = 1.5}
    assert.same(tide.generate(inner, prompts, options), tide.generate(own, prompts, options))
    assert.is_nil(engine.runner_of(own))
  end)

  on_both("lets a model of the user's own, with no weights, set things up in its first step", function()
    local Counter = tide.nn.Module "Counter"
    function Counter:init() self.config = {vocab = VOCAB} end
    function Counter.new_cache() return {} end
    function Counter.forward(_, ids, options)
      if ids:size(2) > 1 then
        return tide.arange(VOCAB):eq(0):to "f32":reshape(1, 1, VOCAB)
      end
      options.cache.steps = (options.cache.steps or tide.zeros {}):add_(1)
      return tide.arange(VOCAB):to "f32":eq(options.cache.steps):to "f32":reshape(1, 1, VOCAB)
    end
    assert.same({{0, 1, 2, 3, 4, 5}}, tide.generate(Counter(), {{7, 7}}, GREEDY))
  end)

  on_cpu("gives batches to the user's code wherever it stands for a layer, but for an activation", function()
    local Linear, prompts = tide.nn.Module("Own", tide.nn.Linear), {random_ids(5), random_ids(3)}
    local function batched(x) return x:rank() == 3 and x or error "not a batch" end
    function Linear:forward(x) return tide.nn.Linear.forward(self, batched(x)) end
    for _, replace in ipairs {
      function(block) block.down = batched end,
      function(block) block.down = setmetatable({}, {__call = function(_, x) return batched(x) end}) end,
      function(block) block.down = tide.lora.add(tide.nn.Sequential {Linear(16, 16)}) end,
    } do
      local model = new_model(LLAMA)
      replace(model.blocks[1])
      assert.equal(6, #tide.generate(model, prompts, GREEDY)[2])
    end
    local model = new_model {"GPT", context = 16}
    model.blocks[1].mlp = tide.nn.MLP {width = 16, activation = function(x) return x * x end}
    tide.generate(tide.lora.add(model), prompts, GREEDY)
    assert.is_table(engine.runner_of(model))
  end)

  on_both("runs a module's hook at every token", function()
    local model, seen = new_model {"Llama", tied = false}, {}
    model.output:hook(function(logits) seen[#seen + 1] = logits:argmax(-1):item() end)
    assert.same(tide.generate(model, {{1, 2}}, GREEDY), {seen})
  end)

  on_both("pages a model with attention of the user's own, if it says so", function()
    local model, prompts = new_model(LLAMA), {random_ids(40), random_ids(7)}
    local layer = model.blocks[1].attention
    function layer.attend(self, q, k, v, options)
      return tide.nn.Attention.attend(self, q, k, v, merged(options, {alibi = self.slopes}))
    end
    layer.slopes = tide.tensor {0.5, 0.1}
    for _, paged in ipairs {false, true} do
      model.paged = paged or nil
      local rows, details = tide.generate(model, prompts, merged(GREEDY, {details = true}))
      check_greedy(model, prompts, rows, details, 2e-3)
      assert.equal(paged, engine.runner_of(model) ~= nil)
    end
  end)
end)

describe("generate's options", function()
  on_both("draw the same for a request whatever else is in the batch", function()
    math.randomseed(2)
    local model, prompts, wanted = new_model(LLAMA), random_load(6, 20)
    local options = {seed = 3, samples = 2, max_tokens = 9, top_p = 0.95}
    local rows = tide.generate(model, prompts, options)
    assert.equal(12, #rows)
    assert.are_not.same(rows[1], rows[2])
    for row, ids in ipairs(tide.generate(model, prompts, merged(options, {batch = 3, max_tokens = wanted}))) do
      assert.same({unpack(rows[row], 1, wanted[math.ceil(row / 2)])}, ids)
    end
    rows = tide.generate(model, prompts, merged(options, {seed = {1, 2, 3, 4, 5, 6}}))
    assert.same({rows[9], rows[10]}, tide.generate(model, {prompts[5]}, merged(options, {seed = {5}})))
  end)

  on_both("penalise repeats, and let a hook change the logits", function()
    local model, prompts = new_model(LLAMA), {random_ids(2), random_ids(6), random_ids(4)}
    local options = {temperature = 0, max_tokens = 9, batch = 2, details = true}
    local rows, details = tide.generate(model, prompts, merged(options, {repetition_penalty = 3}))
    assert.are_not.same(rows, (tide.generate(model, prompts, options)))
    local hooked, same = tide.generate(model, prompts, merged(options, {on_logits = function(row, logits, ids)
      local values, changed = logits:totable(), logits:totable()
      for _, list in ipairs {prompts[row], ids} do
        for _, id in ipairs(list) do
          changed[id + 1] = values[id + 1] > 0 and values[id + 1] / 3 or values[id + 1] * 3
        end
      end
      return row > 1 and tide.tensor(changed) or not logits:copy_(tide.tensor(changed))
    end}))
    assert.same(rows, hooked)
    for row, ids in ipairs(rows) do -- the model's own, in spite of either
      local expected = logits_of(model, prompts[row], ids):log_softmax(-1):pick(tide.tensor(ids, {dtype = "i64"}))
      support.near(tide.tensor {details[row].log_probs, same[row].log_probs}, expected:expand(2, 9), 2e-3)
    end
    assert.same(tide.generate(model, prompts, GREEDY), tide.generate(model, prompts, {max_tokens = 6, min_p = 1}))
  end)

  on_both("say why each row ended", function()
    local model, prompts = new_model {"GPT", context = 8}, {{1}, {2}, {3}, {4, 4, 4, 4, 4, 4}, {5}}
    local rows, details = tide.generate(model, prompts, {
      max_tokens = {9, 9, 3, 9, 0}, end_tokens = {7}, details = true, stop = function(row, ids) return row == #ids end,
      on_logits = function(row, logits) logits[8]:fill_(row == 1 and 1e9 or -1e9) end,
    })
    for row, expected in ipairs {{0, "end_token", 7}, {2, "stop"}, {3, "stop"}, {2, "context"}, {0, "max_tokens"}} do
      assert.same(expected, {#rows[row], details[row].reason, details[row].end_token})
      assert.equal(#rows[row], #details[row].log_probs)
    end
    assert.near(logits_of(model:eval(), {1}, {7}):log_softmax(-1)[1][8]:item(), details[1].end_log_prob, 2e-3)
    assert.equal(1, select("#", tide.generate(model, prompts, {max_tokens = 1})))
  end)

  on_cpu("stop at a text that spans tokens, with the tokenizer of the model's folder", function()
    local folder, texts = support.temporary_folder(), {"a é.b", "xy\n\nz", "abcdef"}
    tide.models.save(tide.models.Llama {vocab = tokenizer_fixture.SIZE, layers = 1, heads = 1, width = 8}, folder)
    tokenizer_fixture.write(folder)
    local rows, details = tide.generate(tide.models.load(folder), {{1}, {1}, {1}}, {
      stop = {".", "é.", "\n\n"}, max_tokens = 6, details = true,
      on_logits = function(row, logits, ids) logits[texts[row]:byte(#ids + 1) + 1]:fill_(1e9) end,
    })
    for row, expected in ipairs {{5, "a ", "stop", "é."}, {4, "xy", "stop", "\n\n"}, {6, "abcdef", "max_tokens"}} do
      assert.same(expected, {#rows[row], details[row].text, details[row].reason, details[row].stop})
    end
  end)

  on_cpu("are checked", function()
    local model = new_model(LLAMA)
    for message, options in pairs {
      ["max_tokens must be a number, or a list of 2"] = {max_tokens = {1}}, ["seed[2] must be"] = {seed = {1, -1}},
      ["samples must be"] = {samples = 0}, ["batch must be"] = {batch = 1.5}, ["min_p must be"] = {min_p = 2},
      ["repetition_penalty must be"] = {repetition_penalty = 0}, ["stop[1] must be some text"] = {stop = ""},
      ["tokenizer must be given"] = {stop = {"."}}, ["stop must be"] = {stop = 5},
      ["what on_logits returns must be"] = {on_logits = function() return 1 end}, ["chunk must be"] = {chunk = 0},
    } do
      fails(function() tide.generate(model, {{1}, {2}}, options) end, "generate: ", message)
    end
  end)
end)
