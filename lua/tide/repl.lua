-- The prompt. Expressions print their values, an unfinished statement continues on the next line, and globals last.
local check = require "tide.check"
local native = require "tide.native"
local terminal = require "tide.terminal"

---@param source string
---@param environment table
---@return function? chunk
---@return string? problem
local function compile(source, environment)
  local chunk, as_expression = load("return " .. source, "=input", "t", environment)
  if chunk then
    return chunk
  end
  local statement, problem = load(source, "=input", "t", environment)
  local open_expression = tostring(as_expression):find("'<eof>'$") and not source:find("^%s*$")
  return statement, open_expression and as_expression or problem
end

---@param ... any
local function show(...)
  if select("#", ...) > 0 then
    print(...)
  end
end

---@param environment table
---@return boolean # false if piped input had an error
return function(environment)
  local interactive, clean, source = native.is_terminal(io.stdin), true, ""
  jit.off() -- Ctrl-C cannot stop a compiled loop
  jit.flush()
  environment.tide = require "tide"
  if interactive then
    print(("tide %s. Ctrl-C stops what is running, and Ctrl-D leaves."):format(native.version))
  end
  ---@param line string|false|nil false after Ctrl-C, and nil at the end
  local function take(line)
    source = line == false and "" or source .. (line or "")
    local chunk, problem = compile(source, environment)
    if not chunk and line and tostring(problem):find("'<eof>'$") then
      return
    end
    source = ""
    if not chunk then
      error(problem, 0)
    end
    show(chunk())
  end
  local finished = false
  while not finished do
    local ok, problem = pcall(function()
      local line
      if interactive then
        line = terminal.read_line(source == "" and "> " or ">> ")
        io.write(line and "" or "\n")
      else
        line = io.read("*L")
      end
      finished = line == nil
      take(line)
    end)
    io.stdout:flush()
    if not ok then
      clean = false
      io.stderr:write(check.explained(problem), "\n")
    end
  end
  return clean or interactive
end
