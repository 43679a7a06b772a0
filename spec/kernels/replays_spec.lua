-- A replay finds its counters, flags, sums and padding as the last one left them, so each must be cleared in the graph.
local support = require "spec.support"
local tide = require "tide"

local OPS = {
  attention = function(q, k, v, _, lengths)
    return tide.attention(q, k, v, {causal = true, q_lengths = lengths, k_lengths = lengths})
  end,
  linear_attention = function(q, k, v, gate, lengths)
    return tide.linear_attention(q, k, v, {decay = gate * -0.01, lengths = lengths})
  end,
  delta_rule = function(q, k, v, gate, lengths)
    return tide.delta_rule(q, k, v, {beta = gate, decay = gate * -0.01, unit = true, lengths = lengths})
  end,
}

describe("a replay with other inputs and lengths", function()
  for _, name in ipairs {"attention", "linear_attention", "delta_rule"} do
    support.on_gpu(("of %s gives the values and gradients of a plain call"):format(name), function()
      local function both_ways(grad, lengths, ...)
        local inputs = {...}
        for i, x in ipairs(inputs) do
          inputs[i] = x:detach()
          inputs[i].requires_grad = true
        end
        local out = OPS[name](inputs[1], inputs[2], inputs[3], inputs[4], lengths)
        return out:detach(), unpack(tide.grad(out, {unpack(inputs, 1, name == "attention" and 3 or 4)}, {grads = grad}))
      end
      local captured = tide.capture(both_ways)
      local function randn()
        return tide.randn({2, 2100, 3, 128}, {dtype = "bf16"})
      end
      for _, lengths in ipairs {{2100, 2100}, {2100, 2100}, {700, 0}, {33, 1990}} do
        local inputs = {randn(), support.i32(lengths), randn(), randn(), randn(), tide.rand {2, 2100, 3}}
        local actual = {captured(unpack(inputs))}
        for i, expected in ipairs {both_ways(unpack(inputs))} do
          support.near(actual[i], expected, 2 ^ -9, ("lengths %s, result %d"):format(table.concat(lengths, ", "), i))
        end
      end
    end)
  end
end)
