-- Reading and writing whole files, with errors that name the function, the file and the cause.
local check = require "tide.check"
local native = require "tide.native"
local util = require "tide.util"

---@class tide.files
---@field discards? boolean nothing written is kept, as under --compile-for, where values from the GPU are all 0
local files = {}

local NO_SUCH_FILE = 2 -- ENOENT
local UNFINISHED = "a save into its folder was cut short"

---@alias tide.FileContent string|fun(file: file*, must: fun(result: any, reason: string?): any) `must` checks a write

---@param name string the function
---@param path any
function files.check_path(name, path)
  check.that(type(path) == "string" and path ~= "" and not path:find("%z"), name, "path", "a file's name", path)
end

---@param name string the function
---@param path string
---@return fun(message: string, ...: any) # raises that the file cannot be read, with a formatted reason
function files.refuser(name, path)
  return function(message, ...)
    check.fail("%s: cannot read %s: %s", name, path, message:format(...))
  end
end

---Checks the path of something that the hub may have, whose name is often typed without its prefix.
---@param name string the function
---@param path any
function files.check_hub_path(name, path)
  files.check_path(name, path)
  local owner = path:match("^(%w[%w._-]*)/%w[%w._-]*$")
  if owner and not files.exists(owner) then
    files.refuser(name, path)("No such file or directory; if it is on Hugging Face's hub, write hf:%s", path)
  end
end

---Opens a file for `use`, and closes it whatever happens.
---@param name string the function
---@param path string
---@param use fun(file: file*, refuse: fun(message: string, ...: any)): any, any
---@return any first of use's results
---@return any second
function files.reading(name, path, use)
  files.check_path(name, path)
  local refuse = files.refuser(name, path)
  local file, reason = io.open(path, "rb")
  if not file then
    local target = native.read_link(path)
    refuse("%s%s", tostring(reason):sub(#path + 3), target and (" (it is a link to %s)"):format(target) or "")
  end
  ---@cast file -nil
  return util.finally(function() file:close() end, pcall(function()
    local start = file:seek() and file:read(256) or "" -- a pipe's cannot be read twice
    file:seek("set")
    if start:find("^version https://git%-lfs%.github%.com/spec/v1%s+oid ") then
      refuse("it is a Git LFS pointer, not the file itself; run `git lfs install` and `git lfs pull` in its repository")
    elseif start:find("^" .. UNFINISHED) then
      refuse("%s", start:match("[^\n]*"))
    end
    return use(file, refuse)
  end))
end

---@param name string the function
---@param path string
---@return string # with no byte order mark
function files.read_text(name, path)
  return (files.reading(name, path, function(file, refuse)
    local text, reason = file:read("*a")
    if not text then
      refuse("%s", reason)
    elseif text:find("^\255\254") or text:find("^\254\255") then
      refuse("it is UTF-16; save it as UTF-8 text")
    end
    return (text:gsub("^\239\187\191", ""))
  end))
end

---@param path string
---@return boolean # false only if nothing is there, so that any other trouble shows when it is read
function files.exists(path)
  local file, _, code = io.open(path, "rb")
  if file then
    file:close()
  end
  return code ~= NO_SUCH_FILE
end

---@param path string
---@return boolean # as `exists`, but true for a broken link too, so that reading it tells what is wrong
function files.is_listed(path)
  return files.exists(path) or native.read_link(path) ~= nil
end

---@param folder string
---@return table<string, true> # the names in it, broken links too; none if it cannot be listed
function files.names_in(folder)
  return native.list_folder(folder) or {}
end

---@param name string the function
---@param path string
---@return fun(result: any, reason: string?): any # passes a result on, or raises that the file cannot be written
local function writer(name, path)
  files.check_path(name, path)
  return function(result, reason)
    if not result then
      check.fail("%s: cannot write %s: %s", name, path, tostring(reason):match(" ?([^:]*)$"))
    end
    return result
  end
end

---A file's next content, or its removal. The content goes to a draft, PATH.PID.partial. Where the file system allows,
---that has no name until it is whole, so that a kill leaves nothing behind.
---@class tide.FileChange
---@field path string
---@field content tide.FileContent|false
---@field draft? string
---@field file? file*
---@field unnamed? boolean

---@param path string
---@return string
local function draft_of(path)
  return ("%s.%d.partial"):format(path, native.process_id())
end

---@param path string
---@return string folder
---@return string file_name
local function split(path)
  local folder, file_name = path:match("^(.-)([^/]*)$")
  return folder .. ".", file_name
end

---@param change tide.FileChange
---@param must fun(result: any, reason: string?): any
local function write_draft(change, must)
  local path, content = change.path, change.content
  must(native.regular_file(path))
  local folder, file_name = split(path:match("^(.*)%.%d+%.partial$") or path)
  for entry in pairs(files.names_in(folder)) do -- ended writers' drafts of this file, and their own drafts
    local stem, process = entry:match("^(.-)%.(%d+)%.partial")
    if stem == file_name and entry:find("%.partial$") and native.process_ended(process) then
      os.remove(folder .. "/" .. entry)
    end
  end
  change.draft = change.draft or draft_of(path)
  os.remove(change.draft) -- an earlier process may have had this id
  change.file = must(io.open(change.draft, "wb"))
  change.unnamed = native.reopen_unnamed(change.file, folder) and must(os.remove(change.draft))
  must(native.copy_mode(change.file, path))
  if type(content) == "string" then
    must(change.file:write(content))
  elseif content then
    content(change.file, must)
  end
  must(native.sync_file(change.file))
end

---Makes the changes in order, once every draft is whole on disk. From then on, Ctrl-C and SIGTERM wait.
---@param name string the function
---@param changes tide.FileChange[]
---@param dry_run? boolean
local function apply(name, changes, dry_run)
  local begun = false -- from then on the drafts are the only copy, and outlast a failure
  local function close()
    for _, change in ipairs(changes) do
      if change.file then
        change.file:close()
        local _ = begun or os.remove(change.draft)
      end
    end
  end
  local function commit()
    for _, change in ipairs(changes) do
      if change.unnamed then
        writer(name, change.path)(native.link_file(change.file, change.draft))
      end
    end
    for _, change in ipairs(changes) do
      local must = writer(name, change.path)
      if change.content then
        must(os.rename(change.draft, change.path))
      else
        must(os.remove(change.path))
      end
      begun = true
      must(native.sync_folder((split(change.path))))
    end
  end
  util.finally(close, pcall(function()
    for _, change in ipairs(changes) do
      if change.content then
        write_draft(change, writer(name, change.path))
      end
    end
    if not (dry_run or files.discards) then
      native.hold_signals()
      util.finally(native.release_signals, pcall(commit))
    end
  end))
end

---Writes a file that the user has named. An existing one is replaced only once the new one is whole, and keeps its
---mode. A symbolic link is followed, unless it leads to a file that is named by its hash: a cache shares those.
---@param name string the function
---@param path string
---@param content tide.FileContent
---@param dry_run? boolean discards the new file
function files.replace(name, path, content, dry_run)
  local target = writer(name, path)(native.regular_file(path))
  local shared = target:find("/" .. ("%x"):rep(40) .. "%x*$")
  apply(name, {{path = shared and path or target, content = content}}, dry_run)
end

---@param path string
---@param content tide.FileContent|false
---@return boolean
local function already_holds(path, content)
  return type(content) == "string" and select(2, pcall(files.reading, "", path, function(file)
    return file:read(#content + 1) == content
  end)) == true
end

---Writes files that belong together. Whenever it is stopped, a reader finds the old ones, the new ones, or a note in
---place of the file `key`. Links are replaced, not followed: the user has named only the folder.
---@param name string the function
---@param folder string made if need be
---@param contents table<string, tide.FileContent|false> by name; false removes the file, if there is one
---@param key? string the one that no reader does without; with none, each file is replaced on its own
function files.replace_together(name, folder, contents, key)
  local changes, last, differences, removals = {}, nil, 0, 0
  for _, file_name in ipairs(check.sorted_keys(contents)) do
    local change = {path = folder .. "/" .. file_name, content = contents[file_name]}
    if change.content then
      files.make_folder(name, (split(change.path)))
    end
    if change.content or files.is_listed(change.path) then
      differences = differences + (already_holds(change.path, change.content) and 0 or 1)
      if file_name == key then
        last = change
      else
        removals = removals + (change.content and 0 or 1) -- they come first
        table.insert(changes, change.content and #changes + 1 or removals, change)
      end
    end
  end
  changes[#changes + 1] = last
  if last and differences > 1 then -- one rename is atomic by itself
    local note = ("%s; save again, or take %s off the names of the files there\n"):format(UNFINISHED, draft_of(""))
    table.insert(changes, 1, {path = last.path, content = note, draft = draft_of(draft_of(last.path))})
  end
  apply(name, changes)
end

---Adds text to the end of a file, which is made if need be.
---@param name string the function
---@param path string
---@param text string
function files.append(name, path, text)
  local must = writer(name, path)
  local file = must(io.open(files.discards and "/dev/null" or path, "ab"))
  local written, reason = file:write(text)
  must(file:close())
  must(written, reason)
end

---Makes a folder and those above it, unless they exist.
---@param name string the function
---@param path string
function files.make_folder(name, path)
  local must = writer(name, path)
  for finish in path:gmatch("[^/]+()") do
    must(native.make_folder(path:sub(1, finish - 1)))
  end
end

return files
