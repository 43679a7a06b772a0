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

local function npy(descr, shape, data, order, version)
  local dict = ("{'descr': %s, 'fortran_order': %s, 'shape': %s, }  \n"):format(descr, order or "False", shape)
  return "\147NUMPY" .. string.char(version or 1, 0) .. little_endian(version and 4 or 2, {#dict}) .. dict .. data
end

local function read_all(contents, dtype)
  local tokens = tide.data.tokens(support.temporary_file(contents), {dtype = dtype})
  return tokens:read(1, tokens:count()):totable()
end

local function ids_by(count, rule)
  local ids = {}
  for i = 1, count do
    ids[i] = rule(i)
  end
  return ids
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

  support.on_cpu("reads .npy files of every version, integer dtype and byte order", function()
    for _, width in ipairs {1, 2, 4, 8} do
      for kind, bits in pairs {u = 8 * width, i = 8 * width - 1} do
        local ids = {34, 0, 2 ^ math.min(bits, 31) - 1}
        local data = little_endian(width, ids)
        for order, bytes in pairs {["<"] = data, [">"] = data:gsub(("."):rep(width), string.reverse)} do
          for version = 1, 3 do
            local descr = ("'%s%s%d'"):format(width == 1 and "|" or order, kind, width)
            assert.same(ids, read_all(npy(descr, "(3,)", bytes, "False", version > 1 and version or nil)))
          end
        end
        assert.same(ids, read_all(data, kind .. 8 * width))
      end
      local negative = npy(("'<i%d'"):format(width), "(2,)", little_endian(width, {1, -100}))
      support.fails(function() read_all(negative) end, "a negative token")
    end
    support.fails(function() read_all(npy("'<i8'", "(1,)", little_endian(8, {2 ^ 32 + 5}))) end, "above 2147483647")
  end)

  support.on_cpu("reads a .npy array of any shape row by row", function()
    local data = little_endian(2, {1, 2, 3, 4, 5, 6})
    for _, shape in ipairs {"(2, 3)", "(1, 3, 2)", "(2L, 3L)", "( 6 , )"} do
      assert.same({1, 2, 3, 4, 5, 6}, read_all(npy('"<u2"', shape, data)))
    end
    assert.same({1, 3, 5, 2, 4, 6}, read_all(npy("'<u2'", "(2, 1, 3)", data, "True")))
    assert.same({1, 2, 3, 4, 5, 6}, read_all(npy("'<u2'", "(6, 1)", data, "True")))
    assert.same({7}, read_all(npy("'|u1'", "()", "\7")))
    local columns = tide.data.tokens(support.temporary_file(npy("'<u2'", "(3, 2)", data, "True")))
    assert.same({4, 2, 5}, columns:read(2, 3):totable())
  end)

  support.on_cpu("names what is wrong with a .npy file", function()
    local good = npy("'<u2'", "(2,)", "abcd")
    for contents, fault in pairs {
      [npy("'<f4'", "(1,)", "abcd")] = "dtype is '<f4', and ids are integers", [npy("'|O'", "(1,)", "a")] = "'|O'",
      [npy("'|b1'", "(1,)", "a")] = "'|b1'", [npy("[('a', '<u2')]", "(1,)", "ab")] = "dtype is records",
      [good .. good] = "count is wrong", [npy("'<u2'", "(0, 3)", "")] = "it is empty",
      [npy("'<u2'", "(-2,)", "abcd")] = "header is damaged", [npy("'<u2'", "(2,)", "abcd", "0")] = "header is damaged",
      [npy("'<u2'", "(99999999999, 99999999999)", "")] = "too large", [npy("'<u2'", "()", "", nil, 4)] = "is 4.0",
      [npy("'|u1'", "(2, 2, 2)", "abcdefgh", "True")] = "Fortran order", ["PK\3\4ab"] = ".npz",
      ["\147NUMPY\2\0\255\255\255\255"] = "would take 4294967295 bytes",
    } do
      support.fails(function() read_all(contents) end, "tokens: cannot read", fault)
    end
    for length = 6, #good - 1 do
      support.fails(function() read_all(good:sub(1, length)) end, "truncated")
    end
    support.fails(function() read_all(good, "i64") end, "header says u16, but dtype is i64")
  end)

  support.on_cpu("refuses bare ids that are wider than the default", function()
    for _, vocab in ipairs {2, 65, 50257, 128256, 262144} do
      for _, count in ipairs {41, 3001} do
        local ids = ids_by(count, function() return math.random(0, vocab - 1) end)
        local wide = little_endian(8, ids)
        support.fails(function() read_all(wide) end, "wider than u16", "8 bytes each", "i64")
        support.fails(function() read_all(little_endian(4, ids)) end, "wider than u16", "4 bytes each", "u32")
        assert.same({ids, ids}, {read_all(wide, "i64"), read_all(little_endian(4, ids), "u32")})
      end
    end
    local padded = ids_by(4000, function(i) return i <= 1500 and 0 or i % 4 == 0 and -100 or i end)
    support.fails(function() read_all(little_endian(8, padded)) end, "wider than u16", "i64")
  end)

  support.on_cpu("believes a dtype that is given, and says so when it refuses", function()
    local ids = ids_by(100, function(i) return i % 2 * i end)
    support.fails(function() read_all(little_endian(2, ids)) end, '{dtype = "u32"}', '{dtype = "u16"} if they are not')
    assert.same({ids, ids}, {read_all(little_endian(2, ids), "u16"), read_all(little_endian(4, ids), "u32")})
  end)

  support.on_cpu("takes bare ids that only resemble wider ones", function()
    for _, rule in ipairs {
      function() return 0 end, function() return math.random(0, 1) end, function(i) return (i - 1) % 16 end,
      function(i) return i % 64 < 4 and 300 + i or 0 end, -- short rows, padded
      function(i) return i % 3 == 0 and 0 or 300 + i end,
      function(i) return i % 2 == 0 and 10 or 97 + i % 26 end, -- a letter on each line
      function(i) return i % 2 == 0 and i < 1500 and 0 or i end,
    } do
      for _, count in ipairs {4, 3000} do
        local ids = ids_by(count, rule)
        assert.same({ids, ids}, {read_all(little_endian(2, ids)), read_all(little_endian(4, ids), "u32")})
      end
    end
    assert.equal(400, #read_all(("some text "):rep(40), "u8"))
  end)

  support.on_cpu("writes a list in several chunks", function()
    local path, ids = support.temporary_file(), tide.arange(2 ^ 17 + 3) % 65521
    tide.data.write_tokens(path, ids:totable())
    assert.equal(#ids, tide.data.tokens(path):read(1, #ids):eq(ids):sum():item())
  end)

  support.on_cpu("writes a tensor of more ids than a table holds #large", function()
    local path = support.temporary_file()
    assert.equal(70e6, tide.data.write_tokens(path, tide.arange(7):to("u8"):unsqueeze(1):expand {10e6, 7}))
    local tokens = tide.data.tokens(path)
    assert.same({70e6, {4, 5, 6}}, {tokens:count(), tokens:read(-3, 3):totable()})
  end)

  support.on_cpu("heads a file of any count so that it reads back", function()
    for _, count in ipairs {2 ^ 31 - 1, 2 ^ 31, 2 ^ 33} do
      local path = support.temporary_file(require("tide.data.token_formats").header("u32", count))
      local file = assert(io.open(path, "r+b"))
      assert(file:seek("set", 1024 + 4 * (count - 1)))
      file:write(little_endian(4, {70000}))
      file:close()
      local tokens = tide.data.tokens(path)
      assert.same({count, {0, 70000}}, {tokens:count(), tokens:read(-2, 2):totable()})
    end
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

  support.on_cpu("peeks at no window twice, from any position and on any number of ranks", function()
    for _, windows in ipairs {1, 3, 8, 13} do
      local tokens = counting(2 * windows + 1)
      for ranks = 1, 4 do
        for _, count in ipairs {1, 2, 2 ^ 40} do
          local seen, found, targets, moves = {}, 0, 0, math.random(0, 3)
          for rank = 0, ranks - 1 do
            local loader = tide.data.loader(tokens, {batch = 2, length = 2, rank = rank, ranks = ranks})
            starts(loader, moves)
            local before, batches, counted = loader:state(), loader:peek(count)
            for _, batch in ipairs(batches) do
              for _, row in ipairs(batch.ids:totable()) do
                assert.is_nil(seen[row[1]])
                seen[row[1]], found = true, found + 1
              end
            end
            targets = targets + counted
            assert.same(before, loader:state())
          end
          assert.same({math.min(windows, 2 * count * ranks), 2 * found}, {found, targets})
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
