-- Calls everything public with bad arguments. Run it in an empty folder:
--     tide calls.lua SEED COUNT [PATTERN of names] [mixed]
-- COUNT is the trials of each valid call. With `mixed`, each tensor in turn is moved to the GPU instead.
package.path = arg[0]:gsub("spec/hardening/calls.lua$", "?.lua;") .. package.path
local describe = require "tide.help.describe"
local harness = require "spec.hardening.harness"
local junk = require "spec.hardening.junk"
local members = require "tide.help.members"
local observe = require "tide.observe"
local tide = require "tide"
local util = require "tide.util"

local seed, count, pattern, mixed = tonumber(arg[1]), tonumber(arg[2]), arg[3] or "", arg[4] == "mixed"
local pack = util.pack

local SKIPPED = {
  sleep = "waits as long as it is told to",
  ["kernels.delay"] = "waits as long as it is told to",
  ["hub.download"] = "reaches the network",
  ["bench.limits"] = "measures for seconds",
  ["train.take"] = "takes as many batches as it is told to",
  default_device = "changes where the other trials run",
  from_dlpack = "takes a raw pointer",
  to_dlpack = "gives a raw pointer, which leaks unless something takes it",
  ["kernels.fuse"] = "takes generated code",
}
-- Steps that a model's own code calls, which trust their arguments. They must not crash, but may fail in Lua's words.
local TRUSTING = {attending = true, configure = true, embed = true, joining = true, project = true}
local SEEDS_OF_A_KERNEL = 3

local targets, names, seeded = {}, {}, {}

local function add(name, fn, arguments, use)
  if not SKIPPED[name] then
    targets[#targets + 1] = {name = name, fn = fn, arguments = arguments, use = use}
  end
end

-- Reads what a call gave, so that a view out of bounds shows, and runs backward.
local function use_results(results)
  for _, place in ipairs(junk.places(results)) do
    local x = place[1][place[2]]
    if tide.is_tensor(x) and x:numel() < 1e5 and not mixed then
      local sum = x:sum()
      local _ = sum.requires_grad and sum:backward(nil, {retain = true})
    end
  end
end

local function call(target, arguments)
  local results = pack(target.fn(unpack(arguments, 1, arguments.n)))
  use_results(results)
  use_results(target.use and pack(target.use(results[1])) or {})
end

local function add_methods(name, object)
  for _, key in ipairs(junk.keys(members.names(object))) do
    local method = members.get(object, key)
    if type(method) == "function" and not names[method] and not rawget(object, key) and key ~= "init" then
      names[method] = name .. ":" .. key
      add(names[method], method, pack(object))
    end
  end
end

local function note_kernel(name, op, ...)
  local seen = seeded[name] or {}
  local outline = junk.describe(pack(...)):gsub("%b[]", "")
  if not seen[outline] and #seen < SEEDS_OF_A_KERNEL then
    seeded[name], seen[outline], seen[#seen + 1] = seen, true, outline
    add("kernels." .. name, tide.kernels[name], junk.copy(pack(...)))
  end
  return op(...)
end

-- Makes the call, and so finds the raw kernels' valid calls and the result's methods. Gives an error, if it is one.
local function add_valid(name, fn, arguments, use)
  local target = {fn = fn, use = use}
  local observes = name == "profile" or name == "anomaly"
  local run = observes and function(_, _, use_copy, copy) return use_copy(copy) end or observe.run
  local ok, outcome = pcall(run, note_kernel, true, function(copy)
    local result = fn(unpack(copy, 1, copy.n))
    call(target, junk.copy(arguments))
    return result
  end, junk.copy(arguments))
  if not ok then
    return outcome
  end
  seeded[fn] = true
  add(name, fn, arguments, use)
  if type(outcome) == "table" and getmetatable(outcome) then
    add_methods(name, outcome)
  end
end

local function find_targets()
  local public = {}
  describe.walk(function(name, fn)
    name = name:gsub("^tide%.", "")
    public[name], names[fn] = fn, name
  end)
  for key, fn in pairs(debug.getmetatable(tide.zeros {})) do
    if type(fn) == "function" and key ~= "__gc" and not names[fn] then
      public[key], names[fn] = fn, key
    end
  end
  for _, valid in ipairs(require "spec.hardening.seeds") do
    local first = valid[1]
    local method = type(first) == "table" and type(valid[2]) == "string" and first[valid[2]]
    local fn = method or public[first] or first
    local name = names[fn] or method and valid[2] or type(fn) == "table" and fn.class_name or "closure"
    local problem = add_valid(name, fn, method and pack(first, unpack(valid, 3)) or pack(unpack(valid, 2)), valid.use)
    if problem then
      harness.fault(name, "the seed is not valid: " .. problem)
    end
  end
  local x = tide.rand({2, 3}, {requires_grad = true})
  local usual = {pack(x, 2), pack(x, x), pack(x), pack(x:detach(), 2), pack(x:detach()), pack {2, 3}}
  for _, name in ipairs(junk.keys(public)) do -- the rest get whichever of these they accept, or else nothing
    local fn = public[name]
    if not seeded[fn] and not SKIPPED[name] then
      for _, arguments in ipairs(usual) do
        local _ = seeded[fn] or add_valid(name, fn, arguments)
      end
      local _ = seeded[fn] or add(name, fn, pack(name:find("^__") and x or nil))
    end
  end
  for _, name in ipairs(junk.keys(tide.kernels)) do
    local _ = seeded[name] or add("kernels." .. name, tide.kernels[name], pack(x:detach()))
  end
end

-- A function lists its options when it is given one that is like none of them.
local function find_options(target)
  for at = math.max(target.arguments.n, 1), target.arguments.n + 3 do
    local arguments = junk.copy(target.arguments)
    if arguments[at] == nil or type(arguments[at]) == "table" and not getmetatable(arguments[at]) then
      arguments[at] = arguments[at] or {}
      arguments[at][("~"):rep(40)] = true
      local ok, message = pcall(target.fn, unpack(arguments, 1, at))
      local options = {at = at}
      for name in (not ok and message:match("; it takes (.*)") or ""):gsub(" or ", " "):gmatch("[%w_]+") do
        options[#options + 1] = name
      end
      if options[1] then
        return options
      end
    end
  end
end

local function try(target, arguments)
  local self = target.arguments[1]
  if target.name:find("^__") or members.module_kind(self) and members.module_kind(arguments[1]) then
    arguments[1] = junk.copy(self) -- Lua passes a metamethod its own type, and a module may borrow another's methods
  end
  local description = target.name .. " " .. junk.describe(arguments)
  local ok, message = harness.try(description, call, target, arguments)
  if ok then
    ok, message = pcall(tide.synchronize)
  end
  message = ok or tostring(message)
  local excused = ok or message:find("seeds%.lua:%d+: attempt to")
    or TRUSTING[target.name:match("[%w_]*$")]
  if not excused and (harness.is_raw(message) or not message:gsub("^%S+:%d+: ", ""):find("^[%w_.' ]+: ")) then
    harness.fault(description, message)
  end
end

local function try_on_both_devices(target)
  local moved = {}
  for i, place in ipairs(junk.places(target.arguments)) do
    moved[#moved + 1] = tide.is_tensor(place[1][place[2]]) and i or nil
  end
  for _, i in ipairs(moved[2] and moved or {}) do
    local arguments = junk.copy(target.arguments)
    local holder, key = unpack(junk.places(arguments)[i])
    holder[key] = holder[key]:to("cuda")
    try(target, arguments)
  end
end

math.randomseed(seed)
tide.default_device(mixed and "cpu" or nil)
find_targets()
if not tide.gpu() then -- CUDA reserves address space as it goes
  harness.limit_memory()
end
for i, target in ipairs(targets) do
  math.randomseed(seed * 10000 + i)
  if mixed then
    try_on_both_devices(target)
  elseif target.name:find(pattern) then
    local options = find_options(target)
    for trial = 1, count * (options and 3 or 1) do
      local random = trial % 5 == 0 and {n = 3, junk.value(), junk.value(), junk.value()}
      try(target, random or junk.mutate(target.arguments, options))
    end
  end
end
harness.finish()
