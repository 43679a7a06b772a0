// JSON. Decoded arrays and objects are both tables, and arrays have `json_array` as their metatable.
#include "lua/binding/binding.h"

int tide_decode_json(lua_State *lua); // in json_reader.cpp

TIDE_BINDING(json) {
  lua_newtable(lua), lua_pushvalue(lua, -1), lua_setfield(lua, -3, "json_array");
  lua_newtable(lua), lua_pushvalue(lua, -1), lua_setfield(lua, -4, "json_number");
  lua_pushcclosure(lua, tide_decode_json, 2), lua_setfield(lua, -2, "json_decode");
}
