-- tide.bench: times Lua functions, alone or against each other over a grid.
local check = require "tide.check"
local native = require "tide.native"
local report = require "tide.report"
local results = require "tide.bench.results"
local tide = require "tide"
local timer = require "tide.bench.timer"
local util = require "tide.util"

local LEAST_SAMPLES, MOST_SAMPLES, MOST_POINTS = 5, 1000, 100000

---@class tide.BenchOptions: tide.TimingOptions
---@field name? string labels the result, and matches it with a saved one
---@field flops? number the work of one call, which gives the result `tflops` and `matmul_share`
---@field bytes? number what one call reads and writes, which gives it `gbps` and `copy_share`

---Times a function, and gives the median and spread for one call, in a result that prints itself.
---
---Example:
---    local x = tide.randn {256, 256}
---    print(tide.bench(function() return x:matmul(x) end, {flops = 2 * 256 ^ 3}))
---@class tide.bench
---@overload fun(fn: function, options?: tide.BenchOptions): tide.BenchResult
local bench = {collect = results.collect, load = results.load}

---@param problem any
---@return string # its first line; Ctrl-C is raised again
local function failure_text(problem)
  if tostring(problem):find("^interrupted") then
    error(problem, 0)
  end
  return report.utf8(tostring(problem):match("[^\n]*"))
end

---@param sorted number[]
---@param share number
---@return number
local function quantile(sorted, share)
  local at = 1 + share * (#sorted - 1)
  return sorted[math.floor(at)] + at % 1 * (sorted[math.ceil(at)] - sorted[math.floor(at)])
end

---@param result tide.BenchResult gets the figures
---@param timing tide.Timer
---@param times number[]
---@param work {flops: number?, bytes: number?, flush: boolean?}
---@return tide.BenchResult result
local function summarise(result, timing, times, work)
  table.sort(times)
  local median = quantile(times, 0.5)
  result.seconds, result.min, result.max, result.samples = median, times[1], times[#times], #times
  result.spread = median > 0 and (quantile(times, 0.75) - quantile(times, 0.25)) / median or 0
  result.mode, result.device, result.calls, result.flush = timing.mode, timing.device, timing.calls, work.flush or false
  if median > 0 and (work.flops or work.bytes) then
    result.tflops, result.gbps = work.flops and work.flops / median / 1e12, work.bytes and work.bytes / median / 1e9
    local ok, limits = pcall(bench.limits, timing.device) -- with no memory left for that, the shares are left out
    if ok then
      result.matmul_share = result.tflops and result.tflops / limits.tflops
      result.copy_share = result.gbps and result.gbps / limits.gbps
    else
      failure_text(limits)
    end
  end
  return setmetatable(result, results.Result)
end

---@param options tide.TimingOptions
---@param functions integer how many share the time
---@return fun(): integer? # an iterator over the rounds of sampling
local function rounds(options, functions)
  local round, finish = 0, native.clock() + (options.seconds or 0.2) * functions
  return function()
    round = round + 1
    local more = round <= LEAST_SAMPLES or round <= MOST_SAMPLES and native.clock() < finish
    return (options.samples and round <= options.samples or not options.samples and more) and round or nil
  end
end

local check_options = check.options "tide.BenchOptions"

---The same as calling `tide.bench`.
---@param fn function
---@param options? tide.BenchOptions
---@return tide.BenchResult
function bench.time(fn, options)
  check.callable("bench", "fn", fn)
  options = check_options("bench", options)
  timer.check("bench", options)
  check.number("bench", "flops", options.flops or 0, 0)
  check.number("bench", "bytes", options.bytes or 0, 0)
  local timing, times = timer.prepare("bench", fn, options), {}
  for round in rounds(options, 1) do
    times[round] = timing.sample()
  end
  return summarise({name = options.name}, timing, times, options)
end

local known_limits = {}

---The device's copy bandwidth (bytes read plus bytes written) and its rate on a large matmul, in bf16 on the GPU and
---f32 on the CPU. They are measured on first use, which on the GPU takes 2 GiB and about a second.
---@param device? tide.Device by default the default device
---@return {gbps: number, tflops: number}
function bench.limits(device)
  device = device or native.default_device()
  local sizes = check.choice("limits", "device", device, {cuda = {2 ^ 28, 8192, "bf16"}, cpu = {2 ^ 24, 512, "f32"}})
  ---@param shape integer[]
  ---@param dtype tide.Dtype
  ---@param use fun(a: tide.Tensor, b: tide.Tensor)
  ---@return number seconds
  local function measure(shape, dtype, use)
    local a = device == "cpu" and tide.ones(shape, {dtype = dtype, device = device})
      or tide.randn(shape, {dtype = dtype, device = device, generator = tide.Generator(0)}) -- ones draw less power
    local b = a:clone()
    local seconds = bench.time(function()
      use(a, b)
    end, {samples = 7, batch = 0.01, pause = device == "cuda" and 0.02 or nil}).min --[[@as number]]
    native.release(a)
    native.release(b)
    return seconds
  end
  local count, side, dtype = unpack(sizes)
  known_limits[device] = known_limits[device] or {
    gbps = 8 * count / measure({count}, "f32", native.kernels.copy) / 1e9,
    tflops = 2 * side ^ 3 / measure({side, side}, dtype, function(a, b)
      native.release(native.kernels.linear_forward(a, b))
    end) / 1e12,
  }
  return {gbps = known_limits[device].gbps, tflops = known_limits[device].tflops}
end

---@param grid table<string, any[]>
---@return {name: string?, values: table}[] # every combination, in the order of the sorted names
local function points_of(grid)
  local points = {{values = {}}}
  for _, key in ipairs(check.sorted_keys(grid)) do
    local list, longer = grid[key], {}
    check.that(type(list) == "table" and list[1] ~= nil, "sweep", "grid." .. key, "a list of values", list or grid)
    check.list("sweep", "grid." .. key, list)
    if #points * #list > MOST_POINTS then
      check.fail("sweep: the grid has more than %d points", MOST_POINTS)
    end
    for _, point in ipairs(points) do
      for _, value in ipairs(list) do
        local plain = type(value) == "string" or type(value) == "boolean" or type(value) == "number"
        check.that(plain, "sweep", "each value of grid." .. key, "a number, a string or a boolean", value)
        local name = (point.name and point.name .. " " or "") .. key .. "=" .. tostring(value)
        longer[#longer + 1] = {name = name, values = util.merged(point.values, {[key] = value})}
      end
    end
    points = longer
  end
  return points
end

---@param config tide.SweepConfig
---@param point {name: string?, values: table}
---@param names string[] of the contenders
---@param list tide.BenchResult[] gets a result for each
local function sweep_point(config, point, names, list)
  local entries, work = {}, {flush = config.flush}
  for _, key in ipairs {"flops", "bytes"} do
    work[key] = type(config[key]) == "function" and config[key](point.values) or config[key]
    check.number("sweep", key, work[key] or 0, 0)
  end
  ---@param entry table
  ---@param action function
  local function attempt(entry, action)
    if not entry.error then
      local ok, problem = pcall(action)
      entry.error = not ok and failure_text(problem) or nil
    end
  end
  for i, name in ipairs(names) do
    entries[i] = {times = {}}
    attempt(entries[i], function()
      local fn = config.contenders[name](point.values)
      check.callable("sweep", "what a contender returns", fn)
      entries[i].timing = timer.prepare("sweep", fn, config)
    end)
  end
  for round in rounds(config, #names) do
    for turn = 1, #names do -- each round starts with another contender
      local entry = entries[(round + turn - 2) % #names + 1]
      attempt(entry, function()
        entry.times[round] = entry.timing.sample()
      end)
    end
  end
  for i, entry in ipairs(entries) do
    local result = {name = point.name, point = point.values, contender = names[i], error = entry.error}
    list[#list + 1] = entry.error and setmetatable(result, results.Result)
      or summarise(result, entry.timing, entry.times, work)
  end
end

---@class tide.SweepConfig: tide.TimingOptions
---@field grid? table<string, (number|string|boolean)[]> the values of each parameter; at most 100,000 points
---@field contenders table<string, fun(point: table): function> by name
---@field flops? number|fun(point: table): number the work of one call
---@field bytes? number|fun(point: table): number what one call reads and writes

local check_config = check.options "tide.SweepConfig"

---Times several contenders at every point of a grid. A contender takes the point, makes its inputs, and returns the
---function to time. Their samples alternate, so that drift is shared. One that fails at a point is recorded as failed.
---
---Example:
---    print(tide.bench.sweep {grid = {n = {64, 128}}, contenders = {
---      square = function(p) local x = tide.randn {p.n} return function() return x * x end end,
---      power = function(p) local x = tide.randn {p.n} return function() return x ^ 2 end end,
---    }})
---@param config tide.SweepConfig
---@return tide.BenchRun
function bench.sweep(config)
  config = check_config("sweep", config)
  timer.check("sweep", config)
  local contenders, list = config.contenders, {}
  check.that(contenders and next(contenders), "sweep", "contenders", "a table of functions by name", contenders)
  for name, contender in pairs(contenders) do
    check.that(type(name) == "string", "sweep", "each contender's name", "a string", name)
    check.callable("sweep", "contenders." .. name, contender)
  end
  for _, point in ipairs(points_of(config.grid or {})) do
    sweep_point(config, point, check.sorted_keys(contenders), list)
  end
  return results.collect(list)
end

return setmetatable(bench --[[@as table]], {
  __call = function(_, fn, options)
    return bench.time(fn, options)
  end,
})
