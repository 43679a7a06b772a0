-- The engine under tide.generate: it chooses a runner for the model, and gives that to the scheduler. A paged runner
-- stays with its model, cache and graphs included, for as long as it is large enough and the model keeps its parts.
local check = require "tide.check"
local module = require "tide.nn.module"
local native = require "tide.native"
local new_padded = require "tide.engine.padded"
local new_paged = require "tide.engine.paged"
local schedule = require "tide.engine.scheduler"
local sizes = require "tide.engine.sizes"
local util = require "tide.util"
local variables = require "tide.capture.variables"
local watch = require "tide.watch"

local engine = {}

-- A model's key for a table whose field `kept` has its runner. The runner refers to the model, so a weak table would
-- never let either go. Having a metatable, and one of the library's, keeps it out of walks through the model.
local SHELF, Shelf = module.KEPT, {__tostring = function() return "what generate keeps" end}

local SEE_LAYOUT = {"forward", "new_cache", "embed", "layout", "attend", "project"}

---@class tide.Survey
---@field parts any[] every key and value in the model
---@field writes integer to its tensors, so far
---@field own boolean whether all the code that sees its tokens' layout is tide's

---@param value any
---@return boolean # whether calling it runs Lua of the user's
local function is_users(value)
  if type(value) == "table" then
    value = rawget(debug.getmetatable(value) or {}, "__call")
  end
  return type(value) == "function" and not variables.of_library[value] and debug.getinfo(value, "S").what ~= "C"
end

---@param model tide.Module
---@return tide.Survey
local function survey(model)
  local parts, seen, writes, own = {watch.world.changes}, {}, 0, true
  ---@param holder table
  local function walk(holder)
    local class = getmetatable(holder) -- only a module has one here
    if class and not seen[class] then
      seen[class] = true
      for _, name in ipairs(SEE_LAYOUT) do
        own = own and not is_users(class[name])
      end
    end
    seen[holder] = true
    for key, value in pairs(holder) do
      parts[#parts + 1], parts[#parts + 2] = key, value
      if native.is_tensor(value) then
        writes = writes + native.write_count(value)
      elseif type(value) == "table" and not seen[value] and (module.is_module(value) or not getmetatable(value)) then
        walk(value)
      elseif key ~= "activation" then -- a function may stand for a layer, or for a method
        own = own and not is_users(value)
      end
    end
  end
  walk(model)
  return {parts = parts, writes = writes, own = own}
end

---@param a any[]
---@param b any[]
---@return boolean
local function same(a, b)
  for i = 1, math.max(#a, #b) do
    if not rawequal(a[i], b[i]) then
      return false
    end
  end
  return true
end

---What a model keeps from one call to the next.
---@class tide.Kept
---@field made_for any[] the options that shaped it
---@field parts any[] the model's
---@field wanted tide.Demand the sizes that calls have asked for
---@field sizes tide.RunnerSizes those that it has
---@field runner? tide.PagedRunner
---@field pages? tide.Pages after a call with `reuse`
---@field writes? integer to the model's tensors, at that call

---Leaves on the shelf what serves a call: that of earlier calls, or the sizes of something that serves those too.
---@param shelf {kept: tide.Kept?}
---@param model tide.Module
---@param demand tide.Demand
---@param options tide.GenerateOptions
---@param parts any[]
local function make_room(shelf, model, demand, options, parts)
  local fixed = options.cache_tokens and math.ceil(options.cache_tokens / sizes.PAGE)
  local made_for = {options.chunk, fixed or false, options.reuse or false}
  local old = shelf.kept and same(shelf.kept.made_for, made_for) and same(shelf.kept.parts, parts) and shelf.kept.wanted
  if old and old.slots >= demand.slots and old.width >= demand.width and old.pages >= (fixed or demand.pages)
    and not sizes.is_outgrown(shelf.kept.sizes, model) then
    return
  end
  local step = sizes.rounded(demand.pages) / 8 -- room to spare, as the next call will differ a little
  local wanted = util.merged(demand,
    {pages = fixed or math.max(math.ceil((math.floor(demand.pages / step) + 1) * step), demand.width)})
  for _, key in ipairs {"slots", "width", "pages"} do
    wanted[key] = math.max(wanted[key], old and old[key] or 0)
  end
  shelf.kept = nil
  local made = sizes.choose(model, wanted, options)
  if made.full then -- garbage, such as the old cache, must count as free
    jit.flush()
    collectgarbage()
    collectgarbage()
    made = sizes.choose(model, wanted, options)
  end
  shelf.kept = {made_for = made_for, parts = parts, wanted = wanted, sizes = made}
end

---@param runner tide.Runner
---@param requests tide.Request[]
---@param options tide.GenerateOptions
---@param take function
---@param finish fun(ok: boolean)
local function serve(runner, requests, options, take, finish)
  util.finally(function(ok)
    if not ok then -- a step may be queued, and its fault would be blamed on a later call
      pcall(native.synchronize)
    end
    finish(ok)
  end, pcall(schedule, runner, requests, runner.sampler:start(options), take))
end

---@param model tide.Module
---@param requests tide.Request[]
---@param slots integer
---@param options tide.GenerateOptions
---@param take function
---@param found tide.Survey
local function serve_paged(model, requests, slots, options, take, found)
  local shelf, demand = model[SHELF], sizes.demand(requests, slots)
  make_room(shelf, model, demand, options, found.parts)
  if shelf.kept.sizes.full and sizes.too_long(requests, shelf.kept.sizes) then -- it may fit once no model keeps a cache
    for other in pairs(native.spare) do
      other.kept = nil
    end
    make_room(shelf, model, demand, options, found.parts)
  end
  local kept = shelf.kept ---@type tide.Kept
  shelf.kept = nil -- so a call from a callback makes its own
  local refused, most = sizes.too_long(requests, kept.sizes)
  if refused then
    check.fail("generate: prompt %d can never fit: it has %d tokens and may draw %d more, but the cache has room for "
      .. "%d; lower max_tokens%s", refused.number, #refused.prompt, refused.limit, most,
      options.cache_tokens and ", or raise cache_tokens" or "")
  end
  local runner = kept.runner or new_paged(model, kept.sizes)
  runner:start(slots, demand.width, options, kept.writes == found.writes and kept.pages or nil)
  serve(runner, requests, options, take, function(ok)
    kept.runner, kept.pages, kept.writes = runner, ok and options.reuse and runner.pages or nil, found.writes
    runner.options, runner.sampler.options = nil, nil -- their callbacks may hold much
    shelf.kept = kept
  end)
end

---@param model tide.Module
---@return tide.PagedRunner? # the one that it keeps
function engine.runner_of(model)
  return model[SHELF] and model[SHELF].kept and model[SHELF].kept.runner
end

---Runs requests to their ends. The model must be in eval mode.
---@param model tide.Module
---@param device tide.Device
---@param requests tide.Request[] at least one
---@param options tide.GenerateOptions checked, and with its defaults
---@param take fun(request: tide.Request, id: integer, log_prob: number?) sets `details.reason` to end the request
function engine.run(model, device, requests, options, take)
  if not model[SHELF] then
    model[SHELF] = setmetatable({}, Shelf)
    native.spare[model[SHELF]] = true
  end
  local found, hooked = survey(model), module.has_hooks(model)
  local slots = math.min(#requests, options.batch --[[@as integer]])
  if not hooked and (model.paged == true or model.paged == nil and found.own) then
    serve_paged(model, requests, slots, options, take, found)
  else
    serve(new_padded(model, slots, device, not hooked), requests, options, take, function() end)
  end
end

return engine
