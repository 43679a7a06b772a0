local mpirun = require "spec.fixtures.mpirun"
local support = require "spec.support"
local tide = require "tide"
local training = require "spec.fixtures.training"

-- `send` signals a process, by default the script's own, from outside. It has arrived when `send` returns.
local PRELUDE = [[
  tide, training = require "tide", require "spec.fixtures.training"
  function send(name, process) io.popen(("kill -%s %s"):format(name, process or "$PPID")):close() end
  function run(out, action) tide.train.run(training.at_step(training.options(FOLDER, out), 2, action)) end
]]

local function script(code, folder)
  return support.temporary_file(("FOLDER = '%s' "):format(folder) .. PRELUDE .. code)
end

-- The shell reports no signal. A forced stop leaves Lua's heap, which a leak checker cannot see, holding tensors.
local function outcome(arguments)
  local command = "exec 3>&2 2>/dev/null; (LSAN_OPTIONS=detect_leaks=0 exec $TIDE --device cpu %s 2>&3); (exit $?)"
  return {support.shell(command:format(arguments))}
end

local function saved_step(out)
  local ok, _, metadata = pcall(tide.load, out .. "/checkpoint.safetensors", {return_metadata = true})
  return ok and tonumber(metadata.step)
end

describe("a script", function()
  support.on_cpu("may catch one Ctrl-C to clean up, and is ended by the next", function()
    assert.same({"false\tinterrupted\nclean\n", 0}, outcome(script "print(pcall(send, 'INT')) print 'clean'"))
    assert.same({"1\n2\ntide: interrupted\n", 130}, outcome(script "for i = 1, 9 do print(i) pcall(send, 'INT') end"))
  end)

  for name, status in pairs {INT = 130, TERM = 143} do
    support.on_cpu("that sweeps saves, cleans up and ends at SIG" .. name, training.in_folder(function(folder)
      local result = outcome(script(([[
        for i = 1, 3 do
          print(pcall(run, i, function() send "%s" end))
          tide.train.holding_signals(function() tide.save(FOLDER .. "/last", {}) print "clean" end)
        end]]):format(name), folder))
      assert.matches("^false\tinterrupted after step 2[^\n]*\nclean\n[^\t]*$", result[1])
      assert.same({status, 2, false}, {result[2], saved_step(folder .. "/1"), saved_step(folder .. "/2")})
    end))

    support.on_cpu(("gets a held SIG%s that it never asked about"):format(name), function()
      local result = outcome(script(("tide.train.holding_signals(function() send '%s' print 'held' end) print 'on'")
        :format(name)))
      assert.same({"held\n", nil, status}, {result[1]:match "^held\n", result[1]:match "\non\n", result[2]})
    end)

    support.on_cpu(("finishes swapping a folder's files at SIG%s"):format(name), function()
      local folder = support.temporary_folder()
      local result = outcome(script(([[
        local rename = os.rename
        function os.rename(...) os.rename = rename send "%s" return rename(...) end
        require("tide.files").replace_together("spec", FOLDER, {a = "A", key = "K"}, "key")]]):format(name), folder))
      assert.same({status, "AK"}, {result[2], (support.shell("cat " .. folder .. "/*"))})
    end)
  end
end)

describe("the prompt", function()
  support.on_cpu("ends a sweep at Ctrl-C and trains again, but leaves at SIGTERM", training.in_folder(function(folder)
    local result = outcome("< " .. script([[
      for i = 1, 3 do pcall(run, i, function() send "INT" end) end
      run(1, print)
      run(4, function() send "TERM" end)
      print "alive"]], folder))
    assert.matches("^interrupted\n.*interrupted after step 2[^\n]*\n", result[1])
    assert.same({143, nil}, {result[2], result[1]:match "alive"})
    for out, step in ipairs {12, false, false, 2} do
      assert.equal(step, saved_step(folder .. "/" .. out))
    end
  end))
end)

describe("tide mpirun", function()
  support.on_cpu("lets the ranks finish a slow step and save at Ctrl-C", training.in_folder(function(folder)
    local output, status = mpirun(2, "cpu", script([[
      run("out", function()
        if tide.dist.rank() == 0 then -- the parent of its parent
          send("INT", "$(cut -d' ' -f4 /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/stat)")
        end
        tide.train.holding_signals(function(signalled)
          repeat tide.sleep(0.01) until signalled()
        end)
        tide.sleep(0.5)
      end)]], folder), nil, '"$TIDE" mpirun')
    assert.same({130, 2}, {status, saved_step(folder .. "/out")}, output)
  end))

  support.on_cpu("says if there is no mpirun", function()
    assert.same({"tide: cannot start mpirun: No such file or directory\n", 127},
      {support.shell "PATH=/nowhere $TIDE mpirun -n 2 tide"})
  end)
end)
