// What tide.recompute and the observers of ops need to follow a function as it runs.
#include "lua/binding/binding.h"
#include "runtime/storage.h"

TIDE_NATIVE(write_count) { return lua_pushinteger(lua, tide_check_tensor(lua, 1, "write_count")->storage->version), 1; }

// As pcall. Being a C call, it cannot yield.
TIDE_NATIVE(pcall_without_yield) {
  luaL_checkany(lua, 1);
  lua_pushboolean(lua, true);
  lua_insert(lua, 1);
  if (lua_pcall(lua, lua_gettop(lua) - 2, LUA_MULTRET, 0) == 0) return lua_gettop(lua);
  lua_pushboolean(lua, false);
  lua_insert(lua, -2);
  return 2;
}
