// JSON through Jansson. Decoded arrays and objects are both tables, and arrays have `json_array` as their metatable.
#include <jansson.h>

#include "runtime/binding/binding.h"

static const char ARRAY[] = "tide.json_array";

static void push_json(lua_State *lua, json_t *value) {
  const char *key = NULL;
  json_t *member = NULL;
  size_t index = 0;
  luaL_checkstack(lua, 3, "JSON is nested too deeply");
  switch (json_typeof(value)) {
  case JSON_OBJECT:
    lua_newtable(lua);
    json_object_foreach(value, key, member) push_json(lua, member), lua_setfield(lua, -2, key);
    break;
  case JSON_ARRAY:
    lua_newtable(lua);
    json_array_foreach(value, index, member) push_json(lua, member), lua_rawseti(lua, -2, (int)index + 1);
    luaL_setmetatable(lua, ARRAY);
    break;
  case JSON_STRING: lua_pushlstring(lua, json_string_value(value), json_string_length(value)); break;
  case JSON_INTEGER:
  case JSON_REAL: lua_pushnumber(lua, json_number_value(value)); break;
  case JSON_NULL: lua_pushlightuserdata(lua, NULL); break; // nil would leave a hole
  default: lua_pushboolean(lua, json_is_true(value));
  }
}

// Gives the value, or nil and a reason.
static int decode(lua_State *lua) {
  size_t length = 0;
  const char *text = luaL_checklstring(lua, 1, &length);
  json_error_t error;
  json_t *value = json_loadb(text, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
  if (!value) return lua_pushnil(lua), lua_pushfstring(lua, "%s at byte %d", error.text, error.position), 2;
  push_json(lua, value);
  json_decref(value);
  return 1;
}

// Gives a string as a JSON literal, or nothing if it is not UTF-8.
static int quote(lua_State *lua) {
  size_t length = 0;
  const char *text = luaL_checklstring(lua, 1, &length);
  json_t *string = json_stringn(text, length);
  char *literal = json_dumps(string, JSON_ENCODE_ANY);
  json_decref(string);
  lua_pushstring(lua, literal);
  free(literal);
  return 1;
}

TIDE_BINDING(json) {
  static const luaL_Reg functions[] = {{"json_decode", decode}, {"json_quote", quote}, {0}};
  luaL_register(lua, NULL, functions);
  luaL_newmetatable(lua, ARRAY);
  lua_setfield(lua, -2, "json_array");
}
