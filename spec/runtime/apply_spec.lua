-- The C interface that calls ops by name, through the FFI.
local ffi = require "ffi"
local support = require "spec.support"
local tide = require "tide"

ffi.cdef [[
typedef struct { void *storage; float *data; int dtype, device, rank; int64_t shape[8], stride[8]; } spec_tensor;
typedef struct {
  const char *name; const spec_tensor *tensor; double number; const char *text;
  struct { int count; int64_t at[8]; } integers;
  struct { int64_t count; const spec_tensor **at; } tensors;
} spec_argument;
const char *tide_call_named(const char *op, const spec_argument *arguments, spec_tensor *results);
void tide_release(void *storage);
]]

describe("tide_call_named", function()
  local made = {}

  local function call(op, ...)
    local results, arguments = ffi.new "spec_tensor[6]", {...}
    arguments[#arguments + 1] = {}
    local failure = ffi.C.tide_call_named(op, ffi.new("spec_argument[?]", #arguments, arguments), results)
    if failure ~= nil then
      error(ffi.string(failure), 0)
    end
    made[#made + 1] = results
    return results
  end

  local function empty(...)
    return call("empty", {name = "shape", integers = {select("#", ...), {...}}}, {name = "device", text = "cpu"})
  end

  before_each(function()
    tide.trim_memory "cpu" -- so that no collection starts under the FFI
  end)

  after_each(function()
    while made[1] do
      ffi.C.tide_release(table.remove(made)[0].storage)
    end
  end)

  it("sets each kind of argument, and the defaults of the rest", function()
    local x = empty(1, 3)
    x[0].data[0], x[0].data[1], x[0].data[2] = 1, 2, 3
    local sums = call("cumsum", {"x", x}, {name = "reverse", number = 1})
    local list = ffi.new("const spec_tensor *[2]", x, sums)
    local both = call("cat", {name = "tensors", tensors = {2, list}}, {name = "dim", number = 2})
    local y = call("mul", {"x", both}, {name = "y", number = 10})[0]
    assert.same({6, 30, 60, 30}, {tonumber(y.shape[1]), y.data[2], y.data[3], y.data[5]})
    assert.equal(0, empty()[0].rank)
  end)

  it("names what is wrong", function()
    local x = empty(2)
    support.fails(function() call "nothing" end, "nothing: there is no such op")
    support.fails(function() call "cumsum" end, "cumsum: x is missing")
    support.fails(function() call("cumsum", {"y", x}) end, "unknown argument 'y'")
    support.fails(function() call("cumsum", {name = "x", number = 1}) end, "x must be a tensor")
    support.fails(function() call("cumsum", {"x", x}, {name = "dim", number = 1.5}) end, "dim must be a whole")
    support.fails(function() call("cumsum", {"x", x}, {name = "dim", number = 2}) end, "dim is 2")
    support.fails(function() call("clone", {"x", x}, {name = "dtype", text = "f8"}) end, "dtype must be", "'f8'")
    support.fails(function() call("empty", {name = "shape", number = 3}) end, "shape must be", ".integers")
  end)
end)
