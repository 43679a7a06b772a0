local support = require "spec.support"

local DEFINITION = [[
local autograd = require "tide.autograd"
local check = require "tide.check"
local kernels = require("tide.native").kernels

local ops = {}
local shift_options = check.options "ops.shift"

---Adds a constant.
---@param x tide.Tensor
---@param options? {by: number?, twice: boolean?}
---@return tide.Tensor
function ops.shift(x, options)
  options = shift_options("shift", options)
  local y = kernels.shift_forward(x, {by = (options.by or 1) * (options.twice and 2 or 1)})
  return autograd.tracks(x) and autograd.record(y, {backward = function(_, grad) return grad end}, x) or y
end

return {ops = ops}
]]

-- The build links every kernels/*/*.c and puts every lua/tide/*/*.lua in package.preload. Here the loader does both.
local USE = [[
package.preload["tide.ops.shift"] = loadfile(...)
local tide = require "tide"
local x = tide.tensor({1}, {requires_grad = true})
x:shift():sum():backward()
print(tide.shift(x, {by = 2, twice = true}):item(), x.grad:item())
print(pcall(tide.shift, x, {twise = true}))
tide.help "shift"
print(require("tide.help.kernel_types"):match("@field shift_forward[^\n]*"))
]]

describe("a new op", function()
  support.on_cpu("is a function and a method, with checked options, help and types, though no list names it", function()
    local library = support.temporary_folder() .. "/new_op.so"
    assert.same({"", 0}, {support.shell("cc -shared -fPIC -I. spec/fixtures/new_op.c -o " .. library)})
    local command = "ASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0 LD_PRELOAD=%s $TIDE --device cpu %s %s"
    local output, status = support.shell(command:format(library, support.temporary_file(USE),
      support.temporary_file(DEFINITION)))
    assert.equal(0, status, output)
    assert.matches("^5\t1\nfalse\t[^\n]*shift: unknown option 'twise'; did you mean 'twice'", output)
    assert.matches("tide.shift%(x, %[options%]%)\n  Adds a constant.*Options:\n  by +number\n  twice +boolean", output)
    assert.matches("shift_forward fun(x: tide.Tensor, options?: {by: (number)?})", output, 1, true)
  end)

  support.on_cpu("has its kernel's variants compiled, and is refused if it forgets them", function()
    local root = support.temporary_folder()
    local command = ("cd %s && $TIDE --device cpu $OLDPWD/scripts/kernels.lua"):format(root)
    command = 'TIDE=$(realpath "$(command -v $TIDE)"); ' .. command
    support.shell(("mkdir -p %s/kernels/shift && touch %s/kernels/shift/shift.cu"):format(root, root))
    assert.matches("cannot open kernels/shift/variants.lua", (support.shell(command)), 1, true)
    support.shell(("echo 'print((...)({2}):size(1))' > %s/kernels/shift/variants.lua"):format(root))
    assert.same({"2\n", 0}, {support.shell(command)})
  end)
end)
