-- A model on the hub, and its folder in Hugging Face's cache:
--
--     models--OWNER--NAME/refs/REVISION           holds a commit's hash
--                         snapshots/COMMIT/FILE   links to a blob
--                         blobs/CHECKSUM
--
-- Of what a server says, only hashes and the names that `needed_files` allows become paths.
local check = require "tide.check"
local fetch_blob = require "tide.hub.blob"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local read_settings = require "tide.hub.settings"
local request = require "tide.hub.request"
local util = require "tide.util"

local NAME = "hub.download"
local COMMIT, MAX_LISTING_BYTES, SECONDS_BETWEEN_LOOKS = "^" .. ("[%da-f]"):rep(40) .. "$", 2 ^ 26, 0.1
local SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
local SMALL_FILES = {
  "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
  "added_tokens.json", "chat_template.jinja", "chat_template.json", "adapter_config.json",
}

---@class tide.HubRepository
---@field name string
---@field revision string
---@field weights boolean whether they are wanted
---@field settings tide.HubSettings
---@field folder string
---@field locks string
local Repository = {}
Repository.__index = Repository

---@param message string a format
---@param ... any
---@return any # never
function Repository:fail(message, ...)
  return check.fail("%s: cannot get %s: %s", NAME, self.name, message:format(...))
end

---@param text string
---@return string
local function in_url(text)
  return (text:gsub("[^%w._-]", function(byte) return ("%%%02X"):format(byte:byte()) end))
end

---@param index string a file
---@return string[] # the files that it names
function Repository:shards(index)
  local places, names = json.read(NAME, index).weight_map, {}
  for _, name in pairs(json.is_object(places) and places or self:fail("%s has no weight_map", INDEX)) do
    if not (type(name) == "string" and name:find("^[%w._-]+%.safetensors$")) then
      self:fail("%s names %s, which is not a .safetensors file beside it", INDEX, native.describe(name))
    end
    names[name] = true
  end
  return check.sorted_keys(names)
end

---@param listed table<string, true> the files that there are
---@return string[] # those that tide reads, but for shards
function Repository:needed_files(listed)
  local needed = {}
  for _, name in ipairs(SMALL_FILES) do
    needed[#needed + 1] = listed[name] and name or nil
  end
  for _, name in ipairs(check.sorted_keys(listed)) do
    local is_vocabulary = not listed["tokenizer.json"] and (name == "vocab.json" or name == "merges.txt")
    needed[#needed + 1] = (is_vocabulary or name:find("^additional_chat_templates/[%w._ -]+%.jinja$")) and name or nil
  end
  if self.weights then
    local small = #needed
    needed[#needed + 1] = listed[SINGLE] and SINGLE or listed[INDEX] and INDEX or nil
    needed[#needed + 1] = listed[ADAPTER] and ADAPTER or nil
    local _ = #needed > small or self:fail("it has neither %s nor %s, and only safetensors are read", SINGLE, INDEX)
  end
  return needed[1] and needed or self:fail("it has no config or tokenizer")
end

---@return string? # the folder of the revision as it was last fetched, if that has what is wanted
function Repository:cached()
  local reference = self.folder .. "/refs/" .. self.revision
  local commit = files.exists(reference) and files.read_text(NAME, reference):match("%x+") or self.revision
  local snapshot = self.folder .. "/snapshots/" .. commit
  ---@param name string
  ---@return boolean
  local function has(name)
    return commit:find(COMMIT) ~= nil and files.exists(snapshot .. "/" .. name)
  end
  local whole = has "tokenizer.json" or has "merges.txt"
  if self.weights then
    whole = has(SINGLE) or has(ADAPTER) or has(INDEX)
    for _, name in ipairs(has(INDEX) and not has(SINGLE) and self:shards(snapshot .. "/" .. INDEX) or {}) do
      whole = whole and has(name)
    end
  end
  return whole and snapshot or nil
end

---@return string? commit
---@return any # the set of its files; or with no commit, the reason
function Repository:list()
  local parts, bytes = {}, 0
  local answer = request(self.settings, {
    path = ("/api/models/%s/revision/%s"):format(self.name, in_url(self.revision)),
    receive = function(part)
      parts[#parts + 1], bytes = part, bytes + #part
      return bytes > MAX_LISTING_BYTES and "the list of its files is too long" or nil
    end,
  })
  local about, listed = native.json_decode(table.concat(parts)), {}
  local is_listing = json.is_object(about) and tostring(about.sha):find(COMMIT) and json.is_array(about.siblings)
  if answer.problem or not is_listing then
    return nil, answer.problem or self.settings.endpoint .. " does not answer as the hub does"
  end
  for _, sibling in ipairs(about.siblings) do
    listed[json.is_object(sibling) and type(sibling.rfilename) == "string" and sibling.rfilename or ""] = true
  end
  return about.sha, listed
end

---Takes the lock that huggingface_hub takes, so that of many processes or ranks one fetches.
---@param checksum string
---@return userdata
function Repository:lock(checksum)
  local path = ("%s/%s.lock"):format(self.locks, checksum)
  files.make_folder(NAME, self.locks)
  while true do
    local lock, reason = native.lock_file(path)
    if lock ~= false then
      return lock or self:fail("cannot write %s: %s", path, reason)
    end
    native.sleep(SECONDS_BETWEEN_LOOKS)
  end
end

---@param commit string
---@param name string
---@return string path
function Repository:fetch(commit, name)
  local path = ("%s/snapshots/%s/%s"):format(self.folder, commit, name)
  if files.exists(path) then
    return path
  end
  local remote = ("/%s/resolve/%s/%s"):format(self.name, commit, (name:gsub("[^/]+", in_url)))
  local answer = request(self.settings, {path = remote})
  local checksum = (answer.headers["x-linked-etag"] or answer.headers.etag or ""):match('^W?/?"?([%da-f]+)"?$') or ""
  local size = (answer.headers["x-linked-size"] or answer.headers["content-length"] or ""):match("^%d+$")
  if answer.problem or #checksum ~= 40 and #checksum ~= 64 or not size or #size > 15 then
    self:fail("%s: %s", name, answer.problem or "the server gives no checksum and size for it")
  end
  local blob = {
    name = name, remote = remote, path = self.folder .. "/blobs/" .. checksum, checksum = checksum,
    size = tonumber(size), fail = function(...) self:fail(...) end,
  }
  local lock = self:lock(checksum)
  util.finally(function() native.unlock_file(lock) end, pcall(function()
    if not files.exists(blob.path) then
      files.make_folder(NAME, self.folder .. "/blobs")
      fetch_blob(self.settings, blob)
    end
    if not files.exists(path) then
      files.make_folder(NAME, path:match("^.*/"))
      os.remove(path) -- a link whose blob is gone
      local linked, reason = native.make_link((name:find("/") and "../" or "") .. "../../blobs/" .. checksum, path)
      local _ = linked or self:fail("cannot make the link %s: %s", path, reason)
    end
  end))
  return path
end

---@return string # the snapshot's folder
function Repository:download()
  local commit, listed = nil, "offline use is on, and the cache at " .. self.settings.cache .. " does not have it"
  if not self.settings.offline then
    commit, listed = self:list()
  end
  if not commit then
    local snapshot = self:cached() or self:fail("%s", listed)
    if not self.settings.offline then
      io.stderr:write(("tide: using the cached %s: %s\n"):format(self.name, listed))
    end
    return snapshot
  end
  for _, name in ipairs(self:needed_files(listed --[[@as table]])) do
    local path = self:fetch(commit, name)
    for _, shard in ipairs(name == INDEX and self:shards(path) or {}) do
      self:fetch(commit, shard)
    end
  end
  local reference = self.folder .. "/refs/" .. self.revision -- last, so that a whole older snapshot stays in use
  if self.revision ~= commit and not (files.exists(reference) and files.read_text(NAME, reference) == commit) then
    files.make_folder(NAME, reference:match("^.*/"))
    files.replace(NAME, reference, commit)
  end
  return self.folder .. "/snapshots/" .. commit
end

---@param name string
---@param revision string
---@param weights boolean
---@return string
return function(name, revision, weights)
  local settings, stem = read_settings(), "models--" .. name:gsub("/", "--")
  return setmetatable({
    name = name, revision = revision, weights = weights, settings = settings, folder = settings.cache .. "/" .. stem,
    locks = settings.cache .. "/.locks/" .. stem,
  }, Repository):download()
end
