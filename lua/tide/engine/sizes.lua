-- How large a paged runner is. A graph serves one set of shapes, so on a GPU each size is rounded up to one of a few.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"
local plan = require "tide.plan"
local tide = require "tide"

local PAGE, LEAST_WIDTH, MOST_TOKENS = 32, 16, 2 ^ 29 -- a page's tokens; a table's pages; a sequence's tokens
local LEAST_PIECE = 512 -- tokens of a prompt that a ring has room for beside its window
local MEMORY_SHARE = 0.8 -- of what is free

---@class tide.RunnerSizes
---@field slots integer
---@field width integer the pages of the longest sequence
---@field pages integer in the pool; 0 if no block has one
---@field piece integer the most tokens of one prompt in a chunk
---@field rings table<integer, integer> by window, for those with a ring: the pages that each slot has of its own
---@field attends? boolean whether any block has keys
---@field full? boolean whether memory allowed no more
---@field budget number the bytes that it was allowed
---@field blocks table[] for each block that has one, its cache for one slot, or what `nn.Attention` needs of pages

local sizes = {PAGE = PAGE}

---@param device tide.Device
---@return boolean # whether steps are planned, and have rounded shapes. The CPU does that only to test it
function sizes.replays(device)
  return device == "cuda" or plan.on_cpu
end

---@param path string
---@param pattern string
---@return number # infinite if the system does not say
local function system_number(path, pattern)
  local file = io.open(path)
  local text = file and file:read "*a"
  if file then
    file:close()
  end
  return tonumber(text and text:match(pattern) or "") or math.huge
end

---@param device tide.Device
---@return number free the bytes that new tensors can have
---@return number most those that they could if no other process had any
function sizes.memory(device)
  local use = tide.memory(device)
  if device == "cuda" then
    local card = assert(tide.gpu()).memory
    if card == 0 then -- the stand-in of --compile-for
      return math.huge, math.huge
    end
    return math.min(native.free_gpu_memory() + use.cached, card - use.live), card - use.live
  end
  local total = 1024 * system_number("/proc/meminfo", "MemTotal:%s*(%d+)")
  local most = math.min(total, system_number("/sys/fs/cgroup/memory.max", "^%d+")) - use.live
  return math.min(1024 * system_number("/proc/meminfo", "MemAvailable:%s*(%d+)") + use.cached, most), most
end

---@param count number
---@param least? integer
---@return integer # a power of two
function sizes.rounded(count, least)
  return math.max(least or 1, 2 ^ select(2, math.frexp(count - 1)))
end

---@param request tide.Request
---@return integer # its last token is never fed back
function sizes.pages_of(request)
  return math.ceil((#request.prompt + request.limit - 1) / PAGE)
end

---@class tide.Demand
---@field slots integer
---@field width integer
---@field pages integer with which no request would wait for any
---@field longest integer the pages of one request

---@param requests tide.Request[]
---@param slots integer
---@return tide.Demand
function sizes.demand(requests, slots)
  local needs, pages = {}, 0
  for i, request in ipairs(requests) do
    needs[i] = sizes.pages_of(request)
  end
  table.sort(needs)
  for i = math.max(#needs - slots, 0) + 1, #needs do
    pages = pages + needs[i]
  end
  local longest = needs[#needs]
  return {slots = sizes.rounded(slots), width = sizes.rounded(longest, LEAST_WIDTH), pages = pages, longest = longest}
end

---@param requests tide.Request[]
---@param made tide.RunnerSizes
---@return tide.Request? request one that would never fit
---@return integer? # the most tokens that do
function sizes.too_long(requests, made)
  local most = math.min(made.pages > 0 and made.pages or math.huge, made.attends and made.width or math.huge)
  for _, request in ipairs(requests) do
    if sizes.pages_of(request) > most then
      return request, most * PAGE
    end
  end
end

---Chooses the windows that get rings, and counts the bytes of a page and of a slot.
---@param made tide.RunnerSizes
---@param options tide.GenerateOptions
---@param element integer the bytes of one
---@return number page_bytes
---@return number slot_bytes
local function lay_out(made, options, element)
  local page_bytes, slot_bytes = 0, 0
  for _, block in pairs(made.blocks) do
    local bytes, piece = block.heads and 2 * PAGE * block.heads * block.size * element or 0, assert(options.chunk)
    if block.window and not options.reuse then -- a ring's pages cannot be shared
      piece = math.min(piece, math.max(LEAST_PIECE, math.floor(block.window / 2)))
      local ring = math.ceil((block.window + piece) / PAGE) + 1
      if ring <= made.width / 2 then
        made.rings[block.window], made.piece = ring, math.min(made.piece, piece)
        bytes, slot_bytes = 0, slot_bytes + ring * bytes
      end
    end
    for _, state in ipairs(block) do
      slot_bytes = slot_bytes + state:numel() * dtypes.bytes[state:dtype()]
    end
    page_bytes, made.attends = page_bytes + bytes, made.attends or block.heads ~= nil
  end
  return page_bytes, slot_bytes
end

---@param model tide.Module
---@param wanted tide.Demand
---@param options tide.GenerateOptions
---@return tide.RunnerSizes
function sizes.choose(model, wanted, options)
  local weight = model.tokens.weight
  local made = {width = math.min(wanted.width, MOST_TOKENS / PAGE), piece = options.chunk, rings = {}, blocks = {}}
  for i, block in ipairs(model.blocks) do
    made.blocks[i] = block:new_cache {batch = 1, dtype = weight:dtype(), device = weight:device(), paged = true} or nil
    local state = made.blocks[i]
    check.that(not state or state.paged or not getmetatable(state), "generate", "each block's cache in a paged model",
      "that of an nn.Attention, or a list of tensors", state)
  end
  local page_bytes, slot_bytes = lay_out(made, options, dtypes.bytes[weight:dtype()])
  made.width = made.attends and made.width or 1
  slot_bytes = slot_bytes + 4 * made.width + 8 * model.config.vocab -- its table and its logits
  local longest, free, most = wanted.longest * page_bytes, sizes.memory(weight:device())
  -- What the system calls taken may be its file cache, so a request is not refused for that.
  local budget = math.floor(math.max(MEMORY_SHARE * free, math.min(longest + slot_bytes, MEMORY_SHARE * most)))
  local for_slots = math.min(page_bytes > 0 and budget / 2 or budget, budget - longest)
  made.slots = math.max(math.min(wanted.slots, math.floor(for_slots / slot_bytes)), 1)
  local affordable = page_bytes > 0 and math.max(math.floor((budget - made.slots * slot_bytes) / page_bytes), 1) or 0
  made.pages, made.budget = math.min(wanted.pages, affordable), budget
  made.full = made.slots < wanted.slots or page_bytes > 0 and made.pages < wanted.pages
  return made
end

---@param made tide.RunnerSizes
---@param model tide.Module
---@return boolean # whether memory was short when they were chosen, and far more has been freed since
function sizes.is_outgrown(made, model)
  return made.full and sizes.memory(model.tokens.weight:device()) > 2 * made.budget or false
end

return sizes
