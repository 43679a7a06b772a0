local support = require "spec.support"
local tide = require "tide"

local describe_value = require("tide.help.describe").value
local render = require "tide.help.render"

local function help(code)
  return (support.shell("$TIDE --device cpu -e " .. ("%q"):format("tide.help(" .. code .. ")")))
end

local function names(list)
  local found = {}
  for i, item in ipairs(list) do
    found[i] = item.name
  end
  return found
end

describe("help", function()
  support.on_cpu("reads a function's text, arguments, inherited options, results and example", function()
    local entry = describe_value(dofile(support.temporary_file(([[
---@class spec.Base
---@field eps? number by default 1e-5
---@field package secret string

---@class spec.Options: spec.Base
---@field hook? fun(a: integer, b: string): boolean, integer runs a | b

---Scales x * y <b>.
---
---Example:
---    if x then
---      scale(x)
---    end
---@param x table<string, integer> the input,
---  in full
---@param options? spec.Options
---@return tide.Tensor y of x's shape
local function scale(x, options) end
return scale]]):gsub("\n", "\r\n"))))
    assert.equal("scale(x, [options])", render.signature(entry))
    assert.same({name = "x", type = "table<string, integer>", note = "the input, in full", optional = false},
      entry.params[1])
    assert.same({"hook", "eps"}, names(entry.options))
    assert.same({{name = "y", type = "tide.Tensor", note = "of x's shape"}}, entry.returns)
    assert.equal("if x then\n  scale(x)\nend", entry.example)
    assert.matches("Scales x \\* y \\<b>.", render.markdown(entry), 1, true)
    assert.matches("boolean, integer` | runs a \\| b |", render.markdown(entry), 1, true)
    local elsewhere = render.markdown(entry, {[entry.options[2]] = {name = "shift"}})
    assert.matches("| `hook` | ", elsewhere, 1, true)
    assert.matches("\n\nOptions: `eps` as for `shift`.\n", elsewhere, 1, true)
  end)

  support.on_cpu("leaves an indented formula as it is", function()
    local source = "---A * b:\n---\n---    a * b\n---\n---Or * so:\n---\n---    b * a\nreturn function() end"
    assert.equal("### `function()`\nA \\* b:\n\n    a * b\n\nOr \\* so:\n\n    b * a",
      render.markdown(describe_value(dofile(support.temporary_file(source)))))
  end)

  support.on_cpu("describes functions that are native, made by others, or wrapped", function()
    assert.matches("^tide.exp%(x%)\n  e to the power x", help "tide.exp")
    assert.matches("^tide.zeros%(shape, %[options%]%).*requires_grad.*Example:", help "tide.zeros")
    assert.matches("^Tensor:size%(dim%)\n  The size of one", help "'size'")
    assert.matches("^Optimizer:step%(%)\n  Updates", help "'Optimizer:step'")
    assert.matches("^Decoder:loss%(ids, targets", help "'loss'")
    assert.matches("^tide.nn.Module%(name, %[parent%]%)", help "tide.nn.Module")
    assert.matches("^Module:load_state%(tensors", help "tide.nn.Linear(1, 1).load_state")
    assert.matches("^tide.nn.Linear%(inputs, outputs.*Linear:forward%(x%)", help "'nn.Linear'")
    assert.matches("Names:\n.* attention .* optim ", (help(""):gsub("\n ", "\n  "):gsub("(%w)\n", "%1 ")))
  end)

  support.on_cpu("explains every option of attention, in lines that fit a terminal", function()
    local entry = describe_value(tide.attention)
    assert.is_true(#entry.options > 20)
    for _, option in ipairs(entry.options) do
      assert.are_not.equal("", option.note, option.name)
    end
    for line in render.plain(entry):gmatch("[^\n]+") do
      assert.is_true(#line <= 120, line)
    end
    assert.matches("^tide.bench%(fn, %[options%]%)\n  Times a function.*flush.*Example:", help "tide.bench")
  end)

  support.on_cpu("refuses what it cannot describe", function()
    support.fails(function() tide.help(3) end, "help: subject must be", "got 3")
    support.fails(function() tide.help("sofmax") end, "did you mean 'softmax'")
  end)
end)

describe("the reference", function()
  support.on_cpu("has every public name once, and knows when it is stale", function()
    local path = support.temporary_file()
    assert.matches("is stale", (support.shell("$TIDE scripts/reference.lua --check " .. path)))
    assert.equal(0, select(2, support.shell("$TIDE scripts/reference.lua " .. path)))
    assert.is_nil(support.shell("$TIDE scripts/reference.lua --check " .. path):find("is stale"))
    local page = support.read_file(path)
    for _, name in ipairs {"tide.exp", "Tensor:item", "tide.nn.Linear", "Module:eval", "Optimizer:step", "tide.help"} do
      assert.equal(1, select(2, page:gsub("### `" .. name .. "%(", "")), name)
    end
    assert.matches("### `tide.attention%([^#]*| `causal` |", page)
    assert.matches("### `KVCache:attend%([^#]*`generator` as for `tide.attention`", page)
  end)

  support.on_cpu("fails its check for a function with no description", function()
    local output, status = support.shell("$TIDE -e 'function tide.optim.bare() end' scripts/reference.lua --check")
    assert.matches("tide.optim.bare has no description", output)
    assert.equal(1, status)
  end)
end)

describe("the samples script", function()
  support.on_cpu("runs a page's blocks in order in an empty folder, and names the line that fails", function()
    local good = "```lua\nlocal x = tide.ones {1}\nassert(not io.open 'meson.build')\n```\n```lua no-run\n?\n```\n"
      .. "```sh\nls -l\n```\n```lua\nassert(x:item() == 1)\n```\n"
    local page = support.temporary_file(good)
    assert.same({"1 of 1 samples ran\n", 0}, {support.shell("$TIDE scripts/samples.lua " .. page)})
    local bad = support.temporary_file(good .. "```lua\nerror 'wrong'\n```\n")
    local output, status = support.shell("$TIDE scripts/samples.lua " .. bad)
    assert.matches(bad .. ":15: wrong", output, 1, true)
    assert.matches("FAILED " .. bad .. "\n0 of 1 samples ran\n", output, 1, true)
    assert.equal(1, status)
  end)
end)
