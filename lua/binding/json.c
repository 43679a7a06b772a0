// JSON. Decoded arrays and objects are both tables, and arrays have `json_array` as their metatable.
#include <stdio.h>
#include <string.h>

#include "lua/binding/binding.h"
#include "runtime/text/unicode.h"

int tide_decode_json(lua_State *lua); // in json_reader.cpp

// Gives a string as a JSON literal, or nil if it is not UTF-8.
static int quote(lua_State *lua) {
  static const char ESCAPED[] = "\"\\\b\f\n\r\t", LETTERS[] = "\"\\bfnrt";
  size_t length = 0;
  const char *text = luaL_checklstring(lua, 1, &length);
  if (tide_utf8_valid_bytes(text, length) < length) return lua_pushnil(lua), 1;
  luaL_Buffer literal;
  luaL_buffinit(lua, &literal);
  luaL_addstring(&literal, "\"");
  for (size_t i = 0; i < length; i++) {
    const char *escaped = text[i] ? strchr(ESCAPED, text[i]) : NULL;
    char spelled[8] = {text[i]};
    if (escaped)
      snprintf(spelled, sizeof spelled, "\\%c", LETTERS[escaped - ESCAPED]);
    else if ((uint8_t)text[i] < ' ')
      snprintf(spelled, sizeof spelled, "\\u%04X", (uint8_t)text[i]);
    luaL_addstring(&literal, spelled);
  }
  luaL_addstring(&literal, "\"");
  return luaL_pushresult(&literal), 1;
}

TIDE_BINDING(json) {
  lua_pushcfunction(lua, quote), lua_setfield(lua, -2, "json_quote");
  lua_newtable(lua), lua_pushvalue(lua, -1), lua_setfield(lua, -3, "json_array");
  lua_newtable(lua), lua_pushvalue(lua, -1), lua_setfield(lua, -4, "json_number");
  lua_pushcclosure(lua, tide_decode_json, 2), lua_setfield(lua, -2, "json_decode");
}
