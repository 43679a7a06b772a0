-- TIDE_FUZZ_SEED chooses other trials, and TIDE_FUZZ_SCALE multiplies their number.
local support = require "spec.support"
local tide = require "tide"

local SEED, SCALE = tonumber(os.getenv "TIDE_FUZZ_SEED" or 1), tonumber(os.getenv "TIDE_FUZZ_SCALE" or 1)

local function survives(script, count, least_trials, mixed)
  local output, status = support.shell(([[
    root=$PWD program=$(realpath "$(command -v "$TIDE")") folder=$(mktemp -d) && cd "$folder" || exit
    %s OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 "$program" --device cpu "$root/spec/hardening/%s.lua" %d %d %s \
      </dev/null >output 2>&1
    status=$?
    [ $status = 0 ] || { grep -a -A1 ^FAULT output; echo "the last trial: $(cat trial)"; }
    tail -n 60 output; cd "$root"; rm -rf "$folder"; (exit $status)]])
    :format(mixed and "" or "CUDA_VISIBLE_DEVICES=", script, SEED, count * SCALE, mixed and "'' mixed" or ""))
  assert.equal(0, status, output)
  assert.is_true(tonumber(output:match "(%d+) trials, 0 faults") >= least_trials, output)
end

describe("bad input", function()
  support.on_cpu("to any public function gives a result, or an error in tide's words", function()
    survives("calls", 20, 10000)
  end)

  support.on_gpu("with one tensor on another device does too", function()
    survives("calls", 1, 300, true)
  end)

  support.on_cpu("in any file gives a result, or an error that names the file", function()
    survives("files", 150, 2000)
  end)

  support.on_cpu("that has two faults leaves no error for the next op", function()
    local x, offsets = tide.ones {5, 8}, tide.tensor({0, 6}, {dtype = "i32"})
    support.fails(function()
      tide.kernels.causal_conv1d_backward(tide.ones {6, 8}, x, tide.ones {8, 4}, {offsets = offsets})
    end, "grad")
    assert.equal(40, x:sum():item())
  end)

  support.on_cpu("of very many empty sequences returns at once", function()
    local x = tide.zeros({2 ^ 40, 0, 2, 8}, {requires_grad = true})
    tide.linear_attention(x, x, x, {decay = x:sum(-1)}):sum():backward()
    assert.same(x:shape(), x.grad:shape())
  end)

  support.on_cpu("of the kinds that the trials have found is refused by name", function()
    local config = {vocab = 8, layers = 1, heads = 1, width = 8}
    local model, ids = tide.models.Llama(config), tide.arange(2):unsqueeze(1)
    support.fails(function() model.loss(ids, ids) end, "loss: self must be a module", "methods take a colon")
    support.fails(function() model.norm.forward(ids) end, "forward: self must be a module")
    support.fails(function() tide.Generator():key() end, "key: device must be cpu or cuda")
    support.fails(function() tide.Progress(9):show() end, "show: step must be")
    support.fails(function() tide.Progress(9):show(1) end, "show: describe must be")
    support.fails(function() tide.Progress(9):print() end, "print: text must be")
    support.fails(function() tide.train.check_losses({ids}, 1) end, "check_losses: each loss must be")
    support.fails(function() tide.train.language_loss(model)(true) end, "language_loss: a batch must be")
    support.fails(function() tide.nn.Rotary(2 ^ 40) end, "Rotary: size must be")
    support.fails(function() tide.train.evaluate(model, type, {{}}, 1) end, "evaluate: the loss must be")
    local optimizer = tide.optim.SGD(model:parameters())
    support.fails(function() optimizer:load_state {skipped_steps = false} end, "load_state: skipped_steps must be")
    config.layers = 2 ^ 31
    support.fails(function() tide.models.Llama(config) end, "Llama: layers must be", "10000")
  end)

  support.on_cpu("in a config, a header or a saved run is refused with the file's name", function()
    local function settings(text)
      local path = support.temporary_file(text)
      return require "tide.formats.settings"(path), path
    end
    local deep, path = settings('{"size":' .. ("["):rep(100) .. ("]"):rep(100) .. ',"id":1e308}')
    support.fails(function() deep:size "size" end, path, "size is nested too deeply")
    support.fails(function() deep:tokens "id" end, path, "token ids")
    assert.equal(9001, #settings('{"id":[' .. ("0,"):rep(9000) .. "0]}"):tokens "id")
    path = support.temporary_file
      '{"format":"tide.bench","version":1,"machine":{},"results":[{"seconds":1,"spread":0,"calls":{}}]}'
    support.fails(function() tide.bench.load(path) end, path, "result 1 is damaged")
    local header = '{"x":{"dtype":"U8","shape":[0,4294967296,4294967296],"data_offsets":[0,0]}}'
    path = support.temporary_file(string.char(#header, 0, 0, 0, 0, 0, 0, 0) .. header)
    support.fails(function() tide.load(path) end, path, "is too large")
  end)
end)

describe("examples/bench/soak.lua", function()
  local SOAK = "examples/bench/soak.lua --steps 100 --layers 1 --width 8 --batch 2 --length 16"
  -- The sanitizer would otherwise hold freed memory back, which counts as growth.
  local PROGRAM = "ASAN_OPTIONS=$ASAN_OPTIONS:quarantine_size_mb=0 $TIDE --device cpu "

  support.on_cpu("finds memory flat, captured and eager", function()
    for _, flag in ipairs {"", " --eager"} do
      local output, status = support.shell(PROGRAM .. SOAK .. flag)
      assert.equal(0, status, output)
      assert.matches("\n +100 .*Memory is flat", output)
    end
  end)

  support.on_cpu("fails on a leak", function()
    local leak = "local take, kept = tide.train.take, {}; "
      .. "function tide.train.take(...) kept[#kept + 1] = tide.ones {1000}; return take(...) end"
    local output, status = support.shell(("%s -e '%s' %s"):format(PROGRAM, leak, SOAK))
    assert.equal(1, status, output)
    assert.matches("tensors grew by", output)
  end)
end)
