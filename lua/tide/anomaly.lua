-- tide.anomaly: finds the op that makes the first NaN.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local observe = require "tide.observe"
local util = require "tide.util"

local kernels, release = native.kernels, native.release

-- After their output these give statistics for backward, with entries that are never written or read.
local FIRST_RESULT_ONLY = {
  attention_forward = true, add_norm_forward = true, parallel_add_norm_forward = true, cross_entropy_forward = true,
}

---@param x tide.Tensor
---@param test function a kernel that gives booleans
---@param lengths? tide.Tensor for x [B,L,H,D], the rows of each batch entry that count
---@return boolean # whether any element passes
local function any(x, test, lengths)
  if not dtypes.accumulator[x:dtype()] or x:numel() == 0 then
    return false
  end
  local flags = test(x)
  if lengths then
    local rows = kernels.empty({x:size(2)}, "i32", x:device())
    kernels.ramp(0, 1, rows)
    local used = kernels.lt(kernels.reshape(rows, {-1, 1, 1}), kernels.reshape(lengths, {-1, 1, 1, 1}))
    flags = kernels.logical_and(flags, used)
  end
  local found = kernels.max(flags):item()
  release(flags)
  return found == true or found == 1
end

---@param value any an argument, which may be a list of tensors or a table of options
---@param found (tide.Tensor|number)[] gets its tensors and numbers
---@param depth integer
local function gather(value, found, depth)
  if native.is_tensor(value) or type(value) == "number" then
    found[#found + 1] = value
  elseif type(value) == "table" and depth < 3 then
    for _, item in next, value do
      gather(item, found, depth + 1)
    end
  end
end

---@param name string the op
---@param arguments table with its length in `n`
---@return table<tide.Tensor, tide.Tensor> # for an attention's keys and values, how many of their rows it reads
local function rows_read(name, arguments)
  local at, options = ({attention_forward = 2, attention_backward = 3})[name], arguments[arguments.n]
  if not (at and type(options) == "table" and native.is_tensor(options.k_lengths)) then
    return {}
  end
  local lengths, k, v = options.k_lengths, arguments[at], arguments[at + 1]
  local fits = lengths:rank() == 1
  for i = 1, 2 do -- if they do not fit, the op is about to say so
    local x = select(i, k, v)
    fits = fits and native.is_tensor(x) and x:rank() == 4 and x:size(1) == lengths:size(1)
      and x:device() == lengths:device()
  end
  return fits and {[k] = lengths, [v] = lengths} or {}
end

---@param name string the op
---@param inputs (tide.Tensor|number)[]
local function blame(name, inputs)
  local place, backward = observe.origin()
  local described = {}
  for _, x in ipairs(inputs) do
    if type(x) ~= "number" and #described < 8 then
      described[#described + 1] = x:dtype() .. check.shape_text(x:shape())
        .. (any(x, kernels.isinf) and " with an infinity" or "")
    end
  end
  error(("%s: anomaly: %s%s made a NaN from inputs without one: %s"):format(place, name:gsub("_forward$", ""),
    backward and ", in the backward pass of " .. backward .. "," or "", table.concat(described, ", ")), 0)
end

---@param name string
---@param op function
---@param ... any
---@return any ... the op's results
local function inspect(name, op, ...)
  local arguments, inputs, clean = util.pack(...), {}, true
  local lengths, versions = rows_read(name, arguments), {}
  for i = 1, arguments.n do
    gather(arguments[i], inputs, 1)
  end
  for i, x in ipairs(inputs) do
    versions[i] = type(x) ~= "number" and native.write_count(x)
    clean = clean and not (versions[i] and any(x, kernels.isnan, lengths[x]) or x ~= x)
  end
  local results = util.pack(op(...))
  if name == "empty" then -- whatever was in that memory is nobody's NaN
    kernels.copy(0, results[1])
  elseif clean then
    local outputs = {unpack(results, 1, FIRST_RESULT_ONLY[name] and 1 or results.n)}
    for i, x in ipairs(inputs) do
      for at, output in pairs(outputs) do
        outputs[at] = not (versions[i] and native.shares_storage(output, x)) and output or nil -- a view makes nothing
      end
    end
    for i, x in ipairs(inputs) do
      outputs[-i] = versions[i] and native.write_count(x) ~= versions[i] and x or nil
    end
    for _, output in pairs(outputs) do
      if any(output, kernels.isnan) then
        blame(name, inputs)
      end
    end
  end
  return unpack(results, 1, results.n)
end

---Calls a function, and raises an error at the first op, forward or backward, that makes a NaN from inputs without one.
---The error gives the op, its inputs and its line. Every op's tensors are checked, and captured functions run op by op,
---so it is many times slower.
---
---Example:
---    print(pcall(tide.anomaly, function() return tide.tensor({1, -1}):log():sum() end))
---@param fn function
---@param ... any its arguments
---@return any ... its results
local function anomaly(fn, ...)
  observe.check("anomaly", fn)
  return observe.run(inspect, "unplanned", fn, ...)
end

return anomaly
