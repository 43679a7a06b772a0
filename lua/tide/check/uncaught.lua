-- The wording of errors that nothing caught.

---@class tide.check
local check = {}

check.HOW_TO_COMPARE = "tensors compare with :lt, :le, :gt and :ge, or after :item()"

---@param source string a chunk's name, from `debug.getinfo`
---@return string? # its path in the library, unless it is the user's code
function check.library_file(source)
  return (source:match "^@lua/tide/(.*)")
end

---Words an error that nothing caught. Lua raises its own for `x < 2`, without asking the tensor.
---@param problem any
---@return string
function check.explained(problem)
  local text = tostring(problem)
  local left, right = text:match("attempt to compare (%a+) with (%a+)$")
  return (left == "userdata" or right == "userdata") and text .. "; " .. check.HOW_TO_COMPARE or text
end

---A handler for xpcall.
---@param problem any
---@return string # explained, and followed by those of the user's frames that it does not name
function check.with_callers(problem)
  local text = check.explained(problem)
  local lines, seen = {text}, {}
  for level = 2, 100 do
    local frame = debug.getinfo(level, "Sl")
    if frame and frame.currentline > 0 and not check.library_file(frame.source) then
      local place = frame.short_src .. ":" .. frame.currentline
      local named = text:find(place .. ":", 1, true) or text == "interrupted" and not next(seen)
      lines[#lines + 1] = not (named or seen[place]) and place or nil
      seen[place] = true
    end
  end
  return table.concat(lines, "\n  called from ")
end

return check
