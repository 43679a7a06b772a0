local files = require "tide.files"
local native = require "tide.native"
local stopped_at = require "spec.fixtures.stopped_at"
local support = require "spec.support"
local tide = require "tide"

local on_cpu, fails = support.on_cpu, support.fails

describe("files", function()
  local folder

  before_each(function()
    folder = support.temporary_folder()
  end)

  local function shell(command)
    return (support.shell(("cd %s || exit; export LC_ALL=C; %s"):format(folder, command)):gsub("\n", " "))
  end

  on_cpu("leave no draft when their writer is killed, or none once they are written again", function()
    local function kill_writer(path, setup)
      local script = support.temporary_file(([[
        local native = require "tide.native"
        %s
        require("tide.files").replace("spec", %s, function(file)
          file:write("half")
          file:flush()
          require("spec.fixtures.training").send(9)()
        end)]]):format(setup, path))
      assert.equal(137, select(2, support.shell(("($TIDE --device cpu %s %s); (exit $?)"):format(script, folder))))
    end
    local probe = assert(io.tmpfile())
    kill_writer('arg[1] .. "/a"', "")
    assert.equal(native.reopen_unnamed(probe, folder) and "0 " or "1 ", shell "ls | wc -l")
    probe:close()
    for _, path in ipairs {'arg[1] .. "/a"', 'arg[1] .. "/a." .. native.process_id() .. ".partial"'} do
      kill_writer(path, "function native.reopen_unnamed() return false end") -- as on NFS
      assert.matches("%.partial ", shell "ls")
      files.replace("spec", folder .. "/a", "new")
      assert.equal("a ", shell "ls")
    end
  end)

  on_cpu("are written through a link that the user names, but not into a cache or another hard link", function()
    local blob = ("0a"):rep(32)
    shell(("echo old | tee plain hard %s; ln -s plain a; ln -s %s b; ln hard c"):format(blob, blob))
    for _, name in ipairs {"a", "b", "c"} do
      files.replace("spec", folder .. "/" .. name, "new\n")
    end
    assert.equal("new new new new old old ./a ", shell("cat a b c plain hard " .. blob .. "; find . -type l"))
  end)

  on_cpu("replace the links in a folder that they are written into together", function()
    shell "echo old >blob; chmod 600 blob; for name in a b c; do ln -s blob $name; done; ln -s nowhere d; ln -s no e"
    files.replace_together("spec", folder, {a = "new\n", b = "old\n", c = false, d = "new\n", e = false}, "a")
    assert.equal("a b blob d new old old new 600 ", shell "ls; cat a b blob d; stat -c %a a; find . -type l")
  end)

  on_cpu("that were cut short together say so, and can be finished as they say", function()
    local new, notes = {a = "A\n", key = "K\n", gone = false, ["in/z"] = "Z\n"}, 0
    for step = 1, math.huge do
      shell "rm -rf *; echo a >a; echo k >key; echo g >gone"
      local stopped = stopped_at(step, files.replace_together, "spec", folder, new, "key")
      local ok, problem = pcall(files.read_text, "spec", folder .. "/key")
      if not ok then
        local suffix = assert(problem:match("key: a save .* was cut short; save again, or take (%S+) off"), problem)
        shell(("for name in $(find . -name '*%s'); do mv $name ${name%%%s}; done; rm -f gone"):format(suffix, suffix))
        notes = notes + 1
      end
      local found = shell "cat a key gone in/z 2>/dev/null"
      assert.is_true(found == "A K Z " or ok and stopped and found == "a k g ", found)
      if not stopped then
        break
      end
    end
    assert.is_true(notes > 0)
  end)

  on_cpu("stay as they were if any of those written together fails", function()
    shell "echo a >a; echo k >key; mkdir z"
    fails(function() files.replace_together("spec", folder, {a = "A", key = "K", z = "Z"}, "key") end,
      "spec: cannot write " .. folder .. "/z: it is not a regular file")
    assert.equal("a key z a k ", shell "ls; cat a key")
  end)

  on_cpu("name a Git LFS pointer, and a link that leads nowhere, in every reader", function()
    local pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:" .. ("0a"):rep(32) .. "\nsize 1234\n"
    shell "ln -s ../blobs/gone link"
    for _, reader in ipairs {tide.load, tide.tokenizer.load, tide.data.tokens, tide.data.text} do
      for _, text in ipairs {pointer, (pointer:gsub("\n", "\r\n"))} do
        fails(function() reader(support.temporary_file(text)) end, "it is a Git LFS pointer", "git lfs pull")
      end
      fails(function() reader(folder .. "/link") end, "No such file or directory (it is a link to ../blobs/gone)")
    end
  end)

  on_cpu("are read whole from a pipe", function()
    local command = [[echo piped | $TIDE -e 'io.write(require("tide.files").read_text("spec", "/dev/stdin"))']]
    assert.same({"piped\n", 0}, {support.shell("export TIDE_DEVICE=cpu; " .. command)})
  end)
end)
