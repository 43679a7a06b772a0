-- Linear systems and factorisations, of batches of matrices.
local autograd = require "tide.autograd"
local check = require "tide.check"
local engine = require "tide.autograd.engine"
local native = require "tide.native"

local kernels, transpose = native.kernels, native.kernels.transpose

---@class tide.Ops
local ops = {}

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor? a
---@return tide.Tensor b
local function solve_backward(node, grad)
  local a, x, shape = node.saved[1], node.saved[2], node.triangle
  local b_grad = kernels[node.name](transpose(a), grad,
    {is_gradient = true, upper = shape and not shape.upper, unitriangular = shape and shape.unitriangular})
  local a_grad = engine.needs(node, 1) and -autograd.sum_to(kernels.matmul(b_grad, transpose(x)), a:shape()) or nil
  if a_grad and shape then
    local first = shape.unitriangular and 1 or 0
    a_grad = shape.upper and a_grad:triu(first) or a_grad:tril(-first)
  end
  return a_grad, autograd.sum_to(b_grad, node.b_shape)
end

---@param name "solve"|"solve_triangular"
---@param a tide.Tensor
---@param b tide.Tensor
---@param triangle? table
---@return tide.Tensor
local function solution(name, a, b, triangle)
  check.tensor(name, "a", a)
  check.tensor(name, "b", b)
  local rows = a:shape()
  rows[#rows] = nil
  if b:rank() == 1 or not triangle and b:rank() > 0 and check.shape_text(rows) == check.shape_text(b:shape()) then
    return (solution(name, a, b:unsqueeze(-1), triangle):squeeze(-1))
  end
  local x = kernels[name](a, b, triangle)
  if autograd.tracks(a, b) then
    autograd.record(x, {
      name = name, backward = solve_backward, saved = {a, autograd.tracks(a) and x}, triangle = triangle,
      b_shape = b:shape(),
    }, a, b)
  end
  return x
end

---The x for which `a:matmul(x)` is b. Leading dimensions broadcast. A singular a, NaN or infinity is a fault.
---
---Example:
---    print(tide.solve(tide.tensor {{2, 1}, {1, 3}}, tide.tensor {3, 4}))
---@param a tide.Tensor [...,n,n]
---@param b tide.Tensor [...,n,k]; or vectors: [n], or [...,n] with just a's leading dimensions
---@return tide.Tensor
function ops.solve(a, b)
  return (solution("solve", a, b))
end

local triangle_options = check.options "ops.solve_triangular"

---As `solve`, reading only one triangle of a.
---@param a tide.Tensor [...,n,n]
---@param b tide.Tensor [...,n,k], or one vector [n]
---@param options? {upper: boolean?, unitriangular: boolean?} by default the lower one; whether the diagonal counts as 1
---@return tide.Tensor
function ops.solve_triangular(a, b, options)
  options = triangle_options("solve_triangular", options)
  return (solution("solve_triangular", a, b, {upper = options.upper, unitriangular = options.unitriangular}))
end

---@param name string
---@param a tide.Tensor
---@param options? table
---@return tide.Tensor ...
local function factors(name, a, options)
  if autograd.tracks(a) then
    check.fail("%s: a requires a gradient, and this op has none; pass a:detach(), or call it under tide.no_grad", name)
  end
  return kernels[name](a, options)
end

---Q, with orthonormal columns, such that a = Q R for an upper triangular R. It has no gradient.
---
---Example:
---    local q, r = tide.randn {4, 3}:qr {return_r = true}
---@param a tide.Tensor [...,m,n]
---@param options? {return_r: boolean?, mode: "reduced"|"complete"|nil} k is min(m,n), or m if complete
---@return tide.Tensor q [...,m,k]
---@return tide.Tensor? r [...,k,n]
function ops.qr(a, options)
  local q, r = factors("qr", a, options)
  if r then
    return q, r:triu()
  end
  return q
end

---The singular values, largest first; or with `return_vectors`, u, s and vh such that a = u diag(s) vh. It has no
---gradient.
---
---Example:
---    local u, s, vh = tide.randn {4, 3}:svd {return_vectors = true}
---@param a tide.Tensor [...,m,n]
---@param options? {return_vectors: boolean?, full_matrices: boolean?} the second makes u and vh square
---@return tide.Tensor # s [...,k] for k = min(m,n); or with the vectors, u [...,m,k]
---@return tide.Tensor? s
---@return tide.Tensor? vh [...,k,n]
function ops.svd(a, options)
  local values, u, vh = factors("svd", a, options)
  if u then
    return u, values, vh
  end
  return values
end

---The eigenvalues of a symmetric matrix, smallest first. It has no gradient.
---@param a tide.Tensor [...,n,n], of which only the lower triangle is read, or the `upper`
---@param options? {return_vectors: boolean?, upper: boolean?}
---@return tide.Tensor values [...,n]
---@return tide.Tensor? vectors [...,n,n], as columns
function ops.eigh(a, options)
  return factors("eigh", a, options)
end

return {ops = ops}
