local support = require "spec.support"
local tide = require "tide"

local on_both, fails = support.on_both, support.fails

local PROMPTS = {{3, 1, 4, 1, 5, 9, 2}, {6}, {5, 3, 5}}
local EXTRAS = {GPT = {context = 16, dropout = 0.5}, Llama = {kv_heads = 1}, Hybrid = {window = 4, state_size = 16}}

-- With weights large enough that each token depends on those before it.
local function new_model(kind)
  local config = {vocab = 37, layers = 2, heads = 2, width = 32, tied = false}
  for key, value in pairs(EXTRAS[kind]) do
    config[key] = value
  end
  local model = tide.models[kind](config)
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():mul_(parameter:rank() == 2 and parameter:size(2) >= 32 and 10 or 1)
  end
  return model
end

local function uncached(model, prompt, count, choose)
  local ids = {unpack(prompt)}
  for _ = 1, count do
    ids[#ids + 1] = choose(tide.no_grad(model, tide.tensor({ids}, {dtype = "i64"}))[1][-1]):item()
  end
  return {unpack(ids, #prompt + 1)}
end

describe("generate", function()
  for _, kind in ipairs {"GPT", "Llama", "Hybrid"} do
    on_both(kind .. " gives a batch what each prompt gets alone, and what argmax gives with no cache", function()
      local model, greedy = new_model(kind), {max_tokens = 8, temperature = 0}
      local rows = tide.generate(model, PROMPTS, greedy)
      for row, prompt in ipairs(PROMPTS) do
        assert.same(rows[row], tide.generate(model, {prompt}, greedy)[1])
        assert.same(uncached(model:eval(), prompt, 8, tide.argmax), rows[row])
      end
      assert.are_not.same(rows[1], rows[3])
    end)

    on_both(kind .. " ends rows one by one, and streams what it returns", function()
      local model, streamed = new_model(kind), {{}, {}, {}}
      local expected = tide.generate(model, PROMPTS, {max_tokens = 9, seed = 1})
      local ends = {expected[1][5], expected[2][1]}
      for _, row in ipairs(expected) do
        local ended = false
        for i = 1, #row do
          ended = ended or row[i] == ends[1] or row[i] == ends[2]
          row[i] = not ended and row[i] or nil
        end
      end
      assert.same(expected, tide.generate(model, PROMPTS, {
        max_tokens = 9, seed = 1, end_tokens = ends, on_token = function(row, id) table.insert(streamed[row], id) end,
      }))
      assert.same(expected, streamed)
      model.config.end_tokens = ends
      assert.same(expected, tide.generate(model, PROMPTS, {max_tokens = 9, seed = 1}))
      assert.equal(9, #tide.generate(model, PROMPTS, {max_tokens = 9, seed = 1, end_tokens = {}})[2])
    end)
  end

  on_both("draws as sample does, from the chosen generator and ids", function()
    local model, options = new_model "Llama", {temperature = 2, top_k = 9, top_p = 0.9, generator = tide.Generator(4)}
    local expected = uncached(model, PROMPTS[1], 12, function(logits)
      logits:narrow(1, 1, 19, 2):fill_(-math.huge)
      return logits:sample(options)
    end)
    options.max_tokens, options.banned = 12, (tide.arange(19) * 2):totable()
    assert.are_not.same({expected}, tide.generate(model, {PROMPTS[1]}, options))
    local before = tide.default_generator():state()
    options.generator, options.seed = nil, 4
    assert.same({expected}, tide.generate(model, {PROMPTS[1]}, options))
    tide.generate(model, PROMPTS, {max_tokens = 2, temperature = 0})
    assert.same(before, tide.default_generator():state())
    options.seed = nil
    tide.seed(4)
    assert.same({expected}, tide.generate(model, {PROMPTS[1]}, options))
  end)

  on_both("stops each row at the context", function()
    local model = new_model "GPT":eval()
    for row, ids in ipairs(tide.generate(model, PROMPTS, {max_tokens = 2 ^ 40, temperature = 0})) do
      assert.same(uncached(model, PROMPTS[row], 16 - #PROMPTS[row], tide.argmax), ids)
    end
    assert.same({{{}, {}, {}}, {}}, {tide.generate(model, PROMPTS, {max_tokens = 0}), tide.generate(model, {})})
    fails(function() tide.generate(model, {{1}, tide.zeros {16}:totable()}) end,
      "generate: prompt 2 has 16 tokens, which leaves no room in the model's context of 16")
  end)

  on_both("gives each module its mode back, after an error too", function()
    local model = new_model "GPT"
    model.blocks[1]:eval()
    local function stop()
      assert.is_false(model.blocks[2].training)
      error "enough"
    end
    fails(function() tide.generate(model, PROMPTS, {on_token = stop}) end, "enough")
    tide.generate(model, PROMPTS, {max_tokens = 1})
    assert.same({true, false, true}, {model.training, model.blocks[1].mlp.training, model.blocks[2].mlp.training})
  end)

  on_both("takes prompts as tensors", function()
    local model, greedy, ids = new_model "Llama", {max_tokens = 4, temperature = 0}, support.i32 {{3, 1}, {5, 9}}
    local expected = tide.generate(model, ids:totable(), greedy)
    assert.same(expected, tide.generate(model, {ids[1], {5, 9}}, greedy))
    assert.same(expected, tide.generate(model, ids, greedy))
    assert.same({expected[1]}, tide.generate(model, ids[1], greedy))
    fails(function() tide.generate(model, {ids}) end, "prompts[1] must be a list of ids, got a tensor of i32 [2,2]")
    fails(function() tide.generate(model, ids * 10) end, "prompts[2][1] must be an id from 0 to 36")
  end)

  on_both("names bad input, and NaN logits", function()
    local model = new_model "Llama"
    for message, case in pairs {
      ["prompts must be a list of lists of ids"] = {"text"}, ["prompts[1] must be a list of ids"] = {{1, 2}},
      ["prompts[2][1] must be an id from 0 to 36"] = {{{1}, {37}}}, ["prompt 1 is empty"] = {{{}}},
      ["did you mean 'top_k'"] = {PROMPTS, {topk = 1}}, ["max_tokens must be"] = {PROMPTS, {max_tokens = -1}},
      ["top_p must be"] = {PROMPTS, {top_p = 2}}, ["end_tokens[1] must be an id"] = {PROMPTS, {end_tokens = {"."}}},
      ["seed must be left out"] = {PROMPTS, {seed = 1, generator = tide.Generator()}},
    } do
      fails(function() tide.generate(model, unpack(case)) end, "generate: ", message)
    end
    fails(function() tide.generate(tide.nn.Linear(1, 1), PROMPTS) end, "generate: model must be")
    model.output.weight:detach()[3]:fill_(0 / 0)
    fails(function() tide.generate(model, PROMPTS, {temperature = 0}) end, "of the logits has a NaN")
  end)
end)
