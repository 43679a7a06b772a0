local array = require "spec.reference.array"
local support = require "spec.support"

-- Each op's arguments after the tensor, from a second input y, and the value that it leaves in an element.
local CASES = {
  add_ = {function(y) return y end, function(x, y) return x + y end},
  sub_ = {function(y) return y end, function(x, y) return x - y end},
  mul_ = {function(y) return y end, function(x, y) return x * y end},
  div_ = {function(y) return y end, function(x, y) return x / y end},
  copy_ = {function(y) return y end, function(_, y) return y end},
  fill_ = {function() return 3 end, function() return 3 end},
  zero_ = {function() end, function() return 0 end},
  clamp_ = {function() return -0.75, 1.25 end, function(x) return math.min(math.max(x, -0.75), 1.25) end},
  masked_fill_ = {function(y) return y:gt(1.5), 7 end, function(x, y) return y > 1.5 and 7 or x end},
}

describe("a write in place", function()
  for name, case in pairs(CASES) do
    local arguments, value = unpack(case)
    support.on_both(("by %s enters the history of the view and of its base"):format(name), function()
      for _, dtype in ipairs {"f64", "f32"} do
        local first = math.random(3)
        support.agrees(name, dtype, function(x, y)
          local base = x:clone()
          local view = base:narrow(2, first, 3)
          return base, view[name](view, arguments(y))
        end, function(x, y)
          local view = array.build({2, 3}, function(at)
            return value(array.get(x, {at[1], at[2] + first - 1}), array.get(y, at))
          end)
          return array.build(x.shape, function(at)
            local column = at[2] - first + 1
            return column >= 1 and column <= 3 and array.get(view, {at[1], column}) or array.get(x, at)
          end), view
        end, support.random {2, 5}, support.random(support.broadcastable {2, 3}, 1, 2))
      end
    end)
  end
end)
