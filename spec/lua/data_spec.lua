local support = require "spec.support"
local tide = require "tide"

local function text_of(contents, options)
  return tide.data.text(support.temporary_file(contents), options)
end

describe("data.text", function()
  support.on_both("numbers characters by code point, and holds out the end", function()
    local text = text_of("ba€é\n😀ab", {validation = 0.25})
    assert.same({"\n", "a", "b", "é", "€", "😀"}, text.alphabet)
    assert.same({{2, 1, 4, 3, 0, 5}, {1, 2}}, {text.train:totable(), text.validation:totable()})
    assert.same({"é😀", "ba"}, {text:decode(text:encode "é😀"), text:decode {2, 1}})
    support.fails(function() text:encode "z" end, '"z" is not in the alphabet')
    support.fails(function() text:decode {6} end, "from 0 to 5")
  end)

  support.on_cpu("joins files, dropping byte order marks and carriage returns", function()
    local paths = {support.temporary_file "\239\187\191a\r\nb\r", support.temporary_file "\239\187\191c\n"}
    local text = tide.data.text(paths, {validation = 0})
    assert.equal("a\nb\nc\n", text:decode(text.train))
  end)

  support.on_both("draws every window, with targets one step ahead", function()
    local text, starts = text_of("abcdefghijkl", {validation = 0.5}), {}
    local ids, targets = text:batch("validation", 200, 3)
    for _, row in ipairs(ids:totable()) do
      starts[text:decode(row)] = true
    end
    assert.same({ghi = true, hij = true, ijk = true}, starts)
    assert.same((ids + 1):totable(), targets:totable())
    assert.equal("abcde", text:decode((text:batch("train", 1, 5))))
    support.fails(function() text:batch("train", 1, 6) end, "too short", "has 6 characters", "needs 7")
  end)

  support.on_cpu("says what is wrong with a file", function()
    support.fails(function() text_of "\255\254a\0b\0" end, "is UTF-16")
    support.fails(function() text_of "\0a\0b" end, "zero bytes")
    support.fails(function() text_of "caf\233 noir" end, "is not UTF-8")
    support.fails(function() text_of "" end, "is empty")
    support.fails(function() text_of "\239\187\191" end, "is empty")
    support.fails(function() tide.data.text "spec/missing.txt" end, "spec/missing.txt", "No such file")
    support.fails(function() tide.data.text "spec" end, "cannot read spec", "directory")
    support.fails(function() tide.data.text() end, "a file's name")
  end)

  support.on_cpu("refuses bad arguments", function()
    support.fails(function() tide.data.text {"README.md", validation = 0.5} end, "must be a list", "'validation'")
    support.fails(function() text_of "ab":encode "\128a" end, "encode", "middle of a UTF-8 character")
    support.fails(function() text_of "ab".encode "a" end, "encode: self must be a text", "colon")
  end)
end)
