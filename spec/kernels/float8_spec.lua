local float8 = require "spec.reference.float8"
local support = require "spec.support"
local tide = require "tide"

local FORMATS, WIDE = {"f8e4m3", "f8e5m2"}, {"f32", "bf16", "f16"}
local has_products = not support.has_gpu or tide.gpu().architecture >= 89

local function on_both(name, body)
  (has_products and support.on_both or support.on_cpu)(name, body)
end

local function flat(x)
  return x:reshape {-1}:totable()
end

local function same(expected, actual)
  assert.same(expected:shape(), actual:shape())
  assert.equal(0, expected:to("f32", "cpu"):ne(actual:to("f32", "cpu")):sum():item())
end

-- What x stands for once it is quantized, in f64 on the CPU.
local function rounded(x, format)
  local values, scale = float8.quantize(format, flat(x:detach()))
  return tide.tensor(values, {dtype = "f64", device = "cpu"}):reshape(x:shape()) * scale
end

describe("quantize", function()
  support.on_both("rounds as the reference does, at any size of its values", function()
    for case = 1, 12 do
      local format, dtype = FORMATS[case % 2 + 1], case > 6 and "f32" or WIDE[case % 3 + 1]
      local size = dtype == "f16" and 100 or 10 ^ math.random(-37, 36)
      local x = support.strided((tide.randn(support.shape(case % 4, 9)) * size):to(dtype))
      local values, scale = x:quantize(format)
      local expected, expected_scale = float8.quantize(format, flat(x))
      assert.same({format, x:shape(), expected_scale, expected},
        {values:dtype(), values:shape(), scale:item(), flat(values)})
    end
  end)

  support.on_both("rounds every tie to even, and changes its scale just past the largest value", function()
    for format, last in pairs {f8e4m3 = 126, f8e5m2 = 123} do
      local ties, most = {}, float8.value(format, last)
      for code = 1, last do
        local middle = (float8.value(format, code - 1) + float8.value(format, code)) / 2
        ties[#ties + 1], ties[#ties + 2], ties[#ties + 3] = -middle, middle * (1 + 2 ^ -23), float8.value(format, code)
      end
      local x = tide.tensor(ties)
      assert.same((float8.quantize(format, flat(x))), flat((x:quantize(format))))
      assert.equal(1, select(2, tide.tensor {-most}:quantize(format)):item())
      assert.is_true(select(2, tide.tensor {-most * (1 + 2 ^ -23)}:quantize(format)):item() > 1)
    end
  end)

  support.on_both("takes zeros and empty tensors, and passes on what is not finite", function()
    assert.same({0, 0}, tide.zeros {2}:quantize "f8e4m3":totable())
    for _, shape in ipairs {{0, 5}, {5, 0}} do
      local values, scale = tide.zeros(shape):quantize "f8e4m3"
      assert.same({shape, 2 ^ -124}, {values:shape(), scale:item()})
    end
    for i, bad in ipairs {0 / 0, -math.huge} do
      local values, scale = tide.tensor {1, bad, 0}:quantize(FORMATS[i])
      assert.same({true, 3}, {scale:isnan():item(), values:isnan():sum():item()})
    end
  end)

  support.on_both("gives both layouts, padded with zeros, whatever came before", function()
    local history = tide.zeros({3}, {dtype = "i32"})
    for case, shape in ipairs {{130, 264}, {130, 264}, {257, 131}, {1, 8}, {128, 128}, {128, 128}} do
      local x = tide.rand(shape, {dtype = "bf16"}) * ({1, 1, 1e-3, 1 / 0, 50, 50})[case]
      local scale, rows, columns = tide.kernels.quantize(x, "f8e4m3",
        {by_rows = true, by_columns = true, history = history})
      local values, expected = x:to("cpu"):quantize "f8e4m3"
      if case ~= 4 then
        same(expected, scale)
        same(values:pad {0, -shape[2] % 16}, rows)
        same(values:transpose():pad {0, -shape[1] % 16}, columns)
      end
    end
  end)

  support.on_gpu("reaches past 2^31 elements #large", function()
    local x = tide.zeros({2 ^ 16 + 128, 2 ^ 15}, {dtype = "bf16"})
    x[-1][-1] = 7
    local scale, rows, columns = tide.kernels.quantize(x, "f8e4m3", {by_rows = true, by_columns = true})
    assert.same({2 ^ -6, 448, 448, 0}, {scale:item(), rows[-1][-1]:item(), columns[-1][-1]:item(), rows[-1][-2]:item()})
  end)

  support.on_cpu("refuses other dtypes, and a gradient", function()
    support.fails(function() tide.ones {2}:quantize "f16" end, "quantize: dtype must be f8e4m3 or f8e5m2, got f16")
    support.fails(function() support.i32 {1}:quantize "f8e4m3" end, "quantize: x must be f32, f16 or bf16, got i32")
    support.fails(function() tide.ones({2}, {requires_grad = true}):quantize "f8e4m3" end, "quantize: ", "detach")
  end)
end)

describe("scaled_matmul", function()
  on_both("agrees with f64, for any sizes, strides and options", function()
    for case = 1, 24 do
      local unit = case % 2 == 0 and 16 or 1
      local m, k, n = math.random(0, 40), unit * math.random(0, 9), unit * math.random(0, 9)
      local a = tide.randn({m, k}, {dtype = case % 3 == 0 and "f8e5m2" or "f8e4m3"})
      local b = tide.randn({n, k}, {dtype = case % 3 == 1 and "f8e5m2" or "f8e4m3"}):transpose()
      local scales, dtype = tide.tensor {0.3, 5}, support.pick(WIDE)
      local options = {
        a_scale = support.maybe(scales[1]), b_scale = support.maybe(scales[2]), dtype = dtype,
        fast = support.maybe(true), bias = support.maybe(tide.randn({n}, {dtype = support.pick(WIDE)})),
      }
      local expected = support.exact_on_cpu(a:to "f32"):matmul(support.exact_on_cpu(b:to "f32"))
        * (options.a_scale and 0.3 or 1) * (options.b_scale and 5 or 1)
        + (options.bias and support.exact_on_cpu(options.bias) or 0)
      if case % 4 < 2 then
        a, b = support.strided(a), support.strided(b)
      end
      local c, tolerance = a:scaled_matmul(b, options), dtype == "bf16" and 6e-3 or 1e-3
      assert.equal(dtype, c:dtype())
      support.near(c, expected, tolerance, "case " .. case)
      options.into = c
      tide.kernels.scaled_matmul(a, b, options)
      support.near(c, 2 * expected, tolerance, "sum " .. case)
    end
  end)

  support.on_cpu("names what it refuses", function()
    local x, other = tide.ones({2, 2}, {dtype = "f8e4m3"}), tide.ones({2, 2}, {dtype = "f8e5m2"})
    for text, arguments in pairs {
      ["b must be f8e4m3 or f8e5m2, got f32"] = {x, x:to "f32"}, ["both f8e5m2"] = {other, other},
      ["must be [m,k] and [k,n]"] = {x, x[1]}, ["a_scale must have shape []"] = {x, x, {a_scale = tide.ones {2}}},
      ["bias must have shape [2]"] = {x, x, {bias = tide.ones {3}}}, ["got f64"] = {x, x, {dtype = "f64"}},
      ["detach it"] = {x, x, {bias = tide.ones({2}, {requires_grad = true})}},
    } do
      support.fails(function() tide.scaled_matmul(unpack(arguments)) end, "scaled_matmul: ", text)
    end
  end)

  it("says that an older card has no FP8", function()
    local command = "$TIDE --compile-for sm_86 --device cuda -e '%s'"
    if select(2, support.shell(command:format "")) ~= 0 then
      return pending("needs a build with CUDA")
    end
    for _, code in ipairs {
      "tide.nn.fp8(tide.nn.Linear(2, 2))", 'local x = tide.empty({2, 2}, {dtype = "f8e4m3"}) x:scaled_matmul(x)',
    } do
      assert.matches("sm_89 or later, and this one is sm_86", (support.shell(command:format(code))))
    end
  end)
end)

describe("fp8_linear", function()
  on_both("multiplies the rounded matrices, forward and backward", function()
    for case, sizes in ipairs {{{2, 16}, 32, 48}, {{3, 5}, 21, 7}, {{}, 16, 1}, {{0}, 8, 16}, {{33}, 1, 32}} do
      local shape, dtype = {unpack(sizes[1])}, WIDE[case % 3 + 1]
      shape[#shape + 1] = sizes[2]
      local x, weight = support.strided(tide.randn(shape, {dtype = dtype})), tide.randn({sizes[3], sizes[2]}):to(dtype)
      local bias = tide.randn({sizes[3]}):to(dtype)
      x.requires_grad, weight.requires_grad, bias.requires_grad = case ~= 3, case ~= 5, true
      local y = x:fp8_linear(weight, bias)
      local grad = support.strided(tide.randn(y:shape(), {dtype = dtype}) / 8)
      y:backward(grad)
      local tolerance = dtype == "bf16" and 6e-3 or 1e-3
      local a, w, g = rounded(x, "f8e4m3"), rounded(weight, "f8e4m3"), rounded(grad, "f8e5m2")
      support.near(y, a:linear(w, support.exact_on_cpu(bias:detach())), tolerance, "y")
      a, g = a:reshape {-1, sizes[2]}, g:reshape {-1, sizes[3]}
      support.near(x.grad or g:matmul(w):reshape(shape), g:matmul(w):reshape(shape), tolerance, "x")
      support.near(weight.grad or g:transpose():matmul(a), g:transpose():matmul(a), 1e-3, "weight")
      support.near(bias.grad, grad:to "f64":reshape {-1, sizes[3]}:sum(1), 1e-5, "bias")
      assert.same({case ~= 3, case ~= 5}, {x.grad ~= nil, weight.grad ~= nil})
    end
  end)

  support.on_cpu("names what it refuses", function()
    local x = tide.ones {2, 3}
    support.fails(function() x:to "f64":fp8_linear(x) end, "fp8_linear: x must be", "f64")
    support.fails(function() x:fp8_linear(x:to "bf16") end, "fp8_linear: weight must be f32 [out,3]")
    support.fails(function() x:fp8_linear(x:transpose()) end, "fp8_linear: weight must be f32 [out,3]")
  end)
end)
