-- Grouped products and mixtures of experts, by their definitions.
local array = require "spec.reference.array"

local reference = {}

-- One expert's layer on one vector. The expert counts from 0.
local function layer(vector, weight, bias, expert)
  local outputs, inputs, result = weight.shape[2], weight.shape[3], {}
  for o = 1, outputs do
    result[o] = bias and bias.data[expert * outputs + o] or 0
    for i = 1, inputs do
      result[o] = result[o] + vector[i] * weight.data[(expert * outputs + o - 1) * inputs + i]
    end
  end
  return result
end

local function row_of(x, row)
  return {unpack(x.data, (row - 1) * x.shape[2] + 1, row * x.shape[2])}
end

local function from_rows(rows, count, width)
  return array.build({count, width}, function(at)
    return rows[at[1]] and rows[at[1]][at[2]] or 0
  end)
end

function reference.grouped_linear(x, weight, offsets, bias)
  local rows = {}
  for group = 1, #offsets - 1 do
    for row = offsets[group] + 1, offsets[group + 1] do
      rows[row] = layer(row_of(x, row), weight, bias, group - 1)
    end
  end
  return from_rows(rows, x.shape[1], weight.shape[2])
end

function reference.swiglu(gate, up)
  return gate / (1 + math.exp(-gate)) * up
end

function reference.experts(x, gate_up, down, chosen, weights, gate_up_bias, down_bias, activation)
  local rows, size = {}, down.shape[3]
  for token = 1, x.shape[1] do
    rows[token] = {}
    for k, expert in ipairs(row_of(chosen, token)) do
      local both, hidden = layer(row_of(x, token), gate_up, gate_up_bias, expert), {}
      for i = 1, size do
        hidden[i] = activation(both[i], both[size + i])
      end
      for c, value in ipairs(layer(hidden, down, down_bias, expert)) do
        rows[token][c] = (rows[token][c] or 0) + row_of(weights, token)[k] * value
      end
    end
  end
  return from_rows(rows, x.shape[1], x.shape[2])
end

return reference
