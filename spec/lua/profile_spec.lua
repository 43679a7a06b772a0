local json = require "tide.json"
local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"

local function line_here(offset)
  local frame = debug.getinfo(2, "Sl")
  return frame.short_src .. ":" .. frame.currentline + offset
end

-- The calls of the rows that have these fields.
local function calls(profile, fields)
  local total = 0
  for _, row in ipairs(profile.rows) do
    local fits = true
    for key, value in pairs(fields) do
      fits = fits and (row[key] or false) == value
    end
    total = total + (fits and row.calls or 0)
  end
  return total
end

-- The number of slices on each track of the trace, none of which may overlap.
local function slices_by_track(profile)
  local path, counts, ends = support.temporary_file(), {}, {}
  profile:save(path)
  for _, event in ipairs(json.read("spec", path).traceEvents) do
    if event.ph == "X" then
      assert.is_true(event.ts >= (ends[event.tid] or event.ts), event.name .. " overlaps the slice before it")
      counts[event.tid], ends[event.tid] = (counts[event.tid] or 0) + 1, event.ts + event.dur
    end
  end
  return counts
end

describe("tide.profile", function()
  support.on_both("gives each kernel's op and line, forward and backward", function()
    local x, w = tide.randn {64, 64}, tide.randn({64, 64}, {requires_grad = true})
    local product_line, tanh_line = line_here(3), line_here(4)
    local profile = tide.profile(function()
      for _ = 1, 3 do
        local y = x:matmul(w)
        y = y:tanh()
        y:sum():backward()
      end
    end)
    assert.equal(3, calls(profile, {op = "tanh", place = tanh_line, backward = false}))
    assert.is_true(calls(profile, {backward = "tanh", place = tanh_line}) >= 3)
    assert.is_true(calls(profile, {op = "matmul", place = product_line, backward = false}) >= 3)
    assert.is_true(calls(profile, {op = "matmul", place = product_line, backward = "matmul"}) >= 3)
    assert.equal(0, calls(profile, {op = "-"}))
    assert.equal(#profile.events, calls(profile, {}))
    for i = 2, #profile.rows do
      assert.is_true(profile.rows[i - 1].seconds >= profile.rows[i].seconds)
    end
    assert.matches("matmul (backward of matmul)", tostring(profile), 1, true)
    assert.matches(("(%d more rows)"):format(#profile.rows - 1), profile:table(1), 1, true)
    assert.matches("f32[64,64] f32[64,64]", profile:timeline(), 1, true)
  end)

  support.on_cpu("names a model's line, and the function of a tail call", function()
    local model = tide.models.GPT {vocab = 5, context = 4, layers = 1, heads = 1, width = 8}
    local ids = tide.randint(0, 5, {1, 4})
    assert.matches("attention_forward +lua/tide/models/", tide.profile(function()
      model(ids)
    end):table(100))
    assert.equal(1, calls(tide.profile(function() return ids:abs() end), {place = line_here(0)}))
  end)

  support.on_both("sees inside captured functions, or their replays on request", function(device)
    local total = tide.zeros {4}
    local step = tide.capture(function(x)
      total:add_(x:exp())
      return total
    end)
    local function run()
      step(tide.zeros {4})
    end
    for _ = 1, 3 do
      run()
    end
    local op = device == "cuda" and "fused exp add" or "exp"
    assert.equal(1, calls(tide.profile(run), {op = op, place = line_here(-10)}))
    assert.equal(device == "cuda" and 1 or 0, calls(tide.profile(run, {graphs = true}), {op = "replay"}))
    assert.same({6, 6, 6, 6}, step(tide.zeros {4}):totable())
  end)

  support.on_both("writes a trace with a track for each side", function(device)
    local path, x = support.temporary_file(), tide.ones {4}
    tide.profile(function()
      x:exp()
    end, {trace = path})
    local tracks = {}
    for _, event in ipairs(json.read("spec", path).traceEvents) do
      if event.ph == "X" then
        assert.is_true(event.ts > -1e3 and event.ts < 6e7 and event.dur > 0)
        tracks[event.tid] = event.args.op
      end
    end
    assert.same({"exp", device == "cuda" and "exp" or nil}, tracks)
  end)

  support.on_cpu("leaves out the wait of a kernel that was launched early, but not a transfer's overlap", function()
    local recorded = {}
    for i, event in ipairs {{"c", 4, 17}, {"a", 0, 10}, {"b", 2, 13}, {"ncclDevKernel", 5, 16}, {"d", 20, 21}} do
      recorded[i] = {kernel = event[1], start = event[2] * 1e-6, seconds = (event[3] - event[2]) * 1e-6, launch = i}
    end
    local start_trace, stop_trace = native.start_trace, native.stop_trace
    native.start_trace, native.stop_trace = function() end, function() return recorded, {} end
    local ok, profile = pcall(tide.profile, function() end, {device = "cuda"})
    native.start_trace, native.stop_trace = start_trace, stop_trace
    assert(ok, profile)
    local seen = {}
    for i, event in ipairs(profile.events) do
      seen[i] = ("%s %g %g %g"):format(event.kernel, event.start * 1e6, event.seconds * 1e6, (event.waited or 0) * 1e6)
    end
    assert.same({"a 0 10 0", "ncclDevKernel 5 11 0", "b 10 3 8", "c 13 4 9", "d 20 1 0"}, seen)
    assert.near(29e-6, profile.seconds, 1e-12)
    assert.near(21e-6, profile.span, 1e-12)
    assert.same({[2] = 4, [3] = 1}, slices_by_track(profile))
  end)

  support.on_gpu("counts no time twice in a graph whose launches overlap", function()
    local x = tide.zeros {2 ^ 16}
    local step = tide.capture(function()
      for _ = 1, 40 do
        x:add_(1)
      end
    end, {fuse = false})
    for _ = 1, 3 do
      step()
    end
    local profile = tide.profile(function() step() end, {graphs = true})
    assert.is_true(#profile.events >= 40)
    assert.is_true(profile.seconds <= profile.span + 1e-9)
    assert.equal(#profile.events, slices_by_track(profile)[2])
  end)

  support.on_both("is off again after an error, and refuses bad uses", function()
    local x = tide.ones {4}
    local function profiling(fn, options)
      return function()
        tide.profile(fn, options)
      end
    end
    support.fails(profiling(function() x:reshape {3} end), line_here(0) .. ": reshape: shape [3] does not fit")
    support.fails(profiling(profiling(print)), "profile: tide.profile or tide.anomaly is already running")
    support.fails(tide.capture(profiling(print)), "inside a captured function")
    support.fails(coroutine.wrap(profiling(coroutine.yield)), "yield")
    support.fails(profiling(3), "profile: fn must be")
    support.fails(profiling(error, {trace = "spec/missing/trace.json"}), "cannot write spec/missing/trace.json")
    support.fails(profiling(print, {graph = true}), "did you mean 'graphs'")
    local profile = tide.profile(function() end)
    x:exp()
    assert.same({{}, {}}, {profile.ops, profile.rows})
    assert.matches("0 %a+ on", profile:timeline())
  end)
end)
