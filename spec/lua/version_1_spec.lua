local json = require "tide.json"
local support = require "spec.support"
local tide = require "tide"
local training = require "spec.fixtures.training"
local version_1 = require "spec.fixtures.version_1"

local FOLDER = version_1.FOLDER
local EXPECTED = json.decode(support.read_file(FOLDER .. "expected.json"))

local function near(expected, actual)
  assert.equal(#expected, #actual)
  for i, value in ipairs(expected) do
    assert.near(value, actual[i], 1e-4)
  end
end

describe("what the first release stored", function()
  for name, config in pairs(version_1.CONFIGS) do
    local stored, expected = FOLDER .. name:lower(), EXPECTED[name]

    support.on_cpu("gives its logits, from a folder of " .. name, function()
      near(expected.logits, version_1.logits(tide.models.load(stored .. "/model")))
    end)

    support.on_cpu("trains on as it did, from a checkpoint of " .. name, training.in_folder(function(folder)
      support.shell(("cp -r %s %s/out"):format(stored, folder))
      version_1.train(tide.models[name](config), folder, #expected.losses)
      local losses = {}
      for i, record in ipairs(training.metrics(folder .. "/out")) do
        losses[i] = record.loss
      end
      near(expected.losses, losses)
    end))
  end

  support.on_cpu("gives its logits, from the character GPT's weights", function()
    local weights, metadata = tide.load(FOLDER .. "char_gpt.safetensors", {return_metadata = true})
    local config = {bias = metadata.bias == "true"}
    for _, name in ipairs {"vocab", "context", "layers", "heads", "width"} do
      config[name] = tonumber(metadata[name])
    end
    near(EXPECTED.char_gpt.logits, version_1.logits(tide.models.GPT(config):load_state(weights)))
  end)

  support.on_cpu("plots, from its metrics", function()
    assert.matches("step", tostring(tide.plot(FOLDER .. "gpt/metrics.jsonl")))
  end)
end)
