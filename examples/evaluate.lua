-- Scores a model on files of JSON lines: tide examples/evaluate.lua FOLDER FILE...
--   {"text": "..."}                                             perplexity
--   {"prompt": "...", "choices": [" a", " b"], "answer": 0}     accuracy; the answer is a choice, or its place from 0
--   {"prompt": "...", "answer": "..."}                          exact match of the likeliest continuation
local tide = require "tide"
local each_record = require "tide.data.records"
local files = require "tide.files"
local flags = require "tide.flags"
local json = require "tide.json"

local parser = require("argparse")("tide " .. arg[0], "Gives perplexity, multiple-choice accuracy and exact match.")
parser:argument("folder", "The model's Hugging Face folder, or hf:owner/name.")
parser:argument("data", 'JSON lines, each with "text", or "prompt" and "answer", and perhaps "choices".'):args "+"
parser:option("--stop", "A text that ends a generated answer; by default a new line."):count "*"
flags.number(parser, "tokens", "count", 64, "The most in a generated answer.")
flags.number(parser, "length", "count", 2048, "The most tokens that the model sees at once.")
flags.number(parser, "batch", "count", 16384, "About how many tokens are scored in one call.")
parser:option("--dtype", nil, tide.default_device() == "cuda" and "bf16" or "f32"):choices {"bf16", "f16", "f32"}
local args = parser:parse()

local tokenizer = tide.tokenizer.load(args.folder)

local function encode(text)
  return tokenizer:encode(text, {finish = false})
end

-- What comes before a text whose first token is to be predicted.
local function opening()
  return tokenizer.start_token or tokenizer.end_tokens[1]
    or error("evaluate: a prompt has no token of its own, and the tokenizer has none to start a text with", 0)
end

local function are_texts(value)
  for _, text in ipairs(json.is_array(value) and value or {}) do
    if type(text) ~= "string" or text == "" then
      return false
    end
  end
  return json.is_array(value) and #value > 0
end

local function read(path)
  local texts, choices, questions, refuse = {}, {}, {}, files.refuser("evaluate", path)
  each_record("evaluate", path, function(record, place)
    record = json.is_object(record) and record or refuse("%s is not an object", place)
    local answer, asks, right = record.answer, type(record.prompt) == "string", nil
    local written = answer ~= nil and json.encode("evaluate", answer)
    local number = tonumber(written or "")
    if asks and are_texts(record.choices) then
      for i, choice in ipairs(record.choices) do
        right = right or (answer == choice or number == i - 1) and i
      end
      choices[#choices + 1] = right and {prompt = record.prompt, choices = record.choices, right = right}
        or refuse('%s: "answer" must be one of the choices, or its place from 0', place)
    elseif asks and (record.choices or json.null) == json.null and (type(answer) == "string" or number) then
      questions[#questions + 1] = {prompt = record.prompt, answer = number and written or answer}
    else
      texts[#texts + 1] = not asks and type(record.text) == "string" and record.text
        or refuse('%s needs "text"; or "prompt" and "answer", with any "choices" as a list of texts', place)
    end
  end)
  return {path = path, texts = texts, choices = choices, questions = questions},
    texts[1] or choices[1] or questions[1] or refuse("it has no records")
end

local sets = {}
for i, path in ipairs(args.data) do -- before the model, so that a bad file is found at once
  sets[i] = read(path)
end
local model = tide.models.load(args.folder, {dtype = args.dtype})
local length = math.min(args.length, model.config.context or math.huge)

-- Gives each span the `log_prob` of its ids from `first` on. A long one goes in parts, each after what fits before it.
local function score(spans)
  local parts, done, i32 = {}, 0, {dtype = "i32"}
  for _, span in ipairs(spans) do
    span.log_prob = 0
    for first = span.first, #span.ids, length do
      parts[#parts + 1] = {span = span, first = first, last = math.min(first + length - 1, #span.ids)}
    end
  end
  while done < #parts do
    local ids, targets, offsets = {}, {}, {0}
    repeat
      local part = parts[done + #offsets]
      for i = math.max(part.last - length, 1), part.last - 1 do
        ids[#ids + 1], targets[#ids + 1] = part.span.ids[i], i + 1 >= part.first and part.span.ids[i + 1] or -100
      end
      offsets[#offsets + 1] = #ids
    until #ids >= args.batch or not parts[done + #offsets]
    local scores = tide.no_grad(model.log_probs, model, tide.tensor(ids, i32), tide.tensor(targets, i32),
      {offsets = tide.tensor(offsets, i32)}):totable()
    for number = 1, #offsets - 1 do
      local span = parts[done + number].span
      for i = offsets[number] + 1, offsets[number + 1] do
        span.log_prob = span.log_prob + scores[i]
      end
    end
    done = done + #offsets - 1
  end
end

local function perplexity(texts)
  local spans, total, count = {}, 0, 0
  for i, text in ipairs(texts) do
    spans[i] = {ids = encode(text), first = 2}
  end
  score(spans)
  for _, span in ipairs(spans) do
    total, count = total + span.log_prob, count + math.max(#span.ids - 1, 0)
  end
  return count > 0 and ("perplexity %.4f over %d tokens"):format(math.exp(-total / count), count)
    or "no text has a second token to predict"
end

-- A token may span the join of a prompt and a choice. So they are encoded together, and every choice is scored from the
-- first token at which any of them parts from the prompt.
local function add_choices(spans, record)
  local prompt, start = encode(record.prompt), #spans
  local shared = #prompt
  for i, choice in ipairs(record.choices) do
    local ids, same = encode(record.prompt .. choice), 0
    while same < shared and ids[same + 1] == prompt[same + 1] do
      same = same + 1
    end
    spans[start + i], shared = {ids = ids, bytes = #choice}, same
  end
  for i = start + 1, #spans do
    if shared == 0 then
      table.insert(spans[i].ids, 1, opening())
    end
    spans[i].first = math.max(shared, 1) + 1
  end
end

local function accuracy(records)
  local spans, right, right_by_byte, at = {}, 0, 0, 0
  for _, record in ipairs(records) do
    add_choices(spans, record)
  end
  score(spans)
  for _, record in ipairs(records) do
    local best, best_by_byte = at + 1, at + 1
    for i = at + 2, at + #record.choices do
      local span, other = spans[i], spans[best_by_byte]
      best = span.log_prob > spans[best].log_prob and i or best
      best_by_byte = span.log_prob / span.bytes > other.log_prob / other.bytes and i or best_by_byte
    end
    right = right + (best == at + record.right and 1 or 0)
    right_by_byte, at = right_by_byte + (best_by_byte == at + record.right and 1 or 0), at + #record.choices
  end
  return ("accuracy %.4f, or %.4f by log-probability per byte, over %d questions"):format(right / #records,
    right_by_byte / #records, #records)
end

local function exact_match(records)
  local prompts, right, context = {}, 0, model.config.context or math.huge
  local room = math.max(context - args.tokens, math.ceil(context / 2)) -- a longer prompt loses its start
  for i, record in ipairs(records) do
    local ids = encode(record.prompt)
    prompts[i] = ids[1] and table.move(ids, math.max(#ids - room + 1, 1), #ids, 1, {}) or {opening()}
  end
  local _, details = tide.generate(model, prompts, {
    temperature = 0, max_tokens = args.tokens, stop = args.stop[1] and args.stop or "\n", tokenizer = tokenizer,
    end_tokens = tokenizer.end_tokens[1] and tokenizer.end_tokens, details = true,
  })
  for i, record in ipairs(records) do
    local given, expected = details[i].text:match "^%s*(.-)%s*$", record.answer:match "^%s*(.-)%s*$"
    right = right + (given == expected and 1 or 0)
  end
  return ("exact match %.4f over %d questions"):format(right / #records, #records)
end

for _, set in ipairs(sets) do
  for _, measure in ipairs {{perplexity, set.texts}, {accuracy, set.choices}, {exact_match, set.questions}} do
    if measure[2][1] then
      print(set.path .. ": " .. measure[1](measure[2]))
    end
  end
end
