local support = require "spec.support"
local tide = require "tide"

local TEXT = ("the quick brown fox jumps over the lazy dog.\n"):rep(40)

local function train(device, path, out, flags)
  local command = "$TIDE --device %s examples/train_gpt.lua %s --out %s "
    .. "--layers 1 --heads 1 --width 32 --context 8 --batch 8 --dropout 0 --steps 120 --lr 0.01 %s"
  return support.shell(command:format(device, path, out, flags or ""))
end

local function refuses(path, flags, message)
  local out = support.temporary_file()
  local output, status = train("cpu", path, out, flags)
  assert.matches(message, output, 1, true)
  assert.same({1, ""}, {status, support.read_file(out)})
end

describe("examples/train_gpt.lua", function()
  support.on_both("learns a text, and saves weights that load back", function(device)
    local path, out = support.temporary_file(TEXT), support.temporary_file()
    local output, status = train(device, path, out)
    assert.equal(0, status, output)
    local first, best = output:match "validation loss (%d+%.%d+).*Best validation loss (%d+%.%d+)"
    assert.is_true(tonumber(first) > 2 and tonumber(best) < 0.7, output)
    assert.matches("sample at step 120", output)

    local weights, saved = tide.load(out, {return_metadata = true})
    assert.equal("\n .abcdefghijklmnopqrstuvwxyz", saved.alphabet)
    local config = {bias = saved.bias == "true"}
    for _, name in ipairs {"vocab", "context", "layers", "heads", "width"} do
      config[name] = tonumber(saved[name])
    end
    local ids, targets = tide.data.text(path):batch("validation", 256, 8)
    local model = tide.models.GPT(config):load_state(weights)
    assert.near(tonumber(best), tide.cross_entropy(model(ids), targets):item(), 0.1)
  end)

  support.on_cpu("counts each held-out window once, and refuses an --out that is in use", function()
    local path, out = support.temporary_file(TEXT), support.temporary_file()
    local unlock = tide.train.lock(out, {file = true})
    assert.matches("in use by another run", (train("cpu", path, out)))
    unlock()
    local best = train("cpu", path, out, "--steps 20 --lr 0.1"):match "Best validation loss (%d+%.%d+)"
    local model = tide.models.GPT {vocab = 29, context = 8, layers = 1, heads = 1, width = 32, bias = false}
    local ids = tide.data.text(path).validation
    local function windows(first)
      return ids:narrow(1, first, 8 * math.floor((#ids - 1) / 8)):reshape {-1, 8}
    end
    model:load_state(tide.load(out))
    assert.near(tide.cross_entropy(model(windows(1)), windows(2)):item(), tonumber(best), 1e-4)
    assert.is_nil(io.open(out .. ".lock"))
  end)

  support.on_cpu("says that a file is empty, missing or too short", function()
    refuses(support.temporary_file(), "", "is empty")
    refuses("spec/missing.txt", "", "spec/missing.txt: No such file")
    refuses(support.temporary_file "to be or not to be", "", "is too short")
  end)

  support.on_cpu("names a flag with a bad value", function()
    local path = support.temporary_file(TEXT)
    for flags, message in pairs {
      ["--steps many"] = "--steps must be", ["--heads 5"] = "multiple of --heads", ["--seed 0.5"] = "--seed must be",
      ["--layers 1.5"] = "--layers must be", ["--lr=-1"] = "--lr must be", ["--dropout 2"] = "--dropout must be",
      ["--batch 0"] = "--batch must be", ["--context 999"] = "short for --context", ["--stpes 3"] = "mean '--steps'",
    } do
      refuses(path, flags, message)
    end
  end)

  support.on_cpu("finds that it cannot save before it trains", function()
    for _, out in ipairs {"spec/missing/gpt.safetensors", "spec"} do
      local output, status = train("cpu", support.temporary_file(TEXT), out)
      assert.matches("--out: cannot write " .. out, output, 1, true)
      assert.same({1, nil}, {status, output:match "Training"})
    end
  end)
end)
