#include "lua/binding/preload.h"

#include <stdbool.h>
#include <string.h>

#include "runtime/embedded.h"

static int run_embedded(lua_State *lua) {
  const tide_embedded *file = lua_touserdata(lua, lua_upvalueindex(1));
  if (luaL_loadbuffer(lua, file->text, strlen(file->text), lua_pushfstring(lua, "@%s", file->path)) != 0)
    lua_error(lua);
  lua_pushvalue(lua, 1);
  lua_call(lua, 1, 1);
  return 1;
}

// lua/tide/nn/init.lua is the module tide.nn.
static void push_module_name(lua_State *lua, const char *path) {
  path = luaL_gsub(lua, luaL_gsub(lua, path + strlen("lua/"), "/init.lua", ""), ".lua", "");
  luaL_gsub(lua, path, "/", ".");
  lua_replace(lua, -3);
  lua_pop(lua, 1);
}

static int push_texts(lua_State *lua, bool of_examples) {
  lua_newtable(lua);
  for (const tide_embedded *file = tide_lua_sources; file->path; file++) {
    if ((strncmp(file->path, "examples/", strlen("examples/")) == 0) != of_examples) continue;
    lua_pushstring(lua, file->text);
    lua_setfield(lua, -2, file->path);
  }
  return 1;
}

// The module tide.sources: the text of each file of the library by its path, which is where help comes from.
static int open_sources(lua_State *lua) { return push_texts(lua, false); }

// The module tide.examples: likewise for the examples, which the program's commands run.
static int open_examples(lua_State *lua) { return push_texts(lua, true); }

void tide_preload(lua_State *lua, const char *prefix, lua_CFunction open_terminal) {
  lua_getglobal(lua, "package");
  lua_getfield(lua, -1, "preload");
  for (const tide_embedded *file = tide_lua_sources; file->path; file++) {
    if (strncmp(file->path, prefix, strlen(prefix)) != 0) continue;
    push_module_name(lua, file->path);
    lua_pushlightuserdata(lua, (void *)file);
    lua_pushcclosure(lua, run_embedded, 1);
    lua_rawset(lua, -3);
  }
  luaL_register(lua, NULL,
                (const luaL_Reg[]){{"tide.native", luaopen_tide_native},
                                   {"tide.terminal", open_terminal},
                                   {"tide.sources", open_sources},
                                   {"tide.examples", open_examples},
                                   {0}});
  lua_pop(lua, 2);
}
