-- tide's half of models.py: `tide models.lua JOB FOLDER WORK`. Reads WORK/in.safetensors, writes WORK/out.safetensors.
local tide = require "tide"

local job, folder, work = unpack(arg)
local inputs, jobs = tide.load(work .. "/in.safetensors"), {}

local FRESH = {
  GPT = {vocab = 211, context = 96, layers = 2, heads = 4, width = 64, bias = false},
  Llama = {
    vocab = 211, layers = 2, heads = 4, kv_heads = 2, width = 64, tied = false, end_tokens = {1, 2},
    rope_scaling = {kind = "llama3", factor = 8, original_context = 64, low_turns = 1, high_turns = 4},
  },
}

-- The logits of the ids and their greedy continuation through the cache. The model is then saved.
local function run(model)
  local ids, count = inputs.ids, inputs.count:item()
  local cache, chosen = model:new_cache {batch = 1, capacity = ids:size(2) + count}, {}
  local choose = tide.capture(function(chunk)
    return model(chunk, {cache = cache, last_only = true}):argmax(-1)
  end)
  for i = 1, count do
    chosen[i] = choose(chosen[i - 1] or ids)
  end
  tide.models.save(model, work .. "/saved")
  return {logits = tide.no_grad(model, ids), continuation = tide.cat(chosen, 2)}
end

function jobs.load()
  return run(tide.models.load(folder))
end

function jobs.fresh()
  local model = tide.models[folder](FRESH[folder]):eval()
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():add_(tide.randn(parameter:shape()) * 0.2)
  end
  return run(model)
end

function jobs.train()
  local model, losses = tide.models.load(folder):train(), {}
  local optimizer = tide.optim.AdamW(model:parameters(), {lr = 3e-3, betas = {0.9, 0.95}, weight_decay = 0.1, clip = 1})
  local step = tide.capture(function(rows)
    optimizer:zero_grad()
    local loss = tide.cross_entropy(model(rows:slice(2, 1, -2)), rows:slice(2, 2))
    loss:backward()
    optimizer:step()
    return loss
  end)
  for i, rows in ipairs(inputs.batches:unbind()) do
    losses[i] = step(rows)
  end
  return {losses = tide.stack(losses)}
end

tide.save(work .. "/out.safetensors", jobs[job]())
