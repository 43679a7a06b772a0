---@meta tide.terminal
-- What lua/program/ gives the tide program.

local terminal = {}

---From now on, Ctrl-C raises "interrupted" in the running Lua code. A second one ends a script.
function terminal.catch_interrupts() end

---Runs mpirun, and turns Ctrl-C and SIGTERM into SIGUSR1 for it.
---@param ... string the program and its arguments
---@return integer # its exit status
function terminal.run_launcher(...) end

---Calls fn as xpcall does. Ctrl-C ends it even if it catches errors, and from now on does nothing outside such a call.
---@param fn function
---@param handler fun(problem: any): string
---@return string? problem
function terminal.run_input(fn, handler) end

---@param prompt string
---@param complete fun(before_cursor: string): string?, string? gives text to insert, and choices to show
---@param escapes boolean whether the terminal takes escape codes
---@return string|false|nil # an edited line, false after Ctrl-C, or nil at the end of input
function terminal.read_line(prompt, complete, escapes) end

---@param entry string for the arrow keys and Ctrl-R to find
function terminal.remember(entry) end

---@param path string a file, which only its owner can read if it is new
---@param text string
---@return boolean written
function terminal.append_privately(path, text) end

return terminal
