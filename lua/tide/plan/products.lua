-- Reads the ops that are one matrix product, whichever way they were called.
local formulas = require "tide.plan.formulas"
local views = require "tide.plan.views"

---@class tide.Matrices
---@field a tide.View [rows,depth]
---@field b tide.View [depth,columns]
---@field result tide.View [rows,columns]
---@field next_a? tide.View the factors of a second term
---@field next_b? tide.View
---@field bias? tide.View
---@field is_added? boolean the result was there before

---For each op: a, with any leading dimensions, b, and the other fields.
---@type table<string, fun(...: any): tide.View?, tide.View?, table?>
local factors_of = {}

---@param x tide.View
---@param weight tide.View
---@param bias? tide.View
---@return tide.View, tide.View, table
function factors_of.linear_forward(x, weight, bias)
  return x, views.transposed(weight), {bias = bias}
end

---@param a tide.View
---@param b tide.View
---@param options? table
---@return tide.View?, tide.View?, table?
function factors_of.matmul(a, b, options)
  local into = options and options.into
  return #b.shape == 2 and formulas.has_only(options, "into") and a or nil, b, {result = into, is_added = into ~= nil}
end

---@param a tide.View
---@param b tide.View
---@param next_a tide.View
---@param next_b tide.View
---@param bias? tide.View
---@return tide.View, tide.View, table
function factors_of.matmul_pair(a, b, next_a, next_b, bias)
  return a, b, {next_a = next_a, next_b = next_b, bias = bias}
end

---@param step tide.Step
---@return tide.Matrices?
local function read(step)
  if not factors_of[step.name] then
    return nil
  end
  local a, b, found = factors_of[step.name](unpack(step.arguments, 1, step.arguments.n))
  if not (a and b and found) or views.count(a.shape) * views.count(b.shape) == 0 then
    return nil
  end
  local rows, columns, result = views.count(a.shape) / b.shape[1], b.shape[2], found.result or step.results[1]
  found.a, found.b = views.as_matrix(views.access(a, a.shape), rows, b.shape[1]), b
  found.result = views.new(result.storage, result.dtype, result.offset, {rows, columns}, {columns, 1})
  return found.a and found
end

---@param users tide.Step[] those of the storage
---@param storage tide.Storage
---@param after tide.Step
---@param last tide.Step
---@return boolean # whether one of the steps between the two, or the last, writes to it
local function is_written(users, storage, after, last)
  for _, step in ipairs(users) do
    for _, written in ipairs(after.position < step.position and step.position <= last.position and step.writes or {}) do
      if written == storage then
        return true
      end
    end
  end
  return false
end

return {read = read, is_written = is_written}
