local array = require "spec.reference.array"
local support = require "spec.support"
local tide = require "tide"

local function shape_of(sizes, labels)
  local shape = {}
  for label in labels:gmatch(".") do
    shape[#shape + 1] = sizes[label]
  end
  return shape
end

-- The definition: a sum of products over every value of every letter. The equation is explicit, and has no "...".
local function definition(equation, ...)
  local operands, texts, sizes, summed = {...}, {}, {}, ""
  local inputs, output = equation:match("(.*)%->(.*)")
  for text in (inputs .. ","):gmatch("(%a*),") do
    texts[#texts + 1] = text
    for dim, label in text:gmatch("()(.)") do
      summed = summed .. ((sizes[label] or output:find(label)) and "" or label)
      sizes[label] = math.max(sizes[label] or 1, operands[#texts].shape[dim])
    end
  end
  return array.build(shape_of(sizes, output), function(outer)
    return array.sum(array.build(shape_of(sizes, summed), function(inner)
      local place, product = {}, 1
      for dim, label in (output .. summed):gmatch("()(.)") do
        place[label] = outer[dim] or inner[dim - #output]
      end
      for i, text in ipairs(texts) do
        product = product * array.get(operands[i], shape_of(place, text))
      end
      return product
    end).data)
  end)
end

local function agrees(dtype, equation, explicit, operands)
  support.agrees(equation, dtype, tide.einsum, function(_, ...) return definition(explicit, ...) end, equation,
    unpack(operands))
end

describe("einsum", function()
  support.on_both("follows its definition on random equations", function(device)
    for case = 1, device == "cpu" and 80 or 12 do
      local sizes, texts, operands, output = {a = 2, b = 3, c = math.random(3), D = math.random(3)}, {}, {}, ""
      for i = 1, math.random(4) do
        texts[i] = ("."):rep(math.random(0, 3)):gsub(".", function() return support.pick {"a", "b", "c", "D"} end)
        local own = {a = support.pick {1, 2, 2}, b = sizes.b, c = sizes.c, D = sizes.D}
        operands[i] = support.random(shape_of(own, texts[i]), -1, 1)
      end
      for label in table.concat(texts):gmatch(".") do
        output = output:find(label) and output or support.pick {output, output .. label, label .. output}
      end
      local equation = table.concat(texts, ",") .. "->" .. output
      agrees(case % 8 == 0 and "bf16" or case % 2 == 0 and "f32" or "f64", equation, equation, operands)
    end
  end)

  support.on_both("takes spaces, an implicit result and ...", function()
    for _, case in ipairs {
      {"ij, jk", "ij,jk->ik", {2, 3}, {3, 4}}, {"baA", "baA->Aab", {2, 3, 4}}, {"ii", "ii->", {3, 3}},
      {"...ij,...jk -> ...ik", "xyij,yjk->xyik", {2, 1, 2, 3}, {4, 3, 2}}, {"i...i", "ixi->x", {2, 3, 2}},
      {"k...,k->...", "kxy,k->xy", {2, 3, 1}, {2}}, {"...i->i", "xi->i", {2, 3}}, {"...,...", ",->", {}, {}},
    } do
      agrees("f64", case[1], case[2], {support.random(case[3]), case[4] and support.random(case[4])})
    end
  end)

  support.on_both("takes integers and empty tensors", function()
    local a = tide.arange(4):reshape {2, 2}
    assert.same({{2, 3}, {6, 11}}, tide.einsum("ij,jk", a, a):totable())
    assert.same({{0}, {0}}, tide.einsum("ij,jk", tide.ones {2, 0}, tide.ones {0, 1}):totable())
    assert.same({0, 2}, tide.einsum("bij,bj->bi", tide.ones {0, 2, 3}, tide.ones {1, 3}):shape())
  end)

  support.on_cpu("never makes a large product where small ones will do", function()
    local tall, v = tide.ones {1, 1}:expand {2 ^ 18, 2}, tide.ones {2 ^ 18} -- the first two would make 2^36 elements
    assert.equal(2 ^ 19, tide.einsum("ir,jr,j->i", tall, tall, v)[1]:item())
    assert.equal(2 ^ 36, tide.einsum("i,j,i,j", v, v, v, v):item())
  end)

  support.on_cpu("refuses what does not fit", function()
    local x = tide.ones {2, 3}
    for equation, problem in pairs {
      ["ij,ij,ij"] = "names 3 tensors, but got 2", ["ij,ji"] = "tensor 2 [2,3] has size 2 for j, where an earlier one",
      ["ii,ij"] = "tensor 1 must be of one size wherever it has i", ["ij,i"] = "tensor 2 must be a tensor with the",
      ["ij,ij->k"] = "only the tensors' letters", ["ij,ij->ii"] = "each once", ["i1,ij"] = "equation must be letters",
      ["i..,ij"] = "equation must be", ["......,ij"] = "equation must be", ["ij,ij->i,j"] = "equation must be",
    } do
      support.fails(function() return tide.einsum(equation, x, x) end, "einsum: ", problem)
    end
    support.fails(function() return tide.einsum("ij,ij", x, x:to "f64") end, "tensor 2 must be f32")
  end)
end)
