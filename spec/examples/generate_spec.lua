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
  end)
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
