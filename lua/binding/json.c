// JSON. Decoded arrays and objects are both tables, and arrays have `json_array` as their metatable.
#include "lua/binding/binding.h"

int tide_decode_json(lua_State *lua); // in json_reader.cpp

TIDE_BINDING(json) {
  lua_newtable(lua), lua_pushvalue(lua, -1), lua_setfield(lua, -3, "json_array");
  lua_newtable(lua), lua_pushvalue(lua, -1), lua_setfield(lua, -4, "json_number");
  lua_newtable(lua), lua_newtable(lua), tide_set_text(lua, "__mode", "k"), lua_setmetatable(lua, -2);
  lua_pushvalue(lua, -1), lua_setfield(lua, -5, "json_layouts");
  lua_pushcclosure(lua, tide_decode_json, 3), lua_setfield(lua, -2, "json_decode");
}
