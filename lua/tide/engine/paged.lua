-- Runs one of tide's models on a paged cache.
--
-- Attention's keys lie in a pool of pages, and each slot has a row of a table that lists its own. A recurrent state is
-- a row for each slot. So is a window: its table names the same few pages over and over, as a ring.
--
-- A prompt goes in packed chunks, all but its last token, which a step then takes like any other. A step runs on the
-- first slots, in place, so when many of those are empty the requests are moved down.
--
-- Where pages are all that a sequence leaves, requests share any that start alike. Otherwise only those with one prompt
-- that join together do: the first is fed, and its states are copied to its twins.
local new_paged_cache = require "tide.paged_cache"
local new_pages = require "tide.engine.pages"
local new_sampler = require "tide.engine.sampler"
local sizes = require "tide.engine.sizes"
local slots = require "tide.engine.slots"
local tide = require "tide"

local kernels, PAGE, rounded = tide.kernels, sizes.PAGE, sizes.rounded

local LEAST_CHUNK, MOST_PROMPTS = 256, 64 -- so few tokens take hardly longer than one; the prompts in a chunk
local FEW_ROWS = 16 -- a step of fewer is hardly faster, and so not worth another graph

---@class tide.PagedRunner: tide.Runner
---@field model tide.Module
---@field device tide.Device
---@field sizes tide.RunnerSizes
---@field blocks table[] for each block that has a cache, its pools and table, or its states
---@field lengths tide.Tensor i32 [slots+1]. The last row of these tensors is for the padding of a chunk
---@field table tide.Tensor i32 [slots+1,width]
---@field states tide.Tensor[] recurrent
---@field rings table<integer, tide.Tensor> by window, tables likewise
---@field shares boolean whether its pages are all that it holds of a sequence
---@field pages tide.Pages
---@field latest? tide.Request the last of those that are about to join
---@field width integer the pages of the call's longest sequence
---@field rows integer the slots in the last step
---@field options tide.GenerateOptions
---@field decode function
---@field prefill function
local Paged = {}
Paged.__index = Paged

---The model's cache for some slots.
---@param self tide.PagedRunner
---@param width integer
---@param rows_of fun(x: tide.Tensor): tide.Tensor gives their rows
---@return table
local function cache_of(self, width, rows_of)
  local lengths, tables = rows_of(self.lengths), {}
  local cache = {
    model = self.model, batch = #lengths, lengths = lengths, blocks = {}, kv_caches = {},
    capacity = self.sizes.attends and width * PAGE or 2 ^ 31 - 1, window = self.states[1] and 0,
  }
  for i, block in pairs(self.blocks) do
    cache.blocks[i] = {}
    if block.k then
      tables[block.table] = tables[block.table] or rows_of(block.table:narrow(2, 1, width))
      cache.blocks[i] = new_paged_cache(block.k, block.v, tables[block.table], cache)
      table.insert(cache.kv_caches, cache.blocks[i])
    end
    for j, state in ipairs(block) do
      cache.blocks[i][j] = rows_of(state)
    end
  end
  return cache
end

---@param self tide.PagedRunner
---@param model tide.Module an argument, so that capture looks in it for variables
---@param rows integer
---@param width integer
---@param settings table
---@return tide.Tensor
---@return tide.Tensor?
local function decode(self, model, rows, width, settings)
  ---@param x tide.Tensor
  ---@return tide.Tensor
  local function first(x) return x:narrow(1, 1, rows) end
  local sampler, cache = self.sampler, cache_of(self, width, first)
  local logits = model(first(sampler.newest), {cache = cache, lengths = first(sampler.wanted), last_only = true})
  if settings.hooked then
    return logits:squeeze(2)
  end
  return sampler:draw(logits:squeeze(2), settings)
end

---@param self tide.PagedRunner
---@param model tide.Module
---@param ids tide.Tensor
---@param offsets tide.Tensor
---@param rows tide.Tensor the slot of each sequence
---@param width integer
local function prefill(self, model, ids, offsets, rows, width)
  local cache = cache_of(self, width, function(x) return x:index_select(1, rows) end)
  -- Nothing reads the logits. The planner drops them, and with them the rest of the last block.
  model(ids, {cache = cache, offsets = offsets, last_only = not self.replays})
  kernels.index_put(self.lengths, 1, rows, cache.lengths)
  for i, block in pairs(self.blocks) do
    for j, state in ipairs(block) do
      kernels.index_put(state, 1, rows, cache.blocks[i][j])
    end
  end
end

---Empties the slots for a new call.
---@param count integer the slots that it may use
---@param width integer
---@param options tide.GenerateOptions
---@param pages? tide.Pages from an earlier call, if what they hold is still right
function Paged:start(count, width, options, pages)
  self.slots, self.width = math.min(count, self.sizes.slots), math.min(width, self.sizes.width)
  self.options, self.rows, self.pages = options, 0, pages or new_pages(self.sizes.pages, PAGE)
  self.latest = nil
  self.lengths:zero_()
end

---@param request tide.Request
---@return boolean
function Paged:reserve(request)
  local prompt, latest, pooled = request.prompt, self.latest, self.sizes.pages > 0
  local sharable = self.shares and #prompt - 1 or 0
  local twin = not self.shares and latest and latest.prompt == prompt and (latest.twin or latest) or nil
  local shared = twin and pooled and table.move(twin.pages, 1, math.floor((#prompt - 1) / PAGE), 1, {})
    or self.pages:find(prompt, sharable)
  request.pages = self.pages:take(shared, pooled and sizes.pages_of(request) or 0)
  if request.pages then -- prompts are fed in order, and each layer writes a whole chunk before it attends
    self.pages:publish(request.pages, prompt, sharable)
    self.latest, request.twin, request.cached = request, twin, twin and #prompt - 1 or #shared * PAGE
  end
  return request.pages ~= nil
end

---@param x tide.Tensor
---@param from tide.Tensor
---@param to tide.Tensor
local function copy_rows(x, from, to)
  kernels.index_put(x, 1, to, x:index_select(1, from))
end

---Gives each request that has a twin what its twin's prompt has left, apart from the full pages, which they share.
---@param self tide.PagedRunner
---@param requests tide.Request[]
local function copy_twins(self, requests)
  local rows, pages, like = {{}, {}}, {{}, {}}, {dtype = "i64", device = self.device}
  for _, request in ipairs(requests) do
    for side, own in ipairs(request.twin and {request.twin, request} or {}) do
      local last = own.pages[math.floor(request.cached / PAGE) + 1]
      rows[side][#rows[side] + 1], pages[side][#pages[side] + 1] = own.slot - 1, last and last.number
    end
  end
  if not rows[1][1] then
    return
  end
  local both = tide.tensor(rows, like)
  local moves = {[self.table] = tide.tensor(pages, like)}
  for window, ring in pairs(self.rings) do
    moves[ring] = ring:narrow(2, 1, self.sizes.rings[window]):index_select(1, both:flatten()):reshape(2, -1)
  end
  for _, block in pairs(self.blocks) do
    for _, pool in ipairs {block.k, block.v} do
      copy_rows(pool:transpose(2, 3), unpack(moves[block.table]:unbind()))
    end
  end
  for _, state in ipairs(self.states) do
    copy_rows(state, unpack(both:unbind()))
  end
end

---Feeds as much of the prompts as one chunk holds.
---@param self tide.PagedRunner
---@param requests tide.Request[]
---@return boolean # false if none was left
local function feed(self, requests)
  local ids, offsets, rows, chunk, longest = {}, {0}, {}, self.options.chunk, 0
  for _, request in ipairs(requests) do
    local count = math.min(#request.prompt - 1 - request.cached, chunk - #ids, self.sizes.piece)
    if count > 0 and #rows < MOST_PROMPTS then
      table.move(request.prompt, request.cached + 1, request.cached + count, #ids + 1, ids)
      request.cached, offsets[#offsets + 1], rows[#rows + 1] = request.cached + count, #ids, request.slot - 1
      longest = math.max(longest, request.cached)
    end
  end
  if not rows[1] then
    return false
  end
  local width = self.width
  if self.replays then
    local most = math.min(#rows > 8 and MOST_PROMPTS or #rows > 1 and 8 or 1, self.sizes.slots)
    for i = #rows + 1, most do
      rows[i], offsets[i + 1] = self.sizes.slots, #ids
    end
    for i = #ids + 1, math.min(rounded(#ids, LEAST_CHUNK), chunk) do
      ids[i] = 0
    end
  else
    width = math.min(math.ceil(longest / PAGE), width)
  end
  local i32 = {dtype = "i32", device = self.device}
  self.prefill(self.model, tide.tensor(ids, {dtype = "i64", device = self.device}), tide.tensor(offsets, i32),
    tide.tensor(rows, i32), width)
  return true
end

---@param requests tide.Request[]
function Paged:join(requests)
  local rows, lengths, lists = slots.of(requests, self.device), {}, {}
  for i, request in ipairs(requests) do
    lengths[i], lists[i] = request.cached, {}
    for place = 1, self.sizes.pages > 0 and self.width or 0 do
      lists[i][place] = request.pages[place] and request.pages[place].number or 0
    end
  end
  slots.put(self.lengths, rows, lengths)
  slots.put(self.table:narrow(2, 1, #lists[1]), rows, lists)
  for _, state in ipairs(self.states) do
    slots.put(state, rows, 0)
  end
  repeat
  until not feed(self, requests)
  copy_twins(self, requests)
  self.latest = nil
end

---@param requests tide.Request[]
function Paged:leave(requests)
  slots.put(self.lengths, slots.of(requests, self.device), 0) -- so that an empty slot attends to nothing
  for _, request in ipairs(requests) do
    if self.shares and self.options.reuse then
      local ids = table.move(request.prompt, 1, #request.prompt, 1, {})
      table.move(request.ids, 1, #request.ids, #ids + 1, ids)
      self.pages:publish(request.pages, ids, math.min(#ids, #request.prompt + request.drawn - 1))
    end
    self.pages:give_back(request.pages)
    request.pages = nil
  end
end

---Moves the requests into the first slots. It swaps rows, as a ring belongs to its row of a table.
---@param self tide.PagedRunner
---@param running tide.Request[]
---@param rows integer
local function move_down(self, running, rows)
  local used, from, to, slot = {}, {}, {}, 0
  for _, request in ipairs(running) do
    used[request.slot] = true
  end
  for _, request in ipairs(running) do
    if request.slot > rows then
      repeat
        slot = slot + 1
      until not used[slot]
      local at = #from
      from[at + 1], from[at + 2], to[at + 1], to[at + 2] = request.slot - 1, slot - 1, slot - 1, request.slot - 1
      request.slot = slot
    end
  end
  local like = {dtype = "i64", device = self.device}
  local sources, targets = tide.tensor(from, like), tide.tensor(to, like)
  for _, list in ipairs {{self.lengths, self.table}, self.states, self.rings, self.sampler:by_slot()} do
    for _, x in pairs(list) do
      copy_rows(x, sources, targets)
    end
  end
end

---@param running tide.Request[]
---@param settings table
---@return tide.Tensor
---@return tide.Tensor?
function Paged:step(running, settings)
  local rows, highest = #running, 0
  if self.replays then -- powers of two, and past 64 also halfway between them
    local whole = rounded(rows, math.min(self.rows, FEW_ROWS))
    rows = math.min(whole > 64 and rows <= whole * 0.75 and whole * 0.75 or whole, self.sizes.slots)
  end
  for _, request in ipairs(running) do
    highest = math.max(highest, request.slot)
  end
  if highest > rows then
    move_down(self, running, rows)
  end
  self.rows = rows
  return self.decode(self.model, rows, self.width, settings)
end

---@param self tide.PagedRunner
---@param needs table a block's, from `sizes.choose`
---@param dtype tide.Dtype
---@return table
local function new_block(self, needs, dtype)
  local block, count, i32 = {}, self.sizes.slots + 1, {dtype = "i32", device = self.device}
  for i, state in ipairs(needs) do
    block[i] = tide.zeros({count, unpack(state:shape(), 2)}, {dtype = state:dtype(), device = self.device})
    table.insert(self.states, block[i])
  end
  if not needs.paged then
    return block
  end
  local ring = self.sizes.rings[needs.window or false]
  if ring and not self.rings[needs.window] then
    self.rings[needs.window] = tide.arange(count, i32):unsqueeze(2) * ring + tide.arange(self.sizes.width, i32) % ring
  end
  local shape = {ring and count * ring or self.sizes.pages, needs.heads, PAGE, needs.size} -- a head's rows together
  block.k = tide.empty(shape, {dtype = dtype, device = self.device}):transpose(2, 3)
  block.v = tide.empty(shape, {dtype = dtype, device = self.device}):transpose(2, 3)
  block.table = ring and self.rings[needs.window] or self.table
  return block
end

---@param model tide.Module
---@param made tide.RunnerSizes
---@return tide.PagedRunner
return function(model, made)
  local device = model.tokens.weight:device()
  local i32 = {dtype = "i32", device = device}
  ---@type table
  local self = setmetatable({
    model = model, device = device, sizes = made, blocks = {}, states = {}, rings = {},
    lengths = tide.zeros({made.slots + 1}, i32), table = tide.zeros({made.slots + 1, made.width}, i32),
    sampler = new_sampler(made.slots, model.config.vocab, device), replays = sizes.replays(device),
  }, Paged)
  for i, needs in pairs(made.blocks) do
    self.blocks[i] = new_block(self, needs, model.tokens.weight:dtype())
  end
  self.shares = made.pages > 0 and not self.states[1] and not next(self.rings)
  for name, run in pairs {decode = decode, prefill = prefill} do
    ---@param ... any
    ---@return any ...
    local function bound(...) return run(self, ...) end
    self[name] = self.replays and tide.capture(bound, {warm = true}) or bound
  end
  return self
end
