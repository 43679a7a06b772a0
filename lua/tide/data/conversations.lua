-- Files of conversations, as examples whose targets are the assistant's tokens.
local check = require "tide.check"
local each_record = require "tide.data.records"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local util = require "tide.util"

local IGNORED = -100
local ROLES = {human = "user", gpt = "assistant", model = "assistant", ai = "assistant", bot = "assistant"}

---@class tide.Example
---@field ids tide.Tensor i32 [length], on the CPU
---@field targets tide.Tensor the id that follows each, or -100 where that does not count

---@class tide.ConversationOptions
---@field completion? string the key that holds a prompt's answer, such as "chosen"; by default "completion"
---@field plain? boolean join a prompt and a completion that are strings as they are, and add the end token. By default
---  they are a user's and an assistant's message, if the tokenizer has a chat template
---@field chat_template? string as for `tokenizer:chat`

local read_options = check.options "tide.ConversationOptions"

---Tables that are exported from columns give every row every key, and null where it has none.
---@param object table
---@return table object
local function without_nulls(object)
  for key, value in pairs(object) do
    if value == json.null then
      object[key] = nil
    end
  end
  return object
end

---@param value any
---@return any # decoded, if it is the JSON text of a list or an object, as tools and their arguments often are
local function unquoted(value)
  return type(value) == "string" and value:find("^%s*[%[{]") and native.json_decode(value, "ordered") or value
end

---@param content any
---@return string
local function text_of(content)
  local texts = {}
  for i, part in ipairs(json.is_array(content) and content or {content}) do
    texts[i] = json.is_object(part) and part.text or part
    check.that(type(texts[i]) == "string", "conversations", "a message's content", "text", part)
  end
  return table.concat(texts)
end

---Appends messages, each as templates expect it.
---@param messages table[]
---@param key string that of the value
---@param value any a list of messages, or the text of one
---@param role? string that of such a text
---@param weight? integer 0 if the assistant's among them do not count
local function append(messages, key, value, role, weight)
  value = role and type(value) == "string" and json.array {{role = role, content = value}} or value
  check.that(json.is_array(value), "conversations", key, (role and "a string or " or "") .. "a list of messages", value)
  for _, message in ipairs(value) do
    check.that(json.is_object(message), "conversations", "each message", "an object", message)
    without_nulls(message)
    local speaker, content = message.role or message.from, message.content or message.value
    check.that(type(speaker) == "string", "conversations", "a message's role", "a string", speaker)
    check.that(content or message.tool_calls, "conversations", "a message's content", "text", content)
    speaker = speaker:lower():match("^%s*(.*%S)") or ""
    message.role, message.content = ROLES[speaker] or speaker, text_of(content or "")
    message.weight = weight or message.weight or 1
    check.that(message.weight == 0 or message.weight == 1, "conversations", "a weight", "0 or 1", message.weight)
    for _, call in ipairs(json.is_array(message.tool_calls) and message.tool_calls or {}) do
      local called = json.is_object(call) and call["function"] ---@type any
      if json.is_object(called) then
        called.arguments = unquoted(called.arguments)
      end
    end
    messages[#messages + 1] = message
  end
end

---Takes the assistant's messages of weight 0 out of a mask.
---@param mask boolean[]
---@param messages table[]
local function apply_weights(mask, messages)
  local weights, all, turn, inside = {}, true, 0, false
  for _, message in ipairs(messages) do
    if message.role == "assistant" then
      weights[#weights + 1], all = message.weight, all and message.weight == 1
    end
  end
  for i, counts in ipairs(all and {} or mask) do
    turn, inside = turn + (counts and not inside and 1 or 0), counts
    mask[i] = counts and weights[turn] == 1
  end
  if not all and turn ~= #weights then
    check.fail("conversations: only some of the assistant's messages count, but the chat template joins them")
  end
end

---@param tokenizer tide.Tokenizer
---@param prompt string
---@param completion string
---@return integer[] ids of both together, as a token may span the join
---@return boolean[] mask
local function encode_plain(tokenizer, prompt, completion)
  local ids, mask = tokenizer:encode(prompt .. completion, {finish = false}), {}
  local given = tokenizer:encode(prompt, {finish = false})
  ids[#ids + 1] = tokenizer.end_tokens[1]
  for i, id in ipairs(ids) do
    mask[i] = mask[i - 1] or id ~= given[i]
  end
  return ids, mask
end

---@param record any
---@param tokenizer tide.Tokenizer
---@param options tide.ConversationOptions
---@return integer[] ids
---@return boolean[] mask
local function encode(record, tokenizer, options)
  check.that(json.is_object(record), "conversations", "it", "an object", record)
  local key, messages = options.completion or "completion", {}
  local prompt, completion = without_nulls(record).prompt, record[key]
  local whole = not options.completion and (record.messages and "messages" or record.conversations and "conversations")
  local has_template = tokenizer.has_chat_template or options.chat_template
  if whole then
    append(messages, whole, unquoted(record[whole]))
  elseif type(prompt) == "string" and type(completion) == "string" and (options.plain or not has_template) then
    return encode_plain(tokenizer, prompt, completion)
  elseif json.is_array(completion) and json.is_object(completion[1]) and completion[2]
    and completion[1].role ~= "assistant" then -- it repeats the prompt, as in many sets of preferences
    append(messages, key, json.array {unpack(completion, 1, #completion - 1)}, nil, 0)
    append(messages, key, json.array {completion[#completion]})
  elseif prompt and completion then
    append(messages, "prompt", prompt, "user", 0)
    append(messages, key, completion, "assistant")
  else
    check.fail('conversations: it needs %s"prompt" and "%s", but its keys are %s',
      options.completion and "" or '"messages", or ', key, table.concat(check.sorted_keys(record), ", "):sub(1, 200))
  end
  local variables = json.is_object(record.chat_template_kwargs) and record.chat_template_kwargs or nil
  local ids, mask = tokenizer:encode_chat(messages,
    util.merged(variables, {tools = unquoted(record.tools), chat_template = options.chat_template}))
  apply_weights(mask, messages)
  return ids, mask
end

---@param record any
---@param tokenizer tide.Tokenizer
---@param options tide.ConversationOptions
---@return tide.Example
local function example_of(record, tokenizer, options)
  local ids, mask = encode(record, tokenizer, options)
  local targets = {}
  for i = 2, #ids do
    targets[i - 1] = mask[i] and ids[i] or IGNORED
  end
  ids[#ids] = nil
  return {ids = native.from_table(ids, "i32", "cpu"), targets = native.from_table(targets, "i32", "cpu")}
end

---Reads conversations, and gives an example for each, in which only the assistant's tokens count. A file is JSON lines
---or one JSON list, plain or gzipped. Each record has `messages`, or a `prompt` and a `completion`.
---
---Example: no-run
---    local examples = tide.data.conversations("chats.jsonl", tide.tokenizer.load "SmolLM2-135M-Instruct")
---@param paths string|string[]
---@param tokenizer tide.Tokenizer
---@param options? tide.ConversationOptions
---@return tide.Example[]
local function conversations(paths, tokenizer, options)
  options, paths = read_options("conversations", options), type(paths) == "table" and paths or {paths}
  check.that(type(tokenizer) == "table" and tokenizer.encode_chat, "conversations", "tokenizer", "a tokenizer",
    tokenizer)
  check.list("conversations", "paths", paths)
  local examples = {}
  for i = 1, math.max(#paths, 1) do
    local path = paths[i] --[[@as string]]
    files.check_path("conversations", path)
    local before, refuse = #examples, files.refuser("conversations", path)
    each_record("conversations", path, function(record, place)
      local ok, result = pcall(example_of, record, tokenizer, options)
      if not ok and tostring(result):find("^interrupted") then
        error(result, 0)
      end
      examples[#examples + 1] = ok and result
        or refuse("%s: %s", place, (tostring(result):gsub("^.-:%d+: ", ""):gsub("^[%l_]+: ", "")))
    end)
    if #examples == before then
      refuse("it has no conversations")
    end
  end
  return examples
end

return conversations
