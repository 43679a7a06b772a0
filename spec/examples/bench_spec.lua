local support = require "spec.support"

local ATTENTION = "attention B=1 L=8 H=2 D=8 causal=1"
local NORM = "add_norm rows=4 C=8 kind=rms only=fwd"
local LOSS = "cross_entropy rows=4 C=8"
local TRAIN = "train B=1 L=4 layers=1 H=1 C=8 vocab=5"

-- Gives the case and pass of each row, the output and the exit status.
local function bench(arguments)
  local rows, output, status = {}, support.shell("$TIDE --device cpu examples/bench/ops.lua " .. arguments)
  for case, pass in output:gmatch "([^\t\n]+)\t(%S+)\ttide\t%d+%.%d+\n" do
    rows[#rows + 1] = case .. " " .. pass
  end
  return rows, output, status
end

describe("examples/bench/ops.lua", function()
  support.on_cpu("prints four columns for each pass of each case", function()
    local rows, output, status = bench(("--case '%s' "):rep(4):format(ATTENTION, LOSS, TRAIN, "other N=1"))
    assert.equal(0, status, output)
    assert.same({ATTENTION .. " fwd", ATTENTION .. " fwd+bwd", LOSS .. " fwd", LOSS .. " fwd+bwd", TRAIN .. " step"},
      rows)
    assert.matches("# other N=1: tide has no other", output)
    assert.matches("tide: %d+ tokens/s, [%d.]+ TFLOP/s, %d+%% of the measured matmul rate", output)
    assert.matches("peak 0.00 GiB", output, 1, true)
  end)

  support.on_cpu("times the other models' steps, and a product alone", function()
    local cases = {
      "decoder layers=1 H=2 Hkv=1 D=8 C=8 hidden=8 vocab=5 qk_norm=1 B=1 L=4", "lab layers=1 H=1 C=8 vocab=5 B=1 L=4",
      "matmul M=2 N=3 K=4", "decoder layers=1 H=1 Hkv=1 C=8 hidden=8 vocab=5 B=1 L=4 fp8=1", "matmul M=2 N=3 K=4 fp8=1",
    }
    local rows, output = bench(("--case '%s' "):rep(5):format(unpack(cases)))
    assert.same({cases[1] .. " step", cases[2] .. " step", cases[3] .. " fwd", cases[4] .. " step", cases[5] .. " fwd"},
      rows, output)
  end)

  support.on_cpu("times a step of Qwen3.5's design", function()
    local case = "qwen3_5 layers=4 H=2 Hkv=1 D=8 Hdelta=2 Ddelta=4 C=8 hidden=8 vocab=5 B=1 L=4"
    local rows, output = bench(("--case '%s'"):format(case))
    assert.same({case .. " step"}, rows, output)
  end)

  support.on_cpu("times decoding, beside its bound", function()
    local case = "decode batch=2 prompt=3 layers=1 H=2 Hkv=1 C=8 hidden=8 vocab=5"
    local rows, output = bench(("--case '%s'"):format(case))
    assert.same({case .. " token"}, rows, output)
    assert.matches("\ttoken\tbound\t[%d.]+\n#.* of the bound", output)
  end)

  support.on_cpu("saves its results, and fails on a regression against saved ones", function()
    local csv, path = support.temporary_file(), support.temporary_file()
    local case = ("--case '%s' "):format(NORM)
    bench(case .. ("--csv %s --json %s"):format(csv, path))
    assert.matches("\n" .. NORM .. " fwd,,", support.read_file(csv), 1, true)
    for seconds, expected in pairs {["1e-12"] = {1, "REGRESSION"}, ["1000"] = {0, "# 0 of 1 cases regressed"}} do
      local edited = support.read_file(path):gsub('"seconds":[^,]+', '"seconds":' .. seconds)
      local _, output, status = bench(case .. "--compare " .. support.temporary_file(edited))
      assert.equal(expected[1], status, output)
      assert.matches(expected[2], output, 1, true)
    end
    for _, flag in ipairs {"--compare", "--json", "--tolerance"} do
      local rows, output, status = bench(case .. flag .. " spec/missing/run.json")
      assert.same({{}, 1}, {rows, status}, output)
    end
  end)

  support.on_cpu("picks cases from a file by pattern", function()
    local path = support.temporary_file(table.concat({"# add_norm", LOSS, "", NORM}, "\r\n"))
    assert.same({NORM .. " fwd"}, (bench("'conv|add_norm' --cases " .. path)))
    assert.matches("no case contains 'conv'", (select(2, bench("conv --cases " .. path))))
    assert.matches("has no cases", (select(2, bench("--cases " .. support.temporary_file "# none"))))
    assert.matches("cannot read spec: Is a directory", (select(2, bench "--cases spec")))
    assert.matches("cannot read spec/missing.txt", (select(2, bench "--cases spec/missing.txt")))
  end)

  support.on_cpu("has cases of its own", function()
    local _, output = bench "pooling"
    assert.matches("no case contains 'pooling'", output)
  end)

  support.on_cpu("names a bad key before it times anything", function()
    for case, message in pairs {
      [ATTENTION .. " casual=1"] = "unknown key 'casual'", ["cross_entropy rows=4"] = "C is missing",
      [LOSS .. " rows=many"] = "rows must be a number", [LOSS .. " only=bwd"] = "only must be fwd",
    } do
      local rows, output, status = bench(("--case '%s' --case '%s'"):format(LOSS, case))
      assert.matches(message, output, 1, true)
      assert.same({{}, 1}, {rows, status})
    end
  end)

  support.on_cpu("gives --family to every attention", function()
    local spy = "local attention = tide.attention; function tide.attention(q, k, v, o) "
      .. "assert(o.family == 'mma'); return attention(q, k, v, o) end"
    local command = [[$TIDE --device cpu -e "%s" examples/bench/ops.lua --family mma --case '%s' --case '%s']]
    local output, status = support.shell(command:format(spy, ATTENTION, TRAIN))
    assert.equal(0, status, output)
  end)
end)

describe("examples/bench/fp8.lua", function()
  support.on_cpu("trains twice, and compares the validation losses", function()
    local output, status = support.shell("$TIDE --device cpu examples/bench/fp8.lua README.md --steps 20 --batch 8 "
      .. "--context 16 --layers 1 --heads 1 --width 16")
    assert.equal(0, status, output)
    assert.matches("^bf16  validation loss 4%.%d+ .*\nfp8   validation loss 4%.%d+ .*\nFP8 differs by", output)
  end)
end)

describe("examples/bench/lengths.lua", function()
  it("trains in each order, within the memory of the longest length", function()
    local output, status = support.shell("TIDE_PLAN=cpu $TIDE --device cpu examples/bench/lengths.lua --lengths 4 "
      .. "--longest 16 --batch 2 --layers 1 --heads 2 --width 16 --vocab 32")
    assert.equal(0, status, output)
    assert.equal(4, select(2, output:gsub(" 1%.%d%d times", "")))
  end)
end)
