// The tide program: LuaJIT, with tide's modules built in. lua/tide/cli.lua does the rest.
#include <lualib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/binding/binding.h"
#include "runtime/embedded.h"
#include "runtime/program/terminal.h"
#include "runtime/ranks.h"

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

// The module tide.sources: the text of each built-in file by its path, which is where help comes from.
static int open_sources(lua_State *lua) {
  lua_newtable(lua);
  for (const tide_embedded *file = tide_lua_sources; file->path; file++) {
    lua_pushstring(lua, file->text);
    lua_setfield(lua, -2, file->path);
  }
  return 1;
}

static void preload_modules(lua_State *lua) {
  lua_getglobal(lua, "package");
  lua_getfield(lua, -1, "preload");
  for (const tide_embedded *file = tide_lua_sources; file->path; file++) {
    if (strncmp(file->path, "lua/", strlen("lua/")) != 0) continue;
    push_module_name(lua, file->path);
    lua_pushlightuserdata(lua, (void *)file);
    lua_pushcclosure(lua, run_embedded, 1);
    lua_rawset(lua, -3);
  }
  luaL_register(lua, NULL,
                (const luaL_Reg[]){{"tide.native", luaopen_tide_native},
                                   {"tide.terminal", luaopen_tide_terminal},
                                   {"tide.sources", open_sources},
                                   {0}});
  lua_pop(lua, 2);
}

typedef struct {
  char **arguments;
  int status;
} invocation;

static int run(lua_State *lua) {
  invocation *call = lua_touserdata(lua, 1);
  luaL_openlibs(lua);
  preload_modules(lua);
  lua_getglobal(lua, "require");
  lua_pushliteral(lua, "tide.cli");
  lua_call(lua, 1, 1);
  lua_newtable(lua);
  for (int i = 0; call->arguments[i]; i++) {
    lua_pushstring(lua, call->arguments[i]);
    lua_rawseti(lua, -2, i);
  }
  lua_call(lua, 1, 1);
  call->status = (int)lua_tointeger(lua, -1);
  return 0;
}

int main(int count, char **arguments) {
  (void)count;
  invocation call = {arguments, EXIT_FAILURE};
  lua_State *lua = luaL_newstate();
  if (!lua) return fputs("tide: out of memory\n", stderr), EXIT_FAILURE;
  if (lua_cpcall(lua, run, &call) != 0) fprintf(stderr, "tide: %s\n", lua_tostring(lua, -1));
  lua_close(lua);
  tide_leave_ranks(call.status);
  return call.status;
}
