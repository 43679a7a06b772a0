local files = require "tide.files"
local fixture = require "spec.fixtures.tokenizer"
local json = require "tide.json"
local support = require "spec.support"
local tide = require "tide"

local CONFIG = "tokenizer_config.json"
local PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
  .. "{% if add_generation_prompt %}assistant:{% endif %}"
local TALK = {
  {role = "user", content = "e\u{301}?"}, {role = "assistant", content = "hm|in"}, {role = "user", content = "so"},
  {role = "assistant", content = "ah|é "},
}

local function load(contents)
  local description = fixture.description()
  description.normalizer = {type = "NFC"}
  local folder = fixture.write(support.temporary_folder(), description)
  for name, value in pairs(contents) do
    files.replace_together("spec", folder, {[name] = type(value) == "table" and json.encode("spec", value) or value})
  end
  return tide.tokenizer.load(folder)
end

-- The text, with the assistant's tokens in brackets and $ for the end token.
local function marked(template, messages)
  local tokenizer, parts = load {["chat_template.jinja"] = template}, {}
  local ids, mask = tokenizer:encode_chat(messages or TALK)
  assert.same({tokenizer:encode(tokenizer:chat(messages or TALK), {start = false}), #ids}, {ids, #mask})
  local stream = tokenizer:stream()
  for i, id in ipairs(ids) do
    parts[i] = (mask[i] and not mask[i - 1] and "[" or "") .. stream(id) .. (mask[i] and not mask[i + 1] and "]" or "")
  end
  return (table.concat(parts):gsub("<|endoftext|>", "$"))
end

describe("tokenizer:chat", function()
  support.on_cpu("finds the template as transformers does", function()
    local named = {
      {name = "default", template = "D"}, {name = "tool_use", template = "T"}, {name = "rag", template = "R"},
    }
    local tokenizer = load {[CONFIG] = {chat_template = named}}
    assert.same({"D", "T", "R", "2"}, {tokenizer:chat(TALK), tokenizer:chat(TALK, {tools = {}}),
      tokenizer:chat(TALK, {chat_template = "rag"}), tokenizer:chat(TALK, {chat_template = "{{ 2 }}"})})
    support.fails(function() tokenizer:chat(TALK, {chat_template = "rug"}) end, "one of default, rag, tool_use")
    tokenizer = load {
      [CONFIG] = {chat_template = "C"}, ["chat_template.jinja"] = "\239\187\191J\r\nK\r\n",
      ["additional_chat_templates/tool_use.jinja"] = "U",
    }
    assert.same({"J\nK", "U"}, {tokenizer:chat(TALK), tokenizer:chat(TALK, {tools = {{}}})})
    assert.equal("P", load {["chat_template.json"] = {chat_template = "P"}}:chat(TALK))
    assert.same({true, false}, {tokenizer.has_chat_template, load {}.has_chat_template})
    support.fails(function() load {}:chat(TALK) end, "chat: ", "has no chat template")
  end)

  support.on_cpu("gives it the special tokens, the tools and any other option", function()
    local tokenizer = load {[CONFIG] = {
      bos_token = {content = "<s>"}, pad_token = json.null,
      chat_template = "{{ bos_token }}{{ pad_token }} {{ tools|tojson }} "
        .. "{{ enable_thinking }} {{ add_generation_prompt }}",
    }}
    assert.equal("<s> null  False", tokenizer:chat(TALK))
    assert.equal('<s> [{"type": "f", "function": {"name": "n", "a": [], "b": {}}}, {"z": 2.0, "type": 1}] False False',
      tokenizer:chat(TALK, {enable_thinking = false, tools = {
        {["function"] = {b = {}, a = tide.json.array {}, name = "n"}, type = "f"},
        tide.json.decode '{"z":2.0,"type":1}',
      }}))
    support.fails(function() tokenizer:chat(TALK[1]) end, "chat: messages must be a list")
    support.fails(function() tokenizer:chat {{content = "a"}} end, "the role of message 1 must be")
    support.fails(function() tokenizer:chat {{role = "user", content = "\255"}} end, "a UTF-8 string")
  end)

  support.on_cpu("ends with a prompt, or inside the last message", function()
    local tokenizer, last = load {["chat_template.jinja"] = PLAIN}, {TALK[4]}
    assert.equal("assistant:ah|é " .. fixture.END .. "assistant:", tokenizer:chat(last, {add_generation_prompt = true}))
    assert.equal("assistant:ah|é ", tokenizer:chat(last, {continue_final_message = true}))
    assert.equal("a", tokenizer:chat({{role = "user", content = {{text = "a \n"}, {image = 1}}}},
      {continue_final_message = true, chat_template = "{{ messages[0].content[0].text|trim }}."}))
    assert.equal("ah|é ", TALK[4].content)
  end)

  support.on_cpu("marks the tokens of generation blocks, and those that straddle their ends", function()
    assert.equal("é?,[hm|in],so,[ah|é ],", marked [[{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}
      {%- else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %},{% endfor %}]])
    assert.equal("o[ the in]x",
      marked "o t{% generation %}he i{% endgeneration %}nx{% generation %}{% endgeneration %}")
  end)

  support.on_cpu("marks the assistant's turns in a template that has no such blocks", function()
    assert.equal("user:é?$assistant:[hm|in$]user:so$assistant:[ah|é $]", marked(PLAIN))
    assert.equal("assistant:[hm|in$]assistant:[ah|é $]", marked(PLAIN, {TALK[2], TALK[4]}))
    assert.equal("user:é?$", marked(PLAIN, {TALK[1]}))
    -- This one drops old reasoning, counts with an index, and leaves the end token to the next turn.
    assert.equal("$é?>[in$]so>[ah|é ]", marked [[{% for i in range(messages|length) %}{% set m = messages[i] %}
      {%- set first = messages[0] %}{{ eos_token if m.role == 'user' else '>' }}
      {{- m.content if loop.last else m.content.split('|')[-1] }}{% endfor %}{{ '>' if add_generation_prompt }}]])
    -- A greeting comes first. This one has a system message of its own, and insists on a user's.
    local strict = [[{{ raise_exception('no user') if 'user' not in messages|map(attribute='role') }}
      {%- for m in messages %}{{ 'system:as is;' if loop.first and m.role != 'system' }}{{ m.role }}:{{ m.content }};
      {%- endfor %}{{ 'assistant:' if add_generation_prompt }}]]
    assert.equal("system:as is;assistant:[hm|in;]user:so;", marked(strict, {TALK[2], TALK[3]}))
    assert.equal("system:s;assistant:[hm|in;]user:so;",
      marked(strict, {{role = "system", content = "s"}, TALK[2], TALK[3]}))
    assert.equal("[hm|in;]", marked("{% for m in messages %}{{ m.content }};{% endfor %}"
      .. "{{ ';next' if add_generation_prompt }}", {TALK[2]}))
    assert.equal("user:é?;assistant:[hm|in;]user:so;assistant:[ah|é .]", marked [[{% for m in messages[:-1] %}
      {{- m.role }}:{{ m.content }};{% endfor %}{{ messages[-1].role }}:{{ messages[-1].content }}.
      {{- 'assistant:' if add_generation_prompt }}]])
    support.fails(function() marked "{{ messages|join }}" end, "encode_chat: cannot tell which text")
  end)
end)
