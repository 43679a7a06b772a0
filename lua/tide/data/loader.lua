-- Batches of fixed shapes from token files. Window w holds tokens w * length to (w + 1) * length, the last as a target
-- only. All epochs form one endless order of windows, so a single number says where every rank is.
local check = require "tide.check"
local native = require "tide.native"
local tide = require "tide"
local tokens = require "tide.data.tokens"

local STATE_VERSION = 1
local MAX_BATCH_TOKENS = 2 ^ 28
local SAMPLES, SAMPLE_LENGTH = 16, 64
local ON_HOST = {dtype = "i32", device = "cpu"}

local loader_options = check.options "tide.LoaderOptions"

---@class tide.LoaderOptions
---@field batch integer windows in each of this rank's batches
---@field length integer tokens in a window
---@field separator? integer the id that ends a document; with it, batches are packed
---@field max_documents? integer in a packed batch; by default 16 a window, or one for each 64 tokens if that is more
---@field seed? integer by default 0
---@field shuffle? boolean by default true
---@field rank? integer from 0; by default 0, or `tide.dist.rank()` if `ranks` is left out too
---@field ranks? integer by default `tide.dist.size()`
---@field device? tide.Device where batches go; by default the default device

---@class tide.Batch
---@field ids tide.Tensor i32 [batch,length], or packed [batch*length]
---@field targets tide.Tensor the id that follows each, or -100 after a separator
---@field offsets? tide.Tensor i32 [max_documents+1], if packed

---@class tide.Loader: tide.LoaderOptions
---@field epoch integer that of the next batch's first window, from 1
---@field windows integer in one epoch
---@field merged integer how many documents so far were joined to the one before, as max_documents left no room
---@field package source tide.Tokens
---@field package position integer windows that all ranks together have taken
---@field package fingerprint? integer
local Loader = {}
Loader.__index = Loader

---Makes batches of fixed shapes from token files, in a new seeded order each epoch, without end. With a `separator`
---they are packed: a document ends after each separator and at the end of each window. Ranks share one global order.
---Example:
---    tide.data.write_tokens("ids.bin", tide.arange(1000))
---    local loader = tide.data.loader(tide.data.tokens "ids.bin", {batch = 2, length = 8})
---    print(loader:next().targets)
---@param source tide.Tokens
---@param options tide.LoaderOptions `batch` and `length` are required
---@return tide.Loader
local function new_loader(source, options)
  check.that(getmetatable(source) == tokens.Tokens, "loader", "tokens", "a result of tide.data.tokens", source)
  options = loader_options("loader", options)
  local batch = check.integer("loader", "batch", options.batch, 1)
  local length = check.integer("loader", "length", options.length, 1)
  local ranks = check.integer("loader", "ranks", options.ranks or tide.dist.size(), 1)
  local rank = check.integer("loader", "rank", options.rank or options.ranks and 0 or tide.dist.rank(), 0)
  local device, most = options.device or tide.default_device(), options.max_documents
  check.that(rank < ranks, "loader", "rank", ("below ranks, which is %d"):format(ranks), rank)
  check.choice("loader", "device", device, {cpu = true, cuda = true})
  check.number("loader", "batch * length", batch * length, 1, MAX_BATCH_TOKENS)
  if options.separator then
    check.integer("loader", "separator", options.separator, 0)
    most = most or batch * math.min(length, math.max(16, math.ceil(length / 64)))
    check.integer("loader", "max_documents", most, batch)
    check.number("loader", "max_documents", most, batch, MAX_BATCH_TOKENS)
  elseif most then
    check.fail("loader: max_documents needs a separator")
  end
  if source:count() <= length then
    check.fail("loader: %s is too short: it has %d tokens, and a length of %d needs %d", source.name, source:count(),
      length, length + 1)
  end
  return setmetatable({
    source = source, batch = batch, length = length, separator = options.separator, max_documents = most,
    seed = check.integer("loader", "seed", options.seed or 0, 0), shuffle = options.shuffle ~= false,
    rank = rank, ranks = ranks, device = device,
    windows = math.floor((source:count() - 1) / length), position = 0, epoch = 1, merged = 0,
  }, Loader)
end

---@param loader tide.Loader
---@param position integer
local function move_to(loader, position)
  loader.position, loader.epoch = position, math.floor(position / loader.windows) + 1
end

---@param name string the function
---@param loader tide.Loader
---@param position integer that of the batch's first window on rank 0
---@param rows integer
---@param epoch? integer from 0, whose order to follow; by default each position's own
---@return tide.Batch
---@return integer counted targets
---@return integer merged documents
local function read_batch(name, loader, position, rows, epoch)
  local length, windows, total = loader.length, loader.windows, rows * loader.length
  -- Ids, targets and offsets lie in one buffer, so that they reach the GPU in one copy.
  local buffer = tide.empty({2 * total + (loader.separator and loader.max_documents + 1 or 0)}, ON_HOST)
  for row = 0, rows - 1 do
    local at = position + row * loader.ranks + loader.rank
    local window, order = at % windows, epoch or math.floor(at / windows)
    window = loader.shuffle and native.shuffled(window, windows, loader.seed, order) or window
    tokens.copy(name, loader.source, window * length, length, buffer, row * length)
    tokens.copy(name, loader.source, window * length + 1, length, buffer, total + row * length)
  end
  local counted, merged = total, 0
  if loader.separator then
    counted, merged = native.mark_documents(buffer, rows, length, loader.separator, loader.max_documents)
  end
  buffer = buffer:to(loader.device)
  local shape = loader.separator and {total} or {rows, length}
  return {
    ids = buffer:narrow(1, 1, total):reshape(shape),
    targets = buffer:narrow(1, total + 1, total):reshape(shape),
    offsets = loader.separator and buffer:narrow(1, 2 * total + 1, loader.max_documents + 1),
  }, counted, merged
end

---Gives the next batch. Call it outside a captured function, and pass the batch in.
---@return tide.Batch
---@return integer # how many of its targets are not -100
function Loader:next()
  local batch, counted, merged = read_batch("next", self, self.position, self.batch)
  self.merged = self.merged + merged
  move_to(self, self.position + self.batch * self.ranks)
  return batch, counted
end

---Gives batches for `tide.train.evaluate`, and stays where it is. No window comes twice, on this rank or another, so
---if they run out the last batch is smaller, and there are fewer batches, or on some ranks none.
---@param count integer the most batches
---@return tide.Batch[]
---@return integer # how many of their targets are not -100
function Loader:peek(count)
  local own_windows = math.ceil((self.windows - self.rank) / self.ranks)
  local wanted, batches, targets = math.min(check.integer("peek", "count", count, 1) * self.batch, own_windows), {}, 0
  for taken = 0, wanted - 1, self.batch do
    local rows = math.min(self.batch, wanted - taken)
    local batch, counted = read_batch("peek", self, self.position + taken * self.ranks, rows, self.epoch - 1)
    batches[#batches + 1], targets = batch, targets + counted
  end
  return batches, targets
end

---@param source tide.Tokens
---@return integer # a hash of runs of tokens from the first to the last
local function fingerprint(source)
  local length = math.min(SAMPLE_LENGTH, source:count())
  local sample = tide.empty({SAMPLES * length}, ON_HOST)
  for i = 0, SAMPLES - 1 do
    tokens.copy("state", source, math.floor((source:count() - length) * i / (SAMPLES - 1)), length, sample, i * length)
  end
  return native.hash_tokens(sample)
end

---Says where the loader is, and in what. It is the same on every rank.
---@return table<string, number> # fit for JSON
function Loader:state()
  self.fingerprint = self.fingerprint or fingerprint(self.source)
  return {
    version = STATE_VERSION, position = self.position, tokens = self.source:count(), fingerprint = self.fingerprint,
    length = self.length, separator = self.separator or -1, seed = self.seed, shuffle = self.shuffle and 1 or 0,
  }
end

---Goes on from a saved state. The data, length, separator, seed and shuffle must match; batch and ranks may differ.
---@param state table<string, number> from `state`
function Loader:load_state(state)
  check.that(type(state) == "table", "load_state", "state", "a table from loader:state()", state)
  local own = self:state()
  for _, key in ipairs {"version", "tokens", "fingerprint", "length", "separator", "seed", "shuffle"} do
    if state[key] ~= own[key] then
      local what = (key == "tokens" or key == "fingerprint") and "data than " .. self.source.name or "settings"
      check.fail("load_state: the state is for other %s: it has %s = %s, and this loader has %d", what, key,
        native.describe(state[key]), own[key])
    end
  end
  move_to(self, check.integer("load_state", "position", state.position, 0))
end

check.methods(Loader, "a loader")

return new_loader
