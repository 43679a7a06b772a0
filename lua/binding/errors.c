// The wording of errors that reach Lua.
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lua/binding/binding.h"
#include "lua/binding/preload.h"
#include "runtime/tensor.h"

enum { MAX_NAME = 48, MAX_LISTED = 24, MAX_LEVELS = 100 };

// From each public Lua function to its name.
static const char PUBLIC_NAMES[] = "tide.public_names";

// Pushes the user's place, and gives the name of the public function that they called there, if it is known.
static const char *push_place(lua_State *lua) {
  const char *called = NULL;
  lua_Debug frame;
  for (int level = 1; level < MAX_LEVELS && lua_getstack(lua, level, &frame); level++) {
    luaL_getmetatable(lua, PUBLIC_NAMES);
    lua_getinfo(lua, "Slf", &frame);
    lua_rawget(lua, -2);
    if (lua_isstring(lua, -1)) called = lua_tostring(lua, -1);
    lua_pop(lua, 2);
    if (frame.currentline <= 0 || tide_is_library(frame.source)) continue;
    lua_pushfstring(lua, "%s:%d: ", frame.short_src, frame.currentline);
    return called;
  }
  lua_pushliteral(lua, "");
  return called;
}

void tide_raise(lua_State *lua, const char *format, ...) {
  char message[8192];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  lua_checkstack(lua, 4);
  const char *called = push_place(lua), *rest = message + strspn(message, "abcdefghijklmnopqrstuvwxyz0123456789_");
  // A message starts with the op that failed, which may be one step of what the user called.
  if (called && *rest == ':')
    lua_pushfstring(lua, "%s%s", called, rest);
  else
    lua_pushstring(lua, message);
  lua_concat(lua, 2);
  lua_error(lua);
  __builtin_unreachable();
}

const char *tide_describe(lua_State *lua, int index) {
  char text[256];
  const tide_tensor *x = tide_to_tensor(lua, index);
  int type = lua_type(lua, index);
  if (x)
    snprintf(text, sizeof text, "a tensor of %s %s", tide_dtype_names[x->dtype], TIDE_SHAPE_TEXT(x));
  else if (type == LUA_TNUMBER)
    snprintf(text, sizeof text, "%.16g", lua_tonumber(lua, index));
  else if (type == LUA_TSTRING)
    snprintf(text, sizeof text, "'%.60s'", lua_tostring(lua, index));
  else if (type == LUA_TBOOLEAN)
    snprintf(text, sizeof text, "the boolean %s", lua_toboolean(lua, index) ? "true" : "false");
  else
    snprintf(text, sizeof text, type <= LUA_TNIL ? "nil" : "a %s", lua_typename(lua, type));
  lua_pushstring(lua, text);
  return lua_tostring(lua, -1);
}

static size_t lesser(size_t a, size_t b) { return a < b ? a : b; }

// How many letters must be added, dropped, changed, or swapped with a neighbour.
static size_t edit_distance(const char *a, const char *b) {
  size_t edits[MAX_NAME + 1][MAX_NAME + 1], rows = strnlen(a, MAX_NAME), columns = strnlen(b, MAX_NAME);
  for (size_t i = 0; i <= rows; i++) {
    for (size_t j = 0; j <= columns; j++) {
      size_t least = i + j;
      if (i && j)
        least = lesser(edits[i - 1][j - 1] + (a[i - 1] != b[j - 1]), 1 + lesser(edits[i - 1][j], edits[i][j - 1]));
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        least = lesser(least, edits[i - 2][j - 2] + 1);
      edits[i][j] = least;
    }
  }
  return edits[rows][columns];
}

static const char *push_list(lua_State *lua, const char *const *names) {
  luaL_Buffer list;
  luaL_buffinit(lua, &list);
  for (int i = 0; names[i]; i++) {
    luaL_addstring(&list, i == 0 ? "" : names[i + 1] ? ", " : " or ");
    luaL_addstring(&list, names[i]);
  }
  luaL_pushresult(&list);
  return lua_tostring(lua, -1);
}

void tide_raise_unknown(lua_State *lua, const char *function, const char *what, const char *key,
                        const char *const *names) {
  const char *nearest = NULL;
  size_t least = strlen(key) / 3 + 1, count = 0; // at most a third of the letters may be wrong
  for (; names[count]; count++) {
    size_t distance = edit_distance(key, names[count]);
    if (distance < least) least = distance, nearest = names[count];
  }
  if (nearest) tide_raise(lua, "%s: unknown %s '%s'; did you mean '%s'?", function, what, key, nearest);
  if (count == 0 || count > MAX_LISTED) tide_raise(lua, "%s: unknown %s '%s'", function, what, key);
  tide_raise(lua, "%s: unknown %s '%s'; it takes %s", function, what, key, push_list(lua, names));
}

int tide_check_choice(lua_State *lua, int index, const char *function, const char *argument, const char *const *names) {
  for (int i = 0; lua_type(lua, index) == LUA_TSTRING && names[i]; i++)
    if (strcmp(lua_tostring(lua, index), names[i]) == 0) return i;
  const char *given = tide_describe(lua, index);
  tide_raise(lua, "%s: %s must be %s, got %s", function, argument, push_list(lua, names), given);
}

bool tide_to_integer(lua_State *lua, int index, int64_t *value) {
  double number = lua_type(lua, index) == LUA_TNUMBER ? lua_tonumber(lua, index) : NAN;
  if (number != floor(number) || fabs(number) > 0x1p53) return false;
  *value = (int64_t)number;
  return true;
}

TIDE_NATIVE(raise) { tide_raise(lua, "%s", luaL_checkstring(lua, 1)); }

TIDE_NATIVE(describe) { return tide_describe(lua, 1), 1; }

// (function, what, key, names)
TIDE_NATIVE(raise_unknown) {
  luaL_checktype(lua, 4, LUA_TTABLE);
  size_t count = lua_objlen(lua, 4);
  const char **names = lua_newuserdata(lua, (count + 1) * sizeof *names);
  for (size_t i = 0; i <= count; i++) {
    lua_rawgeti(lua, 4, (int)i + 1);
    names[i] = lua_type(lua, -1) == LUA_TSTRING ? lua_tostring(lua, -1) : NULL;
    lua_pop(lua, 1);
  }
  tide_raise_unknown(lua, luaL_checkstring(lua, 1), luaL_checkstring(lua, 2), luaL_checkstring(lua, 3), names);
}

TIDE_BINDING(errors) {
  luaL_newmetatable(lua, PUBLIC_NAMES);
  lua_setfield(lua, -2, "public_names");
}
