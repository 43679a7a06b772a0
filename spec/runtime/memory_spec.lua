local support = require "spec.support"
local tide = require "tide"

local MIB, GIB = 2 ^ 20, 2 ^ 30
local ROUNDS = os.getenv("TIDE_POOL") == "off" and 4 or 1000 -- a memory checker marks every byte of each allocation

local function bytes(count)
  return tide.empty({count}, {dtype = "u8"})
end

-- How far each of the allocator's figures rises while a function runs.
local function growth(fn)
  tide.trim_memory()
  local before = tide.memory()
  fn()
  local after = tide.memory()
  for name, value in pairs(before) do
    after[name] = after[name] - value
  end
  tide.trim_memory()
  return after
end

-- In a process of its own, as each round collects, which is slow among all that earlier specs have loaded.
local function make_and_drop(size, device)
  local code = "for _ = 1, %d do tide.empty({%.0f}, {dtype = 'u8'}) end "
    .. "print(tide.memory().peak, tide.memory().peak_reserved)"
  local output = support.shell(('$TIDE --device %s -e "%s"'):format(device, code:format(ROUNDS, size)))
  local peak, reserved = output:match "^(%d+)\t(%d+)\n$"
  assert.is_true(peak and tonumber(peak) >= size and tonumber(reserved) <= 3 * size, output)
end

describe("memory", function()
  support.on_both("counts a storage for as long as any view of it lives", function()
    tide.trim_memory()
    local before, kept = tide.memory().live, {}
    growth(function() kept.view = bytes(32 * MIB):fill_(7):narrow(1, 5, 1) end)
    assert.near(32 * MIB, tide.memory().live - before, MIB)
    assert.equal(7, kept.view:item())
    kept.view = nil
    tide.trim_memory()
    assert.near(before, tide.memory().live, MIB)
  end)

  support.on_both("reuses dropped tensors with no manual collection", function(device)
    make_and_drop(32 * MIB, device)
  end)

  support.on_both("makes and drops a 4 GB tensor 1,000 times #large", function(device)
    make_and_drop(4 * GIB, device)
  end)

  support.on_both("does not bloat under varying sizes", function()
    local grown = growth(function()
      local window = {}
      for i = 1, 300 do -- ever larger on the whole, so that a freed block seldom fits as it is
        window[i % 4] = bytes(math.random(4 * MIB, 8 * MIB) + i * 2 ^ 15)
      end
      return window
    end)
    assert.is_true(grown.peak_reserved <= 2.5 * 5 * 18 * MIB, grown.peak_reserved / MIB .. " MiB")
  end)

  support.on_both("is released by backward, with the loss still held", function()
    local x = tide.zeros({MIB}, {requires_grad = true})
    local function forward()
      local y = x
      for _ = 1, 8 do
        y = y:tanh()
      end
      return y:sum()
    end
    local loss = forward()
    local grown = growth(function() loss:backward() end)
    assert.is_true(grown.live <= -6 * 4 * MIB + MIB) -- seven inner results go, and one gradient comes
    assert.is_true(grown.peak <= 3 * 4 * MIB)
    assert.same({0, 1}, {loss:item(), x.grad:min():item()})
  end)

  support.on_gpu("reports a request that is too large, and goes on", function()
    support.fails(function() bytes(2 * tide.gpu().memory) end, "out of memory on cuda")
    assert.equal(3, tide.ones {3}:sum():item())
  end)

  support.on_gpu("gives up small cached blocks for a large tensor #large", function()
    local total = tide.gpu().memory
    tide.trim_memory()
    local function fill()
      local held = {}
      for i = 1, 0.9 * total / MIB do
        held[i] = bytes(MIB)
      end
      assert.is_true(tide.memory().live >= #held * MIB)
    end
    fill()
    local half, x = bytes(math.floor(total / 2)), tide.ones({512, 512}, {dtype = "bf16"})
    assert.same({512, 1}, {x:matmul(x):min():item(), half[-1]:fill_(1):item()})
  end)

  teardown(function()
    tide.trim_memory()
  end)
end)
