local json = require "tide.json"
local native = require "tide.native"
local support = require "spec.support"
local tide = require "tide"

local function little_endian(width, values)
  local bytes = {}
  for _, value in ipairs(values) do
    for place = 0, width - 1 do
      bytes[#bytes + 1] = string.char(math.floor(value / 256 ^ place) % 256)
    end
  end
  return table.concat(bytes)
end

local function header(magic, version, count)
  return little_endian(4, {magic, version, count}) .. ("\0"):rep(1012)
end

local function tokens_of(ids)
  return tide.data.tokens(support.temporary_file(little_endian(2, ids)))
end

local function counting(count)
  return tokens_of(tide.arange(count):totable())
end

-- The first id of each window in the next batches.
local function starts(loader, steps)
  local found = {}
  for _ = 1, steps do
    for _, row in ipairs(loader:next().ids:totable()) do
      found[#found + 1] = row[1]
    end
  end
  return found
end

describe("data.tokens", function()
  support.on_cpu("joins files of each format", function()
    local tokens = tide.data.tokens {
      support.temporary_file(little_endian(2, {1, 65535})),
      support.temporary_file(header(20240520, 1, 1) .. little_endian(2, {3})),
      support.temporary_file(header(20240801, 7, 3) .. little_endian(4, {128255, 5, 2 ^ 31 - 1})),
    }
    local all = {1, 65535, 3, 128255, 5, 2 ^ 31 - 1}
    assert.same({6, "i32", {5}}, {tokens:count(), tokens:read(1, 1):dtype(), tokens:read(-2, 1):totable()})
    for first = 1, 6 do
      for last = first - 1, 6 do
        assert.same({unpack(all, first, last)}, tokens:read(first, last - first + 1):totable())
      end
    end
    support.fails(function() tokens:read(0, 1) end, "read", "tokens 1 to 6")
    support.fails(function() tokens:read(6, 2) end, "2 cannot be read from 6")
    local wide = tide.data.tokens(support.temporary_file(little_endian(4, {70000, 2 ^ 31})), {dtype = "u32"})
    assert.same({70000}, wide:read(1, 1):totable())
    support.fails(function() wide:read(1, 2) end, "a token above 2147483647")
  end)

  support.on_cpu("names a damaged file and its fault", function()
    for contents, fault in pairs {
      [("To be, or not to be\r\n"):rep(20)] = "it is text",
      [""] = "it is empty", abc = "not a multiple of 2", ["\147NUMPY\1\0"] = ".npy",
      [header(20240520, 1, 0)] = "it is empty", [header(20240520, 1, 2):sub(1, 100)] = "truncated",
      [header(20240520, 1, 2) .. "ab"] = "truncated", [header(20240520, 1, 1) .. "abcd"] = "count is wrong",
      [header(20240520, 1, 2 ^ 32 - 1) .. "ab"] = "count is wrong", [header(20240801, 1, 1) .. "abcd"] = "version is 1",
    } do
      local path = support.temporary_file(contents)
      support.fails(function() tide.data.tokens(path) end, "tokens: cannot read " .. path, fault)
    end
    local narrow = support.temporary_file(header(20240520, 1, 2) .. "abcd")
    support.fails(function() tide.data.tokens(narrow, {dtype = "u32"}) end, "header says u16")
    support.fails(function() tide.data.tokens "spec" end, "not a regular file")
    support.fails(function() tide.data.tokens "absent.bin" end, "absent.bin", "No such file")
    support.fails(function() tide.data.tokens {} end, "a file's name")
  end)

  support.on_cpu("reads past 2^32 tokens, and survives a file that shrinks", function()
    local path = support.temporary_file()
    local file = assert(io.open(path, "wb"))
    assert(file:seek("set", 2 ^ 34))
    file:write(little_endian(2, {7, 8}))
    file:close()
    local tokens = tide.data.tokens(path)
    assert.same({2 ^ 33 + 2, {0, 7, 8}}, {tokens:count(), tokens:read(-3, 3):totable()})
    assert(io.open(path, "wb")):close()
    for _ = 1, 2 do
      support.fails(function() tokens:read(-3, 3) end, path, "has shrunk")
    end
  end)

  support.on_cpu("writes llm.c's format, and keeps the old file if that fails", function()
    local path = support.temporary_file()
    assert.equal(2, tide.data.write_tokens(path, {70000, 1}, {dtype = "u32"}))
    assert.equal(header(20240801, 7, 2) .. little_endian(4, {70000, 1}), support.read_file(path))
    local old = tide.data.tokens(path)
    tide.data.write_tokens(path, function(write)
      write {1, 2}
      write {}
      write(tide.arange(3, 5))
    end)
    for _, id in ipairs {65536, -1, 0.5, "1"} do
      support.fails(function() tide.data.write_tokens(path, {1, id}) end, "from 0 to 65535")
    end
    support.fails(function() tide.data.write_tokens(path, {}) end, "no tokens")
    assert.equal(header(20240520, 1, 4) .. little_endian(2, {1, 2, 3, 4}), support.read_file(path))
    assert.same({70000, 1}, old:read(1, 2):totable())
  end)
end)

describe("data.loader", function()
  support.on_both("gives windows in order, with the next ids as targets", function(device)
    local loader = tide.data.loader(counting(11), {batch = 2, length = 3, shuffle = false})
    local batch, counted = loader:next()
    assert.same({{0, 1, 2}, {3, 4, 5}}, batch.ids:totable())
    assert.same({{1, 2, 3}, {4, 5, 6}}, batch.targets:totable())
    assert.same({6, 1, device}, {counted, loader.epoch, batch.ids:device()})
    assert.same({{6, 0}, 2}, {starts(loader, 1), loader.epoch})
  end)

  support.on_cpu("takes each window once an epoch, in an order that depends on the seed and the epoch", function()
    for _, windows in ipairs {1, 2, 16, 17, 100} do
      local tokens, orders = counting(windows + 1), {}
      for seed = 0, 1 do
        local loader = tide.data.loader(tokens, {batch = windows, length = 1, seed = seed})
        for _ = 1, 2 do
          local order = starts(loader, 1)
          assert.is_true(windows < 16 or not orders[table.concat(order, " ")])
          orders[table.concat(order, " ")] = true
          table.sort(order)
          assert.same(tide.arange(windows):totable(), order)
        end
      end
    end
  end)

  support.on_cpu("keeps the order that saved states rely on", function()
    assert.same({187, 792, 66, 257}, starts(tide.data.loader(counting(1001), {batch = 4, length = 1, seed = 7}), 1))
  end)

  support.on_cpu("shares one order among any number of ranks, across a saved state", function()
    local tokens = counting(83)
    local alone = tide.data.loader(tokens, {batch = 6, length = 4, seed = 3})
    for _, ranks in ipairs {2, 3, 6} do
      local state = native.json_decode(json.encode("spec", alone:state()))
      local expected = starts(alone, 3)
      for rank = 0, ranks - 1 do
        local loader = tide.data.loader(tokens, {batch = 6 / ranks, length = 4, seed = 3, rank = rank, ranks = ranks})
        loader:load_state(state)
        for i, start in ipairs(starts(loader, 3)) do
          assert.equal(expected[(i - 1) * ranks + rank + 1], start)
        end
        assert.same({alone:state(), alone.epoch}, {loader:state(), loader.epoch})
      end
    end
  end)

  support.on_both("packs documents, and joins those that find no room", function()
    local tokens = tokens_of {1, 9, 2, 3, 4, 5, 6, 9, 9, 9, 7, 8, 1}
    for _, offsets in ipairs {{0, 4, 8, 12}, {0, 2, 4, 8, 9, 12}, {0, 2, 4, 8, 9, 10, 12, 12, 12}} do
      local most = #offsets - 1
      local options = {batch = 3, length = 4, separator = 9, max_documents = most, shuffle = false}
      local loader = tide.data.loader(tokens, options)
      local batch, counted = loader:next()
      assert.same({1, 9, 2, 3, 4, 5, 6, 9, 9, 9, 7, 8}, batch.ids:totable())
      assert.same({9, -100, 3, 4, 5, 6, 9, -100, -100, -100, 8, 1}, batch.targets:totable())
      assert.same({offsets, 8, math.max(6 - most, 0)}, {batch.offsets:totable(), counted, loader.merged})
    end
  end)

  support.on_both("feeds a captured function", function()
    local loader = tide.data.loader(counting(99), {batch = 2, length = 4, separator = 5})
    local step = tide.capture(function(batch)
      return batch.ids:sum() + batch.targets:sum() + batch.offsets:sum()
    end)
    for _ = 1, 12 do
      local batch = loader:next()
      assert.equal(tide.cat {batch.ids, batch.targets, batch.offsets}:sum():item(), step(batch):item())
    end
  end)

  support.on_cpu("refuses bad settings, and the state of other data or settings", function()
    local function loader(changes, tokens)
      local options = {batch = 2, length = 2}
      for key, value in pairs(changes) do
        options[key] = value
      end
      return tide.data.loader(tokens or counting(5), options)
    end
    local state = loader {}:state()
    for key, value in pairs {length = 3, separator = 0, seed = 1, shuffle = false} do
      support.fails(function() loader {[key] = value}:load_state(state) end, "other settings", key .. " = ")
    end
    support.fails(function() loader({}, counting(6)):load_state(state) end, "other data", "tokens = 5")
    support.fails(function() loader({}, tokens_of {0, 1, 2, 3, 5}):load_state(state) end, "other data", "fingerprint")
    support.fails(function() loader {length = 5} end, "too short", "needs 6")
    support.fails(function() loader {rank = 1} end, "rank must be below ranks")
    support.fails(function() loader {batch = 2 ^ 40} end, "batch * length")
    support.fails(function() loader {max_documents = 4} end, "needs a separator")
    support.fails(function() loader {separator = 0, max_documents = 1} end, "max_documents", "at least 2")
    support.fails(function() loader({}, "ids.bin") end, "a result of tide.data.tokens")
  end)
end)
