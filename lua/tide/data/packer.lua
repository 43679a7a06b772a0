-- Batches of whole examples, end to end. All epochs form one endless order of batches, so a single number says where
-- every rank is.
local check = require "tide.check"
local native = require "tide.native"
local tide = require "tide"

local STATE_VERSION, IGNORED, MAX_BATCH_TOKENS = 1, -100, 2 ^ 28
local SIZES = 16 -- that batches are padded to, as each needs a graph of its own
local ON_HOST = {dtype = "i32", device = "cpu"}

local packer_options = check.options "tide.PackerOptions"

---@class tide.PackerOptions
---@field batch tide.PositiveInteger the most examples in each of this rank's batches
---@field tokens tide.PositiveInteger the most tokens in one
---@field length? tide.PositiveInteger a longer example is cut to this; by default `tokens`
---@field seed? integer by default 0
---@field device? tide.Device where batches go; by default the default device

---@class tide.Packer: tide.PackerOptions
---@field examples {ids: tide.Tensor, targets: tide.Tensor, counted: integer}[] those that it uses
---@field targets integer how many count in an epoch
---@field cut integer how many of them were longer than `length`
---@field skipped integer how many examples it left out, as no target of theirs counts within that length
---@field package fingerprint string
---@field package position integer batches that all ranks together have taken
---@field package plan {epoch: integer, first: integer, batches: table[][]} an epoch, from 0, and its first position
local Packer = {}
Packer.__index = Packer

---@param self tide.Packer
---@param epoch integer from 0
---@return table[][] # the examples of each batch
local function batches_of(self, epoch)
  local batches, room = {}, 0
  for at = 0, #self.examples - 1 do
    local example = self.examples[native.shuffled(at, #self.examples, self.seed, epoch) + 1]
    if #example.ids > room or #batches[#batches] == self.batch then
      batches[#batches + 1], room = {}, self.tokens
    end
    table.insert(batches[#batches], example)
    room = room - #example.ids
  end
  return batches
end

---Packs whole examples into batches, in a new seeded order each epoch, without end. A batch ends at `batch` examples,
---or where the next would pass `tokens`. It serves `tide.train.run` as a loader does, and ranks share one order.
---
---Example:
---    local example = {ids = tide.tensor {5, 6, 7}, targets = tide.tensor {-100, 7, 0}}
---    print(tide.data.packer({example, example}, {batch = 4, tokens = 16}):next().offsets)
---@param examples tide.Example[] as from `tide.data.conversations`
---@param options tide.PackerOptions `batch` and `tokens` are required
---@return tide.Packer
local function new_packer(examples, options)
  options = packer_options("packer", options)
  check.that(type(examples) == "table", "packer", "examples", "a list", examples)
  check.list("packer", "examples", examples)
  local tokens = check.number("packer", "tokens", options.tokens, 1, MAX_BATCH_TOKENS)
  local self = setmetatable({
    batch = math.min(check.integer("packer", "batch", options.batch, 1), tokens), tokens = tokens,
    length = check.number("packer", "length", options.length or tokens, 1, tokens),
    seed = check.integer("packer", "seed", options.seed or 0, 0), device = options.device or tide.default_device(),
    examples = {}, targets = 0, cut = 0, skipped = 0, position = 0, fingerprint = "",
  }, Packer)
  check.choice("packer", "device", self.device, {cpu = true, cuda = true})
  for i, given in ipairs(examples) do
    check.that(type(given) == "table", "packer", "example " .. i, "a table", given)
    local ids, targets = given.ids, given.targets
    check.that(tide.is_tensor(ids) and tide.is_tensor(targets) and ids:rank() == 1 and native.same_shape(ids, targets),
      "packer", "example " .. i, "a table of ids and targets, two tensors of one length", given)
    local length = math.min(#ids, self.length)
    local example = {ids = ids:narrow(1, 1, length):to(ON_HOST), targets = targets:narrow(1, 1, length):to(ON_HOST)}
    example.counted = example.targets:ne(IGNORED):sum():item()
    if example.counted > 0 then
      table.insert(self.examples, example)
      self.targets, self.cut = self.targets + example.counted, self.cut + (length < #ids and 1 or 0)
      self.fingerprint = native.checksum(self.fingerprint .. native.checksum(example.ids)
        .. native.checksum(example.targets))
    end
  end
  self.skipped = #examples - #self.examples
  if not self.examples[1] then
    check.fail("packer: none of the %d examples has a target, such as an assistant's token, in its first %d tokens",
      #examples, self.length)
  end
  self.plan = {epoch = 0, first = 0, batches = batches_of(self, 0)}
  return self
end

---@param self tide.Packer
---@param examples table[]
---@return tide.Batch
---@return integer counted targets
local function packed(self, examples)
  local ids, targets, offsets, counted = {}, {}, {0}, 0
  for i = 1, self.batch do
    local example = examples[i]
    offsets[i + 1] = offsets[i] + (example and #example.ids or 0)
    if example then
      ids[i], targets[i], counted = example.ids, example.targets, counted + example.counted
    end
  end
  local used, step = offsets[#offsets], math.ceil(self.tokens / SIZES)
  local total = math.min(math.ceil(used / step) * step, self.tokens)
  -- All lie in one buffer, so that they reach the GPU in one copy.
  local buffer = tide.cat {
    tide.cat(ids):pad {0, total - used}, tide.cat(targets):pad({0, total - used}, {value = IGNORED}),
    tide.tensor(offsets, ON_HOST),
  }
  local parts = buffer:to(self.device):split {total, total, #offsets}
  return {ids = parts[1], targets = parts[2], offsets = parts[3]}, counted
end

---Gives the next batch. Call it outside a captured function, and pass the batch in.
---@return tide.Batch # packed. Tokens after the last offset are padding
---@return integer # how many of its targets are not -100
function Packer:next()
  local at, plan = self.position + tide.dist.rank(), self.plan
  while at < plan.first or at >= plan.first + #plan.batches do
    local epoch = at < plan.first and 0 or plan.epoch + 1
    plan = {epoch = epoch, first = epoch == 0 and 0 or plan.first + #plan.batches, batches = batches_of(self, epoch)}
  end
  self.position, self.plan = self.position + tide.dist.size(), plan
  return packed(self, plan.batches[at - plan.first + 1])
end

---Gives this rank's share of the first epoch's batches, for `tide.train.evaluate`, and stays where it is.
---@param count integer the most batches
---@return tide.Batch[]
---@return integer # how many of their targets are not -100
function Packer:peek(count)
  local all, batches, targets, ranks = batches_of(self, 0), {}, 0, tide.dist.size()
  for at = tide.dist.rank() + 1, math.min(#all, check.integer("peek", "count", count, 1) * ranks), ranks do
    local batch, counted = packed(self, all[at])
    batches[#batches + 1], targets = batch, targets + counted
  end
  return batches, targets
end

---How many batches the first epochs have, over all ranks.
---@param epochs number at most 10000, and perhaps with a fraction
---@return integer
function Packer:count(epochs)
  local count = 0
  for epoch = 0, math.ceil(check.number("count", "epochs", epochs, 0, 10000)) - 1 do
    count = count + math.ceil(#batches_of(self, epoch) * math.min(epochs - epoch, 1))
  end
  return count
end

---Says where the packer is, and in what. It is the same on every rank.
---@return table<string, number|string> # fit for JSON
function Packer:state()
  return {
    version = STATE_VERSION, position = self.position, fingerprint = self.fingerprint, batch = self.batch,
    tokens = self.tokens, length = self.length, seed = self.seed,
  }
end

---Goes on from a saved state. The examples and the options must match.
---@param state table<string, number|string> from `state`
function Packer:load_state(state)
  check.that(type(state) == "table", "load_state", "state", "a table from packer:state()", state)
  local own = self:state()
  for _, key in ipairs {"version", "tokens", "length", "batch", "seed", "fingerprint"} do
    if state[key] ~= own[key] then
      check.fail("load_state: the state is for other %s: it has %s = %s, and this packer has %s",
        key == "fingerprint" and "examples" or "settings", key, native.describe(state[key]), native.describe(own[key]))
    end
  end
  self.position = check.number("load_state", "position", check.integer("load_state", "position", state.position), 0,
    2 ^ 31)
end

check.methods(Packer, "a packer")

return new_packer
