-- Ops that a trace does in simpler ones, which can then be fused with their neighbours. Each function is given the
-- results that it must fill, and the op's arguments. It gives nothing for a call that should run as it is.
local dtypes = require "tide.dtypes"
local formulas = require "tide.plan.formulas"
local native = require "tide.native"

local expansions = {}

---@param program tide.Program
---@param x tide.Tensor
---@return boolean # whether it comes from an op that can be fused
local function is_fusable(program, x)
  local writer = program:storage(x).writer
  return writer ~= nil and writer.formula ~= nil
end

---The kernel that makes a part then writes it straight into place.
function expansions.cat(program, results, parts, dim)
  local k, first = program.kernels, 1
  for _, part in ipairs(parts) do
    local size = native.size(part, dim or 1)
    k.copy(part, k.narrow(results[1], dim or 1, first, size))
    first = first + size
  end
  return true
end

function expansions.sum_into(program, _, into, x, dims, options)
  local k = program.kernels
  if program.device == "cuda" and not options and is_fusable(program, x) then -- on the CPU it has added already
    k.add(into, k.sum(x, dims, {dtype = native.dtype(into)}), into)
    return true
  end
end

local LOSS, COUNTED, MAX, LOG_SUM = 1, 2, 3, 4 -- the rows of cross-entropy's statistics
local LAST = {keepdim = true}

---Gives the last step a formula over the rows of x, which does without what the steps before it prepared.
---@param program tide.Program
---@param result tide.Tensor that step's
---@param x tide.Tensor
---@param operand tide.Tensor
---@param formula table
---@return tide.Tensor result
local function redefined(program, result, x, operand, formula)
  local step = program.steps[#program.steps]
  formula.row = native.size(x, -1)
  step.formula = assert(formulas.over(native.shape(x), program:view(result), {program:view(operand)}, formula))
  step.op, step.reads = nil, {program:storage(operand)}
  return result
end

---@param program tide.Program
---@param logits tide.Tensor
---@param targets tide.Tensor
---@param statistics tide.Tensor
---@param options? table
---@return table? # `logits` widened, `counted`, `is_target`, and a function that gives a `statistic` of each row
local function cross_entropy_terms(program, logits, targets, statistics, options)
  local k, shape, classes = program.kernels, native.shape(logits), native.size(logits, -1)
  local count = native.numel(logits)
  if not (is_fusable(program, logits) and formulas.has_only(options, "ignore", "reduction", "overwrite"))
    or classes < 2 or classes >= 2 ^ 31 or count == 0 or formulas.starves(count, classes) then
    return nil
  end
  shape[#shape] = 1
  local ids = k.reshape(k.cross_entropy_forward_ids(targets, classes, options and options.ignore), shape)
  local columns = k.empty({classes}, "i32", program.device)
  k.ramp(0, 1, columns)
  local is_target = redefined(program, k.eq(columns, ids), logits, ids, {build = function(f, id)
    return f.graph:apply("eq", f.graph:cast(f.graph:column(), "i32"), id)
  end})
  return {
    logits = k.clone(logits, native.dtype(statistics)), counted = k.ge(ids, 0), is_target = is_target,
    statistic = function(row) return k.reshape(k.select(statistics, 1, row), shape) end,
  }
end

---@param k tide.Kernels
---@param value tide.Tensor
---@param counted tide.Tensor
---@return tide.Tensor
local function per_counted_row(k, value, counted)
  return k.div(value, k.at_least(k.sum(counted), 1))
end

function expansions.cross_entropy_forward(program, results, logits, targets, options)
  local k, terms = program.kernels, cross_entropy_terms(program, logits, targets, results[2], options)
  if not terms then
    return false
  end
  local x, reduction = terms.logits, options and options.reduction or "mean"
  -- In a fully masked row, the probabilities are 0.
  local most = k.at_least(k.max(x, -1, LAST), dtypes.traits[native.dtype(x)].least)
  local target = k.sum(k.where(terms.is_target, x, 0), -1, LAST)
  local sum = redefined(program, k.sum(k.exp(k.sub(x, most)), -1, LAST), x, x, {
    reduces = "along", build = function(f, value) return f.graph:reduce("row_sum_exp", value) end,
  })
  local log_sum = k.log(k.at_least(sum, 1))
  local losses = k.where(terms.counted, k.add(k.sub(most, target), log_sum), 0)
  for row, value in ipairs {[LOSS] = losses, [COUNTED] = terms.counted, [MAX] = most, [LOG_SUM] = log_sum} do
    k.copy(value, terms.statistic(row))
  end
  losses = terms.statistic(LOSS)
  local loss = reduction == "none" and k.reshape(losses, native.shape(targets)) or k.sum(losses, nil, {dtype = "f64"})
  k.copy(reduction == "mean" and per_counted_row(k, loss, terms.statistic(COUNTED)) or loss, results[1])
  return true
end

function expansions.cross_entropy_backward(program, results, grad, logits, targets, statistics, options)
  local k = program.kernels
  local terms = native.is_contiguous(statistics) and cross_entropy_terms(program, logits, targets, statistics, options)
  if not terms then
    return false
  end
  local reduction = options and options.reduction or "mean"
  grad = reduction == "mean" and per_counted_row(k, grad, terms.statistic(COUNTED))
    or reduction == "none" and k.reshape(grad, native.shape(terms.counted)) or grad
  local probability = k.exp(k.sub(k.sub(terms.logits, terms.statistic(MAX)), terms.statistic(LOG_SUM)))
  k.copy(k.mul_backward(k.sub(probability, terms.is_target), k.where(terms.counted, grad, 0)), results[1])
  return true
end

return expansions
