-- Fetches one file into the cache's blobs, where its name is its checksum. It has that name only once it is checked.
local Progress = require "tide.progress"
local native = require "tide.native"
local request = require "tide.hub.request"
local util = require "tide.util"

local MEGABYTE, TRIES_WITH_NO_GAIN, SECONDS_BETWEEN_TRIES = 1e6, 3, 0.3

---@class tide.HubBlob
---@field name string in the repository
---@field remote string its path on the hub
---@field path string
---@field checksum string the SHA-256 of a large file, or Git's SHA-1 of a small one
---@field size integer
---@field fail fun(message: string, ...: any)

---The part that has come so far.
---@class tide.HubPart
---@field blob tide.HubBlob
---@field path string
---@field file file*
---@field bytes integer
---@field digest userdata
local Part = {}
Part.__index = Part

---@param result any
---@param reason? string
---@return any result
function Part:must(result, reason)
  return result or self.blob.fail("cannot write %s: %s", self.path, tostring(reason):match(" ?([^:]*)$"))
end

---@param bytes string
function Part:count(bytes)
  native.add_to_digest(self.digest, bytes)
  self.bytes = self.bytes + #bytes
end

---@param mode "a+b"|"w+b" keeps what an earlier run fetched, or drops it
function Part:open(mode)
  local _, is_git = self.file and self.file:close(), #self.blob.checksum == 40
  self.file, self.bytes = self:must(io.open(self.path, mode)), 0
  self.digest = native.open_digest(is_git and "sha1" or "sha256")
  native.add_to_digest(self.digest, is_git and ("blob %d\0"):format(self.blob.size) or "")
  self.file:seek "set"
  for bytes in self.file:lines(2 ^ 20) do
    self:count(bytes)
  end
end

---@param settings tide.HubSettings
---@return fun() # draws the bar if that is due
function Part:progress(settings)
  local total, shown = math.floor(self.blob.size / MEGABYTE), math.floor(self.bytes / MEGABYTE)
  local bar = not settings.quiet and total > shown and Progress(total, {done = shown})
  return function()
    local done = math.floor(self.bytes / MEGABYTE)
    if bar and done > shown and bar:due(done) then
      shown = done
      bar:show(done, function(rate) return ("MB of %s, %.1f MB/s"):format(self.blob.name, rate) end)
    end
  end
end

---@param settings tide.HubSettings
function Part:fetch_rest(settings)
  local blob, draw, failures, most = self.blob, self:progress(settings), 0, self.bytes
  while self.bytes < blob.size do
    local resuming = self.bytes > 0
    local answer = request(settings, {path = blob.remote, from = resuming and self.bytes or nil,
      receive = function(bytes, status)
        if resuming and status == 200 then -- the server ignores ranges
          self:open "w+b"
        end
        resuming = false
        if self.bytes + #bytes > blob.size then
          return "the server sends more than it announced"
        end
        self:must(self.file:write(bytes))
        self:count(bytes)
        draw()
      end})
    failures, most = self.bytes > most and 0 or failures + 1, math.max(most, self.bytes)
    if self.bytes < blob.size and (answer.problem and not answer.passing or failures == TRIES_WITH_NO_GAIN) then
      blob.fail("%s: %s", blob.name, answer.problem or "the server sends less than it announced")
    end
    native.sleep(self.bytes < blob.size and failures * SECONDS_BETWEEN_TRIES or 0)
  end
end

---@param settings tide.HubSettings
function Part:finish(settings)
  self:open "a+b"
  local is_inherited = self.bytes > 0
  self:fetch_rest(settings)
  if is_inherited and native.digest_text(self.digest) ~= self.blob.checksum then
    self:open "w+b"
    self:fetch_rest(settings)
  end
  if native.digest_text(self.digest) ~= self.blob.checksum then
    os.remove(self.path)
    self.blob.fail("%s does not match its checksum", self.blob.name)
  end
  self:must(native.sync_file(self.file))
  self:must(os.rename(self.path, self.blob.path))
end

---The caller holds the blob's lock.
---@param settings tide.HubSettings
---@param blob tide.HubBlob
return function(settings, blob)
  local part = setmetatable({blob = blob, path = blob.path .. ".incomplete"}, Part)
  util.finally(function()
    local _ = io.type(part.file) == "file" and part.file:close()
  end, pcall(part.finish, part, settings))
end
