-- What Lua 5.1 lacks.
local util = {}

---@param ... any
---@return table # the values, with their number in `n`
function util.pack(...)
  return {n = select("#", ...), ...}
end

---@param ... table? nil counts as empty
---@return table # a new table with all their entries, the later ones winning
function util.merged(...)
  local all = {}
  for i = 1, select("#", ...) do
    for key, value in pairs(select(i, ...) or all) do
      all[key] = value
    end
  end
  return all
end

---Lets the options stand where the argument before them is left out. That argument may be a list.
---@param argument any
---@param options any
---@return any argument
---@return any options
function util.with_options(argument, options)
  if options == nil and type(argument) == "table" and argument[1] == nil then
    return nil, argument
  end
  return argument, options
end

---For `finally(finish, pcall(...))`: calls `finish`, and then gives the call's results or raises its error again.
---@param finish fun(ok: boolean)
---@param ok boolean
---@param ... any
---@return any ...
function util.finally(finish, ok, ...)
  finish(ok)
  if not ok then
    error((...), 0)
  end
  return ...
end

---As `assert`, which in LuaJIT would put the caller's place before the message.
---@param value any
---@param problem? string
---@return any value
function util.must(value, problem)
  return value or error(problem, 0)
end

return util
