-- Reading and writing whole files, with errors that name the function, the file and the cause.
local check = require "tide.check"
local native = require "tide.native"
local util = require "tide.util"

---@class tide.files
---@field discards? boolean nothing written is kept, as under --compile-for, where values from the GPU are all 0
local files = {}

local NO_SUCH_FILE = 2 -- ENOENT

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
    refuse("%s", tostring(reason):sub(#path + 3))
  end
  ---@cast file -nil
  return util.finally(function() file:close() end, pcall(use, file, refuse))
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
---@return boolean
function files.can_open(path)
  local file = io.open(path, "rb")
  return file ~= nil and file:close() == true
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

---Writes a file. An existing one is replaced only once the new one is whole, and keeps its mode. The drafts of
---writers that were killed are removed first.
---@param name string the function
---@param path string
---@param content string|fun(file: file*, must: fun(result: any, reason: string?): any) `must` checks each write
---@param dry_run? boolean discards the new file
function files.replace(name, path, content, dry_run)
  dry_run = dry_run or files.discards
  local must = writer(name, path)
  local target = must(native.regular_file(path))
  local folder, file_name = target:match("^(.-)([^/]*)$")
  native.remove_stale_drafts(folder .. ".", file_name)
  local draft = ("%s.%d.partial"):format(target, native.process_id())
  local file = must(io.open(draft, "wb"))
  ---@param ok boolean
  local function close(ok)
    file:close()
    if not ok or dry_run then
      os.remove(draft)
    end
  end
  util.finally(close, pcall(function()
    must(native.copy_mode(file, target))
    if type(content) == "string" then
      must(file:write(content))
    else
      content(file, must)
    end
    must(native.sync_file(file))
    if not dry_run then
      must(os.rename(draft, target))
      must(native.sync_folder(folder .. "."))
    end
  end))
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
