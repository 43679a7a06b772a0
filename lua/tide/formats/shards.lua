-- The safetensors files of a model's folder: one, or several that an index lists.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local safetensors = require "tide.safetensors"

local shards = {}

local SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
local CHUNK_BYTES = 2 ^ 24

---@class tide.ShardEntry: tide.StoredTensor
---@field path string
---@field finish integer where its bytes end
---@field data_start integer where the file's header ends

---@param name any
---@return boolean
local function is_shard_name(name)
  return type(name) == "string" and name:find("^[^/\\%z]+%.safetensors$") ~= nil
end

---@param folder string
---@return table<string, string> # for each tensor, its file
local function read_index(folder)
  local path = folder .. "/" .. INDEX
  if not files.is_listed(path) then
    files.refuser("models.load", folder)("it has neither %s nor %s, and only safetensors are read", SINGLE, INDEX)
  end
  local places, refuse = json.read("models.load", path).weight_map, files.refuser("models.load", path)
  if not json.is_object(places) then
    refuse("weight_map must be an object from tensors' names to files")
  end
  for _, name in ipairs(check.sorted_keys(places)) do
    if not is_shard_name(places[name]) then
      refuse("%s is put in %s, which is not a .safetensors file in this folder", name, tostring(places[name]))
    end
  end
  return places
end

---Reads and checks every header, and no tensor. As in transformers, a single file comes before an index.
---@param folder string
---@return table<string, tide.ShardEntry>
function shards.list(folder)
  local single = files.is_listed(folder .. "/" .. SINGLE)
  local places, names, entries = single and {} or read_index(folder), {[SINGLE] = single or nil}, {}
  for _, name in pairs(places) do
    names[name] = true
  end
  for _, name in ipairs(check.sorted_keys(names)) do
    local path = folder .. "/" .. name
    files.reading("models.load", path, function(file, refuse)
      for _, entry in ipairs((safetensors.read_header(file, refuse))) do
        ---@cast entry tide.ShardEntry
        if entries[entry.name] then
          refuse("%s is also in %s", entry.name, entries[entry.name].path)
        end
        entries[entry.name], entry.path, entry.data_start = entry, path, file:seek()
      end
    end)
  end
  for _, name in ipairs(check.sorted_keys(places)) do
    if not entries[name] then
      files.refuser("models.load", folder .. "/" .. places[name])("%s is missing, though the index lists it", name)
    end
  end
  return entries
end

---Reads a tensor a few rows at a time, so that little memory is needed beside the target's.
---@param entry tide.ShardEntry
---@param target tide.Tensor of the entry's shape
---@param use fun(place: tide.Tensor, values: tide.Tensor) gets some rows of the target, and theirs on its device
function shards.read(entry, target, use)
  target = target:rank() == 0 and target:unsqueeze(1) or target
  local step = math.ceil(CHUNK_BYTES / (target:numel() / #target * dtypes.bytes[entry.dtype]))
  files.reading("models.load", entry.path, function(file, refuse)
    file:seek("set", entry.data_start + entry.first)
    for _, place in ipairs(target:split(step)) do
      local values = safetensors.read_tensor(file, place:shape(), entry.dtype, target:device(), refuse)
      use(place, values)
      native.release(values)
    end
  end)
end

---@param entry tide.ShardEntry
---@param row integer along its first dimension
---@param device tide.Device
---@return tide.Tensor
function shards.row(entry, row, device)
  return files.reading("models.load", entry.path, function(file, refuse)
    file:seek("set", entry.data_start + entry.first + (row - 1) * (entry.finish - entry.first) / entry.shape[1])
    return safetensors.read_tensor(file, {unpack(entry.shape, 2)}, entry.dtype, device, refuse)
  end)
end

---One new file, and the removal of an earlier index and the shards that it lists.
---@param folder string
---@param tensors table<string, tide.Tensor>
---@param shapes table<string, integer[]> of those that are stored as if reshaped
---@return table<string, tide.FileContent|false>
function shards.contents(folder, tensors, shapes)
  local contents = {[INDEX] = false} ---@type table<string, tide.FileContent|false>
  local ok, index = pcall(json.read, "models.save", folder .. "/" .. INDEX) -- a damaged index goes too
  for _, name in pairs(ok and json.is_object(index.weight_map) and index.weight_map or {}) do
    if is_shard_name(name) then
      contents[name] = false
    end
  end
  contents[SINGLE] = safetensors.content(tensors, {format = "pt"}, shapes)
  return contents
end

return shards
