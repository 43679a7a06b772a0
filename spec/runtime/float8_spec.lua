local float8 = require "spec.reference.float8"
local support = require "spec.support"
local tide = require "tide"

-- Tells the two zeros apart, and no NaN from another.
local function texts(values)
  local all = {}
  for i, value in ipairs(values) do
    all[i] = value ~= value and "nan" or ("%a"):format(value)
  end
  return all
end

local function mapped(values, fn, dtype)
  local results = {}
  for i, value in ipairs(values) do
    results[i] = fn(dtype, value)
  end
  return results
end

for dtype, stored_as in pairs {f8e4m3 = "F8_E4M3", f8e5m2 = "F8_E5M2"} do
  local codes = tide.arange(0, 256, {device = "cpu"}):totable()
  local values = mapped(codes, float8.value, dtype)

  local function every_code()
    local header = ('{"x":{"dtype":"%s","shape":[256],"data_offsets":[0,256]}}'):format(stored_as)
    local bytes = string.char(#header, 0, 0, 0, 0, 0, 0, 0) .. header .. string.char(unpack(codes))
    return tide.load(support.temporary_file(bytes)).x:to(tide.default_device())
  end

  describe(dtype, function()
    support.on_both("gives the value of each of its 256 codes, and keeps it in a copy", function()
      local x = every_code()
      for _, copy in ipairs {x, x:clone(), x:to("f32"), x:to("bf16"), x:to("f16"):to(dtype)} do
        assert.same(texts(values), texts(copy:totable()))
      end
    end)

    support.on_both("rounds each value, each tie, their neighbours and what is out of range", function()
      local inputs = {0 / 0, math.huge, -math.huge, 3e38, -1e-40, 464, 465, 480, 61439, 61440, -61440, 65536}
      for code = 1, 255 do
        local low, high = values[code], values[code + 1]
        for _, near in ipairs((low + high) * 0 == 0 and {1, 1 - 2 ^ -23, 1 + 2 ^ -23} or {}) do
          inputs[#inputs + 1], inputs[#inputs + 2] = low * near, (low + high) / 2 * near
        end
      end
      local fused = tide.fuse(function(x) return x:to(dtype):to("f32") end)
      for _, from in ipairs {"f32", "bf16", "f64"} do
        local x = tide.tensor(inputs):to(from)
        local expected = texts(mapped(x:totable(), float8.round, dtype))
        assert.same(expected, texts(x:to(dtype):totable()))
        assert.same(expected, texts(fused(x):totable()))
      end
    end)

    support.on_both("is sorted and reduced by its values", function()
      local x = tide.cat {every_code(), every_code():narrow(1, 100, 77)}
      for _, descending in ipairs {false, true} do
        local options = {descending = descending}
        assert.same(x:to("f32", "cpu"):argsort(1, options):totable(), x:argsort(1, options):totable())
      end
      assert.equal(values[100], x:narrow(1, 1, 100):max():item())
      assert.equal(values[100] + values[101], x:narrow(1, 100, 2):sum(1, {dtype = "f32"}):item())
    end)

    support.on_cpu("prints, and keeps its largest value through nan_to_num", function()
      assert.matches("0.3125, +%-2.0000.*" .. dtype, tostring(tide.tensor({0.3, -2}, {dtype = dtype})))
      assert.same({448, -448}, tide.tensor({448, -448}, {dtype = dtype}):nan_to_num {posinf = 1, neginf = 1}:totable())
    end)

    support.on_cpu("is refused by name where there is no kernel for it", function()
      local x = tide.ones({1, 2, 1, 16}, {dtype = dtype})
      for _, call in ipairs {
        function() tide.linear(x, x[1][1]) end, function() tide.attention(x, x, x) end,
        function() tide.add_norm(x) end, function() tide.rotary(x) end, function() x:dropout(0.5) end,
        function() tide.nn.Linear(2, 2):to(dtype) end, function() tide.models.load("none", {dtype = dtype}) end,
        function() tide.KVCache {batch = 1, capacity = 2, heads = 1, size = 16, dtype = dtype} end,
      } do
        support.fails(call, dtype)
      end
    end)
  end)
end
