-- Every op that follows sequences gives each one what it gives alone, however they are laid out.
local support = require "spec.support"
local tide = require "tide"

local i32, near = support.i32, support.near

local ROWS, HEADS, SIZE, WIDTH = 300, 2, 8, 4
local LAYOUTS = {
  padded = {lengths = {5, 0, 300, 2}},
  packed = {offsets = {0, 5, 5, 290, 292}},
  ["packed and padded"] = {offsets = {0, 9, 12, 290, 292}, lengths = {5, 0, 270, 2}},
}

local function ramp(shape)
  return (tide.arange(shape[1] * shape[2]):reshape(shape):to("f32") * 0.7):sin()
end

local function conv_of_width(width)
  return {
    state = {width - 1, HEADS * SIZE},
    run = function(x, state, where)
      local y, final = tide.causal_conv1d(x:flatten(-2), ramp {HEADS * SIZE, width},
        {offsets = where.offsets, lengths = where.lengths, state = state, return_state = true, activation = "silu"})
      return y:reshape(x:shape()), final
    end,
  }
end

-- Each takes x [...,HEADS,SIZE] and a state, and gives a tensor of x's shape and a final state.
local OPS = {
  attention = {run = function(x, _, where)
    return tide.attention(x, x, x,
      {causal = true, offsets = where.offsets, q_lengths = where.lengths, k_lengths = where.lengths})
  end},
  causal_conv1d = conv_of_width(WIDTH),
  ["a wide causal_conv1d"] = conv_of_width(6),
  linear_attention = {
    state = {HEADS, SIZE, SIZE},
    run = function(x, state, where)
      return tide.linear_attention(x, x, x, {
        offsets = where.offsets, lengths = where.lengths, state = state, return_state = true, scale = 0.1,
        decay = x:select(-1, 1):abs() * -0.1,
      })
    end,
  },
}

local function tensors_of(layout)
  return {
    offsets = layout.offsets and support.strided(i32(layout.offsets)),
    lengths = layout.lengths and support.strided(i32(layout.lengths)),
  }
end

-- The real rows of sequence i.
local function part(x, layout, i)
  local offsets = layout.offsets
  local length = layout.lengths and layout.lengths[i] or offsets[i + 1] - offsets[i]
  return offsets and x:narrow(1, offsets[i] + 1, length) or x[i]:narrow(1, 1, length)
end

local function rows_for(layout)
  return layout.offsets and {ROWS, HEADS, SIZE} or {4, ROWS, HEADS, SIZE}
end

for name, op in pairs(OPS) do
  describe(name, function()
    for kind, layout in pairs(LAYOUTS) do
      support.on_both("gives each of " .. kind .. " sequences what it gives alone, and 0 for padding", function()
        local x = tide.randn(rows_for(layout), {requires_grad = true})
        local state = op.state and tide.randn({4, unpack(op.state)}, {requires_grad = true})
        local mix, real, loss = tide.randn(x:shape()), tide.zeros(x:shape()), 0
        local y, final = op.run(x, state, tensors_of(layout))
        for i = 1, 4 do
          local alone, alone_final = op.run(part(x, layout, i):unsqueeze(1), state and state:narrow(1, i, 1), {})
          near(part(y, layout, i), alone[1], 1e-4, "sequence " .. i)
          loss = loss + (alone[1] * part(mix, layout, i)):sum() + (state and alone_final:sin():sum() or 0)
          part(real, layout, i):fill_(1)
          if state then
            near(final[i], alone_final[1], 1e-4, "state " .. i)
          end
        end
        assert.equal(0, (y * (1 - real)):abs():max():item())
        local grads = tide.grad((y * mix):sum() + (state and final:sin():sum() or 0), {x, state})
        for i, expected in ipairs(tide.grad(loss, {x, state})) do
          near(grads[i], expected, 1e-3, "gradient " .. i)
        end
        near(op.run(x:masked_fill(real:eq(0), 0 / 0), state, tensors_of(layout)), y, 0, "with NaN as padding")
      end)
    end

    support.on_both("refuses bad offsets and lengths", function()
      local x, state = tide.ones {6, HEADS, SIZE}, op.state and tide.ones {2, unpack(op.state)}
      for message, where in pairs {
        ["offsets holds 1, but must start at 0"] = {offsets = i32 {1, 2, 6}},
        ["offsets holds 3, but"] = {offsets = i32 {0, 4, 3}},
        ["offsets holds 7, but"] = {offsets = i32 {0, 4, 7}},
        ["offsets must be i32"] = {offsets = tide.arange(3)},
        ["offsets must be [sequences+1]"] = {offsets = i32 {{0, 4, 6}}},
        ["lengths holds 3"] = {offsets = i32 {0, 4, 6}, lengths = i32 {4, 3}},
        ["lengths holds -1"] = {offsets = i32 {0, 4, 6}, lengths = i32 {-1, 2}},
        ["lengths must have shape [2]"] = {offsets = i32 {0, 4, 6}, lengths = i32 {1}},
      } do
        support.fails(function() op.run(x, state, where) end, message)
      end
    end)
  end)
end

describe("an update", function()
  support.on_both("leaves the state of a sequence of length 0, and gives it 0", function()
    local x, weight = tide.randn {3, HEADS, SIZE}, tide.randn {HEADS * SIZE, WIDTH}
    for shape, update in pairs {
      [{3, WIDTH - 1, HEADS * SIZE}] = function(state, options)
        return tide.causal_conv1d_update(x:flatten(-2), state, weight, options)
      end,
      [{3, HEADS, SIZE, SIZE}] = function(state, options)
        return tide.linear_attention_update(x, x, x, state, options)
      end,
    } do
      local before = tide.randn(shape)
      local state, expected_state = before:clone(), before:clone()
      local y, expected = update(state, {lengths = i32 {1, 0, 1}}), update(expected_state)
      expected[2]:zero_()
      expected_state[2]:copy_(before[2])
      near(y, expected, 0)
      near(state, expected_state, 0)
    end
  end)
end)

describe("rotary", function()
  support.on_both("restarts at each offset, from each sequence's start", function()
    local layout, starts = LAYOUTS.packed, {7, 1, 1000, 0}
    local x, mix = tide.randn(rows_for(layout), {requires_grad = true}), tide.randn(rows_for(layout))
    for _, start in ipairs {3, i32(starts)} do
      local y = x:rotary {offsets = i32(layout.offsets), start = start}
      local grad = tide.grad((y * mix):sum(), {x})[1]
      for i = 1, 4 do
        local alone = part(x, layout, i):unsqueeze(1):rotary {start = start == 3 and 3 or starts[i]}[1]
        near(part(y, layout, i), alone, 1e-6)
        near(part(grad, layout, i), part(tide.grad((alone * part(mix, layout, i)):sum(), {x})[1], layout, i), 1e-6)
      end
    end
    support.fails(function() x:rotary {offsets = i32 {0, 4, 3}} end, "rotary", "offsets holds 3")
    support.fails(function() x:rotary {offsets = i32 {0, 4}, start = i32 {1, 2}} end, "start must have shape [1]")
    support.fails(function() x:rotary {offsets = i32 {0, 4}, positions = tide.arange(ROWS)} end, "only one of")
    support.fails(function() x:unsqueeze(1):rotary {offsets = i32 {0, 4}} end, "x must be [total,H,D]")
  end)
end)

describe("a KVCache", function()
  for kind, layout in pairs(LAYOUTS) do
    support.on_both("takes a chunk of " .. kind .. " sequences after what it holds", function()
      for dtype, tolerance in pairs {f32 = 1e-4, bf16 = 3e-2} do
        local past, x = tide.randn({4, 7, HEADS, SIZE}, {dtype = dtype}), tide.randn(rows_for(layout), {dtype = dtype})
        local cache = tide.KVCache {batch = 4, capacity = 307, heads = HEADS, size = SIZE, dtype = dtype}
        local held, where = {3, 7, 0, 6}, tensors_of(layout)
        cache.k:fill_(0 / 0)
        cache.v:fill_(0 / 0)
        cache:append(past, -past, {lengths = i32(held)}):append(x, -x, where)
        local out = cache:attend(x, {offsets = where.offsets, q_lengths = where.lengths})
        for i = 1, 4 do
          local new = part(x, layout, i):unsqueeze(1)
          local all = tide.cat({past:narrow(1, i, 1):narrow(2, 1, held[i]), new}, 2)
          assert.equal(all:size(2), cache.lengths[i]:item())
          near(cache.k[i]:narrow(1, 1, all:size(2)), all[1], 0)
          near(part(out, layout, i), tide.attention(new, all, -all, {causal = true})[1], tolerance)
        end
      end
    end)
  end

  support.on_both("changes nothing for a packed chunk that it refuses", function()
    local cache, x = tide.KVCache {batch = 2, capacity = 3, heads = 1, size = 4}, tide.ones {5, 1, 4}
    for message, offsets in pairs {
      ["needs 4 rows"] = {0, 1, 5}, ["offsets holds 1,"] = {0, 2, 1}, ["offsets must have shape [3]"] = {0, 2},
    } do
      support.fails(function() cache:append(x, x, {offsets = i32(offsets)}) end, "kv_cache_append", message)
      assert.same({{0, 0}, 0}, {cache.lengths:totable(), cache.k:sum():item()})
    end
  end)

  support.on_both("is truncated by a number, a list or a tensor, and never grows", function()
    local cache, x = tide.KVCache {batch = 3, capacity = 9, heads = 1, size = 4}, tide.ones {3, 9, 1, 4}
    cache:append(x, x, {lengths = i32 {9, 4, 8}})
    assert.same({7, 4, 7}, cache:truncate(7).lengths:totable())
    assert.same({6, 4, 7}, cache:truncate {6, 2 ^ 40, 7}.lengths:totable())
    assert.same({5, 3, 6}, cache:truncate(cache.lengths - 1).lengths:totable())
    assert.same({0, 3, 2}, cache:truncate(tide.tensor({0, 2 ^ 32, 2}, {dtype = "i64"})).lengths:totable())
    for message, lengths in pairs {
      ["at least 0, got -1"] = -1, ["got 1.5"] = {1.5, 1, 1}, ["a list of 3"] = {1}, ["holds -2"] = i32 {0, -2, 1},
      ["must be i32"] = tide.ones {3}, ["shape [3]"] = i32 {1},
    } do
      support.fails(function() cache:truncate(lengths) end, "truncate", message)
    end
    assert.same({0, 3, 2}, cache.lengths:totable())
  end)
end)
