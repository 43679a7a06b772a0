-- Conversations as text, by a folder's templates, and the parts of that text that are the assistant's.
local check = require "tide.check"
local json = require "tide.json"
local util = require "tide.util"

local END_MARK = "CONTINUE_FINAL_MESSAGE_TAG " -- transformers' own; its space shows whether the template trims
local MAX_PREAMBLE = 2 ^ 14 -- bytes
local OPTION_TYPES = {
  add_generation_prompt = "boolean", continue_final_message = "boolean", tools = "table", documents = "table",
  chat_template = "string",
}

---@class tide.Chat
---@field templates table<string, string> by name
---@field package folder string
---@field package tokens table<string, string> bos_token and the like
---@field package source? string that of the template last used
---@field package template? tide.Template
local Chat = {}
Chat.__index = Chat

---@param folder tide.TokenizerFolder
---@return tide.Chat
function Chat.new(folder)
  return setmetatable({templates = folder:templates(), tokens = folder:tokens_by_role(), folder = folder.path}, Chat)
end

---@param name string the function
---@param options tide.ChatOptions
---@return tide.Template
function Chat:choose(name, options)
  local templates, asked = self.templates, options.chat_template
  local source = templates[asked] or asked and asked:find("{[{%%]") and asked
    or not asked and (options.tools and templates.tool_use or templates.default)
  if not source and not next(templates) then
    check.fail("%s: %s has no chat template; give the text of one as chat_template", name,
      self.folder == "" and "./" or self.folder)
  elseif not source then
    check.choice(name, "chat_template", asked, templates)
  elseif source ~= self.source then
    self.template, self.source = require("tide.template").parse(name, source), source
  end
  return self.template
end

---@param name string the function
---@param argument string
---@param list any
---@return table # a copy, which is a list even if it is empty
local function list_of_tables(name, argument, list)
  check.that(type(list) == "table", name, argument, "a list", list)
  check.list(name, argument, list)
  for i, item in ipairs(list) do
    check.that(json.is_object(item), name, ("%s[%d]"):format(argument, i), "a table with named fields", item)
  end
  return json.array(util.merged(list))
end

---@param name string the function
---@param holder table a message, or a part of its content
---@param key string
---@return table # a copy whose last text ends with the mark
local function with_end_mark(name, holder, key)
  local value = holder[key]
  local marked = type(value) == "string" and value .. END_MARK ---@type any
  for i = type(value) == "table" and #value or 0, 1, -1 do
    if not marked and type(value[i]) == "table" and value[i].text then
      marked = util.merged(value, {[i] = with_end_mark(name, value[i], "text")})
    end
  end
  check.that(marked, name, "the content of the message to continue", "text", value)
  return util.merged(holder, {[key] = marked})
end

---@param a string
---@param b string
---@param skipped? integer bytes of b
---@return integer # how many bytes they start with in common
local function shared_bytes(a, b, skipped)
  local count = 0
  while count < #a and a:byte(count + 1) == b:byte((skipped or 0) + count + 1) do
    count = count + 1
  end
  return count
end

---@param header string
---@param turn string
---@param is_first boolean a template may then write its own system message before the header
---@return integer # the bytes of the turn, up to the end of as much of the header as it has
local function header_end(header, turn, is_first)
  local most, stop = 0, 0
  for skipped = 0, is_first and math.min(#turn, MAX_PREAMBLE) or 0 do
    local count = shared_bytes(header, turn, skipped)
    if count > most and (skipped == 0 or count > #header / 2) then
      most, stop = count, skipped + count
    end
  end
  return stop
end

---What starts an assistant's turn is what the template writes after a user's, when it is asked for a prompt.
---@param name string the function
---@param template tide.Template
---@param variables table
---@return string
local function turn_header(name, template, variables)
  local probe = util.merged(variables, {messages = {}, add_generation_prompt = false})
  for i, message in ipairs(variables.messages) do
    if message.role == "assistant" then
      break
    end
    probe.messages[i] = message
  end
  if (probe.messages[#probe.messages] or {}).role ~= "user" then
    table.insert(probe.messages, {role = "user", content = "?"})
  end
  local without = template:render(name, probe)
  local prompt, output = template:render(name, util.merged(probe, {add_generation_prompt = true}))
  local last_turn = output.turns[#output.turns]
  return prompt:sub(math.min(shared_bytes(prompt, without), last_turn and last_turn.stop or #prompt) + 1)
end

---Some templates write a last message of the assistant's after their loop.
---@param messages table[]
---@param text string
---@param turns tide.TemplateSpan[]
---@return table? # the turn for that
local function turn_after_loop(messages, text, turns)
  local last, before = messages[#messages], turns[#turns]
  local content = last.role == "assistant" and type(last.content) == "string" and last.content:match("^%s*(.*%S)")
  local is_after = content and before and before.message.fields.role ~= "assistant"
    and text:find(content, before.stop + 1, true)
  return is_after and {start = before.stop, stop = #text, message = {fields = last}} or nil
end

---Comparing the texts of ever longer conversations would not do: many templates rewrite a turn once others follow it.
---@param name string the function
---@param template tide.Template
---@param variables table
---@param text string
---@param turns tide.TemplateSpan[]
---@return tide.TemplateSpan[]
local function assistant_turns(name, template, variables, text, turns)
  local spans, header, begun = {}, nil, {}
  turns[#turns + 1] = turn_after_loop(variables.messages, text, turns)
  for i, turn in ipairs(turns) do
    if turn.message.fields.role == "assistant" then
      header = header or turn_header(name, template, variables)
      local skipped = begun[turn.message] and 0 or header_end(header, text:sub(turn.start + 1, turn.stop), i == 1)
      spans[#spans + 1], begun[turn.message] = {start = turn.start + skipped, stop = turn.stop, is_turn = true}, true
    end
  end
  for _, message in ipairs(spans[1] and {} or variables.messages) do
    if message.role == "assistant" then
      check.fail("%s: cannot tell which text is the assistant's; mark it in the chat template with {%% generation %%}",
        name)
    end
  end
  return spans
end

---@param name string the function
---@param messages any
---@param options any
---@param with_spans? boolean
---@return string
---@return tide.TemplateSpan[] # the assistant's, if they are asked for
function Chat:render(name, messages, options, with_spans)
  options = check.with_defaults(name, {add_generation_prompt = false}, options)
  for key, expected in pairs(OPTION_TYPES) do
    if options[key] == json.null then
      options[key] = nil
    end
    check.that(options[key] == nil or type(options[key]) == expected, name, key, "a " .. expected, options[key])
  end
  messages = list_of_tables(name, "messages", messages)
  check.that(messages[1], name, "messages", "a list with a message", messages)
  for i, message in ipairs(messages) do
    check.that(type(message.role) == "string", name, ("the role of message %d"):format(i), "a string", message.role)
  end
  if options.continue_final_message then
    check.that(not options.add_generation_prompt, name, "add_generation_prompt", "false to continue a message", true)
    messages[#messages] = with_end_mark(name, messages[#messages], "content")
  end
  local template, variables = self:choose(name, options), util.merged(self.tokens, options, {messages = messages})
  variables.chat_template, variables.continue_final_message = nil, nil
  for _, key in ipairs {"tools", "documents"} do
    variables[key] = options[key] and list_of_tables(name, key, options[key]) or json.null
  end
  local text, output = template:render(name, variables)
  local spans = output.generated
  if with_spans and not template.marks_generation then
    spans = assistant_turns(name, template, variables, text, output.turns)
  end
  if options.continue_final_message then
    local stop, space = text:match("^.*()" .. END_MARK:sub(1, -2) .. "( ?)")
    if not stop then
      check.fail("%s: the chat template leaves out the message to continue", name)
    end
    text = text:sub(1, stop - 1)
    text = space == "" and template.trim_end(name, text) or text
  end
  return text, spans
end

---@param ids integer[]
---@param starts integer[] how many bytes come before each
---@param length integer the text's
---@param spans tide.TemplateSpan[]
---@param end_tokens integer[]
---@return boolean[] # for each id, whether a span holds any of its bytes
function Chat.mask(ids, starts, length, spans, end_tokens)
  local mask, ends, at = {}, {}, 1
  for i = 1, #ids do
    mask[i] = false
  end
  for _, id in ipairs(end_tokens) do
    ends[id] = true
  end
  for _, span in ipairs(spans) do
    while at <= #ids and starts[at] < span.start and (starts[at + 1] or length) <= span.start do
      at = at + 1
    end
    local next_id, has_ended = at, false
    while next_id <= #ids and starts[next_id] < span.stop and span.start < span.stop do
      mask[next_id], has_ended, next_id = true, has_ended or ends[ids[next_id]], next_id + 1
    end
    if span.is_turn and not has_ended and ends[ids[next_id]] then -- some end a turn with the next one's first token
      mask[next_id] = true
    end
    at = math.max(at, next_id - 1)
  end
  return mask
end

return Chat
