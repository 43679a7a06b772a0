-- The ops that can join a group. Each function here is given a call's result and arguments, as views, and says what it
-- computes for each element or row. It gives nothing for a call that it does not cover, which then runs as it is.
local Program = require "tide.fuse.program"
local derivatives = require "tide.trace.derivatives"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local rows = require "tide.trace.rows"
local util = require "tide.util"
local views = require "tide.plan.views"

local FEW_ROWS, LONG_ROW = 64, 2 ^ 15

---@class tide.Formula
---@field count integer of the elements that it visits
---@field inputs tide.Access[]
---@field output tide.Access
---@field build fun(f: tide.Builder, ...: any): tide.TraceNode from the nodes of its tensors, and its numbers
---@field operands (tide.Access|number)[]
---@field row? integer how many of the innermost elements make a row
---@field reduces? "along"|"across" along each row, for later ops to use; or across the rows, which ends a kernel
---@field is_copy? boolean perhaps to another dtype
---@field needs_kernel? boolean the op itself cannot run in its place
---@field is_substitute? boolean it needs steps that prepare its inputs, which the op alone does without
---@field is_discontinuous? boolean so it must see half precision rounded, as memory would hold it

local MAX_RESULTS = 4 -- of a fused function that joins a group
local MAX_INLINED = 48 -- nodes

local formulas = {}

---@param count integer
---@param row? integer
---@return boolean # whether the rows are so few and long that a kernel for rows would leave the GPU idle
local function starves(count, row)
  return row ~= nil and row > LONG_ROW and count / row < FEW_ROWS
end

---@param shape integer[] of the loop
---@param output tide.View
---@param operands (tide.View|number)[]
---@param formula table with `build`, and any other field that applies
---@return tide.Formula?
local function over(shape, output, operands, formula)
  formula.count, formula.output = views.count(shape), views.access(output, shape)
  formula.inputs, formula.operands = {}, {}
  for i, operand in ipairs(operands) do
    local access = type(operand) ~= "number" and views.access(operand, shape) or nil
    if access and access.storage == output.storage and access.key ~= formula.output.key then
      return nil -- it overlaps its own target
    end
    formula.operands[i], formula.inputs[#formula.inputs + 1] = access or operand, access
  end
  return formula.count > 0 and not starves(formula.count, formula.row) and formula or nil
end

---@param view tide.View
---@param shape integer[] with as many elements
---@return tide.View? # nil unless the view is contiguous
local function reshaped(view, shape)
  local runs, strides = views.access(view, view.shape).runs, {}
  for dim = 1, #shape do
    strides[dim] = views.count(shape, dim + 1)
  end
  return (not runs[1] or not runs[2] and runs[1].stride == 1)
    and views.new(view.storage, view.dtype, view.offset, shape, strides) or nil
end

---@param options? table
---@param ... string
---@return boolean # whether it has no other keys
local function has_only(options, ...)
  local known = {}
  for _, name in ipairs {...} do
    known[name] = true
  end
  for name in pairs(options or known) do
    if not known[name] then
      return false
    end
  end
  return true
end

---@param x tide.View
---@param result? tide.View with as many elements
---@return tide.Formula?
local function conversion(x, result)
  return result and over(result.shape, result, {x}, {is_copy = true, build = function(f, value)
    return type(value) == "number" and f.number(value, result.dtype) or f.convert(value, result.dtype)
  end})
end

for name, about in pairs(native.elementwise) do
  local is_smooth = derivatives[name] and name ~= "mod" or name:find("_backward")
  formulas[name] = function(result, ...)
    local output = result or select(about.inputs + 1, ...)
    return over(output.shape, output, {unpack({...}, 1, about.inputs)}, {
      is_discontinuous = not is_smooth, build = function(f, ...) return f.with_parameters(name, ...) end,
    })
  end
end
formulas.ramp = nil -- it reads its own position

formulas.copy = function(result, x, target) return conversion(x, result or target) end
formulas.clone = function(result, x) return conversion(x, result) end
formulas.clone_gradient = formulas.clone
formulas.reshape = function(result, x) return conversion(x, reshaped(result, x.shape)) end

---@param x tide.View
---@param dims? integer|integer[]
---@return integer[] kept x's shape, with 1 for those dimensions
---@return "first"|"last"|"all"|nil which they are, leaving aside those of size 1
local function reduced(x, dims)
  local kept, order = {unpack(x.shape)}, ""
  for i = 1, type(dims) == "table" and #dims or dims and 1 or #kept do
    local dim = type(dims) == "table" and dims[i] or dims or i
    kept[dim < 0 and dim + #kept + 1 or dim] = 1
  end
  for dim, size in ipairs(x.shape) do
    order = order .. (size == 1 and "" or kept[dim] == 1 and "r" or "k")
  end
  return kept, ({r = "all", kr = "last", rk = "first"})[order:gsub("r+", "r"):gsub("k+", "k")]
end

for name, is_sum in pairs {sum = true, mean = true, max = false, min = false} do
  formulas[name] = function(result, x, dims, options)
    local kept, which = reduced(x, dims)
    local output, count = reshaped(result, kept), views.count(x.shape)
    local length = count / views.count(kept)
    local along = which == "last" or which == "all" and count <= LONG_ROW
    local is_plain = dtypes.accumulator[x.dtype] and dtypes.accumulator[result.dtype] == dtypes.accumulator[x.dtype]
    if not (which and output and is_plain and has_only(options, "keepdim", "dtype") and (along or is_sum)) then
      return nil
    end
    return over(x.shape, output, {x}, {
      reduces = along and "along" or "across", row = along and length or which == "first" and count / length or nil,
      build = function(f, value)
        if along then
          return f.graph:reduce("row_" .. name, value)
        end
        value = name == "mean" and f.with_parameters("mul", f.widen(value), 1 / length) or value
        return f.graph:reduce("sum_rows", which == "all" and f.graph:reduce("row_sum", value) or value)
      end,
    })
  end
end

for _, name in ipairs {"softmax_forward", "log_softmax_forward", "softmax_backward", "log_softmax_backward"} do
  local define, tensors = rows[name:gsub("_forward", "")], name:find("_backward") and 2 or 1
  formulas[name] = function(result, ...)
    local kept, which = reduced(result, select(tensors + 1, ...) or -1)
    return (which == "last" or which == "all") and over(result.shape, result, {unpack({...}, 1, tensors)}, {
      reduces = "along", row = views.count(result.shape) / views.count(kept),
      build = function(_, ...) return define(...) end,
    })
  end
end

for _, name in ipairs {"var", "std", "norm", "logsumexp"} do
  formulas[name] = function(result, x, dims, options)
    local kept, which = reduced(x, dims)
    local output = reshaped(result, kept)
    local correction = (name == "var" or name == "std") and (options and options.correction or 1) or nil
    return (which == "last" or which == "all") and output and x.dtype == result.dtype and over(x.shape, output, {x}, {
      reduces = "along", row = views.count(x.shape) / views.count(kept),
      build = function(_, value) return rows[name](value, correction) end,
    })
  end
end

---A fused function, or a reduction's backward pass. Each result has a formula, and grouping joins them again.
function formulas.fuse(_, body, inputs, outputs, numbers, shape, row_dims)
  local program, operands, is_discontinuous, all = Program.behind[body], {unpack(inputs)}, false, {}
  local row = row_dims and views.count(shape, #shape - row_dims + 1)
  if not program or row == 1 or #program.nodes > MAX_INLINED or #outputs > MAX_RESULTS then
    return nil
  end
  for text in numbers:gmatch "%d(%S+)" do
    operands[#operands + 1] = tonumber(text) or (0 / 0)
  end
  for _, node in ipairs(program.nodes) do
    is_discontinuous = is_discontinuous or node.discontinuous == true
  end
  for k, root in ipairs(program.roots) do
    all[k] = root.op ~= "sum_rows" and over(shape, outputs[k], operands, {
      reduces = row and "along", row = row, is_discontinuous = is_discontinuous, needs_kernel = #outputs > 1,
      build = function(f, ...)
        local given, copies = {...}, {}
        for i, leaf in ipairs(program.tensors) do
          copies[leaf] = given[i]
        end
        for i, leaf in ipairs(program.numbers) do
          copies[leaf] = f.number(given[#inputs + i], leaf.dtype)
        end
        program:copy_to(f.graph, copies)
        return copies[root]
      end,
    })
    for _, input in ipairs(outputs[2] and inputs or {}) do
      all[k] = input.storage ~= outputs[k].storage and all[k]
    end
    if not all[k] then
      return nil
    end
  end
  return unpack(all)
end

---@param like tide.Step
---@param formula tide.Formula
---@return tide.Member # a copy that runs the formula
local function step_of(like, formula)
  local step = util.merged(like, {formula = formula, reads = {}, writes = {formula.output.storage}})
  for i, input in ipairs(formula.inputs) do
    step.reads[i] = input.storage
  end
  step.op = not formula.needs_kernel and step.op or nil
  return step
end

---A step that runs a formula with other accesses, and so only in a generated kernel.
---@param step tide.Step
---@param changes table fields of the formula
---@return tide.Member
local function changed(step, changes)
  local formula = util.merged(step.formula, changes)
  formula.inputs, formula.needs_kernel, formula.is_substitute = {}, true, nil
  for _, operand in ipairs(formula.operands) do
    formula.inputs[#formula.inputs + 1] = type(operand) == "table" and operand or nil
  end
  return step_of(step, formula)
end

---@param step tide.Step
---@return boolean # whether it fills a whole storage with zeros
local function clears(step)
  local formula = step.formula
  return formula ~= nil and formula.is_copy == true and formula.operands[1] == 0 and views.is_whole(formula.output)
end

return {
  of = formulas, over = over, step = step_of, changed = changed, clears = clears, has_only = has_only,
  starves = starves,
}
