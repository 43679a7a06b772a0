-- Bad values, and ways to spoil good ones. All choices come from math.random.
local check = require "tide.check"
local native = require "tide.native"
local tide = require "tide"

local junk = {}

local DTYPES = {"f64", "f32", "bf16", "f16", "f8e4m3", "f8e5m2", "i64", "i32", "u8", "bool"}
local SMALL = {0, -0.0, 1, -1, 2, 3, 4, 7, 9, -2, -9, 0.5, -1.5, 1e-300, 0 / 0, -math.huge, -2 ^ 31, -2 ^ 53, -2 ^ 63}
local LARGE = {2 ^ 31 - 1, 2 ^ 31, 2 ^ 32, 2 ^ 32 + 1, 2 ^ 40, 2 ^ 53, 2 ^ 62, 2 ^ 63, 2 ^ 64, 1e300, math.huge}
local STRINGS = {"", "x", "1", "a\0b", "\255\254", "%s%n", "cpu", "cuda", "f32", "bool", "i32", "none", ("w"):rep(9000)}
local SHAPES = {
  {}, {0}, {1}, {3}, {2, 3}, {3, 3}, {0, 3}, {3, 0}, {1, 1, 1}, {2, 3, 4}, {2, 0, 2, 4}, {2, 3, 2, 4},
  {1, 2, 1, 2, 1, 2, 1, 2}, {0, 2 ^ 40}, {2 ^ 40, 0},
}
-- Options that ask for an amount of work, where a large one rightly takes long.
local EFFORT = {
  steps = true, seconds = true, samples = true, warmup = true, pause = true, calls = true, accumulate = true,
  validation_batches = true, flush = true,
}

local function pick(list)
  return list[math.random(#list)]
end
junk.pick = pick

local function is_plain(value)
  return type(value) == "table" and not getmetatable(value)
end

-- In an order that does not change from run to run.
function junk.keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    return type(a) == type(b) and a < b or type(a) < type(b)
  end)
  return keys
end

local function number()
  return pick(math.random(3) == 1 and LARGE or SMALL)
end

local function tracked(x, on)
  x.requires_grad = on and x:dtype():find("f") ~= nil
  return x
end

local function tensor(shape, dtype, device)
  return tide.randint(0, 3, shape, {device = device}):to(dtype)
end

local MAKERS = {
  function() return nil end,
  function() return math.random(2) == 1 end,
  number,
  number,
  function() return pick(STRINGS) end,
  function() return {} end,
  function() return {number(), number()} end,
  function() return {unpack(pick(SHAPES))} end,
  function() return {junk.value(), junk.value()} end,
  function() return {[pick(STRINGS)] = junk.value()} end,
  function() return tracked(tensor(pick(SHAPES), pick(DTYPES)), math.random(2) == 1) end,
  function() return tracked(tensor(pick(SHAPES), "f32"), math.random(2) == 1) end,
  function()
    local result = junk.value()
    return function() return result end
  end,
  function()
    local cycle = {}
    cycle[pick {1, "x"}] = cycle
    return cycle
  end,
  function() return pick {io.stdin, coroutine.create(print), 1LL, tide.Generator(1), tide.nn.Linear(2, 2)} end,
}

function junk.value()
  return pick(MAKERS)()
end

-- A copy of plain tables and tensors, so that a call cannot spoil its seed. `change` may replace each tensor.
function junk.copy(value, change)
  if tide.is_tensor(value) then
    local x = value:detach():clone()
    return tracked(change and change(x) or x, value.requires_grad)
  elseif not is_plain(value) then
    return value
  end
  local copy = {}
  for _, key in ipairs(junk.keys(value)) do
    copy[key] = junk.copy(value[key], change)
  end
  return copy
end

local function resized(x, old, new)
  local shape = x:shape()
  for dim, size in ipairs(shape) do
    shape[dim] = (size == old or dim == -old) and new or size
  end
  return native.same_shape(x, tide.empty(shape)) and x or tensor(shape, x:dtype(), x:device())
end

local TENSOR_CHANGES = {
  function(x) return x:to(pick(DTYPES)) end,
  function(x) return resized(x, -math.random(x:rank()), pick {0, 1, 2, 5}) end,
  function(x) return x:unsqueeze(pick {1, -1}) end,
  function(x) return x:select(math.random(x:rank()), 1) end,
  function(x) return x:flatten():narrow(1, 1, 1):expand(x:shape()) end,
  function(x) return x:transpose(1, -1):contiguous():transpose(1, -1) end,
  function(x) return x:flip(math.random(x:rank())) end,
  function(x) return tide.full_like(x, number()) end,
  function(x) return x:flatten():narrow(1, math.random(x:numel()), 1):fill_(number()) and x end,
  function(x) -- rows that overlap
    local strides = {}
    for dim = 1, x:rank() do
      strides[dim] = math.random(0, 1)
    end
    return tide.kernels.as_strided(x, x:shape(), strides, 0)
  end,
}

-- Every place that holds a value, in plain tables at any depth.
function junk.places(holder, places, depth)
  places, depth = places or {}, depth or 1
  for _, key in ipairs(junk.keys(holder)) do
    if depth > 1 or key ~= "n" then
      places[#places + 1] = {holder, key}
      if is_plain(holder[key]) and depth < 4 then
        junk.places(holder[key], places, depth + 1)
      end
    end
  end
  return places
end

local function spoiled(value, places)
  local kind = math.random(10)
  if kind == 1 then -- the same object twice
    local place = pick(places)
    return place[1][place[2]]
  elseif kind > 3 and tide.is_tensor(value) then
    local ok, changed = pcall(pick(TENSOR_CHANGES), value:detach())
    return ok and tracked(changed:detach(), value.requires_grad) or junk.value()
  elseif kind > 3 and type(value) == "number" then
    return number()
  elseif kind > 3 and type(value) == "boolean" then
    return not value
  end
  return junk.value()
end

-- The arguments of a valid call with one thing changed. `options` lists the names that argument `options.at` takes.
function junk.mutate(valid, options)
  local kind, change = math.random(10), nil
  if kind == 1 then -- every tensor alike, so that the call often stays valid
    local old, new = math.random(8), pick {0, 0, 1, 5}
    change = function(x) return resized(x, old, new) end
  elseif kind == 2 then
    local dtype = pick(DTYPES)
    change = function(x) return x:dtype():find("f") and x:to(dtype) end
  end
  local arguments = junk.copy(valid, change)
  local places = junk.places(arguments)
  local holder, key = unpack(places[math.random(#places + 1)] or {arguments, arguments.n + 1})
  if options and kind > 7 then
    arguments[options.at] = arguments[options.at] or {}
    holder, key = arguments[options.at], pick(options)
  end
  if not change then
    local value = spoiled(holder[key], places[1] and places or {{{}, 1}})
    local is_large = value == true or type(value) == "number" and value > 0.01
    holder[key] = (EFFORT[key] or key == "batch" and holder.samples) and is_large and 0.001 or value
    holder[key] = (key == "flops" or key == "bytes") and tonumber(value) and -1 or holder[key] -- these time the machine
  end
  arguments.n = math.max(arguments.n, table.maxn(arguments))
  return arguments
end

function junk.describe(value, depth)
  if tide.is_tensor(value) then
    return ("%s%s/%s"):format(value:dtype(), check.shape_text(value:shape()), check.shape_text(value:strides()))
  elseif not is_plain(value) or (depth or 0) > 3 then
    return type(value) == "string" and ("%q"):format(value:sub(1, 20)) or native.describe(value)
  end
  local parts = {}
  for _, key in ipairs(junk.keys(value)) do
    parts[#parts + 1] = tostring(key):sub(1, 20) .. "=" .. junk.describe(value[key], (depth or 0) + 1)
  end
  return "{" .. table.concat(parts, ", "):sub(1, 500) .. "}"
end

return junk
