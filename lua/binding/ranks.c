// Where this process stands among the ranks, and what their hosts tell each other.
#include "runtime/ranks.h"

#include <string.h>

#include "lua/binding/binding.h"
#include "runtime/device.h"

static void join(void *unused) { (void)unused, tide_join_ranks(); }

static void meet(void *unused) {
  (void)unused;
  tide_synchronize();
  tide_agree("barrier", 0);
}

TIDE_NATIVE(launched_as) {
  const tide_place *place = tide_launched_as();
  lua_pushinteger(lua, place->rank);
  lua_pushinteger(lua, place->size);
  lua_pushinteger(lua, place->local_rank);
  return 3;
}

TIDE_NATIVE(join_ranks) { return tide_run(lua, "dist", join, NULL), native_launched_as(lua); }
TIDE_NATIVE(barrier) { return tide_run(lua, "barrier", meet, NULL), 0; }

typedef struct {
  char *all;
  size_t length; // of each rank's part
} texts;

static void gather(void *data) {
  const texts *t = data;
  tide_agree("an optimiser's backward", t->length);
  tide_mpi_transfer(&(tide_transfer){TIDE_ALL_GATHER, TIDE_U8, t->all, (int64_t)t->length});
}

// Lets the ranks' hosts tell each other what their Lua has found. Unlike an op, it works while a graph is recorded.
TIDE_NATIVE(gather_text) {
  const tide_place *place = tide_launched_as();
  texts t;
  const char *own = luaL_checklstring(lua, 1, &t.length);
  t.all = lua_newuserdata(lua, t.length * (size_t)place->size);
  memcpy(t.all + t.length * (size_t)place->rank, own, t.length);
  tide_run(lua, "backward", gather, &t);
  lua_newtable(lua);
  for (int rank = 0; rank < place->size; rank++) {
    lua_pushlstring(lua, t.all + t.length * (size_t)rank, t.length);
    lua_rawseti(lua, -2, rank + 1);
  }
  return 1;
}
