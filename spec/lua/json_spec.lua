local json = require "tide.json"
local native = require "tide.native"

local decode = native.json_decode

describe("json", function()
  it("reads the numbers that Python writes", function()
    assert.same({math.huge, -math.huge, 1e30, -2 ^ 64, math.huge, -math.huge, 5e-324, 0.1 + 0.2, 0},
      decode(("[Infinity, -Infinity, 1000000000000000019884624838656, -18446744073709551616, 1%s, -1e999, 5e-324,"
        .. "0.30000000000000004, 1e-999]"):format(("0"):rep(400))))
    local nan = decode '{"loss": NaN}'.loss
    assert.is_true(nan ~= nan)
  end)

  it("reads the strings that Python writes", function()
    assert.same({["a\0b"] = "\0"}, decode [[{"a\u0000b": "\u0000"}]])
    assert.same({"😀\u{2D800}", "\u{FFFD} \u{FFFD}", "\u{FFFD}😀\u{FFFD}\n", "\\ud83d"},
      decode [=[["\ud83d\uDE00\ud876\udc00", "\ud83d \ude00", "\ud83d\ud83d\ude00\uD83D\n", "\\ud83d"]]=])
  end)

  it("keeps the last of a repeated key, or refuses it if asked", function()
    local text = '{"a": false, "b": {"a": 1}, "a": [2]}'
    assert.same({a = {2}, b = {a = 1}}, decode(text))
    assert.matches("The key 'a' is repeated", select(2, decode(text, "unique")))
    assert.same({a = {a = 1}}, decode('{"a": {"a": 1}}', "unique"))
  end)

  it("gives the byte of a fault", function()
    for text, byte in pairs {
      [""] = 1, ["[1,]"] = 4, ["{} x"] = 4, ["{}\0x"] = 3, ["[01]"] = 3, ["{'a': 1}"] = 2, ['"\\'] = 2,
      ['["\255"]'] = 3, ['"\240'] = 2, ["[NInf]"] = 2, [("["):rep(10000)] = 1002,
    } do
      local value, problem = decode(text)
      assert.same({nil, byte}, {value, tonumber(problem:match("^byte (%d+): %u"))}, text)
    end
  end)

  it("writes what it reads", function()
    local text = [[{"a":[],"b":{},"c":[null,true,0.1,8,1e+30],"é":"\"\\\n\t\u0000\u001F/😀"}]]
    assert.equal(text, json.encode("spec", decode(text)))
    assert.is_nil(json.quote "\237\160\128")
  end)

  it("keeps for scripts the order of keys, and the numbers that Lua would write otherwise", function()
    local public, text = require "tide".json, '{"z":[1.0,2,{"y":-3e2,"x":null}],"n":12345678901234567890,"e":[],"a":{}}'
    local value = public.decode("\239\187\191" .. text .. "\r\n")
    assert.same({text, text, 1, public.null}, {public.encode(value), json.encode(value), value.z[1], value.z[3].x})
    value.z[1], value.n, value.c, value.b = 5, nil, public.array {}, public.object({p = 1, q = 2, r = 3}, {"r", "s"})
    assert.equal('{"z":[5,2,{"y":-3e2,"x":null}],"e":[],"a":{},"b":{"r":3,"p":1,"q":2},"c":[]}', public.encode(value))
    assert.equal('{"b":3,"a":2}', public.encode(public.decode '{"b":1.0,"a":2,"b":3}'))
    assert.is_false(public.decode "false")
    assert.error_matches(function() public.decode "[1,]" end, "json.decode: text is not JSON (byte 4", 1, true)
    assert.error_matches(function() public.encode {print} end, "json.encode: each value must be", 1, true)
  end)

  it("writes a float as a float", function()
    assert.equal("[8.0,-1.0,0.5,1e+30]",
      json.encode("spec", {json.float(8), json.float(-1), json.float(0.5), json.float(1e30)}))
    assert.equal('{"a":[2.0,NaN],"b":3,"c":1000000000000000019884624838656}',
      json.amend("spec", '{"a": [2.0, NaN], "b": 1, "c": 1000000000000000019884624838656}', {b = 3}))
  end)
end)
