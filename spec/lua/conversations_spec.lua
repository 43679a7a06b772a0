local fixture = require "spec.fixtures.tokenizer"
local support = require "spec.support"
local tide = require "tide"
local util = require "tide.util"

local fails = support.fails

local TEMPLATE = "{% if tools %}{{ tools[0].name }}!{% endif %}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
  .. "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments.n }}{% endif %}{{ eos_token }}{% endfor %}"
  .. "{% if add_generation_prompt %}a:{% endif %}"
local USER, ANSWER = '{"role": "user", "content": "q"}', '{"role": "assistant", "content": "é"}'
local TALK = ('{"messages": [%s, %s]}'):format(USER, ANSWER)

-- Each example's text, with what counts in brackets and $ for the end token.
local function read(text, options)
  local tokenizer, shown = tide.tokenizer.load(fixture.write(support.temporary_folder())), {}
  options = options or {chat_template = TEMPLATE}
  for i, example in ipairs(tide.data.conversations(support.temporary_file(text), tokenizer, options)) do
    local ids, targets, stream = example.ids:totable(), example.targets:totable(), tokenizer:stream()
    local parts = {stream(ids[1])}
    for at, target in ipairs(targets) do
      assert.is_true(target == -100 or target == (ids[at + 1] or target))
      parts[at + 1] = target == -100 and stream(ids[at + 1] or fixture.END_ID) or "[" .. stream(target) .. "]"
    end
    shown[i] = table.concat(parts):gsub("%]%[", ""):gsub("<|endoftext|>", "$")
  end
  return table.concat(shown, " ")
end

describe("tide.data.conversations", function()
  support.on_cpu("counts the assistant's tokens, in each usual form of record", function()
    for _, record in ipairs {
      TALK, '{"prompt": "q", "completion": "\\u00e9", "messages": null, "id": 4}',
      ('{"prompt": [%s], "completion": [%s]}'):format(USER, ANSWER),
      '{"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "é"}]}',
      '{"messages": [{"role": " user ", "content": "q"}, {"role": "model", "content": "é"}]}',
      '{"messages": [{"role": "User", "content": [{"type": "text", "text": "q"}], "tool_calls": null}, '
        .. ANSWER .. "]}",
      ('{"messages": %q}'):format(("[%s, %s]"):format(USER, ANSWER)),
    } do
      assert.equal("u:q$a:[é$]", read(record), record)
    end
    local twice = ("%s, %s, %s"):format(USER, ANSWER, USER)
    assert.equal("u:q$a:[é$]u:q$a:[é$]", read(('{"messages": [%s, %s]}'):format(twice, ANSWER)))
    for record, key in pairs {
      ['{"prompt": [%s], "completion": [%s]}'] = false, ['{"prompt": "q", "chosen": [%s, %s]}'] = "chosen",
    } do
      assert.equal("u:q$a:é$u:q$a:[é$]", read(record:format(twice, ANSWER),
        {chat_template = TEMPLATE, completion = key or nil}))
    end
    assert.equal("u:q$a:é$u:q$a:[é$]",
      read(('{"messages": [%s, %s]}'):format(twice:gsub('"é"', '%0, "weight": 0'), ANSWER)))
    assert.equal("f!u:q$a:[7$]", read('{"tools": "[{\\"name\\": \\"f\\"}]", "messages": [' .. USER
      .. ', {"role": "assistant", "content": null, "tool_calls": [{"function": {"arguments": "{\\"n\\": 7}"}}]}]}'))
    assert.equal("x[ the$]", read('{"prompt": "x ", "completion": "the"}', {}))
    assert.equal("x[y$]", read('{"prompt": "x", "completion": "y"}', {chat_template = TEMPLATE, plain = true}))
  end)

  support.on_cpu("reads files as they are saved", function()
    for _, layout in ipairs {
      "%s\n%s", "\239\187\191%s\r\n\r\n  %s \r\n\r\n", "%s\n\239\187\191%s", "\n[\n  %s,\n  %s\n]\n", "[%s,%s]",
    } do
      assert.equal("u:q$a:[é$] u:q$a:[é$]", read(layout:format(TALK, TALK)))
    end
  end)

  support.on_cpu("names the line and the cause of a fault", function()
    for line, message in pairs {
      ['{"text": "a"}'] = 'line 3: it needs "messages", or "prompt" and "completion", but its keys are text',
      ['{"messages": ['] = "line 3 is not one whole JSON object", ["[]"] = "line 3: it must be an object",
      ['{"messages": [{"content": "a"}]}'] = "line 3: a message's role must be a string",
      ['{"messages": [{"role": "user", "text": "a"}]}'] = "line 3: a message's content must be text",
      ['{"messages": [{"role": "user", "content": [{"type": "image"}]}]}'] = "line 3: a message's content must be text",
      ['{"prompt": "a", "completion": 4}'] = "line 3: completion must be a string or a list of messages, got 4",
    } do
      fails(function() read(TALK .. "\n\n" .. line) end, "conversations: ", message)
    end
    fails(function() read "\n" end, "it has no conversations")
    fails(function() read("[" .. TALK .. ",") end, "neither JSON lines nor one JSON list")
    fails(function() read(TALK, {}) end, "line 1: ", "has no chat template")
  end)
end)

describe("tide.data.packer", function()
  local OPTIONS = {batch = 4, tokens = 40, length = 18, seed = 5}

  local function examples() -- number n is n copies of n, of which the last three count
    local list = {}
    for n = 1, 23 do
      list[n] = {ids = tide.full({n}, n), targets = tide.where(tide.arange(n):ge(n - 3), n, -100)}
    end
    return list
  end

  support.on_both("packs each example once an epoch, whole or cut, and counts its targets", function()
    local packer, seen, total = tide.data.packer(examples(), OPTIONS), {}, 0
    assert.same({20, 2, 3, 54}, {#packer.examples, packer.cut, packer.skipped, packer.targets})
    for _ = 1, packer:count(2) do
      local batch, counted = packer:next()
      local ids, targets, offsets = batch.ids:totable(), batch.targets:totable(), batch.offsets:totable()
      assert.is_true(#offsets == 5 and #ids <= 40 and (#ids % 3 == 0 or #ids == 40) and #ids - offsets[5] < 3)
      assert.equal(counted, batch.targets:ne(-100):sum():item())
      for i = 1, 4 do
        local n = offsets[i + 1] > offsets[i] and ids[offsets[i] + 1]
        if n then
          assert.same({math.min(n, 18), n}, {offsets[i + 1] - offsets[i], targets[offsets[i + 1]]})
          seen[n] = (seen[n] or 0) + 1
        end
      end
      total = total + counted
    end
    assert.same({tide.full({20}, 2):totable(), 108, 54}, {seen, total, (select(2, packer:peek(99)))})
  end)

  support.on_cpu("goes on from its state, and refuses that of other data", function()
    local packer, other = tide.data.packer(examples(), OPTIONS), tide.data.packer(examples(), OPTIONS)
    local states, batches = {}, {}
    for i = 1, 20 do
      states[i] = packer:state()
      batches[i] = packer:next().ids:totable()
    end
    for _, i in ipairs {19, 2, 11} do
      other:load_state(states[i])
      assert.same({batches[i], batches[i + 1]}, {other:next().ids:totable(), other:next().ids:totable()})
    end
    fails(function() tide.data.packer({unpack(examples(), 2)}, OPTIONS):load_state(states[1]) end, "other examples")
    fails(function() tide.data.packer(examples(), util.merged(OPTIONS, {seed = 1})):load_state(states[1]) end,
      "seed = 5")
    fails(function() tide.data.packer({examples()[23]}, OPTIONS) end, "none of the 1 examples has a target")
  end)

  for family, config in pairs {
    GPT = {context = 18}, Qwen3_5Moe = {layers = 4, balanced = false}, Mamba2 = {}, Gemma4 = {},
  } do
    support.on_both("gives a " .. family .. " the loss and gradients of its examples alone", function()
      local model = tide.models[family](util.merged({vocab = 24, layers = 2, heads = 2, width = 16}, config))
      local list, loss = {examples()[5], examples()[9]}, 0
      for _, example in ipairs(list) do
        loss = loss + model:loss(example.ids:to("i32"):unsqueeze(1), example.targets:to("i32"):unsqueeze(1),
          {reduction = "sum"})
      end
      local packed = tide.train.language_loss(model)((tide.data.packer(list, {batch = 4, tokens = 600}):next()))
      support.near(packed, loss, 1e-4)
      support.near(tide.grad(packed, {model.tokens.weight})[1], tide.grad(loss, {model.tokens.weight})[1], 1e-3)
    end)
  end
end)
