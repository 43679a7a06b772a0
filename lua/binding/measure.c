// What tide.bench, tide.profile and tide.anomaly need: an observer of ops, the GPU's clock, and its trace.
#include "runtime/measure.h"
#include "lua/binding/binding.h"
#include "runtime/device.h"
#include "runtime/storage.h"

static const char OBSERVER[] = "tide.observer";
bool tide_observed;

// Gives the observer that it replaces.
TIDE_NATIVE(observe) {
  lua_settop(lua, 1);
  tide_observed = !lua_isnil(lua, 1);
  lua_getfield(lua, LUA_REGISTRYINDEX, OBSERVER);
  lua_insert(lua, 1);
  lua_setfield(lua, LUA_REGISTRYINDEX, OBSERVER);
  return 1;
}

// (name, fn, ...): calls fn, which an observer takes for one op.
TIDE_NATIVE(as_op) {
  luaL_checkany(lua, 2);
  if (tide_observed) return tide_call_observer(lua, NULL);
  lua_call(lua, lua_gettop(lua) - 2, LUA_MULTRET);
  return lua_gettop(lua) - 1;
}

int tide_call_observer(lua_State *lua, const char *name) {
  if (name) {
    lua_Debug frame;
    lua_getstack(lua, 0, &frame);
    lua_pushstring(lua, name);
    lua_getinfo(lua, "f", &frame);
    for (int i = 0; i < 2; i++) lua_insert(lua, 1);
  }
  lua_getfield(lua, LUA_REGISTRYINDEX, OBSERVER);
  lua_insert(lua, 1);
  tide_observed = false; // the observer's own ops, and the one that it passes on, run as usual
  int status = lua_pcall(lua, lua_gettop(lua) - 1, LUA_MULTRET, 0);
  tide_observed = true;
  return status ? lua_error(lua) : lua_gettop(lua);
}

TIDE_NATIVE(gpu_uses) { return lua_pushnumber(lua, (double)tide_gpu_uses), 1; }

typedef struct {
  int from, to;
  double seconds;
} interval;

static int mark_at(lua_State *lua, int index) {
  lua_Integer mark = luaL_checkinteger(lua, index);
  luaL_argcheck(lua, mark >= 1 && mark <= TIDE_MARKS, index, "no such mark");
  return (int)mark - 1;
}

static void set_mark(void *mark) { tide_gpu_mark(*(int *)mark); }
TIDE_NATIVE(mark) { return tide_run(lua, "bench", set_mark, &(int){mark_at(lua, 1)}), 0; }

static void measure_interval(void *data) {
  interval *span = data;
  span->seconds = tide_gpu_between(span->from, span->to);
}

TIDE_NATIVE(between) {
  interval span = {mark_at(lua, 1), mark_at(lua, 2)};
  tide_run(lua, "bench", measure_interval, &span);
  return lua_pushnumber(lua, span.seconds), 1;
}

static void ask_version(void *version) { *(int *)version = tide_gpu_cuda_version(); }

TIDE_NATIVE(cuda_version) {
  int version = 0;
  tide_run(lua, "bench", ask_version, &version);
  return lua_pushfstring(lua, "%d.%d", version / 1000, version % 1000 / 10), 1;
}

static void start(void *unused) { (void)unused, tide_trace_start(); }
static void stop(void *unused) { (void)unused, tide_trace_stop(); }
TIDE_NATIVE(start_trace) { return tide_run(lua, "profile", start, NULL), 0; }
TIDE_NATIVE(tag_launches) { return tide_trace_tag((uint64_t)luaL_checkinteger(lua, 1)), 0; }

// These two fill the tables at 1 and 2 of the stack.
static void add_activity(void *lua, const tide_activity *activity) {
  lua_newtable(lua);
  tide_set_text(lua, "kernel", activity->name);
  tide_set_number(lua, "start", activity->start);
  tide_set_number(lua, "seconds", activity->seconds);
  tide_set_number(lua, "launch", activity->launch);
  if (activity->blocks) {
    tide_set_number(lua, "blocks", (double)activity->blocks);
    tide_set_number(lua, "threads", (double)activity->threads);
    tide_set_number(lua, "registers", (double)activity->registers);
    tide_set_number(lua, "shared_bytes", (double)activity->shared_bytes);
  }
  lua_rawseti(lua, 1, (int)lua_objlen(lua, 1) + 1);
}

static void add_launch(void *lua, uint32_t launch, uint64_t tag) {
  lua_pushnumber(lua, launch);
  lua_pushnumber(lua, (double)tag);
  lua_rawset(lua, 2);
}

TIDE_NATIVE(stop_trace) {
  tide_run(lua, "profile", stop, NULL);
  lua_settop(lua, 0);
  lua_newtable(lua);
  lua_newtable(lua);
  tide_trace_read(&(tide_trace_reader){add_activity, add_launch, lua});
  return 2;
}
