-- The ranks that mpirun starts, and the calls that they make together. MPI carries CPU tensors and NCCL GPU tensors.
local autograd = require "tide.autograd"
local check = require "tide.check"
local native = require "tide.native"

local kernels = native.kernels

---@class tide.dist
local dist = {}

local broadcast_options = check.options "dist.broadcast"
local reduce_options = check.options "dist.all_reduce"

---@return integer # this process's number, from 0
function dist.rank()
  return (native.join_ranks())
end

---@return integer # how many ranks there are; 1 without mpirun
function dist.size()
  return (select(2, native.join_ranks()))
end

---@return integer # this rank's number among those on its machine, from 0, which chooses its GPU
function dist.local_rank()
  return (select(3, native.join_ranks()))
end

---Waits until every rank has called it, and its GPU has caught up.
function dist.barrier()
  native.barrier()
end

---Prints on rank 0 alone, and flushes.
---@param ... any
function dist.print(...)
  if dist.rank() == 0 then
    print(...)
    io.stdout:flush()
  end
end

---@param name string the function
---@param x any
---@return tide.Tensor x
local function untracked(name, x)
  check.tensor(name, "x", x)
  if autograd.tracks(x) then
    check.fail("%s: x requires a gradient, and none passes between ranks; give x:detach()", name)
  end
  return x
end

---@param name "broadcast"|"all_reduce"
---@param x any
---@param options table
---@return any # x, or a number for a number
local function in_place(name, x, options)
  local tensor = type(x) == "number" and native.from_table(x, "f64", "cpu") or untracked(name, x)
  kernels[name]({tensor}, options)
  return type(x) == "number" and tensor:item() or x
end

---Overwrites x with the x of one rank.
---@generic T: tide.Tensor|number
---@param x T
---@param options? {from: integer?} the rank that sends; by default 0
---@return T # x, or for a number the one that was sent
function dist.broadcast(x, options)
  local from = check.integer("broadcast", "from", broadcast_options("broadcast", options).from or 0, 0)
  check.that(from < dist.size(), "broadcast", "from", ("a rank from 0 to %d"):format(dist.size() - 1), from)
  return (in_place("broadcast", x, {roots = tostring(from)}))
end

---Overwrites x with the sum of every rank's x. Half precision is summed in f32.
---Example:
---    local x = tide.full({2}, tide.dist.rank() + 1)
---    print(tide.dist.all_reduce(x), tide.dist.all_reduce(tide.dist.rank(), {op = "max"}))
---@generic T: tide.Tensor|number
---@param x T
---@param options? {op: "sum"|"max"|"min"?} by default "sum"
---@return T # x, or for a number the result
function dist.all_reduce(x, options)
  return (in_place("all_reduce", x, reduce_options("all_reduce", options)))
end

---Joins every rank's x along the first dimension, in the order of the ranks.
---@param x tide.Tensor [rows,...]; one with no dimensions counts as [1]
---@return tide.Tensor # [size*rows,...]
function dist.all_gather(x)
  return (kernels.all_gather(untracked("all_gather", x)))
end

---Sums every rank's x, and gives each rank its own run of the sum's rows.
---@param x tide.Tensor [size*rows,...], which is left as it is
---@param options? {op: "sum"|"max"|"min"?} by default "sum"
---@return tide.Tensor # [rows,...]
function dist.reduce_scatter(x, options)
  return (kernels.reduce_scatter(untracked("reduce_scatter", x), options))
end

return dist
