-- Gives each reader damaged copies of a good file. Run it in an empty folder:
--     tide files.lua SEED COUNT [PATTERN of paths]
package.path = arg[0]:gsub("spec/hardening/files.lua$", "?.lua;") .. package.path
local files = require "tide.files"
local fixture = require "spec.fixtures.tokenizer"
local harness = require "spec.hardening.harness"
local json = require "tide.json"
local junk = require "spec.hardening.junk"
local native = require "tide.native"
local tide = require "tide"

local seed, count, pattern = tonumber(arg[1]), tonumber(arg[2]), arg[3] or ""
local pick = junk.pick

local LITERALS = {
  "null", "true", "false", "0", "1", "2", "3", "-1", "0.5", "1e-320", "1e308", "65536", "16777215", "2147483647",
  "2147483648", "4294967297", "9007199254740993", "9223372036854775807", "-9223372036854775808", '""', '"x"', '"1"',
  '"%s%n"', '"\\u0000"', '"BOOL"', '"I64"', '"' .. ("w"):rep(9000) .. '"', "[]", "{}", "[null]", "[[]]", '{"a":1}',
  "[0,4611686018427387904]", "[0,9007199254740992,9007199254740992]", "[1,1,1,1,1,1,1,1,1]", '["a","b"]',
  "[" .. ("0,"):rep(9000) .. "0]", ("["):rep(100) .. ("]"):rep(100),
}
local BYTES = {"\0", "\255", "\128", '"', "\\", "{", "]", ",", "\n", "\r", "9", "-", "\255\255\255\127", "\0\0\0\128"}
local MARK = "the damaged value"

local function write(path, contents)
  local file = assert(io.open(path, "wb"))
  file:write(contents)
  file:close()
end

local function damage_bytes(text)
  local at = math.random(math.random(2) == 1 and math.min(#text, 16) or #text)
  local before, bytes = text:sub(1, at - 1), math.random(3) == 1 and string.char(math.random(0, 255)) or pick(BYTES)
  return pick {
    before, before .. bytes .. text:sub(at + #bytes), before .. bytes .. text:sub(at), before .. text:sub(at + 8),
    before .. text:sub(math.random(#text)),
  }
end

-- Replaces or removes one value. Each step down is a fair choice, so a large vocabulary does not take every trial.
local function damage_json(text)
  local root = {(native.json_decode(text))}
  local holder, key = root, 1
  while type(holder[key]) == "table" and next(holder[key]) and math.random(holder == root and 30 or 4) > 1 do
    holder = holder[key]
    key = pick(junk.keys(holder))
  end
  local value, literal = holder[key], pick(LITERALS)
  if type(value) == "string" and value:find("^{") and math.random(4) > 1 then -- JSON inside metadata
    literal = json.quote(damage_json(value))
  elseif type(value) == "string" and value ~= "" and math.random(3) == 1 then
    literal = json.quote(damage_bytes(value)) or literal
  end
  holder[key] = (type(key) == "number" or math.random(8) > 1) and MARK or nil
  return (json.encode("damage", root[1]):gsub('"' .. MARK .. '"', function() return literal end))
end

local function damage_lines(text)
  local first, rest = text:match("^([^\n]*)(.*)")
  return damage_json(first) .. rest
end

local function damage_header(contents)
  local length = contents:byte(1) + 256 * contents:byte(2)
  local header = damage_json(contents:sub(9, 8 + length))
  return string.char(#header % 256, math.floor(#header / 256), 0, 0, 0, 0, 0, 0) .. header .. contents:sub(9 + length)
end

local cases = {}

-- An error must have `named` in it, which by default is the path.
local function case(path, damage, read, named)
  cases[#cases + 1] = {path = path, damage = damage, read = read, named = named or path}
end

tide.default_device "cpu"
tide.save("tensors", {a = tide.ones {2, 3}, b = tide.ones {0}, c = tide.ones {2}:gt(0)}, {metadata = {key = "value"}})
case("tensors", damage_header, function()
  for _, x in pairs(tide.load "tensors") do
    tostring(x)
  end
end)

local ids = tide.arange(4):unsqueeze(1)
for folder, class in pairs {gpt = "GPT", llama = "Llama", hybrid = "Hybrid", shards = "Llama"} do
  local scaling = {kind = "llama3", factor = 2, original_context = 4, low_turns = 1, high_turns = 4}
  local config = {vocab = 8, context = 8, layers = 2, heads = 2, width = 8}
  config.rope_scaling = class == "Llama" and scaling or nil
  tide.models.save(tide.models[class](config), folder)
  local function read()
    tide.models.load(folder)
  end
  if folder == "shards" then
    local places = {}
    for name in pairs(tide.load "shards/model.safetensors") do
      places[name] = "1.safetensors"
    end
    os.rename("shards/model.safetensors", "shards/1.safetensors")
    write("shards/model.safetensors.index.json", json.encode("index", {weight_map = places}))
    write("shards/generation_config.json", '{"bos_token_id":1,"eos_token_id":[2,3]}')
    case("shards/model.safetensors.index.json", damage_json, read, folder)
    case("shards/generation_config.json", damage_json, read)
    case("shards/1.safetensors", damage_header, read, folder)
  else
    case(folder .. "/config.json", damage_json, function()
      local model = tide.models.load(folder)
      local ok, problem = pcall(model, ids) -- a short context, say, rightly refuses them
      assert(ok or not harness.is_raw(problem), problem)
    end, folder)
  end
end

local description = fixture.description()
description.pre_tokenizer = {type = "Sequence", pretokenizers = {
  {type = "Split", pattern = {Regex = "\\p{L}+|\\s+(?!\\S)"}, behavior = "Isolated"}, {type = "Digits"},
  description.pre_tokenizer,
}}
description.post_processor = {
  type = "TemplateProcessing", single = {{SpecialToken = {id = "s"}}, {Sequence = {id = "A"}}},
  special_tokens = {s = {ids = {fixture.END_ID}}},
}
fixture.write("bpe", description)
for _, name in ipairs {"bpe/tokenizer.json", "bpe/tokenizer_config.json"} do
  case(name, damage_json, function()
    local tokenizer = tide.tokenizer.load "bpe"
    tokenizer:decode(tokenizer:encode("in the 12 größer\0 x" .. fixture.END))
  end)
end

write("talk", json.encode("talk", {tools = {{name = "f"}}, messages = {
  {role = "user", content = {{text = "a"}}}, {from = "gpt", value = "b", weight = 0},
  {role = "assistant", tool_calls = {{["function"] = {arguments = "{}"}}}},
}}))
local talker = tide.tokenizer.load(fixture.write "talker")
case("talk", damage_json, function()
  local template = "{% for m in messages %}{{ m.role }}{{ m.content }}.{% endfor %}"
    .. "{% if add_generation_prompt %}assistant{% endif %}"
  tide.data.conversations("talk", talker, {chat_template = template})
end)

tide.lora.save(tide.lora.add(tide.nn.MLP {width = 2}, {rank = 2}), "adapter")
for name, damage in pairs {["adapter_config.json"] = damage_json, ["adapter_model.safetensors"] = damage_header} do
  case("adapter/" .. name, damage, function()
    tide.lora.load(tide.nn.MLP {width = 2}, "adapter")(tide.ones {2})
  end, "adapter")
end

tide.data.write_tokens("u16", tide.arange(600) % 8)
tide.data.write_tokens("u32", tide.arange(600) % 8, {dtype = "u32"})
write("npy", require("tide.data.npy").header("i64", 9, 128) .. ("\5\0\0\0\0\0\0\0"):rep(9))
for _, path in ipairs {"u16", "u32", "npy"} do
  case(path, damage_bytes, function()
    local tokens = tide.data.tokens(path)
    tokens:read(1, tokens:count())
    tide.data.loader(tokens, {batch = 2, length = 4, separator = 0}):next()
  end)
end

local model = tide.models.GPT {vocab = 8, context = 4, layers = 1, heads = 1, width = 2}
tide.data.write_tokens("ids", tide.arange(99) % 8)
local loader = tide.data.loader(tide.data.tokens "ids", {batch = 2, length = 4})
local parts = {model = model, optimizer = tide.optim.SGD(model:parameters()), loader = loader}
local run = {model = model, optimizer = parts.optimizer, loader = loader, steps = 2, out = "run", quiet = true}
run.log_every = 1
tide.train.run(run)
case("run/checkpoint.safetensors", damage_header, function()
  tide.train.load("run/checkpoint.safetensors", parts)
  loader:next()
  tide.rand {1}
end)
write("metrics", files.read_text("metrics", "run/metrics.jsonl"))
case("metrics", damage_lines, function()
  local ok, figure = pcall(tide.plot, "metrics")
  assert(ok and tostring(figure) or figure:find("plot: "), figure)
  tide.train.metrics("metrics", 1)
end)

local sweep = tide.bench.sweep {
  grid = {n = {1, 2}}, contenders = {a = function() return os.time end}, samples = 1, batch = 1e-6,
}
sweep:save_json "sweep"
case("sweep", damage_json, function()
  local saved = tide.bench.load "sweep"
  tostring(saved)
  tostring(saved.results[1])
  saved:save_csv "copy"
  sweep:compare(saved)
  local ok, figure = pcall(tide.plot, saved)
  assert(ok and tostring(figure) or figure:find("plot: "), figure)
end)

write("text", ("größer 世界\r\n"):rep(9))
case("text", damage_bytes, function()
  local text = tide.data.text "text"
  text:decode(text.train)
end)

table.sort(cases, function(a, b)
  return a.path < b.path
end)
harness.limit_memory()
for i, each in ipairs(cases) do
  local file = assert(io.open(each.path, "rb"))
  local good = file:read "*a"
  file:close()
  each.read()
  math.randomseed(seed * 100 + i)
  for trial = 1, each.path:find(pattern) and count or 0 do
    local damaged, place = (trial % 4 == 0 and damage_bytes or each.damage)(good), each.path .. " " .. trial
    write(each.path, damaged)
    local ok, message = harness.try(place, each.read)
    if not ok and (harness.is_raw(message) or not message:find(each.named, 1, true)) then
      local same = 0
      while same < #good and good:byte(same + 9) == damaged:byte(same + 9) do
        same = same + 1
      end
      harness.fault(("%s, at %q"):format(place, damaged:sub(math.max(same - 30, 1), same + 60)), message)
    end
  end
  write(each.path, good)
end
harness.finish()
