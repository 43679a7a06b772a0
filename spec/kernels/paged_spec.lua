local support = require "spec.support"
local tide = require "tide"

local kernels, i32, near = tide.kernels, support.i32, support.near

-- Pools full of NaN, and a table that scatters three sequences through them.
local function new_pools(page, width, heads, size, dtype)
  local function pool()
    return tide.full({3 * width, heads, page, size}, 0 / 0, {dtype = dtype}):transpose(2, 3)
  end
  return pool(), pool(), tide.randperm(3 * width):to "i32":reshape(3, width)
end

describe("a paged cache's kernels", function()
  for _, case in ipairs {
    {page = 32, width = 9, size = 64, half = true, lengths = {257, 0, 31}, pairs = 32, options = {splits = 2}},
    {page = 128, width = 2, size = 128, half = true, lengths = {128, 200, 1}, pairs = 16, options = {window = {20, 0}}},
    {page = 4, width = 3, size = 6, lengths = {4, 10, 9}, pairs = 3, options = {softcap = 2, scale = 0.7}},
  } do
    support.on_both("write, turn and attend as on whole sequences, with heads of " .. case.size, function(device)
      local dtype = device == "cpu" and "f64" or case.half and "bf16" or "f32"
      local tolerance, like, lengths = ({f64 = 1e-12, f32 = 2e-3, bf16 = 3e-2})[dtype], {dtype = dtype}, case.lengths
      local pool_k, pool_v, pages = new_pools(case.page, case.width, 2, case.size, dtype)
      local options = require("tide.util").merged({causal = true}, case.options)
      local turning = {frequencies = tide.rand({case.pairs}, {dtype = "f64"})}
      local offsets, total = {0}, 0
      for i, length in ipairs(lengths) do
        total, offsets[i + 1] = total + length, total + length
      end
      local q, k, v = unpack(tide.randn({total + 5, 8, case.size}, like):split({4, 2, 2}, 2))
      kernels.paged_write(pool_k, pool_v, pages, i32 {0, 0, 0}, i32(lengths), k, v, {offsets = i32(offsets)})
      options.offsets = i32(offsets)
      near(kernels.paged_attention(q, pool_k, pool_v, pages, i32(lengths), options), tide.attention(q, k, v, options),
        tolerance)

      options.offsets = nil
      local step_q, step_k, step_v = unpack(tide.randn({3, 1, 8, case.size}, like):split({4, 2, 2}, 3))
      local counts, starts = i32 {1, 1, 0}, i32(lengths)
      local turned = kernels.paged_write(pool_k, pool_v, pages, starts, counts, step_k, step_v,
        {q = step_q, frequencies = turning.frequencies})
      turning.start = starts
      near(turned, step_q:rotary(turning), tolerance)
      local out = kernels.paged_attention(turned, pool_k, pool_v, pages, starts + counts, options)
      for row = 1, 3 do
        local function whole(earlier, newest)
          local parts = {earlier:narrow(1, offsets[row] + 1, lengths[row]), row < 3 and newest[row] or nil}
          return tide.cat(parts):unsqueeze(1)
        end
        near(out[row], tide.attention(turned:narrow(1, row, 1), whole(k, step_k:rotary(turning)), whole(v, step_v),
          options)[1], tolerance)
      end
    end)
  end

  support.on_both("write nothing past a table, and name bad arguments", function()
    local k, v, pages = new_pools(2, 2, 1, 4, "f32")
    local chunk = tide.ones {3, 2, 1, 4}
    kernels.paged_write(k, v, pages, i32 {3, -2, 9}, i32 {2, 2, 2}, chunk, chunk)
    assert.equal(4, k:eq(1):sum():item())
    support.fails(function() kernels.paged_attention(chunk, k, v, pages[1], i32 {1, 1, 1}) end, "pages must be")
    support.fails(function() kernels.paged_write(k, v, pages, i32 {0}, i32 {0}, chunk, chunk) end, "starts")
  end)
end)
