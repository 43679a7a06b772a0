// What tide.capture needs: running a function under a graph's rules, recording it, and replaying the record.
#include "lua/binding/binding.h"
#include "runtime/device.h"
#include "runtime/gpu.h"

static const char METATABLE[] = "tide.Graph";

static void begin(void *graph) { *(tide_graph **)graph = tide_graph_begin(); }
static void end(void *graph) { tide_graph_end(graph); }
static void replay(void *graph) { tide_graph_replay(graph); }

// Calls the function on top of the stack. Being a C call, it cannot yield.
static int call_inside_capture(lua_State *lua) {
  bool before = tide_inside_capture;
  tide_inside_capture = true;
  int status = lua_pcall(lua, 0, 0, 0);
  tide_inside_capture = before;
  return status;
}

// Runs a function at once, and tells whether it used the GPU.
TIDE_NATIVE(rehearse) {
  int64_t uses = tide_gpu_uses;
  lua_settop(lua, 1);
  if (call_inside_capture(lua) != 0) return lua_error(lua);
  return lua_pushboolean(lua, tide_gpu_uses != uses), 1;
}

// Gives the graph of a function's GPU work, which has not yet run.
TIDE_NATIVE(record) {
  tide_graph **graph = lua_newuserdata(lua, sizeof(tide_graph *));
  *graph = NULL;
  luaL_setmetatable(lua, METATABLE);
  tide_run(lua, "capture", begin, graph);
  lua_pushvalue(lua, 1);
  if (call_inside_capture(lua) != 0) {
    tide_graph_abandon(*graph);
    return lua_error(lua);
  }
  tide_run(lua, "capture", end, *graph);
  return 1;
}

TIDE_NATIVE(replay) {
  if (tide_observed) return tide_call_observer(lua, "replay");
  tide_run(lua, "capture", replay, *(tide_graph **)luaL_checkudata(lua, 1, METATABLE));
  return 0;
}

static int drop(lua_State *lua) {
  tide_graph **graph = luaL_checkudata(lua, 1, METATABLE);
  if (*graph) tide_graph_drop(*graph);
  *graph = NULL;
  return 0;
}

TIDE_NATIVE(inside_capture) { return lua_pushboolean(lua, tide_inside_capture), 1; }

TIDE_BINDING(graphs) { tide_set_metamethod(lua, METATABLE, "__gc", drop); }
