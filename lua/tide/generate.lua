-- tide.generate: continues prompts a token at a time. A step reads and writes only tensors that stay in place, so it
-- replays as one graph with no arguments, and the host's part is to read the ids.
local check = require "tide.check"
local module = require "tide.nn.module"
local tide = require "tide"
local util = require "tide.util"

---@class tide.GenerateOptions: tide.SampleOptions
---@field max_tokens? integer the most new tokens for each prompt; by default 128
---@field seed? integer draws from a new generator with this seed, in place of `generator`
---@field end_tokens? integer[] ids that end a row, and are left out of it; by default `model.config.end_tokens`
---@field banned? integer[] ids that are never drawn, such as those that pad the vocabulary
---@field on_token? fun(row: integer, id: integer) called with each new id, each row's in order; rows count from 1

local GPU_BURST = 4 -- steps between reads, during each of which the GPU stands idle

local check_options = check.options "tide.GenerateOptions"

---@param argument string
---@param ids any
---@param vocab? integer
local function check_ids(argument, ids, vocab)
  check.that(type(ids) == "table", "generate", argument, "a list of ids", ids)
  check.list("generate", argument, ids)
  for i, id in ipairs(ids) do
    if not (type(id) == "number" and id % 1 == 0 and id >= 0 and id < (vocab or math.huge)) then
      local expected = vocab and "an id from 0 to " .. vocab - 1 or "an id"
      check.that(false, "generate", ("%s[%d]"):format(argument, i), expected, id)
    end
  end
end

---@param prompts any
---@param config {vocab: integer, context: integer?}
---@return integer[][]
local function as_lists(prompts, config)
  if tide.is_tensor(prompts) then
    prompts = prompts:rank() == 2 and prompts:unbind() or {prompts}
  end
  check.that(type(prompts) == "table", "generate", "prompts", "a list of lists of ids", prompts)
  check.list("generate", "prompts", prompts)
  local lists = {}
  for row, given in ipairs(prompts) do
    local prompt = tide.is_tensor(given) and given:rank() == 1 and given:totable() or given
    check_ids(("prompts[%d]"):format(row), prompt, config.vocab)
    if #prompt == 0 then
      check.fail("generate: prompt %d is empty; give it a token to continue from, such as the start token", row)
    elseif #prompt >= (config.context or math.huge) then
      check.fail("generate: prompt %d has %d tokens, which leaves no room in the model's context of %d", row, #prompt,
        config.context)
    end
    lists[row] = prompt
  end
  return lists
end

---@param options tide.GenerateOptions
---@return tide.SampleOptions
local function sampling_of(options)
  check.that(not (options.seed and options.generator), "generate", "seed", "left out if there is a generator",
    options.seed)
  local sampling = {
    temperature = check.number("generate", "temperature", options.temperature or 1, 0),
    top_k = options.top_k and check.integer("generate", "top_k", options.top_k, 1),
    top_p = options.top_p and check.number("generate", "top_p", options.top_p, 0, 1),
    generator = options.generator
      or options.seed and tide.Generator(check.integer("generate", "seed", options.seed, 0)),
  }
  -- Unlike argmax, a draw among one class reports NaN logits.
  return sampling.temperature == 0 and {top_k = 1, generator = tide.Generator()} or sampling
end

---@param prompts integer[][]
---@param device tide.Device
---@return tide.Tensor ids padded on the right
---@return tide.Tensor lengths
local function padded(prompts, device)
  local rows, lengths, longest = {}, {}, 0
  for row, prompt in ipairs(prompts) do
    rows[row], lengths[row], longest = {}, #prompt, math.max(longest, #prompt)
  end
  for row, prompt in ipairs(prompts) do
    for i = 1, longest do
      rows[row][i] = prompt[i] or 0
    end
  end
  return tide.tensor(rows, {dtype = "i64", device = device}), tide.tensor(lengths, {dtype = "i32", device = device})
end

---@param model tide.Module
---@param prompts integer[][]
---@param options tide.GenerateOptions checked, with `max_tokens`, `banned` and `end_tokens` filled in
---@param sampling tide.SampleOptions
---@param results integer[][] gets the new ids
local function run(model, prompts, options, sampling, results)
  local batch, capacity, ends = #prompts, 0, {}
  local left = {} -- how many more tokens each unfinished row may have
  for row, prompt in ipairs(prompts) do
    left[row] = math.min(options.max_tokens, (model.config.context or math.huge) - #prompt)
    capacity = math.max(capacity, #prompt + left[row])
  end
  for _, id in ipairs(options.end_tokens) do
    ends[id] = true
  end
  local cache = model:new_cache {batch = batch, capacity = capacity}
  local _, weight = model:named_parameters()()
  local device = weight:device()
  local banned = options.banned[1] and tide.zeros({model.config.vocab}, {device = device})
    :index_put(1, tide.tensor(options.banned, {dtype = "i64", device = device}), 1):gt(0)
  ---@param ids tide.Tensor
  ---@param lengths tide.Tensor
  ---@return tide.Tensor # [batch,1]
  local function next_ids(ids, lengths)
    local logits = model(ids, {cache = cache, lengths = batch > 1 and lengths or nil, last_only = true})
    return (banned and logits:masked_fill(banned, -math.huge) or logits):sample(sampling)
  end
  local newest = next_ids(padded(prompts, device))
  local taken = tide.ones({batch}, {dtype = "i32", device = device}) -- 0 keeps a finished row out of the cache
  local step = tide.capture(function()
    return newest:copy_(next_ids(newest, taken))
  end, {warm = true})
  local drawn = {newest}
  while true do
    local burst = device == "cuda" and GPU_BURST or 1
    for row, ids in ipairs(tide.cat(drawn, 2):totable()) do
      for _, id in ipairs(ids) do
        if left[row] and not ends[id] then
          table.insert(results[row], id)
          left[row] = left[row] - 1
          if options.on_token then
            options.on_token(row, id)
          end
        end
        if left[row] and (ends[id] or left[row] == 0) then
          left[row] = nil
          taken[row]:zero_()
        end
      end
      burst = math.min(burst, left[row] or burst)
    end
    if not next(left) then
      return
    end
    drawn = {}
    for i = 1, burst do
      drawn[i] = step()
    end
  end
end

---Continues each prompt until it draws an end token, has `max_tokens` new ones, or fills the model's context. Prompts
---may differ in length, and run as one batch. The model is in eval mode meanwhile. `temperature`, `top_k`, `top_p` and
---`generator` are those of `sample`, so a temperature of 0 takes the likeliest token.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    local rows = tide.generate(model, {{1, 2, 3}, {4}}, {max_tokens = 8, top_p = 0.9, seed = 1})
---@param model tide.Module one of tide.models, or any with their `config`, `new_cache` and options
---@param prompts (integer[]|tide.Tensor)[]|tide.Tensor each a list or a tensor of ids; or one tensor, [L] or [B,L]
---@param options? tide.GenerateOptions
---@return integer[][] # the new ids of each prompt
local function generate(model, prompts, options)
  local decodes = type(model) == "table" and model.new_cache and type(model.config) == "table" and model.config.vocab
  check.that(decodes, "generate", "model", "a model with new_cache and config.vocab", model)
  local config = model.config
  local defaults = {max_tokens = 128, banned = {}, end_tokens = config.end_tokens or {}}
  options = util.merged(defaults, check_options("generate", options))
  check.integer("generate", "max_tokens", options.max_tokens, 0)
  prompts = as_lists(prompts, config)
  local sampling, results = sampling_of(options), {}
  check_ids("banned", options.banned, config.vocab)
  check_ids("end_tokens", options.end_tokens)
  for row = 1, #prompts do
    results[row] = {}
  end
  if options.max_tokens > 0 and prompts[1] then
    module.evaluating(model, run, model, prompts, options, sampling, results)
  end
  return results
end

return generate
