-- Normalizers, and vocabularies of characters.
local fixture = require "spec.fixtures.tokenizer"
local json = require "tide.json"
local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"

local SPACE_TO_MARK = {type = "Replace", pattern = {String = " "}, content = "▁"}
local MARK_TO_SPACE = {type = "Replace", pattern = {String = "▁"}, content = " "}
local REPLACEMENT = "\u{FFFD}"

-- Byte b has the id b. It has no normalizer or pre-tokenizer yet.
local function of_characters()
  local vocab, merges = {}, {{"▁", "▁"}, {"a", "b"}, {"▁", "ab"}, {"b", "▁"}, {"é", "\0"}}
  for byte = 0, 255 do
    vocab[("<0x%02X>"):format(byte)] = byte
  end
  for i, token in ipairs {"<unk>", "▁", "a", "b", "é", "\0", "▁▁", "ab", "▁ab", "b▁", "é\0"} do
    vocab[token] = 255 + i
  end
  return {
    model = {type = "BPE", vocab = vocab, merges = merges, byte_fallback = true, unk_token = "<unk>", fuse_unk = true},
    added_tokens = {{id = 300, content = "<s>", special = true}, {id = 301, content = "<n>", normalized = true}},
    decoder = {type = "Sequence", decoders = {
      MARK_TO_SPACE, {type = "ByteFallback"}, {type = "Fuse"}, {type = "Strip", content = " ", start = 1, stop = 0},
    }},
  }
end

local function with_metaspace(scheme, split)
  local file = of_characters()
  file.pre_tokenizer = {type = "Metaspace", replacement = "▁", prepend_scheme = scheme, split = split}
  return file
end

local function as_llama2()
  local file = of_characters()
  file.normalizer = {type = "Sequence", normalizers = {{type = "Prepend", prepend = "▁"}, SPACE_TO_MARK}}
  return file
end

local function as_gemma()
  local file = of_characters()
  file.normalizer, file.decoder.decoders[4] = SPACE_TO_MARK, nil
  file.pre_tokenizer = {type = "Split", pattern = {String = " "}, behavior = "MergedWithPrevious", invert = false}
  return file
end

local function normalized(form)
  local file = fixture.description()
  file.normalizer, file.added_tokens[2] = {type = form}, {id = 300, content = "<e\u{301}", normalized = true}
  return file
end

local function load(file)
  return tide.tokenizer.load(support.temporary_file(json.encode("spec", file)))
end

local function tokens(file, text)
  local names, found = {[300] = "<s>", [301] = "<n>"}, {}
  for name, id in pairs(file.model.vocab) do
    names[id] = name
  end
  for i, id in ipairs(load(file):encode(text)) do
    found[i] = names[id]
  end
  return table.concat(found, "|")
end

describe("a tokenizer's steps", function()
  support.on_cpu("give Unicode's normal forms, as Hugging Face knows them", function()
    local unchanged = "\u{AC00}\u{11A7} a\u{1DF6}\u{323}" -- a lone jamo, and a mark from Unicode 10
    local text = "e\u{301} \u{212B} q\u{307}\u{323} \u{1100}\u{1161}\u{11A8} \u{FB01} \u{958} \u{FF76}\u{FF9E}"
    for form, expected in pairs {
      NFC = "\u{E9} \u{C5} q\u{323}\u{307} \u{AC01} \u{FB01} \u{915}\u{93C} \u{FF76}\u{FF9E}",
      NFKC = "\u{E9} \u{C5} q\u{323}\u{307} \u{AC01} fi \u{915}\u{93C} \u{30AC}",
      NFD = "e\u{301} A\u{30A} q\u{323}\u{307} \u{1100}\u{1161}\u{11A8} \u{FB01} \u{915}\u{93C} \u{FF76}\u{FF9E}",
      NFKD = "e\u{301} A\u{30A} q\u{323}\u{307} \u{1100}\u{1161}\u{11A8} fi \u{915}\u{93C} \u{30AB}\u{3099}",
    } do
      local tokenizer = load(normalized(form))
      assert.equal(expected, tokenizer:decode(tokenizer:encode(text)))
      assert.same({300, 300}, tokenizer:encode "<\u{E9}<e\u{301}")
    end
    local nfc = load(normalized "NFC")
    assert.equal(unchanged, nfc:decode(nfc:encode(unchanged)))
    assert.is_true("q" .. ("\u{323}"):rep(9999) .. ("\u{307}"):rep(9999)
      == nfc:decode(nfc:encode("q" .. ("\u{307}\u{323}"):rep(9999))))
  end)

  support.on_cpu("mark spaces as Llama 2, Mistral and Gemma do", function()
    local text = "ab  b a<s>ab<n> <n>"
    assert.equal("▁ab|▁▁|b▁|a|<s>|▁ab|<0x3C>|<0x6E>|<0x3E>|<n>", tokens(as_llama2(), text))
    assert.equal("ab|▁▁|b▁|a|<s>|ab|<n>|▁|<n>", tokens(as_gemma(), text))
    assert.equal("▁ab|▁▁|b▁|a|<s>|ab|<n>|▁|<n>", tokens(with_metaspace("first", false), text))
    assert.equal("▁ab|▁|▁|b|▁|a|<s>|▁ab|<n>|▁|<n>", tokens(with_metaspace("always", true), text))
    assert.equal("<s>|ab", tokens(with_metaspace("first", false), "<s>ab"))
    local split = of_characters()
    split.pre_tokenizer = {type = "Split", pattern = {String = "▁"}, behavior = "MergedWithPrevious"}
    assert.equal("b▁|▁|ab", tokens(split, "b▁▁ab"))
    split.pre_tokenizer = {type = "Split", pattern = {Regex = "a|b"}, behavior = "Removed", invert = true}
    assert.equal("a|b|a", tokens(split, "ab é a"))
  end)

  support.on_cpu("fall back on bytes, and then on the unknown token", function()
    local file = as_gemma()
    assert.equal("é\0|<0xE2>|<0x82>|<0xAC>|a", tokens(file, "é\0€a"))
    file.model.vocab["<0x82>"] = nil
    assert.equal("a|<unk>|b|<0x78>|<unk>", tokens(file, "a€€bx€"))
    file.model.byte_fallback, file.model.fuse_unk = false, false
    assert.equal("<unk>|<unk>|a", tokens(file, "€xa"))
    file.model.unk_token = nil
    assert.equal("ab", tokens(file, "a€b"))
  end)

  support.on_cpu("decode alike whole and as a stream", function()
    local tokenizer = load(as_llama2())
    for _, text in ipairs {"ab é\0 €😀\n", "  a", ""} do
      assert.equal(text, tokenizer:decode(tokenizer:encode(text)))
    end
    local stream, ids, given = tokenizer:stream {special = false}, {300, 264, 264, 0xC3, 300, 0xA9, 258, 65, 0xC3}, {}
    for i = 1, #ids + 1 do
      given[i] = stream(ids[i])
    end
    assert.same({"", "ab", " ab", "", "", "", "éa", "", "", REPLACEMENT:rep(2)}, given)
    assert.equal(table.concat(given), tokenizer:decode(ids, {special = false}))
    assert.same({" ab", "a <n>"}, {load(as_gemma()):decode {264}, tokenizer:decode {258, 301}})
    local file = of_characters()
    file.decoder = {type = "Metaspace", replacement = "▁"}
    assert.equal(" ab<0x41>", load(file):decode {262, 264, 65})
    file.decoder = {type = "Sequence", decoders = {{type = "ByteFallback"}, file.decoder}}
    assert.same({"A ab ", "abA"}, {load(file):decode {65, 264, 0xE2, 0x96, 0x81}, load(file):decode {264, 65}})
  end)

  support.on_cpu("give the ids of the whole, at whichever byte a text is cut", function()
    local units = {"a", "b", "ab", " ", "  ", "e", "\u{301}", "\u{323}", "\u{1100}", "\u{1161}", "ﬁ", "<s>", "<n>", "<"}
    for _, file in ipairs {
      as_llama2(), as_gemma(), with_metaspace("first", false), with_metaspace("always", true), normalized "NFKC",
    } do
      local tables, encoded_early = load(file).tables, 0
      for _ = 1, 20 do
        local text = ("."):rep(50):gsub(".", function() return support.pick(units) end)
        local whole = table.concat(native.encode_text(tables, text, true):totable(), " ")
        for cut = 1, #text do
          local first, bytes, steps = native.encode_text(tables, text:sub(1, cut), true, true)
          local rest = native.encode_text(tables, text:sub(bytes + 1), true, false, bytes, steps)
          if whole ~= table.concat(tide.cat {first, rest}:totable(), " ") then
            error(("%q differs when cut after %d bytes"):format(text, cut))
          end
          encoded_early = encoded_early + (bytes > 0 and 1 or 0)
        end
      end
      assert.is_true(encoded_early > 500)
    end
  end)

  support.on_cpu("are refused by name if they are not supported", function()
    local doubling = {type = "Replace", pattern = {String = "a"}, content = ("a"):rep(64)}
    for message, change in pairs {
      ["normalizer.pattern.Regex"] = function(file) file.normalizer = {type = "Replace", pattern = {Regex = "a"},
        content = ""} end,
      ["behavior is 'Contiguous'"] = function(file) file.pre_tokenizer.behavior = "Contiguous" end,
      ["has Replace after Fuse"] = function(file) file.decoder.decoders[4] = MARK_TO_SPACE end,
      ["pre_tokenizer is 'ByteLevel'"] = function(file) file.pre_tokenizer = {type = "ByteLevel"} end,
      ["more than 64 bytes"] = function(file) file.normalizer = {type = "Prepend", prepend = ("a"):rep(65)} end,
      ["too long"] = function(file) file.normalizer = {type = "Sequence", normalizers = {doubling, doubling}} end,
    } do
      local file = as_gemma()
      change(file)
      support.fails(function() load(file):encode "aa" end, message)
    end
  end)
end)
