-- tide.generate: checks a call, makes a request of each row, and says when one has ended. engine/ runs them.
local check = require "tide.check"
local engine = require "tide.engine"
local generator = require "tide.generator"
local module = require "tide.nn.module"
local tide = require "tide"
local util = require "tide.util"

---@class tide.GenerateOptions: tide.SampleOptions
---@field max_tokens? integer|integer[] the most new tokens, for all prompts or for each; by default 128
---@field samples? integer how many rows each prompt gets, one after another; by default 1
---@field seed? integer|integer[] in place of `generator`. With one for each prompt, a prompt's draws do not depend on
---  its place either
---@field repetition_penalty? number divides the positive logits, and multiplies the negative ones, of the ids that are
---  in the prompt or have been drawn; by default 1
---@field banned? integer[] ids that are never drawn, such as those that pad the vocabulary
---@field end_tokens? integer[] ids that end a row, and are left out of it; by default `model.config.end_tokens`
---@field stop? string|string[]|function a row ends with the token that completes one of these texts; or after which
---  `stop(row, ids)` is true
---@field tokenizer? table gives the rows' text, for `stop` and `details`; for `stop`, by default that in the model's
---  folder
---@field on_token? fun(row: integer, id: integer) called with each new id, each row's in order; rows count from 1
---@field on_logits? function (row, logits, ids) is given a row's logits, [vocab], before each draw. It changes them in
---  place, or returns others
---@field details? boolean also return a tide.GenerateDetails for each row
---@field batch? integer the most rows that step at once; by default 1024
---@field cache_tokens? integer the size of the cache; by default what the call can use, as far as memory allows
---@field chunk? integer the most tokens of prompts that go through the model at once; by default 4096
---@field reuse? boolean start from the pages that the last calls with `reuse` left, unless a weight has changed

---@class tide.GenerateDetails
---@field reason? "end_token"|"stop"|"max_tokens"|"context" why the row ended
---@field log_probs number[] of each id, as the model gives them: before the temperature and all else
---@field end_token? integer the one that it drew
---@field end_log_prob? number its log-probability
---@field stop? string the text that ended it
---@field text? string with a tokenizer: the row's, up to any such text

local FIRST_STEPMUL = 20 -- a tenth of Lua's default
local DEFAULTS = {
  max_tokens = 128, samples = 1, temperature = 1, repetition_penalty = 1, banned = {}, batch = 1024, chunk = 4096,
}
local MOST_ROWS, MOST_BATCH, MOST_CHUNK = 2 ^ 24, 2 ^ 16, 2 ^ 20

local tokenizers = setmetatable({}, {__mode = "k"}) -- by a loaded model's `source_files`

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
---@return integer[][] # copies, as a callback may append to its prompt. One that is given twice is copied once
local function as_lists(prompts, config)
  if tide.is_tensor(prompts) then
    prompts = prompts:rank() == 2 and prompts:unbind() or {prompts}
  end
  check.that(type(prompts) == "table", "generate", "prompts", "a list of lists of ids", prompts)
  check.list("generate", "prompts", prompts)
  local lists, copies = {}, {}
  for row, given in ipairs(prompts) do
    local prompt = tide.is_tensor(given) and given:rank() == 1 and given:totable() or given
    check_ids(("prompts[%d]"):format(row), prompt, config.vocab)
    if #prompt == 0 then
      check.fail("generate: prompt %d is empty; give it a token to continue from, such as the start token", row)
    elseif #prompt >= (config.context or math.huge) then
      check.fail("generate: prompt %d has %d tokens, which leaves no room in the model's context of %d", row, #prompt,
        config.context)
    end
    copies[given] = copies[given] or table.move(prompt, 1, #prompt, 1, {})
    lists[row] = copies[given]
  end
  return lists
end

---@param argument string
---@param given integer|integer[]
---@param count integer of prompts
---@return integer[] # one for each
local function for_each_prompt(argument, given, count)
  if type(given) ~= "table" then
    check.integer("generate", argument, given, 0)
    return setmetatable({}, {__index = function() return given end})
  end
  check.list("generate", argument, given)
  check.that(#given == count, "generate", argument, ("a number, or a list of %d, one for each prompt"):format(count),
    given)
  for i, value in ipairs(given) do
    check.integer("generate", ("%s[%d]"):format(argument, i), value, 0)
  end
  return given
end

---@param options tide.GenerateOptions
---@param vocab integer
local function check_values(options, vocab)
  check.that(not (options.seed and options.generator), "generate", "seed", "left out if there is a generator",
    options.seed)
  check.number("generate", "temperature", options.temperature, 0)
  check.number("generate", "top_p", options.top_p or 1, 0, 1)
  check.number("generate", "min_p", options.min_p or 0, 0, 1)
  check.number("generate", "repetition_penalty", options.repetition_penalty, 1e-6, 1e6)
  for name, most in pairs {
    top_k = math.huge, cache_tokens = math.huge, samples = MOST_ROWS, batch = math.huge, chunk = MOST_CHUNK,
  } do
    check.number("generate", name, check.integer("generate", name, options[name] or 1, 1), 1, most)
  end
  options.batch = math.min(options.batch, MOST_BATCH)
  check_ids("banned", options.banned, vocab)
  check_ids("end_tokens", options.end_tokens)
end

---Also gives the options the tokenizer that the texts need.
---@param model tide.Module
---@param options tide.GenerateOptions
---@return string[]
local function stop_texts(model, options)
  local stop, source = options.stop --[[@as any]], model.source_files
  local kind = type(stop)
  check.that(stop == nil or kind == "string" or kind == "table" or kind == "function", "generate", "stop",
    "a text, a list of texts or a function", stop)
  local texts = kind == "table" and stop or {kind == "string" and stop or nil} ---@type any
  check.list("generate", "stop", texts)
  for i, text in ipairs(texts) do
    check.that(type(text) == "string" and text ~= "", "generate", ("stop[%d]"):format(i), "some text", text)
  end
  if texts[1] and not options.tokenizer then
    check.that(source, "generate", "tokenizer", "given for the texts of stop, unless the model is from a folder", nil)
    tokenizers[source] = tokenizers[source] or tide.tokenizer.load(source.folder)
    options.tokenizer = tokenizers[source]
  end
  check.that(not options.tokenizer or type(options.tokenizer.stream) == "function", "generate", "tokenizer",
    "from tide.tokenizer", options.tokenizer)
  return texts
end

---@param model tide.Module
---@return tide.Device
local function device_of(model)
  local weight = module.is_module(model.tokens) and model.tokens.weight or select(2, model:named_parameters()())
  return tide.is_tensor(weight) and weight:device() or tide.default_device()
end

---Takes the keys of a call's draws from its generator.
---@param options tide.GenerateOptions
---@param device tide.Device
---@param count integer the most that a row draws
---@return integer seed
---@return integer # the count of the first
local function take_keys(options, device, count)
  local source = options.generator or generator.default
  check.that(getmetatable(source) == getmetatable(generator.default), "generate", "generator", "a tide.Generator",
    source)
  local state = source:state()
  local first = state.draws[device]
  state.draws[device] = first + math.min(count, 2 ^ 31)
  source:load_state(state)
  return state.seed, first
end

---@param prompts integer[][]
---@param options tide.GenerateOptions
---@param context number
---@param device tide.Device
---@return tide.Request[]
local function requests_of(prompts, options, context, device)
  local most, requests, longest = for_each_prompt("max_tokens", options.max_tokens, #prompts), {}, 0
  local seeds, by_prompt = for_each_prompt("seed", options.seed or 0, #prompts), type(options.seed) == "table"
  check.number("generate", "the number of rows", #prompts * options.samples, 0, MOST_ROWS)
  for number, prompt in ipairs(prompts) do
    local limit = math.min(most[number], context - #prompt)
    for sample = 1, options.samples do
      local row = #requests + 1
      requests[row] = {
        row = row, number = number, prompt = prompt, limit = limit, ids = {}, drawn = 0,
        stream = {seeds[number], 0, (by_prompt and sample or row) - 1},
        details = {log_probs = {}, text = options.tokenizer and ""},
        at_limit = limit < most[number] and "context" or "max_tokens",
        text = options.tokenizer and options.tokenizer:stream {continues = true},
      }
    end
    longest = math.max(longest, limit)
  end
  if not options.seed and options.temperature > 0 then
    local seed, first = take_keys(options, device, longest)
    for _, request in ipairs(requests) do
      request.stream[1], request.stream[2] = seed, first
    end
  end
  return requests
end

---Adds to a row's text, and ends the row at the first of the texts that this completes.
---@param details tide.GenerateDetails
---@param piece string
---@param texts string[]
local function add_text(details, piece, texts)
  local known = #details.text
  local whole = details.text .. piece
  details.text = whole
  for _, text in ipairs(texts) do
    local at = whole:find(text, math.max(known - #text + 2, 1), true)
    if at and at <= #details.text then
      details.text, details.stop, details.reason = whole:sub(1, at - 1), text, details.reason or "stop"
    end
  end
end

---@param options tide.GenerateOptions
---@param texts string[]
---@return fun(request: tide.Request, id: integer, log_prob: number?) # takes a row's next id
local function taker(options, texts)
  local ends, stops = {}, type(options.stop) == "function" and options.stop
  for _, id in ipairs(options.end_tokens) do
    ends[id] = true
  end
  return function(request, id, log_prob)
    local details, ids = request.details, request.ids
    if ends[id] then
      details.reason, details.end_token, details.end_log_prob = "end_token", id, log_prob
    else
      ids[#ids + 1], details.log_probs[#ids + 1] = id, log_prob
      if options.on_token then
        options.on_token(request.row, id)
      end
      if request.text then
        add_text(details, request.text(id), texts)
      end
      details.reason = details.reason or stops and stops(request.row, ids) and "stop"
        or #ids == request.limit and request.at_limit or nil
    end
    if details.reason and request.text and not details.stop then
      add_text(details, request.text(), texts)
    end
  end
end

---Has Lua's collector take small steps until the first id, as the GPU waits for the host until then.
---@param run fun(take: function)
---@param take function
local function with_quick_start(run, take)
  local usual = collectgarbage("setstepmul", FIRST_STEPMUL) ---@type integer?
  local function restore()
    if usual then
      collectgarbage("setstepmul", usual)
      usual = nil
    end
  end
  util.finally(restore, pcall(run, function(...)
    restore()
    return take(...)
  end))
end

---Continues each prompt until it draws an end token, meets `stop`, has `max_tokens` new ones, or fills the model's
---context. Rows join and leave the batch at every step, and wait if memory is short. The model is in eval mode
---meanwhile. `temperature`, `top_k`, `top_p`, `min_p` and `generator` are those of `sample`, so a temperature of 0
---takes the likeliest token. The cache and the graphs stay for the next call, until `tide.trim_memory`.
---
---Example:
---    local model = tide.models.Llama {vocab = 100, layers = 2, heads = 2, width = 32}
---    local rows = tide.generate(model, {{1, 2, 3}, {4}}, {max_tokens = 8, top_p = 0.9, seed = 1})
---@param model tide.Module one of tide.models, or any with their `config`, `new_cache` and options
---@param prompts (integer[]|tide.Tensor)[]|tide.Tensor each a list or a tensor of ids; or one tensor, [L] or [B,L]
---@param options? tide.GenerateOptions
---@return integer[][] rows the new ids of each
---@return tide.GenerateDetails[]? details if they are asked for
local function generate(model, prompts, options)
  local decodes = type(model) == "table" and model.new_cache and type(model.config) == "table" and model.config.vocab
  check.that(decodes and module.is_module(model), "generate", "model", "a model with new_cache and config.vocab", model)
  local config = model.config
  options = util.merged(DEFAULTS, {end_tokens = config.end_tokens or {}}, check_options("generate", options))
  prompts = as_lists(prompts, config)
  check_values(options, config.vocab)
  local texts, device = stop_texts(model, options), device_of(model)
  local rows, details, unfinished = {}, {}, {}
  for row, request in ipairs(requests_of(prompts, options, config.context or math.huge, device)) do
    rows[row], details[row] = request.ids, request.details
    unfinished[#unfinished + 1] = request.limit > 0 and request or nil
    request.details.reason = request.limit == 0 and "max_tokens" or nil
  end
  if unfinished[1] then
    with_quick_start(function(take) module.evaluating(model, engine.run, model, device, unfinished, options, take) end,
      taker(options, texts))
  end
  if options.details then
    return rows, details
  end
  return rows
end

return generate
