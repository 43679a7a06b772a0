local support = require "spec.support"
local tide = require "tide"

local i32 = support.i32

-- Squares of 150 that are hidden, shown or random, so that a kernel meets steps of each kind.
local function patchwork(shape)
  local kinds = tide.randint(0, 3, {shape[1], shape[2], 4, 4})
  for axis = 3, 4 do
    kinds = kinds:index_select(axis, tide.arange(shape[axis]):floor_divide(150))
  end
  return tide.rand(shape):lt(kinds / 2)
end

describe("attention's mask", function()
  for _, family in ipairs {"best", "mma"} do
    support.on_gpu(("matches the CPU in family %s, however it broadcasts"):format(family), function()
      local queries, keys = 333, 470
      local function check(what, mask, o, rows)
        local function heads(length, count)
          return tide.randn(o.q_offsets and {length, count, 64} or {2, length, count, 64}, {dtype = "f16"})
        end
        support.matches_cpu(what, 2e-3, function(q, k, v)
          local options = {family = family, mask = mask:to(q:device())}
          for name, value in pairs(o) do
            options[name] = type(value) == "userdata" and value:to(q:device()) or value
          end
          return tide.attention(q, k, v, options)
        end, heads(rows or queries, 2), heads(keys, 1), heads(keys, 1))
      end
      check("whole", patchwork {2, 2, queries, keys}, {})
      check("by keys", patchwork {2, 1, 1, keys}, {causal = true})
      check("by queries", patchwork {1, 2, queries, 1}, {k_lengths = i32 {keys, 200}})
      check("transposed", patchwork({1, 1, keys, queries}):transpose(), {window = {200, 100}, deterministic = true})
      local packed = {q_offsets = i32 {0, 141, 330}, k_offsets = i32 {0, 7, keys}}
      check("packed", patchwork({1, 2, queries, keys})[1], packed)
      check("with visible", patchwork {1, 1, queries, keys}, {visible = function(_, _, i, j) return (i - j):lt(90) end})
      check("decoding", patchwork {2, 2, 2, keys}, {splits = 2}, 2)
    end)
  end

  for _, sizes in ipairs {{64, 192}, {576, 512}} do
    local size, value_size = unpack(sizes)
    support.on_gpu(("goes with sinks, score and packing, for heads of %d and %d"):format(size, value_size), function()
      local mask, like = patchwork({1, 2, 200, 260})[1], {dtype = "bf16"}
      support.matches_cpu("all together", support.TOLERANCE.bf16 / 2, function(q, k, v, sinks)
        local device = q:device()
        return tide.attention(q, k, v, {
          mask = mask:to(device), sinks = sinks, causal = true, return_lse = true,
          q_offsets = i32({0, 70, 70, 195}):to(device), k_offsets = i32({0, 150, 160, 255}):to(device),
          score = function(score, _, head) return score * (1 + 0.5 * head) end,
        })
      end, tide.randn({200, 2, size}, like), tide.randn({260, 1, size}, like), tide.randn({260, 1, value_size}, like),
        tide.tensor {1, 4})
    end)
  end
end)
