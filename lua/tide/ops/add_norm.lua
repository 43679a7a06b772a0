-- Dropout, a residual sum and LayerNorm or RMSNorm, as one op.
local autograd = require "tide.autograd"
local check = require "tide.check"
local engine = require "tide.autograd.engine"
local generator = require "tide.generator"
local native = require "tide.native"

local kernels = native.kernels

---@class tide.Ops
local ops = {}

---@class tide.NormOptions
---@field kind? "layer"|"rms" by default "layer"
---@field eps? number by default 1e-5
---@field dropout? number a probability, applied to each input but the residual
---@field residual? tide.Tensor of the sum's shape, and any floating-point dtype
---@field residual_dtype? tide.Dtype of the sum; by default the residual's, or else x's
---@field return_sum? boolean also return the sum
---@field return_mask? boolean also return, in each input's shape, true where dropout kept it
---@field generator? tide.Generator for dropout

---@class tide.AddNormOptions: tide.NormOptions
---@field bias? tide.Tensor [width], of any floating-point dtype
---@field row_scale? tide.Tensor|number broadcast to x's shape without its width, such as [B,1] for stochastic
---  depth; it gets no gradient
---@field column_scale? tide.Tensor [width], as in LayerScale; backward then keeps x
---@field input_rows? tide.Tensor integers: for each row of the sum, its row in x, or -1 to add nothing. The sum
---  takes this tensor's shape, followed by the width
---@field output_rows? tide.Tensor integers: for each row of the sum, its row in y, or -1 for none
---@field output_count? integer makes y [output_count,width]; `output_rows` needs it

---@class tide.ParallelAddNormOptions: tide.NormOptions
---@field bias1? tide.Tensor [width]
---@field bias2? tide.Tensor [width]

local NO_OPTIONS = {}
-- Both ops number their inputs alike: x, weight, bias, residual, column_scale, x2, weight2 and bias2. Backward adds the
-- gradients of these to a buffer, which it takes as an option.
local COLUMN_GRADS = {[2] = "weight_grad", [3] = "bias_grad", [5] = "column_scale_grad", [7] = "weight2_grad",
  [8] = "bias2_grad"}

---@param x tide.Tensor
---@param shape integer[]
---@param probability? number
---@param key? tide.Tensor
---@return tide.Tensor # true where dropout keeps an element, on x's device
local function dropout_mask(x, shape, probability, key)
  local ones = kernels.expand(native.from_table(1, "f32", x:device()), shape)
  return kernels.dropout(ones, probability or 0, key):ne(0)
end

---@param node tide.Node
---@param grad? tide.Tensor of y
---@param grad2? tide.Tensor of y2
---@param grad_sum? tide.Tensor
---@return tide.Tensor? ... those of the inputs
local function backward(node, grad, grad2, grad_sum)
  local saved, grads = assert(node.saved), {}
  local sum, device = saved.sum, saved.sum:device()
  if not saved.weight2 then -- there is no y2, so the second output is the sum
    grad2, grad_sum = nil, grad2
  end
  local zeros = (not grad or saved.weight2 and not grad2) -- for a y that was not used
    and kernels.expand(native.from_table(0, node.x_dtype, device), node.y_shape or sum:shape())
  local options = {
    kind = node.kind, dropout = node.dropout, grad_sum = grad_sum, x = saved.x, x_shape = node.x_shape,
    residual_dtype = engine.needs(node, 4) and node[4].dtype or nil, has_x2 = engine.needs(node, 6) and true or nil,
    row_scale = saved.row_scale, column_scale = saved.column_scale, input_rows = saved.input_rows,
    output_rows = saved.output_rows, weight2 = saved.weight2, grad2 = saved.weight2 and (grad2 or zeros),
  }
  for input, option in pairs(COLUMN_GRADS) do
    if node[input] then
      options[option], grads[input] = engine.accumulator(node, input, {sum:size(-1)}, saved.statistics:dtype(), device)
    end
  end
  grads[1], grads[4], grads[6] = kernels[node.name .. "_backward"](grad or zeros, sum, saved.statistics, saved.weight,
    saved.key, options)
  return unpack(grads, 1, #node)
end

---sum = dropout(x * row_scale * column_scale) + residual, and y = norm(sum) * weight + bias, over the last dimension.
---For LayerNorm, norm(sum) is `c / (c:square():mean(-1, {keepdim = true}) + eps):sqrt()`, where c is
---`sum - sum:mean(-1, {keepdim = true})`; for RMSNorm, c is the sum itself.
---The gradients of the weight, bias and column scale repeat bit for bit.
---
---The two maps of rows have the sum's shape without its width, and count from 0 through all the leading dimensions of
---x or y. A row of y that no entry names is 0, as is the gradient of such a row of x, so `output_count` can be an upper
---bound and nothing is read back from the GPU. An entry that is out of range or repeats another is a bad index.
---
---Example:
---    local x, residual = tide.randn {2, 8}, tide.randn {2, 8}
---    local y, sum = tide.add_norm(x, tide.ones {8}, {kind = "rms", residual = residual, return_sum = true})
---    assert(y:allclose(sum / (sum:square():mean(-1, {keepdim = true}) + 1e-5):sqrt()) and sum:allclose(x + residual))
---    -- A branch that ran on rows 0 and 3 of 4:
---    y = tide.add_norm(x, nil, {residual = tide.randn {4, 8}, input_rows = tide.tensor {0, -1, -1, 1}:to "i32"})
---@param x tide.Tensor [...,width]
---@param weight? tide.Tensor [width], of any floating-point dtype
---@param options? tide.AddNormOptions
---@return tide.Tensor y of x's dtype
---@return tide.Tensor ... the sum and the mask, those that are asked for
function ops.add_norm(x, weight, options)
  local given = type(options) == "table" and options or NO_OPTIONS
  if autograd.tracks(given.row_scale) then
    check.fail("add_norm: row_scale requires a gradient, but gets none; detach it, or multiply x by it instead")
  end
  local key = generator.dropout_key("add_norm", x, options)
  local tracked = autograd.tracks(x, weight, given.bias, given.residual) or autograd.tracks(given.column_scale)
  local y, statistics, sum = kernels.add_norm_forward(x, weight, key, tracked, options)
  local results = given.return_sum and {y, sum} or {y}
  if tracked then
    autograd.record_many(results, {
      name = "add_norm", backward = backward, kind = given.kind, dropout = given.dropout, x_dtype = x:dtype(),
      x_shape = given.input_rows and x:shape(), y_shape = given.output_rows and y:shape(),
      saved = {
        sum = sum, statistics = statistics, weight = weight, key = key, row_scale = given.row_scale,
        column_scale = given.column_scale, x = given.column_scale and x, input_rows = given.input_rows,
        output_rows = given.output_rows,
      },
    }, {x, weight, given.bias, given.residual, given.column_scale}, 5)
  end
  if given.return_mask then
    results[#results + 1] = dropout_mask(x, x:shape(), given.dropout, key)
  end
  return unpack(results)
end

---sum = dropout(x1) + dropout(x2) + residual, y1 = norm(sum) * weight1 + bias1, and y2 = norm(sum) * weight2 + bias2.
---For blocks whose attention and MLP run side by side. norm is as in `add_norm`; the two dropout masks are independent.
---@param x1 tide.Tensor [...,width]
---@param x2? tide.Tensor of x1's shape and dtype; a first block leaves it out
---@param weight1? tide.Tensor [width]
---@param weight2? tide.Tensor [width]; without it, y2 is y1 itself
---@param options? tide.ParallelAddNormOptions
---@return tide.Tensor y1
---@return tide.Tensor y2
---@return tide.Tensor ... the sum and a mask for each input, those that are asked for
function ops.parallel_add_norm(x1, x2, weight1, weight2, options)
  local given = type(options) == "table" and options or NO_OPTIONS
  local key = generator.dropout_key("parallel_add_norm", x1, options)
  local tracked = autograd.tracks(x1, weight1, given.bias1, given.residual) or autograd.tracks(x2, weight2, given.bias2)
  local y1, statistics, sum, y2 = kernels.parallel_add_norm_forward(x1, x2, weight1, weight2, key, tracked, options)
  local results = {y1, y2}
  if given.return_sum then
    results[#results + 1] = sum
  end
  if tracked then
    autograd.record_many(results, {
      name = "parallel_add_norm", backward = backward, kind = given.kind, dropout = given.dropout,
      x_dtype = x1:dtype(),
      saved = {sum = sum, statistics = statistics, weight = weight1, weight2 = weight2, key = key},
    }, {x1, weight1, given.bias1, given.residual, false, x2, weight2, given.bias2}, 8)
  end
  if not y2 then
    table.insert(results, 2, y1)
  end
  if given.return_mask then
    local masks = dropout_mask(x1, {x2 and 2 or 1, x1:numel()}, given.dropout, key)
    for input = 1, #masks do
      results[#results + 1] = masks[input]:reshape(x1:shape())
    end
  end
  return unpack(results)
end

return {ops = ops}
