-- Plans a traced function, and runs the plan. docs/architecture.md describes the passes.
local biases = require "tide.plan.biases"
local drop_copies = require "tide.plan.drop_copies"
local drop_dead = require "tide.plan.drop_dead"
local epilogues = require "tide.plan.epilogues"
local fold_norms = require "tide.plan.norms"
local generate = require "tide.plan.generate"
local group = require "tide.plan.group"
local keep_slopes = require "tide.plan.keep_slopes"
local losses = require "tide.plan.losses"
local native = require "tide.native"
local observe = require "tide.observe"
local pair_products = require "tide.plan.pairs"
local place_memory = require "tide.plan.memory"
local prepare = require "tide.plan.prepare"
local prologues = require "tide.plan.prologues"
local reindex = require "tide.plan.reindex"
local repeat_cheap = require "tide.plan.repeat_cheap"
local skip_zeros = require "tide.plan.skip_zeros"
local util = require "tide.util"
local views = require "tide.plan.views"
local write_in_place = require "tide.plan.write_in_place"

local kernels = native.kernels

local MIB = 2 ^ 20
local LARGE_ARENA, SEGMENT = 16 * MIB, 2 * MIB

local plan = {}

---Set, it has CPU work planned too while that is the default device. This is slow, and only for testing the planner.
plan.on_cpu = os.getenv("TIDE_PLAN") == "cpu"

---The memory that all the plans of one function share. Nothing in it is needed from one call to the next.
---@class tide.Arena
---@field memory? tide.Tensor

---@class tide.Plan: tide.Program
---@field bytes integer of the arena
---@field traced_steps integer how many there were before the passes
---@field arena? tide.Tensor the memory that its storages lie in
---@field graph? userdata recorded for that memory
---@field given tide.Tensor[] where the arguments go
---@field returned table the results, until the arena is next used

---@param step tide.Step
local function call(step)
  native.deterministic(step.deterministic)
  local arguments = views.replace(step.arguments, views.is, views.tensor)
  native.as_op(step.name, step.op, unpack(arguments, 1, arguments.n))
end

---Runs the steps that may be new with no memory, to find their kernels and temporaries, and compiles those kernels.
---@param program tide.Program
local function rehearse(program)
  local outer, deterministic = native.observe(nil), native.deterministic()
  native.tracing("cuda")
  util.finally(function(ok)
    native.tracing()
    native.observe(outer)
    native.deterministic(deterministic)
    native.settle_kernels(ok)
  end, pcall(function()
    for _, step in ipairs(program.steps) do
      if step.is_cold then
        views.replace(step.arguments, views.is, function(view)
          local storage = view.storage
          storage.memory = storage.memory or not storage.traced and storage.root
            or kernels.empty({storage.bytes}, "u8", "cuda")
        end)
        native.take_log()
        call(step)
        step.allocations = step.is_generated and native.take_log() or step.allocations
      end
    end
  end))
end

---@param program tide.Program a finished trace
---@return tide.Plan # the same table
function plan.make(program)
  ---@cast program tide.Plan
  program.traced_steps = #program.steps
  if program.fuses then
    local are_separate = not program.has_foreign -- the storages, as some passes need them to be
    if are_separate then
      losses(program)
      pair_products(program)
      biases.into_norms(program)
      write_in_place.of_attention(program)
    end
    prepare.keep_timed_work(program)
    if are_separate then
      drop_copies(program)
      skip_zeros(program)
      drop_dead(program)
      write_in_place.of_formulas(program)
      reindex(program)
      drop_dead(program)
    end
    prepare.clear_first(program)
    drop_dead(program)
    group.run(program)
    drop_dead(program)
    repeat_cheap.in_groups(program)
    drop_dead(program)
    epilogues.run(program)
    group.restore_ops(program)
    drop_dead(program)
    repeat_cheap.for_neighbours(program)
    drop_dead(program)
    keep_slopes(program)
    drop_dead(program)
    biases.into_products(program)
    prologues(program)
    fold_norms(program)
    generate.run(program)
  end
  if program.device == "cuda" then
    rehearse(program)
  end
  program.bytes = place_memory(program)
  if observe.on_plan then
    observe.on_plan(program)
  end
  return program
end

---Makes the arena large enough. The plans that lay in the old one move when they next run.
---@param arena tide.Arena
---@param bytes integer
---@param device tide.Device
local function grow(arena, bytes, device)
  local old = arena.memory
  if bytes > 0 and not (old and native.numel(old) >= bytes and native.device(old) == device) then
    arena.memory = nil
    native.release(old)
    -- A large one fills its segment, so that all of it can go back to the driver.
    local is_large = bytes >= LARGE_ARENA
    arena.memory = native.arena(is_large and math.ceil(bytes / SEGMENT) * SEGMENT or bytes, device, is_large)
  end
end

---@param self tide.Plan
---@param arena tide.Arena
local function move_into(self, arena)
  grow(arena, self.bytes, self.device)
  for _, storage in ipairs(self.storages) do
    if storage.traced and storage.lasts and not storage.is_furnished then
      native.furnish(storage.address, self.device)
      storage.is_furnished = true
    end
  end
  ---@param storage tide.Storage
  local function locate(storage)
    local block = storage.block
    local whole = block and block.host and block.host.root or arena.memory
    storage.memory = block and native.borrow(assert(whole), block.offset, storage.bytes)
      or storage.is_furnished and native.borrow(storage.root, 0, storage.bytes) or storage.root
  end
  for _, storage in ipairs(self.storages) do
    locate(storage)
  end
  for _, step in ipairs(self.steps) do
    step.places = {}
    for i, allocation in ipairs(step.allocations) do
      if not allocation.root then
        locate(allocation)
      end
      step.places[i] = allocation.memory
    end
  end
  self.given = views.replace(self.inputs, views.is, views.tensor)
  self.returned = views.replace(self.results, views.is, views.tensor, -math.huge)
  self.arena, self.graph = arena.memory, nil
end

---@param self tide.Plan
local function run_steps(self)
  local deterministic = native.deterministic()
  util.finally(function()
    native.place()
    native.deterministic(deterministic)
    observe.step = nil
  end, pcall(function()
    for _, step in ipairs(self.steps) do
      native.place(not (step.is_generated and self.device == "cpu") and self.device or nil, step.places)
      observe.step = step
      call(step)
    end
  end))
end

---@param self tide.Plan
---@param arena tide.Arena
---@param tensors tide.Tensor[] the arguments
---@param as_graph boolean
---@return table results that last until the arena is next used
function plan.run(self, arena, tensors, as_graph)
  if not self.given or self.arena ~= arena.memory then
    move_into(self, arena)
  end
  for i, target in pairs(self.given) do
    kernels.copy(tensors[i], target)
  end
  if as_graph and self.device == "cuda" then
    self.graph = self.graph or native.record(function() run_steps(self) end)
    native.replay(self.graph)
  else
    native.rehearse(function() run_steps(self) end)
  end
  return self.returned
end

return plan
