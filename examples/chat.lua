-- Talks with a model, by its folder's chat template: tide chat FOLDER [MESSAGE] [--system TEXT ...]
local setup = dofile((arg[0]:match("^.*/") or "") .. "generation_setup.lua")
local tide = require "tide"
local files = require "tide.files"
local native = require "tide.native"
local terminal = require "tide.terminal"

local parser = setup.parser("Talks with a model. Ctrl-C ends a reply, /clear starts anew, and Ctrl-D leaves.", 1024)
parser:argument("message", "Gets one reply. With none, each line of the input is a message."):args "?"
parser:option("--system", "The system message.")
parser:option("--template", "A file with a Jinja chat template. By default the adapter's, or else the folder's.")
parser:option("--think", "Sets the template's enable_thinking."):choices {"on", "off"}
local args = parser:parse()

local tokenizer = tide.tokenizer.load(args.folder)
local beside = args.adapter and tide.hub.resolve(args.adapter) .. "/chat_template.jinja"
local template = args.template or beside and files.exists(beside) and beside
if not (template or tokenizer.has_chat_template) then
  parser:error(args.folder .. " has no chat template; give one with --template, or use tide generate")
end
local chat_options = {
  add_generation_prompt = true, enable_thinking = args.think and args.think == "on",
  chat_template = template and files.read_text("--template", template) or nil,
}
local model, options = setup.load(args, tokenizer)
options.generator, options.seed = tide.Generator(args.seed), nil -- one stream for all the replies
options.reuse = true -- the earlier turns are not fed again

local system = args.system and {role = "system", content = args.system}
local messages, first_turn = {system}, system and 2 or 1

-- The ids of the conversation, less its oldest turns if they leave the reply too little of the context.
local function prompt()
  local context = model.config.context or math.huge
  while true do
    local ids = tokenizer:encode(tokenizer:chat(messages, chat_options), {start = false})
    if #ids + math.min(args.tokens, context / 2) <= context or #messages == first_turn then
      return ids
    end
    table.remove(messages, first_turn)
    table.remove(messages, first_turn)
  end
end

-- `run` calls a function, and gives its error, if it catches one.
local function answer(text, run)
  table.insert(messages, {role = "user", content = text})
  local live, pieces = tokenizer:stream(), {}
  local function add(id)
    pieces[#pieces + 1] = live(id)
    setup.show(pieces[#pieces])
  end
  function options.on_token(_, id)
    add(id)
  end
  local problem = run(function() tide.generate(model, {prompt()}, options) end, tostring)
  add(nil)
  setup.show("\n")
  if problem and not problem:find("^interrupted") then
    io.stderr:write(problem, "\n")
    table.remove(messages)
  else
    table.insert(messages, {role = "assistant", content = table.concat(pieces)})
  end
end

local function call(fn)
  fn()
end

if args.message then
  return answer(args.message, call)
end
local typed = native.is_terminal(io.stdin) and native.is_terminal(io.stdout)
repeat
  local line = typed and terminal.read_line("> ", function() end, os.getenv("TERM") ~= "dumb")
  if not typed then
    line = io.read()
  end
  local text = line and line:gsub("^\239\187\191", ""):match("^%s*(.*%S)")
  if text == "/clear" then
    messages = {system}
  elseif text then
    if typed then
      terminal.remember(text)
    end
    answer(text, typed and terminal.run_input or call)
  end
  io.write(typed and (text or not line) and "\n" or "")
until line == nil
