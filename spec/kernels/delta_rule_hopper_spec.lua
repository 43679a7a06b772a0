-- The paths of Hopper's kernels that delta_rule_spec.lua does not reach. Other cards run the same cases.
local support = require "spec.support"
local tide = require "tide"

local function inputs_of(dtype, batch, length, key_heads, heads, size, width)
  local function randn(count, channels)
    return tide.randn({batch, length, count, channels}, {dtype = dtype})
  end
  return {randn(key_heads, size), randn(key_heads, size), randn(heads, width), tide.rand {batch, length, heads},
    tide.rand {batch, length, heads} * -0.02, tide.randn {batch, heads, size, width}}
end

local function delta(q, k, v, beta, decay, state)
  return tide.delta_rule(q, k, v, {beta = beta, decay = decay, state = state, return_state = true, unit = true})
end

local function matches_cpu(what, inputs, tolerance)
  support.matches_cpu(what, tolerance or support.TOLERANCE[inputs[1]:dtype()] / 4, delta, unpack(inputs))
end

describe("delta_rule in chunks of 64", function()
  support.on_gpu("matches the CPU with heads that fill only part of their tiles", function()
    for _, sizes in ipairs {{72, 40}, {128, 200}, {24, 136}} do
      matches_cpu(table.concat(sizes, " by "), inputs_of("bf16", 1, 330, 1, 3, unpack(sizes)))
    end
  end)

  support.on_gpu("matches the CPU with more slices of the state than multiprocessors", function()
    local heads = math.ceil((tide.gpu().multiprocessors + 1) / 4)
    matches_cpu("two slices in a block", inputs_of("bf16", 1, 330, heads, heads, 128, 256))
  end)

  support.on_gpu("matches the CPU with inputs that are expanded over the batch and the heads", function()
    support.matches_cpu("expanded", support.TOLERANCE.bf16, function(...)
      local inputs = {...}
      for i, x in ipairs(inputs) do
        local shape = x:shape()
        shape[1], shape[i == 6 and 2 or 3] = 3, 2
        inputs[i] = x:clone():expand(shape)
      end
      return delta(unpack(inputs))
    end, unpack(inputs_of("bf16", 1, 130, 1, 1, 128, 128)))
  end)

  support.on_gpu("reports bad offsets in both passes, and works afterwards", function()
    local x = tide.randn({400, 2, 128}, {dtype = "bf16", requires_grad = true})
    local function pass(offsets)
      local gate = tide.full({400, 2}, 0.5)
      local out = tide.delta_rule(x, x, x, {beta = gate, decay = -gate, unit = true, offsets = support.i32(offsets)})
      return tide.grad(out, x, {grads = x:detach()})
    end
    local before = pass {0, 100, 390}
    for _, offsets in ipairs {{0, 300, 100, 400}, {0, 100, 2 ^ 30}, {0, -200, 400}, {70, 400}} do
      support.fails(function() pass(offsets) end, "delta_rule", "offsets holds")
    end
    support.near(pass {0, 100, 390}, before, 0)
  end)

  support.on_gpu("matches the CPU with negative, tiny and large values of beta among zeros", function()
    local inputs = inputs_of("f16", 1, 130, 1, 2, 64, 64)
    local choices = tide.tensor {0, -0.3, 1e-30, 1e-6, 0.7, 1, 1.999}
    inputs[4] = choices:index_select(1, tide.randint(0, 7, {260})):reshape {1, 130, 2}
    matches_cpu("mixed beta", inputs)
  end)

  support.on_gpu("stays within f16's range where a key or a query is 0 and the values are large", function()
    local q, k, v, beta, decay, state = unpack(inputs_of("f16", 1, 130, 1, 2, 64, 64))
    q:narrow(2, 50, 20):fill_(0)
    k:narrow(2, 60, 20):fill_(0)
    local function out(convert)
      return (delta(convert(q), convert(k), convert(v * 300), convert(beta), convert(decay), convert(state)))
    end
    support.near(out(tide.detach), out(support.exact_on_cpu), support.TOLERANCE.f16)
  end)

  -- The terms of a token with itself are a thousand times the gradient, and cancel.
  support.on_gpu("keeps the precision of a steep decay's gradient", function()
    local inputs = inputs_of("bf16", 1, 130, 1, 2, 128, 128)
    inputs[5]:fill_(-7)
    matches_cpu("a decay of -7", inputs)
  end)

  -- If the rows of the inverse all rounded alike, some of these would have several times the error.
  support.on_gpu("inverts chunks of equal keys with equal betas just below 2", function()
    local q, k, v, beta = unpack(inputs_of("f16", 1, 128, 1, 1, 64, 64))
    k = k:narrow(2, 1, 1):expand(k:shape())
    local function out(convert)
      return tide.delta_rule(convert(q), convert(k), convert(v), {beta = convert(beta), unit = true})
    end
    for _, value in ipairs {1.8, 1.85, 1.9, 1.95} do
      beta:fill_(value)
      support.near(out(tide.detach), out(support.exact_on_cpu), 0.025, "beta " .. value)
    end
  end)
end)
