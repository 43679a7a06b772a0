local files = require "tide.files"
local fixture = require "spec.fixtures.tokenizer"
local json = require "tide.json"
local support = require "spec.support"
local tide = require "tide"
local util = require "tide.util"

local CONFIG, NEW = "tokenizer_config.json", fixture.SIZE

describe("the files beside a tokenizer", function()
  local folder, copy
  before_each(function()
    folder, copy = fixture.write(support.temporary_folder()), support.temporary_folder()
  end)

  local function load(contents)
    for name, value in pairs(contents) do
      files.replace_together("spec", folder, {[name] = type(value) == "table" and json.encode("spec", value) or value})
    end
    return tide.tokenizer.load(folder)
  end

  local function encodes(expected, text, contents)
    local tokenizer = load(contents)
    assert.same(expected, tokenizer:encode(text))
    tokenizer:save(copy)
    assert.same(expected, tide.tokenizer.load(copy):encode(text))
    return tokenizer
  end

  support.on_cpu("add the tokens of added_tokens_decoder, with its flags, at the next free ids", function()
    local tokenizer = encodes({NEW, NEW + 1, 257, fixture.END_ID, 97}, "<a> <b>he" .. fixture.END .. " a", {
      [CONFIG] = {added_tokens_decoder = {
        ["1000"] = {content = "<b>", lstrip = true}, ["999"] = {content = "<a>", special = true},
        ["257"] = {content = "he"}, ["263"] = {content = fixture.END, rstrip = true, special = true},
      }},
      ["added_tokens.json"] = {["> <"] = 264},
    })
    assert.same({NEW + 2, "<b>"}, {tokenizer.size, tokenizer:decode({NEW, NEW + 1}, {special = false})})
    support.fails(function() load {[CONFIG] = {added_tokens_decoder = {x = 1}}} end, CONFIG, "'x' is not a token")
    support.fails(function() load {[CONFIG] = {pad_token = "a\0"}} end, CONFIG, "has a zero byte")
  end)

  support.on_cpu("add those of added_tokens.json, and the special tokens that any config names", function()
    local text = "<a><b><eos><pad><more>"
    local tokenizer = encodes({NEW + 1, NEW, NEW + 2, NEW + 3, NEW + 4}, text, {
      ["added_tokens.json"] = {["<a>"] = NEW + 1, ["<b>"] = NEW}, [CONFIG] = {pad_token = "<pad>"},
      ["special_tokens_map.json"] = {eos_token = {content = "<eos>"}, additional_special_tokens = {"<more>", "<b>"}},
    })
    assert.same({{NEW + 2}, "<a>"}, {tokenizer.end_tokens, tokenizer:decode(tokenizer:encode(text), {special = false})})
    tide.tokenizer.load(fixture.write(support.temporary_folder())):save(copy)
    assert.equal(fixture.SIZE, tide.tokenizer.load(copy).size)
  end)

  support.on_cpu("set the prefix space and the splitting of special tokens, but not what goes round a text", function()
    encodes({258}, "the", {[CONFIG] = {add_prefix_space = true, add_eos_token = true, eos_token = fixture.END}})
    assert.is_true(json.read("spec", copy .. "/tokenizer.json").pre_tokenizer.add_prefix_space)
    encodes({116, 257}, "the", {[CONFIG] = {add_prefix_space = true, tokenizer_class = "TokenizersBackend"}})
    encodes({fixture.END:byte(1, -1)}, fixture.END, {[CONFIG] = {split_special_tokens = true}})
  end)

  support.on_cpu("may be vocab.json and merges.txt alone", function()
    encodes({258, 105, 110, fixture.END_ID}, " thein" .. fixture.END, {
      ["tokenizer.json"] = false, ["merges.txt"] = "#version: 0.2\r\nĠ t\r\nh e\r\nĠt he\r\n",
      ["vocab.json"] = util.merged(fixture.description().model.vocab, {[fixture.END] = fixture.END_ID}),
    })
  end)

  support.on_cpu("are saved with the templates, the padding token and a class that adds nothing", function()
    local templates = {["chat_template.jinja"] = "{{ a }}", ["additional_chat_templates/tool use.jinja"] = "{{ b }}"}
    load(templates)
    load {
      [CONFIG] = '{"model_max_length": 1000000000000000019884624838656}',
      ["config.json"] = {bos_token_id = fixture.END_ID, pad_token_id = 5},
    }:save(copy)
    for name, text in pairs(templates) do
      assert.equal(text, support.read_file(copy .. "/" .. name))
    end
    assert.equal('{"add_prefix_space":false,"bos_token":"<|endoftext|>","model_max_length":'
      .. '1000000000000000019884624838656,"tokenizer_class":"PreTrainedTokenizerFast"}\n',
      support.read_file(copy .. "/" .. CONFIG))
    assert.equal(5, json.read("spec", copy .. "/generation_config.json").pad_token_id)
    assert.is_false(files.exists(copy .. "/config.json"))
    load {[CONFIG] = {tokenizer_class = "GPT2Tokenizer"}}:save(copy)
    assert.equal("GPT2Tokenizer", json.read("spec", copy .. "/" .. CONFIG).tokenizer_class)
  end)
end)
