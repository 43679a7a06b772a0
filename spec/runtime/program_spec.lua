local support = require "spec.support"
local tide = require "tide"

local function run(arguments)
  return support.shell("$TIDE --device cpu " .. arguments)
end

local function fails(command, pattern)
  local output, status = support.shell(command)
  assert.matches(pattern, output)
  assert.equal(1, status)
end

-- Code that sends Ctrl-C's signal to its own process, from outside, once the statement after it is under way.
local INTERRUPT = "interrupter = io.popen 'sleep 0.3; kill -INT $PPID'"

describe("the command line", function()
  support.on_cpu("runs each -e in order, then the script with its arguments", function()
    local script = support.temporary_file "#!/usr/bin/env tide\nprint(x, arg[0], #arg, ...)"
    assert.same({("6\t%s\t3\t--device\ta b\t-e\n"):format(script), 0},
      {run("-e 'x = tide.ones {3}' -e 'x = x:sum():item() * 2' " .. script .. " --device 'a b' -e")})
    assert.same({"tide " .. tide.version .. "\n", 0}, {run "--version"})
  end)

  support.on_both("takes the device from --device, or else TIDE_DEVICE", function(device)
    for _, start in ipairs {"TIDE_DEVICE=%s $TIDE", "TIDE_DEVICE=other $TIDE --device %s"} do
      assert.same({device .. "\n", 0}, {support.shell(start:format(device) .. " -e 'print(tide.ones {1}:device())'")})
    end
  end)

  support.on_cpu("refuses what it cannot run", function()
    fails("TIDE_DEVICE=tpu $TIDE -e ''", "TIDE_DEVICE must be cpu or cuda, got 'tpu'")
    fails("$TIDE --device tpu -e ''", "must be one of")
    fails("CUDA_VISIBLE_DEVICES= $TIDE --device cuda -e ''", "GPU")
    fails("$TIDE --device cpu spec/missing.lua", "cannot open spec/missing.lua")
    fails("$TIDE --device cpu -e 'x = = 1'", "unexpected symbol")
  end)

  support.on_cpu("refuses to read a global that was never set", function()
    fails("$TIDE --device cpu -e 'print(modle)'", ":1: undefined global 'modle'")
    assert.same({"nil\n", 0}, {run "-e 'x = nil; print(x)'"})
  end)

  support.on_cpu("exits with the script's status, or 130 after Ctrl-C", function()
    assert.same({"", 7}, {run "-e 'os.exit(7)'"})
    fails("$TIDE --device cpu -e 'io.write \"out \"; error \"bad\"'", "^out tide: .*bad")
    local output, status = run(support.temporary_file(INTERRUPT .. "; jit.off() while true do end"))
    assert.same({"tide: interrupted", 130}, {output:match "[^\n]*", status})
  end)

  support.on_cpu("points errors at the user's line and its callers", function()
    for _, mistake in ipairs {"x + tide.ones {2}", "x[0]", "x.shap", "tide.nn.Linear(2, 2)(x)", "x:backward()"} do
      local source = "local tide = require 'tide'\nlocal function f(x)\n  local y = %s\nend\nf(tide.ones {3})"
      local script = support.temporary_file(source:format(mistake))
      local output, status = run(script)
      assert.same({script .. ":3", script .. ":5", 1},
        {output:match "^tide: (%S+): ", output:match "called from (%S+)\n$", status}, output)
    end
  end)

  support.on_cpu("says how to compare a tensor with a number, at the prompt too", function()
    fails("$TIDE --device cpu -e 'print(tide.ones {1} < 2)'", "userdata with number; .*:lt.*:item%(%)")
    fails("echo 'tide.ones {1} > 2' | $TIDE --device cpu", "number with userdata; .*:lt.*:item%(%)")
  end)

  support.on_cpu("lists the library's functions before any is used", function()
    local code = "for name in pairs(tide) do io.write(' ', name, ' ') end"
    local names = support.shell(('$TIDE --device cpu -e "%s"'):format(code))
    for _, name in ipairs {"save", "load", "capture", "KVCache", "to_dlpack", "from_dlpack"} do
      assert.matches(" " .. name .. " ", names)
    end
  end)

  support.on_cpu("refuses to sleep for a negative time", function()
    support.fails(function() tide.sleep(-1) end, "sleep: seconds must be a number from 0", "got -1")
  end)

  support.on_gpu("reports a kernel's error that the script never waited for", function()
    fails("$TIDE --device cuda -e 'tide.embedding(tide.arange(11), tide.ones {10, 4})'", "embedding")
  end)
end)

describe("the prompt", function()
  local function typed(lines, device)
    return support.shell(("$TIDE --device %s < %s"):format(device, support.temporary_file(table.concat(lines, "\n"))))
  end

  support.on_cpu("prints expressions, continues unfinished lines and keeps globals", function(device)
    local lines = {"x = tide.ones {3}", "", "function f(y)", "  return y:sum():item(), nil", "end", "f(x)", "1 +", "1"}
    assert.same({"3\tnil\n2\n", 0}, {typed(lines, device)})
  end)

  support.on_cpu("goes on after errors, and then exits with 1", function(device)
    local output, status = typed({"x = 1", "y", "x = = 2", "x", "if x then"}, device)
    assert.matches("undefined global 'y'\n.*unexpected symbol.*\n1\n.*'end' expected", output)
    assert.equal(1, status)
  end)

  support.on_cpu("keeps its variables when Ctrl-C stops endless loops", function(device)
    local output = typed({
      "x = 1", INTERRUPT .. " while true do end", INTERRUPT .. " tide.no_grad(function() while true do end end)",
      "x, (tide.ones({1}, {requires_grad = true}) * 2).requires_grad",
    }, device)
    assert.equal("interrupted\ninterrupted\n1\ttrue\n", output)
  end)

  support.on_both("names a bad lookup, and then works", function(device)
    local output = typed({
      "layer = tide.nn.Linear(4, 2)", "layer(tide.nn.Embedding(10, 4)(tide.arange(11))):sum():item()",
      "tide.ones {3}:sum():item()",
    }, device)
    assert.matches("embedding[^\n]*10[^\n]*\n3\n$", output)
  end)
end)
