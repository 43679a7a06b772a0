-- Who has which pages of the cache. A full page is known by its ids and by the page before it, so requests that start
-- alike share it. One that nobody has stays known until its memory is wanted, and the longest unused goes first.

---@class tide.Page
---@field number integer in the pool, from 0
---@field users integer
---@field key? string while it is known
---@field name? integer stands for all the ids up to its end
---@field before? tide.Page in the ring of free pages
---@field after? tide.Page

---@class tide.Pages
---@field size integer the tokens in a page
---@field count integer
---@field free integer how many nobody has
---@field untouched integer the first that has never been handed out
---@field ring tide.Page stands between the ends of the free ones
---@field known table<string, tide.Page>
---@field names integer how many have been given
local Pages = {}
Pages.__index = Pages

---@param self tide.Pages
---@param before? tide.Page
---@param ids integer[]
---@param place integer of a page among those of the ids, from 1
---@return string
local function key_of(self, before, ids, place)
  return (before and before.name or 0) .. ":" .. table.concat(ids, " ", (place - 1) * self.size + 1, place * self.size)
end

---@param self tide.Pages
---@param page tide.Page
---@return tide.Page page
local function use(self, page)
  if page.users == 0 then
    self.free = self.free - 1
  end
  if page.before then
    page.before.after, page.after.before = page.after, page.before
  end
  page.users, page.before, page.after = page.users + 1, nil, nil
  return page
end

---@param self tide.Pages
---@return tide.Page
local function use_free(self)
  local page = self.ring.after --[[@as tide.Page]]
  if self.untouched < self.count and (page.key or page == self.ring) then
    page, self.untouched = {number = self.untouched, users = 0}, self.untouched + 1
  elseif page.key then
    self.known[page.key], page.key = nil, nil
  end
  page.name = nil
  return use(self, page)
end

---@param ids integer[]
---@param count integer how many of them to look for
---@return tide.Page[] # the known pages that they start with
function Pages:find(ids, count)
  local list = {}
  for place = 1, count / self.size do
    list[place] = self.known[key_of(self, list[place - 1], ids, place)]
    if not list[place] then
      break
    end
  end
  return list
end

---Takes some pages to share, and then free ones, if there are enough.
---@param shared tide.Page[]
---@param count integer in all
---@return tide.Page[]?
function Pages:take(shared, count)
  local list, needed = {}, count
  for _, page in ipairs(shared) do
    needed = needed - math.min(page.users, 1)
  end
  if needed > self.free then
    return nil
  end
  for place = 1, count do
    list[place] = shared[place] and use(self, shared[place]) or use_free(self)
  end
  return list
end

---Makes the full pages of a list known.
---@param list tide.Page[]
---@param ids integer[]
---@param count integer how many of the ids are in them, or will be before any later request reads them
function Pages:publish(list, ids, count)
  for place = 1, count / self.size do
    local page = list[place]
    if not page.name then
      local key = key_of(self, list[place - 1], ids, place)
      local twin = self.known[key]
      self.names = self.names + 1
      page.name, page.key, self.known[key] = twin and twin.name or self.names, not twin and key or nil, twin or page
    end
  end
end

---@param list tide.Page[]
function Pages:give_back(list)
  for place = #list, 1, -1 do -- a page is of no use without those before it, so they stay longer
    local page = list[place]
    page.users = page.users - 1
    if page.users == 0 then
      local before = page.key and self.ring.before or self.ring
      page.before, page.after, self.free = before, before.after, self.free + 1
      page.before.after, page.after.before = page, page
    end
  end
end

---@param count integer
---@param size integer
---@return tide.Pages # all free
return function(count, size)
  local ring = {}
  ring.before, ring.after = ring, ring
  return setmetatable({size = size, count = count, free = count, untouched = 0, ring = ring, known = {}, names = 0},
    Pages)
end
