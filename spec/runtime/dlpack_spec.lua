local ffi = require "ffi"
local support = require "spec.support"
local tide = require "tide"
local dlpack = require "tide.dlpack".functions

ffi.cdef [[
struct DLManagedTensor {
  void *data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensor *);
};
int pthread_create(unsigned long *thread, void *attributes, void *start, void *argument);
int pthread_join(unsigned long thread, void **result);
]]

local TYPES = {
  bool = {6, 8}, u8 = {1, 8}, i32 = {0, 32}, i64 = {0, 64}, f16 = {2, 16}, bf16 = {4, 16}, f32 = {2, 32}, f64 = {2, 64},
}
local deleted, kept = 0, {}
local count_deletion = ffi.cast("void (*)(struct DLManagedTensor *)", function()
  deleted = deleted + 1
end)

local function keep(value)
  kept[#kept + 1] = value
  return value
end

local function integers(list)
  return keep(ffi.new("int64_t[?]", #list + 1, list))
end

local function lend(x)
  return ffi.cast("struct DLManagedTensor *", dlpack.to_dlpack(x))
end

-- Another library's tensor: by default f32 [2,3] on the CPU, over the numbers 0 to 11.
local function foreign(changes)
  local values = keep(ffi.new("float[12]", 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11))
  local managed = keep(ffi.new("struct DLManagedTensor[1]", {{values, 1, 0, 2, 2, 32, 1, integers {2, 3}}}))
  managed[0].deleter = count_deletion
  for name, value in pairs(changes or {}) do
    managed[0][name] = type(value) == "table" and integers(value) or value
  end
  return managed + 0, values
end

-- x's memory, as another library would offer it.
local function disguised(x)
  local lent, managed = lend(keep(x)), foreign()
  managed[0] = lent[0]
  managed.shape, managed.strides, managed.deleter = integers(x:shape()), integers(x:strides()), count_deletion
  lent.deleter(lent)
  return managed
end

local function settle()
  tide.trim_memory()
  tide.synchronize()
end

describe("DLPack", function()
  after_each(function()
    settle() -- the last deleters run while their structs are still kept
    deleted, kept = 0, {}
  end)

  support.on_both("describes and shares every dtype and layout", function(device)
    for dtype, code in pairs(TYPES) do
      for rank = 0, 4 do
        local x = support.strided(tide.randint(0, 2, support.shape(rank)):to(dtype))
        local lent = lend(x)
        assert.same({device == "cpu" and 1 or 2, rank, code[1], code[2], 1},
          {lent.device_type, lent.ndim, lent.code, lent.bits, lent.lanes})
        for dim = 1, rank do
          assert.same({x:size(dim), x:strides()[dim]}, {tonumber(lent.shape[dim - 1]), tonumber(lent.strides[dim - 1])})
        end
        for _, y in ipairs {dlpack.from_dlpack(lent), dlpack.from_dlpack(disguised(x))} do
          assert.same({dtype, device, x:totable()}, {y:dtype(), y:device(), y:totable()})
          y:copy_(x:eq(0))
          assert.same(y:totable(), x:totable())
        end
      end
    end
  end)

  support.on_both("sees that two imports overlap", function()
    local x = tide.arange(9):reshape {3, 3}
    dlpack.from_dlpack(disguised(x)):copy_(dlpack.from_dlpack(disguised(x:transpose(1, 2))))
    assert.same({{0, 3, 6}, {1, 4, 7}, {2, 5, 8}}, x:totable())
  end)

  support.on_cpu("borrows memory with any strides and offset", function()
    local managed, values = foreign()
    local x = dlpack.from_dlpack(managed)
    values[1] = 50
    x[2]:fill_(7)
    assert.same({{{0, 50, 2}, {7, 7, 7}}, 7, 6}, {x:totable(), values[5], values[6]})
    assert.same({{1, 5, 9}, {2, 6, 10}}, dlpack.from_dlpack((foreign {strides = {1, 4}, byte_offset = 4})):totable())
    assert.same({{0, 1, 2}, {0, 1, 2}}, dlpack.from_dlpack((foreign {strides = {0, 1}})):totable())
    assert.same({{0, 1}}, dlpack.from_dlpack((foreign {shape = {1, 2}, strides = {-5, 1}})):totable())
    assert.same({2, 0}, dlpack.from_dlpack((foreign {shape = {2, 0}, data = ffi.cast("void *", 0)})):shape())
    settle()
    assert.is_true(deleted >= 4) -- x may still be held
  end)

  support.on_both("calls the lender's deleter once, after the last view, and not from a finaliser", function()
    local held = {dlpack.from_dlpack(disguised(tide.arange(6)))}
    held[1] = held[1]:detach():narrow(1, 2, 2)
    settle()
    assert.same({0, {1, 2}}, {deleted, held[1]:totable()})
    held[1] = nil
    collectgarbage()
    assert.equal(0, deleted)
    settle()
    settle()
    assert.equal(1, deleted)
  end)

  support.on_both("keeps lent memory until the deleter runs, on any thread", function()
    settle()
    local before, lent, thread = tide.memory().live, lend(tide.ones {1000}), ffi.new "unsigned long[1]"
    settle()
    assert.is_true(tide.memory().live >= before + 4000)
    assert.equal(0, ffi.C.pthread_create(thread, nil, lent.deleter, lent))
    ffi.C.pthread_join(thread[0], nil)
    settle()
    assert.is_true(tide.memory().live <= before)
  end)

  support.on_cpu("collects borrowed memory that Lua cannot see", function()
    local large = tide.empty {2 ^ 23}
    collectgarbage "stop"
    for _ = 1, 10 do
      dlpack.from_dlpack(disguised(large))
    end
    collectgarbage "restart"
    assert.is_true(deleted >= 7)
  end)

  support.on_cpu("is never taken over as a gradient's memory", function()
    local managed, values = foreign()
    local x = tide.zeros({2, 3}, {requires_grad = true})
    for _ = 1, 2 do
      local y = x + 0
      y:backward(managed and dlpack.from_dlpack(managed) or tide.ones {2, 3})
      managed = nil
    end
    assert.same({5, 6}, {values[5], x.grad[2][3]:item()})
  end)

  support.on_gpu("lets a graph hold borrowed memory", function()
    local source = tide.zeros {4}
    local held = {x = dlpack.from_dlpack(disguised(source))}
    held.step = tide.capture(function()
      return held.x:add_(1):sum()
    end)
    assert.same({4, 8, 12}, {held.step():item(), held.step():item(), held.step():item()})
    held.x = nil
    settle()
    assert.same({0, 16, 4}, {deleted, held.step():item(), source[1]:item()})
    held.step = nil
    settle()
    assert.equal(1, deleted)
    support.fails(function() dlpack.from_dlpack((foreign {device_type = 2, device_id = 99})) end, "GPU 99")
  end)

  support.on_cpu("refuses what tide cannot hold, and leaves it to the caller", function()
    for text, changes in pairs {
      ["dtype is int16"] = {code = 0, bits = 16},
      ["dtype is complex64"] = {code = 5, bits = 64},
      ["code 11"] = {code = 11, bits = 8},
      ["4 lanes"] = {lanes = 4},
      ["device is ROCm"] = {device_type = 10},
      ["(type 77)"] = {device_type = 77},
      ["strides [3,-1] has a negative"] = {strides = {3, -1}},
      ["misaligned"] = {byte_offset = 2},
      ["negative size"] = {shape = {2, -3}},
      ["at most 8 dimensions"] = {ndim = 9, shape = {1, 1, 1, 1, 1, 1, 1, 1, 1}},
      ["ndim is -1"] = {ndim = -1},
      ["2^53"] = {strides = {2 ^ 62, 2 ^ 62}},
      ["data is NULL"] = {data = ffi.cast("void *", 0)},
    } do
      support.fails(function() dlpack.from_dlpack((foreign(changes))) end, "from_dlpack: ", text)
    end
    for _, wrong in ipairs {5, "x", {}, tide.ones {1}, 5LL, ffi.new "int[4]", foreign()[0], io.stdout} do
      support.fails(function() dlpack.from_dlpack(wrong) end, "from_dlpack: pointer must be")
    end
    support.fails(function() dlpack.from_dlpack(ffi.cast("void *", 0)) end, "NULL")
    support.fails(function() dlpack.to_dlpack(3) end, "to_dlpack: x must be a tensor")
    support.fails(function() dlpack.to_dlpack(tide.ones({1}, {requires_grad = true})) end, "x:detach()")
    support.fails(tide.capture(function() dlpack.from_dlpack((foreign())) end), "inside a captured function")
    support.fails(tide.capture(function() dlpack.to_dlpack(tide.ones {1}) end), "inside a captured function")
    settle()
    assert.equal(0, deleted)
  end)
end)
