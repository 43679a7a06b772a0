-- Times one function: warms it up, chooses a batch size, and then gives one sample at a time.
local capture = require "tide.capture"
local check = require "tide.check"
local native = require "tide.native"

local kernels = native.kernels

local timer = {}

local GPU_WARMUP_CALLS = 33 -- a matmul is tuned on its 32nd use
local CPU_WARMUP_CALLS = 3 -- a captured function replays from its third call
local WARMUP_SECONDS = 2
local FLUSH_BYTES = 2 ^ 28 -- at least twice any card's L2
local MOST_FLUSHES = 100 -- in a batch; each takes three marks, and all must fit the GPU's queue
local MOST_IN_GRAPH, MOST_CALLS = 32, 1e8
local MOST_DELAY = 0.02

---@class tide.TimingOptions
---@field mode? "events"|"graph"|"clock" "events" is the GPU's time alone, and the default if fn uses the GPU; "graph"
---  is the same with fn replayed as a graph; "clock" counts the host's time too
---@field flush? boolean writes 256 MiB before each call, to clear the cache; each call is then timed without the flush
---@field warmup? integer untimed calls, of which there is always one; by default 3 on the CPU, and on the GPU 33,
---  which covers compilation and matmul tuning, or as few as 3 if they take 2 s
---@field seconds? number how long to sample, with 5 to 1,000 samples; by default 0.2
---@field samples? integer a fixed number of samples, instead of `seconds`
---@field batch? number about how many seconds a sample lasts; by default 0.002
---@field calls? integer the least number of calls in a sample; by default 1
---@field pause? number seconds of rest before each sample, in which the card cools; by default 0

---@class tide.Timer
---@field mode string
---@field device tide.Device
---@field calls integer in each sample
---@field sample fun(): number seconds for one call

-- Two stopwatches. The GPU's marks are places in its queue; the host's wait for the GPU.
local moments = {}
local ON_HOST = {
  mark = function(mark)
    native.synchronize()
    moments[mark] = native.clock()
  end,
  between = function(from, to)
    return moments[to] - moments[from]
  end,
}
local ON_GPU = native

---@param name string the function
---@param options tide.TimingOptions
function timer.check(name, options)
  check.choice(name, "mode", options.mode or "clock", {events = true, graph = true, clock = true})
  for key, least in pairs {warmup = 0, samples = 1, calls = 1} do
    check.integer(name, key, options[key] or least, least)
  end
  for _, key in ipairs {"seconds", "batch", "pause"} do
    check.number(name, key, options[key] or 0, 0, 3600)
  end
  if options.flush and (options.calls or 1) > MOST_FLUSHES then
    check.fail("%s: with flush, calls must be at most %d, got %d", name, MOST_FLUSHES, options.calls)
  elseif native.inside_capture() then
    check.fail("%s: it cannot run inside a captured function; give it the captured function instead", name)
  end
end

---@param fn function
---@param count integer
local function repeatedly(fn, count)
  for _ = 1, count do
    fn()
  end
end

---@param fn function
---@param calls? integer
---@return tide.Device # where fn does its work
local function warm_up(fn, calls)
  local uses = native.gpu_uses()
  fn() -- compiles the kernels, and is never timed
  native.synchronize()
  local device, start = native.gpu_uses() == uses and "cpu" or "cuda", native.clock()
  for call = 2, calls or device == "cuda" and GPU_WARMUP_CALLS or CPU_WARMUP_CALLS do
    if not calls and call > CPU_WARMUP_CALLS and native.clock() - start > WARMUP_SECONDS then
      break
    end
    fn()
    native.synchronize()
  end
  return device
end

---Times `count` calls in a row, or each alone after a flush. Two marks with nothing between give the cost of a mark.
---@param stopwatch table
---@param fn function
---@param count integer
---@param flush? function
---@return number # seconds for one call
local function time_batch(stopwatch, fn, count, flush)
  local groups, total = flush and count or 1, 0
  for last = 3, 3 * groups, 3 do
    if flush then
      flush()
    end
    stopwatch.mark(last - 2)
    repeatedly(fn, count / groups)
    stopwatch.mark(last - 1)
    stopwatch.mark(last)
  end
  for last = 3, 3 * groups, 3 do
    total = total + stopwatch.between(last - 2, last - 1) - stopwatch.between(last - 1, last)
  end
  return math.max(total, 0) / count
end

---@param fn function
---@param enough number seconds
---@return number # seconds by the host's clock for one call, from a run that is long enough to tell
local function estimate(fn, enough)
  local count, seconds = 1, time_batch(ON_HOST, fn, 1)
  while seconds * count < enough and count < MOST_CALLS do
    count = count * 4
    seconds = time_batch(ON_HOST, fn, count)
  end
  return math.max(seconds, 1e-10)
end

---@param name string the function
---@param fn function
---@param options tide.TimingOptions
---@return tide.Timer
function timer.prepare(name, fn, options)
  local device = warm_up(fn, options.warmup)
  local mode = options.mode or device == "cuda" and "events" or "clock"
  if mode ~= "clock" and device == "cpu" then
    check.fail("%s: mode '%s' times the GPU, but the function does not use it; use mode 'clock'", name, mode)
  end
  local batch, flush = options.batch or 0.002, nil
  if options.flush then
    local buffer = kernels.empty({FLUSH_BYTES / 4}, "f32", device)
    flush = function() kernels.copy(0, buffer) end -- pushes everything else out of the device's cache
    flush()
  end
  local run, calls_in_run = fn, 1
  if mode == "graph" then -- several calls to a graph, as a replay takes longer to start than a kernel
    calls_in_run = flush and 1 or math.min(math.ceil(batch / estimate(fn, 0) + 1e-9), MOST_IN_GRAPH)
    run = capture(function()
      repeatedly(fn, calls_in_run)
    end, {fuse = false})
    repeatedly(run, CPU_WARMUP_CALLS)
  end
  local each = estimate(run, batch / 4) + (flush and estimate(flush, 0) or 0)
  local count = math.min(math.floor(batch / each), flush and MOST_FLUSHES or MOST_CALLS)
  count = math.max(count, math.ceil((options.calls or 1) / calls_in_run))
  local function sample()
    if options.pause then
      native.sleep(options.pause)
    end
    if mode ~= "clock" then -- the GPU starts only when the batch is queued, so it never waits for the host
      kernels.delay(math.min(1.5 * count * each + 2e-4, MOST_DELAY))
    end
    return time_batch(mode == "clock" and ON_HOST or ON_GPU, run, count, flush) / calls_in_run
  end
  return {mode = mode, device = device, calls = count * calls_in_run, sample = sample}
end

return timer
