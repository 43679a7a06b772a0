-- The prompt: reads inputs, runs them, and shows their values and errors.
local check = require "tide.check"
local files = require "tide.files"
local native = require "tide.native"
local new_scope = require "tide.repl.scope"
local terminal = require "tide.terminal"
local tide = require "tide"
local util = require "tide.util"

local GUIDE = [[
?NAME        what a function does, as in ?tide.attention or ?x.sum; ?tide lists the library
%time CODE   runs the code once, and waits for the GPU
%bench CODE  runs it many times, with tide.bench
_            the last value shown; end a line with ; to show nothing
Tab completes names and options, Ctrl-R searches the history, Ctrl-C stops what is running, and Ctrl-D leaves.]]

---@class tide.Prompt
---@field scope tide.Scope
---@field lines string[] every line so far; errors refer to their numbers
---@field first integer the number of the line that starts the input under way
---@field unfinished? string that input, while it needs more lines
---@field remember? fun(entry: string) only on a terminal
---@field failed? boolean
local Prompt = {}
Prompt.__index = Prompt

---@param file file*
---@return boolean
local function takes_escapes(file)
  return native.is_terminal(file) and (os.getenv("TERM") or "dumb") ~= "dumb"
end

---@return string # the input under way
function Prompt:pending()
  return table.concat(self.lines, "\n", self.first) .. (self.lines[self.first] and "\n" or "")
end

---Ends the input under way.
function Prompt:accept()
  if self.remember then
    self.remember(self:pending())
  end
  self.first, self.unfinished = #self.lines + 1, nil
end

---Raises what a kernel has reported, as an error of the latest line.
function Prompt:wait_for_gpu()
  local ok, problem = pcall(native.synchronize)
  if not ok then
    error((self.lines[1] and ("input:%d: "):format(#self.lines) or "") .. tostring(problem), 0)
  end
end

---@param ... any
function Prompt:show(...)
  local texts = {}
  if ... ~= nil then
    self.scope.environment._ = ...
  end
  for i = 1, select("#", ...) do
    texts[i] = require("tide.repl.show")((select(i, ...)))
  end
  if texts[1] then
    io.stdout:write(table.concat(texts, table.concat(texts):find("\n") and "\n" or "\t"), "\n")
  end
end

---@param name string what follows the question mark
function Prompt:help(name)
  if name == "" then
    print(GUIDE)
    return
  end
  local found, value = true, nil
  if not name:find("^[%a_][%w_]*$") or self.scope.locals[name] or rawget(_G, name) ~= nil then
    local chunk = self.scope:compile("return " .. name:gsub(":([%w_]+)$", ".%1"), "=?", print)
    found, value = pcall(chunk or error)
  end
  tide.help(found and type(value) ~= "string" and value or name)
end

---Runs the input under way, unless it is unfinished and more may come.
---@param at_end boolean
function Prompt:evaluate(at_end)
  local source = self:pending()
  local question = source:match("^%s*%?%s*(.-)%s*$")
  local space, command, code = source:match("^(%s*)%%(%w*)(.*)")
  if question then
    self:accept()
    self:help(question)
    return
  elseif command and (command ~= "time" and command ~= "bench" or not code:find("%S")) then
    self:accept()
    error("the commands are %time CODE and %bench CODE", 0)
  end
  local printing = 0 -- seconds that are not the code's
  ---@param ... any
  local function show(...)
    if command ~= "bench" then
      self:wait_for_gpu()
      printing = printing - native.clock()
      self:show(...)
      printing = printing + native.clock()
    end
  end
  source = ("\n"):rep(self.first - 1) .. (command and space .. code or source)
  local chunk, problem, unfinished = self.scope:compile(source, "=input", show, command == "bench")
  if unfinished and not at_end then
    self.unfinished = unfinished
    return
  end
  self:accept()
  chunk = util.must(chunk, problem)
  if command == "bench" then
    print(tide.bench(chunk))
    return
  end
  local started = native.clock()
  show(chunk())
  if command then
    print(("time: %.3f ms"):format((native.clock() - started - printing) * 1e3))
  end
end

---Adds the next line, or paste, to the input under way.
---@return string|false|nil # false after Ctrl-C, and nil at the end
function Prompt:read()
  local text
  if self.remember then
    text = terminal.read_line(self.lines[self.first] and ">> " or "> ", function(before_cursor)
      return require("tide.repl.complete")(self:pending() .. before_cursor, self.scope)
    end, takes_escapes(io.stdout))
    io.stdout:write(text and "" or "\n")
  else
    text = io.stdin:read("*L")
  end
  text = text and text:gsub("^\239\187\191", ""):gsub("[^\n]$", "%0\n"):gsub("\r\n", "\n")
  for line in (text or ""):gmatch("(.-)\n") do
    self.lines[#self.lines + 1] = line
  end
  return text
end

---@param problem string
function Prompt:report(problem)
  self.failed = true
  local line = self.remember and self.lines[tonumber(problem:match("^input:(%d+):"))]
  local red = self.remember and takes_escapes(io.stderr) and (os.getenv("NO_COLOR") or "") == ""
  local message, callers = (problem .. "\n"):match("^(.-)(\n  called from .*)")
  message = (red and "\27[31m%s\27[0m" or "%s"):format(message or problem)
  io.stderr:write(message, line and "\n  | " .. line or "", callers or "\n")
end

---Calls fn, and reports its error and any that its kernels have.
---@param fn function
function Prompt:attempt(fn)
  jit.off() -- Ctrl-C cannot stop a compiled loop
  jit.flush()
  for _, step in ipairs {fn, function() self:wait_for_gpu() end} do
    local problem = terminal.run_input(step, check.with_callers)
    io.stdout:flush()
    if problem then
      self:report(tostring(problem))
    end
  end
end

---@param environment table the globals
---@param commands string[] code to run first
---@param script? string a file to run after that
---@param arguments string[] for both
---@return boolean # false if there was an error, and no terminal to show it on
return function(environment, commands, script, arguments)
  local self = setmetatable({scope = new_scope(environment), lines = {}, first = 1}, Prompt)
  environment.tide = tide
  self:attempt(function()
    for _, code in ipairs(commands) do
      util.must(self.scope:compile(code, "=(command line)"))(unpack(arguments))
    end
    if script then
      local source = files.read_text("tide", script):gsub("^#[^\n]*", "")
      util.must(self.scope:compile(source, "@" .. script))(unpack(arguments))
    end
  end)
  if native.is_terminal(io.stdin) then
    self.remember = require("tide.repl.history")()
    print(("tide %s. Type ? for help, and Ctrl-D to leave."):format(native.version))
  end
  local finished = false
  while not finished do
    self:attempt(function()
      local text
      if self.unfinished then
        text = self.scope.read_on(self.unfinished, function() return self:read() end)
      else
        text = self:read()
      end
      finished = text == nil
      if text == false then
        return self:accept()
      end
      self:evaluate(finished)
    end)
  end
  return self.remember ~= nil or not self.failed
end
