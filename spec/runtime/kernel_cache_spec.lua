local support = require "spec.support"

-- Gives the number of kernels compiled, the output and the exit status.
local function compile(cache, target, dtype)
  local command = [[TIDE_CACHE='%s' $TIDE --compile-for %s --device cuda -e 'tide.empty(8, {dtype = "%s"}):exp()']]
  local output, status = support.shell(command:format(cache, target or "sm_90a", dtype or "f32"))
  return select(2, output:gsub("compiled [%w ]*kernels/", "")), output, status
end

describe("the kernel cache", function()
  local _, refusal = support.shell "$TIDE --compile-for sm_90a --device cuda -e ''"
  if refusal ~= 0 then
    return pending("needs a build with CUDA")
  end
  local folder, cache

  before_each(function()
    folder = support.temporary_folder()
    cache = folder .. "/new/cache"
  end)

  it("is filled with no GPU, and reused for the same target and options", function()
    assert.same({1, 0}, {(compile(cache)), (compile(cache))})
    assert.same({1, 1, 0}, {(compile(cache, "sm_80")), (compile(cache, "sm_90a", "bf16")), (compile(cache))})
    assert.matches("^" .. ("%x+%.cubin\n"):rep(3) .. "$", (support.shell(("ls '%s'"):format(cache))))
  end)

  it("reports each kernel on one line, apart from the script's output", function()
    local command = "TIDE_CACHE='%s' $TIDE --compile-for sm_80 -e 'print(tide.empty(8):exp():numel())' 2>%s/report"
    assert.same({"8\n", 0}, {support.shell(command:format(cache, folder))})
    assert.matches("^compiled [^\n]+: [1-9]%d registers, 0 bytes spilled\n$", support.read_file(folder .. "/report"))
  end)

  it("is filled without the stand-in's zeros reaching any file", function()
    local code = [[tide.save("%s/w", {w = tide.empty(2)}); tide.train.metrics("%s/m", 0) {step = 1}]]
    support.shell(("echo old >%s/w"):format(folder))
    local command = "$TIDE --compile-for sm_80 --device cuda -e '%s' && cd %s && ls && cat w"
    assert.equal("w\nold\n", (support.shell(command:format(code:format(folder, folder), folder))))
  end)

  it("rebuilds a damaged entry", function()
    compile(cache)
    local path = support.shell(("ls '%s'/*"):format(cache)):match "[^\n]+"
    local whole = support.read_file(path)
    for _, damaged in ipairs {"", whole:sub(1, 100), "?" .. whole:sub(2)} do
      local file = assert(io.open(path, "wb"))
      file:write(damaged)
      file:close()
      assert.equal(1, (compile(cache)))
      assert.equal("\127ELF", support.read_file(path):sub(1, 4))
    end
    assert.equal(0, (compile(cache)))
  end)

  it("warns and goes on when its folder cannot be written", function()
    assert(io.open(folder .. "/new", "w")):close() -- a file in the way stops root too
    local count, output, status = compile(cache)
    assert.same({1, 0}, {count, status})
    assert.matches("cannot write .*Not a directory.*writable.*set TIDE_CACHE", output)
  end)

  it("warns once and goes on when it is full, and leaves nothing behind", function()
    local command = "ulimit -f 1; TIDE_CACHE='%s' $TIDE --compile-for sm_80 --device cuda -e 'tide.ones(8):exp()'"
    local output, status = support.shell(command:format(cache))
    assert.same({1, 0}, {select(2, output:gsub("cannot write [^\n]*it is full[^\n]*set TIDE_CACHE", "")), status})
    assert.same({"", 0}, {support.shell(("ls '%s'"):format(cache))})
  end)
end)
