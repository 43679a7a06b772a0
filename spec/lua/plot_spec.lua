local axis = require "tide.plot.axis"
local support = require "spec.support"
local tide = require "tide"

local NAN, INF = 0 / 0, math.huge
local bench, plot = require "tide.bench", require "tide.plot" -- loaded afresh together, as each spec file is apart

local function ticks(...)
  local texts = {}
  for i, tick in ipairs(axis(...).ticks) do
    texts[i] = tick.text
  end
  return table.concat(texts, " ")
end

local function lines_of(figure)
  local lines = {}
  for points in figure:svg():gmatch('points="(.-)"') do
    lines[#lines + 1] = points
  end
  return lines
end

describe("tide.plot", function()
  support.on_both("puts points where they belong, from a list or a tensor", function()
    local options = {width = 4, height = 2, color = false}
    assert.matches("┤  ⡠⠊\n. ┤⡠⠊\n  └┬──┬\n   1  2", plot({0, 7}, options):text())
    assert.equal(plot({0, 7}, options):text(), plot(tide.tensor({0, 7}, {dtype = "bf16"}), options):text())
    assert.same({"90.0,400.0 390.0,220.0 690.0,40.0"},
      lines_of(plot({x = {100, 1, 10}, y = {4, 1, 2}}, {log_x = true, log_y = true})))
  end)

  support.on_cpu("chooses round ticks", function()
    assert.equal("0 20 40 60 80", ticks(0, 97, 5))
    assert.equal("1.002 1.004 1.006 1.008", ticks(1.001, 1.009, 4))
    assert.equal("0.01 0.1 1 10 100", ticks(0.005, 300, 6, true))
    assert.equal("1e-5 2e-5 5e-5 1e-4", ticks(1e-5, 1e-4, 6, true))
    assert.equal("1 2 3", ticks(1, 3, 8, false, true))
  end)

  support.on_cpu("breaks a line at what cannot be drawn, and says how much", function()
    local figure = plot({loss = {1, 2, NAN, 3, INF, -1, 4, 5}}, {log_y = true})
    assert.equal(3, #lines_of(figure))
    assert.matches("loss (3 not drawn)", figure:text(), 1, true)
    assert.matches("no data", plot({}):text())
    for _, values in ipairs {{}, {5}, {0, 0}, {NAN}, {-1.7e308, 1.7e308}, {1, 1 + 2e-16}, {5e-324}, {1.7e308}, {-3, -3},
      {1e-320, 1e308}, {1e15, 1e15 + 1000}} do
      for _, log in ipairs {false, true} do
        figure = plot({x = values, y = values}, {log_x = log, log_y = log})
        for _, text in ipairs {figure:text(), figure:svg()} do
          assert.is_nil(text:find("nan") or text:find("inf"), text)
        end
      end
    end
  end)

  support.on_cpu("keeps one spike among a million points, in a small file", function()
    local values = tide.zeros {1e6}
    values:narrow(1, 500100, 1):fill_(1)
    local lines = lines_of(plot(values))
    assert.is_true(#lines == 1 and #lines[1] < 10000)
    assert.equal(1, select(2, lines[1]:gsub(",40%.0", "")))
  end)

  support.on_cpu("reads a metrics file as it is really saved", function()
    local text = '{"step":1,"loss":4,"lr":1}\n\n{"step":2,"loss":null}\n{"step":2,"val_loss":3}\n{"step":3,"loss":2}\n'
    local clean = plot(support.temporary_file(text))
    assert.same({{1, 2, 3}, "val_loss", {3}}, {clean.series[1].x, clean.series[2].name, clean.series[2].y})
    assert.equal(clean:svg(), plot(support.temporary_file("\239\187\191" .. text:gsub("\n", "\r\n") .. '{"st')):svg())
    assert.same({1}, plot(support.temporary_file(text), {y = "lr"}).series[1].y)
    support.fails(function() plot(support.temporary_file(text), {y = "los"}) end, "y must be one of loss, lr")
    support.fails(function() plot(support.temporary_file(text .. "step,loss\n")) end, "line 6 is not a JSON object")
    support.fails(function() plot(support.temporary_file '{"loss":1}') end, "no line has a number under 'step'")
  end)

  support.on_cpu("draws a sweep, with a series for each contender and setting", function()
    local run = bench.sweep {grid = {n = {2, 4}, kind = {"a", "b"}}, samples = 1, batch = 0,
      contenders = {idle = function() return os.clock end}}
    local series = plot(run).series
    assert.same({2, "idle kind=b", {2, 4}}, {#series, series[2].name, series[2].x})
    assert.same({run.results[3].seconds, run.results[4].seconds}, series[2].y)
  end)

  support.on_cpu("keeps labels as text, and colours only on request or on a terminal", function()
    local figure = plot({['<b>&"\27[2J\255'] = {1, 2}, other = {2, 1}}, {title = "</svg>", color = false})
    assert.matches("&lt;b&gt;&amp;&quot; [2J?<", figure:svg(), 1, true)
    assert.equal(1, select(2, figure:svg():gsub("</svg>", "")))
    assert.matches("o other", figure:text())
    assert.is_nil(figure:text():find("\27"))
    assert.matches("\27[34m", plot({1, 2}, {color = true}):text(), 1, true)
    assert.matches("^[^\27]*┤[^\27]*$", (support.shell "$TIDE --device cpu -e 'print(tide.plot {1, 2})'"))
  end)

  support.on_both("draws heat maps, averaging large ones", function()
    assert.equal("│  ▒▒│\n│██!!│\n0 │  ░░▒▒▓▓██│ 4   ! not finite\n2 rows by 2 columns",
      plot.heatmap({{0, 2}, {4, NAN}}, {color = false}):text())
    local stripes = tide.tensor({0, 1, 1, 1}):expand {6, 4}
    assert.matches("^│▒█│\n│▒█│\n0 ", plot.heatmap(stripes, {width = 2, height = 2, color = false}):text())
    assert.matches("no data", plot.heatmap(tide.zeros {0, 3}):text())
    assert.matches('width="600.00" height="360.00" fill="#239b8c"', plot.heatmap({{7}}):svg(), 1, true)
  end)

  support.on_cpu("refuses bad input", function()
    support.fails(function() plot {1, "2"} end, "entry 2 of y must be a number")
    support.fails(function() plot {x = {1}, y = {1, 2}} end, "x has 1 values, but y has 2")
    support.fails(function() plot(tide.ones {2, 2}) end, "tide.plot.heatmap")
    support.fails(function() plot({1}, {logy = true}) end, "did you mean 'log_y'")
    support.fails(function() plot({1}, {width = 1e6}) end, "width must be")
    support.fails(function() plot({1}):save "loss.png" end, "ends in .svg")
    support.fails(function() plot.heatmap {1, 2} end, "[rows,columns]")
  end)
end)

describe("plots of tokens", function()
  support.on_cpu("name a heat map's rows, columns and cells, on a scale that diverges from 0", function()
    local options = {x_ticks = {"a\n", " 女"}, y_ticks = {"<b>", 7}, diverging = true, color = false}
    assert.equal("│==  │<b>\n│++!!│7\n │ └ 女\n └a\\n\n-4 │==--  ++##│ 4   ! not finite\n2 rows by 2 columns",
      tide.plot.heatmap({{-4, 0}, {2, 0 / 0}}, options):text())
    assert.matches("\n-2 │==", tide.plot.heatmap({{1, 2}}, {diverging = true, color = false}):text(), 1, true)
    options.texts = {{"女王", "\27[2J"}, {"x", "&"}}
    local figure = tide.plot.heatmap({{-4, 0}, {2, 1}}, options)
    assert.matches("│=女王   [2J │<b>\n│+x    +&    │7\n", figure:text(), 1, true)
    for _, part in ipairs {">&lt;b&gt;<", ">&amp;<", ">a\\n<", 'fill="#f7f7f7"', 'fill="white">女王<'} do
      assert.matches(part, figure:svg(), 1, true)
    end
    support.fails(function() tide.plot.heatmap({{1}}, options) end, "heatmap: x_ticks must have 1 entries, got 2")
  end)

  support.on_cpu("label a curve's x, and a scatter's points", function()
    assert.matches("┬\n +│ +└%%b\n +└a$", tide.plot({1, 2}, {x_ticks = {"a", "%b", "c"}, color = false}):text())
    local options = {labels = {"low", "lost", "<high"}, width = 12, height = 2, color = false}
    local figure = tide.plot.scatter({x = {0, 1, 2}, y = {0, 1 / 0, 2}}, options)
    assert.matches("┤      <high⠈\n.*┤⡀low\n.*1 not drawn", figure:text())
    assert.same({2, 0}, {select(2, figure:svg():gsub("<circle", "")), (select(2, figure:svg():gsub("<polyline", "")))})
    assert.matches(">&lt;high<", figure:svg(), 1, true)
  end)

  support.on_both("count values in bins that the series share", function()
    local figure = tide.plot.histogram({a = tide.tensor {{0, 1}, {1, 4}}, b = {3, 0 / 0}}, {bins = 2, color = false})
    assert.same({{0, 0, 2, 2, 4, 4}, {0, 3, 3, 1, 1, 0}, {0, 0, 0, 1, 1, 0}},
      {figure.series[1].x, figure.series[1].y, figure.series[2].y})
    assert.matches("b (1 not drawn)", figure:text(), 1, true)
    for _, values in ipairs {{}, {5, 5}, {-1.7e308, 1.7e308}, {1e308}, {1 / 0}} do
      figure = tide.plot.histogram(values, {log_y = true, color = false})
      assert.is_nil((figure:text() .. figure:svg()):find "nan")
    end
    assert.matches("┤⣿⣿⣿⣿\n", tide.plot.histogram({1, 2}, {width = 4, color = false}):text())
  end)
end)
