-- Writes the API reference from the library's doc comments, which are also what `tide.help` shows.
local argparse = require "argparse"
local files = require "tide.files"
local library = require "tide.help.library"
local render = require "tide.help.render"

local parser = argparse("tide scripts/reference.lua", "Writes the API reference.")
parser:argument("file", "Where it goes.", "docs/reference.md")
parser:flag("--check", "Writes nothing, and fails if the file is stale or a public function has no description.")
local options = parser:parse(arg)

local INTRODUCTION = [[
# Reference

`scripts/reference.lua` makes this page from the doc comments in `lua/` and `types/`; `?name` shows the same text at the
[prompt](repl.md). [Rules and concepts](api.md) has what all functions share.

An argument in brackets is optional, and one with no stated type is a tensor unless the text says otherwise. An option
with no stated default is off. `tide.f(x, ...)` is also `x:f(...)` when it is an op on a tensor x.]]

-- An option that several functions share is explained once, by preference beside its declaration.
local topics, homes = library(), {}
for _, topic in ipairs(topics) do
  for _, entry in ipairs(topic.entries) do
    for _, option in ipairs(entry.options) do
      local home = homes[option]
      homes[option] = (not home or home.path ~= option.path and entry.path == option.path) and entry or home
    end
  end
end

local contents, sections, problems = {}, {}, {}
for _, topic in ipairs(topics) do
  contents[#contents + 1] = ("[%s](#%s)"):format(topic.title, topic.title:lower():gsub("[^%w_ ]", ""):gsub(" ", "-"))
  sections[#sections + 1] = "## " .. topic.title
  for _, entry in ipairs(topic.entries) do
    sections[#sections + 1] = render.markdown(entry, homes)
    if entry.text == "" and (entry.returns[1] or {note = ""}).note == "" then
      problems[#problems + 1] = ("%s has no description (%s)\n"):format(entry.name, entry.path or "native")
    end
  end
end
local page = table.concat({INTRODUCTION, table.concat(contents, ",\n"), unpack(sections)}, "\n\n") .. "\n"

if not options.check then
  files.replace("reference", options.file, page)
elseif select(2, pcall(files.read_text, "reference", options.file)):gsub("\r\n", "\n") ~= page then
  problems[#problems + 1] = options.file .. " is stale; run scripts/reference.lua\n"
end
io.stderr:write(table.concat(problems))
os.exit(options.check and problems[1] and 1 or 0)
