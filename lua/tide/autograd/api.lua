-- What users call: backward, grad, hooks, their own differentiable functions, and the gradient checker.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local native = require "tide.native"
local strided = require "tide.autograd.strided"

local is_tensor, kernels = native.is_tensor, native.kernels

---@class tide.Ops
local ops = {}
---@class tide.Functions
local functions = {}

local backward_options = check.options "tide.BackwardOptions"
local grad_options = check.options "functions.grad"
local definition_options = check.options "functions.Function"
local gradcheck_options = check.options "functions.gradcheck"

---@param name string the function
---@param argument string
---@param value any
---@return tide.Tensor[]
local function as_list(name, argument, value)
  check.that(is_tensor(value) or type(value) == "table", name, argument, "a tensor or a list of tensors", value)
  return is_tensor(value) and {value} or value
end

---@class tide.BackwardOptions
---@field retain? boolean keeps the graph for another backward
---@field on_ready? fun(leaf: tide.Tensor) called once for each leaf that x was computed from, such as a parameter, as
---soon as this pass has nothing more to add to its `.grad`. That is still nil if no gradient has ever reached it

---Adds the gradient of x to the `.grad` of each tensor that it was computed from and that requires one.
---@param x tide.Tensor
---@param grad? tide.Tensor x's own gradient; 1 if x has one element
---@param options? tide.BackwardOptions
---@overload fun(x: tide.Tensor, options: table)
function ops.backward(x, grad, options)
  if type(grad) == "table" and options == nil then
    grad, options = nil, grad
  end
  check.tensor("backward", "x", x)
  engine.run("backward", {x}, {grad}, backward_options("backward", options))
end

---Calls `hook` with x's gradient in each backward. If it returns a tensor, that takes the gradient's place.
---@param x tide.Tensor
---@param hook fun(grad: tide.Tensor): tide.Tensor?
---@return fun() remove
function ops.register_hook(x, hook)
  check.tensor("register_hook", "x", x)
  check.that(type(hook) == "function", "register_hook", "hook", "a function", hook)
  local node = autograd.node_of(x) or check.fail("register_hook: x does not require a gradient")
  ---@cast node tide.Node
  local entry = {hook = hook}
  node.hooks = node.hooks or {}
  table.insert(node.hooks, entry)
  return function()
    local others = {}
    for _, other in ipairs(node.hooks or {}) do
      if other ~= entry then
        others[#others + 1] = other
      end
    end
    node.hooks = others[1] and others
  end
end

---@param grad tide.Tensor
---@param seeds tide.Tensor[] the caller's
---@return tide.Tensor # a copy, if a write to it would be refused or would reach a seed
local function writable(grad, seeds)
  local borrowed = false
  for dim, stride in ipairs(grad:strides()) do
    borrowed = borrowed or stride == 0 and grad:size(dim) > 1
  end
  for _, seed in pairs(seeds) do
    borrowed = borrowed or is_tensor(seed) and native.shares_storage(grad, seed)
  end
  return borrowed and native.as_op("clone_gradient", kernels.clone, grad) or grad
end

---The gradients of the outputs' sum, with no `.grad` changed. Each has its input's dtype, and is zero for an input
---that they do not depend on. Results may share memory with each other, but never with `grads`.
---@param outputs tide.Tensor|tide.Tensor[]
---@param inputs tide.Tensor|tide.Tensor[]
---@param options? {grads: (tide.Tensor|tide.Tensor[])?, retain: boolean?} `grads` are the outputs' own gradients
---@return any # a tensor for a tensor, and a list for a list
function functions.grad(outputs, inputs, options)
  options = grad_options("grad", options)
  local list, nodes, wanted, grads = as_list("grad", "inputs", inputs), {}, {}, {}
  for i, input in ipairs(list) do
    check.tensor("grad", "input " .. i, input)
    nodes[i] = autograd.node_of(input) or check.fail("grad: input %d does not require a gradient", i)
    wanted[nodes[i]] = true
  end
  local roots, seeds = as_list("grad", "outputs", outputs), as_list("grad", "grads", options.grads or {})
  engine.run("grad", roots, seeds, options, wanted)
  for i, node in ipairs(nodes) do
    grads[i] = wanted[node] == true and strided.zeros(list[i]:shape(), list[i]) or writable(wanted[node], seeds)
  end
  return is_tensor(inputs) and grads[1] or grads
end

---Calls a function without recording gradients, in this coroutine alone.
---@param fn function
---@param ... any its arguments
---@return any ... its results
function functions.no_grad(fn, ...)
  check.callable("no_grad", "fn", fn)
  return autograd.with_mode(false, fn, ...)
end

---Calls a function with gradients recorded, inside `no_grad` or a backward function.
---@param fn function
---@param ... any its arguments
---@return any ... its results
function functions.with_grad(fn, ...)
  check.callable("with_grad", "fn", fn)
  return autograd.with_mode(true, fn, ...)
end

---@param source table
---@return table # a copy with new handles, so that the engine and the user each have their own
local function with_aliases(source)
  local copy = {}
  for key, value in pairs(source) do
    copy[key] = is_tensor(value) and native.alias(value) or value
  end
  return copy
end

---@param node tide.Node
---@param ... tide.Tensor? the outputs' gradients
---@return tide.Tensor[]
local function custom_backward(node, ...)
  local grads = with_aliases {...}
  for port, like in ipairs(node.output_kinds) do
    if not grads[port] then
      grads[port] = kernels.empty(like.shape, like.dtype, like.device)
      kernels.copy(0, grads[port])
    end
  end
  local results = {node.user_backward(with_aliases(node.saved), unpack(grads))}
  for input, like in pairs(node.input_kinds) do
    local grad = results[input]
    local expected = check.shape_text(like.shape)
    local fits = is_tensor(grad) and check.shape_text(grad:shape()) == expected and grad:device() == like.device
    check.that(grad == nil or fits, node.name .. " backward", "result " .. input,
      ("nil or a tensor of shape %s on %s"):format(expected, like.device), grad)
  end
  return with_aliases(results)
end

---@param values any[]
---@return table<integer, {shape: integer[], dtype: tide.Dtype, device: tide.Device}>
local function kinds_of(values)
  local kinds = {}
  for i, value in pairs(values) do
    kinds[i] = is_tensor(value) and {shape = value:shape(), dtype = value:dtype(), device = value:device()} or nil
  end
  return kinds
end

---Makes a differentiable function from its two directions. `forward(saved, ...)` returns tensors, and puts what
---backward needs into the table `saved`. `backward(saved, ...)` gets their gradients, and returns one for each input.
---@param definition {name: string?, forward: function, backward: function}
---@return function
function functions.Function(definition)
  definition = definition_options("Function", definition)
  local name, forward, backward = definition.name or "a user's function", definition.forward, definition.backward
  check.that(forward, "Function", "forward", "a function", forward)
  check.that(backward, "Function", "backward", "a function", backward)
  return function(...)
    local inputs, count, saved, tracked = {...}, select("#", ...), {}, false
    local outputs = {autograd.with_mode(false, forward, saved, ...)}
    for i = 1, math.max(table.maxn(outputs), 1) do
      check.tensor(name .. " forward", "result " .. i, outputs[i])
      outputs[i] = native.alias(outputs[i]) -- it may be an input, whose history must stay
    end
    for i = 1, count do
      tracked = tracked or autograd.tracks(inputs[i])
    end
    if tracked then
      autograd.record_many(outputs, {name = name, backward = custom_backward, returns_list = true, saved = saved,
        user_backward = backward, input_kinds = kinds_of(inputs), output_kinds = kinds_of(outputs)}, inputs, count)
    end
    return unpack(outputs)
  end
end

---A number that depends on every element of the outputs, with fixed and uneven weights.
---@param ... any
---@return tide.Tensor?
local function weighted_sum(...)
  local total
  for i, output in ipairs {...} do
    if is_tensor(output) and dtypes.accumulator[output:dtype()] then
      local weights = kernels.empty(output:shape(), "f64", output:device())
      kernels.ramp(i + 0.5, 1.7, weights)
      total = (output * (weights:sin() + 1.5)):sum() + (total or 0)
    end
  end
  return total or check.fail("gradcheck: fn must return a floating-point tensor")
end

---Compares fn's gradients with central differences, on f64 copies of the floating-point inputs.
---@param fn function
---@param inputs tide.Tensor|any[] fn's arguments
---@param options? {eps: number?, atol: number?, rtol: number?} by default 1e-6, 1e-6 and 1e-4
---@return boolean ok
---@return string? # the first disagreement
function functions.gradcheck(fn, inputs, options)
  check.callable("gradcheck", "fn", fn)
  options = gradcheck_options("gradcheck", options)
  local eps, atol, rtol = options.eps or 1e-6, options.atol or 1e-6, options.rtol or 1e-4
  local arguments, checked, positions = {unpack(as_list("gradcheck", "inputs", inputs))}, {}, {}
  for i, input in ipairs(arguments) do
    if is_tensor(input) and dtypes.accumulator[input:dtype()] then
      arguments[i] = kernels.clone(input, "f64")
      autograd.set_requires_grad(arguments[i], true)
      checked[#checked + 1], positions[#checked + 1] = arguments[i], i
    end
  end
  check.that(checked[1], "gradcheck", "inputs", "a list with a floating-point tensor", inputs)
  local function evaluate()
    return weighted_sum(fn(unpack(arguments)))
  end
  for i, grad in ipairs(functions.grad(autograd.with_mode(true, evaluate), checked)) do
    local flat = kernels.reshape(checked[i], {grad:numel()})
    for element, analytic in ipairs(kernels.reshape(grad, {grad:numel()}):totable()) do
      local cell, values = kernels.select(flat, 1, element), {}
      local original = cell:item()
      for side, offset in ipairs {eps, -eps} do
        kernels.copy(original + offset, cell)
        values[side] = autograd.with_mode(false, evaluate):item()
      end
      kernels.copy(original, cell)
      local numeric = (values[1] - values[2]) / (2 * eps)
      local agrees = math.abs(analytic - numeric) <= atol + rtol * math.abs(numeric)
      if not agrees then
        local message = "input %d, element %d: backward gives %g, differences give %g"
        return false, message:format(positions[i], element, analytic, numeric)
      end
    end
  end
  return true
end

return {ops = ops, functions = functions}
