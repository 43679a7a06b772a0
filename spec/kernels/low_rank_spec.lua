local support = require "spec.support"
local tide = require "tide"

local backward = tide.kernels.low_rank_backward

-- Against the definition, in f64 on the CPU.
local function check(dtype, rows, outputs, rank, firsts, counts, layout)
  local columns, scale, spare = 0, 1.5, layout == "spare" and 3 or 0
  for _, count in ipairs(counts) do
    columns = columns + count
  end
  local function random(...)
    return tide.randn({...}, {dtype = dtype})
  end
  local grad, low, b = random(rows, outputs + 8), random(rows, #counts * rank + spare), random(columns, rank)
  grad = grad:narrow(2, layout == "misaligned" and 2 or 9, outputs)
  local sums = tide.randn({columns, rank}, {dtype = dtype == "f64" and "f64" or "f32"})
  local expected_b, expected_low, row = support.exact_on_cpu(sums):clone(), support.exact_on_cpu(low) * 0, 1
  for i, count in ipairs(counts) do
    local part, from = support.exact_on_cpu(grad):narrow(2, firsts[i] + 1, count), (i - 1) * rank + 1
    expected_low:narrow(2, from, rank):copy_(part:matmul(support.exact_on_cpu(b):narrow(1, row, count)) * scale)
    local own = support.exact_on_cpu(low):narrow(2, from, rank)
    expected_b:narrow(1, row, count):add_(part:transpose():matmul(own) * scale)
    row = row + count
  end
  local what = ("%s %dx%d rank %d %s"):format(dtype, rows, outputs, rank, layout or "")
  local low_grad = backward(grad, low, b, sums, firsts, counts, scale)
  assert.same(low:shape(), low_grad:shape())
  if rows > 0 then
    support.near(low_grad, expected_low, support.TOLERANCE[dtype] / 3, what)
  end
  support.near(sums, expected_b, support.TOLERANCE[dtype] / 3, what)
end

describe("kernels.low_rank_backward", function()
  support.on_both("gives both gradients, for any rank and any parts", function()
    for _, dtype in ipairs(support.FLOATS) do
      check(dtype, 5, 9, 3, {0, 6}, {4, 3}, "spare")
      check(dtype, 0, 16, 8, {0}, {16})
      check(dtype, 7, 16, 8, {0}, {16}, "misaligned")
    end
    check("bf16", 1, 8, 8, {0}, {8})
    check("bf16", 300, 1200, 16, {0, 640, 1064}, {640, 24, 136})
    check("f16", 129, 520, 24, {0}, {520})
    check("f16", 40, 64, 32, {0, 32}, {32, 32})
    check("bf16", 40, 64, 40, {8}, {32})
  end)

  support.on_gpu("sums over many tiles of rows in each block", function()
    check("bf16", 128 * 45 + 3, 3600, 16, {0, 3080}, {3080, 520})
  end)

  support.on_cpu("refuses parts that do not fit", function()
    local grad, low, b, sums = tide.zeros {4, 8}, tide.zeros {4, 2}, tide.zeros {8, 2}, tide.zeros {8, 2}
    support.fails(function() backward(grad, low, b, sums, {1}, {8}, 1) end, "part 1 must lie among the columns")
    support.fails(function() backward(grad, low, b, sums, {0, 4}, {4, 4}, 1) end, "parts * rank")
    support.fails(function() backward(grad, low, b, sums, {0}, {7}, 1) end, "b must have shape [7,2]")
  end)
end)
