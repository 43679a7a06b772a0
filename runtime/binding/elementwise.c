// The table of elementwise functions, for the tracer.
#include "kernels/elementwise/elementwise.h"
#include "runtime/binding/binding.h"

TIDE_BINDING(elementwise) {
  static const char *const rules[] = {"promote", "real", "test", "select", "convert"};
  lua_newtable(lua);
  for (const map_function *const *function = map_functions; *function; function++) {
    lua_newtable(lua);
    lua_pushinteger(lua, (*function)->inputs);
    lua_setfield(lua, -2, "inputs");
    tide_set_text(lua, "rule", rules[(*function)->rule]);
    lua_setfield(lua, -2, (*function)->name);
  }
  lua_setfield(lua, -2, "elementwise");
}
