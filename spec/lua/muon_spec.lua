local support = require "spec.support"
local tide = require "tide"

local optim = tide.optim

-- Matrices here are lists of rows.
local function build(rows, columns, entry)
  local matrix = {}
  for i = 1, rows do
    matrix[i] = {}
    for j = 1, columns do
      matrix[i][j] = entry(i, j)
    end
  end
  return matrix
end

local function mix(a, x, b, y)
  return build(#x, #x[1], function(i, j) return a * x[i][j] + b * y[i][j] end)
end

local function sum(count, term)
  local total = 0
  for k = 1, count do
    total = total + term(k)
  end
  return total
end

local function squares(x)
  return sum(#x, function(i) return sum(#x[1], function(j) return x[i][j] ^ 2 end) end)
end

local function product(x, y)
  return build(#x, #y[1], function(i, j) return sum(#y, function(k) return x[i][k] * y[k][j] end) end)
end

local function muon(s, grad, lr, o)
  local rows, columns, momentum = #grad, #grad[1], o.momentum or 0.95
  s.velocity = mix(s.velocity and momentum or 0, s.velocity or grad, 1, grad)
  local x = o.nesterov == false and s.velocity or mix(1, grad, momentum, s.velocity)
  x = mix(1 / math.sqrt(squares(x)), x, 0, x)
  for _ = 1, o.iterations or 5 do
    local gram = product(x, build(columns, rows, function(i, j) return x[j][i] end))
    local cubic = product(gram, x)
    x = mix(1, mix(3.4445, x, -4.7750, cubic), 2.0315, product(gram, cubic))
  end
  local gain = o.scaling and 0.2 * math.sqrt(math.max(rows, columns)) or math.sqrt(math.max(1, rows / columns))
  s.weight = mix(1 - lr * (o.weight_decay or 0.1), s.weight, -lr * gain, x)
end

local function leaf(shape, dtype)
  return tide.randn(shape, {dtype = dtype, requires_grad = true})
end

local function exact(rows)
  return tide.tensor(rows, {dtype = "f64"})
end

describe("Muon", function()
  support.on_both("follows its rule for wide, tall and repeated shapes, in every dtype", function(device)
    local other = {momentum = 0.5, nesterov = false, weight_decay = 0.3, iterations = 3, scaling = "adamw", clip = 150}
    for _, options in ipairs {{}, other} do
      local parameters, states, starts = {}, {}, {}
      for i, shape in ipairs {{3, 17}, {17, 3}, {1, 9}, {8, 24}, {4, 1100}, {3, 17}, {9, 1}} do
        for _, dtype in ipairs(i == 5 and {"bf16", "f32"} or support.FLOATS) do
          table.insert(parameters, leaf(shape, dtype))
          table.insert(starts, parameters[#parameters]:totable())
          table.insert(states, {weight = starts[#starts]})
        end
      end
      local optimizer = optim.Muon(parameters, options)
      local captured = tide.capture(function() optimizer:step() end)
      for step = 1, 4 do
        local grads = {}
        for i, parameter in ipairs(parameters) do
          parameter.grad = tide.randn(parameter:shape()) * step
          grads[i] = parameter.grad:totable()
        end
        local norm = math.sqrt(sum(#grads, function(i) return squares(grads[i]) end))
        optimizer:set_lr(0.5 / step)
        captured()
        for i, state in ipairs(states) do
          muon(state, mix(math.min(1, (options.clip or norm) / norm), grads[i], 0, grads[i]), 0.5 / step, options)
        end
      end
      local slots = optimizer:state()
      for i, parameter in ipairs(parameters) do
        local weight, start = slots[i .. ".master"] or parameter:detach(), exact(starts[i])
        local tolerance = parameter:dtype() == "f64" and 1e-7 or device == "cuda" and 0.12 or 1e-4
        support.near(weight:to("f64") - start, exact(states[i].weight) - start, tolerance, "the change of matrix " .. i)
        support.near(slots[i .. ".velocity"], exact(states[i].velocity), 1e-5, "velocity " .. i)
        assert.same(weight:to(parameter:dtype()):totable(), parameter:totable())
      end
    end
  end)

  support.on_both("runs beside AdamW under one clip, one rate and one state", function()
    local matrix, vector = leaf {4, 6}, leaf {5}
    local alone = {matrix:detach():clone(), vector:detach():clone()}
    alone[1].requires_grad, alone[2].requires_grad = true, true
    local groups = {{parameters = {matrix}}, {parameters = {vector}, rule = "AdamW", lr = 0.01, eps = 0.1}}
    local both = optim.Muon(groups, {lr = 0.1, clip = 1, weight_decay = 0.5})
    local apart = {
      optim.Muon({alone[1]}, {weight_decay = 0.5}), optim.AdamW({alone[2]}, {weight_decay = 0.5, eps = 0.1}),
    }
    for step = 1, 3 do
      matrix.grad, vector.grad = tide.randn {4, 6} * step, tide.randn {5}
      local norm = tide.cat {matrix.grad:flatten(), vector.grad}:norm()
      alone[1].grad, alone[2].grad = matrix.grad / norm, vector.grad / norm
      for optimizer, lr in pairs {[both] = 0.1, [apart[1]] = 0.1, [apart[2]] = 0.01} do
        optimizer:set_lr(lr * step)
        optimizer:step()
      end
    end
    support.near(both:state()["1.velocity"], apart[1]:state()["1.velocity"], 1e-5)
    support.near(matrix, alone[1], 5e-3)
    support.near(vector, alone[2], 1e-6)
    assert.equal(3, both:state()["1'.step"]:item())
  end)

  support.on_both("skips gradients that are not finite, and takes zero and empty ones", function()
    local x, empty = leaf({3, 4}, "bf16"), leaf {0, 4}
    local before, optimizer = x:totable(), optim.Muon({x, empty}, {lr = 1, weight_decay = 0})
    for _, value in ipairs {0 / 0, math.huge, 0} do
      x.grad, empty.grad = tide.full({3, 4}, value), tide.zeros {0, 4}
      optimizer:step()
    end
    assert.same({before, 0, 2}, {x:totable(), optimizer:state()["1.velocity"]:norm():item(), optimizer:skipped_steps()})
  end)

  support.on_cpu("refuses bad arguments", function()
    local x = leaf {2, 2}
    support.fails(function() optim.Muon {x, leaf {3}} end, "Muon: parameter 2 must be a matrix", "AdamW")
    support.fails(function() optim.Muon({x}, {scaling = "none"}) end, "scaling must be one of adamw, aspect")
    support.fails(function() optim.Muon({x}, {iterations = 1e9}) end, "iterations", "from 1 to 100")
    support.fails(function() optim.Muon {{parameters = {x}, rule = "Adam"}} end, "rule must be one of AdamW, Muon, SGD")
    support.fails(function() optim.Muon {{parameters = {x}, betas = {0, 0}}} end, "betas")
  end)
end)
