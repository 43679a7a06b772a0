-- Makes a group that follows a product the matrix kernel's epilogue, where that is faster. The choice depends on shapes
-- alone, so every call of a function makes the same one. On the CPU, which only serves tests, any that fits is taken.
local dtypes = require "tide.dtypes"
local formulas = require "tide.plan.formulas"
local generate = require "tide.plan.generate"
local group = require "tide.plan.group"
local native = require "tide.native"
local util = require "tide.util"
local views = require "tide.plan.views"

local NEAR = 8 -- steps from a product to its group
local VECTOR, MAX_OPERANDS, MAX_NUMBERS, MAX_SIZE = 8, 16, 32, 2 ^ 30

-- Costs are in the time that memory takes to move a byte.
local FLOPS_A_BYTE = 180
local LOSS = 0.03 -- of a product's time, against cuBLASLt
local TAIL = 2 ^ 21 -- results: half a wave of tiles, as cuBLASLt has more shapes to fill the last one with
local EXPOSED = 0.35 -- the share of an epilogue's traffic that the main loop does not hide
local SLOWNESS = 1.5 -- of an epilogue's few warps at moving memory
local HIDDEN = 3 -- times its traffic, a main loop hides all of it
local OPERATION, OPERATION_IN_EPILOGUE, FRAME = 0.25, 0.4, 4 -- an addition in either kernel; an element besides those

local WORK = {} -- of a function in additions, if it is more than one: with the hardware's approximation, and without
for work, names in pairs {
  [6] = "div exp gelu_tanh log reciprocal rsqrt sigmoid silu sqrt tanh",
  [36] = "acos asin atan atan2 cos cosh elu erf expm1 floor_divide gelu log10 log1p log2 logsigmoid mod pow sin sinh "
    .. "softplus tan",
} do
  for name in names:gmatch "%S+" do
    WORK[name] = work
  end
end

local as_matrix = views.as_matrix

local epilogues = {}

---@class tide.Product a [rows,depth] times b [depth,columns], or times each of a pair
---@field a tide.View
---@field b tide.View[]
---@field sums tide.Access[] stand for the results, which the kernel has without loading them

---For each op: a, b with its dimensions swapped or not, and the bias; if it is one plain product.
---@type table<string, fun(...: any): tide.View?, tide.View?, boolean?, tide.View?>
local factors_of = {}

---@param x tide.View
---@param weight tide.View
---@param bias? tide.View
---@return tide.View?, tide.View?, boolean?, tide.View?
function factors_of.linear_forward(x, weight, bias)
  return x, weight, true, bias
end

---@param a tide.View
---@param b tide.View
---@param options? table
---@return tide.View?, tide.View?, boolean?
function factors_of.matmul(a, b, options)
  return not next(options or {}) and #b.shape == 2 and a or nil, b, false
end

---@param matrix tide.View
---@param dense 1|2
---@return boolean # whether it lies in aligned vectors along that dimension
local function has_vectors(matrix, dense)
  local other = matrix.strides[3 - dense]
  return matrix.strides[dense] == 1 and matrix.offset % VECTOR == 0 and other % VECTOR == 0 and other >= 0
end

---@param matrix tide.View
---@return boolean # whether the copy engine can read it
local function has_tiles(matrix)
  return (has_vectors(matrix, 1) or has_vectors(matrix, 2)) and math.min(unpack(matrix.strides)) > 0
    and math.max(unpack(matrix.shape)) <= MAX_SIZE
end

---@param step tide.Step a group
---@return number work for each element, where an addition is 1
---@return boolean fits whether the kernel has parameters for its numbers and tensors
local function measure(step)
  local work, numbers = 0, 0
  for _, node in ipairs(generate.nodes_of(step)) do
    local name = node.op:gsub("_backward.*", "")
    local multiplies = name == "pow" and node[2].op == "constant"
    work = work + (not node.common and 0 or not multiplies and WORK[name] or 1)
    numbers = numbers + (node.op == "number" and 1 or 0)
  end
  return work, numbers <= MAX_NUMBERS and #step.loads + #step.stores + #step.product.b <= MAX_OPERANDS
end

---@param step tide.Step a group
---@param product tide.Product
---@return string? # why the GPU's kernel cannot take them
local function kernel_obstacle(step, product)
  local a, rows, columns = product.a, product.a.shape[1], product.b[1].shape[2]
  if native.gpu().architecture ~= 90 or dtypes.bytes[a.dtype] ~= 2 then
    return "that needs half precision on Hopper"
  elseif not select(2, measure(step)) then
    return "the epilogue would have too many tensors or numbers"
  end
  local fits = columns % VECTOR == 0 and has_tiles(a) and has_tiles(product.b[1]) and has_tiles(product.b[#product.b])
  for _, list in ipairs {step.loads, step.stores} do
    for _, access in ipairs(list) do
      local matrix = assert(as_matrix(access, rows, columns))
      fits = fits and access.dtype ~= "f64"
        and (has_vectors(matrix, 2) or list == step.loads and matrix.strides[2] == 0)
    end
  end
  return not fits and "its tensors are not in aligned vectors of 8, or are f64" or nil
end

---@param step tide.Step a group
---@return integer
local function traffic(step)
  local bytes = 0
  for _, list in ipairs {step.loads, step.stores} do
    for _, access in ipairs(list) do
      bytes = bytes + views.bytes(access)
    end
  end
  return bytes
end

---@param product tide.Product
---@return number # of the main loop, at the tensor cores' rate
---@return number # of one result of it
local function cost_of(product)
  local each = 2 * product.a.shape[2] / FLOPS_A_BYTE
  return each * product.a.shape[1] * product.b[1].shape[2] * #product.b, each
end

---@param step tide.Step an epilogue, with the loads and stores that it would have by itself
---@return boolean # whether one kernel is faster than two
function epilogues.pays(step)
  local bytes, work, loop, each = traffic(step), measure(step), cost_of(step.product)
  local arithmetic = (FRAME + OPERATION_IN_EPILOGUE * work) * step.count
  local together = math.max((1 + LOSS) * loop + EXPOSED * bytes, SLOWNESS * bytes, arithmetic) + TAIL * each
  return together < loop + math.max(bytes, OPERATION * work * step.count)
end

---@param step tide.Step an epilogue
---@return boolean # whether the kernel takes it, with a main loop that is long enough to hide it all
function epilogues.is_hidden(step)
  return select(2, measure(step)) and HIDDEN * traffic(step) <= cost_of(step.product)
end

---@param step tide.Step a group
---@param result tide.View [rows,columns], a whole storage
---@return tide.Access[]? # all of it, or its left and right halves: if the group uses those, and no other view
local function parts_used(step, result)
  local rows, columns = unpack(result.shape)
  local count, parts, keys = rows * columns / step.count, {}, {}
  for i = 1, (count == 1 or count == 2 and columns % 2 == 0) and count or 0 do
    local shape = {rows, columns / count}
    parts[i] = views.access(views.new(result.storage, result.dtype, (i - 1) * shape[2], shape, result.strides), shape)
    keys[parts[i].key] = true
  end
  for _, list in ipairs {step.loads, step.stores} do
    for _, access in ipairs(list) do
      if access.storage == result.storage and not keys[access.key] then
        return nil
      end
    end
  end
  return parts[1] and parts or nil
end

---@param maker tide.Step
---@param step tide.Step a group
---@param product tide.Product
---@return string? # why no epilogue can do its work
local function obstacle(maker, step, product)
  local rows, columns = product.a.shape[1], product.b[1].shape[2]
  for _, member in ipairs(step.members) do
    local formula = member.formula
    if (formula.row or formula.reduces) and not (formula.reduces == "across" and formula.row == columns) then
      return "the ops after it need whole rows"
    end
  end
  for _, storage in ipairs(step.writes) do
    for _, read in ipairs(maker.reads) do
      if storage == read then
        return "the ops after it write to what it reads"
      end
    end
  end
  local ends = group.dimensions(step.members, step.count, columns)
  return (rows < 2 or columns < 2 or not ends or #ends > 2) and "the ops after it walk their tensors in another order"
    or nil
end

---@param steps tide.Step[]
---@param first integer a product's place
---@param last integer that of its group
---@return integer? # the earliest step after which the two can run as one
local function common_place(steps, first, last)
  local after, before = first, last
  for at = first + 1, last - 1 do
    after = not group.commute(steps[at], steps[last]) and at or after
    before = not group.commute(steps[first], steps[at]) and math.min(before, at) or before
  end
  return after < before and after or nil
end

---@param maker tide.Step
---@param step tide.Step a group
---@return tide.Product? # if the maker is one whose result the group loads as a matrix, or as a pair
---@return tide.Access[]? parts of the result
---@return tide.View? bias
local function read_product(maker, step)
  local a, b, is_swapped, bias = factors_of[maker.name](unpack(maker.arguments, 1, 3))
  if not (a and b) or views.count(a.shape) * views.count(b.shape) == 0 then
    return nil
  end
  local inner, outer = is_swapped and 2 or 1, is_swapped and 1 or 2
  local depth, columns = b.shape[inner], b.shape[outer]
  local rows = views.count(a.shape) / depth
  local parts = parts_used(step, views.new(maker.writes[1], a.dtype, 0, {rows, columns}, {columns, 1}))
  local product = {a = as_matrix(views.access(a, a.shape), rows, depth), b = {}, sums = {}}
  for i, part in ipairs(parts or {}) do
    product.b[i] = views.new(b.storage, b.dtype, b.offset + part.offset * b.strides[outer], {depth, columns / #parts},
      {b.strides[inner], b.strides[outer]})
  end
  return parts and product.a and product or nil, parts, bias
end

---@param f tide.Builder
---@param sum tide.TraceNode
---@param bias? tide.TraceNode
---@return tide.TraceNode # as the product alone would store it
local function with_bias(f, sum, bias)
  return bias and f.graph:cast(f.graph:apply("add", f.widen(sum), bias), sum.dtype) or sum
end

---@param program tide.Program
---@param maker tide.Step
---@param step tide.Step a group
---@return tide.Step? # the two as one, with the loads and stores of the group and the bias
---@return string? # why not
local function joined(program, maker, step)
  local product, parts, bias = read_product(maker, step)
  if not (product and parts) then
    return nil, "the ops after it use another view of its result"
  end
  local both = util.merged(step, {product = product, members = {}, loads = {unpack(step.loads)}})
  local shape = {product.a.shape[1], product.b[1].shape[2]}
  for i, part in ipairs(parts) do
    local sum = program:temporary(part.dtype, step.count)
    local operands = {sum, bias and views.access(views.new(bias.storage, bias.dtype,
      bias.offset + part.offset * bias.strides[1], {shape[2]}, bias.strides), shape)}
    sum.is_sum, product.sums[i], both.loads[#both.loads + 1] = true, sum, operands[2]
    both.members[i] = formulas.step(util.merged(maker, {index = maker.order}), {
      count = step.count, operands = operands, inputs = operands, output = part, build = with_bias, needs_kernel = true,
    })
  end
  table.move(step.members, 1, #step.members, #parts + 1, both.members)
  both.row = shape[2]
  local reason = obstacle(maker, both, product) or program.device == "cuda"
    and (kernel_obstacle(both, product) or not epilogues.pays(both) and "two kernels are faster")
  return not reason and both or nil, reason or nil
end

---@param program tide.Program
---@param steps tide.Step[] so far, of which the last is a group
local function offer(program, steps)
  local last, unwritten = #steps, {}
  for _, storage in ipairs(steps[last].reads) do
    unwritten[storage] = true
  end
  for first = last - 1, math.max(last - NEAR, 1), -1 do
    local maker = steps[first]
    local is_product = factors_of[maker.name] and factors_of[maker.name](unpack(maker.arguments, 1, 3))
    if is_product and unwritten[maker.writes[1]] and not maker.has_effects
      and maker.deterministic == steps[last].deterministic then
      local place, both, reason = common_place(steps, first, last), joined(program, maker, steps[last])
      if both and place then
        steps[last] = nil
        table.insert(steps, place + 1, both)
        table.remove(steps, first)
        both.reads = {unpack(both.reads)}
        table.move(maker.reads, 1, #maker.reads, #both.reads + 1, both.reads)
        both.writes = {maker.writes[1], unpack(both.writes)}
        return
      end
      maker.refusal = maker.refusal or reason or "other work must run between it and the ops after it"
    end
    for _, storage in ipairs(maker.writes) do
      unwritten[storage] = nil
    end
  end
end

---It must be followed by drop_dead, which finds what each epilogue loads and stores.
---@param program tide.Program
function epilogues.run(program)
  local steps = {}
  for _, step in ipairs(program.steps) do
    steps[#steps + 1] = step
    if step.members then
      offer(program, steps)
    end
  end
  program.steps = steps
end

return epilogues
