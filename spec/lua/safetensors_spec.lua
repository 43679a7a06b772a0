local support = require "spec.support"
local tide = require "tide"

local ONE_TWO = "\0\0\128\63\0\0\0\64" -- 1 and 2 in f32

local function file_of(header, data)
  return support.temporary_file(string.char(#header, 0, 0, 0, 0, 0, 0, 0) .. header .. (data or ONE_TWO))
end

local function header_of(dtype, shape, offsets)
  return ('{"w":{"dtype":"%s","shape":%s,"data_offsets":%s}}'):format(dtype, shape, offsets)
end

local HEADER = header_of("F32", "[2]", "[0,8]")

describe("safetensors", function()
  support.on_both("keeps every dtype, views, scalars and empty tensors", function(device)
    local tensors, path = {}, support.temporary_file()
    for _, dtype in ipairs {"f64", "f32", "f16", "bf16", "i64", "i32", "u8", "bool"} do
      local x = tide.arange(15):reshape {3, 5}:to(dtype)
      tensors[dtype], tensors[dtype .. " view"] = x, x:transpose(1, 2):narrow(1, 2, 2, 2)
      tensors[dtype .. " scalar"], tensors[dtype .. " empty"] = x[2][2], x:narrow(2, 1, 0)
      tensors[dtype .. " expanded"] = x[2]:expand {2, 5}
    end
    tide.save(path, tensors)
    local loaded = tide.load(path)
    for name, x in pairs(tensors) do
      local y = loaded[name]
      assert.same({x:dtype(), x:shape(), x:totable(), device}, {y:dtype(), y:shape(), y:totable(), y:device()}, name)
    end
    tide.save(path, {})
    assert.same({}, tide.load(path))
  end)

  support.on_both("writes the format's bytes, with the header padded to a multiple of 8", function()
    local path = support.temporary_file()
    tide.save(path, {w = tide.tensor {1, 2}})
    assert.equal("\56\0\0\0\0\0\0\0" .. HEADER .. "  " .. ONE_TWO, support.read_file(path))
  end)

  support.on_cpu("keeps any names and metadata, and gives metadata only on request", function()
    local path, name, metadata = support.temporary_file(), 'é"\\\n', {note = 'a "b"\n\0😀', [""] = ""}
    tide.save(path, {[name] = tide.tensor(3)}, {metadata = metadata})
    local tensors, loaded = tide.load(path, {return_metadata = true})
    assert.same({3, metadata, 1}, {tensors[name]:item(), loaded, select("#", tide.load(path))})
  end)

  support.on_both("reads data at any alignment", function()
    for padding = 0, 3 do
      assert.same({1, 2}, tide.load(file_of(HEADER .. (" "):rep(padding))).w:totable())
    end
  end)

  support.on_both("saves a loaded tensor over its own file", function()
    local path = support.temporary_file()
    tide.save(path, {w = tide.tensor {1, 2, 3}})
    local loaded = tide.load(path)
    tide.save(path, loaded)
    assert.same({{1, 2, 3}, {1, 2, 3}}, {loaded.w:totable(), tide.load(path).w:totable()})
  end)

  support.on_cpu("refuses a file cut at any byte", function()
    local whole = support.read_file(file_of(HEADER))
    for length = 0, #whole - 1 do
      local path = support.temporary_file(whole:sub(1, length))
      support.fails(function() tide.load(path) end, path, length < 8 and "too short" or "truncated")
    end
  end)

  support.on_cpu("says what is wrong with a header", function()
    for header, message in pairs {
      ["[]"] = "not a JSON object",
      [HEADER:sub(1, -2)] = "not a JSON object",
      [HEADER:sub(1, -2) .. "," .. HEADER:sub(2)] = "'w' is repeated",
      ['{"w":3}'] = "needs a shape",
      [header_of("F32", "[-2]", "[0,8]")] = "needs a shape",
      [header_of("F32", "[2,null]", "[0,8]")] = "needs a shape",
      [header_of("F32", "[2]", "[8]")] = "two data_offsets",
      [header_of("C64", "[1]", "[0,8]")] = "dtype C64",
      [header_of("F32", "[3]", "[0,8]")] = "takes 12 bytes",
      [header_of("F32", "[4294967296,4294967296]", "[0,0]")] = "is given 0",
      [header_of("F32", "[1]", "[4,8]")] = "starts at byte 4",
      [header_of("F32", "[1]", "[0,4]")] = "too long",
      [HEADER:sub(1, -2) .. ',"x' .. HEADER:sub(4)] = "starts at byte 0",
    } do
      support.fails(function() tide.load(file_of(header)) end, message)
    end
    support.fails(function() tide.load(support.temporary_file(("\255"):rep(64))) end, "no safetensors file")
    support.fails(function() tide.load "spec/missing" end, "spec/missing", "No such file")
    support.fails(function() tide.load "spec" end, "directory")
  end)

  support.on_cpu("keeps the old file when a save fails", function()
    local path, w = file_of(HEADER), tide.zeros {1}
    support.fails(function() tide.save(path, {w = w, x = 3}) end, '"x" must be a tensor')
    support.fails(function() tide.save(path, {w = w}, {metadata = {step = 1}}) end, "metadata step", "string")
    support.fails(function() tide.save(path .. "/below", {w = w}) end, "cannot write", "Not a directory")
    local output = support.shell(([[trap '' XFSZ; ulimit -f 64
      $TIDE --device cpu -e 'tide.save("%s", {w = tide.zeros {1e6}})']]):format(path))
    assert.matches("cannot write .*File too large", output)
    assert.same({1, 2}, tide.load(path).w:totable())
    assert.equal(path .. "\n", (support.shell("ls " .. path .. "*")))
  end)

  support.on_cpu("keeps the mode of a file that it replaces", function()
    for _, mode in ipairs {"600", "664"} do
      local path = support.temporary_file()
      support.shell(("chmod %s %s"):format(mode, path))
      tide.save(path, {})
      assert.equal(mode .. "\n", (support.shell("stat -c %a " .. path)))
    end
  end)

  support.on_cpu("changes nothing in a dry run", function()
    local path = support.temporary_file "old"
    tide.save(path, {w = tide.ones {1}}, {dry_run = true})
    assert.same({"old", path .. "\n"}, {support.read_file(path), (support.shell("ls " .. path .. "*"))})
  end)

  support.on_cpu("refuses a dtype for a device", function()
    support.fails(function() tide.load(file_of(HEADER), {device = "bf16"}) end, "load: device must be", "'bf16'")
  end)
end)
