-- The checks that every other spec leans on must be able to fail.
local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

-- x / 100, whose gradient goes through `spoil`.
local function hundredth(spoil)
  return function(x)
    local y = x / 100
    y:register_hook(spoil)
    return y
  end
end

local function reference(x)
  return array.map(function(value) return value / 100 end, x)
end

describe("the specs' support", function()
  support.on_cpu("refuses a small bf16 gradient that is missing, zero or a tenth too large", function()
    for _ = 1, 20 do
      local x = support.random {6, 11}
      support.agrees("right", "bf16", hundredth(tide.clone), reference, x)
      for _, op in ipairs {
        function(a) return a:detach() / 100 end, hundredth(tide.zeros_like), hundredth(function(g) return g * 1.1 end),
      } do
        support.fails(function() support.agrees("wrong", "bf16", op, reference, x) end, "wrong in bf16, gradient 1")
      end
    end
  end)

  support.on_cpu("finds one wrong element among hundreds", function()
    for _ = 1, 20 do
      local wrong = tide.arange(560):eq(math.random(0, 559))
      local op = hundredth(function(grad) return grad:masked_fill(wrong, 0) end)
      support.fails(function() support.agrees("one", "f64", op, reference, support.random {560}) end, "gradient 1")
    end
  end)

  support.on_cpu("refuses to compare with the CPU an op that has no gradient", function()
    support.fails(function() support.matches_cpu("detach", 1, tide.detach, tide.ones {3}) end, "has no gradient")
  end)
end)
