local support = require "spec.support"
local text_file = require "tide.data.text_file"

local function read(bytes)
  local parts = {}
  text_file.each_block("spec", support.temporary_file(bytes), function(text) parts[#parts + 1] = text end)
  return table.concat(parts)
end

local function gzipped(text)
  local path = support.temporary_file()
  support.shell(("gzip -n <'%s' >'%s'"):format(support.temporary_file(text), path))
  return support.read_file(path)
end

describe("text files", function()
  support.on_cpu("gives the same text from gzip, in any number of members", function()
    local text = ("."):rep(90000):gsub(".", function() return math.random(1000) .. "€\r\n" end)
    local expected, whole = text:gsub("\r", ""), gzipped("\239\187\191" .. text)
    assert.is_true(#whole > 2 ^ 17 and read(text) == expected and read(whole) == expected)
    assert.equal("é\nb", read(gzipped "\239" .. gzipped "\187\191\195" .. gzipped "" .. gzipped "\169\r" .. "\0\0"
      .. gzipped "\nb" .. "\0"))
  end)

  support.on_cpu("says that gzip is truncated or damaged", function()
    local whole = gzipped "in the end"
    for length = 2, #whole - 1 do
      support.fails(function() read(whole:sub(1, length)) end, "spec: cannot read", "it is truncated")
    end
    support.fails(function() read(whole .. "junk" .. whole) end, "gzip data is damaged (incorrect header check)")
    local garbled = gzipped("\255" .. ("a"):rep(2 ^ 18))
    support.fails(function() read(garbled:sub(1, -9) .. ("\0"):rep(8)) end, "damaged (incorrect data check)")
  end)

  support.on_cpu("gives the line of a byte that is not UTF-8, and names other formats", function()
    for bytes, message in pairs {
      [("я\r\n"):rep(40000) .. "a\r\233 b\0"] = "line 40002 is not UTF-8, at the byte 0xE9",
      ["\n\226\130"] = "line 2 is not UTF-8, at the byte 0xE2", ["a\n\nb\0\255"] = "line 3 has zero bytes",
      [gzipped "\n\255"] = "line 2 is not UTF-8", ["\40\181\47\253\0"] = "it is a Zstandard file",
    } do
      support.fails(function() read(bytes) end, message)
    end
  end)
end)
