// What tide.recompute and the observers of ops need to follow a function as it runs.
#include "lua/binding/binding.h"
#include "runtime/storage.h"

static int write_count(lua_State *lua) {
  return lua_pushinteger(lua, tide_check_tensor(lua, 1, "write_count")->storage->version), 1;
}

// As pcall. Being a C call, it cannot yield.
static int pcall_without_yield(lua_State *lua) {
  luaL_checkany(lua, 1);
  lua_pushboolean(lua, true);
  lua_insert(lua, 1);
  if (lua_pcall(lua, lua_gettop(lua) - 2, LUA_MULTRET, 0) == 0) return lua_gettop(lua);
  lua_pushboolean(lua, false);
  lua_insert(lua, -2);
  return 2;
}

TIDE_BINDING(recompute) {
  static const luaL_Reg functions[] = {{"write_count", write_count}, {"pcall_without_yield", pcall_without_yield}, {0}};
  luaL_register(lua, NULL, functions);
}
