local reference = require "spec.reference.causal_conv1d"
local support = require "spec.support"
local tide = require "tide"

local conv, maybe, pick, random = tide.causal_conv1d, support.maybe, support.pick, support.random

local i32 = support.i32

local function channel_first(x)
  return x:transpose(-1, -2):contiguous():transpose(-1, -2)
end

local LAYOUTS = {tide.contiguous, channel_first}

-- Cuts the rows into random sequences, some empty, and padding. Gives their spans, and the option that describes them.
local function random_sequences(packing, rows, length)
  local spans, values = {}, {offsets = {0}, sequence_ids = {}, positions = {}}
  for row = 1, rows do
    local used, ids, positions = 0, {}, {}
    repeat
      local count = packing and math.min(math.random(0, 7), length - used) or length
      spans[#spans + 1] = {(row - 1) * length + used, count}
      for i = 1, count do
        ids[used + i], positions[used + i] = #spans, i - 1
      end
      used = used + count
      table.insert(values.offsets, used)
    until used >= length - 2
    for i = used + 1, length do
      ids[i], positions[i] = -1, -1
    end
    values.sequence_ids[row], values.positions[row] = ids, positions
  end
  return spans, packing and {[packing] = support.strided(i32(values[packing]))} or {}
end

-- Outputs and gradients, with the inputs as they are.
local function results(op, ...)
  return support.results(op, {...}, function(x) return x end)
end

describe("causal_conv1d", function()
  support.on_both("follows its definition under random options", function(device)
    for case = 1, device == "cpu" and 120 or 12 do
      local packing, dtype = ({"offsets", "sequence_ids", "positions"})[case % 5], support.FLOATS[case % 4 + 1]
      local rows, length = packing == "offsets" and 1 or math.random(3), pick {1, 2, 7, 8, 24}
      local channels, width = pick {1, 3, 8}, pick {1, 2, 3, 4, 4, 6}
      local spans, options = random_sequences(packing, rows, length)
      local stateful = width > 1 and (packing or "offsets") == "offsets"
      options.activation, options.return_state = maybe "silu", stateful and maybe(true) or nil
      local shape = packing == "offsets" and {length, channels} or {rows, length, channels}
      support.agrees("case " .. case, dtype, function(x, weight, bias, state)
        options.bias, options.state = bias, state
        return conv(x, weight, options)
      end, function(x, weight, bias, state)
        local expected = {reference(x, weight, bias, state, spans, options.activation)}
        return unpack(expected, 1, options.return_state and 2 or 1)
      end, random(shape), random {channels, width}, maybe(random {channels}),
        stateful and maybe(random {#spans, width - 1, channels}) or nil)
    end
  end)

  support.on_both("gives each id its own state, in any order", function(device)
    for case = 1, device == "cpu" and 30 or 10 do
      local rows, length, width, channels = math.random(2), pick {1, 5, 16}, pick {2, 4, 4, 6}, pick {3, 8}
      local spans, ids = random_sequences("positions", rows, length), {}
      for i = #spans, 2, -1 do
        local other = math.random(i)
        spans[i], spans[other] = spans[other], spans[i]
      end
      for i = 1, rows * length do
        ids[i] = -1
      end
      for id, span in ipairs(spans) do
        for i = span[1] + 1, span[1] + span[2] do
          ids[i] = id - 1
        end
      end
      local activation = maybe "silu"
      support.agrees("case " .. case, pick {"f32", "bf16"}, function(x, weight, bias, state)
        return conv(x, weight, {bias = bias, state = state, return_state = true, activation = activation,
          sequence_ids = i32(ids):reshape {rows, length}})
      end, function(x, weight, bias, state)
        return reference(x, weight, bias, state, spans, activation)
      end, random {rows, length, channels}, random {channels, width}, random {channels},
        random {#spans, width - 1, channels})
    end
  end)

  support.on_both("carries a state along rows of positions that are cut anywhere", function()
    local idle = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1}
    local positions = i32 {
      {0, 1, 2, 3, 4, 0, 0, 1, 2, 3}, {-1, -1, 7, 8, 0, 1, -1, -1, -1, -1}, idle, {3, 4, 5, 6, 7, 8, 9, 10, 11, 0},
    }
    local ids = i32 {
      {4, 4, 4, 4, 4, 5, 6, 6, 6, 6}, {-1, -1, 1, 1, 7, 7, -1, -1, -1, -1}, idle, {3, 3, 3, 3, 3, 3, 3, 3, 3, 8},
    }
    for _, width in ipairs {4, 6} do
      local inputs = {tide.randn {4, 10, 8}, tide.randn {8, width}, tide.randn {4, width - 1, 8}}
      local expected = results(function(x, weight, state)
        local y, final = conv(x, weight, {sequence_ids = ids, activation = "silu", return_state = true,
          state = tide.cat({state, tide.zeros {5, width - 1, 8}}, 1)})
        return y, tide.stack {final[7], final[8], final[3], final[9]}
      end, unpack(inputs))
      for cut = 0, 9 do
        local actual = results(function(x, weight, state)
          local parts = {}
          for i, part in ipairs {{1, cut}, {cut + 1, 10 - cut}} do
            parts[i], state = conv(x:narrow(2, unpack(part)), weight,
              {positions = positions:narrow(2, unpack(part)), activation = "silu", state = state, return_state = true})
          end
          return tide.cat(parts, 2), state
        end, unpack(inputs))
        for i = 1, 5 do
          support.near(actual[i], expected[i], 1e-5, ("cut %d, result %d"):format(cut, i))
        end
      end
    end
  end)

  support.on_both("gives the same whole, in chunks and token by token", function()
    for _, width in ipairs {1, 4, 6} do
      local layer, x = tide.nn.CausalConv1d(8, width, {activation = "silu"}), tide.randn {2, 20, 8}
      local whole, final = layer(x, {return_state = true})
      local first, state = 1, nil
      for _, count in ipairs {1, 2, 0, 12, 5} do
        local y
        y, state = layer(x:narrow(2, first, count), {state = state, return_state = true})
        support.near(y, whole:narrow(2, first, count), 1e-5)
        first = first + count
      end
      support.near(state, final, 0)
      state = channel_first(tide.zeros {2, width - 1, 8})
      for t = 1, 20 do
        support.near(tide.no_grad(layer.update, layer, x:select(2, t), state), whole:select(2, t), 1e-5)
      end
      support.near(state, final, 0)
    end
  end)

  support.on_both("shifts a short chunk into the state, and its gradient back", function()
    local x = tide.tensor({{{4}}}, {requires_grad = true})
    local state = tide.tensor({{{1}, {2}, {3}}}, {requires_grad = true})
    local _, final = conv(x, tide.ones {1, 4}, {state = state, return_state = true})
    final:backward(tide.tensor {{{5}, {6}, {7}}})
    assert.same({{2, 3, 4}, 7, {0, 5, 6}}, {final:flatten():totable(), x.grad:item(), state.grad:flatten():totable()})
  end)

  support.on_both("keeps the layout, and takes slices and strided gradients", function()
    local x, weight = tide.randn {2, 64, 514}:narrow(3, 66, 384), tide.randn {384, 4}
    support.near(conv(x, weight), conv(x:clone(), weight), 1e-6)
    assert.same(channel_first(x):strides(), conv(channel_first(x), weight):strides())
    local small, filter = tide.randn({1, 5, 8}, {requires_grad = true}), tide.randn {8, 4}
    local grad = tide.randn {1, 5, 24}
    local joined = tide.cat({conv(small, filter), conv(small, filter), conv(small, filter)}, 3)
    support.near(tide.grad(joined, small, {grads = grad}),
      tide.grad(conv(small, filter), small, {grads = grad:reshape {1, 5, 3, 8}:sum(3)}), 1e-5)
  end)

  support.on_both("reads nothing outside a buffer, and keeps a NaN in its sequence", function()
    local weight, ids = tide.randn {8, 4}, tide.full({1, 4101}, 1, {dtype = "i64"}):narrow(2, 2, 4099)
    ids:narrow(2, 1, 4097):fill_(0)
    for _, layout in ipairs(LAYOUTS) do
      local x = layout(tide.full({1, 4105, 8}, 0 / 0)):narrow(2, 4, 4099):copy_(tide.randn {1, 4099, 8})
      local long, short = x:narrow(2, 1, 4097), x:narrow(2, 4098, 2)
      local alone = tide.cat({conv(long, weight), conv(short, weight)}, 2)
      support.near(conv(x, weight, {sequence_ids = ids}), alone, 1e-6)
      long:fill_(0 / 0)
      local y, x_grad = unpack(results(function(packed)
        return conv(packed, weight, {offsets = i32 {0, 4097, 4099}, activation = "silu"})
      end, x[1]))
      support.near(y:narrow(1, 4098, 2), alone[1]:narrow(1, 4098, 2):silu(), 1e-5)
      assert.equal(16, x_grad:narrow(1, 4098, 2):isfinite():sum():item())
    end
  end)

  support.on_both("takes many channels, and empty input", function()
    local x, weight = tide.randn {1, 4, 65536}, tide.randn {65536, 2}
    for _, layout in ipairs(LAYOUTS) do
      support.near(conv(layout(x), weight)[1][4], x[1][3] * weight:select(2, 1) + x[1][4] * weight:select(2, 2), 1e-6)
    end
    for _, shape in ipairs {{0, 3, 8}, {2, 0, 8}} do
      local y, x_grad, weight_grad = unpack(results(conv, tide.ones(shape), tide.ones {8, 4}))
      assert.same({shape, shape, 0}, {y:shape(), x_grad:shape(), weight_grad:abs():sum():item()})
    end
  end)

  support.on_both("refuses bad arguments", function()
    local x, weight, state = tide.ones {1, 6, 8}, tide.ones {8, 4}, tide.ones {1, 3, 8}
    local ids = tide.zeros({1, 6}, {dtype = "i32"})
    for message, arguments in pairs {
      ["pass x:transpose(2, 3)"] = {x:transpose(2, 3), weight},
      ["x must be [total,C]"] = {x, weight, {offsets = i32 {0, 6}}},
      ["activation must be silu"] = {x, weight, {activation = "relu"}},
      ["state must have shape [1,3,8]"] = {x, weight, {state = x}},
      ["only one of"] = {x, weight, {sequence_ids = ids, positions = ids}},
      ["return_state needs a state"] = {x, weight, {sequence_ids = ids, return_state = true}},
      ["state must be [sequences,width-1,C]"] = {x, weight, {sequence_ids = ids, state = weight}},
      ["sequence_ids holds 1, but the state has 1"] = {x, weight, {sequence_ids = ids + 1, state = state}},
      ["two runs of 0"] = {x, weight, {sequence_ids = i32 {{0, 0, -1, 0, 0, 0}}, state = state, return_state = true}},
      ["offsets holds 1,"] = {x[1], weight, {offsets = i32 {1, 6}}},
      ["offsets holds -2,"] = {x[1], weight, {offsets = i32 {0, 4, -2, 6}, return_state = true}},
      ["offsets holds 7,"] = {x[1], weight, {offsets = i32 {0, 7}, state = state}},
    } do
      support.fails(function() return conv(unpack(arguments)) end, "causal_conv1d", message)
    end
    support.fails(function() return tide.nn.CausalConv1d(8, 4):update(tide.ones {1, 8}, state) end, "tide.no_grad")
  end)

  support.on_gpu("each tuned path matches the CPU over many chunks, and repeats its bits", function()
    for _, case in ipairs {
      {"bf16", 4, {3, 2312, 264}}, {"bf16", 4, {4360, 264}, {0, 1, 1, 17, 1023, 1025, 2050, 4300, 4300}},
      {"f16", 3, {2, 1101, 37}}, {"f32", 2, {2, 2052, 132}},
    } do
      local dtype, width, shape, offsets = unpack(case)
      local channels = shape[#shape]
      local inputs = {tide.randn(shape, {dtype = dtype}), tide.randn {channels, width}, tide.randn {channels}}
      inputs[4] = offsets and tide.randn({#offsets - 1, width - 1, channels}, {dtype = dtype})
      local function op(x, weight, bias, state)
        local y, final = conv(x, weight, {
          bias = bias, activation = "silu", state = state, return_state = true,
          offsets = offsets and i32(offsets):to(x:device()),
        })
        return y * 1, final -- a fresh gradient is aligned, so x alone decides which kernel runs
      end
      for _, layout in ipairs(LAYOUTS) do
        inputs[1] = layout(inputs[1])
        local actual, again = results(op, unpack(inputs)), results(op, unpack(inputs))
        for i, expected in ipairs(support.results(op, inputs, support.exact_on_cpu)) do
          local what = ("%s [%s], result %d"):format(dtype, table.concat(shape, ","), i)
          support.near(actual[i], expected, support.TOLERANCE[dtype] / 4, what)
          support.near(again[i], actual[i], 0, what)
        end
      end
    end
  end)

  support.on_gpu("reaches past 2^32 elements #large", function()
    local weight, silu = tide.randn {4096, 4}, {activation = "silu"}
    for _, first in ipairs {false, true} do
      local base = tide.randn(first and {1025, 4096, 1024} or {1025, 1024, 4096}, {dtype = "bf16"})
      local x = (first and base:transpose(2, 3) or base):detach()
      local last = x:narrow(1, 1025, 1)
      local y, alone = conv(x, weight, silu), conv(last, weight, silu)
      support.near(y[-1], alone[1], 1e-3)
      local backward = tide.kernels.causal_conv1d_backward
      support.near(backward(y, x, weight, silu)[-1], backward(alone, last, weight, silu)[1], 1e-3)
    end
  end)
end)
