-- Each way in which the kernel of rows shares out its work, against the CPU in f64.
local support = require "spec.support"
local tide = require "tide"

local on_gpu = support.on_gpu

-- The shape, the dimensions to reduce, and the ops that are tried there.
local CASES = {
  ["rows that share a warp"] = {{1100, 64}, 2, "norm softmax argmax"},
  ["rows of a few elements"] = {{9000, 3}, 2, "mean log_softmax"},
  ["rows of one element"] = {{17000, 1}, 2, "sum softmax"},
  ["rows that fill a warp unevenly"] = {{203, 776}, 2, "var softmax max"},
  ["rows that several warps hold"] = {{135, 4096}, 2, "std logsumexp"},
  ["odd rows that several warps hold"] = {{7, 3001}, 2, "softmax min"},
  ["rows that are read again"] = {{3, 40008}, 2, "log_softmax var"},
  ["rows in pieces"] = {{2, 280008}, 2, "softmax argmin std"},
  ["one odd row in pieces"] = {{70001}, 1, "sum logsumexp max"},
  ["rows of two dimensions"] = {{5, 6, 1208}, {1, 3}, "sum var argmax"},
  ["short columns"] = {{41, 8, 72}, 2, "sum softmax argmax"},
  ["columns that several warps hold"] = {{3, 500, 40}, 2, "softmax var max"},
  ["odd columns"] = {{2, 1500, 7}, 2, "log_softmax mean"},
  ["columns in pieces"] = {{9001, 24}, 1, "sum softmax argmin norm"},
}

local function compare(what, tolerance, op, x)
  local actual = support.results(op, {x}, tide.detach)
  for i, expected in ipairs(support.results(op, {x}, support.exact_on_cpu)) do
    support.near(actual[i], expected, tolerance, ("%s, result %d"):format(what, i))
  end
end

describe("the kernel of rows", function()
  for title, case in pairs(CASES) do
    on_gpu("reduces " .. title, function()
      local shape, dims, names = unpack(case)
      for name in names:gmatch "%S+" do
        local dtype = support.pick {"f32", "bf16", "bf16", "f16", "f64"}
        compare(name .. " in " .. dtype, name:find "arg" and 0 or support.TOLERANCE[dtype],
          function(x) return x[name](x, dims) end, tide.randn(shape, {dtype = dtype}))
      end
    end)
  end

  on_gpu("takes transposed, misaligned and expanded views", function()
    local x = tide.randn {12, 40, 65}
    for _, view in ipairs {x:permute(3, 1, 2), x:narrow(3, 2, 64), x:narrow(2, 1, 1):expand {12, 40, 65}} do
      compare("sum", 1e-5, function(a) return a:sum {1, 3}, a:argmax {1, 3} end, view)
      compare("softmax", 1e-5, function(a) return a:softmax(2) end, view)
    end
  end)

  on_gpu("multiplies, and reduces integers", function()
    compare("prod", 1e-5, function(x) return x:prod(1), x:prod(2) end, (tide.randn {300, 64} / 16):exp())
    local counts = tide.randint(0, 200, {300, 64}):to("u8")
    compare("integers", 1e-6, function(x) return x:sum(1), x:mean(2), x:max(1), x:gt(197):any(2), x:std() end, counts)
  end)

  on_gpu("keeps a spread that is tiny beside the mean", function()
    local x = tide.randn {3, 20000} + 1e6
    compare("var", 1e-4, function(a) return a:var(2), a:std(1) end, x)
  end)

  on_gpu("sums over rows, beside other work", function()
    local scaled = tide.fuse(function(x, weight) return x * weight / x:norm(-1, {keepdim = true}) end)
    for _, shape in ipairs {{9000, 8}, {700, 768}, {50, 4104}} do
      local inputs = {tide.randn(shape), tide.randn {shape[2]}}
      local first = support.results(scaled, inputs, tide.detach)
      for i, expected in ipairs(support.results(scaled, inputs, support.exact_on_cpu)) do
        support.near(first[i], expected, 1e-5)
      end
    end
  end)

  on_gpu("reaches past 2^32 elements #large", function()
    local x = tide.zeros({65537, 65536}, {dtype = "u8"})
    x[-1][-2] = 7
    assert.same({7, 65537 * 65536 - 2}, {x:sum():item(), x:argmax():item()})
    assert.same({65534, 65536}, {x:argmax(2)[-1]:item(), x:argmax(1)[-2]:item()})
  end)

  on_gpu("writes, and sums over rows, past 2^31 elements #large", function()
    local x, weight = tide.zeros({2 ^ 21 + 1, 1024}, {dtype = "bf16"}), tide.ones({1024}, {requires_grad = true})
    x[-1]:copy_(tide.randn {1024})
    support.near(x:softmax()[-1], x[-1]:softmax(), 1e-2)
    local energy = tide.fuse(function(a, b) return (a * b):square():sum(-1) end)
    support.near(tide.grad(energy(x, weight):sum(), weight), 2 * x[-1]:to("f32"):square(), 1e-5)
  end)
end)
