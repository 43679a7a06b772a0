-- Muon's rule: momentum, made nearly orthogonal by Newton-Schulz iterations. Matrices of one shape go together.
local check = require "tide.check"
local native = require "tide.native"

local kernels, release = native.kernels, native.release

-- Keller Jordan's quintic, A s + B s^3 + C s^5, which takes singular values to about 1 in few iterations.
local A, B, C = 3.4445, -4.7750, 2.0315
local LEAST_NORM = 1e-7
local BATCH_ELEMENTS = 2 ^ 26 -- bounds the temporaries

---What multiplies an orthogonal update.
---@type table<string, fun(rows: integer, columns: integer): number>
local scalings = {
  aspect = function(rows, columns)
    return math.sqrt(math.max(1, rows / math.max(columns, 1)))
  end,
  adamw = function(rows, columns)
    return 0.2 * math.sqrt(math.max(rows, columns))
  end,
}

---Works in place. On the GPU, f32 is multiplied as bf16.
---@param stack tide.Tensor [matrices,rows,columns]
---@param iterations integer
local function orthogonalize(stack, iterations)
  local tall = stack:size(2) > stack:size(3)
  stack:div_(stack:norm({2, 3}, {keepdim = true}):clamp(LEAST_NORM))
  local x = kernels.clone(stack, stack:device() == "cuda" and stack:dtype() == "f32" and "bf16" or nil)
  for _ = 1, iterations do
    local transposed = x:transpose()
    local gram = tall and transposed:matmul(x) or x:matmul(transposed) -- the smaller of the two
    local polynomial, scaled, following = gram * B, gram * C, x * A
    kernels.matmul(scaled, gram, {into = polynomial})
    kernels.matmul(tall and x or polynomial, tall and polynomial or x, {into = following})
    for _, spent in ipairs {x, transposed, gram, polynomial, scaled} do
      release(spent)
    end
    x = following
  end
  kernels.copy(x, stack)
  release(x)
end

---@param lists table<string, tide.Tensor[]>
---@return table<string, tide.Tensor[]>[] # the same lists, split so that each part has one shape and precision
local function batches_of(lists)
  local batches, latest = {}, {}
  for i, grad in ipairs(lists.grads) do
    local kind = grad:dtype() .. check.shape_text(grad:shape())
    if not latest[kind] or (#latest[kind].grads + 1) * grad:numel() > BATCH_ELEMENTS then
      latest[kind] = {parameters = {}, grads = {}, master = {}, velocity = {}}
      table.insert(batches, latest[kind])
    end
    for name, list in pairs(latest[kind]) do
      table.insert(list, lists[name][i])
    end
  end
  return batches
end

---@type tide.Rule
return {
  options = check.option_types "tide.MuonOptions",
  settings = function(given, parameters)
    for i, parameter in ipairs(parameters) do
      local fits = parameter:rank() == 2 or not parameter.requires_grad
      check.that(fits, "Muon", "parameter " .. i, 'a matrix, or in a group with rule = "AdamW"', parameter)
    end
    local iterations = check.integer("Muon", "iterations", given.iterations or 5, 1)
    return {
      momentum = check.number("Muon", "momentum", given.momentum or 0.95, 0, 1), nesterov = given.nesterov ~= false,
      weight_decay = check.number("Muon", "weight_decay", given.weight_decay or 0.1, 0),
      iterations = check.number("Muon", "iterations", iterations, 1, 100),
      scaling = check.choice("Muon", "scaling", given.scaling or "aspect", scalings),
    }, {"velocity"}
  end,
  inexact = true, -- each GPU picks its matmuls by timing them
  update = function(lists, verdict, lr, s)
    for _, batch in ipairs(batches_of(lists)) do
      local like = batch.grads[1]
      check.that(like:rank() == 2, "Muon", "each parameter that is not frozen", "a matrix", batch.parameters[1])
      local rows, columns = unpack(like:shape())
      local stack = kernels.empty({#batch.grads, rows, columns}, like:dtype(), like:device())
      local directions = stack:unbind()
      kernels.muon_momentum(directions, batch.grads, batch.velocity, verdict, lr, {
        momentum = s.momentum, nesterov = s.nesterov,
      })
      orthogonalize(stack, s.iterations)
      kernels.muon_descend(batch.parameters, directions, batch.master, verdict, lr, {
        gain = s.scaling(rows, columns), weight_decay = s.weight_decay,
      })
      for _, direction in ipairs(directions) do
        release(direction)
      end
      release(stack)
    end
  end,
}
