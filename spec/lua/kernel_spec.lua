local support = require "spec.support"
local tide = require "tide"

local on_both, on_cpu, on_gpu, fails = support.on_both, support.on_cpu, support.on_gpu, support.fails

local function each_element(values)
  return values.n / values.THREADS
end

local function add_scaled(more)
  local definition = {
    name = "add_scaled", arguments = "T y[...n], const T x[...n], f32 a", blocks = each_element,
    source = "if (i64 i = global_thread(); i < n) y[i] = convert<T>(convert<f32>(y[i]) + a * convert<f32>(x[i]));",
  }
  for key, value in pairs(more or {}) do
    definition[key] = value
  end
  return tide.kernel(definition)
end

local function on_stand_in(name, body)
  local declare = select(2, support.shell("$TIDE --compile-for sm_80 -e ''")) == 0 and on_cpu or pending
  declare(name, function()
    body(function(script)
      local path, cache = support.temporary_file(script), support.temporary_folder()
      local output, status = support.shell(("TIDE_CACHE=%s $TIDE --compile-for sm_80 %s"):format(cache, path))
      return output, status, path
    end)
  end)
end

describe("kernel", function()
  on_cpu("refuses a bad definition", function()
    for message, more in pairs {
      ["did you mean 'blocks'"] = {block = 1}, ["blocks must be a number or a function"] = {blocks = "n"},
      ["name must be letters"] = {name = "a b"}, ["cannot read the argument 'f32 *x'"] = {arguments = "f32 *x"},
      ["the type is a dtype"] = {arguments = "float x[n]"}, ["a scalar is f32"] = {arguments = "T x[n], bf16 a"},
      ["a size is a name"] = {arguments = "T x[n + 1]"}, ["two arguments are named x"] = {arguments = "T x[], T x[]"},
      ["only const, new and strided"] = {arguments = "out T x[n]"}, ["at least one tensor"] = {arguments = "f32 a"},
      ["a is a size of x"] = {arguments = "T x[a], f32 a"}, ["in capitals, got 'tile'"] = {constants = {tile = 1}},
      ["A must be a finite number"] = {constants = {A = "1; }"}}, ["from 1 to 1024"] = {constants = {THREADS = 2048}},
      ["cannot set T"] = {configurations = {{T = "f32"}}}, ["must be a list"] = {configurations = {THREADS = 32}},
    } do
      fails(function() add_scaled(more) end, "kernel_spec.lua:", message)
    end
  end)

  on_both("checks a call", function()
    local kernel, x = add_scaled(), tide.ones {2, 3}
    fails(function() kernel(x, x:to("f16"), 1) end, "add_scaled: x must be 'const T x[...n]' with T = f32, got")
    fails(function() kernel(x, x[1], 1) end, "with n = 6")
    fails(function() kernel(x, 1, 1) end, "x must be a tensor")
    fails(function() kernel(x, x) end, "a must be a number, got nil")
    fails(function() kernel(x, x, 1, 2) end, "it takes 3 arguments")
    fails(function() kernel(x, x, 1, {THREAD = 32}) end, "did you mean 'THREADS'")
    fails(function() kernel(x:transpose(1, 2), x, 1) end, "y is written, so it must be contiguous")
    fails(function() kernel(x[2], x[1], 1) end, "multiple of 16 bytes")
    fails(function() kernel(tide.ones({6}, {requires_grad = true}), x, 1) end, "requires a gradient")
    fails(function() kernel(x:to("cpu"), x, 1) end, "y is on cpu, but a kernel runs only on a GPU")
    local fixed = add_scaled {arguments = "f32 y[2, D], u8 count", constants = {D = 3}}
    fails(function() fixed(x[1], 1) end, "y must be 'f32 y[2, D]'")
    fails(function() fixed(x, 1, {D = 4}) end, "with D = 4")
    fails(function() fixed(x, 256) end, "count must be an integer that u8 holds")
  end)

  on_stand_in("points a compile error at the Lua file and line", function(run)
    local script = [=[
      local tide = require "tide"
      local kernel = tide.kernel {arguments = "f32 x[n]", blocks = 1, prelude = [[
        f32 twice(f32 a) { return 2 * b; }
      ]], source = [[
        x[0] = twice(1);
        x[1] = missing;
      ]]}
      kernel(tide.empty {2})
    ]=]
    for _, text in ipairs {script, "\239\187\191" .. script:gsub("\n", "\r\n")} do
      local output, status, path = run(text)
      assert.equal(1, status)
      assert.matches(path .. ':3: error: identifier "b" is undefined', output, 1, true)
      assert.matches(path .. ':6: error: identifier "missing" is undefined', output, 1, true)
      assert.matches(path .. ":8: kernel: ", output, 1, true)
    end
  end)

  on_stand_in("skips configurations that fail, and compiles once for each set of constants", function(run)
    local output, status = run [=[
      local tide = require "tide"
      local kernel = tide.kernel {arguments = "strided T x[n], f32 a, bool b", blocks = 1,
        configurations = {{K = 1}, {K = 2}, {K = 3}}, shared = function(v) return v.K == 2 and 2 ^ 20 or 0 end,
        source = "static_assert(K > 1); if (b) x[x_stride[0]] = a;"}
      for n = 2, 5 do
        tide.deterministic(n > 3)
        kernel(tide.empty {n}, n, true)
        io.write("chose ", kernel.configuration.K, "\n")
      end
    ]=]
    assert.equal(0, status, output)
    assert.equal(4, select(2, output:gsub("chose 3", "")))
    assert.equal(2, select(2, output:gsub("compiled kernel_kernel", "")))
  end)

  on_stand_in("and fuse compile nothing for a new number", function(run)
    local output, status = run [[
      local tide = require "tide"
      local shift, x = 0, tide.empty({64}, {dtype = "bf16", requires_grad = true})
      local fused = tide.fuse(function(a, scale) return (a * scale + shift):silu() end)
      for _, value in ipairs {1, 0.5, 0, 1e30} do
        shift = value + 1
        tide.grad(fused(x, value), x, {grads = x:detach()})
      end
    ]]
    assert.equal(0, status, output)
    assert.equal(2, select(2, output:gsub("ENTRY=fused", "")))
  end)

  on_gpu("passes tensors, strides, sizes, scalars and constants", function()
    local kernel = tide.kernel {
      arguments = "const strided T x[rows, D], f64 a, i32 b, bool negate, new OUT y[D, rows], new i64 sizes[2]",
      constants = {OUT = "f64", HALF = 0.5, BIG = 2 ^ 40}, blocks = function(v) return v.rows end,
      prelude = "f64 signed_by(bool negate, f64 value) { return negate ? -value : value; }",
      source = [=[
        if (threadIdx.x >= D) return;
        f64 value = convert<f64>(x[blockIdx.x * x_stride[0] + threadIdx.x * x_stride[1]]);
        y[threadIdx.x * rows + blockIdx.x] = convert<OUT>(signed_by(negate, value * a + b + HALF));
        sizes[0] = rows, sizes[1] = BIG + D;
      ]=],
    }
    for _, dtype in ipairs {"bf16", "i32"} do
      local x, negate = tide.arange(35):reshape({5, 7}):to(dtype), dtype == "i32"
      local y, sizes = kernel(x:transpose(1, 2), 0.1, -3, negate)
      support.near(y, (x:to("f64") * 0.1 - 2.5) * (negate and -1 or 1), 1e-12)
      assert.same({7, 2 ^ 40 + 5}, sizes:totable())
    end
    assert.equal("f16", kernel(tide.ones {1, 5}, 1, 1, false, {OUT = "f16"}):dtype())
  end)

  on_gpu("tunes without touching its outputs, and is captured", function()
    local kernel = add_scaled {configurations = {{THREADS = 32}, {THREADS = 256}}}
    local y = tide.zeros {30, 40}
    kernel(y, tide.ones({1}):expand {1200}, 2)
    assert.is_true(y:eq(2):all():item())
    local total = tide.zeros {500}
    local step = tide.capture(function(x) kernel(total, x, 1) end)
    for value = 1, 4 do
      step(tide.full({500}, value))
    end
    assert.is_true(total:eq(10):all():item())
    kernel(tide.zeros {0}, tide.zeros {0}, 1)
  end)

  on_gpu("counts as a write, and leaves the GPU usable when it does not compile", function()
    local x, y = tide.ones({4}, {requires_grad = true}), tide.ones {4}
    local total = (x * y):sum()
    fails(function() add_scaled {source = "oops"}(y, y, 1) end, "does not compile")
    add_scaled()(y, y, 1)
    assert.same({2, 2, 2, 2}, y:totable())
    fails(function() total:backward() end, "changed in place")
  end)

  on_gpu("joins autograd in its example", function()
    local output, status = support.shell("$TIDE --device cuda examples/kernel.lua")
    assert.equal(0, status, output)
    local values, gradients = output:match("5000 columns.- by (%S+), and gradients by (%S+)")
    assert.is_true(tonumber(values) < 1e-6 and tonumber(gradients) < 1e-6, output)
  end)
end)
