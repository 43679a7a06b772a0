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

-- A model's key for a table whose field `kept` is its runner. The runner refers to the model, so a weak table would
-- never let either go. Having a metatable, and one of the library's, keeps it out of walks through the model.
local SHELF, Shelf = {}, {__tostring = function() return "what generate keeps" end}

local SEE_LAYOUT = {"forward", "new_cache", "embed", "layout", "attend", "project"}

---@class tide.Survey
---@field parts any[] every key and value in the model
---@field writes integer to its tensors, so far
---@field own boolean whether all the code that sees its tokens' layout is tide's

---@param model tide.Module
---@return tide.Survey
local function survey(model)
  local parts, seen, writes, own = {watch.world.changes}, {}, 0, true
  ---@param holder table
  local function walk(holder)
    local is_module = module.is_module(holder)
    seen[holder] = true
    for _, name in ipairs(is_module and SEE_LAYOUT or {}) do
      own = own and (type(holder[name]) ~= "function" or variables.of_library[holder[name]])
    end
    for key, value in pairs(holder) do
      parts[#parts + 1], parts[#parts + 2] = key, value
      if native.is_tensor(value) then
        writes = writes + native.write_count(value)
      elseif type(value) == "table" and not seen[value] and (module.is_module(value) or not getmetatable(value)) then
        walk(value)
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

---Takes the model's runner off its shelf, or makes a larger one.
---@param shelf table
---@param model tide.Module
---@param requests tide.Request[]
---@param options tide.GenerateOptions
---@param found tide.Survey
---@return table kept the runner, what it was made for, and after a call with `reuse` its pages
local function prepare(shelf, model, requests, options, found)
  local slots = math.min(options.batch, #requests)
  local width, pages = sizes.demand(requests, slots)
  local fixed = options.cache_tokens and math.ceil(options.cache_tokens / sizes.PAGE)
  local wanted = {slots = sizes.rounded(slots), width = width, pages = fixed or pages}
  local kept, made_for = shelf.kept, {options.chunk, fixed or false, options.reuse or false}
  shelf.kept = nil -- so a call from a callback makes its own
  kept = kept and same(kept.made_for, made_for) and same(kept.parts, found.parts) and kept or nil
  local old = kept and kept.wanted
  if not (old and old.slots >= wanted.slots and old.width >= width and old.pages >= wanted.pages) then
    local step = sizes.rounded(pages) / 8 -- room to spare, as the next call will differ a little
    wanted.pages = fixed or math.max(math.ceil((math.floor(pages / step) + 1) * step), width)
    for key, size in pairs(old or {}) do
      wanted[key] = math.max(wanted[key], size)
    end
    kept = nil -- luacheck: ignore 311 (its memory must count as free)
    local made = sizes.choose(model, wanted, options)
    if made.full then
      collectgarbage()
      collectgarbage()
      made = sizes.choose(model, wanted, options)
    end
    kept = {sizes = made, wanted = wanted, made_for = made_for, parts = found.parts}
  end
  local refused, most = sizes.too_long(requests, kept.sizes)
  if refused then
    check.fail("generate: prompt %d can never fit: it has %d tokens and may draw %d more, but the cache has room for "
      .. "%d; lower max_tokens%s", refused.number, #refused.prompt, refused.limit, most,
      fixed and ", or raise cache_tokens" or "")
  end
  kept.runner = kept.runner or new_paged(model, kept.sizes)
  kept.runner:start(slots, width, options, kept.writes == found.writes and kept.pages or nil)
  kept.pages = nil
  return kept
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

---Runs requests to their ends. The model must be in eval mode.
---@param model tide.Module
---@param device tide.Device
---@param requests tide.Request[] at least one
---@param options tide.GenerateOptions checked, and with its defaults
---@param take fun(request: tide.Request, id: integer, log_prob: number?) sets `details.reason` to end the request
function engine.run(model, device, requests, options, take)
  model[SHELF] = model[SHELF] or setmetatable({}, Shelf)
  local shelf, found, hooked = model[SHELF], survey(model), module.has_hooks(model)
  if hooked or not (model.paged == true or model.paged == nil and found.own) then
    local runner = new_padded(model, math.min(options.batch, #requests), device, not hooked)
    return serve(runner, requests, options, take, function() end)
  elseif shelf.kept and shelf.kept.runner.model ~= model then -- a clone starts with its original's shelf
    model[SHELF] = nil
    return engine.run(model, device, requests, options, take)
  end
  local kept = prepare(shelf, model, requests, options, found)
  serve(kept.runner, requests, options, take, function(ok)
    kept.pages, kept.writes = ok and options.reuse and kept.runner.pages or nil, found.writes
    kept.runner.options, kept.runner.sampler.options = nil, nil -- their callbacks may hold much
    shelf.kept, native.spare[shelf] = kept, true
  end)
end

---@param model tide.Module
---@return tide.PagedRunner? # the one that it keeps
function engine.runner_of(model)
  return model[SHELF] and model[SHELF].kept and model[SHELF].kept.runner
end

return engine
