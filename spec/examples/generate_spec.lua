local files = require "tide.files"
local fixture = require "spec.fixtures.tokenizer"
local support = require "spec.support"
local tide = require "tide"

local VOCAB = fixture.SIZE + 56

-- A folder whose model continues each id with the first of its `successors` that may be drawn.
local function with_folder(successors, body)
  local model = tide.models.Llama {vocab = VOCAB, layers = 1, heads = 1, width = 32, context = 40, tied = false}
  local state, column = model:state(), 0
  for name, tensor in pairs(state) do
    tensor:fill_(name:find "norm" and 1 or 0)
  end
  for id, others in pairs(successors) do
    column = column + 1
    state["tokens.weight"][id + 1][column]:fill_(1)
    for rank, other in ipairs(others) do
      state["output.weight"][other + 1][column]:fill_(20 - 5 * rank)
    end
  end
  local folder = support.temporary_folder()
  tide.models.save(model, folder)
  fixture.write(folder)
  body(function(arguments)
    local command = "$TIDE --device %s examples/generate.lua %s %s"
    return support.shell(command:format(tide.default_device(), folder, arguments))
  end, folder)
end

local a, b, x, y = ("abxy"):byte(1, 4)

describe("examples/generate.lua", function()
  support.on_both("prints each prompt's text whole, up to its end token, and draws no padding id", function()
    with_folder({
      [a] = {VOCAB - 1, 0xC3}, [0xC3] = {0xA9}, [0xA9] = {fixture.END_ID}, [x] = {y}, [y] = {x}, [b] = {fixture.END_ID},
    }, function(generate)
      local output, status = generate "a x b --tokens 5 --top-k 3 --seed 2"
      assert.equal(0, status, output)
      assert.matches("^aé\n%-%-%-\nxyxyxy\n%-%-%-\nb\n7 tokens in [^\n]* tokens/s\n$", output)
      assert.matches("^b\n0 tokens", (generate "b"))
    end)
  end)

  support.on_cpu("stops at a text, and samples as the folder asks unless a flag says otherwise", function()
    with_folder({[a] = {a, x}, [x] = {y}, [y] = {b}, [b] = {x}}, function(generate, folder)
      assert.matches("^xybx\n", (generate "x --stop bx --stop q --temperature 0"))
      files.replace("spec", folder .. "/generation_config.json",
        '{"do_sample": false, "repetition_penalty": 9.0, "top_k": 0, "top_p": null}')
      assert.matches("^axyb\n", (generate "a --tokens 3"))
      assert.matches("^aaaa\n", (generate "a --tokens 3 --repetition-penalty 1"))
    end)
  end)

  support.on_cpu("keeps the spaces that a tokenizer strips from the start of a text", function()
    with_folder({[2] = {1}, [1] = {2}}, function(generate, folder)
      fixture.write(folder, {
        model = {type = "BPE", vocab = {b = 0, ["▁"] = 1, a = 2}, merges = tide.json.array {}},
        added_tokens = {{id = 3, content = fixture.END, special = true}},
        decoder = {type = "Sequence", decoders = {
          {type = "Replace", pattern = {String = "▁"}, content = " "}, {type = "Fuse"},
          {type = "Strip", content = " ", start = 1, stop = 0},
        }},
      })
      assert.matches("^a a\n%-%-%-\nba a\n", (generate "a ba --tokens 4 --temperature 0 --stop ' a'"))
    end)
  end)

  support.on_cpu("spells out control characters, and names bad arguments", function()
    with_folder({[a] = {27}, [27] = {0xC2}, [0xC2] = {0x9B}, [0x9B] = {10}, [10] = {0xC3}}, function(generate)
      assert.matches("a\\x1b\\x9b\n\u{FFFD}\n", generate "a --tokens 5 --temperature 0", 1, true)
      for arguments, message in pairs {
        ["a --top-p 2"] = "--top-p must be from 0 to 1", [("x"):rep(41)] = "no room in the model's context of 40",
      } do
        local output, status = generate(arguments)
        assert.matches(message, output, 1, true)
        assert.equal(1, status)
      end
    end)
  end)
end)

describe("examples/bench/decode.lua", function()
  support.on_cpu("times both kinds of decoding, and the first tokens", function()
    local command = "$TIDE --device cpu examples/bench/decode.lua --layers 1 --width 16 --heads 2 --kv-heads 1 "
      .. "--hidden 16 --vocab 64 --prompt 3 --tokens 2 --copy-mib 1"
    local output, status = support.shell(command)
    assert.equal(0, status, output)
    assert.matches("GB/s.*\ngreedy .* ms a token.*\ntop%-k .* of the bound\n$", output)
    assert.matches("^token  1: median %d.*\ntoken 16: .* a prompt of [123]\n$",
      (support.shell(command .. " --latency 3")))
  end)
end)

describe("examples/evaluate.lua", function()
  local function evaluator(folder)
    return function(lines, flags)
      local path = support.temporary_file("\239\187\191" .. table.concat(lines, "\r\n"))
      return support.shell(("$TIDE --device cpu examples/evaluate.lua %s %s %s"):format(folder, path, flags or ""))
    end
  end

  support.on_cpu("scores choices alike wherever their tokens start, and takes records as tools export them", function()
    local i, n, space, IN = 105, 110, 32, 259 -- "in" and " a" are tokens
    with_folder({[fixture.END_ID] = {i}, [i] = {x}, [x] = {260, space}, [space] = {y}, [y] = {n, b}, [n] = {10}},
      function(_, folder)
        assert.same({IN, 260}, tide.tokenizer.load(folder):encode "in a")
        local output = evaluator(folder)({
          '{"prompt": "i", "choices": ["n", "x"], "answer": 1.0, "right": 1}',
          '{"prompt": "x ", "choices": ["y", "a"], "answer": "a", "text": null}',
          '{"prompt": "y", "choices": ["b' .. ("\\n"):rep(4) .. '", "n' .. ("\\n"):rep(4) .. '"], "answer": 1}',
          '{"prompt": "' .. ("y"):rep(50) .. '", "answer": "n", "choices": null}', '{"prompt": "", "answer": 2.0}',
        }, "--length 3 --tokens 4")
        assert.matches("accuracy 1.0000, .* over 3 questions\n.*exact match 0.5000 over 2 questions", output)
      end)
  end)

  support.on_cpu("gives all three measures, and names a bad line", function()
    with_folder({[a] = {b}, [b] = {10}, [x] = {y, b}, [y] = {x}}, function(_, folder)
      local evaluate, lines = evaluator(folder), {
        '{"text": "xyxbqxy"}', '{"prompt": "ax", "choices": ["b", "y"], "answer": 1}',
        '{"prompt": "x", "choices": ["y", "a"], "answer": "a"}', '{"prompt": "xa", "answer": " b"}',
        '{"prompt": "x", "answer": "y"}', '{"prompt": "a", "answer": 7}',
      }
      local ids = tide.tensor({{("xyxbqxy"):byte(1, -1)}}, {dtype = "i64"})
      local expected = tide.models.load(folder):loss(ids:slice(2, 1, -2), ids:slice(2, 2)):exp():item()
      for _, flags in ipairs {"--tokens 4", "--length 4 --batch 2"} do -- this model sees only the last token
        local output = evaluate(lines, flags)
        assert.near(1, tonumber(output:match "perplexity (%S+) over 6 tokens") / expected, 1e-4)
        assert.matches("accuracy 0.5000, or 0.5000 .* over 2 questions\n.*exact match 0.3333 over 3 questions", output)
      end
      local output, status = evaluate {lines[1], '{"prompt": "x", "choices": ["y"], "answer": 1}'}
      assert.same({1, "line 2"}, {status, output:match '(line 2): "answer" must be'})
    end)
  end)
end)

describe("examples/grpo.lua", function()
  local function rewards(arguments)
    local command = "$TIDE --device %s examples/grpo.lua %s"
    local output, status = support.shell(command:format(tide.default_device(), arguments))
    assert.equal(0, status, output)
    return tonumber(output:match "reward (%S+)\n"), tonumber(output:match ".*reward (%S+),")
  end

  support.on_both("raises a new model's reward on held-out problems", function()
    local before, after = rewards "--steps 20 --problems 16 --updates 1 --lr 0.001 --held-out 128"
    assert.is_true(after > before + 0.08, before .. " to " .. after)
  end)

  support.on_cpu("names a faulty task or folder, and saves on Ctrl-C", function()
    with_folder({}, function(_, folder)
      local function grpo(task, out)
        local path = support.temporary_file("\239\187\191local count = 0\r\n" .. task)
        return support.shell(("$TIDE --device cpu examples/grpo.lua %s --task %s --out %s --problems 2 --held-out 1 "
          .. "--tokens 1"):format(folder, path, out))
      end
      local task = "return {problem = function() count = count + 1 return %s end, reward = function() return %s end}"
      local out, prompt = support.temporary_folder(), "tostring(count)"
      for message, case in pairs {
        ["--task must return a table"] = {"", out}, ["`problem` must give a prompt"] = {task:format("{}", 1), out},
        ["`reward` must give a finite number"] = {task:format(prompt, "0 / 0"), out},
        ["--out: "] = {task:format(prompt, "error 'too late'"), folder .. "/config.json"},
      } do
        assert.matches(message, grpo(unpack(case)), 1, true)
      end
      local output, status = grpo("require 'ffi'.cdef 'int raise(int);' "
        .. task:format("count == 4 and require 'ffi'.C.raise(2) and 'x' or " .. prompt, 1), out)
      assert.same({130, "2"}, {status, output:match "after step (%d+) is in"}, output)
      assert.equal(VOCAB, tide.models.load(out).config.vocab)
    end)
  end)

  support.on_cpu("trains a folder's model on a task from a file, and saves it", function()
    with_folder({[a] = {x, y}, [x] = {fixture.END_ID}, [y] = {fixture.END_ID}}, function(_, folder)
      local model, out = tide.models.load(folder), support.temporary_folder()
      model.output.weight:detach():mul_(0.05):narrow(1, x + 1, 2):add_(0.5)
      tide.models.save(model, folder)
      local task = support.temporary_file [[return {
        problem = function() return math.random(999) .. "a" end,
        reward = function(text) return text:find "^y" and 1 or 0 end,
      }]]
      assert.same({0, 1}, {rewards(("%s --task %s --out %s --steps 8 --problems 4 --held-out 4 --tokens 2 --lr 0.03")
        :format(folder, task, out))})
      assert.equal(y, tide.generate(tide.models.load(out), {{a}}, {temperature = 0, max_tokens = 1})[1][1])
    end)
  end)
end)
