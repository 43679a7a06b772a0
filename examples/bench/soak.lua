-- Trains a small Llama on packed documents for many steps, and fails if any kind of memory grows after the warm-up.
local tide = require "tide"
local flags = require "tide.flags"

local SIZES = {{"steps", 10000}, {"layers", 2}, {"heads", 2}, {"width", 128}, {"batch", 8}, {"length", 128}}
local VOCAB, TOKENS, SEPARATOR = 512, 100000, 0
local REPORTS, WARMUP_REPORTS = 10, 2
local MIB = 2 ^ 20
-- The slack, in MiB, covers code that LuaJIT compiles late, and one more segment of the allocator.
local COLUMNS = {
  {name = "host RSS", slack = 8}, {name = "Lua heap", slack = 1}, {name = "tensors", slack = 0.1},
  {name = "reserved", slack = 20},
}

local parser = require("argparse")("tide examples/bench/soak.lua", "Shows that memory stays flat over a long run.")
for _, size in ipairs(SIZES) do
  flags.number(parser, size[1], "count", size[2])
end
parser:flag("--eager", "Run op by op, with batches of eight lengths, instead of replaying graphs.")
local args = parser:parse()

-- Ids count upwards from a random start, in documents of about 40.
local function make_tokens()
  local path, ids = os.tmpname(), {1}
  for i = 2, TOKENS do
    ids[i] = math.random(40) == 1 and SEPARATOR or (ids[i - 1] == SEPARATOR and i or ids[i - 1]) % (VOCAB - 1) + 1
  end
  tide.data.write_tokens(path, ids)
  local tokens = tide.data.tokens(path)
  os.remove(path) -- the mapping outlives the name
  return tokens
end

local tokens, loaders = make_tokens(), {}
for i = 1, args.eager and 8 or 1 do
  local length = math.ceil(args.length * (17 - i) / 16)
  loaders[i] = tide.data.loader(tokens, {batch = args.batch, length = length, separator = SEPARATOR, seed = i})
end
local model = tide.models.Llama {vocab = VOCAB, layers = args.layers, heads = args.heads, width = args.width}
model:to(tide.default_device() == "cuda" and "bf16" or "f32")
local optimizer = tide.optim.AdamW(model:parameters(), {clip = 1})
local loss, schedule = tide.train.language_loss(model), tide.optim.schedule {lr = 1e-3, steps = args.steps}

local function eager_step(batches, targets)
  optimizer:zero_grad()
  local mean = loss(batches[1]) / math.max(targets, 1)
  mean:backward()
  optimizer:step()
  return mean
end

-- In MiB, in the order of COLUMNS.
local function measure()
  local status = assert(io.open "/proc/self/status")
  local resident = status:read("*a"):match("VmRSS:%s*(%d+)") / 1024
  status:close()
  collectgarbage() -- so that only what is still held counts; a finalised object takes two collections
  collectgarbage()
  local memory = tide.memory()
  return {resident, collectgarbage "count" / 1024, memory.live / MIB, memory.peak_reserved / MIB}
end

local step, done, start = args.eager and eager_step or tide.train.stepper(optimizer, loss), 0, tide.clock()
local baseline, grown = nil, {}
print(("Memory in MiB; tensors and reserved are on %s."):format(tide.default_device()))
print("   step seconds    loss  host RSS  Lua heap   tensors  reserved")
for report = 1, REPORTS do
  local mean
  repeat
    done = done + 1
    optimizer:set_lr(schedule(done))
    mean = step(tide.train.take(loaders[math.random(#loaders)], 1))
  until done >= args.steps * report / REPORTS
  mean = mean:item()
  local now = measure()
  print(("%7d %7.1f %7.3f %9.2f %9.2f %9.2f %9.2f"):format(done, tide.clock() - start, mean, unpack(now)))
  baseline = report == WARMUP_REPORTS and now or baseline
  for i, column in ipairs(report == REPORTS and COLUMNS or {}) do
    if now[i] > baseline[i] + column.slack then
      grown[#grown + 1] = ("%s grew by %.2f MiB"):format(column.name, now[i] - baseline[i])
    end
  end
end
print(grown[1] and table.concat(grown, "\n") or "Memory is flat.")
os.exit(not grown[1], true)
