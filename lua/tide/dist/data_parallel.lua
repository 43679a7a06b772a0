-- Data parallelism: every rank holds the parameters, and their gradients are summed. Each parameter has an owner, which
-- measures its gradient and, if the optimiser's state is sharded, alone gets that gradient's sum, keeps its state,
-- updates it and sends it to the others.
local autograd = require "tide.autograd"
local check = require "tide.check"
local dist = require "tide.dist"
local dtypes = require "tide.dtypes"
local engine = require "tide.autograd.engine"
local generator = require "tide.generator"
local native = require "tide.native"
local strided = require "tide.autograd.strided"
local util = require "tide.util"
local watch = require "tide.watch"

local kernels = native.kernels

---@class tide.DataParallel
---@field parameters tide.Tensor[]
---@field numbers table<tide.Tensor, integer> each one's place in that list
---@field owners table<tide.Tensor, integer>
---@field rank integer
---@field sharded boolean
---@field bucket_bytes integer
---@field summed boolean whether the gradients now hold the sums of all ranks
local DataParallel = {}
DataParallel.__index = DataParallel

local BUCKET_BYTES = 2 ^ 24
local SEED_STRIDE = 0x9E3779B97F -- far apart, so that one run's rank 1 is not the next seed's rank 0
local NORM, SKIP = 1, 3 -- in a verdict

---Gives each rank random numbers of its own, which follow from rank 0's seed. Those of rank 0 stay as they are.
function DataParallel.seed_ranks()
  if dist.size() > 1 then
    local state = generator.default:state()
    state.seed = (dist.broadcast(state.seed) + dist.rank() * SEED_STRIDE) % 2 ^ 53
    generator.default:load_state(state)
  end
end

---Gives the largest first, each to the rank that has least.
---@param parameters tide.Tensor[]
---@param numbers table<tide.Tensor, integer>
---@return table<tide.Tensor, integer>
local function choose_owners(parameters, numbers)
  local order, owners, loads = table.move(parameters, 1, #parameters, 1, {}), {}, {}
  table.sort(order, function(a, b)
    if a.requires_grad ~= b.requires_grad then
      return a.requires_grad
    end
    return a:numel() > b:numel() or a:numel() == b:numel() and numbers[a] < numbers[b]
  end)
  for _, parameter in ipairs(order) do
    local least = 0
    for rank = 1, dist.size() - 1 do
      least = (loads[rank] or 0) < (loads[least] or 0) and rank or least
    end
    owners[parameter], loads[least] = least, (loads[least] or 0) + parameter:numel()
  end
  return owners
end

---@param parameters tide.Tensor[] they take rank 0's values
---@return tide.DataParallel
function DataParallel.new(parameters)
  local numbers = {}
  for i, parameter in ipairs(parameters) do
    numbers[parameter] = i
  end
  kernels.broadcast(parameters)
  DataParallel.seed_ranks()
  return setmetatable({
    parameters = parameters, numbers = numbers, owners = choose_owners(parameters, numbers), rank = dist.rank(),
    sharded = false, bucket_bytes = BUCKET_BYTES, summed = false,
  }, DataParallel)
end

---@param parameter tide.Tensor
---@return boolean # whether this rank updates it, and has its state
function DataParallel:keeps(parameter)
  return not self.sharded or self.owners[parameter] == self.rank
end

---Starts to sum a bucket's gradients, with zeros for those that this rank lacks.
---@param bucket tide.Tensor[]
---@param note? string it is an error for the ranks to give other notes, or other parameters
function DataParallel:send(bucket, note)
  local grads, numbers, owners = {}, {}, {}
  for i, parameter in ipairs(bucket) do
    if not parameter.grad then
      parameter.grad = strided.zeros(parameter:shape(), parameter)
    end
    grads[i], numbers[i], owners[i] = parameter.grad, self.numbers[parameter], self.owners[parameter]
  end
  kernels.all_reduce(grads, {
    background = true, label = table.concat(numbers, " ") .. (note or ""),
    roots = self.sharded and table.concat(owners, " ") or nil,
  })
end

---The ranks' losses may reach other parameters, or the same in another order, so all send in rank 0's order.
---@param loss tide.Tensor
---@return tide.Tensor[] queue the parameters that rank 0's loss reaches, as its backward finishes them
---@return table<tide.Tensor, boolean> unfinished those that this rank's loss reaches
function DataParallel:agree_on_order(loss)
  local numbers, unfinished, queue = {}, {}, {}
  for _, leaf in ipairs(engine.leaves_of(loss)) do
    numbers[#numbers + 1], unfinished[leaf] = self.numbers[leaf], true
  end
  local text, room = table.concat(numbers, " "), 10 * #self.parameters
  for number in native.gather_text(text .. (" "):rep(room - #text))[1]:gmatch("%d+") do
    queue[#queue + 1] = self.parameters[tonumber(number)]
  end
  return queue, unfinished
end

---Sends the last bucket, with the gradients that only other ranks or earlier losses gave. A parameter then has a
---gradient on every rank or on none.
---@param bucket tide.Tensor[]
---@param had_gradient table<tide.Tensor, boolean> for each one in a bucket so far, whether this rank gave it any
function DataParallel:send_rest(bucket, had_gradient)
  local digits, unused = {}, {}
  for i, parameter in ipairs(self.parameters) do
    digits[i] = (had_gradient[parameter] or had_gradient[parameter] == nil and autograd.gradient(parameter)) and 1 or 0
  end
  local by_rank = native.gather_text(table.concat(digits))
  for i, parameter in ipairs(self.parameters) do
    local used = false
    for _, text in ipairs(by_rank) do
      used = used or text:sub(i, i) == "1"
    end
    if had_gradient[parameter] == nil then
      bucket[#bucket + 1] = used and parameter or nil
    elseif not used then
      unused[#unused + 1] = parameter
    end
  end
  self:send(bucket, table.concat(by_rank)) -- a graph suits only what the other ranks used when it was recorded
  kernels.await_transfers()
  autograd.zero_grad(unused)
end

---@param loss tide.Tensor
function DataParallel:backward(loss)
  if watch.read(self, "summed") then
    check.fail("backward: the gradients are already summed over the ranks; call zero_grad, and use loss:backward() "
      .. "for all but the last loss of a step")
  end
  local queue, unfinished = self:agree_on_order(loss)
  local bucket, bytes, had_gradient, at = {}, 0, {}, 1
  ---@param leaf tide.Tensor
  local function on_ready(leaf)
    unfinished[leaf] = nil
    while queue[at] and not unfinished[queue[at]] do
      local parameter = queue[at]
      had_gradient[parameter], bucket[#bucket + 1], at = autograd.gradient(parameter) ~= nil, parameter, at + 1
      bytes = bytes + parameter:numel() * dtypes.bytes[dtypes.accumulator[parameter:dtype()]]
      if bytes >= self.bucket_bytes then
        self:send(bucket)
        bucket, bytes = {}, 0
      end
    end
  end
  util.finally(function() kernels.await_transfers() end, pcall(function()
    loss:backward(nil, {on_ready = on_ready})
    self:send_rest(bucket, had_gradient)
  end))
  watch.write(self, "summed", true)
end

---@return tide.Tensor[] # one number on the device, whose square is the sum of all gradients' squares. It is not finite
---if any rank would skip the step
function DataParallel:norm_of_all()
  if not watch.read(self, "summed") then
    check.fail("step: the gradients are not summed over the ranks; give a step's last loss to optimizer:backward")
  end
  local own, verdict = {}, kernels.empty({4}, "f64", self.parameters[1]:device())
  for _, parameter in ipairs(self.parameters) do
    own[#own + 1] = self.owners[parameter] == self.rank and autograd.gradient(parameter) or nil
  end
  kernels.copy(0, verdict)
  kernels.judge_gradients(own, verdict)
  return {dist.all_reduce(verdict[NORM]:square() / (1 - verdict[SKIP])):sqrt()}
end

---Sends each parameter that one rank has updated to the others.
function DataParallel:share_updates()
  local updated, owners = {}, {}
  for _, parameter in ipairs(self.sharded and self.parameters or {}) do
    if autograd.gradient(parameter) then
      updated[#updated + 1], owners[#owners + 1] = parameter, self.owners[parameter]
    end
  end
  kernels.broadcast(updated, {roots = table.concat(owners, " ")})
end

---Brings sharded state to rank 0's host, so that no GPU ever holds more than one tensor of another's.
---@param parameter tide.Tensor
---@param slot tide.Tensor on its owner, the values; on other ranks, any tensor of that shape and dtype
---@return tide.Tensor? # on rank 0
function DataParallel:fetch(parameter, slot)
  if not self.sharded or self.owners[parameter] == 0 then
    return self.rank == 0 and slot or nil
  end
  local buffer = dist.broadcast(kernels.clone(slot), {from = self.owners[parameter]})
  local fetched = self.rank == 0 and kernels.clone(buffer, nil, "cpu") or nil
  native.release(buffer)
  return fetched
end

return DataParallel
