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
flags.number(parser, "length", "count", 2048, "The most tokens that are scored together; a longer text is split.")
flags.number(parser, "batch", "count", 16384, "About how many tokens are scored in one call.")
parser:option("--dtype", nil, tide.default_device() == "cuda" and "bf16" or "f32"):choices {"bf16", "f16", "f32"}
local args = parser:parse()

local tokenizer = tide.tokenizer.load(args.folder)

local function encode(text)
  local ids = tokenizer:encode(text, {finish = false})
  return ids[1] and ids or {tokenizer.start_token or tokenizer.end_tokens[1]}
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
    local answer, asks = record.answer, type(record.prompt) == "string"
    if asks and are_texts(record.choices) then
      for i, choice in ipairs(record.choices) do
        record.right = record.right or (answer == choice or answer == i - 1) and i or nil
      end
      choices[#choices + 1] = record.right and record
        or refuse('%s: "answer" must be one of the choices, or its place from 0', place)
    elseif asks and not record.choices and (type(answer) == "string" or type(answer) == "number") then
      questions[#questions + 1] = record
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

-- Gives each span the `log_prob` of its ids from `first` to `last`, after as many of those before as fit.
local function score(spans)
  local done, i32 = 0, {dtype = "i32"}
  while done < #spans do
    local ids, targets, offsets = {}, {}, {0}
    repeat
      local span = spans[done + #offsets]
      for i = math.max(span.last - length, 1), span.last - 1 do
        ids[#ids + 1], targets[#ids + 1] = span.ids[i], i + 1 >= span.first and span.ids[i + 1] or -100
      end
      offsets[#offsets + 1] = #ids
    until #ids >= args.batch or not spans[done + #offsets]
    local scores = tide.no_grad(model.log_probs, model, tide.tensor(ids, i32), tide.tensor(targets, i32),
      {offsets = tide.tensor(offsets, i32)}):totable()
    for number = 1, #offsets - 1 do
      local span = spans[done + number]
      span.log_prob = 0
      for i = offsets[number] + 1, offsets[number + 1] do
        span.log_prob = span.log_prob + scores[i]
      end
    end
    done = done + #offsets - 1
  end
end

local function perplexity(texts)
  local spans, total, count = {}, 0, 0
  for _, text in ipairs(texts) do
    local ids = encode(text)
    for first = 2, #ids, length do
      spans[#spans + 1] = {ids = ids, first = first, last = math.min(first + length - 1, #ids)}
    end
  end
  score(spans)
  for _, span in ipairs(spans) do
    total, count = total + span.log_prob, count + span.last - span.first + 1
  end
  return count > 0 and ("perplexity %.4f over %d tokens"):format(math.exp(-total / count), count)
    or "no text has a second token to predict"
end

local function accuracy(records)
  local spans, right, right_by_byte, at = {}, 0, 0, 0
  for _, record in ipairs(records) do
    local prompt = encode(record.prompt)
    for _, choice in ipairs(record.choices) do
      local ids, first = encode(record.prompt .. choice), 2 -- together, as a token may span the join
      if record.prompt == "" and ids[1] ~= prompt[1] then
        table.insert(ids, 1, prompt[1])
      end
      while prompt[first] and ids[first] == prompt[first] do
        first = first + 1
      end
      spans[#spans + 1] = {ids = ids, first = first, last = #ids, bytes = #choice}
    end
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
  local prompts, right = {}, 0
  for i, record in ipairs(records) do
    prompts[i] = encode(record.prompt)
  end
  local _, details = tide.generate(model, prompts, {
    temperature = 0, max_tokens = args.tokens, stop = args.stop[1] and args.stop or "\n", tokenizer = tokenizer,
    end_tokens = tokenizer.end_tokens[1] and tokenizer.end_tokens, details = true,
  })
  for i, record in ipairs(records) do
    local given, expected = details[i].text:match "^%s*(.-)%s*$", tostring(record.answer):match "^%s*(.-)%s*$"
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
