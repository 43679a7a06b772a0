local support = require "spec.support"
local tide = require "tide"

local kernels, i32, near, merged = tide.kernels, support.i32, support.near, require("tide.util").merged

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
      local options = merged({causal = true}, case.options)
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

  for _, case in ipairs {
    {size = 64, group = 4, pairs = 32, lengths = {0, 30, 415}},
    {size = 64, group = 7, pairs = 8, lengths = {3000, 63, 383}, dtype = "f16", options = {scale = -0.3}},
    {size = 128, group = 16, pairs = 64, lengths = {700, 1, 94}, options = {splits = 3}},
    {size = 64, group = 2, pairs = 32, lengths = {9000, 2, 400}, options = {splits = 12}},
    {size = 128, group = 2, lengths = {300, 33, 64}, heads = 360},
    {size = 256, group = 16, lengths = {1200, 5, 64}, heads = 1, options = {splits = 12}},
    {size = 80, group = 1, lengths = {500, 40, 190}, options = {window = {44, 0}}},
    {size = 256, group = 2, pairs = 32, lengths = {31, 900, 300}, options = {window = {300, -1}, splits = 8}},
    {size = 8, group = 9, pairs = 1, lengths = {100, 2000, 5}, heads = 50},
  } do
    local name = ("step in one kernel on Hopper, with heads of %d in groups of %d"):format(case.size, case.group)
    support.on_gpu(name, function()
      local heads, like, exact = case.heads or 2, {dtype = case.dtype or "bf16"}, support.exact_on_cpu
      local longest = math.max(unpack(case.lengths))
      local pool_k, pool_v, pages = new_pools(32, math.floor(longest / 32) + 2, heads, case.size, like.dtype)
      local starts = i32(case.lengths)
      local keys, values = unpack(tide.randn({2, 3, longest, heads, case.size}, like):unbind())
      local frequencies = case.pairs and tide.rand({case.pairs}, {dtype = "f64"})
      local function step(token, counts)
        local q, k, v = unpack(token:split({case.group * heads, heads, heads}, 3))
        local out = kernels.paged_step(pool_k, pool_v, pages, starts, counts, q, k, v,
          merged(case.options, {frequencies = frequencies}))
        starts:add_(counts)
        return out
      end
      local function new_token() return tide.randn({3, 1, (case.group + 2) * heads, case.size}, like) end
      if tide.gpu().architecture ~= 90 then
        return support.fails(function() step(new_token(), i32 {1, 1, 1}) end, "paged_step", "Hopper")
      end
      kernels.paged_write(pool_k, pool_v, pages, i32 {0, 0, 0}, starts, keys, values)
      local seen = {}
      for row, length in ipairs(case.lengths) do
        seen[row] = {exact(keys[row]:narrow(1, 1, length)), exact(values[row]:narrow(1, 1, length))}
      end
      -- In a graph, the first step reads its pages early, and the second must not.
      local twice = tide.capture(function(first, second, counts) return step(first, counts), step(second, counts) end)
      for _, counts in ipairs {{1, 1, 1}, {1, 0, 1}, {0, 1, 1}} do
        local tokens = {new_token(), new_token()}
        for turn, out in ipairs {twice(tokens[1], tokens[2], i32(counts))} do
          for row, earlier in ipairs(seen) do
            local q, k, v = unpack(exact(tokens[turn]):narrow(1, row, 1):split({case.group * heads, heads, heads}, 3))
            local turning = frequencies and {frequencies = frequencies:to "cpu", start = #earlier[1]}
            q, k = turning and q:rotary(turning) or q, turning and k:rotary(turning) or k
            if counts[row] > 0 then
              earlier[1], earlier[2] = tide.cat {earlier[1], k[1]}, tide.cat {earlier[2], v[1]}
            end
            local expected = tide.attention(q, earlier[1]:unsqueeze(1), earlier[2]:unsqueeze(1), case.options)
            near(out[row], expected[1] * counts[row], support.TOLERANCE[like.dtype], "row " .. row)
          end
        end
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
