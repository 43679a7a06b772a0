-- Finds in a function's bytecode the names that it reads, and how it uses them.
local jit_util = require "jit.util"

---@class tide.Names
---@field upvalue table<string, "whole"|"part"> "part" if it is only ever followed by a field's name, as in `a.b`
---@field global table<string, "whole"|"part">
---@field field table<string, "whole"|"part">
---@field updated table<string, true> read and then assigned to

---@param fn any a function, or the prototype of one
---@param at integer
---@return {op: integer, a: integer, b: integer, c: integer, d: integer, line: integer}? # A is what it writes or stores
local function instruction(fn, at)
  local word = jit_util.funcbc(fn, at)
  return word and {
    op = bit.band(word, 255), a = bit.band(bit.rshift(word, 8), 255), c = bit.band(bit.rshift(word, 16), 255),
    b = bit.rshift(word, 24), d = bit.rshift(word, 16), line = jit_util.funcinfo(fn, at).currentline,
  }
end

---LuaJIT's versions number their instructions differently, so each is taken from a sample.
---@param statement string
---@return integer # its first instruction
local function op_of(statement)
  return instruction(assert(load("local up; return function(x) " .. statement .. " end"))(), 1).op
end

local GET_FIELD, SET_FIELD, ADD_CONSTANT = op_of "x = x.name", op_of "x.name = x", op_of "x = x + 1"
local READS = {[op_of "x = up"] = "upvalue", [op_of "x = name"] = "global", [GET_FIELD] = "field"}
local WRITES = {[op_of "up = x"] = "upvalue", [op_of "name = x"] = "global", [SET_FIELD] = "field"}

---@param fn any
---@param code table an instruction that reads or writes
---@return any # a string
local function name_in(fn, code)
  if READS[code.op] == "upvalue" or WRITES[code.op] == "upvalue" then
    return jit_util.funcuvname(fn, READS[code.op] and code.d or code.a)
  end
  return jit_util.funck(fn, -1 - ((code.op == GET_FIELD or code.op == SET_FIELD) and code.c or code.d))
end

---Whether a read is that of `n = n + 1`, which can change no result unless n is also read elsewhere.
---@param fn any
---@param codes table[]
---@param at integer
---@return boolean
local function only_counts(fn, codes, at)
  local read, add, write = codes[at], codes[at + 1], codes[at + 2]
  return add.op == ADD_CONSTANT and WRITES[write.op] == READS[read.op] and write.line == read.line
    and name_in(fn, write) == name_in(fn, read)
end

---Whether a read is the `a` of `a.b` or of `a.b = ...`.
---@param codes table[]
---@param at integer
---@return boolean
local function only_indexed(codes, at)
  local read, use = codes[at], codes[at + 1]
  if use.op == GET_FIELD and use.a == read.a and use.b == read.a then
    return true
  end
  while use and use.a > read.a and use.op ~= SET_FIELD do -- the value to store is made in higher registers
    at = at + 1
    use = codes[at + 1]
  end
  return use and use.op == SET_FIELD and use.b == read.a and use.line == read.line
end

---@param fn any
---@param names tide.Names gets those of fn, and of the functions that are defined in it
---@return tide.Names names
local function add_names(fn, names)
  local codes, info = {}, jit_util.funcinfo(fn)
  for at = 1, info.bytecodes - 1 do
    codes[at] = instruction(fn, at)
  end
  for at, code in ipairs(codes) do
    local reads, writes = names[READS[code.op]], names[WRITES[code.op]]
    local name = (reads or writes) and name_in(fn, code)
    if reads and not only_counts(fn, codes, at) then
      reads[name] = reads[name] ~= "whole" and only_indexed(codes, at) and "part" or "whole"
    elseif writes and writes[name] then
      names.updated[name] = true
    end
  end
  for i = 1, info.gcconsts do
    if type(jit_util.funck(fn, -i)) == "proto" then
      add_names(jit_util.funck(fn, -i), names)
    end
  end
  return names
end

local known = setmetatable({}, {__mode = "k"})

---@param fn function written in Lua
---@return tide.Names
return function(fn)
  known[fn] = known[fn] or add_names(fn, {upvalue = {}, global = {}, field = {}, updated = {}})
  return known[fn]
end
