local files = require "tide.files"
local fixture = require "spec.fixtures.tokenizer"
local support = require "spec.support"
local tide = require "tide"

describe("examples/tokenize.lua", function()
  local folder, tokenizer
  setup(function()
    folder = support.temporary_folder()
    tokenizer = tide.tokenizer.load(fixture.write(folder))
  end)

  local function run(text, flags)
    local command = "$TIDE examples/tokenize.lua '%s' '%s' --out '%s/out' %s"
    return support.shell(command:format(folder, support.temporary_file(text), folder, flags))
  end

  local function ids_in(name)
    local tokens = tide.data.tokens(folder .. "/out/" .. name)
    return tokens:read(1, tokens:count()):totable()
  end

  local function tokenized(text, flags)
    local output, status = run(text, "--validation 0 " .. flags)
    assert.equal(0, status, output)
    return ids_in "train.bin"
  end

  support.on_cpu("ends each document with the end token, whatever the line ends", function()
    local text = "in the\n  end\n \n\nhé\n"
    for mode, expected in pairs {file = text .. "|", paragraph = "in the\n  end|hé|", line = "in the|  end|hé|"} do
      expected = tokenizer:encode((expected:gsub("|", fixture.END)))
      assert.same(expected, tokenized(text, "--documents " .. mode))
      assert.same(expected, tokenized("\239\187\191" .. text:gsub("\n", "\r\n"), "--documents " .. mode))
    end
    assert.same({97, 10, fixture.END_ID, 98, fixture.END_ID},
      tokenized('{"text":"a\\n"}\n{"text":"b"}', "--documents jsonl"))
    assert.same({fixture.END_ID, fixture.END_ID}, tokenized(fixture.END, "--special"))
    assert.equal(#fixture.END + 1, #tokenized(fixture.END, ""))
  end)

  support.on_cpu("replaces links in its folder, and leaves what they lead to", function()
    local links = "cd %s; mkdir -p out; echo old >blob; ln -sf ../blob out/train.bin; ln -sf ../blob out/val.bin"
    support.shell(links:format(folder))
    assert.equal(0, select(2, run("abc", "--validation 0.5")))
    assert.same({{97, 98}, {99, fixture.END_ID}}, {ids_in "train.bin", ids_in "val.bin"})
    assert.equal("old\n", support.read_file(folder .. "/blob"))
  end)

  support.on_cpu("streams a long document to the ids of the whole", function()
    local text = ("x"):rep(2 ^ 16 - 1) .. "\r\n" .. ("€ in   the 😀\r\n"):rep(9000)
    local expected = tokenizer:encode(text:gsub("\r", "") .. fixture.END)
    assert.is_true(table.concat(expected, " ") == table.concat(tokenized(text, ""), " "))
  end)

  support.on_cpu("reads JSON lines as Python writes them, by the file's name, plain or gzipped", function()
    files.replace("spec", folder .. "/a.jsonl", '{"text": "a", "score": NaN, "id": 18446744073709551616}\r\n'
      .. '\239\187\191{"text": "x", "text": "b\\u0000\\ud83d"}\n\n')
    files.replace("spec", folder .. "/c.txt", "{}")
    local output, status = support.shell(("F='%s'; gzip -k $F/a.jsonl && $TIDE examples/tokenize.lua $F $F/a.jsonl "
      .. "$F/a.jsonl.gz $F/c.txt --out $F/out --validation 0"):format(folder))
    assert.equal(0, status, output)
    assert.equal((("a|b\0\u{FFFD}|"):rep(2) .. "{}|"):gsub("|", fixture.END), tokenizer:decode(ids_in "train.bin"))
  end)

  support.on_cpu("leaves no draft when it is killed, and removes those of others that were", function()
    -- The shell's own opening of the pipe returns only once the program is reading, with its draft open.
    local output = support.shell(([[F='%s'; mkdir $F/killed; mkfifo $F/pipe
      touch $F/killed/all.99999999.partial $F/killed/all.99999999.partial.99999999.partial
      $TIDE examples/tokenize.lua $F $F/pipe --out $F/killed &
      exec 3>$F/pipe; kill -9 $!; wait $! 2>/dev/null; echo $? left: $(ls -A $F/killed)]]):format(folder))
    assert.equal("137 left:\n", output)
  end)

  support.on_cpu("holds out the end, and keeps its files when a later run fails", function()
    assert.matches("val.bin: 2 tokens", (run("1234567", "--validation 0.25")))
    for _, case in ipairs {
      {"a\ncaf\233", "", "line 2 is not UTF-8"}, {"a\0b\0", "", "not UTF-8"}, {"", "", "no text"},
      {"a", "--validation 1", "below 1"},
      {'{"text":"a"}\n{"txt":"b"}', "--documents jsonl", ":2: it is not an object"},
    } do
      local output, status = run(case[1], case[2])
      assert.matches(case[3], output, 1, true)
      assert.equal(1, status)
    end
    assert.same({{49, 50, 51, 52, 53, 54}, {55, fixture.END_ID}}, {ids_in "train.bin", ids_in "val.bin"})
    assert.equal("train.bin\nval.bin\n", (support.shell(("ls '%s/out'"):format(folder))))
  end)
end)
