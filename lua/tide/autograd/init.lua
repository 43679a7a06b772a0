-- Records how tensors were made. A tensor's record is its userdata's environment, so one collection frees a whole
-- graph. Nodes point to nodes, and hold only the tensors that their backward needs.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local strided = require "tide.autograd.strided"
local watch = require "tide.watch"

local getfenv, setfenv, no_record, is_tensor = debug.getfenv, debug.setfenv, native.no_record, native.is_tensor

---Its array part holds the node of each input, or false.
---@class tide.Node
---@field backward? fun(node: any, ...: tide.Tensor?): ...: tide.Tensor? from the outputs' gradients to the inputs'
---@field name? string the op, for errors
---@field saved? table what backward needs; the tensors in it are guarded against change, and released after use
---@field order? integer later nodes have higher numbers
---@field dtype? tide.Dtype of its output
---@field leaf? {tensor: tide.Tensor, shape: integer[], device: tide.Device}
---@field grad? tide.Tensor a leaf's sum of gradients
---@field hooks? {hook: function}[]
---@field outputs? integer their number, if more than one; each then has a node of its own with a `port`
---@field port? integer
---@field returns_list? boolean its backward returns the gradients in one list
---@field slice? tide.Slice where its output lies in its input
---@field spent? boolean its saved tensors have been released
---@field run? tide.Run the call of tide.recompute that can restore `saved`, which has been dropped
---@field [any] any

---@class tide.Record
---@field node? tide.Node
---@field base? tide.Tensor what a view is a view of
---@field base_node? tide.Node the base's node when `node` was made
---@field parameter? {f32: boolean?}

local autograd = {}

---@type tide.Run? the innermost function that tide.recompute is running
autograd.run = nil

local MAIN = {}
local disabled = setmetatable({}, {__mode = "k"}) -- by coroutine
local nodes_made = 0

---@return boolean # whether this coroutine records gradients
function autograd.enabled()
  return not disabled[coroutine.running() or MAIN]
end

---@param thread any
---@param before boolean?
---@param ok boolean
---@param ... any
---@return any ...
local function restore_mode(thread, before, ok, ...)
  disabled[thread] = before
  if not ok then
    error((...), 0)
  end
  return ...
end

---@param enabled boolean
---@param fn function
---@param ... any
---@return any ... fn's results
function autograd.with_mode(enabled, fn, ...)
  local thread = coroutine.running() or MAIN
  local before = disabled[thread]
  disabled[thread] = not enabled or nil
  return restore_mode(thread, before, pcall(fn, ...))
end

---@param x tide.Tensor
---@return tide.Record # for reading only: tensors with no record share one
function autograd.peek(x)
  return getfenv(x)
end

---@param x tide.Tensor
---@return tide.Record
function autograd.record_of(x)
  if getfenv(x) == no_record then
    setfenv(x, {})
  end
  return getfenv(x)
end

---@param node tide.Node
---@param dtype? tide.Dtype
---@return tide.Node node
local function number(node, dtype)
  nodes_made = nodes_made + 1
  node.order, node.dtype = nodes_made, dtype
  return node
end

---@param x any
---@return tide.Node? # nil for what is not a tensor, or needs no gradient
function autograd.node_of(x)
  if type(x) ~= "userdata" then
    return nil
  end
  local record = getfenv(x)
  if record == no_record or not is_tensor(x) then
    return nil
  end
  local base = record.base
  local base_node = base and getfenv(base).node
  if base_node ~= record.base_node then -- the base has been written to, so the view's history starts anew from it
    record.base_node = base_node
    record.node = base_node and number(strided.view_node(base_node, base, x), x:dtype())
  end
  return record.node
end

local node_of = autograd.node_of

---Whether an op on these values must be recorded.
---@param a any
---@param b? any
---@param c? any
---@param d? any
---@return boolean
function autograd.tracks(a, b, c, d)
  return (node_of(a) or node_of(b) or node_of(c) or node_of(d)) ~= nil and autograd.enabled()
end

---@param node tide.Node
---@param inputs any[]
---@param count integer
local function link(node, inputs, count)
  for i = 1, count do
    node[i] = node_of(inputs[i]) or false
  end
  if autograd.run then
    autograd.run:note(node, inputs, count)
  end
  for key, value in next, node.saved or no_record do
    if is_tensor(value) then
      node.saved[key] = native.alias(value)
    end
  end
end

---Makes `node` the origin of `output`. Nothing is recorded for an output that is not floating point.
---@param output tide.Tensor
---@param node tide.Node
---@param ... any the inputs, in the order of backward's results
---@return tide.Tensor output
function autograd.record(output, node, ...)
  local dtype = output:dtype()
  if dtypes.accumulator[dtype] then
    link(node, {...}, select("#", ...))
    autograd.record_of(output).node = number(node, dtype)
  end
  return output
end

---As `record`, for an op with several outputs, or too many inputs to unpack. Backward gets nil for an unused output.
---@param outputs tide.Tensor[]
---@param node tide.Node
---@param inputs any[]
---@param count integer of the inputs
function autograd.record_many(outputs, node, inputs, count)
  link(node, inputs, count)
  number(node).outputs = #outputs
  for port, output in ipairs(outputs) do
    if dtypes.accumulator[output:dtype()] then
      autograd.record_of(output).node = number({node, port = port}, output:dtype())
    end
  end
end

---@param node tide.Node
---@return table # the options that were saved beside its inputs
function autograd.options_of(node)
  local options = {}
  for name, value in pairs(node.saved) do
    options[name] = type(name) == "string" and value or nil
  end
  return options
end

---Notes that `view` shares x's elements, so that a write through either reaches the history of both.
---@param view tide.Tensor
---@param x tide.Tensor
---@return tide.Tensor view
function autograd.mark_view(view, x)
  local base = getfenv(x).base or x
  setfenv(view, {base = base, base_node = getfenv(base).node})
  return view
end

---@param x tide.Tensor
---@param wanted boolean
function autograd.set_requires_grad(x, wanted)
  check.that(type(wanted) == "boolean", "requires_grad", "the value", "true or false", wanted)
  local node = node_of(x)
  if wanted == (node ~= nil) then
    return
  elseif node and not node.leaf then
    check.fail("requires_grad: this tensor was computed from others that require a gradient; use :detach()")
  elseif not dtypes.accumulator[x:dtype()] then
    check.fail("requires_grad: only floating-point tensors have gradients, and this one is %s", x:dtype())
  end
  local record = autograd.record_of(x)
  record.base, record.base_node = nil, nil
  record.node = wanted and number({leaf = {tensor = x, shape = x:shape(), device = x:device()}}, x:dtype()) or nil
  if record.parameter then
    watch.change_world()
  end
end

---Zeros gradients in place, as graphs hold their memory. Each counts as absent until something is written to it.
---@param leaves tide.Tensor[]
function autograd.zero_grad(leaves)
  local grads = {}
  for _, leaf in ipairs(leaves) do
    grads[#grads + 1] = leaf.grad
  end
  native.kernels.zero_grad(grads)
  for _, grad in ipairs(grads) do
    watch.mark(grad, true)
  end
end

---@param leaf tide.Tensor
---@return tide.Tensor? # its `.grad`, unless it has had no gradient since `zero_grad`
function autograd.gradient(leaf)
  local grad = leaf.grad
  return grad and not watch.is_marked(grad) and grad or nil
end

---Makes a tensor that nothing was computed from take on other memory, with its gradient following.
---@param x tide.Tensor
---@param replacement tide.Tensor of the same shape
function autograd.move_leaf(x, replacement)
  native.rebind(x, replacement)
  watch.change_world()
  local node = node_of(x)
  if node and node.leaf then
    node.dtype, node.leaf.device = x:dtype(), x:device()
    if node.grad then
      local absent = watch.is_marked(node.grad)
      node.grad = native.kernels.clone(node.grad, dtypes.accumulator[x:dtype()], x:device())
      watch.mark(node.grad, absent)
    end
  end
end

---Sums a gradient over the dimensions that broadcasting added to or stretched in `shape`.
---@param grad tide.Tensor
---@param shape? integer[] nil if it is the gradient's own
---@return tide.Tensor
function autograd.sum_to(grad, shape)
  return shape and strided.sum_to(grad, shape) or grad
end

---@param x tide.Tensor|number
---@param result tide.Tensor
---@return integer[]? # x's shape for `sum_to`, if x is a tensor that was broadcast to the result's
function autograd.shape_if_broadcast(x, result)
  return type(x) == "userdata" and not native.same_shape(x, result) and native.shape(x) or nil
end

return autograd
