-- tide.explain: what the planner made of a function.
local observe = require "tide.observe"
local report = require "tide.report"
local util = require "tide.util"
local views = require "tide.plan.views"

---@param step tide.Step
---@return integer # that it reads and writes; for an op that is not fused, an estimate from its tensors
local function bytes_moved(step)
  local bytes = views.traffic(step.loads or {}) + views.traffic(not step.cast and step.stores or {})
  ---@param access tide.Access
  local function add(access) bytes = bytes + views.bytes(access) end
  for _, factor in ipairs(step.product and step.product.factors or {}) do
    add(views.access(factor, factor.shape))
  end
  if not step.members then
    views.replace(step.arguments, views.is, function(view) add(views.access(view, view.shape)) end)
  end
  for _, allocation in ipairs((step.cast or not step.members) and step.allocations or {}) do
    bytes = bytes + allocation.bytes
  end
  return bytes
end

---@param step tide.Step
---@return string ops
---@return string note
local function describe(step)
  if not step.members then
    return step.name, step.refusal and "has no epilogue: " .. step.refusal or "has a kernel of its own"
  end
  local names, note, loaded = {}, "", {}
  for _, storage in ipairs(step.reads) do
    loaded[storage] = true
  end
  for _, member in ipairs(step.members) do
    local apart = not member.is_repeat and member.apart
    names[#names + 1] = not member.is_swapped and (member.is_repeat and "(%s)" or "%s"):format(member.name) or nil
    if apart and note == "" and loaded[apart.from.formula.output.storage] then
      note = ("%s is apart from %s at %s: %s"):format(member.name, apart.from.name, apart.from.place, apart.reason)
    end
  end
  names[#names + 1] = step.cast and step.cast.name
  return table.concat(names, " "), note
end

---@param plan tide.Plan
---@return string
local function text_of(plan)
  local rows, total = {{"MB", "line", "ops", "note"}}, 0
  for i, step in ipairs(plan.steps) do
    local bytes, ops, note = bytes_moved(step), describe(step)
    local place = step.place .. (step.backward and " backward" or "")
    rows[i + 1], total = {("%.1f"):format(bytes / 1e6), place, ops, plan.fuses and note or ""}, total + bytes
  end
  return ("%s\n%d ops run as %d steps, which move about %.1f MB, in an arena of %.1f MiB"):format(
    report.table(rows, "rlll"), plan.traced_steps, #plan.steps, total / 1e6, plan.bytes / 2 ^ 20)
end

---Calls a function, and describes the plan of each captured function that it runs on the GPU. A row is one step: the
---megabytes that it moves, its lines, its ops, and why it was not fused with an op that makes its input. An op in
---brackets is computed again, which costs less than keeping its result.
---
---Example:
---    local unit = tide.capture(function(x) return x * x:square():mean(-1, {keepdim = true}):rsqrt() end)
---    print(tide.explain(unit, tide.randn {8, 64}))
---@param fn function
---@param ... any its arguments
---@return string
local function explain(fn, ...)
  observe.check("explain", fn)
  local texts = {}
  ---@param plan tide.Plan
  function observe.on_plan(plan)
    texts[#texts + 1] = plan.steps[1] and text_of(plan) or nil
  end
  util.finally(function() observe.on_plan = nil end,
    pcall(observe.run, function(_, op, ...) return op(...) end, "planned", fn, ...))
  return texts[1] and table.concat(texts, "\n\n") or "nothing was planned: no captured function used the GPU"
end

return explain
