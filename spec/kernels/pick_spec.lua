local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

describe("pick", function()
  support.on_both("looks up one id, or one for each row, counting from 0", function()
    local logits = tide.tensor {{{1, 2, 3}, {4, 5, 6}}}
    local last = logits[{1, -1}]
    assert.same({4, 6, 6}, {last:pick(0):item(), last:pick(2):item(), last:pick(last:argmax()):item()})
    assert.same({{{2, 5}}, {{3, 4}}, {6, 4, 6}}, {logits:pick(1):totable(), logits:pick {{2, 0}}:totable(),
      last:pick {2, 0, 2}:totable()})
    logits:pick(0):fill_(0)
    assert.same({{{0, 2, 3}, {0, 5, 6}}}, logits:totable())
    support.agrees("pick", "f32", tide.pick, function(x, ids)
      return array.build({2, 3}, function(at) return array.get(x, {at[1], at[2], array.get(ids, at) + 1}) end)
    end, support.random {2, 3, 4}, support.integers({2, 3}, 0, 3))
  end)

  support.on_both("refuses ids out of range or of another shape", function()
    local logits = tide.zeros {2, 3}
    support.fails(function() logits:pick(3) end, "pick: id 3 is out of range for 3 classes")
    support.fails(function() logits:pick(-1) end, "pick: an id must be an integer of at least 0")
    support.fails(function() logits:pick {0} end, "pick: ids must be [2], one for each row of x")
    support.fails(function() logits:pick {0, 3} end, "holds 3")
    support.fails(function() logits:pick "a" end, "pick: ids must be an integer, a list or a tensor")
  end)
end)
