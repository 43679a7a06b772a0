---@meta tide.sources
-- What lua/binding/preload.c gives the tide program: the text of each built-in Lua file, by its path.

---@type table<string, string>
local sources = {}

return sources
