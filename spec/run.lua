-- Runs busted inside tide, from the repository's root. Its modules may be installed, or in lua/ beside the program.
local first = 0
while arg[first - 1] do
  first = first - 1
end
_G.TIDE_PROGRAM = arg[first]
local bundled = (arg[first]:match("^(.*)/") or ".") .. "/lua/"
package.path = ("./?.lua;%s?.lua;%s?/init.lua;%s"):format(bundled, bundled, package.path)
package.cpath = bundled .. "?.so;" .. package.cpath

-- busted forgets the modules that a spec file loads, and tide must be loaded only once.
local tide = require "tide"
assert(tide.nn and tide.optim and tide.data and tide.models and tide.Progress and require "tide.format")
assert(require "tide.plan" and require "tide.plan.tracer" and require "tide.generate")

-- When specs fail, busted reports them and then raises nil.
local passed, problem = pcall(function()
  require("busted.runner")({standalone = false})
end)
if not passed then
  assert(problem == nil, problem)
  os.exit(1, true)
end
