local support = require "spec.support"
local tide = require "tide"

local on_both, fails = support.on_both, support.fails

-- The probability of each id that can be drawn, by sorting.
local function reference(logits, options)
  local order, weights, total = {}, {}, 0
  for i = 1, #logits do
    order[i] = i
  end
  table.sort(order, function(a, b)
    return logits[a] > logits[b] or logits[a] == logits[b] and a < b
  end)
  for place = 1, math.min(options.top_k or #logits, #logits) do
    weights[place] = math.exp((logits[order[place]] - logits[order[1]]) / (options.temperature or 1))
    total = total + weights[place]
  end
  local shares, ahead = {}, 0
  for place, weight in ipairs(weights) do
    if weight > 0 and weight >= (options.min_p or 0) and ahead < (options.top_p or 1) * total then
      shares[order[place] - 1], ahead = weight, ahead + weight
    end
  end
  for id, weight in pairs(shares) do
    shares[id] = weight / ahead
  end
  return shares
end

local function counts_of(row, draws, options)
  local counts = {}
  for _, id in ipairs(row:expand {draws, row:size(1)}:sample(options):totable()) do
    counts[id] = (counts[id] or 0) + 1
  end
  return counts
end

local function drawn_ids(row, options)
  local ids = {}
  for id in pairs(counts_of(row, 400, options)) do
    ids[#ids + 1] = id
  end
  table.sort(ids)
  return ids
end

-- Nothing is drawn that must not be, and Pearson's statistic is within five deviations. Rare ids are pooled.
local function follows_reference(row, draws, options)
  local what = ("%d %s, top_k %s, top_p %s"):format(row:size(1), row:dtype(), options.top_k, options.top_p)
  local shares, counts = reference(row:totable(), options), counts_of(row, draws, options)
  for id in pairs(counts) do
    assert.is_not_nil(shares[id], what .. ": drew " .. id)
  end
  local pools = {{expected = 0, seen = 0}}
  for id = 0, row:size(1) - 1 do
    if shares[id] and pools[#pools].expected >= 20 then
      pools[#pools + 1] = {expected = 0, seen = 0}
    end
    local pool = pools[#pools]
    pool.expected, pool.seen = pool.expected + draws * (shares[id] or 0), pool.seen + (counts[id] or 0)
  end
  local statistic = 0
  for _, pool in ipairs(pools) do
    statistic = statistic + (pool.seen - pool.expected) ^ 2 / math.max(pool.expected, 5)
  end
  assert.is_true(statistic < #pools + 5 * math.sqrt(2 * #pools) + 5, ("%s: %g in %d"):format(what, statistic, #pools))
end

describe("sample", function()
  on_both("follows a sorting reference, for any dtype, strides and options", function()
    for case = 1, 32 do
      local row = tide.randn {math.random(case % 3 == 0 and 150 or 20)} * 2
      row = case % 5 == 0 and row:floor() or row -- many ties
      follows_reference(support.strided(row:to(support.FLOATS[case % 4 + 1])), 3000, {
        temperature = support.maybe(0.3 + 2 * math.random()), top_p = support.maybe(math.random()),
        top_k = support.maybe(math.random(row:size(1) + 1)), min_p = case % 4 == 1 and case / 100 or nil,
      })
    end
  end)

  support.on_gpu("follows it for large vocabularies", function()
    for _, case in ipairs {{128256, "bf16"}, {50257, "f32"}, {4099, "f16"}, {9001, "f64"}, {1100003, "bf16"}} do
      local row = (tide.randn {case[1] + 1} * 2):to(case[2])
      for i, options in ipairs {
        {}, {top_k = 50}, {top_p = 0.3}, {top_k = 50, top_p = 0.9, temperature = 0.8}, {top_k = 1000, temperature = 9},
        {top_k = 3000, top_p = 0.7, temperature = 4}, {top_p = 0.2, min_p = 0.1},
      } do
        if case[1] < 1e6 or i == 1 or i == 4 then
          follows_reference(row:narrow(1, i % 3 == 0 and 2 or 1, case[1]), 20000, options)
        end
      end
    end
  end)

  on_both("keeps exactly the right ids, and of equal ones the lowest", function()
    for _, dtype in ipairs(support.FLOATS) do
      local row = tide.tensor({-1, 0, -0.0, 0.5, 0, -1, -1 / 0, -0.0}, {dtype = dtype})
      assert.same({3}, drawn_ids(row, {top_k = 1}))
      assert.same({3}, drawn_ids(row, {top_p = 0}))
      assert.same({1, 2, 3}, drawn_ids(row, {top_k = 3}))
      assert.same({0, 1, 2, 3, 4, 7}, drawn_ids(row, {top_k = 6}))
      assert.same({0, 1, 2, 3, 4, 5, 7}, drawn_ids(row, {top_k = 99, top_p = 1}))
      assert.same({0, 1}, drawn_ids(tide.zeros({4}, {dtype = dtype}), {top_p = 0.5}))
      assert.same({0, 1, 2}, drawn_ids(tide.zeros({4}, {dtype = dtype}), {top_p = 0.501}))
      assert.same({0, 1, 2, 3, 4, 5, 6}, drawn_ids(tide.zeros({100}, {dtype = dtype}), {top_p = 0.07}))
      assert.same({0, 1}, drawn_ids(tide.zeros({8}, {dtype = dtype}), {top_k = 4, top_p = 0.49}))
      local long = tide.full({4500}, -2, {dtype = dtype})
      long:narrow(1, 300, 5, 1000):fill_(-1.5)
      assert.same({0, 1, 299, 1299, 2299, 3299, 4299}, drawn_ids(long, {top_k = 7}))
      assert.same({299, 1299, 2299}, drawn_ids(long, {top_k = 3}))
    end
    assert.same({0, 3}, drawn_ids(tide.tensor {0.3, 0.1, 0.1, 0.5}:log(), {top_p = 0.8}))
    assert.same({1}, drawn_ids(tide.tensor({1, 1 + 2 ^ -50}, {dtype = "f64"}), {top_k = 1}))
  end)

  on_both("copes with extreme logits and temperatures", function()
    local row = tide.tensor {-1 / 0, 3, -1 / 0, 4, -1 / 0, 4}
    assert.same({3, 5}, drawn_ids(row, {temperature = 1e-320}))
    assert.same({1, 3, 5}, drawn_ids(row, {temperature = 1e308, top_k = 5}))
    assert.same({0, 2}, drawn_ids(tide.tensor {3e38, -3e38, 3e38}))
    assert.same({0, 1}, drawn_ids(tide.tensor {-3e38, -3e38, -1 / 0}))
    assert.same({0}, drawn_ids(tide.tensor {7}, {top_p = 0.5}))
  end)

  on_both("gives each row its own draw, fixed by the key whatever the strides", function()
    local logits = tide.randn {3, 5, 301}
    local function draw(x, seed)
      return x:sample {top_k = 40, top_p = 0.9, generator = tide.Generator(seed)}:totable()
    end
    for _ = 1, 6 do
      assert.same(draw(logits, 1), draw(support.strided(logits), 1))
    end
    assert.are_not.same(draw(logits, 1), draw(logits, 2))
    assert.same(logits:argmax(-1):totable(), logits:sample {top_k = 1}:totable())
    assert.same({{}, {0}}, {logits[1][1]:sample():shape(), tide.zeros {0, 4}:sample():shape()})
    local captured, runs = tide.capture(function() return logits:sample {top_p = 0.9} end), {}
    for i, seed in ipairs {1, 1, 2, 1} do
      tide.seed(seed)
      runs[i] = captured():totable()
    end
    assert.same(runs[1], runs[4])
    assert.are_not.same(runs[1], runs[3])
  end)

  on_both("names a row that cannot be drawn from, and bad arguments", function()
    for _, row in ipairs {{0 / 0, 1, 2}, {1, 2, 0 / 0}, {1, 1 / 0, 2}, {-1 / 0, -1 / 0, -1 / 0}} do
      fails(function() tide.tensor {{1, 2, 3}, row}:sample {top_k = 1} end, "sample", "row 2 of 2 of the logits has")
    end
    local logits = tide.zeros {3}
    fails(function() logits:sample {top_k = 0} end, "sample: top_k must be at least 1")
    fails(function() logits:sample {top_k = 1.5} end, "sample: top_k must be an integer")
    fails(function() logits:sample {top_p = 1.5} end, "sample: top_p must be from 0 to 1")
    fails(function() logits:sample {temperature = -1} end, "sample: temperature")
    fails(function() tide.zeros {2, 0}:sample() end, "sample: logits must be [...,classes]")
    fails(function() logits[1]:sample() end, "sample: logits must be [...,classes]")
    assert.equal(0, logits:sample {top_k = 1}:item())
  end)
end)
