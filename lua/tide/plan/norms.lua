-- Folds an RMS `add_norm` into the products of few rows on either side of it, where a kernel between them would leave
-- memory idle. The first adds the residual, applies the norm's weight, and sums the squares. Dividing by their root
-- commutes with the second, so that does it to its own results. `squares` in kernels/matmul/product.h has the details.
local epilogues = require "tide.plan.epilogues"
local formulas = require "tide.plan.formulas"
local products = require "tide.plan.products"
local util = require "tide.util"
local views = require "tide.plan.views"

local PART, HEADROOM = 64, "0x1p-16f"
local EPS = 1e-5 -- add_norm's default
local LEAST_EPS = 1e-12 -- with less, a tiny row could underflow before it is scaled

---@param view? tide.View
---@param shape integer[]
---@return tide.View? # it as that matrix, if it is a whole storage in order
local function as_whole(view, shape)
  local access = view and views.access(view, view.shape)
  return access and views.is_whole(access) and access.count == views.count(shape)
    and views.as_matrix(access, shape[1], shape[2]) or nil
end

---@param storage tide.Storage
---@return boolean
local function escapes(storage)
  return storage.lasts or storage.returned or false
end

---@param step tide.Step
---@param storage tide.Storage
---@return boolean # whether just one of its tensors lies there
local function uses_once(step, storage)
  local count = 0
  for i = 1, #step.reads + #step.writes do
    count = count + ((step.reads[i] or step.writes[i - #step.reads]) == storage and 1 or 0)
  end
  return count == 1
end

---@param users table<tide.Storage, tide.Step[]>
---@param norm tide.Step an `add_norm_forward`
---@return boolean # whether it only adds and scales, and keeps its sum but nothing for backward
local function is_plain(users, norm)
  local x, _, key, _, options = unpack(norm.arguments, 1, 5)
  local y, statistics, sum = unpack(norm.results, 1, 3)
  return x.dtype == "bf16" and not key and options and options.kind == "rms" and (options.eps or EPS) >= LEAST_EPS
    and formulas.has_only(options, "kind", "eps", "residual", "residual_dtype", "return_sum", "dropout")
    and sum and sum.dtype ~= "f64" and sum.storage ~= x.storage and not (norm.has_effects or escapes(y.storage))
    and not (users[statistics.storage][2] or escapes(statistics.storage))
end

---@param users table<tide.Storage, tide.Step[]>
---@param norm tide.Step
---@return tide.Matrices? # if its x is a product that nothing else reads, and that could as well run there
local function product_before(users, norm)
  local x = norm.arguments[1]
  local maker, _, other = unpack(users[x.storage])
  local matrices = products.read(maker)
  local fits = matrices and not (matrices.next_a or matrices.is_added or other or escapes(x.storage))
    and matrices.result.storage == x.storage and x.shape[#x.shape] == matrices.result.shape[2]
    and as_whole(x, matrices.result.shape) and uses_once(norm, x.storage)
    and maker.epoch == norm.epoch and not maker.has_effects
  for _, read in ipairs(fits and maker.reads or {}) do
    fits = fits and not products.is_written(users[read], read, maker, norm)
  end
  return fits and matrices or nil
end

---@param inputs tide.View[] of an epilogue, to which the view is added
---@param view? tide.View
---@param absent string
---@return string # its value in the body
local function input(inputs, view, absent)
  inputs[#inputs + 1] = view
  return view and ("INPUT(%d, f32)"):format(#inputs) or absent
end

---@param program tide.Program
---@param norm tide.Step
---@param matrices tide.Matrices the product before it
---@return tide.Step[]? # the two as one, if the kernel takes them
---@return tide.View? squares
local function first_half(program, norm, matrices)
  local shape, inputs, k, given = matrices.result.shape, {}, program.kernels, norm.arguments[5].residual
  local residual = given and views.as_matrix(views.access(given, given.shape), shape[1], shape[2])
  if given and not residual then
    return nil
  end
  local body = ("float x = convert<f32>(convert<bf16>(INPUT(0, f32) + %s));"):format(input(inputs, matrices.bias, "0"))
  body = body .. ("float sum = convert<f32>(convert<%s>(x + %s));"):format(norm.results[3].dtype,
    input(inputs, residual, "0"))
  body = body .. ("OUTPUT(0, sum) OUTPUT(1, sum * %s * %s)"):format(HEADROOM, input(inputs, norm.arguments[2], "1"))
  return program:trace_more(norm, function(a, b, outputs, tensors)
    local squares = k.empty({math.ceil(shape[2] / PART), shape[1]}, "f64", program.device)
    k.product(a, b, outputs, {body = body, inputs = tensors, squares = squares})
    return squares
  end, matrices.a, matrices.b, {as_whole(norm.results[3], shape), as_whole(norm.results[1], shape)}, inputs)
end

---@param program tide.Program
---@param step tide.Step one that reads the norm's result
---@param y tide.View that result, as a matrix
---@param norm {a_squares: tide.View, eps: number}
---@return tide.Step[]? # what does the same with the first half's, if it is a product of that and the kernel takes it
local function second_half(program, step, y, norm)
  local matrices = products.read(step)
  local a = step.product and step.product.factors[1] or matrices and matrices.a
  if not (a and uses_once(step, y.storage) and views.are_same(a, y)) then
    return nil
  elseif not matrices then
    return not epilogues.kernel_obstacle(program, step, true) and {util.merged(step, {
      product = util.merged(step.product, {norm = norm}), reads = {norm.a_squares.storage, unpack(step.reads)},
    })} or nil
  elseif matrices.next_a or matrices.is_added then
    return nil
  end
  local inputs = {}
  local body = ("OUTPUT(0, INPUT(0, f32) + %s)"):format(input(inputs, matrices.bias, "0"))
  return (program:trace_more(step, function(x, b, outputs, tensors, options)
    program.kernels.product(x, b, outputs, util.merged(options, {body = body, inputs = tensors}))
  end, a, matrices.b, {matrices.result}, inputs, norm))
end

---@param program tide.Program
---@param users table<tide.Storage, tide.Step[]>
---@param norm tide.Step a plain one
---@param maker tide.Step of its x
---@return table<tide.Step, tide.Step[]>? # the changes, if every reader of its result can take the second half
local function folded(program, users, norm, maker)
  local matrices = product_before(users, norm)
  if not matrices then
    return nil
  end
  local first, squares = first_half(program, norm, matrices)
  if not (first and squares) then
    return nil
  end
  first[1].name = maker.name .. " " .. norm.name
  local changes, y = {[maker] = {}, [norm] = first}, assert(as_whole(norm.results[1], matrices.result.shape))
  for _, step in ipairs {unpack(users[y.storage], 2)} do
    changes[step] = second_half(program, step, y, {a_squares = squares, eps = norm.arguments[5].eps or EPS})
    if not changes[step] then
      return nil
    end
    changes[step][1].name = step.name
  end
  return changes
end

---It comes after the last drop_dead.
---@param program tide.Program
return function(program)
  if program.device ~= "cuda" or program.has_foreign then
    return
  end
  local users, changes = program:users(), {}
  for _, step in ipairs(program.steps) do
    local maker = step.name == "add_norm_forward" and is_plain(users, step) and users[step.arguments[1].storage][1]
    for old, new in pairs(maker and not changes[maker] and folded(program, users, step, maker) or {}) do
      changes[old] = new
    end
  end
  program:replace(changes)
end
