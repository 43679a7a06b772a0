-- Makes the sum of two products one, whose sums go on through the second pair of factors. So neither is stored: not an
-- adapter's low-rank term, nor the parts of the gradient of an input that feeds two layers.
local products = require "tide.plan.products"
local views = require "tide.plan.views"

local NEAR = 8 -- steps, for which a factor that is larger than its product may be kept longer

---@param users table<tide.Storage, tide.Step[]>
---@param sum tide.Step
---@param term any an operand of it
---@return tide.Step? maker if the term is a product that only the sum reads, and that could as well run there
---@return tide.Matrices?
local function product_of(users, sum, term)
  local output = type(term) == "table" and sum.formula.output
  if not (output and views.is_whole(output) and term.pattern == output.pattern and views.is_whole(term)) then
    return nil
  end
  local storage, own = term.storage, users[term.storage]
  local maker, matrices = own[1], products.read(own[1])
  local is_private = own[2] == sum and (storage == output.storage or not (own[3] or storage.lasts or storage.returned))
  if not (is_private and matrices and matrices.result.storage == storage) or matrices.next_a or matrices.is_added
    or maker.deterministic ~= sum.deterministic or maker.epoch ~= sum.epoch then
    return nil
  end
  for _, read in ipairs(maker.reads) do
    local costs_memory = not read.lasts and read.bytes > storage.bytes
      and users[read][#users[read]].position < sum.position - NEAR
    if costs_memory or products.is_written(users[read], read, maker, sum) then
      return nil
    end
  end
  return maker, matrices
end

---@param program tide.Program
return function(program)
  local users, changes, k = program:users(), {}, program.kernels
  for _, step in ipairs(program.steps) do
    local terms = step.name == "add" and step.formula and step.formula.operands or {}
    local maker, first = product_of(users, step, terms[1])
    local other, second = product_of(users, step, terms[2])
    if maker and other and first and second and maker ~= other and first.b.shape[2] == second.b.shape[2]
      and not (first.bias and second.bias) then
      if first.b.shape[1] < second.b.shape[1] then
        first, second = second, first
      end
      local output = step.formula.output
      local target = views.new(output.storage, output.dtype, 0, first.result.shape, first.result.strides)
      changes[step] = program:trace_more(step, function(result, ...) k.copy(k.matmul_pair(...), result) end, target,
        first.a, first.b, second.a, second.b, first.bias or second.bias)
      changes[maker], changes[other] = changes[step] and {}, changes[step] and {}
    end
  end
  program:replace(changes)
end
