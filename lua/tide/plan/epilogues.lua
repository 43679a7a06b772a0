-- Makes a group that follows a product the matrix kernel's epilogue, where that is faster. The choice depends on shapes
-- alone, so every call of a function makes the same one. On the CPU, which only serves tests, any that fits is taken.
local Program = require "tide.fuse.program"
local dtypes = require "tide.dtypes"
local formulas = require "tide.plan.formulas"
local generate = require "tide.plan.generate"
local group = require "tide.plan.group"
local native = require "tide.native"
local products = require "tide.plan.products"
local trace = require "tide.trace"
local util = require "tide.util"
local views = require "tide.plan.views"

local NEAR = 12 -- steps from a product to its group

-- Costs are in the time that memory takes to move a byte.
local FLOPS_A_BYTE = 180
local LOSS = 0.03 -- of a product's time, against cuBLASLt
local TAIL = 2 ^ 21 -- results: half a wave of tiles, as cuBLASLt has more shapes to fill the last one with
local EXPOSED = 0.35 -- the share of an epilogue's traffic that the main loop does not hide
local SLOWNESS = 1.5 -- of an epilogue's few warps at moving memory
local HIDDEN = 3 -- times its traffic, a main loop hides all of it
local OPERATION, OPERATION_IN_EPILOGUE, FRAME = 0.25, 0.4, 4 -- an addition in either kernel; an element besides those
local REDUCTION, SPECIAL = 4, 6 -- additions: for each element of a row that is reduced; for a special function

local WORK = {} -- of a function in additions, if it is more than one: with the hardware's approximation, and without
for work, names in pairs {
  [SPECIAL] = "div exp gelu_tanh log reciprocal rsqrt sigmoid silu sqrt tanh",
  [36] = "acos asin atan atan2 cos cosh elu erf expm1 floor_divide gelu log10 log1p log2 logsigmoid mod pow sin sinh "
    .. "softplus tan",
} do
  for name in names:gmatch "%S+" do
    WORK[name] = work
  end
end

local epilogues = {WORK = WORK}

---@class tide.Product a [rows,depth] times b [depth,columns], or times each of a pair; and perhaps a second such term
---@field factors tide.View[] each term's a, followed by its b or its pair
---@field sums tide.Access[] stand for the results, which the kernel has without loading them
---@field count 1|2 of each term's b
---@field swap? integer the second sum is the first with its columns swapped, as `views.as_repeated` says
---@field rows integer
---@field columns integer of each result
---@field depth integer of all the terms
---@field norm? {a_squares: tide.View, eps: number} whose second half it does
---@field is_costly? boolean its epilogue has a special function, or as much work

---@param step tide.Step a group
---@return number # for each element, where an addition is 1
local function work_of(step)
  local work = 0
  for _, node in ipairs(trace.sorted((generate.graph_of(step)))) do
    local name = node.op:gsub("_backward.*", "")
    local multiplies = name == "pow" and node[2].op == "constant"
    work = work + (trace.is_reduction(node) and REDUCTION or not node.common and 0
      or not multiplies and WORK[name] or 1)
  end
  return work
end

---@param program tide.Program
---@param step tide.Step an epilogue
---@param few_rows? boolean asks about the kernel for those, in which an epilogue costs nothing
---@return string? # why the GPU's kernel cannot take it
local function kernel_obstacle(program, step, few_rows)
  local product, operands = assert(step.product), {}
  for i, list in ipairs {step.loads, step.stores} do
    operands[i] = {}
    for k, access in ipairs(list) do
      if access.dtype == "f64" then
        return "the ops after it use f64"
      end
      operands[i][k] = views.as_repeated(access, product.rows, product.columns)
    end
  end
  local roots, numbers = generate.graph_of(step)
  local options = {body = "", numbers = Program.new(roots):numbers_text(numbers), inputs = operands[1]}
  options.swap, options.few_rows = product.swap, few_rows
  local ok, refusal = program:trace_more(step, Program.multiply, native.kernels.check_product, product.factors,
    product.count, operands[2], options)
  return not ok and "its kernel refuses: " .. refusal:match "check_product: (.*)" or nil
end

---@param step tide.Step a group
---@return integer
local function traffic(step)
  return views.traffic(step.loads) + views.traffic(step.stores)
end

---@param step tide.Step an epilogue
---@return integer # the bytes that it takes from the cache, of tables that repeat
local function repeated_traffic(step)
  local bytes = 0
  for _, access in ipairs(step.loads) do
    local rows, columns = unpack(assert(views.as_repeated(access, step.product.rows, step.product.columns)).shape)
    bytes = bytes + (rows > 1 and columns > 1 and (step.count - access.count) * dtypes.bytes[access.dtype] or 0)
  end
  return bytes
end

---@param product tide.Product
---@return number # of the main loop, at the tensor cores' rate
---@return number # of one result of it
local function cost_of(product)
  local each = 2 * product.depth / FLOPS_A_BYTE
  return each * product.rows * product.columns * product.count, each
end

---@param step tide.Step an epilogue, with the loads and stores that it would have by itself
---@return boolean # whether one kernel is faster than two
function epilogues.pays(step)
  local bytes, work, loop, each = traffic(step), work_of(step), cost_of(step.product)
  local arithmetic = (FRAME + OPERATION_IN_EPILOGUE * work) * step.count
  local moving = SLOWNESS * (bytes + repeated_traffic(step))
  local together = math.max((1 + LOSS) * loop + EXPOSED * bytes, moving, arithmetic) + TAIL * each
  return together < loop + math.max(bytes, OPERATION * work * step.count)
end

---@param step tide.Step an epilogue
---@return boolean # whether its main loop is long enough to hide it all
function epilogues.is_hidden(step)
  return HIDDEN * traffic(step) <= cost_of(step.product)
end

epilogues.kernel_obstacle = kernel_obstacle

---@param step tide.Step a group
---@param result tide.View [rows,columns], a whole storage
---@return tide.Access[]? # all of it, or that and a swapped view, or its left and right halves: if the group uses no
---other view
---@return integer? swap
local function parts_used(step, result)
  local rows, columns = unpack(result.shape)
  local count, parts, keys, swap = rows * columns / step.count, {}, {}, nil
  for i = 1, (count == 1 or count == 2 and columns % 2 == 0) and count or 0 do
    local shape = {rows, columns / count}
    parts[i] = views.access(views.new(result.storage, result.dtype, (i - 1) * shape[2], shape, result.strides), shape)
    keys[parts[i].key] = true
  end
  for _, list in ipairs {step.loads, step.stores} do
    for _, access in ipairs(list) do
      if access.storage == result.storage and not keys[access.key] then
        local matrix, distance = views.as_repeated(access, rows, columns)
        if #parts ~= 1 or not (matrix and distance and views.are_same(matrix, result)) then
          return nil
        end
        parts[2], keys[access.key], swap = access, true, distance
      end
    end
  end
  return parts[1] and parts or nil, swap
end

---@param maker tide.Step
---@param step tide.Step a group
---@param product tide.Product
---@return string? # why no epilogue can do its work
local function obstacle(maker, step, product)
  local rows, columns = product.rows, product.columns
  local roots = generate.graph_of(step)
  local epilogue = Program.new(roots):as_epilogue(columns)
  for k, store in ipairs(step.stores) do -- a value of each row must be one of the kernel's reductions
    local is_reduced = epilogue and epilogue.program.roots[k].op == "sum_rows"
    epilogue = (store.count == step.count) ~= is_reduced and epilogue or nil
  end
  for _, member in ipairs(step.members) do
    local formula = member.formula
    epilogue = (formula.row == columns and rows > 1 or not (formula.row or formula.reduces)) and epilogue or nil
  end
  if not epilogue then
    return "the ops after it need whole rows"
  end
  for _, storage in ipairs(step.writes) do
    for _, read in ipairs(maker.reads) do
      if storage == read then
        return "the ops after it write to what it reads"
      end
    end
  end
  local fits = columns > 1 and group.dimensions(step.members, step.count, columns) ~= nil
  for _, list in ipairs {step.loads, step.stores} do
    for _, access in ipairs(list) do
      local matrix, swap = views.as_repeated(access, rows, columns)
      fits = fits and matrix ~= nil and (not swap or swap == product.swap and list == step.loads)
    end
  end
  return not fits and "the ops after it walk their tensors in another order" or nil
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
---@return tide.Access? bias for each element of the result
local function read_product(maker, step)
  local whole = assert(products.read(maker))
  local parts, swap = parts_used(step, whole.result)
  if not parts then
    return nil
  end
  local count, factors, depth = swap and 1 or #parts, {}, 0
  local rows, columns = whole.result.shape[1], whole.result.shape[2] / count
  for _, term in ipairs {{whole.a, whole.b}, whole.next_a and {whole.next_a, whole.next_b}} do
    factors[#factors + 1], depth = term[1], depth + term[1].shape[2]
    for i = 1, count do
      factors[#factors + 1] = views.columns(term[2], parts[i].offset, columns)
    end
  end
  return {factors = factors, sums = {}, count = count, swap = swap, rows = rows, columns = columns, depth = depth},
    parts, whole.bias and views.access(whole.bias, whole.result.shape)
end

---@param f tide.Builder
---@param sum tide.TraceNode
---@param bias? tide.TraceNode
---@return tide.TraceNode
local function with_bias(f, sum, bias)
  return bias and f.graph:apply("add", f.widen(sum), bias) or sum
end

---The kernel has a row's reductions only when it ends, so the ops on those come after it.
---@param step tide.Step a group
---@return tide.Step? head nil if it needs a result of the tail
---@return tide.Step? tail
local function split(step)
  local head = util.merged(step, {members = {}, loads = {}, stores = {}})
  local tail, made, wanted, read = util.merged(step, {members = {}}), {}, {}, {}
  for _, member in ipairs(step.members) do
    local formula = member.formula
    local is_late = formula.count < step.count
    for _, input in ipairs(formula.inputs) do
      if made[input.key] and not is_late then
        return nil
      end
      wanted[input.key], read[input.key] = wanted[input.key] or is_late, read[input.key] or not is_late
    end
    table.insert((is_late and tail or head).members, member)
    tail.count, made[formula.output.key] = is_late and formula.count or tail.count, is_late or nil
  end
  for _, load in ipairs(step.loads) do
    head.loads[#head.loads + 1] = read[load.key] and load or nil
  end
  for _, store in ipairs(step.stores) do
    wanted[store.key] = true
  end
  for i = #head.members, 1, -1 do
    local output = head.members[i].formula.output
    head.stores[#head.stores + 1], wanted[output.key] = wanted[output.key] and output or nil, nil
  end
  tail.row = nil
  return head, tail.members[1] and tail
end

---@param program tide.Program
---@param maker tide.Step
---@param step tide.Step? a group
---@return tide.Step? # the two as one, with the loads and stores of the group and the bias
---@return string? # why not
local function joined(program, maker, step)
  if not step then
    return nil, "the ops after it need whole rows"
  end
  local product, parts, bias = read_product(maker, step)
  if not (product and parts) then
    return nil, "the ops after it use another view of its result"
  end
  local both = util.merged(step, {product = product, members = {}, loads = {unpack(step.loads)}})
  for i, part in ipairs(parts) do
    local sum = program:temporary(part.dtype, step.count)
    local operands = {sum, bias and assert(views.compose(bias, step.count * product.count, part))}
    sum.is_sum, product.sums[i], both.loads[#both.loads + 1] = true, sum, operands[2]
    both.members[i] = formulas.step(util.merged(maker, {index = maker.order}), {
      count = step.count, operands = operands, inputs = operands, output = part, build = with_bias, needs_kernel = true,
    })
  end
  if product.swap then -- only the first may store the result
    both.members[2].is_swapped, both.members[2].is_repeat = true, true
  end
  table.move(step.members, 1, #step.members, #parts + 1, both.members)
  both.row, product.is_costly = product.columns, work_of(both) >= SPECIAL
  local reason = obstacle(maker, both, product) or program.device == "cuda"
    and (kernel_obstacle(program, both)
      or not epilogues.pays(both) and kernel_obstacle(program, both, true) and "two kernels are faster")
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
    local whole = products.read(maker)
    if whole and not whole.is_added and unwritten[maker.writes[1]] and not maker.has_effects
      and maker.deterministic == steps[last].deterministic then
      local head, tail = split(steps[last])
      local place, both, reason = common_place(steps, first, last), joined(program, maker, head)
      if both and place then
        steps[last] = nil
        for _, new in ipairs {tail or both, tail and both} do
          table.insert(steps, place + 1, new)
        end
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
