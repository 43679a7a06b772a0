-- Where an epilogue keeps a value only for an activation's gradient in another, it keeps that slope instead. The slope
-- shares most of its arithmetic with the activation, and leaves backward's few warps one multiplication.
local epilogues = require "tide.plan.epilogues"
local formulas = require "tide.plan.formulas"
local native = require "tide.native"
local util = require "tide.util"

---@param step tide.Step an epilogue
---@param storage tide.Storage
---@param spared tide.Member
---@return boolean # whether it would use the storage, if that member did without its first input
local function still_uses(step, storage, spared)
  local wanted = {}
  for _, list in ipairs {step.stores, step.product.factors} do
    for _, view in ipairs(list) do
      wanted[view.storage] = true
    end
  end
  for i = #step.members, 1, -1 do
    local formula = step.members[i].formula
    for k = step.members[i] == spared and 2 or 1, wanted[formula.output.storage] and #formula.inputs or 0 do
      wanted[formula.inputs[k].storage] = true
    end
  end
  return wanted[storage] == true
end

---@param f tide.Builder
---@param slope tide.TraceNode
---@param grad tide.TraceNode
---@return tide.TraceNode # 0 where the gradient is, as for the activation's own backward
local function times_slope(f, slope, grad)
  local g = f.graph:functions()
  return g.where(g.eq(grad, 0), 0, g.mul(slope, grad))
end

---@param program tide.Program
---@param forward tide.Step
---@param backward tide.Step
---@param kept tide.Access that the first stores, and only the second loads
local function keep_slope(program, forward, backward, kept)
  local activations = {}
  for place, member in ipairs(forward.members) do
    local input = member.formula.inputs[1]
    if native.elementwise[member.name] and epilogues.WORK[member.name] and input and input.count == kept.count
      and input.storage ~= member.formula.output.storage then
      activations[member.name .. "_backward " .. input.key] = place
    end
  end
  for at, gradient in ipairs(backward.members) do
    local name, inputs = gradient.name, gradient.formula.inputs
    local place = inputs[2] and gradient.formula.count == kept.count and activations[name .. " " .. inputs[1].key]
    if place and not still_uses(backward, kept.storage, gradient) then
      local slope, activation = program:temporary(kept.dtype, kept.count), forward.members[place]
      table.insert(forward.members, place + 1, formulas.changed(util.merged(activation, {name = name}), {
        operands = {inputs[1]}, output = slope, build = function(f, x) return f.graph:apply(name, x, 1) end,
      }))
      backward.members[at] = formulas.changed(util.merged(gradient, {name = "mul_backward"}), {
        operands = {slope, inputs[2]}, build = times_slope,
      })
      return
    end
  end
end

---It must be followed by drop_dead.
---@param program tide.Program
return function(program)
  local users = program:users()
  for _, step in ipairs(program.steps) do
    for _, store in ipairs(step.product and step.stores or {}) do
      local storage, own = store.storage, users[store.storage]
      if own[1] == step and #own == 2 and own[2].product and not (storage.lasts or storage.returned) then
        keep_slope(program, step, own[2], store)
      end
    end
  end
end
