-- MXFP4, in which gpt-oss stores its experts: 4-bit floats, two to a byte, and a power of two for each 32 of them.
local check = require "tide.check"
local files = require "tide.files"
local native = require "tide.native"
local shards = require "tide.formats.shards"
local tide = require "tide"

local mxfp4 = {}

local VALUES = {[0] = 0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6}

---Puts one entry, [experts,in,out], in place of each pair of NAME_blocks [experts,out,in/32,16] and NAME_scales.
---@param entries table<string, table> from `shards.list`
function mxfp4.join(entries)
  for _, name in ipairs(check.sorted_keys(entries)) do
    local short = name:match("^(.*)_blocks$")
    local blocks, scales = entries[name], short and entries[short .. "_scales"]
    if scales and not entries[short] then
      local shape = blocks.shape
      local fits = blocks.dtype == "u8" and scales.dtype == "u8" and #shape == 4 and shape[4] == 16
        and check.shape_text(scales.shape) == check.shape_text {unpack(shape, 1, 3)}
      if not fits then
        files.refuser("models.load", blocks.path)("%s and its scales are %s %s and %s %s, which is not MXFP4", name,
          blocks.dtype, check.shape_text(shape), scales.dtype, check.shape_text(scales.shape))
      end
      entries[name], entries[short .. "_scales"] = nil, nil
      entries[short] = {
        name = name, path = blocks.path, dtype = "f32", shape = {shape[1], 32 * shape[3], shape[2]}, blocks = blocks,
        scales = scales,
      }
    end
  end
end

---Widens an entry from `join`, an expert at a time.
---@param entry {blocks: tide.ShardEntry, scales: tide.ShardEntry, shape: integer[]}
---@param target tide.Tensor of its shape, or that with the last dimension split
function mxfp4.read(entry, target)
  local bytes, powers, like = {}, {}, {dtype = "f32", device = target:device()}
  for byte = 0, 255 do
    bytes[byte + 1], powers[byte + 1] = {VALUES[byte % 16], VALUES[math.floor(byte / 16)]}, {2 ^ (byte - 127)}
  end
  local pairs_of, factors = tide.tensor(bytes, like), tide.tensor(powers, like)
  for expert, place in ipairs(target:unbind()) do
    local codes = shards.row(entry.blocks, expert, like.device):to("i32")
    local values = tide.embedding(codes, pairs_of)
    values:flatten(-2):mul_(tide.embedding(shards.row(entry.scales, expert, like.device):to("i32"), factors))
    place:copy_(values:flatten(2):transpose():reshape(place:shape()))
    native.release(codes)
    native.release(values)
  end
end

return mxfp4
