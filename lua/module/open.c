// `require "tide"` in a stock LuaJIT. The rock installs this module as tide.so, with all of lua/tide inside it.
#include "lua/binding/preload.h"

static int refuse_terminal(lua_State *lua) {
  tide_raise(lua, "the prompt and the command line exist only in the tide program, not in the Lua module");
}

int luaopen_tide(lua_State *lua) {
  tide_preload(lua, "lua/tide/", refuse_terminal);
  lua_getglobal(lua, "package");
  lua_getfield(lua, -1, "preload");
  lua_getfield(lua, -1, "tide");
  lua_pushliteral(lua, "tide");
  lua_call(lua, 1, 1);
  return 1;
}
