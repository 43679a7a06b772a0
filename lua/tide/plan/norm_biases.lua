-- Has the backward pass of `add_norm` also sum the rows of x's gradient, which a bias in the layer before it needs.
local commute = require("tide.plan.group").commute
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

---@param program tide.Program
return function(program)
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
