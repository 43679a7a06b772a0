-- A bias's gradient is the sum of the rows of its layer's. These passes give that to a kernel that has the rows anyway.
local commute = require("tide.plan.group").commute
local dtypes = require "tide.dtypes"
local util = require "tide.util"
local views = require "tide.plan.views"

local NEAR = 4 -- steps

---@param program tide.Program
---@param norm tide.Step
---@param sum tide.Step
---@return boolean # whether that is the step's work, and the norm could as well run there
local function can_join(program, norm, sum)
  local into, x, dim, options = unpack(sum.arguments, 1, 4)
  local grad = norm.results[1]
  local fits = dim == 1 and not options and #into.shape == 1 and #x.shape == 2 and x.shape[2] == grad.shape[#grad.shape]
    and views.access(x, x.shape).key == views.access(grad, grad.shape).key
    and sum.position - norm.position <= NEAR and sum.deterministic == norm.deterministic
  for position = norm.position + 1, fits and sum.position - 1 or 0 do
    fits = fits and commute(norm, program.steps[position])
  end
  for _, result in pairs(norm.results) do
    fits = fits and not result.storage.lasts
  end
  return fits
end

---To the backward pass of the `add_norm` that follows the layer.
---@param program tide.Program
local function into_norms(program)
  local users, changes, k = program:users(), {}, program.kernels
  for _, step in ipairs(program.steps) do
    local norm = step.name == "sum_into" and users[step.arguments[2].storage][1]
    if norm and norm.name == "add_norm_backward" and not changes[norm] and can_join(program, norm, step) then
      local options = util.merged(norm.arguments[6], {x_grad_sums = step.arguments[1]})
      changes[step] = program:trace_more(norm, function(results, ...)
        for i, result in ipairs {k.add_norm_backward(...)} do
          k.copy(result, results[i]) -- which drop_copies takes out
        end
      end, norm.results, unpack(util.merged(norm.arguments, {[6] = options}), 1, 6))
      changes[norm] = changes[step] and {}
    end
  end
  program:replace(changes)
end

---@param sum tide.Step
---@param product tide.Step the one after it
---@return tide.Step? # the two as one, if the product is the weight's gradient
local function joined(sum, product)
  if sum.name ~= "sum_into" or product.name ~= "matmul" or sum.members or product.members then
    return nil
  end
  local sums, x, dim, has_options = unpack(sum.arguments, 1, 4)
  local a, b, options = unpack(product.arguments, 1, 3)
  local fits = dim == 1 and not has_options and #sums.shape == 1 and #x.shape == 2 and #a.shape == 2 and #b.shape == 2
    and options and options.into and not options.a_sums and views.are_same(a, views.transposed(x))
    and sums.dtype == dtypes.accumulator[x.dtype] and sum.deterministic == product.deterministic
    and commute(sum, product)
  return fits and util.merged(product, {
    arguments = {n = 3, a, b, util.merged(options, {a_sums = sums})}, is_cold = true, is_generated = true,
    reads = {sums.storage, unpack(product.reads)}, writes = {product.writes[1], sums.storage},
  }) or nil
end

---To the product that makes the weight's gradient. It takes the sums that no other pass has.
---@param program tide.Program
local function into_products(program)
  local steps = {}
  for _, step in ipairs(program.steps) do
    local both = steps[1] and joined(steps[#steps], step)
    steps[#steps + (both and 0 or 1)] = both or step
  end
  program.steps = steps
end

return {into_norms = into_norms, into_products = into_products}
