-- What is built from the reductions of a row, and their derivatives. Each function takes nodes and gives one, which is
-- f32 for half precision.
local rows = {}

---@param x tide.TraceNode
---@return table<string, function> f the graph's functions
---@return tide.TraceNode # x, in the dtype that it is reduced in
local function widened(x)
  return x.graph:functions(), x.graph:cast(x, x.dtype == "f64" and "f64" or "f32")
end

---A row of only -inf is fully masked: it is shifted by nothing, and divided by 1.
---@param f table<string, function>
---@param x tide.TraceNode
---@return tide.TraceNode shifted
---@return tide.TraceNode sum of its exponentials
local function shifted_and_sum(f, x)
  local largest = f.detach(f.row_max(x))
  local masked = f.eq(largest, -math.huge)
  return f.sub(x, f.where(masked, 0, largest)), f.where(masked, 1, f.row_sum_exp(x))
end

---@param x tide.TraceNode
---@return tide.TraceNode
function rows.softmax(x)
  local f, wide = widened(x)
  local shifted, sum = shifted_and_sum(f, wide)
  return f.mul(f.exp(shifted), f.reciprocal(sum))
end

---@param x tide.TraceNode
---@return tide.TraceNode
function rows.log_softmax(x)
  local f, wide = widened(x)
  local shifted, sum = shifted_and_sum(f, wide)
  return f.sub(shifted, f.log(sum))
end

---@param x tide.TraceNode
---@return tide.TraceNode
function rows.logsumexp(x)
  local f, wide = widened(x)
  local largest = f.detach(f.row_max(wide))
  return f.where(f.isinf(largest), largest, f.add(f.log(f.row_sum_exp(wide)), largest))
end

---@param grad tide.TraceNode
---@param y tide.TraceNode the softmax
---@return tide.TraceNode
function rows.softmax_backward(grad, y)
  local f, wide = widened(grad)
  return f.masked_product(y, f.sub(wide, f.row_sum(f.masked_product(y, wide))))
end

---@param grad tide.TraceNode
---@param y tide.TraceNode the logarithm of the softmax
---@return tide.TraceNode
function rows.log_softmax_backward(grad, y)
  local f, wide = widened(y)
  return f.sub(grad, f.masked_product(f.exp(wide), f.row_sum(grad)))
end

for _, name in ipairs {"sum", "mean", "max", "min", "norm", "var", "std"} do
  ---@param x tide.TraceNode
  ---@param correction? number what `var` and `std` take from the count
  ---@return tide.TraceNode
  rows[name] = function(x, correction) return x.graph:reduce("row_" .. name, x, correction) end
end

---@param f table<string, function>
---@param y tide.TraceNode a reduction
---@return tide.TraceNode count of the row's elements
---@return tide.TraceNode # that, less the reduction's correction
local function counts(f, y)
  local count = y.graph:cast(y.graph:length(), y.dtype)
  return count, f.at_least(f.sub(count, tonumber(y.detail) or 0), 0)
end

---Halves, as the distance itself may overflow. A second mean undoes the rounding of the first, unless x is far coarser.
---@param x tide.TraceNode
---@return tide.TraceNode # half the distance from the mean
local function half_deviation(x)
  local f, wide = widened(x)
  local half = f.sub(f.mul(wide, 0.5), f.mul(f.row_mean(wide), 0.5))
  return wide == x and f.sub(half, f.row_mean(half)) or half
end

---A root has no derivative at 0, and 0 is the smallest of its subgradients.
---@param f table<string, function>
---@param x tide.TraceNode
---@param root tide.TraceNode
---@param g tide.TraceNode
---@return tide.TraceNode # g x / root
local function over_root(f, x, root, g)
  local flat = f.eq(root, 0)
  return f.mul_backward(f.div(x, f.where(flat, 1, root)), f.where(flat, 0, g))
end

---Equal extremes share the gradient.
---@type tide.Partial
local function to_extremes(f, g, x, y)
  local hits = f.logical_or(f.eq(x, y), f.isnan(x))
  hits.discontinuous = true
  return f.where(hits, f.div(g, f.row_sum(x.graph:cast(hits, x.dtype == "f64" and "f64" or "f32"))), 0)
end

---As in tide.trace.derivatives, with the reduction itself for y. Roots are taken of means, which cannot overflow.
---@type table<string, tide.Partial[]>
rows.derivatives = {
  row_sum = {function(_, g) return g end},
  row_mean = {function(f, g, _, y) return f.div(g, (counts(f, y))) end},
  row_max = {to_extremes},
  row_min = {to_extremes},
  row_sum_exp = {function(f, g, x) return f.mul_backward(f.exp((shifted_and_sum(f, x))), g) end},
  row_norm = {function(f, g, x, y) return over_root(f, x, f.row_rms(x), f.div(g, f.sqrt((counts(f, y))))) end},
  row_var = {function(f, g, x, y)
    return f.mul(f.mul_backward(half_deviation(x), f.div_backward_x(select(2, counts(f, y)), g)), 4)
  end},
  row_std = {function(f, g, x, y)
    local slope = f.div_backward_x(f.mul(f.sqrt(f.mul(counts(f, y))), 0.5), g)
    return over_root(f, half_deviation(x), f.row_std(x, 0), slope)
  end},
}

return rows
