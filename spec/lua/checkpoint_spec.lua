local support = require "spec.support"
local tide = require "tide"
local training = require "spec.fixtures.training"

local train, in_folder = tide.train, training.in_folder

local function parts_of(options)
  return {model = options.model, optimizer = options.optimizer, loader = options.loader}
end

local function snapshot(parts)
  local path = support.temporary_file()
  train.save(path, parts)
  return support.read_file(path)
end

describe("checkpoints", function()
  support.on_both("of version 1 keep loading", in_folder(function(folder)
    local model = tide.nn.Linear(2, 1):to("bf16")
    local bias, weight = unpack(model:parameters())
    local optimizer = tide.optim.Muon {{parameters = {weight}}, {parameters = {bias}, rule = "AdamW"}}
    local loader = training.options(folder, "").loader
    local parts = {model = model, optimizer = optimizer, loader = loader}
    local step, notes = train.load("spec/fixtures/checkpoint_1.safetensors", parts)
    assert.same({7, {tokens = 99}, {{0.5, -2}}, {3}}, {step, notes, model.weight:totable(), model.bias:totable()})
    local state, random = optimizer:state(), tide.default_generator():state()
    assert.same({{{4, 8}}, 1}, {state["weight.velocity"]:totable(), state["bias.step"]:item()})
    assert.same({1, 6, 5, 1}, {optimizer:skipped_steps(), loader:state().position, random.seed, random.draws.cpu})
  end))

  support.on_cpu("that name no padding token load into a model with one", function()
    local function parts(pad_token)
      local model = tide.models.Llama {vocab = 4, layers = 1, heads = 1, width = 2, pad_token = pad_token}
      return {model = model, optimizer = tide.optim.SGD(model:parameters())}
    end
    local path, before, after = support.temporary_file(), parts(nil), parts(1)
    train.save(path, before)
    train.load(path, after)
    support.near(after.model.tokens.weight, before.model.tokens.weight, 0)
    train.save(path, after)
    support.fails(function() train.load(path, parts(2)) end, "its pad_token is 1")
  end)

  support.on_both("are refused by name, and then change nothing", in_folder(function(folder)
    local options = training.options(folder, "out")
    train.run(options)
    local good, parts = options.out .. "/checkpoint.safetensors", parts_of(training.options(folder, "", {seed = 2}))
    local before, path = snapshot(parts), support.temporary_file()
    for message, damage in pairs {
      ["it has version 2"] = function(_, meta) meta.version = "2" end,
      ["not a training checkpoint"] = function(_, meta) meta.format = nil end,
      ["it is for a Llama, and this model is a GPT"] = function(_, meta) meta.model = "Llama" end,
      ["its heads is 2, and this model's is 1"] = function(_, m) m.config = m.config:gsub('"heads":1', '"heads":2') end,
      ['"step" is missing'] = function(_, meta) meta.step = "-1" end,
      ['"loader" is missing'] = function(_, meta) meta.loader = "{" end,
      ["state.seed"] = function(_, meta) meta.generator = meta.generator:gsub("seed", "weed") end,
      ["other settings"] = function(_, meta) meta.loader = meta.loader:gsub('"length":8', '"length":4') end,
      ["optimizer.norm.bias.first is absent in it"] = function(tensors) tensors["optimizer.norm.bias.first"] = nil end,
      ["is f32 [3] in it, and f32 [16]"] = function(tensors) tensors["model.norm.bias"] = tide.ones {3} end,
      ["extra is f32 [3] in it, and absent"] = function(tensors) tensors.extra = tide.ones {3} end,
    } do
      local tensors, metadata = tide.load(good, {return_metadata = true})
      damage(tensors, metadata)
      tide.save(path, tensors, {metadata = metadata})
      support.fails(function() train.load(path, parts) end, "load: cannot read " .. path, message)
      assert.is_true(before == snapshot(parts), message)
    end
    support.fails(function() train.load(support.temporary_file(before:sub(1, -9)), parts) end, "truncated")
    support.fails(function() train.save(path, {model = parts.model}) end, "save: optimizer must be")
    parts.model.config.recompute = true
    assert.equal(12, (train.load(good, parts)))
  end))

  support.on_both("are refused once their contents are damaged, and then change nothing", in_folder(function(folder)
    local options = training.options(folder, "out", {dtype = "bf16"})
    options.steps = 2
    train.run(options)
    local good = support.read_file(options.out .. "/checkpoint.safetensors")
    local parts = parts_of(training.options(folder, "", {seed = 2, dtype = "bf16"}))
    local before, header_end = snapshot(parts), 8 + good:byte(1) + 256 * good:byte(2)
    local function flipped(at)
      return good:sub(1, at - 1) .. string.char(bit.bxor(good:byte(at), 1)) .. good:sub(at + 1)
    end
    for _, damaged in ipairs {
      good:sub(1, header_end) .. ("\0"):rep(#good - header_end), flipped(header_end + 1), flipped(#good),
      flipped(math.floor((header_end + #good) / 2)), flipped(good:match('"step":"()')),
      flipped(good:match('position\\":()')), flipped(good:match('"generator".-seed\\":()')),
    } do
      local path = support.temporary_file(damaged)
      support.fails(function() train.load(path, parts) end, "load: cannot read " .. path, "match its checksum")
      assert.is_true(before == snapshot(parts))
    end
  end))

  support.on_cpu("clear the drafts of dead writers, and no other file", in_folder(function(folder)
    local dead = 2 ^ 30 -- above every process id
    local command = "cd %s; touch a.%d.partial a.1.partial b.%d.partial a.%d.partial.txt a.partial"
    support.shell(command:format(folder, dead, dead, dead))
    train.save(folder .. "/a", parts_of(training.options(folder, "")))
    local left = ("a a.1.partial a.%d.partial.txt a.partial b.%d.partial ids.bin "):format(dead, dead)
    assert.equal(left, (support.shell("LC_ALL=C ls " .. folder):gsub("\n", " ")))
  end))

  support.on_both("can leave out a frozen base, and know another", function()
    local function parts(seed)
      tide.seed(seed)
      local model = tide.nn.Linear(1000, 20)
      model.weight.requires_grad = false
      return {model = model, optimizer = tide.optim.AdamW(model:parameters())}
    end
    local path, original, resumed = support.temporary_file(), parts(1), parts(1)
    original.model.bias:detach():fill_(2)
    train.save(path, original, {skip_frozen = true})
    assert.is_true(#support.read_file(path) < 2000)
    train.load(path, resumed)
    assert.equal(40, resumed.model.bias:sum():item())
    support.fails(function() train.load(path, parts(2)) end, "another base model", "weight")
    local zeroed = support.temporary_file(support.read_file(path):sub(1, -501) .. ("\0"):rep(500))
    support.fails(function() train.load(zeroed, resumed) end, "it is damaged")
  end)
end)
