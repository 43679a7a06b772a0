local support = require "spec.support"
local tide = require "tide"
local tokenizer_fixture = require "spec.fixtures.tokenizer"
local training = require "spec.fixtures.training"

local in_folder = training.in_folder
local SIZES = "--layers 2 --heads 1 --width 32 "

-- In the flags, @ stands for the folder.
local function run(script, folder, device, flags)
  local command = "$TIDE --device %s examples/%s.lua @/ids.bin --validation @/ids.bin --validation-batches 2 "
    .. "--context 8 --batch 4 --steps 20 --lr 0.01 --out @/out %s"
  return support.shell((command:format(device, script, flags):gsub("@", folder)))
end

local function succeeds(...)
  local output, status = run(...)
  assert.equal(0, status, output)
  return output
end

-- Checks that the saved model has the validation loss that the run reported, and gives it.
local function final_loss(folder, separator)
  local records, model = training.metrics(folder .. "/out"), tide.models.load(folder .. "/out/model")
  local options = {batch = 4, length = 8, seed = 1, separator = separator}
  local loader = tide.data.loader(tide.data.tokens(folder .. "/ids.bin"), options)
  local loss = tide.train.evaluate(model, tide.train.language_loss(model), tide.train.take(loader, 2))
  assert.near(records[#records].validation_loss, loss, tide.default_device() == "cuda" and 0.05 or 1e-4)
  return loss, model
end

describe("examples/train.lua", function()
  for name, flags in pairs {
    gpt = "--dropout 0.1", llama = "--optimizer muon", hybrid = "--recompute", qwen3moe = "--optimizer muon",
  } do
    support.on_both("trains, resumes and saves " .. name, in_folder(function(folder, device)
      tokenizer_fixture.write(folder .. "/words")
      local all = ("--tokenizer @/words --separator 0 --accumulate 2 --model %s %s %s"):format(name, SIZES, flags)
      succeeds("train", folder, device, all .. " --steps 10")
      assert.matches("Resuming after step 10 of 20", succeeds("train", folder, device, all))
      local loss, model = final_loss(folder, 0)
      assert.is_true(loss < 3.5)
      assert.same({320, tokenizer_fixture.SIZE}, {model.config.vocab, tide.tokenizer.load(folder .. "/out/model").size})
    end))
  end

  support.on_cpu("trains in FP8, and resumes to the same bits", in_folder(function(folder)
    local flags, weights = SIZES .. "--vocab 320 --model llama --accumulate 2 --steps 6 --save-every 3 --keep 2 ", {}
    for i, more in ipairs {"--out @/plain", "--fp8", "--fp8"} do
      assert.equal(i == 3, succeeds("train", folder, "cpu", flags .. more):find "Resuming after step 3" ~= nil)
      weights[i] = support.read_file(folder .. (i == 1 and "/plain" or "/out") .. "/model/model.safetensors")
      support.shell(("cd %s/out && cp checkpoint-*3.safetensors checkpoint.safetensors && rm -r model"):format(folder))
    end
    assert.same({false, true}, {weights[1] == weights[2], weights[2] == weights[3]})
  end))

  support.on_cpu("reads bare ids of the dtype that it is told, and of no other", in_folder(function(folder)
    local flags, ids = SIZES .. "--vocab 32 --steps 2 ", tide.data.tokens(folder .. "/ids.bin"):read(1, 2000)
    succeeds("train", folder, "cpu", flags .. "--out @/narrow")
    local file = assert(io.open(folder .. "/ids.bin", "wb"))
    for _, id in ipairs(ids:totable()) do
      file:write(string.char(id, 0, 0, 0, 0, 0, 0, 0))
    end
    file:close()
    assert.matches("ids.bin: its ids look wider than u16.*i64.*%-%-token%-dtype", (run("train", folder, "cpu", flags)))
    succeeds("train", folder, "cpu", flags .. "--token-dtype i64")
    assert.same(training.outcome(folder .. "/narrow"), training.outcome(folder .. "/out"))
  end))

  support.on_cpu("keeps checkpoints, and refuses a folder that is in use", in_folder(function(folder)
    local flags = SIZES .. "--vocab 32 --steps 3 --save-every 1 --keep 2 --keep-best"
    local unlock = tide.train.lock(folder .. "/out")
    local output, status = run("train", folder, "cpu", flags)
    assert.same({1, "in use by another run"}, {status, output:match "in use by another run", output:match "Training"})
    unlock()
    succeeds("train", folder, "cpu", flags)
    assert.equal("best checkpoint-2 checkpoint-3 checkpoint metrics.jsonl model", training.listing(folder .. "/out"))
  end))

  support.on_cpu("learns in a run of one step, and with no clipping", in_folder(function(folder)
    local losses = {}
    for i, flags in ipairs {"--steps 1 --lr 1e-30", "--steps 1", "--steps 3 --clip 0", "--steps 3 --clip 1e9"} do
      succeeds("train", folder, "cpu", SIZES .. "--vocab 32 --out @/" .. i .. " " .. flags)
      losses[i] = training.metrics(folder .. "/" .. i)[1].validation_loss
    end
    assert.is_true(losses[2] < losses[1] - 0.05 and losses[3] < losses[2])
    assert.equal(losses[4], losses[3])
  end))

  support.on_cpu("names a flag that is wrong", in_folder(function(folder)
    for flags, message in pairs {
      [""] = "give --tokenizer, --vocab or --from", ["--accumulate 0"] = "--accumulate must be",
      ["--clip=-1"] = "--clip must be", ["--keep 0"] = "--keep must be",
      ["--from @ --width 8"] = "--width cannot be used with --from",
      ["--vocab 8 --separator 64"] = "--separator must be", ["--vocab 8 --model llama --dropout 1"] = "only for",
    } do
      local output, status = run("train", folder, "cpu", flags)
      assert.same({1, message}, {status, output:find(message, 1, true) and message or output})
    end
  end))
end)

describe("fine-tuning", function()
  for _, case in ipairs {{"train", "GPT"}, {"lora", "GPT"}, {"lora", "Llama"}} do
    local script, name = unpack(case)
    support.on_both(("by examples/%s.lua improves a %s"):format(script, name), in_folder(function(folder, device)
      local base = tide.models[name] {vocab = 32, context = 8, layers = 1, heads = 1, width = 32}
      tide.models.save(base, folder .. "/base")
      succeeds(script, folder, device, "--from @/base --steps 10")
      succeeds(script, folder, device, "--from @/base --recompute")
      if script == "lora" then
        assert.matches("its lora_alpha is 32", (run(script, folder, device, "--from @/base --alpha 8")))
        assert.matches("would replace %-%-from", (run(script, folder, device, "--from @/out/model/")))
      end
      local loss, model = final_loss(folder)
      assert.is_true(loss < math.log(32) - 0.3)
      local stored, trained = tide.load(folder .. "/out/checkpoint.safetensors"), model:state()
      for weight, before in pairs(base:state()) do
        local adapted = weight:find("^blocks") and before:rank() == 2
        local unchanged = trained[weight]:allclose(before, {rtol = 0.004})
        assert.same({weight, script == "lora" and not adapted}, {weight, unchanged})
        assert.equal(script == "lora", stored["model." .. weight] == nil)
      end
    end))
  end
end)
