// The tide program: LuaJIT, with tide's modules built in. lua/tide/cli.lua does the rest.
#include <lualib.h>
#include <stdio.h>
#include <stdlib.h>

#include "lua/binding/preload.h"
#include "lua/program/terminal.h"
#include "runtime/ranks.h"

typedef struct {
  char **arguments;
  int status;
} invocation;

static int run(lua_State *lua) {
  invocation *call = lua_touserdata(lua, 1);
  luaL_openlibs(lua);
  tide_preload(lua, "lua/", luaopen_tide_terminal);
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
