-- Walks runtime/dtype_table.h, so that a new row is held to what it says.
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"

local KINDS = {bool = 1, integer = 2, real = 3}

local function rounded(value, dtype)
  return tide.tensor(value, {dtype = "f64"}):to(dtype):to("f64"):item()
end

local function zero_one(dtype)
  return tide.tensor({0, 1}):to(dtype)
end

describe("the table of dtypes", function()
  it("keeps the values of the public header", function()
    for code, name in ipairs {"bool", "u8", "i32", "i64", "f16", "bf16", "f32", "f64", "f8e4m3", "f8e5m2"} do
      assert.equal(code - 1, dtypes.traits[name].code)
    end
  end)

  it("lists names for messages", function()
    assert.equal("f32, bf16, i64, u8 or bool", dtypes.listed {bool = 1, u8 = 1, i64 = 1, bf16 = 1, f32 = 1})
    assert.equal("i32", dtypes.listed {i32 = 1})
  end)

  for _, traits in ipairs(native.dtypes) do
    local name, real = traits.name, traits.kind == "real"

    support.on_both(name .. " has the precision and the range of its row", function()
      assert.equal(traits.least, rounded(traits.least, name))
      if real then
        local step = 2 ^ (1 - traits.digits)
        assert.equal(1 + step, rounded(1 + step, name))
        assert.equal(1, rounded(1 + step / 2, name))
        local beyond = rounded(traits.least * (1 + step), name)
        assert.is_false(beyond < traits.least and beyond > -math.huge)
      else
        local half = 2 ^ (traits.digits - 1)
        assert.equal(half, tide.tensor(half, {dtype = name}):to("f64"):item())
        support.fails(function() tide.tensor(2 * half, {dtype = name}) end, "which is no " .. name)
        support.fails(function() tide.tensor(traits.least * 2 - 1, {dtype = name}) end, "which is no " .. name)
      end
    end)

    support.on_both(name .. " draws every integer that it holds without gaps, and no more", function()
      local last = (real or traits.digits > 52) and 2 ^ traits.digits or 2 ^ traits.digits - 1
      if last < 2 ^ 53 then
        assert.equal(last, tide.randint(last, last + 1, {1}, {dtype = name}):to("f64"):item())
        support.fails(function() tide.randint(0, last + 2, {1}, {dtype = name}) end, name .. " cannot hold")
      end
      assert.equal(traits.least < 0, (pcall(tide.randint, -1, 1, {1}, {dtype = name})))
    end)

    support.on_both(name .. " comes back from a file and from DLPack", function()
      local x, path = zero_one(name), support.temporary_file()
      tide.save(path, {x = x})
      assert.matches(('"%s".*%%[0,%d%%]'):format(traits.safetensors, 2 * traits.bytes), support.read_file(path))
      for _, back in ipairs {tide.load(path).x, tide.from_dlpack(tide.to_dlpack(x))} do
        assert.same({name, x:totable()}, {back:dtype(), back:totable()})
      end
    end)

    support.on_cpu(name .. " promotes to a dtype that holds both, in a fused function as outside", function()
      for _, other in ipairs(native.dtypes) do
        local x, y, fused = zero_one(name), zero_one(other.name), tide.fuse(tide.mul)
        local both = dtypes.traits[(x * y):dtype()]
        for _, input in ipairs {traits, other} do
          assert.is_true(KINDS[both.kind] >= KINDS[input.kind])
          assert.is_true(both.kind ~= input.kind or both.digits >= input.digits and both.least <= input.least)
        end
        assert.equal(both.name, tide.cat({x, y}):dtype())
        for _, right in ipairs {y, y[2], 2, 0.5, 2} do
          local plain, traced = x * right, fused(x, right)
          assert.same({plain:dtype(), plain:totable()}, {traced:dtype(), traced:totable()})
        end
      end
    end)

    support.on_both(name .. " gives each op's right result, or is refused by name", function()
      local function square(dtype)
        return tide.tensor({{1, 0}, {1, 1}}):to(dtype)
      end
      for what, op in pairs {
        matmul = function(x) return x:matmul(x) end,
        softmax = function(x) return x:softmax(-1) end,
        sum = function(x) return x:sum(1) end,
        cumsum = function(x) return x:cumsum(1) end,
        argsort = function(x) return x:argsort(-1) end,
        index_select = function(x) return x:index_select(1, support.i32 {1, 0}) end,
        ids = function(x) return square("f32"):index_select(1, x[1]) end,
      } do
        local ok, result = pcall(op, square(name))
        if ok then
          local expected = op(square(what == "ids" and "i64" or "f64"))
          support.near(result, expected, real and 2 ^ (2 - traits.digits) or 0, what)
        else
          assert.matches("^[^\n]*%f[%w]" .. name .. "%f[%W][^\n]*convert it", result)
        end
      end
    end)

    it(name .. " is in the language server's list", function()
      assert.matches('@alias tide.Dtype [^\n]*"' .. name .. '"', support.read_file("types/tensor.lua"))
    end)
  end

  support.on_cpu("promotes as PyTorch does", function()
    for _, case in ipairs {
      {"f16", "bf16", "f32"}, {"u8", "i32", "i32"}, {"i64", "f16", "f16"}, {"bool", "u8", "u8"}, {"bf16", "f64", "f64"},
      {"f16", "f32", "f32"}, {"i32", "i64", "i64"}, {"f8e4m3", "f8e5m2", "f16"}, {"f8e5m2", "bf16", "bf16"},
    } do
      assert.equal(case[3], (zero_one(case[1]) * zero_one(case[2])):dtype())
      assert.equal(case[3], (zero_one(case[2]) * zero_one(case[1])):dtype())
    end
  end)
end)
