-- The experts' two layers, on rows that are sorted by expert. On Hopper, the activation is the epilogue of the first
-- product, and its gradient that of the second's gradient. Elsewhere it is a fused function between the products.
local Program = require "tide.fuse.program"
local autograd = require "tide.autograd"
local check = require "tide.check"
local engine = require "tide.autograd.engine"
local fuse = require "tide.fuse"
local grouped = require "tide.experts.grouped"
local native = require "tide.native"
local trace = require "tide.trace"
local util = require "tide.util"

local kernels, release, transpose = native.kernels, native.release, native.kernels.transpose

---The router's weight scales the hidden layer, so its gradient needs nothing of the down projection's output.
---@param activation function
---@param gate tide.Tensor
---@param up tide.Tensor
---@param share tide.Tensor
---@return tide.Tensor
local function weighted(activation, gate, up, share)
  local value = activation(gate, up)
  check.that(trace.is_value(value), "experts", "the activation's result", "computed from gate and up", value)
  return (value * share):to(gate:dtype())
end
local fused_weighted = fuse(weighted)

---One call's `weighted`, as a graph.
---@class tide.Activation
---@field root tide.TraceNode
---@field leaves tide.TraceNode[] the gate, the up projection and the share
---@field numbers number[]

---@type number[]
local numbers
local graph
graph = trace.graph("experts", {
  has_rows = true,
  tensor = function(x) return graph:node("captured", true, native.dtype(x), trace.TENSOR) end,
  number = function(value, dtype)
    numbers[#numbers + 1] = value
    return graph:node("number", #numbers, dtype, trace.NUMBER)
  end,
})

---@param name string
---@param dtype tide.Dtype
---@return tide.TraceNode
local function leaf(name, dtype)
  return graph:node("tensor", name, dtype, trace.TENSOR)
end

---@param activation function
---@param dtype tide.Dtype
---@return tide.Activation? # nil if it needs more than one element of each side and numbers
local function traced(activation, dtype)
  local gate, up, share = leaf("gate", dtype), leaf("up", dtype), leaf("share", "f32")
  numbers = {}
  local root = trace.run(graph, weighted, activation, trace.value(gate), trace.value(up), trace.value(share))[1]
  local fits = true
  for _, node in ipairs(trace.sorted {root}) do
    fits = fits and node.op ~= "captured" and not trace.is_reduction(node)
  end
  return fits and {root = root, leaves = {gate, up, share}, numbers = numbers} or nil
end

---@param activation tide.Activation
---@param key string which of its epilogues this is
---@param build fun(): tide.TraceNode[], tide.TraceNode[] gives the outputs, and the products followed by the inputs
---@param options table the others of `kernels.product`
---@return table # with the body and its numbers
local function with_epilogue(activation, key, build, options)
  local root, kinds = activation.root, {}
  root.epilogues = root.epilogues or {}
  if not root.epilogues[key] then
    local roots, leaves = build()
    root.epilogues[key] = {program = Program.new(roots), leaves = leaves}
  end
  local program = root.epilogues[key].program
  for k in ipairs(program.roots) do
    kinds[k] = root.dtype
  end
  options.body, options.numbers = program:inlined(root.epilogues[key].leaves, kinds, activation.numbers)
  return options
end

---@param x tide.Tensor
---@param dim integer
---@return tide.Tensor gate
---@return tide.Tensor up
local function halves(x, dim)
  local size = x:size(dim) / 2
  return kernels.narrow(x, dim, 1, size), kernels.narrow(x, dim, size + 1, size)
end

---@param list tide.Tensor[] that would otherwise keep large activations until the next collection
local function release_all(list)
  for _, x in pairs(list) do
    release(x)
  end
end

---@param weights tide.Tensor[] [E,K,N]
---@param options table as for `kernels.product`
---@return boolean # whether the matrix kernel takes each
local function suit_matrix_kernel(weights, options)
  for _, weight in ipairs(weights) do
    if not pcall(kernels.check_product, nil, weight, nil, options) then
      return false
    end
  end
  return true
end

---@param x tide.Tensor [T,C]
---@param tokens tide.Tensor
---@param weight tide.Tensor [E,C,columns], of the product that reads them
---@param offsets tide.Tensor
---@return tide.Tensor rows a handle of the caller's own
---@return tide.Tensor? picks of those rows
local function token_rows(x, tokens, weight, offsets)
  if not grouped.gathers(weight:size(3)) then
    return kernels.index_select(x, 1, tokens), nil
  end
  local fits = pcall(kernels.check_product, x, weight, nil, {offsets = offsets, a_rows = tokens})
  return fits and native.alias(x) or kernels.clone(x), tokens
end

---@param x tide.Tensor
---@param gate_up tide.Tensor
---@param bias? tide.Tensor
---@param shares tide.Tensor
---@param groups tide.Groups
---@param activation tide.Activation
---@param keeps boolean
---@return tide.Tensor hidden
---@return tide.Tensor? both the gate and the up projection, if it keeps them
local function gated_product(x, gate_up, bias, shares, groups, activation, keeps)
  local count, size, dtype = #shares, gate_up:size(2) / 2, x:dtype()
  local hidden = kernels.empty({count, size}, dtype, "cuda")
  local both = keeps and kernels.empty({count, 2 * size}, dtype, "cuda") or nil
  local inputs, outputs = {shares}, both and {hidden, halves(both, 2)} or {hidden}
  if bias then
    inputs[2], inputs[3] = halves(kernels.reshape(kernels.clone(bias, dtype), {#bias, 1, 2 * size}), 3)
  end
  local rows, picks = token_rows(x, groups.tokens, transpose(gate_up), groups.offsets)
  local gate_weight, up_weight = halves(transpose(gate_up), 3)
  local key = (bias and "biased " or "") .. (keeps and "kept" or "forward")
  kernels.product(rows, gate_weight, outputs, with_epilogue(activation, key, function()
    local gate, up, share = unpack(activation.leaves)
    local roots = keeps and {activation.root, gate, up} or {activation.root}
    if not bias then
      return roots, activation.leaves
    end
    local biases = {[gate] = leaf("gate bias", dtype), [up] = leaf("up bias", dtype)}
    return trace.rewritten(roots, function(node) return biases[node] and graph:apply("add", node, biases[node]) end),
      {gate, up, share, biases[gate], biases[up]}
  end, {inputs = inputs, b2 = up_weight, offsets = groups.offsets, a_rows = picks}))
  release_all {rows, outputs[2], outputs[3]}
  return hidden, both
end

---The epilogue also makes the hidden layer again, so forward need not keep it.
---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor both
---@return tide.Tensor shares
---@return tide.Tensor? down
local function down_backward(node, grad)
  local saved, activation, dtype = node.saved --[[@as table]], node.activation, grad:dtype()
  local count, size = #saved.shares, saved.down:size(3)
  local both_grad = kernels.empty({count, 2 * size}, dtype, "cuda")
  local shares_grad = kernels.empty({count, 1}, "f32", "cuda")
  local inputs, outputs = {saved.shares, halves(saved.both, 2)}, {shares_grad, halves(both_grad, 2)}
  local hidden = engine.needs(node, 3) and kernels.empty({count, size}, dtype, "cuda") or nil
  local rows, picks = token_rows(grad, saved.tokens, saved.down, saved.offsets)
  outputs[4] = hidden
  kernels.product(rows, saved.down, outputs, with_epilogue(activation, hidden and "backward" or "frozen", function()
    local gate, up, share = unpack(activation.leaves)
    local seed, zero = leaf("grad", dtype), graph:constant(0, "f32")
    local of = graph:gradients({activation.root}, {seed})
    return {of[share] or zero, of[gate] or zero, of[up] or zero, hidden and activation.root}, {seed, share, gate, up}
  end, {inputs = inputs, offsets = saved.offsets, a_rows = picks}))
  local down_grad = hidden and grouped.weight_gradient(node, 3, rows, hidden, {left_picks = picks})
  release_all {rows, inputs[2], inputs[3], outputs[2], outputs[3], hidden}
  return both_grad, shares_grad, down_grad
end

---@param x tide.Tensor [T,C]
---@param gate_up tide.Tensor
---@param bias? tide.Tensor of gate_up
---@param down tide.Tensor
---@param shares tide.Tensor [T*top,1]: each row's weight
---@param groups tide.Groups
---@param activation function
---@return tide.Tensor # [T,C]
return function(x, gate_up, bias, down, shares, groups, activation)
  local as_graph = x:device() == "cuda" and groups.places:numel() > 0
    and suit_matrix_kernel({transpose(gate_up), down, transpose(down)}, {offsets = groups.offsets})
    and traced(activation, x:dtype())
  local text = as_graph and as_graph.numbers[1] and Program.new {as_graph.root}:numbers_text(as_graph.numbers)
  if not as_graph or text and not suit_matrix_kernel({down}, {offsets = groups.offsets, numbers = text}) then
    local both, size = grouped.product(x, gate_up, bias, groups, true), down:size(3)
    local gate, up = both:narrow(2, 1, size), both:narrow(2, size + 1, size)
    local hidden = fused_weighted(activation, gate, up, shares)
    local expected = check.shape_text(gate:shape())
    check.that(native.same_shape(hidden, gate), "experts", "the activation's result", expected, hidden)
    local y = grouped.product(hidden, down, nil, groups, false)
    release_all {gate, up, both, hidden}
    return y
  end
  local tracked = autograd.tracks(x, gate_up, bias) or autograd.tracks(shares, down)
  local hidden, both = gated_product(x, gate_up, bias, shares, groups, as_graph, tracked)
  local y = grouped.multiply(hidden, down, nil, groups, false)
  if both then
    local saved = util.merged(groups, {both = both, shares = shares, down = down})
    grouped.record(both, x, gate_up, bias, groups, true)
    autograd.record(y, {name = "experts", backward = down_backward, saved = saved, activation = as_graph}, both, shares,
      down)
  end
  release_all {hidden, both}
  return y
end
