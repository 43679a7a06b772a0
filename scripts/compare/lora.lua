-- tide's half of lora.py: `tide lora.lua JOB MODEL ADAPTER WORK`. Reads the ids in WORK/in.safetensors, and writes
-- WORK/out.safetensors.
local tide = require "tide"

local job, folder, adapter, work = unpack(arg)
local model, ids = tide.models.load(folder), tide.load(work .. "/in.safetensors").ids

if job == "make" then
  for name, parameter in tide.lora.add(model, {rank = 4, alpha = 6}):named_parameters() do
    if name:find "%.lora%.b$" then
      parameter:detach():copy_(tide.randn(parameter:shape()) * 0.1)
    end
  end
  tide.lora.save(model, adapter)
else
  tide.lora.load(model, adapter)
end
local results = {logits = model(ids), merged = tide.lora.merge(model:clone())(ids)}

-- The gradients are saved in place of the factors, which gives them their stored names.
model:loss(ids:slice(2, 1, -2), ids:slice(2, 2)):backward()
for _, parameter in ipairs(model:parameters()) do
  if parameter.requires_grad then
    parameter:detach():copy_(parameter.grad or 0)
  end
end
tide.lora.save(model, work .. "/gradients")
tide.save(work .. "/out.safetensors", results)
