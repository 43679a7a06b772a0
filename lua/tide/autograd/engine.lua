-- Walks a recorded graph backward, newest node first, with no recursion. Gradients in flight are handles that only this
-- module has, so it releases each as soon as it is used instead of waiting for the collector.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local strided = require "tide.autograd.strided"
local util = require "tide.util"
local watch = require "tide.watch"

local kernels, alias, release, is_tensor = native.kernels, native.alias, native.release, native.is_tensor

local engine = {}

---@class tide.Pass
---@field pending table<tide.Node, any> gradients that have arrived; a list by port for a node with several outputs
---@field slices table<tide.Node, tide.SliceGradient[]>
---@field retain? boolean
---@field on_ready? fun(leaf: tide.Tensor)
---@field wanted? table<tide.Node, tide.Tensor|true> for tide.grad, which leaves `.grad` alone
---@field useful? table<tide.Node, boolean> the nodes that lead to a wanted one
---@field node? tide.Node the one being visited

---@type tide.Pass
local running

---@return tide.Node? # the node whose gradient is being worked on
function engine.visiting()
  return running and running.node
end

---For a backward function: whether an input's gradient is of any use.
---@param node tide.Node
---@param input integer
---@return boolean
function engine.needs(node, input)
  return node[input] and (not running.useful or running.useful[node[input]]) or false
end

---@param node tide.Node
---@return boolean # whether gradients go straight into its `.grad`
local function sums_in_place(node)
  return node.leaf ~= nil and not node.hooks and not running.wanted
end

---For a backward function whose kernel adds to a buffer: an input's `.grad` itself where that can be, or else zeros.
---@param node tide.Node
---@param input integer
---@param shape integer[]
---@param dtype tide.Dtype of the zeros
---@param device tide.Device
---@return tide.Tensor? buffer nil if the gradient is not needed
---@return tide.Tensor? result what the backward function must return for this input
function engine.accumulator(node, input, shape, dtype, device)
  if not engine.needs(node, input) then
    return nil, nil
  end
  local target = node[input]
  local direct = sums_in_place(target) and dtypes.accumulator[target.dtype] == dtype
  if direct and watch.read(target, "grad") then
    watch.mark(target.grad, false) -- it has a gradient, even if the kernel finds nothing to add
    return target.grad, nil
  end
  local zeros = kernels.empty(shape, dtype, device)
  kernels.copy(0, zeros)
  if direct then
    return watch.write(target, "grad", zeros), nil
  end
  return zeros, zeros
end

---@param total tide.Tensor? the engine's own
---@param grad tide.Tensor the engine's own
---@return tide.Tensor
local function merged(total, grad)
  if not total then
    return grad
  end
  if native.owns_storage(total) then
    kernels.add(total, grad, total)
    release(grad)
    return total
  end
  local sum = kernels.add(total, grad)
  release(grad)
  release(total)
  return sum
end

---@param grad tide.Tensor the engine's own
---@param dtype tide.Dtype
---@param private? boolean it must also be contiguous, and share its memory with nothing
---@return tide.Tensor
local function converted(grad, dtype, private)
  if grad:dtype() == dtype and (not private or native.owns_storage(grad)) then
    return grad
  end
  local copy = kernels.clone(grad, dtype)
  release(grad)
  return copy
end

---@param node tide.Node
---@return tide.Dtype # of its gradient, which is kept wide on its way to a `.grad`
local function gradient_dtype(node)
  local dtype = assert(node.dtype)
  return node.leaf and not running.wanted and dtypes.accumulator[dtype] or dtype
end
engine.gradient_dtype = gradient_dtype

---@param leaf tide.Node
---@param grad tide.Tensor the engine's own
local function add_to_leaf(leaf, grad)
  if native.inside_capture() and not watch.read(leaf, "grad") then -- so that all calls are planned alike
    local zeros = watch.write(leaf, "grad", kernels.empty(grad:shape(), dtypes.accumulator[leaf.dtype], grad:device()))
    kernels.copy(0, zeros)
  end
  if watch.read(leaf, "grad") then
    kernels.add(leaf.grad, grad, leaf.grad)
    release(grad)
  else
    watch.write(leaf, "grad", converted(grad, dtypes.accumulator[leaf.dtype], true))
  end
end

---@param node tide.Node
---@param grad tide.Tensor the engine's own
local function deliver(node, grad)
  if sums_in_place(node) then
    add_to_leaf(node, grad)
  else
    running.pending[node] = merged(running.pending[node], converted(grad, gradient_dtype(node)))
  end
end

---@param node tide.Node
---@return tide.Tensor? # its whole gradient, after its hooks
local function take_gradient(node)
  local grad, parts = running.pending[node], running.slices[node]
  running.pending[node], running.slices[node] = nil, nil
  if parts and grad and native.owns_storage(grad) then
    strided.add_slices(grad, parts)
  elseif parts then
    grad = merged(grad, converted(strided.join_slices(parts), gradient_dtype(node)))
  end
  for _, part in ipairs(parts or native.no_record) do
    release(part.grad)
  end
  for _, entry in ipairs(grad and node.hooks or native.no_record) do
    grad = converted(grad, gradient_dtype(node), true) -- the hook may change it in place
    local changed = entry.hook(alias(grad))
    if changed ~= nil then
      local fits = is_tensor(changed) and native.same_shape(changed, grad) and changed:device() == grad:device()
      check.that(fits, "backward", "a hook's result", "nil or " .. native.describe(grad) .. " on its device", changed)
      grad = converted(alias(changed), gradient_dtype(node))
    end
  end
  return grad
end

---@param node tide.Node
local function check_saved(node)
  if node.spent then
    check.fail("backward: an earlier backward released what %s saved; give that one {retain = true}", node.name)
  end
  for _, value in next, node.saved or native.no_record do
    if is_tensor(value) and native.changed(value) then
      check.fail("backward: %s saved %s, which has since been changed in place", node.name, native.describe(value))
    end
  end
end

---@param values table
---@return boolean # whether any was a tensor
local function release_all(values)
  local any = false
  for _, value in next, values do
    any = any or is_tensor(value)
    release(value)
  end
  return any
end

---@param node tide.Node
---@param grads tide.Tensor[] of its outputs
local function run_backward(node, grads)
  if node.run then
    node.run:restore(node)
  end
  check_saved(node)
  local results, kept = {node.backward(node, unpack(grads, 1, node.outputs or 1))}, {}
  results = node.returns_list and results[1] or results
  -- A result may be one of `grads`, or stand twice, so each input gets a handle of its own.
  for input = 1, #node do
    kept[input] = results[input] and engine.needs(node, input) and alias(results[input])
  end
  release_all(results)
  release_all(grads)
  node.spent = node.saved and not running.retain and release_all(node.saved)
  for input = 1, #node do
    if kept[input] then
      deliver(node[input], kept[input])
    end
  end
end

---@param node tide.Node
---@param part tide.SliceGradient
local function add_part(node, part)
  running.slices[node] = running.slices[node] or {}
  table.insert(running.slices[node], part)
end

---A slice of everything, such as the first in `x[{{}, i}]`, hands on its own slices' gradients instead of joining them.
---@param node tide.Node
local function pass_on_parts(node)
  local slice, is_watched = node.slice, node.hooks or running.wanted and running.wanted[node]
  if slice and slice.dim and slice.count == slice.shape[slice.dim] and not is_watched then
    for _, part in ipairs(running.slices[node]) do
      add_part(node[1], part)
    end
    running.slices[node] = nil
  end
end

---@param node tide.Node
local function visit(node)
  local pass = running
  if node.outputs then
    local grads = pass.pending[node]
    pass.pending[node] = nil
    if grads then
      run_backward(node, grads)
    end
    return
  elseif pass.slices[node] then
    pass_on_parts(node)
  end
  local grad = take_gradient(node)
  if not grad then
    return
  elseif pass.wanted and pass.wanted[node] then
    pass.wanted[node] = alias(grad)
  end
  local leads_on = false
  for input = 1, #node do
    leads_on = leads_on or engine.needs(node, input)
  end
  if node.leaf and not pass.wanted then
    add_to_leaf(node, grad)
  elseif not leads_on then
    release(grad)
  elseif node.port then
    pass.pending[node[1]] = pass.pending[node[1]] or {}
    pass.pending[node[1]][node.port] = grad
  elseif node.slice then
    add_part(node[1], {slice = node.slice, grad = grad})
  else
    run_backward(node, {grad})
  end
end

---@param roots tide.Node[]
---@return tide.Node[] # all that they reach, oldest first
local function reachable(roots)
  local nodes, seen = {}, {}
  ---@param node tide.Node|false
  local function add(node)
    if node and not seen[node] then
      seen[node], nodes[#nodes + 1] = true, node
    end
  end
  for _, root in ipairs(roots) do
    add(root)
  end
  local at = 1
  while nodes[at] do
    for input = 1, #nodes[at] do
      add(nodes[at][input])
    end
    at = at + 1
  end
  table.sort(nodes, function(a, b)
    return a.order < b.order
  end)
  return nodes
end

---@param nodes tide.Node[] oldest first
---@return tide.Node[] # with each leaf just before the oldest node that uses it, so that it is visited right after
local function with_leaves_early(nodes)
  local list, placed = {}, {}
  for _, node in ipairs(nodes) do
    for input = 1, #node do
      local leaf = node[input]
      if leaf and leaf.leaf and not placed[leaf] then
        placed[leaf], list[#list + 1] = true, leaf
      end
    end
    list[#list + 1] = not node.leaf and node or nil
  end
  return list[1] and list or nodes
end

---@param output tide.Tensor
---@return tide.Tensor[] # the leaves that it was computed from, in the order in which `on_ready` gets them
function engine.leaves_of(output)
  local nodes, leaves = with_leaves_early(reachable {autograd.node_of(output)}), {}
  for i = #nodes, 1, -1 do
    leaves[#leaves + 1] = nodes[i].leaf and nodes[i].leaf.tensor
  end
  return leaves
end

---@param roots tide.Node[]
---@param seeds tide.Tensor[]
local function walk(roots, seeds)
  local nodes, useful = reachable(roots), running.useful
  for _, node in ipairs(nodes) do
    local leads_on = true
    if useful then
      leads_on = false
      for input = 1, #node do
        leads_on = leads_on or useful[node[input]]
      end
      useful[node] = leads_on or running.wanted[node] ~= nil
    end
    if leads_on then
      check_saved(node) -- before any gradient has changed
    end
  end
  for i, root in ipairs(roots) do
    running.node = root
    deliver(root, alias(seeds[i]))
  end
  local on_ready = running.on_ready
  nodes = on_ready and with_leaves_early(nodes) or nodes
  for i = #nodes, 1, -1 do
    running.node = nodes[i]
    visit(nodes[i])
    running.node = nil
    if on_ready and nodes[i].leaf then
      on_ready(nodes[i].leaf.tensor)
    end
  end
end

---@param name string the function
---@param output tide.Tensor
---@param grad? tide.Tensor
---@return tide.Tensor
local function seed_for(name, output, grad)
  if grad == nil then
    if output:numel() ~= 1 then
      check.fail("%s: the output is %s, not one number; reduce it, or give its gradient", name, native.describe(output))
    end
    grad = kernels.empty(output:shape(), output:dtype(), output:device())
    kernels.copy(1, grad)
  elseif not (is_tensor(grad) and native.same_shape(grad, output) and grad:device() == output:device()) then
    local expected = ("a tensor of shape %s on %s"):format(check.shape_text(output:shape()), output:device())
    check.that(false, name, "grad", expected, grad)
  end
  return grad
end

---@param name string the function
---@param outputs tide.Tensor[]
---@param grads tide.Tensor[] nil for an output of one element stands for 1
---@param options {retain: boolean?, on_ready: fun(leaf: tide.Tensor)?} `on_ready` needs a single output
---@param wanted? table<tide.Node, tide.Tensor|true> gets these nodes' gradients, and then no `.grad` changes
function engine.run(name, outputs, grads, options, wanted)
  local roots, seeds = {}, {}
  for i, output in ipairs(outputs) do
    check.tensor(name, "the output", output)
    roots[i] = autograd.node_of(output)
    if not roots[i] then
      check.fail("%s: the output depends on no tensor that requires a gradient, or was made under no_grad or capture",
        name)
    end
    seeds[i] = seed_for(name, output, grads[i])
  end
  local outer = running
  running = {
    pending = {}, slices = {}, retain = options.retain, on_ready = options.on_ready, wanted = wanted,
    useful = wanted and {},
  }
  util.finally(function() running = outer end, pcall(autograd.with_mode, false, walk, roots, seeds))
end

return engine
