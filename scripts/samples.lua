-- Runs the manual's code on the CPU: the examples in doc comments, and the Lua blocks of each page that is named.
local argparse = require "argparse"
local files = require "tide.files"

local parser = argparse("tide scripts/samples.lua", "Runs the manual's samples, but not those marked `lua no-run`.")
parser:argument("pages", "Markdown files. A page's blocks run in order, as one script, in an empty folder."):args("*")
parser:flag("--examples", "Also runs each example in the library's doc comments, alone.")
local options = parser:parse(arg)

---@param word string
---@return string # for the shell
local function quoted(word)
  return "'" .. word:gsub("'", "'\\''") .. "'"
end

local first = 0
while arg[first - 1] do
  first = first - 1
end
local COMMAND = [[
program=$(realpath "$(command -v %s)") && folder=$(mktemp -d) && cd "$folder" || exit 1
output=$("$program" --device cpu -e %s 2>&1 </dev/null); status=$?
rm -rf "$folder"; [ $status = 0 ] || printf '%%s\n' "$output" | tail -n 8; exit $status]]
local ran, failed = 0, 0

---@param name string what errors call it
---@param code string
local function run(name, code)
  local script = ("return assert(load(%q, %q, 't', getfenv(1)))()"):format(code, "=" .. name)
  local status = os.execute(COMMAND:format(quoted(arg[first]), quoted(script)))
  ran = ran + 1
  if status ~= 0 and status ~= true then
    failed = failed + 1
    print("FAILED " .. name)
    io.stdout:flush()
  end
end

---@param page string
---@return string # its Lua blocks, on the lines where they stand
local function code_of(page)
  local lines, fence = {}, nil
  for line in (page .. "\n"):gmatch("(.-)\r?\n") do
    local language = line:match("^%s*```%s*(.-)%s*$")
    lines[#lines + 1] = fence == "lua" and not language and line or ""
    if language then
      fence = not fence and language or nil
    end
  end
  return table.concat(lines, "\n")
end

for _, path in ipairs(options.pages) do
  local code = code_of(files.read_text("samples", path))
  if code:find("%S") and not path:find("reference%.md$") then -- its blocks are the examples
    run(path, code)
  end
end
for path, comments in pairs(options.examples and require("tide.help.definitions").files or {}) do
  for line, comment in pairs(comments) do
    if comment.example[1] and not comment.no_run then
      local name = ("the example above %s line %d"):format(path:gsub("^lua/tide/", ""), line)
      run(name, table.concat(comment.example, "\n"))
    end
  end
end
print(("%d of %d samples ran"):format(ran - failed, ran))
os.exit(failed == 0 and 0 or 1)
