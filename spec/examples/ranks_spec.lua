-- The training examples under mpirun follow the losses of one rank with the same global batch.
local mpirun = require "spec.fixtures.mpirun"
local support = require "spec.support"
local tide = require "tide"
local training = require "spec.fixtures.training"

local in_folder = training.in_folder

local function succeeds(ranks, device, arguments, folder)
  local output, status = mpirun(ranks, device, (arguments:gsub("@", folder)))
  assert.equal(0, status, output)
  return output
end

local function follows(expected, actual, tolerance, what)
  assert.equal(#expected, #actual, what)
  assert.is_true(#expected >= 8)
  for i, value in ipairs(expected) do
    assert.near(value, actual[i], tolerance, ("%s, figure %d"):format(what, i))
  end
end

describe("examples/train_gpt.lua under mpirun", function()
  -- Prints in full the losses that the bar would round.
  local SPY = [[-e 'local capture, first = tide.capture; function tide.capture(fn) local step = capture(fn)
    first = first or step; return step ~= first and step or function()
      local loss = step(); tide.dist.print(("exactly %.9f"):format(loss:item())); return loss end end']]

  support.on_both("follows one rank", function(device)
    local text = support.temporary_file(("the quick brown fox jumps over the lazy dog.\n"):rep(40))
    local function losses(ranks, flags)
      local command = "%s examples/train_gpt.lua %s --out @ --layers 1 --heads 1 --width 32 --context 8 --batch 8 "
        .. "--dropout 0 --steps 10 --lr 0.1 %s"
      local output, list = succeeds(ranks, device, command:format(SPY, text, flags), support.temporary_file()), {}
      for loss in output:gmatch("exactly (%S+)") do
        list[#list + 1] = tonumber(loss)
      end
      assert.equal(1, select(2, output:gsub("Best validation loss", "")))
      return list
    end
    local alone, tolerance = losses(1, ""), device == "cpu" and 1e-5 or 2e-2 -- the GPU's weights are bf16
    assert.is_true(alone[10] < alone[1] - 0.3)
    follows(alone, losses(2, ""), tolerance, "2 ranks")
    follows(alone, losses(device == "cpu" and 4 or 2, "--shard"), tolerance, "sharded")
  end)
end)

describe("examples/train.lua under mpirun", function()
  local COMMON = "@/ids.bin --validation @/ids.bin --validation-batches 2 --validate-every 4 --context 8 --batch 4 "
    .. "--accumulate 2 --separator 0 --log-every 1 --lr 0.003 --dtype f32 --steps 12 "
  local TRAIN = "examples/train.lua " .. COMMON .. "--vocab 32 --layers 2 --heads 1 --width 32 "

  local function figures(folder, out)
    local list = {}
    for _, record in ipairs(training.metrics(folder .. "/" .. out)) do
      for _, key in ipairs {"loss", "validation_loss", "tokens"} do
        list[#list + 1] = record[key]
      end
    end
    return list
  end

  -- Sends Ctrl-C to every rank during that step.
  local function until_step(step)
    return ([[-e 'local schedule = tide.optim.schedule; function tide.optim.schedule(options)
      local training = require "spec.fixtures.training"
      return training.at_step({schedule = schedule(options)}, %d, training.send(2)).schedule end' ]]):format(step)
  end

  support.on_both("follows one rank, plain and sharded", in_folder(function(folder, device)
    succeeds(1, device, TRAIN .. "--out @/alone", folder)
    for i, case in ipairs {{2, "--shard"}, {device == "cpu" and 4 or 2, "--recompute"}} do
      succeeds(case[1], device, TRAIN .. case[2] .. " --out @/" .. i, folder)
      follows(figures(folder, "alone"), figures(folder, i), device == "cpu" and 1e-5 or 1e-4, case[2])
    end
  end))

  support.on_cpu("resumes on another number of ranks, sharded or not", in_folder(function(folder)
    succeeds(1, "cpu", TRAIN .. "--model llama --out @/alone", folder)
    for i, case in ipairs {{4, "--shard"}, {2, ""}, {1, ""}} do
      local arguments = until_step(3 * i) .. TRAIN .. "--model llama --out @/out " .. case[2]
      local output, status = mpirun(case[1], "cpu", (arguments:gsub("@", folder)))
      assert.same({130, "Saved step " .. 3 * i}, {status, output:match "Saved step %d+"}, output)
    end
    succeeds(2, "cpu", TRAIN .. "--model llama --out @/out --shard", folder)
    follows(figures(folder, "alone"), figures(folder, "out"), 1e-5, "resumed")
  end))

  support.on_gpu("follows one rank with bf16 weights", in_folder(function(folder)
    succeeds(1, "cuda", TRAIN .. "--dtype bf16 --out @/alone", folder)
    succeeds(2, "cuda", TRAIN .. "--dtype bf16 --shard --out @/out", folder)
    follows(figures(folder, "alone"), figures(folder, "out"), 2e-2, "bf16")
  end))

  support.on_cpu("follows one rank with LoRA and Muon", in_folder(function(folder)
    tide.models.save(tide.models.GPT {vocab = 32, context = 8, layers = 1, heads = 1, width = 32}, folder .. "/base")
    for ranks = 1, 2 do
      local flags = COMMON .. "--from @/base --optimizer muon --out @/" .. ranks
      succeeds(ranks, "cpu", "examples/lora.lua " .. flags, folder)
    end
    follows(figures(folder, 1), figures(folder, 2), 1e-5, "LoRA")
    for name, weight in pairs(tide.models.load(folder .. "/1/model"):state()) do
      support.near(tide.models.load(folder .. "/2/model"):state()[name], weight, 1e-3, name)
    end
  end))

  support.on_cpu("follows one rank in fine-tuning", in_folder(function(folder)
    tide.models.save(tide.models.Llama {vocab = 300, layers = 1, heads = 1, width = 16}, folder .. "/base")
    require("spec.fixtures.tokenizer").write(folder .. "/base")
    local data = support.temporary_file((("123456"):gsub(".", '{"prompt": "%0", "completion": "is %0"}\n')))
    for ranks = 1, 2 do
      succeeds(ranks, "cpu", ("finetune @/base %s --validation %s --batch 2 --log-every 1 --out @/%d")
        :format(data, data, ranks), folder)
    end
    follows(figures(folder, 1), figures(folder, 2), 1e-5, "adapters")
  end))

  support.on_cpu("counts each validation window once, though some ranks get none", in_folder(function(folder)
    tide.data.write_tokens(folder .. "/three.bin", tide.arange(25) * tide.arange(25) % 11)
    succeeds(4, "cpu", TRAIN:gsub("validation @/ids", "validation @/three") .. "--steps 1 --out @/out", folder)
    local model, tokens = tide.models.load(folder .. "/out/model"), tide.data.tokens(folder .. "/three.bin")
    local whole = tide.data.loader(tokens, {batch = 3, length = 8, separator = 0}):next()
    local expected = tide.cross_entropy(model(whole.ids, {offsets = whole.offsets}), whole.targets):item()
    assert.near(expected, training.metrics(folder .. "/out")[1].validation_loss, 1e-5)
  end))

  support.on_cpu("keeps checkpoints, and refuses a folder that is in use", in_folder(function(folder)
    local arguments = TRAIN .. "--out @/out --shard --keep 1 --keep-best --save-every 1 --steps "
    local unlock = tide.train.lock(folder .. "/out")
    local output, status = mpirun(2, "cpu", arguments:gsub("@", folder) .. 2)
    assert.same({1, "in use by another run"}, {status, output:match "in use by another run"})
    unlock()
    succeeds(2, "cpu", arguments .. 2, folder)
    succeeds(2, "cpu", arguments .. 3, folder)
    assert.equal("best checkpoint-3 checkpoint metrics.jsonl model", training.listing(folder .. "/out"))
  end))

  support.on_cpu("refuses a batch that the ranks cannot share", in_folder(function(folder)
    local output, status = mpirun(3, "cpu", (TRAIN:gsub("@", folder)))
    assert.same({1, "multiple of the 3 ranks"}, {status, output:match "multiple of the 3 ranks"})
  end))
end)
