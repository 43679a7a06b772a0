---@meta tide.terminal
-- What runtime/program/terminal.c gives the tide program.

local terminal = {}

---From now on, Ctrl-C raises "interrupted" in the running Lua code.
function terminal.catch_interrupts() end

---@param prompt string
---@return string|false|nil # an edited line, false after Ctrl-C, or nil at the end of input
function terminal.read_line(prompt) end

return terminal
