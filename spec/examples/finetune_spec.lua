local files = require "tide.files"
local fixture = require "spec.fixtures.tokenizer"
local support = require "spec.support"
local tide = require "tide"

local TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
  .. "{% if add_generation_prompt %}a:{% endif %}"

-- Gives a function that runs tide in a new folder, which has a model in base/, and that folder.
local function prepare()
  local folder = support.temporary_folder()
  local model = tide.models.Qwen3 {vocab = fixture.SIZE, layers = 1, heads = 2, width = 32, context = 40, tied = false}
  model.output.weight:detach():mul_(20) -- or adapters alone could make no token likely
  tide.models.save(model, folder .. "/base")
  fixture.write(folder .. "/base")
  files.replace_together("spec", folder, {
    ["plain.jinja"] = TEMPLATE,
    ["talk.jsonl"] = '{"prompt": "1", "completion": "one"}\n{"prompt": "2", "completion": "two"}\n',
    ["pairs.jsonl"] = '{"prompt": "1", "chosen": "one", "rejected": "uno"}\n'
      .. '{"prompt": "2", "chosen": "b", "rejected": "cc"}',
  })
  return function(arguments, status)
    local command = arguments:gsub("tide ", "$program --device " .. tide.default_device() .. " ")
    local output, found = support.shell("program=$(realpath $TIDE); examples=$PWD/examples; cd " .. folder .. " && "
      .. command)
    assert.equal(status or 0, found, output)
    return output
  end, folder
end

describe("tide finetune", function()
  local FINETUNE = "tide finetune base talk.jsonl --template plain.jinja --dtype f32 "

  support.on_both("teaches an adapter the answers, which tide chat then gives", function()
    local run = prepare()
    assert.matches("2 conversations, with 8 of the assistant's tokens",
      run(FINETUNE .. "--steps 40 --lr 0.01 --merge --validation talk.jsonl --tokens 64"))
    assert.equal("two\n", run "tide chat base 2 --adapter run/adapter --temperature 0")
    assert.equal("one\ntwo\n", run "printf '1\\r\\n\\n/clear\\n2' | tide chat run/model --temperature 0")
    assert.equal(9, select(2, run("yes 1 | head -9 | tide chat run/model --tokens 3 --top-k 1"):gsub("\n", "")))
    assert.matches("base has no chat template", run("tide chat base hello", 1))
  end)

  support.on_cpu("resumes to the same adapter, and refuses a checkpoint of other settings", function()
    local run, folder = prepare()
    local flags = FINETUNE .. "--batch 1 --dropout 0.2 --epochs 3 --keep 9 --save-every 3 --targets q_proj,v_proj"
    run(flags)
    local expected = support.read_file(folder .. "/run/adapter/adapter_model.safetensors")
    assert.matches("Resuming after step 3 of 6", run("rm -r run/adapter && cp run/checkpoint-3.safetensors "
      .. "run/checkpoint.safetensors && " .. flags))
    assert.equal(expected, support.read_file(folder .. "/run/adapter/adapter_model.safetensors"))
    assert.matches("its lora is.*another out folder", run(flags .. " --alpha 3", 1))
  end)

  support.on_cpu("takes a family that -e registers from a file", function()
    local run, folder = prepare()
    files.replace("spec", folder .. "/own.lua", 'require("tide").models.family("own", {like = "qwen3"})')
    assert.matches("parameters of a own", run("sed -i 's/\"qwen3\"/\"own\"/' base/config.json && "
      .. FINETUNE:gsub("finetune", [[-e 'dofile "own.lua"' finetune]]) .. "--steps 1"))
  end)

  support.on_cpu("warns of a template that teaches no end token", function()
    local run = prepare()
    assert.is_nil(run(FINETUNE .. "--steps 1"):find("Warning"))
    assert.matches("replies will not stop", run("rm -r run && sed -i 's/eos_token/1/' plain.jinja && " .. FINETUNE
      .. "--steps 1"))
  end)

  support.on_cpu("trains the whole model, and names flags that do not go with that", function()
    local run, folder = prepare()
    run(FINETUNE .. "--whole --steps 2")
    assert.is_false(tide.models.load(folder .. "/run/model").norm.weight:allclose(tide.ones {32}, {rtol = 0, atol = 0}))
    assert.matches("--rank is for LoRA", run(FINETUNE .. "--whole --rank 4", 1), 1, true)
  end)
end)

describe("the commands", function()
  support.on_cpu("run the built-in examples, unless a script has that name", function()
    local run = prepare()
    for _, name in ipairs {"chat", "finetune", "generate", "tokenize", "train"} do
      assert.matches("^Usage: tide " .. name .. " ", run(("mkdir %s && tide %s --help"):format(name, name)))
    end
    assert.equal("mine\t--help\n", run "rmdir train && echo 'print(\"mine\", ...)' >train && tide train --help")
  end)
end)

describe("examples/dpo.lua", function()
  support.on_both("starts at log 2, and learns to prefer the chosen answers", function()
    local run, folder = prepare()
    local output = run "tide $examples/dpo.lua base pairs.jsonl --epochs 5 --lr 0.003"
    assert.matches("^epoch 1, step 1: loss 0%.69", output)
    local function preference(model)
      local ids = support.i32 {{("1one"):byte(1, 4)}, {("1uno"):byte(1, 4)}}
      local sums = model:log_probs(ids:slice(2, 1, -2), ids:slice(2, 2)):sum(2):totable()
      return sums[1] - sums[2]
    end
    local model = tide.models.load(folder .. "/base")
    assert.is_true(preference(tide.lora.load(model:clone(), folder .. "/preferred")) > preference(model) + 1)
  end)
end)

describe("examples/inspect.lua", function()
  support.on_both("draws its three figures, and finds that only the last token matters after the last block", function()
    local run, folder = prepare()
    local output = run "tide $examples/inspect.lua base 'x<y' 'z<y' --out figures"
    assert.matches("likeliest.*Attention in block 1.*\n│    [#=][#=]│1\n │ │ └y\n │ └<\n └x\n", output)
    assert.matches(">&lt;</text>", support.read_file(folder .. "/figures/attention.svg"))
    assert.matches("they have 1 and 2", run("tide $examples/inspect.lua base x yz", 1))
  end)
end)
