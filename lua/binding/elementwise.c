// The table of elementwise functions and their rules of promotion, for the tracer.
#include "kernels/elementwise/elementwise.h"
#include "lua/binding/binding.h"

typedef struct {
  const map_function *function;
  tide_operand inputs[MAP_INPUTS];
  map_dtypes dtypes;
} promotion;

static void promote(void *data) {
  promotion *p = data;
  p->dtypes = tide_map_dtypes(p->function, p->inputs, NULL);
}

// Each input is a number, or a table with a dtype and, as its priority, a stand-in's rank.
static int dtypes_for(lua_State *lua) {
  promotion p = {lua_touserdata(lua, lua_upvalueindex(1))};
  tide_tensor stand_ins[MAP_INPUTS];
  lua_settop(lua, MAP_INPUTS);
  for (int i = 0; i < p.function->inputs; i++) {
    p.inputs[i].number = lua_tonumber(lua, i + 1);
    if (!lua_istable(lua, i + 1)) continue;
    lua_getfield(lua, i + 1, "dtype");
    lua_getfield(lua, i + 1, "priority");
    stand_ins[i].dtype = tide_check_choice(lua, -2, p.function->name, "dtype", tide_dtype_names);
    stand_ins[i].rank = (int)lua_tointeger(lua, -1);
    p.inputs[i].tensor = &stand_ins[i];
  }
  tide_run(lua, p.function->name, promote, &p);
  lua_pushstring(lua, tide_dtype_names[p.dtypes.result]);
  lua_pushstring(lua, tide_dtype_names[p.dtypes.common]);
  lua_pushstring(lua, tide_dtype_names[p.dtypes.compute]);
  return 3;
}

TIDE_BINDING(elementwise) {
  static const char *const rules[] = {"promote", "real", "test", "select", "convert"};
  lua_newtable(lua);
  for (const map_function *const *function = map_functions; *function; function++) {
    lua_newtable(lua);
    tide_set_number(lua, "inputs", (*function)->inputs);
    if (*(*function)->help) tide_set_text(lua, "help", (*function)->help);
    tide_set_text(lua, "rule", rules[(*function)->rule]);
    lua_pushlightuserdata(lua, (void *)*function);
    lua_pushcclosure(lua, dtypes_for, 1);
    lua_setfield(lua, -2, "dtypes_for");
    lua_setfield(lua, -2, (*function)->name);
  }
  lua_setfield(lua, -2, "elementwise");
}
