local files = require "tide.files"
local fixture = require "spec.fixtures.tokenizer"
local json = require "tide.json"
local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"

local LLAMA3_PATTERN = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*]]
  .. [[|\s*[\r\n]+|\s+(?!\S)|\s+]]
local REPLACEMENT = "\u{FFFD}"

local function split_by(pattern)
  local split = {type = "Split", pattern = {Regex = pattern}, behavior = "Isolated", invert = false}
  return {type = "Sequence", pretokenizers = {split, {type = "ByteLevel", use_regex = false}}}
end

local function as_llama3(file)
  file.pre_tokenizer, file.model.ignore_merges = split_by(LLAMA3_PATTERN), true
  table.insert(file.added_tokens, {id = 900, content = "<s>", special = true})
  local template = {
    type = "TemplateProcessing", single = {{SpecialToken = {id = "<s>"}}, {Sequence = {id = "A"}}},
    special_tokens = {["<s>"] = {ids = {900}}},
  }
  file.post_processor = {type = "Sequence", processors = {{type = "ByteLevel"}, template}}
end

-- Merges the leftmost pair of the lowest rank, until there is none.
local function plain_bpe(word, merges)
  local parts = {}
  for byte in word:gmatch(".") do
    parts[#parts + 1] = byte
  end
  local function merge_once()
    for _, pair in ipairs(merges) do
      for i = 1, #parts - 1 do
        if parts[i] == pair[1] and parts[i + 1] == pair[2] then
          parts[i] = parts[i] .. table.remove(parts, i + 1)
          return true
        end
      end
    end
  end
  repeat until not merge_once()
  return parts
end

local function pieces(tokenizer, text, options)
  local found = {}
  for i, id in ipairs(tokenizer:encode(text, options)) do
    found[i] = tokenizer:decode {id}
  end
  return found
end

describe("tokenizer", function()
  local folder
  before_each(function()
    folder = support.temporary_folder()
  end)

  local function load(change, merges)
    local file = fixture.description(merges)
    if change then
      change(file)
    end
    return tide.tokenizer.load(fixture.write(folder, file))
  end

  -- With every run of the text's bytes as a token that needs no merges, the tokens are the words.
  local function splits(words, change)
    local text, id = table.concat(words), 1000
    assert.same(words, pieces(load(function(file)
      for first = 1, #text do
        for last = first + 1, #text do
          file.model.vocab[fixture.spell(text:sub(first, last))], id = id, id + 1
        end
      end
      file.model.ignore_merges = true
      return change and change(file)
    end), text, {start = false}))
  end

  support.on_cpu("merges as the plain algorithm does, from pairs or strings", function()
    for round = 1, 12 do
      local tokens, merges, seen = {"a", "b", "c"}, {}, {}
      while #merges < 20 do
        local left, right = tokens[math.random(math.min(#tokens, 9))], support.pick(tokens)
        if not seen[left .. " " .. right] then
          seen[left .. " " .. right], merges[#merges + 1], tokens[#tokens + 1] = true, {left, right}, left .. right
        end
      end
      local tokenizer = load(function(file)
        for i, pair in ipairs(round % 2 == 0 and merges or {}) do
          file.model.merges[i] = table.concat(pair, " ")
        end
      end, merges)
      for _ = 1, 20 do
        local word = ("."):rep(math.random(12)):gsub(".", function() return support.pick(tokens) end)
        assert.same(plain_bpe(word, merges), pieces(tokenizer, word))
      end
    end
  end)

  support.on_cpu("splits words as GPT-2, SmolLM2 and Llama 3 do", function()
    splits {"I", "'ll", "  ", " café", " 1234", "!?", "\n", "\n", "日本\u{31350}", " \u{180E}\0", "  "}
    splits({"a", " ", "1", "٣", "\u{11F50}", "\u{11DE0}", "!", " b"}, function(file)
      local steps = {{type = "Digits", individual_digits = true}, file.pre_tokenizer}
      file.pre_tokenizer = {type = "Sequence", pretokenizers = steps}
    end)
    splits({"I", "'LL", "(go", " ", "123", "4", ".\n\n", " \r\n", " ", " x"}, as_llama3)
    splits({"a", "b", ",,", "é"}, function(file) file.pre_tokenizer = split_by ",*" end)
    splits({"a", "+\u{1FAE8}\u{31EF}", "!\u{11F43}\u{1B7F}", "b"}, function(file) -- new in Unicode 15 and 16
      file.pre_tokenizer = split_by [[\p{S}+|\p{P}+]]
    end)
  end)

  support.on_cpu("adds the start token and a prefix space where the file asks", function()
    local llama = load(as_llama3)
    assert.same({{900, 97}, {97}, {900}}, {llama:encode "a", llama:encode("a", {start = false}), llama:encode ""})
    assert.same({900, 901}, {llama.start_token, llama.size})
    local spaced = load(function(file) file.pre_tokenizer.add_prefix_space = true end)
    assert.same({" the", fixture.END, " a", fixture.END, " a"}, pieces(spaced, (("the|a| a"):gsub("|", fixture.END))))
    assert.same({}, spaced:encode "")
  end)

  support.on_cpu("cuts out added tokens by their flags", function()
    local tokenizer = load(function(file)
      for i, token in ipairs {
        {content = "<l>", lstrip = true}, {content = "<r>", rstrip = true}, {content = "<r>>"},
        {content = "ox", single_word = true}, {content = "x<l", normalized = true}, {content = "é é"},
      } do
        token.id, file.added_tokens[i + 1] = 300 + i, token
      end
    end)
    for text, expected in pairs {
      ["a \u{3000}<l> b"] = "a|<l>| |b", ["a <r> \nb"] = "a| |<r>|b", ["<r>><r"] = "<r>>|<|r",
      ["x<l>x<l"] = "x|<l>|x<l", ["ox,box,ox_,ox"] = "ox|,|b|o|x|,|o|x|_|,|ox", ["é é"] = "é é",
    } do
      assert.equal(expected, table.concat(pieces(tokenizer, text), "|"))
    end
    assert.equal(#fixture.END + 1, #tokenizer:encode(fixture.END .. "<l>", {special = false}))
    assert.equal("<l>", tokenizer:decode({fixture.END_ID, 301}, {special = false}))
    assert.same({301, 258}, {tokenizer:id "<l>", tokenizer:id "Ġthe", tokenizer:id "a\0", tokenizer:id "none"})
  end)

  support.on_both("decodes lists, tensors and streams, with U+FFFD for broken characters", function()
    local tokenizer, text = load(), "\0 the é€😀\127\u{AD}" .. fixture.END
    assert.equal(text, tokenizer:decode(tide.tensor(tokenizer:encode(text), {dtype = "i32"})))
    local stream, given = tokenizer:stream(), {}
    local ids = {97, 0xE2, 0x82, 0xAC, 0xE2, 0x82, 98, 0xED, 0xA0, 0xF0, 0x9F}
    for i = 1, #ids + 1 do
      given[i] = stream(ids[i])
    end
    assert.same({"a", "", "", "€", "", "", REPLACEMENT .. "b", "", REPLACEMENT:rep(2), "", "", REPLACEMENT}, given)
    assert.equal(table.concat(given), tokenizer:decode(ids))
    for _, bad in ipairs {"a\255", "a\226\130", "a\237\160\128", "a\192\128", "a\244\144\128\128"} do
      support.fails(function() tokenizer:encode(bad) end, "encode: text is not UTF-8 at byte 2")
    end
    support.fails(function() stream(-1) end, "stream: an id must be")
    support.fails(function() tokenizer:encode("a", {strat = false}) end, "did you mean 'start'")
  end)

  support.on_cpu("gives no text for an id with no token", function()
    local tokenizer = load(as_llama3)
    assert.equal("ab€", tokenizer:decode {97, 299, 98, 0xE2, 901, 0x82, 2 ^ 40, 0xAC})
    local stream = tokenizer:stream()
    assert.same({"a", "", "", "", "é"}, {stream(97), stream(299), stream(0xC3), stream(901), stream(0xA9)})
    support.fails(function() tokenizer:decode {0.5} end, "decode: an id must be", "got 0.5")
  end)

  support.on_cpu("ignores padding and truncation, and adds the tokens that end a template", function()
    local tokenizer = load(function(file)
      as_llama3(file)
      local template = file.post_processor.processors[2]
      template.single[3], template.special_tokens.e = {SpecialToken = {id = "e"}}, {ids = {7, 8}}
      file.truncation, file.padding = {max_length = 2}, {strategy = {Fixed = 9}, pad_id = 0}
      file.normalizer = {type = "Sequence", normalizers = json.array {}}
    end)
    assert.same({900, 97, 98, 99, 7, 8}, tokenizer:encode "abc")
    assert.same({{97}, {900, 97}, {97, 7, 8}}, {tokenizer:encode("a", {start = false}),
      tokenizer:encode("a", {finish = false}), tokenizer:encode("a", {start = false, finish = true})})
    local roberta = {type = "RobertaProcessing", cls = {"x", 120}, sep = {"y", 121}}
    assert.same({120, 97, 121}, load(function(file) file.post_processor = roberta end):encode "a")
  end)

  -- Changes that make a cut hard to place.
  local VARIANTS = {
    function() end, as_llama3, function(file) file.pre_tokenizer.add_prefix_space = true end,
    function(file) file.pre_tokenizer = split_by [[a+(?= *1)|,*|\s+$]] end,
    function(file) file.pre_tokenizer = split_by "[ho][^1]*1|." end,
    function(file)
      file.pre_tokenizer.add_prefix_space = true
      file.pre_tokenizer = {type = "Sequence", pretokenizers = {{type = "Digits"}, file.pre_tokenizer}}
    end,
  }

  support.on_cpu("gives the ids of the whole, at whichever byte a text is cut", function()
    local units = {"a", "he", " ", "  ", "\n", "1", "'", "ll", ",", "я", "。", "<l>", "<r>", "ox", "<", fixture.END}
    for _, change in ipairs(VARIANTS) do
      local tables = load(function(file)
        for i, token in ipairs {
          {content = "<l>", lstrip = true}, {content = "<r>", rstrip = true}, {content = "ox", single_word = true},
          {content = "a<", normalized = true}, {content = "text"},
        } do
          token.id, file.added_tokens[i + 1] = 300 + i, token
        end
        change(file)
      end).tables
      local encoded_early = 0
      for round = 1, 25 do
        local text, special = ("."):rep(40):gsub(".", function() return support.pick(units) end), round % 2 == 0
        local whole = table.concat(native.encode_text(tables, text, special):totable(), " ")
        for cut = 1, #text do
          local first, bytes, prefixed = native.encode_text(tables, text:sub(1, cut), special, true)
          local rest = native.encode_text(tables, text:sub(bytes + 1), special, false, bytes, prefixed)
          if whole ~= table.concat(tide.cat {first, rest}:totable(), " ") then
            error(("%q differs when cut after %d bytes"):format(text, cut))
          end
          encoded_early = encoded_early + (bytes > 0 and 1 or 0)
        end
      end
      assert.is_true(encoded_early > 500)
    end
  end)

  support.on_cpu("encodes a text in parts as it comes, in any script", function()
    local function in_parts(tokenizer, text)
      local encode, ids, last = tokenizer:encoder(), {}, nil
      for first = 1, #text + 9999, 9999 do
        last = encode(first <= #text and text:sub(first, first + 9998) or nil)
        ids[#ids + 1] = last[1] and table.concat(last, " ")
      end
      assert.is_true(table.concat(tokenizer:encode(text), " ") == table.concat(ids, " "))
      return #last
    end
    for i, sentence in ipairs {"世界你好。", "Привет, мир! ", "สวัสดีครับ"} do
      assert.is_true(in_parts(load(VARIANTS[i]), sentence:rep(150000 / #sentence)) < 20000)
    end
    in_parts(load(function(file) file.pre_tokenizer = split_by [[(?<=e)h|^.|,]] end), ("he,"):rep(30000))
    local encode = load():encoder()
    encode(("a "):rep(40000))
    encode "\255"
    support.fails(encode, "not UTF-8 at byte 80001")
    assert.same({{}, {97}}, {encode "a", encode()})
  end)

  support.on_cpu("encodes long runs, and gives up on a pattern that would never end", function()
    for _, tokenizer in ipairs {load(), load(as_llama3)} do
      assert.equal(2 ^ 17, #tokenizer:encode((" "):rep(2 ^ 18), {start = false}))
      assert.equal(2 ^ 17, #tokenizer:encode(("he"):rep(2 ^ 17), {start = false}))
    end
    local slow = load(function(file) file.pre_tokenizer = split_by [[(?:a|aa)+\d]] end)
    support.fails(function() slow:encode(("a"):rep(80)) end, "pattern cannot split the text")
  end)

  support.on_cpu("finds its end tokens in the configs, and saves them", function()
    assert.same({fixture.END_ID}, load().end_tokens)
    files.replace("spec", folder .. "/config.json", '\239\187\191{"bos_token_id": 1,\r\n"eos_token_id": [5, 7]}')
    tide.tokenizer.load(folder .. "/tokenizer.json"):save(folder .. "/a/b")
    local saved = tide.tokenizer.load(folder .. "/a/b/")
    assert.same({1, {5, 7}, {258}}, {saved.start_token, saved.end_tokens, saved:encode " the"})
    files.replace("spec", folder .. "/generation_config.json", '{"eos_token_id": 9}')
    assert.same({9}, load().end_tokens)
    files.replace("spec", folder .. "/generation_config.json", ('{"eos_token_id": %d}'):format(fixture.END_ID))
    files.replace("spec", folder .. "/tokenizer_config.json", "{}")
    tide.tokenizer.load(folder):save(folder .. "/c")
    assert.matches('"eos_token":"<', support.read_file(folder .. "/c/tokenizer_config.json"), 1, true)
  end)

  support.on_cpu("refuses by name what it cannot follow", function()
    for message, change in pairs {
      ["normalizer is 'Nmt'"] = function(file) file.normalizer = {type = "Nmt"} end,
      ["model is 'Unigram'"] = function(file) file.model = {type = "Unigram", vocab = {{"a", 0}}} end,
      ["model.byte_fallback is"] = function(file) file.model.byte_fallback = true end,
      ["model.dropout is 0.1"] = function(file) file.model.dropout = 0.1 end,
      ["model.unk_token"] = function(file) file.model.unk_token, file.model.vocab.z = "a", nil end,
      ["pre_tokenizer is 'Metaspace'"] = function(file) file.pre_tokenizer.type = "Metaspace" end,
      ["no ByteLevel step"] = function(file) file.pre_tokenizer = {type = "Digits"} end,
      ["uses '\\h'"] = function(file) file.pre_tokenizer = split_by [[\h+]] end,
      ["uses '3}+'"] = function(file) file.pre_tokenizer = split_by [[\d{1,3}+]] end,
      ["missing closing"] = function(file) file.pre_tokenizer = split_by "(a" end,
      ["decoder is missing"] = function(file) file.decoder = json.null end,
      ["post_processor is 'BertProcessing'"] = function(file) file.post_processor = {type = "BertProcessing"} end,
      ["both have the id 97"] = function(file) file.model.vocab.aa = 97 end,
      ["the id of 'aa'"] = function(file) file.model.vocab.aa = 2 ^ 40 end,
      ["merge 1 needs 'ab'"] = function(file) file.model.merges[1] = "a b" end,
      ["merge 2 is not a pair"] = function(file) file.model.merges[2] = {"a"} end,
      ["another id"] = function(file) file.added_tokens[1].content = "a" end,
    } do
      support.fails(function() load(change) end, "tokenizer.load: cannot read " .. folder .. "/tokenizer.json", message)
    end
    support.fails(function() tide.tokenizer.load(support.temporary_file '{"model": {') end, "it is not JSON")
    support.fails(function() tide.tokenizer.load "spec" end, "spec/tokenizer.json", "No such file")
  end)

  support.on_cpu("loads or refuses a file with any value anywhere", function()
    local junk = {-1, 0.5, 97, 2 ^ 31, "", "a", "a b", "é ", true, json.null, {}, json.array {}, {"a", "b"}, {{}}}
    local file, places, loaded = fixture.description(), {}, 0
    as_llama3(file)
    local function collect(holder)
      for key, value in pairs(holder) do
        if holder ~= file.model.vocab or key == "t" then
          places[#places + 1] = {holder, key, value}
        end
        if type(value) == "table" then
          collect(value)
        end
      end
    end
    collect(file)
    local path = support.temporary_file()
    for _, place in ipairs(places) do
      for _, value in ipairs(junk) do
        place[1][place[2]] = value
        local output = assert(io.open(path, "wb"))
        output:write(json.encode("spec", file))
        output:close()
        local ok, result = pcall(tide.tokenizer.load, path)
        if ok then
          loaded = loaded + 1
          assert.matches("12", result:decode(result:encode("in the é 12<s>" .. fixture.END)))
        else
          assert.matches("tokenizer.load: cannot read", result, 1, true)
        end
      end
      place[1][place[2]] = place[3]
    end
    assert.is_true(loaded > 0)
  end)
end)
