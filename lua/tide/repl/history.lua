-- The prompt's history. Its file has an entry on each line and is only ever added to, so prompts can share it.
local files = require "tide.files"
local terminal = require "tide.terminal"

local BYTES_RECALLED = 2 ^ 16
local ESCAPED, PLAIN = {["\\"] = "\\\\", ["\n"] = "\\n"}, {["\\"] = "\\", n = "\n"}

---@param file file*
local function recall(file)
  if file:seek("end") > BYTES_RECALLED then
    file:seek("end", -BYTES_RECALLED)
    local _ = file:read("*l") -- part of an entry
  else
    file:seek("set")
  end
  for line in file:lines() do
    terminal.remember((line:gsub("\\(.)", PLAIN)))
  end
end

---Recalls earlier entries. Where the file cannot be read or written, history lasts as long as the process.
---@return fun(entry: string) # adds one
return function()
  local state, home = os.getenv("XDG_STATE_HOME") or "", os.getenv("HOME")
  local place = state:find("^/") and state .. "/tide" or home and home .. "/.local/state/tide"
  local path = place and place .. "/history-v1"
  pcall(files.make_folder, "history", place)
  pcall(files.reading, "history", path, recall)
  return function(entry)
    entry = entry:match("^.*%S")
    if entry then
      terminal.remember(entry)
      local _ = path and terminal.append_privately(path, entry:gsub("[\\\n]", ESCAPED) .. "\n")
    end
  end
end
