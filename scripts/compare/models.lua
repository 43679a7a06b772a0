-- tide's half of models.py: `tide models.lua JOB FOLDER WORK`. Reads WORK/in.safetensors, writes WORK/out.safetensors.
local tide = require "tide"

local job, folder, work = unpack(arg)
local inputs, jobs = tide.load(work .. "/in.safetensors"), {}

local SMALL = {vocab = 211, layers = 4, heads = 4, width = 64}
local FRESH = {
  GPT = {context = 96, bias = false},
  Llama = {
    kv_heads = 2, tied = false, end_tokens = {1, 2},
    rope_scaling = {kind = "llama3", factor = 8, original_context = 64, low_turns = 1, high_turns = 4},
  },
  Qwen2 = {window = 7}, Qwen3 = {rope_scaling = {kind = "yarn", factor = 4, original_context = 32}},
  SmolLM3 = {window = 7}, Gemma4 = {window = 7, full_kv_heads = 1, experts = 4, top = 2}, GptOss = {window = 7},
}

-- The logits of the ids in three ways, and their greedy continuation. The model is then saved.
local function run(model)
  local ids, length, chunks = inputs.ids, inputs.ids:size(2), {}
  local cache = model:new_cache {batch = 1, capacity = length}
  for i, chunk in ipairs(ids:split({3, 1, 1, length - 17, 1, 1, 10}, 2)) do
    chunks[i] = model(chunk, {cache = cache})
  end
  local offsets = tide.tensor({0, 9, 9 + length}, {dtype = "i32"})
  local packed = tide.no_grad(model, tide.cat {ids[1]:narrow(1, 4, 9), ids[1]}, {offsets = offsets})
  local generated = tide.generate(model, ids, {max_tokens = inputs.count:item(), temperature = 0, end_tokens = {}})
  tide.models.save(model, work .. "/saved")
  return {
    whole = tide.no_grad(model, ids), cached = tide.cat(chunks, 2), packed = packed:slice(1, 10):unsqueeze(1),
    generated = tide.tensor(generated, {dtype = "i64"}),
  }
end

function jobs.load()
  return run(tide.models.load(folder))
end

function jobs.fresh()
  local model = tide.models[folder](require("tide.util").merged(SMALL, FRESH[folder])):eval()
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():add_(tide.randn(parameter:shape()) * 0.15)
  end
  return run(model)
end

-- Saves the gradients in place of the weights, which gives them their stored names.
function jobs.gradients()
  local model = tide.models.load(folder):train()
  model:loss(inputs.ids:slice(2, 1, -2), inputs.ids:slice(2, 2)):backward()
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():copy_(parameter.grad or 0)
  end
  tide.models.save(model, work .. "/saved")
  return {}
end

function jobs.train()
  local model, losses = tide.models.load(folder):train(), {}
  local optimizer = tide.optim.AdamW(model:parameters(),
    {lr = inputs.rate:item(), betas = {0.9, 0.95}, weight_decay = 0.1, clip = 1})
  local step = tide.capture(function(rows)
    optimizer:zero_grad()
    local loss = model:loss(rows:slice(2, 1, -2), rows:slice(2, 2))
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
