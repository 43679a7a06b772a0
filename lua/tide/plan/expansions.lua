-- Ops that a trace does in simpler ones, which can then be fused with their neighbours. Each function is given the
-- results that it must fill, and the op's arguments. It gives true if it has filled them; or a formula for the op,
-- which may read what it has prepared; or nothing, for a call that should run as it is.
local autograd = require "tide.autograd"
local dtypes = require "tide.dtypes"
local formulas = require "tide.plan.formulas"
local native = require "tide.native"
local util = require "tide.util"
local views = require "tide.plan.views"

local expansions = {}

---@param program tide.Program
---@param x tide.Tensor
---@return boolean # whether it comes from an op that can be fused
local function is_fusable(program, x)
  local writer = program:storage(x).writer
  return writer ~= nil and writer.formula ~= nil
end

---@param program tide.Program
---@param ... any
---@return string # which tells these values from all others, and a tensor from what it was before a write
local function identity(program, ...)
  local words = {}
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    local view = native.is_tensor(value) and program:view(value)
    words[i] = view and views.access(view, view.shape).key .. "@" .. native.write_count(value)
      or type(value) == "number" and ("%a"):format(value) or tostring(value)
  end
  return table.concat(words, ";")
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

---A sum of its own can end the kernel that makes x.
function expansions.sum_into(program, _, into, x, dims, options)
  local k = program.kernels
  if program.device == "cuda" and not options and is_fusable(program, x) then -- on the CPU it has added already
    k.add(into, k.sum(x, dims, {dtype = native.dtype(into)}), into)
    return true
  end
end

---Backward uses the mask of its forward pass, which is smaller than any other pass over the tensor.
function expansions.dropout(program, results, x, probability, key)
  local name, shape = identity(program, "dropout", key, probability, native.numel(x)), native.shape(x)
  if not key or native.numel(x) == 0 then
    return nil
  end
  program.prepared[name] = not autograd.enabled() and program.prepared[name]
    or program.kernels.dropout_mask(shape, probability, key)
  local mask = program.kernels.reshape(program.prepared[name], shape)
  return formulas.over(shape, program:view(results[1]), {program:view(x), program:view(mask)}, {
    is_substitute = true, build = function(f, value, kept)
      local scaled = f.with_parameters("mul", value, probability < 1 and 1 / (1 - probability) or 0)
      return f.graph:apply("where", kept, scaled, 0)
    end,
  })
end

---@param program tide.Program
---@param shape integer[] of what is turned
---@param dtype tide.Dtype
---@param options table
---@return {cosines: tide.Tensor, sines: tide.Tensor} # [L,1,2,D/2], with the sines of the first half negated
local function angles(program, shape, dtype, options)
  local k, length, half = program.kernels, shape[#shape - 2], shape[#shape] / 2
  local name = identity(program, "rotary", length, half, dtype, options.base, options.start, options.positions,
    options.frequencies)
  if not program.prepared[name] then
    local signs, units = k.empty({2, 1}, dtype, program.device), k.empty({2, half}, dtype, program.device)
    k.ramp(-1, 2, signs)
    k.lt(k.expand(signs, {2, half}), 0, units)
    local turned = k.reshape(program:as_it_is("rotary_forward",
      k.expand(k.reshape(units, {1, 1, -1}), {length, 1, 2 * half}), util.merged(options, {heads = 1})),
      {length, 1, 2, half})
    program.prepared[name] = {cosines = k.narrow(turned, 3, 1, 1), sines = k.mul(k.narrow(turned, 3, 2, 1), signs)}
  end
  return program.prepared[name]
end

---@param program tide.Program
---@param shape integer[] of what is turned
---@param heads integer
---@return tide.View # bool [H,2,D/2]: whether each column is in one of that many leading heads
local function turned_columns(program, shape, heads)
  local k, size = program.kernels, shape[#shape]
  local name = identity(program, "heads", shape[#shape - 1], size, heads)
  if not program.prepared[name] then
    local columns = k.empty({shape[#shape - 1] * size}, "i64", program.device)
    k.ramp(0, 1, columns)
    program.prepared[name] = k.reshape(k.lt(columns, heads * size), {-1, 2, size / 2})
  end
  return program:view(program.prepared[name])
end

---@param view tide.View
---@param direction 1|-1 in which the halves follow each other
---@return tide.View # with its last dimension as [2,half]
local function halved(view, direction)
  local shape, strides, rank = {unpack(view.shape)}, {unpack(view.strides)}, #view.shape
  local apart = shape[rank] / 2 * strides[rank]
  shape[rank], shape[rank + 1], strides[rank], strides[rank + 1] = 2, shape[rank] / 2, direction * apart, strides[rank]
  return views.new(view.storage, view.dtype, view.offset + (direction < 0 and apart or 0), shape, strides)
end

-- x times the cosines, plus x with its halves swapped times the sines; if the tables are much smaller than x.
for name, combine in pairs {rotary_forward = "add", rotary_backward = "sub"} do
  expansions[name] = function(program, results, x, options)
    local shape, view = native.shape(x), program:view(x)
    local rank, half = #shape, shape[#shape] / 2
    options = options or {}
    if not formulas.has_only(options, "base", "start", "positions", "frequencies", "heads")
      or native.is_tensor(options.start) or options.positions and native.rank(options.positions) > 1
      or shape[rank - 2] < 2 or half < 1 or options.frequencies and native.numel(options.frequencies) ~= half
      or native.numel(x) < 16 * shape[rank - 2] * shape[rank] then
      return nil
    end
    local tables = angles(program, shape, dtypes.accumulator[view.dtype], options)
    local own = halved(view, 1)
    local operands = {own, halved(view, -1), program:view(tables.cosines), program:view(tables.sines)}
    operands[5] = options.heads and turned_columns(program, shape, options.heads)
    return formulas.over(own.shape, halved(program:view(results[1]), 1), operands, {
      is_substitute = true, build = function(f, this, other, cosine, sine, is_turned)
        local turned = f.graph:apply(combine, f.graph:apply("mul", this, cosine), f.graph:apply("mul", other, sine))
        return is_turned and f.graph:apply("where", is_turned, turned, this) or turned
      end,
    })
  end
end

---@param f tide.Builder
---@param id tide.TraceNode
---@param value tide.TraceNode
---@return tide.TraceNode # the value in that column, and 0 in the others
local function only_at(f, id, value)
  return f.graph:apply("where", f.graph:apply("eq", f.graph:cast(f.graph:column(), id.dtype), id), value, 0)
end

---@param program tide.Program
---@param x tide.Tensor
---@param dim integer
---@param index tide.Tensor
---@return string? # a name for the index, if it picks one element of each whole row
local function one_of_each_row(program, x, dim, index)
  local classes, dtype = native.size(x, dim), native.dtype(index)
  return native.dimension(x, dim, "gather") == native.rank(x) and native.size(index, dim) == 1 and classes > 1
    and native.numel(index) * classes == native.numel(x) and (dtype == "i64" or dtype == "i32" and classes < 2 ^ 31)
    and dtypes.accumulator[native.dtype(x)] and identity(program, "gather", index, classes) or nil
end

---A loss that is written by hand picks from its logits in the kernel that makes them.
function expansions.gather(program, results, x, dim, index)
  local name, shape = is_fusable(program, x) and one_of_each_row(program, x, dim, index), native.shape(x)
  local formula = name and formulas.over(shape, program:view(results[1]), {program:view(index), program:view(x)}, {
    is_substitute = true, reduces = "along", row = shape[#shape],
    build = function(f, id, value) return f.graph:reduce("row_sum", only_at(f, id, value)) end,
  })
  if name and formula and not program.prepared[name] then -- reports a bad index
    local zero = program.kernels.empty({}, "f32", program.device)
    program.kernels.copy(0, zero)
    program:as_it_is("gather", program.kernels.expand(zero, shape), dim, index)
    program.prepared[name] = true
  end
  return formula
end

---The gradient of such a gather.
function expansions.scatter(program, _, target, dim, index, source)
  local writer, shape = program:storage(target).writer, native.shape(target)
  local zeros = writer and formulas.clears(writer) and not program.has_foreign
  return zeros and native.is_tensor(source) and native.same_shape(source, index)
    and program.prepared[one_of_each_row(program, target, dim, index) or false]
    and formulas.over(shape, program:view(target), {program:view(index), program:view(source)}, {
      row = shape[#shape], build = only_at, needs_kernel = true,
    }) or nil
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
  local name = identity(program, "targets", targets, classes, options and options.ignore)
  program.prepared[name] = program.prepared[name]
    or k.cross_entropy_forward_ids(targets, classes, options and options.ignore)
  local ids = k.reshape(program.prepared[name], shape)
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
  return k.div(value, k.at_least(k.sum(k.clone(counted, native.dtype(value))), 1))
end

---In simple ops, so that the kernel that makes the logits can find their loss.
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
  local loss = reduction == "none" and k.reshape(losses, native.shape(targets)) or k.sum(losses)
  k.copy(reduction == "mean" and per_counted_row(k, loss, terms.counted) or loss, results[1])
  return true
end

---From the same terms as forward, so that one kernel can do both.
function expansions.cross_entropy_backward(program, results, grad, logits, targets, statistics, options)
  local k = program.kernels
  local terms = native.is_contiguous(statistics) and cross_entropy_terms(program, logits, targets, statistics, options)
  if not terms then
    return false
  end
  local reduction = options and options.reduction or "mean"
  grad = reduction == "mean" and per_counted_row(k, grad, terms.counted)
    or reduction == "none" and k.reshape(grad, native.shape(terms.counted)) or grad
  local probability = k.exp(k.sub(k.sub(terms.logits, terms.statistic(MAX)), terms.statistic(LOG_SUM)))
  k.copy(k.mul_backward(k.sub(probability, terms.is_target), k.where(terms.counted, grad, 0)), results[1])
  return true
end

---Such as the heads of q, in a projection that has k and v too. The op would first copy them.
---@param x tide.Tensor
---@param statistics tide.Tensor
---@param options? table
---@param ... string the options that the caller covers
---@return table? # for a plain RMSNorm of such a view: the shape of a value of each row
local function rms_rows(x, statistics, options, ...)
  local shape = native.shape(x)
  local length = shape[#shape]
  shape[#shape] = 1
  return options and options.kind == "rms" and formulas.has_only(options, "kind", ...) and length > 1
    and not (native.is_contiguous(x) or formulas.starves(native.numel(x), length))
    and native.dtype(statistics) == dtypes.accumulator[native.dtype(x)] and shape or nil
end

---Where the squares overflow, those of a shrunken row stand in.
function expansions.add_norm_forward(program, results, x, weight, _, _, options)
  local k, y, statistics = program.kernels, results[1], results[2]
  local shape, eps = rms_rows(x, statistics, options, "eps"), options and options.eps or 1e-5
  if not shape or eps < 1e-30 then
    return false
  end
  local real = native.dtype(statistics)
  local wide, shrink = k.clone(x, real), real == "f32" and 2 ^ -80 or 2 ^ -600
  local scale = redefined(program, k.mean(wide, -1, LAST), x, wide, {reduces = "along", build = function(f, value)
    local g = f.graph:functions()
    local plain, shrunk = g.row_mean(g.square(value)), g.row_mean(g.square(g.mul(value, shrink)))
    return g.where(g.isinf(plain), g.mul(g.rsqrt(shrunk), shrink), g.rsqrt(f.with_parameters("add", plain, eps)))
  end})
  k.copy(k.mul(scale, 0), k.reshape(k.select(statistics, 2, 1), shape))
  k.copy(scale, k.reshape(k.select(statistics, 2, 2), shape))
  local unit = k.mul(wide, scale)
  k.copy(weight and k.mul(unit, weight) or unit, y)
  return true
end

---The statistics are each row's mean, and the factor that normalises it.
function expansions.add_norm_backward(program, results, grad, x, statistics, weight, _, options)
  local k, shape = program.kernels, rms_rows(x, statistics, options, "weight_grad")
  if not shape then
    return false
  end
  local real, scale = native.dtype(statistics), k.reshape(k.select(statistics, 2, 2), shape)
  local wide, unit = k.clone(grad, real), k.mul(k.clone(x, real), scale)
  local total = weight and k.mul(wide, weight) or wide
  k.copy(k.mul(k.sub(total, k.mul(unit, k.mean(k.mul(total, unit), -1, LAST))), scale), results[1])
  if options.weight_grad then
    local sums = k.sum(k.reshape(k.mul(wide, unit), {-1, native.size(x, -1)}), 1)
    k.add(options.weight_grad, sums, options.weight_grad)
  end
  return true
end

return expansions
