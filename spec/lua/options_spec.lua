local annotations = require "tide.annotations"
local check = require "tide.check"
local describe_value = require("tide.help.describe").value
local support = require "spec.support"
local tide = require "tide"

local SOURCE = [[
local check = require "tide.check"

---@alias spec.Mode "fast"|"exact" how

---@class spec.Common
---@field eps? number by default 1e-5,
---  or so
---@field package secret string

---@class spec.Scaling: spec.Common
---@field mode? spec.Mode
---@field dtype? tide.Dtype
---@field by tide.Tensor
---@field start? integer|tide.Tensor
---@field hook? fun(a: integer, b: string): boolean|string runs
---@field window? integer[]
---@field inner? {base: number?, kind: "a"|"b"}
---@field generator? tide.Generator
---@field heads? tide.PositiveInteger

---@class tide.CreateOptions
---@field mine? boolean

---@param x any
---@param options? {add: boolean?, dtype: ("u16"|"u32")?, count: integer|nil} by default none
local function put(x, options) end

return {
  scaling = check.options "spec.Scaling", types = check.option_types "spec.Scaling", put = check.options "put",
  copied = check.options "tide.CreateOptions", missing = check.options "spec.Missing",
}
]]

describe("options that an annotation declares", function()
  for name, ending in pairs {LF = "\n", CRLF = "\r\n"} do
    support.on_cpu("have the names and types of a class or a parameter, with " .. name, function()
      local own = dofile(support.temporary_file((SOURCE:gsub("\n", ending))))
      assert.same({
        eps = "number", mode = "string", dtype = "string", by = "tensor", start = "any", hook = "function",
        window = "table", inner = "table", generator = "table", heads = "size",
      }, own.types)
      local given = {eps = 1, by = tide.ones {1}, start = 2}
      assert.equal(given, own.scaling("scale", given))
      assert.same({}, own.scaling("scale", nil))
      support.fails(function() own.scaling("scale", {by = 1}) end, "scale: by must be a tensor, got 1")
      support.fails(function() own.scaling("scale", {mod = ""}) end, "scale: unknown option 'mod'; did you mean 'mode'")
      support.fails(function() own.scaling("scale", {heads = 0}) end, "heads must be an integer of at least 1, got 0")
      support.fails(function() own.scaling("scale", {heads = "2"}) end, "heads must be a number, got '2'")
      support.fails(function() own.put("put", {zzzzz = 1}) end, "it takes add, count or dtype")
      support.fails(function() own.put("put", {dtype = 1}) end, "put: dtype must be a string, got 1")
      support.fails(function() own.put("put", 1) end, "put: the options must be a table, got 1")
      support.fails(function() own.missing("f", {}) end, "no annotation in ", "gives the options of spec.Missing")
    end)
  end

  support.on_cpu("come from a file's own class where the library has one of that name", function()
    local own = dofile(support.temporary_file(SOURCE))
    assert.same({mine = true}, own.copied("copied", {mine = true}))
    support.fails(function() tide.zeros({1}, {mine = true}) end, "zeros: unknown option 'mine'")
    assert.equal("dtype", annotations.options("tide.CreateOptions")[1].name)
  end)

  support.on_cpu("are found for every checker in the library, which keeps no list of its own", function()
    local count = 0
    for path, source in pairs(require "tide.sources") do
      assert.is_nil(source:match("check%.options %b{}"), path)
      for name in source:gmatch('check%.option[%a_]+ "([^"]+)"') do
        local fields = annotations.options(annotations.last_parameter(name, path) or name, path)
        assert.is_truthy(fields[1], path .. " " .. name)
        count = count + 1
      end
    end
    assert.is_true(count > 0)
  end)

  support.on_cpu("are just those of its kernel, for an op that hands them straight to it", function()
    local count = 0
    for name, parameters in pairs(require("tide.native").signatures()) do
      local op, declared, taken = rawget(tide, name:match("^(.*)_forward$") or name:match("^.*_update$") or ""), {}, {}
      for _, option in ipairs(op and describe_value(op).options or {}) do
        declared[option.name], count = true, count + 1
      end
      for _, parameter in ipairs(op and parameters or {}) do -- the tracer fills in those that start with traced_
        taken[parameter.name] = parameter.use == "option" and not parameter.name:find("^traced_") or nil
      end
      assert.same(taken, declared, name)
    end
    assert.is_true(count > 50)
  end)

  support.on_cpu("are not read until a call has options", function()
    local code = "tide.zeros {1}:sort() print(package.loaded['tide.annotations'])"
    assert.equal("nil\n", (support.shell(('$TIDE --device cpu -e "%s"'):format(code))))
  end)
end)

describe("tide.check", function()
  support.on_cpu("takes a plain list of options, and has all its parts in one table", function()
    local read = check.options {size = "number", x = "tensor"}
    assert.same({size = 1}, read("f", {size = 1}))
    support.fails(function() read("f", {x = {}}) end, "f: x must be a tensor, got a table")
    for name in ([[HOW_TO_COMPARE callable choice explained fail integer list methods number shape_text sorted_keys
      tensor that unwrapped with_callers with_defaults]]):gmatch("%S+") do
      assert.is_truthy(check[name], name)
    end
  end)
end)
