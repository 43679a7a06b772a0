-- What an optimiser does with the other ranks. Each parameter has an owner, which measures its gradient and, if the
-- state is sharded, alone gets that gradient's sum, keeps its state, updates it and sends it to the others.
local check = require "tide.check"
local dist = require "tide.dist"
local dtypes = require "tide.dtypes"
local generator = require "tide.generator"
local native = require "tide.native"
local util = require "tide.util"
local watch = require "tide.watch"

local kernels = native.kernels

---@class tide.Team
---@field parameters tide.Tensor[]
---@field numbers table<tide.Tensor, integer> each one's place in that list
---@field owners table<tide.Tensor, integer>
---@field rank integer
---@field sharded boolean
---@field bucket_bytes integer
---@field summed boolean whether the gradients now hold the sums of all ranks
local Team = {}
Team.__index = Team

local BUCKET_BYTES = 2 ^ 24
local SEED_STRIDE = 0x9E3779B97F -- far apart, so that one run's rank 1 is not the next seed's rank 0
local NORM, SKIP = 1, 3 -- in a verdict

---Gives each rank random numbers of its own, which follow from rank 0's seed. Those of rank 0 stay as they are.
function Team.part_generators()
  if dist.size() > 1 then
    local state = generator.default:state()
    state.seed = (dist.broadcast(state.seed) + dist.rank() * SEED_STRIDE) % 2 ^ 53
    generator.default:load_state(state)
  end
end

---Deals the largest first, each to the rank that has least.
---@param parameters tide.Tensor[]
---@param numbers table<tide.Tensor, integer>
---@return table<tide.Tensor, integer>
local function deal(parameters, numbers)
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
---@return tide.Team
function Team.new(parameters)
  local numbers = {}
  for i, parameter in ipairs(parameters) do
    numbers[parameter] = i
  end
  kernels.broadcast(parameters)
  Team.part_generators()
  return setmetatable({
    parameters = parameters, numbers = numbers, owners = deal(parameters, numbers), rank = dist.rank(),
    sharded = false, bucket_bytes = BUCKET_BYTES, summed = false,
  }, Team)
end

---@param parameter tide.Tensor
---@return boolean # whether this rank updates it, and has its state
function Team:keeps(parameter)
  return not self.sharded or self.owners[parameter] == self.rank
end

---Starts to sum a bucket's gradients. Its label makes it an error for the ranks to sum those of other parameters.
---@param bucket tide.Tensor[]
function Team:send(bucket)
  local grads, numbers, owners = {}, {}, {}
  for i, parameter in ipairs(bucket) do
    grads[i], numbers[i], owners[i] = parameter.grad, self.numbers[parameter], self.owners[parameter]
  end
  kernels.all_reduce(grads, {
    background = true, label = table.concat(numbers, " "), roots = self.sharded and table.concat(owners, " ") or nil,
  })
end

---@param loss tide.Tensor
function Team:backward(loss)
  if watch.read(self, "summed") then
    check.fail("backward: the gradients are already summed over the ranks; call zero_grad, and use loss:backward() "
      .. "for all but the last loss of a step")
  end
  local bucket, bytes, taken = {}, 0, {}
  ---@param parameter tide.Tensor
  local function take(parameter)
    if self.numbers[parameter] and parameter.grad and not taken[parameter] then
      taken[parameter], bucket[#bucket + 1] = true, parameter
      bytes = bytes + parameter:numel() * dtypes.bytes[parameter.grad:dtype()]
      if bytes >= self.bucket_bytes then
        self:send(bucket)
        bucket, bytes = {}, 0
      end
    end
  end
  util.finally(function() kernels.await_transfers() end, pcall(function()
    loss:backward(nil, {on_ready = take})
    for _, parameter in ipairs(self.parameters) do -- those that only earlier losses reached
      take(parameter)
    end
    self:send(bucket)
  end))
  watch.write(self, "summed", true)
end

---@return tide.Tensor[] # one number on the device, whose square is the sum of all gradients' squares. It is not finite
---if any rank would skip the step
function Team:norm_of_all()
  if not watch.read(self, "summed") then
    check.fail("step: the gradients are not summed over the ranks; give a step's last loss to optimizer:backward")
  end
  local own, verdict = {}, kernels.empty({4}, "f64", self.parameters[1]:device())
  for _, parameter in ipairs(self.parameters) do
    own[#own + 1] = self.owners[parameter] == self.rank and parameter.grad or nil
  end
  kernels.copy(0, verdict)
  kernels.judge_gradients(own, verdict)
  return {dist.all_reduce(verdict[NORM]:square() / (1 - verdict[SKIP])):sqrt()}
end

---Sends each parameter that one rank has updated to the others.
function Team:share_updates()
  local updated, owners = {}, {}
  for _, parameter in ipairs(self.sharded and self.parameters or {}) do
    if parameter.grad then
      updated[#updated + 1], owners[#owners + 1] = parameter, self.owners[parameter]
    end
  end
  kernels.broadcast(updated, {roots = table.concat(owners, " ")})
end

---Brings sharded state to rank 0's host, so that no GPU ever holds more than one tensor of another's.
---@param parameter tide.Tensor
---@param slot tide.Tensor on its owner, the values; on other ranks, any tensor of that shape and dtype
---@return tide.Tensor? # on rank 0
function Team:fetch(parameter, slot)
  if not self.sharded or self.owners[parameter] == 0 then
    return self.rank == 0 and slot or nil
  end
  local buffer = dist.broadcast(kernels.clone(slot), {from = self.owners[parameter]})
  local fetched = self.rank == 0 and kernels.clone(buffer, nil, "cpu") or nil
  native.release(buffer)
  return fetched
end

return Team
