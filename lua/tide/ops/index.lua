-- Reading and writing by index. The values of an index count from 0.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local native = require "tide.native"

local kernels, tracks = native.kernels, autograd.tracks

---@class tide.Ops
local ops = {}

---@alias tide.Index tide.Tensor|integer[]

---@class tide.Put
---@field add? boolean adds to what is there, instead of replacing it

local ADD = {add = true}
local put_options = check.options "tide.Put"

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor?
local function read_backward(node, grad)
  -- The kernel sums in the accumulator's dtype by itself, which saves widening the many rows that a short index misses.
  local short = 3 * grad:numel() <= node.count
  local dtype = short and engine.gradient_dtype(node[1]) or dtypes.accumulator[grad:dtype()]
  local sums, result = engine.accumulator(node, 1, node.shape, dtype, grad:device())
  node.inverse(sums, node.dim, node.saved[1], grad, ADD)
  return result
end

---@param name string
---@param result tide.Tensor
---@param x tide.Tensor
---@param dim integer
---@param index tide.Tensor
---@param inverse function the kernel that writes where this op reads
---@return tide.Tensor result
local function record_read(name, result, x, dim, index, inverse)
  if tracks(x) then
    autograd.record(result, {
      name = name, backward = read_backward, inverse = inverse, dim = dim, shape = x:shape(), count = x:numel(),
      saved = {index},
    }, x)
  end
  return result
end

---@param index any
---@param like any
---@return any # a list of numbers as an i64 tensor beside `like`
local function as_index(index, like)
  return type(index) == "table" and native.is_tensor(like) and native.from_table(index, "i64", like:device()) or index
end

---`result[i][j] = x[i][index[i][j]]` for dim 2, and likewise for others.
---The index counts from 0.
---
---Example:
---    print(tide.tensor {{1, 2}, {3, 4}}:gather(2, {{1}, {0}}))
---@param x tide.Tensor
---@param dim integer
---@param index tide.Index of the result's shape
---@return tide.Tensor
function ops.gather(x, dim, index)
  local ids = as_index(index, x)
  return record_read("gather", kernels.gather(x, dim, ids), x, dim, ids, kernels.scatter)
end

---A copy of the slices along dim that the index names, counting from 0.
---
---Example:
---    print(tide.eye(3):index_select(1, {2, 0}))
---@param x tide.Tensor
---@param dim integer
---@param index tide.Index of any shape, which takes that dimension's place
---@return tide.Tensor
function ops.index_select(x, dim, index)
  local ids = as_index(index, x)
  return record_read("index_select", kernels.index_select(x, dim, ids), x, dim, ids, kernels.index_put)
end

---Looks up ids, counting from 0, in the last dimension: `logits[{1, -1}]:pick(id)` is that token's logit, whereas the
---position in `logits[{1, -1, id}]` counts from 1.
---
---Example:
---    local logits = tide.randn {2, 5}
---    print(logits:pick(0), logits:log_softmax():pick {4, 0})
---@param x tide.Tensor [...,classes]
---@param ids integer|tide.Index one id for all rows, or one for each, [...]; for a single row, any number of them
---@return tide.Tensor # [...], which for a Lua number is a view; for a single row, of the shape of ids
function ops.pick(x, ids)
  check.that(native.is_tensor(x) and x:rank() > 0, "pick", "x", "a tensor of 1 or more dimensions", x)
  if type(ids) == "number" then
    if check.integer("pick", "an id", ids, 0) >= x:size(-1) then
      check.fail("pick: id %d is out of range for %d classes (ids count from 0)", ids, x:size(-1))
    end
    return (x:select(-1, ids + 1))
  end
  local index = as_index(ids, x)
  check.that(native.is_tensor(index), "pick", "ids", "an integer, a list or a tensor", ids)
  if x:rank() == 1 or index:rank() == 0 then
    return (ops.index_select(x, -1, index))
  end
  local rows = check.shape_text {unpack(x:shape(), 1, x:rank() - 1)}
  check.that(check.shape_text(index:shape()) == rows, "pick", "ids", rows .. ", one for each row of x", index)
  return (ops.gather(x, -1, index:unsqueeze(-1)):squeeze(-1))
end

---The row of weights for each id, counting from 0.
---
---Example:
---    local rows = tide.embedding(tide.arange(3), tide.randn {10, 4})
---@param ids tide.Tensor of any shape
---@param weight tide.Tensor [rows,width]
---@return tide.Tensor # [...,width]
function ops.embedding(ids, weight)
  return record_read("embedding", kernels.embedding(ids, weight), weight, 1, ids, kernels.index_put)
end

---@param node tide.Node
---@param grad tide.Tensor
---@return tide.Tensor x
---@return tide.Tensor? source
local function write_backward(node, grad)
  local index, kept = node.saved[1], grad
  if not node.add then
    kept = kernels.clone(grad)
    kernels[node.name](kept, node.dim, index, native.from_table(0, grad:dtype(), grad:device()))
  end
  return kept, engine.needs(node, 2) and autograd.sum_to(node.inverse(grad, node.dim, index), node.shape) or nil
end

---@param name "scatter"|"index_put"
---@param inverse function the kernel that reads where this op writes
---@return fun(x: tide.Tensor, dim: integer, index: tide.Index, source: tide.Operand, options?: tide.Put): tide.Tensor
local function writer(name, inverse)
  return function(x, dim, index, source, options)
    check.tensor(name, "x", x)
    local add, ids, result = put_options(name, options).add, as_index(index, x), kernels.clone(x)
    local values = type(source) == "number" and native.from_table(source, x:dtype(), x:device()) or source
    kernels[name](result, dim, ids, values, options)
    if tracks(x, values) then
      ---@cast values tide.Tensor
      autograd.record(result, {
        name = name, backward = write_backward, inverse = inverse, dim = dim, add = add, shape = values:shape(),
        saved = {ids},
      }, x, values)
    end
    return result
  end
end

---A copy of x with `source` written, or with `add` added, where `gather` would read.
ops.scatter = writer("scatter", kernels.gather)
---A copy of x with `source` written, or with `add` added, where `index_select` would read.
ops.index_put = writer("index_put", kernels.index_select)

---@param size integer
---@param like tide.Tensor
---@param start? integer
---@return tide.Tensor # i64
local function counting(size, like, start)
  local numbers = kernels.empty({size}, "i64", like:device())
  kernels.ramp(start or 0, 1, numbers)
  return numbers
end

---@param name "tril"|"triu"
---@param drops function of a column less its row, and the diagonal
---@return fun(x: tide.Tensor, diagonal: integer?): tide.Tensor
local function triangle(name, drops)
  return function(x, diagonal)
    check.that(native.is_tensor(x) and x:rank() >= 2, name, "x", "a tensor of 2 or more dimensions", x)
    local rows = counting(x:size(-2), x, check.integer(name, "diagonal", diagonal or 0)):unsqueeze(2)
    return (x:masked_fill(drops(counting(x:size(-1), x), rows), 0))
  end
end

---Zeros what lies above a diagonal of the last two dimensions: the main one, or that many above it.
ops.tril = triangle("tril", kernels.gt)
---Zeros what lies below a diagonal of the last two dimensions: the main one, or that many above it.
ops.triu = triangle("triu", kernels.lt)

---1 at each id, counting from 0, and 0 elsewhere.
---@param ids tide.Tensor
---@param classes integer
---@return tide.Tensor # f32 [...,classes]
function ops.one_hot(ids, classes)
  check.tensor("one_hot", "ids", ids)
  local shape = ids:shape()
  shape[#shape + 1] = check.integer("one_hot", "classes", classes, 1)
  return (ops.scatter(native.from_table(0, "f32", ids:device()):expand(shape), -1, ids:unsqueeze(-1), 1))
end

---Waits for the GPU, as the result's size depends on the values.
---@param x tide.Tensor
---@return tide.Tensor # i64 [count]: the places in the flattened x that are not 0
function ops.nonzero(x)
  check.tensor("nonzero", "x", x)
  local hits = x:ne(0):reshape {x:numel()}
  local count = hits:sum():item()
  local slots = hits:where(hits:cumsum() - 1, count) -- the misses all land in one spare slot
  return ops.index_put(counting(count + 1, x), 1, slots, counting(x:numel(), x)):narrow(1, 1, count)
end

return {ops = ops}
