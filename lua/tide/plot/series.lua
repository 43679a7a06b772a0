-- Turns what users have (lists, tensors, metrics files, sweeps) into series of points.
local check = require "tide.check"
local files = require "tide.files"
local json = require "tide.json"
local native = require "tide.native"
local results = require "tide.bench.results"

local NAN = 0 / 0

---@class tide.Series
---@field name? string
---@field x? number[]|tide.Tensor by default 1, 2, 3...
---@field y number[]|tide.Tensor

---@param values any
---@param argument string
---@return number[]
local function numbers(values, argument)
  if native.is_tensor(values) then
    check.that(values:rank() <= 1, "plot", argument, "a tensor of one dimension (or use tide.plot.heatmap)", values)
    return native.kernels.reshape(native.kernels.clone(values, "f64", "cpu"), {values:numel()}):totable()
  end
  check.that(type(values) == "table", "plot", argument, "a list of numbers or a tensor", values)
  check.list("plot", argument, values)
  local list = {}
  for i, value in ipairs(values) do
    list[i] = native.is_tensor(value) and value:numel() == 1 and value:item() or value
    if type(list[i]) ~= "number" then
      check.that(false, "plot", ("entry %d of %s"):format(i, argument), "a number", value)
    end
  end
  return list
end

---@param path string
---@param options tide.PlotOptions
---@return tide.Series[]
---@return string x_label
local function from_metrics(path, options)
  local x_key, by_key, wanted, list = options.x or "step", {}, {}, {}
  local number, has_records = 0, false
  for line, ending in files.read_text("plot", path):gmatch("([^\n]*)(\n?)") do
    number = number + 1
    local record = native.json_decode(line)
    if json.is_object(record) then
      has_records = true
    elseif line:find("%S") and (ending ~= "" or not has_records) then -- the last may be half written
      files.refuser("plot", path)("line %d is not a JSON object", number)
    end
    for key, value in pairs(json.is_object(record) and type(record[x_key]) == "number" and record or {}) do
      if type(value) == "number" or value == json.null then -- JSON has no NaN, and writes null
        by_key[key] = by_key[key] or {name = key, x = {}, y = {}}
        table.insert(by_key[key].x, record[x_key])
        table.insert(by_key[key].y, value == json.null and NAN or value)
        wanted[key] = key:find("loss") and true
      end
    end
  end
  if has_records and not by_key[x_key] then
    files.refuser("plot", path)("no line has a number under '%s'; name another key with the option x", x_key)
  end
  local keys = options.y or check.sorted_keys(wanted)
  keys = type(keys) == "table" and keys or {keys}
  for i, key in ipairs(keys[1] and keys or {"loss"}) do
    list[i] = has_records and check.choice("plot", "y", key, by_key) or nil
  end
  return list, x_key
end

---One series for each contender and each setting of the other parameters.
---@param run tide.BenchRun
---@param options tide.PlotOptions
---@return tide.Series[]
---@return string x_label
---@return string y_label
local function from_sweep(run, options)
  local first, varying, numeric = run.results[1] and run.results[1].point or {}, {}, {}
  for _, result in ipairs(run.results) do
    for key, value in pairs(result.point or {}) do
      varying[key] = varying[key] or value ~= first[key] or nil
      numeric[key] = type(value) == "number" or nil
    end
  end
  local x_key = options.x
  for _, keys in ipairs {varying, numeric} do
    for _, key in ipairs(check.sorted_keys(keys)) do
      x_key = x_key or numeric[key] and key or nil
    end
  end
  if not x_key then
    check.fail("plot: the run has no parameter with numbers as values to put on the x axis")
  end
  check.choice("plot", "x", x_key, numeric)
  local y_key, list, by_name = options.y or "seconds", {}, {}
  local y_label = check.choice("plot", "y", y_key, {seconds = "seconds", tflops = "TFLOP/s", gbps = "GB/s"})
  for _, result in ipairs(run.results) do
    local name, point = result.contender or "", result.point or {}
    for _, key in ipairs(check.sorted_keys(varying)) do
      name = key == x_key and name or ("%s %s=%s"):format(name, key, point[key])
    end
    if not by_name[name] then
      by_name[name] = {name = name, x = {}, y = {}}
      list[#list + 1] = by_name[name]
    end
    table.insert(by_name[name].x, type(point[x_key]) == "number" and point[x_key] or NAN)
    table.insert(by_name[name].y, result[y_key] or NAN)
  end
  return list, x_key, y_label
end

local check_series = check.options "tide.Series"

---@param data any
---@param options tide.PlotOptions
---@return {name: string?, x: number[]?, y: number[]}[]
---@return string? x_label
---@return string? y_label
return function(data, options)
  if type(data) == "string" then
    return from_metrics(data, options)
  elseif getmetatable(data) == results.Run then
    return from_sweep(data, options)
  end
  check.that(type(data) == "table" or native.is_tensor(data), "plot", "data", "a list, a tensor, a file or a run", data)
  if options.x or options.y then
    check.fail("plot: the options x and y name keys of a file or a sweep; give points as {x = xs, y = ys}")
  end
  local given, list = {}, {}
  local head = type(data) == "table" and data[1]
  if type(head) == "table" or native.is_tensor(head) and native.numel(head --[[@as tide.Tensor]]) ~= 1 then
    check.list("plot", "data", data)
    given = data
  elseif head == nil and next(data) and not data.y then
    for i, name in ipairs(check.sorted_keys(data)) do
      local entry = type(data[name]) == "table" and data[name].y and data[name] or {y = data[name]}
      given[i] = {name = name, x = entry.x, y = entry.y or false}
    end
  else
    given = {data}
  end
  for i, entry in ipairs(given) do
    entry = type(entry) == "table" and entry.y ~= nil and check_series("plot", entry) or {y = entry}
    list[i] = {name = entry.name, x = entry.x and numbers(entry.x, "x"), y = numbers(entry.y, entry.name or "y")}
    if list[i].x and #list[i].x ~= #list[i].y then
      check.fail("plot: x has %d values, but y has %d", #list[i].x, #list[i].y)
    end
  end
  return list
end
