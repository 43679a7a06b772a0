-- Turns each group into a step: a generated kernel, or for a group of one op, that op.
local Program = require "tide.fuse.program"
local dtypes = require "tide.dtypes"
local group = require "tide.plan.group"
local native = require "tide.native"
local trace = require "tide.trace"
local util = require "tide.util"
local views = require "tide.plan.views"

local LEAST_ROW, BEST_ROW = 64, 2048
local NAMED_OPS = 4

---What formulas make nodes with.
---@class tide.Builder
---@field graph tide.TraceGraph
---@field numbers number[] the parameters of the kernel
---@field [string] function

---@param node tide.TraceNode
---@return tide.TraceNode # as its dtype holds it; a kernel keeps half precision in f32
local function rounded(node)
  local held = dtypes.accumulator[node.dtype] or node.dtype
  local is_exact = node.op == "tensor" or node.op == "cast" or held == node.dtype
  return is_exact and node or node.graph:node("cast", true, node.dtype, node.priority, node)
end

---@param node tide.TraceNode
---@param dtype tide.Dtype
---@param priority integer
---@return tide.TraceNode # the same value, to be promoted as such a tensor is
local function regarded(node, dtype, priority)
  if dtypes.accumulator[dtype] ~= (dtypes.accumulator[node.dtype] or false) then
    node = node.graph:cast(node, dtype)
  end
  return node.dtype == dtype and node.priority == priority and node
    or node.graph:node("detach", true, dtype, priority, node)
end

---@return tide.Builder
local function new_builder()
  local graph = trace.graph("capture")
  local f = {graph = graph, numbers = {}}
  ---@param value number
  ---@param dtype tide.Dtype
  ---@return tide.TraceNode
  local function parameter(value, dtype)
    f.numbers[#f.numbers + 1] = value
    return graph:node("number", #f.numbers, dtype, trace.NUMBER)
  end
  ---@param value number
  ---@param dtype tide.Dtype
  ---@return tide.TraceNode
  function f.number(value, dtype)
    return graph:cast(parameter(value, value % 1 == 0 and not dtypes.accumulator[dtype] and "i64" or "f64"), dtype)
  end
  ---@param name string an elementwise function
  ---@param x any
  ---@param y? any
  ---@param z? any its operands, of which the numbers become parameters
  ---@return tide.TraceNode
  function f.with_parameters(name, x, y, z)
    local multiplies = name == "pow" and (y == 2 or y == 3)
    return graph:apply(name, x, y, z, not multiplies and parameter or nil)
  end
  ---@param x tide.TraceNode
  ---@param dtype tide.Dtype
  ---@return tide.TraceNode
  function f.convert(x, dtype)
    local cast = x.dtype == dtype and x or graph:cast(rounded(x), dtype)
    cast.discontinuous = cast.discontinuous or cast ~= x and not dtypes.accumulator[dtype]
    return cast
  end
  ---@param x tide.TraceNode
  ---@return tide.TraceNode
  function f.widen(x)
    return regarded(x, dtypes.accumulator[x.dtype], trace.TENSOR)
  end
  return f
end

---@param step tide.Step
---@param f tide.Builder
---@return tide.TraceNode[] # what it stores
local function build(step, f)
  local value, roots = {}, {}
  local sums = step.product and step.product.sums or {}
  for k = 1, #sums + #step.loads do
    local input = sums[k] or step.loads[k - #sums]
    value[input.key] = f.graph:node("tensor", k, input.dtype, trace.TENSOR)
  end
  for _, member in ipairs(step.members) do
    local formula, operands = member.formula, {}
    for i, operand in ipairs(formula.operands) do
      local node = type(operand) == "table" and value[operand.key]
      node = node and (formula.is_discontinuous or operand.storage.lasts) and rounded(node) or node
      operands[i] = node and regarded(node, operand.dtype, operand.rank > 0 and trace.TENSOR or trace.SCALAR) or operand
    end
    local node = formula.build(f, unpack(operands))
    node.discontinuous = node.discontinuous or formula.is_discontinuous
    local output = formula.output
    value[output.key] = formula.reduces == "across" and node or regarded(node, output.dtype, trace.TENSOR)
  end
  for k, output in ipairs(step.stores) do
    roots[k] = value[output.key]
  end
  return roots
end

---A sum of everything needs rows too, of any length. One that is a power of two suits most other lengths of the input.
---@param step tide.Step
---@return integer?
local function row_of(step)
  local ends, sums_all = assert(group.dimensions(step.members, step.count, step.row)), false
  for _, member in ipairs(step.members) do
    sums_all = sums_all or member.formula.reduces == "across"
  end
  if step.row or not sums_all then
    return step.row
  end
  local innermost, row = step.count / (ends[#ends - 1] or 1), BEST_ROW
  while innermost % row ~= 0 do
    row = row / 2
  end
  if innermost <= BEST_ROW or #ends == group.MAX_RANK then
    return innermost
  end
  for length = row < LEAST_ROW and BEST_ROW or 0, LEAST_ROW, -1 do
    row = innermost % length == 0 and math.max(row, length) or row
  end
  return row > 1 and row or innermost
end

---@param step tide.Step
---@param f tide.Builder
local function make_kernel(step, f)
  f.numbers, step.row = {}, row_of(step)
  local roots, numbers = build(step, f), f.numbers
  local whole = f.graph:node("results", true, "bool", trace.TENSOR, unpack(roots))
  whole.program = whole.program or Program.new(roots)
  local ends, inputs, outputs, row_dims = assert(group.dimensions(step.members, step.count, step.row)), {}, {}, 0
  for k, input in ipairs(step.loads) do
    inputs[k] = views.in_loop(input, ends, false)
  end
  for k, output in ipairs(step.stores) do
    outputs[k] = views.in_loop(output, ends, true)
  end
  local shape = {}
  for dim, product in ipairs(ends) do
    shape[dim] = product / (ends[dim - 1] or 1)
    row_dims = row_dims + (product > step.count / (step.row or 1) and 1 or 0)
  end
  local program = whole.program
  ---@param given tide.Tensor[]
  ---@param targets tide.Tensor[]
  function step.op(given, targets) program:run(given, numbers, targets, row_dims, shape) end
  step.arguments, step.allocations, step.is_cold, step.works_in_place = {n = 2, inputs, outputs}, {}, true, true
  local product = step.product
  if product then
    local form = {count = product.count, swap = product.swap, swapped = {}, costly = product.is_costly}
    for k, input in ipairs(step.loads) do
      inputs[k], form.swapped[k] = views.as_repeated(input, product.rows, product.columns)
    end
    for k, output in ipairs(step.stores) do
      outputs[k] = views.as_repeated(output, product.rows, product.columns)
    end
    ---@param given tide.Tensor[]
    ---@param targets tide.Tensor[]
    ---@param factors tide.Tensor[]
    ---@param norm? table
    function step.op(given, targets, factors, norm)
      program:run_as_epilogue(factors, given, numbers, targets, util.merged(form, norm))
    end
    step.arguments = {n = 4, inputs, outputs, product.factors, product.norm}
  end
  step.is_generated = true
  if step.use_program then
    step.use_program(program, numbers)
  end
end

---@param step tide.Step
---@return string # such as "fused square mean add rsqrt +1", for the profiler
local function name_of(step)
  local names, seen = {}, {}
  for _, member in ipairs(step.members) do
    if not (seen[member.name] or member.is_repeat or member.is_incidental or member.formula.is_copy) then
      names[#names + 1], seen[member.name] = member.name, true
    end
  end
  local more = #names > NAMED_OPS and " +" .. #names - NAMED_OPS or ""
  return "fused " .. (names[1] and table.concat(names, " ", 1, math.min(#names, NAMED_OPS)) or "copy") .. more
end

---Gives a group the lines of all its ops, as "train.lua:12,14".
---@param step tide.Step
local function locate(step)
  local seen, last_file = {}, nil
  for _, member in ipairs(step.members) do
    local file, line = member.place:match("^(.*):(.-)$")
    if file and not seen[member.place] then
      local addition = file == last_file and "," .. line or " " .. member.place
      step.place = step.place and step.place .. addition or member.place
      seen[member.place], last_file = true, file
    end
    step.backward = member.backward or step.backward
  end
  step.place = step.place or "?"
end

---@param program tide.Program
local function run(program)
  local f
  for _, step in ipairs(program.steps) do
    local only = step.members and not step.members[2] and step.members[1]
    -- What is left of a group may be a substitute, whose op reads other tensors than were kept for it.
    if only and only.op and not (only.formula.is_substitute or step.use_program) then
      step.name, step.op, step.arguments, step.is_cold = only.name, only.op, only.arguments, only.is_cold
      step.allocations, step.works_in_place = only.allocations, native.elementwise[only.name] ~= nil
    elseif step.members then
      f = f or new_builder()
      step.name = name_of(step)
      make_kernel(step, f)
    end
    if step.members and program.located then
      locate(step)
    end
  end
end

---@param step tide.Step a group
---@return tide.TraceNode[] roots what it stores. Its tensors are numbered as its products, and then its loads
---@return number[] numbers
local function graph_of(step)
  local f = new_builder()
  return build(step, f), f.numbers
end

return {run = run, graph_of = graph_of}
