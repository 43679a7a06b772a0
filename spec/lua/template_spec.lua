local Template = require "tide.template"
local support = require "spec.support"
local tide = require "tide"

local DATA = tide.json.decode [[{
  "d": {"z": 1.0, "items": [], "a": {"é\n": null, "b": true}},
  "rows": [{"n": "b", "v": 2}, {"n": "A", "v": 2}, {"n": "c"}]
}]]

-- Each with the text that Jinja2 3.1.6 gives, as transformers sets it up.
local CASES = {
  {"a\n  {% if 1 %}\n b\n  {%+ endif +%}\n {#- c #}\n {{ 1 }}\n {{- 2 -}} \n 3\n", "a\n b\n   123"},
  {"a\r\n\t{# c #}\r\n{% raw %} {{ x }}\n  {% endraw %}\nb {% if 1 %} {% endif %}", "a\n {{ x }}\nb  "},
  {[=[{{ 'a' "b\t\u00e9\x41\101\q" }}{{ {'a': {'b': '}}'}}.a.b }}{{ [[1, 2]].0.1 }}]=], "ab\téAA\\q}}2"},
  {"{{ 1 + 2 * 3 ** 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 6 / 2 }} {{ 1 ~ 2 * 3 }} {{ true + 1 }} {{ -1|abs }}",
    "19 -4 2 3.0 16 2 1"},
  {[=[{{ [1.5e-7, 1e16, 100.0, 0.1 + 0.2, 1_000, (1,), (), none, "it's", '"\'\n\u200b'] }}]=],
    [=[[1.5e-07, 1e+16, 100.0, 0.30000000000000004, 1000, (1,), (), None, "it's", '"\'\n\u200b']]=]},
  {"{{ 1 < 2 < 2 }} {{ 1 == 1.0 == true }} {{ 'a' not in 'b' }} {{ not 1 in [1] }} {{ [1, 2] < [1, 3] }}",
    "False True True False True"},
  {"{{ 0 or '' or [] }} {{ 1 and false }} {{ 1 if 0 }}|{{ 1 if 0 else false if 1 else 3 }} {{ 2 * 'ab' }}",
    "[] False |False abab"},
  {"{{ 'héllo'[1] }} {{ 'héllo'[-4:3] }} {{ 'héllo'[::-2] }} {{ [1, 2, 3][5:-9:-1] }} {{ 'é'|length }}",
    "é él olh [3, 2, 1] 1"},
  {"{{ x }}{{ x is defined }} {{ x|length }} {{ x|d('y') }} {{ ''|default(1, true) }} {{ 1 in x }} {{ d.q == x }}",
    "False 0 y 1 False True"},
  {"{{ d }} {{ d['items'] }} {{ d.items is callable }} {{ d.get('q') }} {{ d.keys()|list }}",
    [=[{'z': 1.0, 'items': [], 'a': {'é\n': None, 'b': True}} [] True None ['z', 'items', 'a']]=]},
  {"{{ d|tojson }} {{ d|tojson(sort_keys=true, separators=(',', ':'), ensure_ascii=true) }}",
    [=[{"z": 1.0, "items": [], "a": {"é\n": null, "b": true}} {"a":{"b":true,"\u00e9\n":null},"items":[],"z":1.0}]=]},
  {[=[{{ d|tojson(indent=1) }}{{ '😀<\x01'|tojson(ensure_ascii=true) }}{{ {1: 2}|tojson }}]=],
    "{\n \"z\": 1.0,\n \"items\": [],\n \"a\": {\n  \"é\\n\": null,\n  \"b\": true\n }\n}"
      .. "\"\\ud83d\\ude00<\\u0001\"{\"1\": 2}"},
  {"{% for i in [0, 1]: %}{% if i: %}a{% else: %}b{% endif %}{% endfor %}", "ba"},
  {"{% set x = 1 %}{% for i in [1, 2] %}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}", "231"},
  {"{% set n = namespace(x=1) %}{% for i in range(3) %}{% set n.x = n.x + i %}{% endfor %}{{ n.x }}", "4"},
  {"{% for i in range(9, 0, -2) if i != 7 %}{{ loop.index }}{{ loop.previtem }}{{ loop.last }} {% endfor %}",
    "1False 29False 35False 43True "},
  {"{% for i in 'abcd' %}{% if i == 'b' %}{% continue %}{% elif i == 'd' %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "ac"},
  {"{% for k, (a, b) in {'k': 'xy'}.items() %}{{ k, b }}{% endfor %}{% for i in x %}{% else %}none{% endfor %}",
    "('k', 'y')none"},
  {"{% macro f(n, s='.' * n) %}{{ s }}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(s='!', n=2)|upper }}", "!2.10"},
  {"{{ dict({'a': 1}, b=2, **{'c': 3}) }} {{ range(*[1, 3])|list }}", "{'a': 1, 'b': 2, 'c': 3} [1, 2]"},
  {"{% set t | trim %} a{{ 1 }} {% endset %}{{ t }}{% filter upper %}éß{% endfilter %}", "a1ÉSS"},
  {"{{ rows|selectattr('v', 'equalto', 2)|map(attribute='n')|map('upper')|join('-') }}", "B-A"},
  {"{{ rows|rejectattr('v')|list }} {{ [0, 1, 2]|select('odd')|first }} {{ 1 if []|select else 0 }}",
    "[{'n': 'c'}] 1 1"},
  {"{{ rows|sort(attribute='n')|join(attribute='n') }} {{ ['a', 'A', 'b']|unique|list }} {{ d|dictsort|last }}",
    "Abc ['a', 'b'] ('z', 1.0)"},
  {"{{ [3, 1, 2]|max }} {{ [1, 2.5]|sum }} {{ '3.7'|int }} {{ 'x'|int(9) }} {{ '2'|float }} {{ 2.567|round(1) }}",
    "3 3.5 3 9 2.0 2.6"},
  {"{{ ' a  b c '.split() }} {{ ' é  b c '.rsplit(none, 1) }} {{ 'a,b,'.split(',') }} {{ 'a,b,c'.rsplit(',', 1) }}",
    "['a', 'b', 'c'] [' é  b', 'c'] ['a', 'b', ''] ['a,b', 'c']"},
  {[=[{{ '\u3000a\n'.strip() }} {{ 'éaé'.lstrip('é') }} {{ 'aaa'.replace('a', 'b', 2) }} {{ 'éab'.find('b') }}]=],
    "a aé bba 2"},
  {[=[{{ 'ab'.startswith(('x', 'a')) }} {{ 'ab'.endswith('xab') }} {{ "it's a-b"|title }} {{ "it's".title() }}]=],
    "True False It's A-B It'S"},
  {[=[{{ 'a\n\nb'|indent(2) }} {{ 'a\r\nb\n'.splitlines() }} {{ '%s=%d%%' % ('a', 1) }} ]=]
    .. "{{ '{}{x}{{'.format(1, x=2) }}",
    "a\n\n  b ['a', 'b'] a=1% 12{"},
  {"{{ '<' + '<'|safe + '&' }} {{ d is mapping, d is sequence, 1 is iterable, true is number, none is sameas none }}",
    "&lt;<&amp; (True, True, False, True, True)"},
}

local function render(source, variables)
  return (Template.parse("chat", source):render("chat", variables or DATA))
end

local function refuses(messages)
  for source, message in pairs(messages) do
    support.fails(function() render(source) end, "chat: the chat template", message)
  end
end

describe("a chat template", function()
  support.on_cpu("gives Jinja2's text", function()
    for _, case in ipairs(CASES) do
      assert.equal(case[2], render(case[1]), case[1])
    end
    assert.matches("^!%*t 2%d%d%d$", render "{{ strftime_now('!*t %Y') }}")
  end)

  support.on_cpu("says where and why it fails", function()
    refuses {
      ["\n\n{{ raise_exception('No ' ~ 1) }}"] = "line 3: No 1", ["{# \n #}{{ x.y }}"] = "line 2: x is undefined",
      ["{{ d.q + 1 }}"] = "the dict's q is undefined", ["{{ 'a' + 1 }}"] = "'+' cannot take an integer",
      ["{% if 1 %}"] = "expected 'endif'", ["{{ 1 "] = "a tag has no end", ["{{ 1|nope }}"] = "filter 'nope'",
      ["{% break %}"] = "outside a loop", ["{{ x|tojson }}"] = "x is undefined", ["{{ 1 / 0 }}"] = "by zero",
    }
  end)

  support.on_cpu("reaches no Lua or file, and changes no input", function()
    assert.equal("", render [[{{ os }}{{ _G }}{{ require }}{{ ''.rep }}{{ ''.__index }}{{ ''.__class__ }}{{ d.fields }}
      {{- range.call }}{{ rows.kind }}{{ rows['items'] }}{{ none.kind }}{{ d.z.number }}{{ x|default }}]])
    refuses {
      ["{% include '/etc/passwd' %}"] = "'include' is unexpected, or not supported",
      ["{% set d.z = 2 %}"] = "a dict is not a namespace", ["{% set range.call = 1 %}"] = "not a namespace",
      ["{{ rows.append(1) }}"] = "append is undefined", ["{{ d.update(z=2) }}"] = "update is undefined",
    }
    support.fails(function() render("", {f = {print}}) end, "chat: each value in f must be")
    local cycle = {}
    cycle.again = cycle
    support.fails(function() render("", {c = cycle}) end, "chat: c must be free of cycles")
  end)

  support.on_cpu("is stopped when it runs away", function()
    local function again(start, step, times)
      return ("{%% set n = namespace(x=%s) %%}{%% for i in range(%d) %%}{%% set n.x = %s %%}{%% endfor %%}"):format(
        start, times, step)
    end
    refuses {
      [again("0", "range(99999)", 99999)] = "takes too long",
      [again("0", "[n.x, 'a' * 30000000 ~ i]", 99)] = "too much memory",
      [again("'a'", "n.x ~ n.x", 99)] = "a text of more than", ["{{ 'a' * 2 ** 40 }}"] = "a text of more than",
      ["{{ [1] * 2 ** 40 }}"] = "a list of more than", ["{{ range(10 ** 9) }}"] = "at most 100000",
      ["{{ ('a' * 9999)|replace('a', 'b' * 9999) }}"] = "a text of more than", ["{{ 9 ** 9 ** 99 }}"] = "too large",
      ["{{ 'a' * 9000000 ~ 'b' in 'a' * 20000000 }}"] = "takes too long",
      ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"] = "nested too deeply",
      [again("0", "[n.x]", 9999) .. "{{ n.x|tojson }}"] = "nested too deeply",
      ["{{ " .. ("("):rep(9999) .. (")"):rep(9999) .. " }}"] = "nested too deeply",
      [("{% if 1 %}"):rep(9999)] = "nested too deeply",
      ["{{ 1" .. ("+1"):rep(9999) .. " }}"] = "nested too deeply", [(" "):rep(2 ^ 20 + 1)] = "at most 1048576 bytes",
    }
    assert.equal("1", render "{{ 1 }}")
  end)

  support.on_cpu("gives a text or an error in tide's words, however it is spoiled", function()
    local words = {"none", "x", "d", "rows", "true", "-1", "1.5", "''", "'é'", "[]", "(1, 'a')", "range", "%}", "|"}
    for _ = 1, 4000 * tonumber(os.getenv "TIDE_FUZZ_SCALE" or 1) do
      local source = support.pick(CASES)[1]:gsub(support.pick {"%b''", "%d+", "%b()", "%b[]", "%a+"}, function()
        return math.random(4) == 1 and support.pick(words) or nil
      end)
      local ok, result = pcall(render, source)
      assert(ok or result:find("chat: the chat template"), source .. ": " .. result)
    end
  end)
end)
