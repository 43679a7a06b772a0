-- The command line of the tide program.
local check = require "tide.check"
local files = require "tide.files"
local native = require "tide.native"
local terminal = require "tide.terminal"
local util = require "tide.util"

local TAKES_VALUE = {["-e"] = true, ["--device"] = true, ["--compile-for"] = true}
local COMMANDS = {chat = true, finetune = true, generate = true, tokenize = true, train = true} -- built-in examples

---@return argparse.Parser
local function make_parser()
  local about = "Runs a Lua script with tensors, gradients and GPU kernels. With none, opens a prompt."
  local parser = require("argparse")("tide", about)
  parser:argument("script", "A file to run, followed by its own arguments; `chat`, `generate`, `finetune`, `train` or "
    .. "`tokenize`, each with its own --help; `doctor`, to check this machine; or `mpirun` and its arguments, to start "
    .. "ranks that save at Ctrl-C."):args("?")
  parser:option("-e", "Runs this code first, with `tide` loaded."):argname("<code>"):count("*")
  parser:flag("-i", "Opens the prompt afterwards, with the script's variables, even if it fails.")
  parser:option("--device", "Where new tensors go. Default: $TIDE_DEVICE, or the GPU if there is one.")
    :choices {"cpu", "cuda"}
  parser:option("--compile-for", "Fills the kernel cache for a card, such as sm_90a, without running on one.")
    :argname("<target>")
  parser:flag("--version", "Shows the version.")
  return parser
end

---Globals for users' code, where reading one that was never set is an error.
---@return table
local function strict_globals()
  local assigned = {}
  return setmetatable({}, {
    __index = function(_, name)
      if _G[name] == nil and not assigned[name] then
        error(("undefined global '%s'"):format(tostring(name)), 2)
      end
      return _G[name]
    end,
    __newindex = function(_, name, value)
      assigned[name], _G[name] = true, value
    end,
  })
end

---@param name string of a file in examples/, which is built in
---@param environment table
---@return function
local function load_example(name, environment)
  local path = "examples/" .. name
  rawset(environment, "dofile", function(beside) return load_example(beside, environment)() end)
  return util.must(load(require("tide.examples")[path], "@" .. path, "t", environment))
end

---@param options table
---@param script_arguments string[]
---@return boolean ok
local function run(options, script_arguments)
  native.join_ranks() -- at once, so that the others learn of a rank that ends before it uses tide.dist
  if options.compile_for then
    native.compile_only(options.compile_for)
    files.discards = true
  end
  local device = options.device or os.getenv("TIDE_DEVICE") or ""
  if device == "cpu" or device == "cuda" then
    native.default_device(device --[[@as tide.Device]])
  elseif device ~= "" then
    error(("TIDE_DEVICE must be cpu or cuda, got '%s'"):format(device), 0)
  end
  local environment = strict_globals()
  local command = options.is_command and load_example(options.script .. ".lua", strict_globals()) -- with its own dofile
  terminal.catch_interrupts()
  if options.i or not options.script and #options.e == 0 then
    return require("tide.repl")(environment, options.e, options.script, script_arguments)
  end
  for _, code in ipairs(options.e) do
    environment.tide = require "tide"
    util.must(load(code, "=(command line)", "t", environment))(unpack(script_arguments))
  end
  if options.script then
    (command or util.must(loadfile(options.script, "t", environment)))(unpack(script_arguments))
  end
  native.synchronize() -- a kernel may yet have an error to report
  return true
end

---@param words string[] the command line, with the program at 0
---@return integer # the exit status
return function(words)
  local script_at = 1
  while words[script_at] and words[script_at]:find("^%-") do
    script_at = script_at + (TAKES_VALUE[words[script_at]] and 2 or 1)
  end
  local options = script_at == 1 and {script = words[1], e = {}} -- with no flags, start without compiling argparse
    or make_parser():parse {unpack(words, 1, math.min(script_at, #words))}
  if options.version then
    print("tide " .. native.version)
    return 0
  end
  local is_file = options.script and native.regular_file(options.script) and files.exists(options.script)
  if options.script == "doctor" and not is_file then
    return require("tide.doctor")()
  elseif options.script == "mpirun" and not is_file then
    if script_at > 1 then
      error("mpirun must come first; give options to the tide that it starts", 0)
    end
    return terminal.run_launcher(unpack(words))
  end
  options.is_command = COMMANDS[options.script] and not is_file
  if options.is_command and options.i then
    error(("-i needs a script's file, such as examples/%s.lua"):format(options.script), 0)
  end
  _G.arg = {} -- as in stock Lua: the script at 0, and what came before it below
  for i = 0, #words do
    _G.arg[i - script_at] = words[i]
  end
  package.loaded.argparse = nil -- it reads `arg` when it is loaded, and a script may want it too
  local ok, result = xpcall(run, check.with_callers, options, _G.arg)
  if ok then
    return result and 0 or 1
  end
  io.stdout:flush()
  local rank, ranks = native.launched_as()
  io.stderr:write("tide: " .. (ranks > 1 and ("rank %d: "):format(rank) or "") .. tostring(result) .. "\n")
  return tostring(result):find("^interrupted") and 130 or 1
end
