// Where this process stands among the ranks.
#include "runtime/ranks.h"

#include "lua/binding/binding.h"
#include "runtime/device.h"

static void join(void *unused) { (void)unused, tide_join_ranks(); }

static void meet(void *unused) {
  (void)unused;
  tide_synchronize();
  tide_agree("barrier", 0);
}

static int launched_as(lua_State *lua) {
  const tide_place *place = tide_launched_as();
  lua_pushinteger(lua, place->rank);
  lua_pushinteger(lua, place->size);
  lua_pushinteger(lua, place->local_rank);
  return 3;
}

static int join_ranks(lua_State *lua) { return tide_run(lua, "dist", join, NULL), launched_as(lua); }
static int barrier(lua_State *lua) { return tide_run(lua, "barrier", meet, NULL), 0; }

TIDE_BINDING(ranks) {
  static const luaL_Reg functions[] = {
      {"launched_as", launched_as}, {"join_ranks", join_ranks}, {"barrier", barrier}, {0}};
  luaL_register(lua, NULL, functions);
}
