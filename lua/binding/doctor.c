// What `tide doctor` needs to know about this build and this machine.
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for dlinfo
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>

#include "lua/binding/binding.h"
#include "runtime/cuda/cache.h"

// Loads a library as the runtime would. Gives its real path, or nil and the loader's reason.
TIDE_NATIVE(find_library) {
  void *library = dlopen(luaL_checkstring(lua, 1), RTLD_LAZY | RTLD_LOCAL);
  struct link_map *loaded = NULL;
  if (!library || dlinfo(library, RTLD_DI_LINKMAP, &loaded) != 0)
    return lua_pushnil(lua), lua_pushstring(lua, dlerror()), 2;
  char path[PATH_MAX];
  return lua_pushstring(lua, realpath(loaded->l_name, path) ? path : loaded->l_name), 1;
}

TIDE_NATIVE(installation) {
  lua_newtable(lua);
  tide_set_text(lua, "compiler", __VERSION__);
#ifdef TIDE_CUDA_MAJOR
  tide_set_text(lua, "cuda", TIDE_CUDA_MAJOR);
  tide_set_text(lua, "toolkit", TIDE_TOOLKIT);
  tide_set_text(lua, "cache", tide_cache_folder());
  tide_set_text(lua, "cache_problem", tide_cache_problem());
#endif
  return 1;
}
