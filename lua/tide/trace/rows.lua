-- What is built from the reductions of a row. Each takes nodes and gives one, which is f32 for half precision.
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

---@param x tide.TraceNode
---@param correction tide.TraceNode|number is taken from the count
---@return tide.TraceNode
function rows.std(x, correction)
  local f, wide = widened(x)
  local count = x.graph:cast(x.graph:length(), wide.dtype)
  return f.mul(f.row_deviation(wide), f.sqrt(f.div(count, f.at_least(f.sub(count, correction), 0))))
end

---@param x tide.TraceNode
---@param correction tide.TraceNode|number
---@return tide.TraceNode
function rows.var(x, correction)
  return x.graph:apply("square", rows.std(x, correction))
end

return rows
