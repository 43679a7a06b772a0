-- The forward pass at sizes that fill a card, where it takes its taller tiles and blocks take many of them.
local plain_attention = require "spec.reference.plain_attention"
local support = require "spec.support"
local tide = require "tide"

local function randn(shape, dtype)
  return tide.randn(shape, {dtype = dtype or "bf16"})
end

local function check(what, q, k, v, o)
  local out, lse = tide.attention(q, k, v, require("tide.util").merged({return_lse = true}, o))
  local exact_out, exact_lse = plain_attention(q:to("f64"), k:to("f64"), v:to("f64"), nil, o)
  local error = support.relative_error(out, exact_out)
  assert.is_true(error < (q:dtype() == "f16" and 2 ^ -11 or 2 ^ -8), ("%s: the error is %g"):format(what, error))
  support.near(lse, exact_lse, 1e-4, what)
end

-- Enough for this many tiles of 64 rows on each multiprocessor.
local function batch_for(tiles, length, heads)
  return math.ceil(tiles * tide.gpu().multiprocessors / heads / math.ceil(length / 64))
end

describe("attention's forward tiles", function()
  for _, sizes in ipairs {{48, 48}, {80, 80}, {192, 128}, {256, 208}} do
    local size, value_size = unpack(sizes)
    support.on_gpu(("cover heads of %d and %d, at lengths that fit them badly"):format(size, value_size), function()
      for _, case in ipairs {
        {540, 540, heads = 1, causal = true},
        {150, 1100, heads = 6},
        {500, 290, heads = 1, causal = true},
        {385, 385, heads = 1, window = {150, 20}, splits = size == 80 and 3 or nil},
      } do
        local queries, keys = unpack(case)
        local batch = batch_for(7, queries, case.heads)
        check(("%d over %d"):format(queries, keys), randn {batch, queries, case.heads, size},
          randn {batch, keys, 1, size}, randn {batch, keys, 1, value_size},
          {causal = case.causal, window = case.window, splits = case.splits})
      end
    end)
  end

  support.on_gpu("follow a row's maximum wherever it jumps, climbs or lies far below zero", function()
    local length = 700
    local position = tide.arange(length):to("f32")
    local lifts = {
      position:eq(3) * 12, position:eq(300) * 200, position:lt(256) * 90, position * -0.1, position * 0.1,
      position * 0 - 300, position:ge(400) * -4000,
    }
    for _, dtype in ipairs {"bf16", "f16"} do
      local batch = batch_for(4, length, #lifts)
      local q, k, v = randn({batch, length, #lifts, 64}, dtype), randn({batch, length, #lifts, 64}, dtype),
        randn({batch, length, #lifts, 64}, dtype)
      q:narrow(4, 1, 1):fill_(8) -- with the scale of 1/8, a key's first element is then added to its scores
      k:narrow(4, 1, 1):copy_(tide.stack(lifts, 2):unsqueeze(3))
      check(dtype, q, k, v, {})
    end
  end)
end)
