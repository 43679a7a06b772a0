-- Does the cross-entropy of a product as `linear_cross_entropy` does, if nothing else needs the logits or their
-- gradient. The elementwise ops between the two, such as a softcap, go into the product's epilogue with their slope.
local Program = require "tide.fuse.program"
local dtypes = require "tide.dtypes"
local formulas = require "tide.plan.formulas"
local generate = require "tide.plan.generate"
local products = require "tide.plan.products"
local trace = require "tide.trace"
local util = require "tide.util"
local views = require "tide.plan.views"

local PRODUCT, SEED = 1, 2 -- the tensors of the graph; the second is the logits' gradient
local MAX_MEMBERS = 48

---@class tide.PlannedLoss
---@field forward tide.Step the ops as they were called, before any expansion
---@field backward tide.Step
---@field steps tide.Step[] all that use the logits, what they are made from, or the gradient of either, in order
---@field maker? tide.Step the product
---@field readers table<tide.Step, tide.LossReader> the products of the gradient

---@class tide.LossReader: tide.Matrices
---@field of_x? boolean it makes x's gradient, and else the weight's
---@field is_transposed? boolean the weight's, as [width,classes]
---@field gradient? tide.View its factor that is the gradient of the logits' product

---@param step tide.Step
---@param count integer
---@return boolean # whether it is elementwise, on whole storages of that many elements
local function is_pointwise(step, count)
  local formula = step.formula
  for i = 0, formula and #formula.inputs or -1 do
    local access = formula and (formula.inputs[i] or formula.output)
    formula = access and access.count == count and views.is_whole(access) and formula or nil
  end
  return formula ~= nil and formula.count == count and not (formula.row or formula.reduces)
end

---Spreads from the logits through elementwise ops, and must end at products.
---@param users table<tide.Storage, tide.Step[]>
---@param backward tide.Step
---@return tide.PlannedLoss?
local function find(users, backward)
  local _, logits, _, statistics = unpack(backward.arguments, 1, 4)
  local writer, count = users[statistics.storage][1], views.count(logits.shape)
  local loss = {forward = writer.within or writer, backward = backward, steps = {}, readers = {}}
  local storages, seen = {logits.storage, statistics.storage, backward.results[1].storage}, {}
  for _, storage in ipairs(storages) do
    if storage.lasts or storage.returned or storage.is_input or #loss.steps > 4 * MAX_MEMBERS then
      return nil
    end
    for _, step in ipairs(not seen[storage] and users[storage] or {}) do
      local call, matrices = step.within or step, products.read(step)
      if matrices and matrices.result.storage ~= storage then
        loss.readers[step] = matrices --[[@as tide.LossReader]]
      elseif matrices and not (loss.maker or matrices.bias or matrices.next_a or matrices.is_added) then
        loss.maker = step
      elseif call ~= loss.forward and call ~= backward then
        if not is_pointwise(step, count) then
          return nil
        end
        table.move({step.writes[1], unpack(step.reads)}, 1, #step.reads + 1, #storages + 1, storages)
      end
      loss.steps[#loss.steps + 1], seen[step] = not seen[step] and step or nil, true
    end
    seen[storage] = true
  end
  table.sort(loss.steps, function(a, b) return a.position < b.position end)
  return loss.forward.name == "cross_entropy_forward" and loss.maker and next(loss.readers) and loss or nil
end

---@param root tide.TraceNode
---@return boolean # whether it is the seed times something else
local function is_linear(root)
  local degree = {} -- in the seed; false for one that has none
  for _, node in ipairs(trace.sorted {root}) do
    local op, total, last = node.op, 0, degree[node[#node]]
    for _, operand in ipairs(node) do
      total = total + (degree[operand] or 2)
    end
    local scales = op == "mul" or op == "div" and last == 0 or op:find "_backward" and last == 1
      or op == "neg" or op == "detach" or op == "relabel" or op == "cast" and dtypes.accumulator[node.dtype]
    local adds = (op == "add" or op == "sub") and last == 1 and total == 2
    local masks = op == "where" and degree[node[1]] == 0 and total == 1 and (node[2].number or node[3].number) == 0
    degree[node] = op == "tensor" and node.detail == SEED and 1 or total == 0 and 0
      or (scales and total == 1 or adds or masks) and 1
  end
  return degree[root] == 1
end

---@param root tide.TraceNode a gradient
---@return tide.TraceNode # for a seed of 1
local function slope_of(root)
  local f = root.graph:functions()
  return trace.rewritten({root}, function(node)
    if node.op == "tensor" and node.detail == SEED then
      return root.graph:constant(1, "f32")
    elseif node.op == "tanh_backward" and node[1].dtype == "bf16" then -- it shares the logit's one special function
      return f.mul(node[2], f.sub(1, f.square(f.tanh(node[1]))))
    end
  end)[1]
end

---@param program tide.Program
---@param loss tide.PlannedLoss
---@param product tide.View
---@return tide.FusedProgram? # a logit and its slope, from the product
---@return number[]? numbers
local function curve_of(program, loss, product)
  local count, logits, seed = views.count(product.shape), loss.forward.arguments[1], loss.backward.results[1]
  local group = {members = {}, stores = {}, loads = {views.access(product, product.shape)}}
  group.loads[SEED] = program:temporary(seed.dtype, 0)
  ---@param from tide.Access
  ---@param to? tide.Access by default, a root
  local function copy(from, to)
    group.stores[#group.stores + 1] = not to and program:temporary(from.dtype, 0) or nil
    table.insert(group.members, {formula = {
      operands = {from}, output = to or group.stores[#group.stores], build = function(_, x) return x end,
    }})
  end
  local last_call
  for _, step in ipairs(loss.steps) do
    local call, reader = step.within or step, loss.readers[step]
    if call == loss.forward and call ~= last_call then
      copy(views.access(logits, logits.shape))
    elseif call == loss.backward and call ~= last_call then
      copy(group.loads[SEED], views.access(seed, seed.shape))
    elseif reader then
      copy(views.access(views.new(reader.gradient.storage, product.dtype, 0, {count}, {1}), {count}))
    elseif step ~= loss.maker and call ~= loss.forward and call ~= loss.backward then
      group.members[#group.members + 1] = step
    end
    last_call = call
  end
  local known = {[group.loads[PRODUCT].key] = true, [group.loads[SEED].key] = true}
  for _, member in ipairs(group.members) do
    for _, operand in ipairs(member.formula.operands) do
      if type(operand) == "table" and not known[operand.key] then
        return nil
      end
    end
    known[member.formula.output.key] = true
  end
  local roots, numbers = generate.graph_of(group)
  local fits = #group.members <= MAX_MEMBERS and #roots <= 3 and roots[#roots] == roots[2] and is_linear(roots[2])
  return fits and Program.new {roots[1], slope_of(roots[2])} or nil, numbers
end

---Notes which gradient a product makes.
---@param reader tide.LossReader
---@param made tide.Matrices
---@return boolean # whether it is that of one of the logits' factors
local function classify(reader, made)
  local a, b, transposed = reader.a, reader.b, views.transposed
  reader.is_transposed = views.are_same(a, transposed(made.a))
  if reader.is_transposed then
    a, b = transposed(b), made.a
  end
  reader.of_x = views.are_same(b, transposed(made.b)) and not (reader.is_added or reader.is_transposed)
  reader.gradient = reader.of_x and a or transposed(a)
  return (reader.of_x or views.are_same(b, made.a)) and not (reader.bias or reader.next_a)
    and views.are_same(reader.gradient, views.new(a.storage, a.dtype, 0, made.result.shape, made.result.strides))
end

---@param users table<tide.Storage, tide.Step[]>
---@param loss tide.PlannedLoss
---@param made tide.Matrices
---@return boolean # whether `linear_cross_entropy` has its options and its gradients
local function suits(users, loss, made)
  local logits, _, options = unpack(loss.forward.arguments, 1, 3)
  local fits = formulas.has_only(options, "ignore", "reduction", "softcap", "overwrite")
    and not (options and options.reduction == "none") and logits.shape[#logits.shape] == made.result.shape[2]
    and dtypes.accumulator[logits.dtype] == dtypes.accumulator[made.a.dtype]
  for _, reader in pairs(loss.readers) do
    fits = fits and classify(reader, made)
  end
  for _, factor in ipairs {made.a, made.b} do
    fits = fits and not products.is_written(users[factor.storage], factor.storage, loss.maker, loss.steps[#loss.steps])
  end
  return fits
end

---@param program tide.Program
---@param loss tide.PlannedLoss
---@param made tide.Matrices
---@return tide.Step[]? # nil if the curve or the kernel does not allow it
---@return tide.View ... the results of `run_as_curve` after the loss
local function trace_forward(program, loss, made)
  local curve, numbers = curve_of(program, loss, made.result)
  local _, targets, given = unpack(loss.forward.arguments, 1, 3)
  local options, wants, k = util.merged(given), {}, program.kernels
  for _, reader in pairs(loss.readers) do
    wants[reader.of_x and 1 or 2] = true
  end
  if not (curve and numbers) then
    return nil
  end
  options.overwrite = nil
  ---@param x tide.Tensor
  ---@param weight tide.Tensor
  ---@param ids tide.Tensor
  ---@return tide.Tensor ...
  local function op(x, weight, ids) return curve:run_as_curve(x, weight, ids, numbers, wants, options) end
  return program:trace_more(loss.forward, function(x, weight, ids, result)
    local results = {program:call("linear_cross_entropy", op, x, weight, k.reshape(ids, {-1}))}
    k.copy(results[1], result)
    return unpack(results, 2, 5)
  end, made.a, views.transposed(made.b), targets, loss.forward.results[1])
end

---@param k tide.Kernels
---@param reader tide.LossReader
---@return function # which takes the place of its product
local function scaling(k, reader)
  return function(sums, scale, row_factors, result)
    local grad = k.mul_backward(reader.is_transposed and k.transpose(sums) or sums,
      reader.of_x and k.mul(row_factors, scale) or scale)
    if reader.is_added then
      k.add(result, grad, result)
    else
      k.copy(grad, result)
    end
  end
end

---@param program tide.Program
---@param loss tide.PlannedLoss
---@param made tide.Matrices
local function rewrite(program, loss, made)
  local forward, factor, x_sums, weight_sums, row_factors = trace_forward(program, loss, made)
  if not forward then
    return
  end
  local k, changes, last_of = program.kernels, {}, {}
  for _, step in ipairs(program.steps) do
    local call = step.within or step
    if call == loss.forward or call == loss.backward then -- another loss may share the check of the targets
      changes[step], last_of[call] = step.has_effects and step.within and {step} or {}, step
    end
  end
  local backward, scale = program:trace_more(loss.backward, k.mul, loss.backward.arguments[1], factor)
  changes[last_of[loss.forward]], changes[last_of[loss.backward]] = forward, backward
  for _, step in ipairs(loss.steps) do
    local reader = loss.readers[step]
    changes[step] = changes[step] or reader and assert(program:trace_more(step, scaling(k, reader),
      reader.of_x and x_sums or weight_sums, scale, row_factors, reader.result)) or {}
  end
  program:replace(changes)
end

---@param program tide.Program
return function(program)
  local calls, seen = {}, {}
  for _, step in ipairs(program.steps) do
    local call = step.within or step
    calls[#calls + 1], seen[call] = call.name == "cross_entropy_backward" and not seen[call] and call or nil, true
  end
  for _, call in ipairs(calls) do
    local users = program:users()
    local loss = find(users, call)
    local made = loss and products.read(loss.maker)
    if loss and made and suits(users, loss, made) then
      rewrite(program, loss, made)
    end
  end
end
