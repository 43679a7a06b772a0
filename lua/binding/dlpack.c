// DLPack for Lua. lua/tide/dlpack.lua checks what users give.
#include "lua/binding/binding.h"

TIDE_NATIVE(to_dlpack) {
  struct DLManagedTensor *managed = NULL;
  const tide_tensor *x = tide_check_tensor(lua, 1, "to_dlpack");
  tide_caller = lua;
  const char *failure = tide_to_dlpack(x, &managed);
  if (failure) tide_raise(lua, "%s", failure);
  return lua_pushlightuserdata(lua, managed), 1;
}

// Takes a light userdata, or a cdata that is known to be a pointer.
TIDE_NATIVE(from_dlpack) {
  bool is_cdata = lua_type(lua, 1) > LUA_TTHREAD;
  if (!is_cdata && !lua_islightuserdata(lua, 1))
    tide_raise(lua, "from_dlpack: pointer must be a light userdata or an FFI pointer, got %s", tide_describe(lua, 1));
  tide_tensor x;
  tide_caller = lua;
  const char *failure = tide_from_dlpack(is_cdata ? *(void *const *)lua_topointer(lua, 1) : lua_touserdata(lua, 1), &x);
  if (failure) tide_raise(lua, "%s", failure);
  return tide_push_tensor(lua, &x), 1;
}
