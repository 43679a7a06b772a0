-- Text as characters, ready for batches.
local check = require "tide.check"
local text_file = require "tide.data.text_file"
local tide = require "tide"

---@class tide.Text
---@field alphabet string[] the character of id i is alphabet[i + 1]; they are in the order of their code points
---@field train tide.Tensor i32 ids
---@field validation tide.Tensor the ids that follow them
---@field package name string
---@field package ids table<string, integer>
local Text = {}
Text.__index = Text

local CHARACTER = "[^\128-\191][\128-\191]*"
local IDS_PER_TABLE = 2 ^ 20

local text_options = check.options "open_text"
local batch_options = check.options "Text:batch"

---Reads UTF-8 text, plain or gzipped, and holds out its end for validation.
---@param paths string|string[] a file, or several to join
---@param options? {validation: number?, device: tide.Device?} the share to hold out; by default 0.1
---@return tide.Text
local function open_text(paths, options)
  options = text_options("text", options)
  local share = check.number("text", "validation", options.validation or 0.1, 0, 1)
  if type(paths) ~= "table" then
    check.that(type(paths) == "string", "text", "path", "a file's name", paths)
    paths = {paths}
  end
  check.list("text", "paths", paths)
  local parts, ids = {}, {}
  for _, path in ipairs(paths) do
    text_file.each_block("text", path, function(block) parts[#parts + 1] = block end)
  end
  local text, name = table.concat(parts), #paths == 1 and paths[1] or ("the text of %d files"):format(#paths)
  if text == "" then
    check.fail("text: %s is empty", name)
  end
  for character in text:gmatch(CHARACTER) do
    ids[character] = true
  end
  local self = setmetatable({name = name, ids = ids, alphabet = check.sorted_keys(ids)}, Text)
  for i, character in ipairs(self.alphabet) do
    ids[character] = i - 1
  end
  local all = self:encode(text, options.device)
  local kept = math.floor(all:size(1) * (1 - share))
  self.train, self.validation = unpack(all:split {kept, all:size(1) - kept})
  return self
end

---The id of each character.
---@param text string
---@param device? tide.Device
---@return tide.Tensor # i32 [characters]
function Text:encode(text, device)
  check.that(type(text) == "string", "encode", "text", "a string", text)
  if text:find("^[\128-\191]") then -- CHARACTER would pass over these bytes
    check.fail("encode: text starts in the middle of a UTF-8 character")
  end
  local parts, ids, options = {}, {}, {dtype = "i32", device = device or self.train and self.train:device()}
  for character in text:gmatch(CHARACTER) do
    ids[#ids + 1] = self.ids[character] or check.fail("encode: %q is not in the alphabet of %s", character, self.name)
    if #ids == IDS_PER_TABLE then
      parts[#parts + 1], ids = tide.tensor(ids, options), {}
    end
  end
  parts[#parts + 1] = tide.tensor(ids, options)
  return tide.cat(parts)
end

---The characters that the ids stand for.
---@param ids tide.Tensor|integer[]
---@return string
function Text:decode(ids)
  check.that(type(ids) == "table" or tide.is_tensor(ids), "decode", "ids", "a tensor or a list", ids)
  local characters = {}
  for i, id in ipairs(type(ids) == "table" and ids or ids:flatten():totable()) do
    characters[i] = type(id) == "number" and self.alphabet[id + 1]
    check.that(characters[i], "decode", "an id", ("from 0 to %d"):format(#self.alphabet - 1), id)
  end
  return table.concat(characters)
end

---Draws windows at random. All the work is on the text's device, so it can be captured.
---@param part "train"|"validation"
---@param size integer windows
---@param length integer
---@param options? {generator: tide.Generator?, split: boolean?} with `split`, all ranks call it, and each gets an equal
---share of the windows: those that rank 0 draws, or those of `generator`, which must be the same on every rank
---@return tide.Tensor ids [size,length]
---@return tide.Tensor targets the id that follows each
function Text:batch(part, size, length, options)
  local ids = check.choice("batch", "part", part, {train = self.train, validation = self.validation})
  if ids:size(1) <= check.integer("batch", "length", length, 1) then
    check.fail("batch: %s is too short: its %s part has %d characters, and a context of %d needs %d",
      self.name, part, ids:size(1), length, length + 1)
  end
  options = batch_options("batch", options)
  local where, ranks = {device = ids:device(), generator = options.generator}, options.split and tide.dist.size() or 1
  local starts = tide.randint(0, ids:size(1) - length, {check.integer("batch", "size", size, 1), 1}, where)
  if ranks > 1 then
    check.that(size % ranks == 0, "batch", "size", ("a multiple of the %d ranks"):format(ranks), size)
    starts = options.generator and starts or tide.dist.broadcast(starts)
    starts = starts:narrow(1, tide.dist.rank() * size / ranks + 1, size / ranks)
  end
  local windows = ids[starts + tide.arange(length + 1, {device = ids:device()})]
  return windows:narrow(2, 1, length), windows:narrow(2, 2, length)
end

check.methods(Text, "a text")

return open_text
