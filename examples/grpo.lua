-- Group relative policy optimisation: the model answers each problem several times, and learns to favour the answers
-- that score above their group's mean. The sampler and the trainer share one set of weights.
--   tide examples/grpo.lua                        a small new model learns to sort digits, from its rewards alone
--   tide examples/grpo.lua FOLDER --task sums.lua
local tide = require "tide"
local files = require "tide.files"
local flags = require "tide.flags"

local parser = require("argparse")("tide " .. arg[0], "Trains a model by GRPO, on a task that a Lua function scores.")
parser:argument("folder", "The model's Hugging Face folder, or hf:owner/name. By default a small new one."):args "?"
parser:option("--task", "A Lua file that returns a table like this script's `task`.")
parser:option("--out", "A folder to save the model in, at the end or on Ctrl-C.")
flags.number(parser, "steps", "count", 300)
flags.number(parser, "problems", "count", 64, "In a step.")
flags.number(parser, "samples", "count", 8, "Answers to each.")
flags.number(parser, "updates", "count", 2, "Of the weights in a step, each on its share of the answers.")
flags.number(parser, "clip", "share", 0.2, "How far a token's probability may move within a step.")
flags.number(parser, "tokens", "count", nil, "The most in an answer; by default 32, or 4 for the new model.")
flags.number(parser, "lr", "positive", nil, "By default 5e-6, or 5e-4 for the new model.")
flags.number(parser, "held-out", "count", 256, "Problems that are scored but never trained on.")
flags.number(parser, "every", "count", 25, "Steps between scores.")
flags.number(parser, "seed", "whole", 1)
local args = parser:parse()
if args.samples < 2 or args.updates > args.problems or args.task and not args.folder then
  parser:error "--samples must be at least 2, --updates at most --problems, and --task needs a folder"
end

-- `problem` gives a random prompt, and anything that `reward` needs to score an answer's text.
local task = {
  problem = function()
    local digits = {math.random(0, 9), math.random(0, 9), math.random(0, 9), math.random(0, 9)}
    local prompt = ("Sort these digits, and give only the result: %s\n"):format(table.concat(digits, " "))
    table.sort(digits)
    return prompt, table.concat(digits)
  end,
  reward = function(text, sorted)
    local digits, right = text:gsub("%D", ""), 0
    for i = 1, #sorted do
      right = right + (digits:byte(i) == sorted:byte(i) and 1 or 0)
    end
    return right / math.max(#digits, #sorted)
  end,
}
if args.task then
  task = dofile(args.task)
end
if not (type(task) == "table" and type(task.problem) == "function" and type(task.reward) == "function") then
  parser:error "--task must return a table with the functions `problem` and `reward`"
end
if args.out then -- tried first, so that a bad name does not cost a run
  files.make_folder("--out", args.out)
  files.replace("--out", args.out .. "/.trial", "", true)
end

tide.seed(args.seed)
math.randomseed(args.seed)
local dtype = tide.default_device() == "cuda" and "bf16" or "f32"
local model, tokenizer, encode, decode
if args.folder then
  model, tokenizer = tide.models.load(args.folder, {dtype = dtype}), tide.tokenizer.load(args.folder)
  function encode(prompt)
    local chat = tokenizer.has_chat_template
    local text = chat and tokenizer:chat({{role = "user", content = prompt}}, {add_generation_prompt = true})
    return tokenizer:encode(text or prompt, chat and {start = false} or nil)
  end
  function decode(ids) return tokenizer:decode(ids) end
else -- its ids are the digits, and 10 to end a prompt
  model = tide.models.Llama {vocab = 11, layers = 2, heads = 2, width = 64, tied = false}:to(dtype)
  function encode(prompt)
    local ids = {}
    for digit in prompt:gmatch "%d" do
      ids[#ids + 1] = tonumber(digit)
    end
    ids[#ids + 1] = 10
    return ids
  end
  decode = table.concat
end
local max_tokens, lr = args.tokens or args.folder and 32 or 4, args.lr or args.folder and 5e-6 or 5e-4
local optimizer = tide.optim.AdamW(model:parameters(), {lr = lr, weight_decay = 0, clip = 1})

local function draw_problems(count, excluded)
  local problems = {prompts = {}, answers = {}, texts = {}}
  for _ = 1, 100 * count do
    local text, answer = task.problem()
    if type(text) ~= "string" then
      error(("the task's `problem` must give a prompt as a string, got %s"):format(text), 0)
    elseif not excluded[text] then
      local at = #problems.prompts + 1
      problems.prompts[at], problems.answers[at], problems.texts[text] = encode(text), answer, true
      if at == count then
        return problems
      end
    end
  end
  error("the task has too few problems beside those held out; lower --held-out", 0)
end

-- Gives each answer with its prompt, its reward and its tokens' log-probabilities, and then the mean reward.
local function attempt(problems, samples, temperature)
  local rows, details = tide.generate(model, problems.prompts, {
    max_tokens = max_tokens, samples = samples, temperature = temperature, details = true,
    end_tokens = tokenizer and tokenizer.end_tokens[1] and tokenizer.end_tokens,
  })
  local answers, total = {}, 0
  for row, ids in ipairs(rows) do
    local number, own = math.ceil(row / samples), details[row]
    local reward = task.reward(decode(ids), problems.answers[number])
    if type(reward) ~= "number" or reward * 0 ~= 0 then
      error(("the task's `reward` must give a finite number, got %s for the answer %q"):format(reward, decode(ids)), 0)
    end
    ids[#ids + 1], own.log_probs[#ids + 1] = own.end_token, own.end_log_prob -- when to end is learned too
    answers[row] = {prompt = problems.prompts[number], ids = ids, log_probs = own.log_probs, reward = reward}
    total = total + reward
  end
  return answers, total / #rows
end

-- Packs the answers to some problems. Each of their tokens has its answer's advantage within its group.
local function batch_of(answers, first, last)
  local batch = {ids = {}, targets = {}, before = {}, advantages = {}, offsets = {0}, count = 0}
  for number = first, last do
    local group, mean, variance = {unpack(answers, (number - 1) * args.samples + 1, number * args.samples)}, 0, 0
    for i, answer in ipairs(group) do
      local step = answer.reward - mean
      mean, variance = mean + step / i, variance + step ^ 2 * (i - 1) / i / #group
    end
    for _, answer in ipairs(group) do
      local prompt, advantage = answer.prompt, (answer.reward - mean) / (variance ^ 0.5 + 1e-4)
      for i = 1, #prompt + #answer.ids - 1 do
        local at, drawn = #batch.ids + 1, i - #prompt + 1
        batch.ids[at], batch.targets[at] = prompt[i] or answer.ids[drawn - 1], answer.ids[drawn] or -100
        batch.before[at], batch.advantages[at] = answer.log_probs[drawn] or 0, drawn > 0 and advantage or 0
      end
      batch.offsets[#batch.offsets + 1], batch.count = #batch.ids, batch.count + #answer.ids
    end
  end
  return batch
end

local function update(batch)
  local i32, advantages = {dtype = "i32"}, tide.tensor(batch.advantages)
  local now = model:log_probs(tide.tensor(batch.ids, i32), tide.tensor(batch.targets, i32),
    {offsets = tide.tensor(batch.offsets, i32)})
  local ratio = (now - tide.tensor(batch.before)):exp()
  local gain = (ratio * advantages):minimum(ratio:clamp(1 - args.clip, 1 + args.clip) * advantages)
  optimizer:zero_grad()
  local loss = -gain:sum() / batch.count
  loss:backward()
  optimizer:step()
end

local held_out, start = draw_problems(args.held_out, {}), tide.clock()
print(("step 0: held-out reward %.3f"):format(select(2, attempt(held_out, 1, 0))))

local function train_step(step)
  local answers, reward = attempt(draw_problems(args.problems, held_out.texts), args.samples, 1)
  for part = 1, args.updates do
    local share = args.problems / args.updates
    update(batch_of(answers, math.floor((part - 1) * share + 0.5) + 1, math.floor(part * share + 0.5)))
  end
  if step % args.every == 0 or step == args.steps then
    print(("step %d: held-out reward %.3f, sampled %.3f, after %.1f s"):format(step,
      select(2, attempt(held_out, 1, 0)), reward, tide.clock() - start))
    io.flush()
  end
end

tide.train.holding_signals(function(signalled)
  local step = 0
  while step < args.steps and not signalled() do
    step = step + 1
    train_step(step)
  end
  if args.out then
    tide.models.save(model, args.out)
    if tokenizer then
      tokenizer:save(args.out)
    end
    print(("The model after step %d is in %s"):format(step, args.out))
  end
  if step < args.steps then
    error("interrupted", 0)
  end
end)
