local support = require "spec.support"
local tide = require "tide"

local NAN = 0 / 0

-- Checks that `fn` is stopped with these words, at a line so far below its first.
local function blames(offset, words, fn)
  local source = debug.getinfo(fn, "S")
  support.fails(function()
    tide.anomaly(fn)
  end, ("%s:%d: anomaly: %s"):format(source.short_src, source.linedefined + offset, words))
end

describe("tide.anomaly", function()
  support.on_both("names the op and line of the first NaN", function()
    blames(2, "sub made a NaN from inputs without one: f32[2] with an infinity", function()
      local x = tide.tensor({1, 1000}):exp()
      x = x - x
      x:sqrt()
    end)
    blames(2, "div made a NaN", function()
      local x = tide.zeros({2}, {dtype = "bf16"})
      x:div_(0)
    end)
    blames(2, "square_backward, in the backward pass of square, made a NaN", function()
      local x = tide.zeros({2}, {requires_grad = true})
      local y = x:square()
      y:sum():sqrt():backward()
    end)
  end)

  support.on_both("sees inside a captured function, which replays as before afterwards", function()
    local root = tide.capture(function(x)
      local y = x:sqrt()
      return y
    end)
    for _ = 1, 3 do
      root(tide.tensor {4})
    end
    blames(-6, "sqrt made", function()
      root(tide.tensor {-4})
    end)
    assert.same({3, true}, {root(tide.tensor {9}):item(), root(tide.tensor {-9}):isnan():item()})
  end)

  support.on_both("passes over unused memory, NaNs that it was given, and -inf", function()
    local cache = tide.KVCache {batch = 1, capacity = 8, heads = 1, size = 16}
    local row, given = tide.ones {1, 1, 1, 16}, tide.tensor {1, NAN}
    cache.k:fill_(NAN)
    cache.v:fill_(NAN)
    local first = given:narrow(1, 1, 1)
    assert.same({16, nil, 1}, {tide.anomaly(function(scale)
      require("tide.native").release(tide.full({64}, NAN))
      tide.kernels.empty {64}
      tide.kernels.as_strided(first, {2}, {1})
      given:exp():sum()
      local scores = tide.tensor({0, -math.huge}, {requires_grad = true})
      scores:log_softmax():exp():sum():backward()
      return cache:append(row, row):attend(row):sum():item() * scale, nil, scores:softmax():sum():item()
    end, 1)})
    blames(1, "attention made a NaN", function()
      cache:attend(row * math.huge)
    end)
  end)

  support.on_both("leaves a sound training step as it is", function()
    local function train(call)
      tide.seed(1)
      local model = tide.models.GPT {vocab = 11, context = 6, layers = 1, heads = 2, width = 32, dropout = 0.1}
      local ids, optimizer = tide.randint(0, 11, {2, 6}), tide.optim.AdamW(model:parameters(), {lr = 0.01, clip = 1})
      local step = tide.capture(function()
        optimizer:zero_grad()
        local loss = tide.cross_entropy(model(ids), ids)
        loss:backward()
        optimizer:step()
        return loss
      end)
      return step() and step() and call(step) and step():item()
    end
    assert.near(train(function(step) return step() end), train(tide.anomaly), 1e-4)
  end)
end)
