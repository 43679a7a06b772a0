local reference = require "spec.reference.delta_rule"
local support = require "spec.support"
local tide = require "tide"

local i32 = support.i32

local function joined(leading, ...)
  local shape = {unpack(leading)}
  for _, size in ipairs {...} do
    shape[#shape + 1] = size
  end
  return shape
end

-- `plain` is linear attention with a decay for each key channel, which has the same kernels.
local function random_case(what, dtype, leading, offsets, plain)
  local groups, size, width = math.random(2), math.random(2, 5), math.random(4)
  local heads = groups * math.random(2)
  local unit = not plain and support.maybe(true) or nil
  local options = {scale = support.maybe(0.3), unit = unit, offsets = offsets, plain = plain}
  local q = support.random(joined(leading, groups, size), -1, 1)
  local k = support.random(q.shape, -0.6, 0.6)
  local beta = not plain and support.maybe(support.random(joined(leading, heads), 0, 1)) or nil
  local decay = support.random(joined(leading, heads, plain and size or support.maybe(size)), -1, 0)
  local state = support.maybe(support.random({offsets and #offsets - 1 or leading[1], heads, size, width}, -1, 1))
  support.agrees(what, dtype, function(a, b, c, d, e, f)
    return (plain and tide.linear_attention or tide.delta_rule)(a, b, c, {
      scale = options.scale, unit = options.unit, return_state = true, beta = d, decay = e,
      offsets = offsets and support.strided(i32(offsets)), state = f and f:to(dtype == "f64" and "f64" or "f32"),
    })
  end, function(a, b, c, d, e, f)
    return reference(a, b, c, d, e, f, options)
  end, q, k, support.random(joined(leading, heads, width)), beta, (plain or math.random(4) > 1) and decay or nil, state)
end

describe("delta_rule", function()
  support.on_cpu("agrees with the reference", function(device)
    for case = 1, device == "cpu" and 60 or 18 do
      local dtype = support.pick(device == "cpu" and support.FLOATS or {"f32", "bf16"})
      if case % 2 == 0 then
        random_case("batch " .. case, dtype, {math.random(2), math.random(11)}, nil, case % 3 == 0)
      else
        local offsets = {0}
        for i = 1, math.random(3) do
          offsets[i + 1] = offsets[i] + math.random(0, 5)
        end
        random_case("packed " .. case, dtype, {offsets[#offsets] + math.random(2)}, offsets, case % 3 == 0)
      end
    end
  end)
end)

describe("nn.GatedDeltaNet", function()
  support.on_cpu("gives the same batched, packed, and in steps from its cache", function()
    local layer = tide.nn.GatedDeltaNet {width = 12, heads = 4, key_heads = 2, key_size = 6, head_size = 5}
    local x = tide.randn {2, 9, 12}
    local whole = layer(x)
    support.near(layer(x:flatten(1, 2), {offsets = i32 {0, 9, 9, 18}}), whole:flatten(1, 2), 1e-5, "packed")
    tide.no_grad(function()
      local cache, first = layer:new_cache {batch = 2}, 1
      for _, count in ipairs {4, 1, 1, 3} do
        support.near(layer(x:narrow(2, first, count), {cache = cache}), whole:narrow(2, first, count), 1e-5, "cached")
        first = first + count
      end
    end)
    whole:sum():backward()
    for _, parameter in ipairs(layer:parameters()) do
      assert.is_true(parameter.grad:norm():item() > 0)
    end
  end)
end)
