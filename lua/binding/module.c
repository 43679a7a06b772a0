// Opens tide.native, ties the allocator to Lua's collector, and holds the functions about the runtime as a whole.
#include <luajit.h>
#include <stdio.h>
#include <time.h>

#include "lua/binding/binding.h"
#include "runtime/gpu.h"

lua_State *tide_caller;
const tide_binding *tide_bindings;

void tide_run(lua_State *lua, const char *function, void (*body)(void *), void *data) {
  tide_caller = lua;
  const char *failure = tide_protect(function, body, data);
  if (failure) tide_raise(lua, "%s", failure);
}

void tide_set_number(lua_State *lua, const char *name, double value) {
  lua_pushnumber(lua, value);
  lua_setfield(lua, -2, name);
}

void tide_set_text(lua_State *lua, const char *name, const char *text) {
  lua_pushstring(lua, text);
  lua_setfield(lua, -2, name);
}

void tide_set_metamethod(lua_State *lua, const char *metatable, const char *name, lua_CFunction method) {
  luaL_newmetatable(lua, metatable);
  lua_pushcfunction(lua, method);
  lua_setfield(lua, -2, name);
  lua_pop(lua, 1);
}

// native.spare has as its weak keys tables whose field `kept` is only there to save time.
static const char SPARE[] = "tide.spare";

static void drop_spare(lua_State *lua) {
  lua_getfield(lua, LUA_REGISTRYINDEX, SPARE);
  for (lua_pushnil(lua); lua_next(lua, -2); lua_pop(lua, 1)) lua_pushnil(lua), lua_setfield(lua, -3, "kept");
  lua_pop(lua, 1);
}

static int collect_all(lua_State *lua) {
  if (lua_touserdata(lua, 1)) {
    drop_spare(lua);
    luaJIT_setmode(lua, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_FLUSH); // traces pin the tensors that they saw
    lua_gc(lua, LUA_GCCOLLECT, 0);                                  // what a finaliser lets go of needs the second one
  }
  lua_gc(lua, LUA_GCCOLLECT, 0);
  return 0;
}

// Protected, because a user's finaliser may raise.
static void collect(bool last_resort) {
  lua_State *lua = tide_caller;
  if (lua_cpcall(lua, collect_all, last_resort ? lua : NULL) != 0) lua_pop(lua, 1);
  tide_caller = lua;
}

static void wait_for_gpu(void *unused) { (void)unused, tide_synchronize(); }
TIDE_NATIVE(synchronize) { return tide_run(lua, "synchronize", wait_for_gpu, NULL), 0; }

TIDE_NATIVE(clock) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return lua_pushnumber(lua, (double)now.tv_sec + (double)now.tv_nsec * 1e-9), 1;
}

TIDE_NATIVE(sleep) {
  double seconds = lua_type(lua, 1) == LUA_TNUMBER ? lua_tonumber(lua, 1) : -1;
  if (!(seconds >= 0 && seconds <= 1e9))
    tide_raise(lua, "sleep: seconds must be a number from 0 to 1e9, got %s", tide_describe(lua, 1));
  nanosleep(&(struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)}, NULL);
  return 0;
}

TIDE_NATIVE(deterministic) {
  if (!lua_isnoneornil(lua, 1) && !lua_isboolean(lua, 1))
    tide_raise(lua, "deterministic: on must be true or false, got %s", tide_describe(lua, 1));
  if (lua_isboolean(lua, 1)) tide_deterministic = lua_toboolean(lua, 1);
  return lua_pushboolean(lua, tide_deterministic), 1;
}

static void choose_device(void *device) { tide_set_default_device(*(tide_device *)device); }

static tide_device device_at(lua_State *lua, int index, const char *function) {
  return lua_isnoneornil(lua, index)
             ? tide_default_device()
             : (tide_device)tide_check_choice(lua, index, function, "device", tide_device_names);
}

TIDE_NATIVE(default_device) {
  tide_device device = device_at(lua, 1, "default_device");
  if (!lua_isnoneornil(lua, 1)) tide_run(lua, "default_device", choose_device, &device);
  return lua_pushstring(lua, tide_device_names[device]), 1;
}

static void start_gpu(void *info) { *(const tide_gpu_info **)info = tide_gpu(); }

// Gives a table about the card, or nil and the reason that there is none.
TIDE_NATIVE(gpu) {
  if (tide_gpu_absence()) return lua_pushnil(lua), lua_pushstring(lua, tide_gpu_absence()), 2;
  const tide_gpu_info *info = NULL;
  tide_run(lua, "gpu", start_gpu, &info);
  lua_newtable(lua);
  tide_set_text(lua, "name", info->name);
  tide_set_number(lua, "architecture", info->architecture);
  tide_set_number(lua, "multiprocessors", info->multiprocessors);
  tide_set_number(lua, "memory", (double)info->memory_bytes);
  return 1;
}

static void ask_free_bytes(void *bytes) { *(size_t *)bytes = tide_gpu_free_bytes(); }

TIDE_NATIVE(free_gpu_memory) {
  size_t bytes = 0;
  tide_run(lua, "memory", ask_free_bytes, &bytes);
  return lua_pushnumber(lua, (double)bytes), 1;
}

static void stand_in_for(void *target) { tide_gpu_compile_only(target); }

TIDE_NATIVE(compile_only) { return tide_run(lua, "--compile-for", stand_in_for, (void *)luaL_checkstring(lua, 1)), 0; }

static const char MEMORY_USE[] = "tide.MemoryUse";

static int memory_text(lua_State *lua) {
  static const char *const fields[][2] = {
      {"live", "live"}, {"cached", ", cached"}, {"peak", ", peak"}, {"peak_reserved", ", peak reserved"}};
  static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
  for (int i = 0; i < 4; i++) {
    lua_getfield(lua, 1, fields[i][0]);
    double size = lua_tonumber(lua, -1);
    int unit = 0;
    for (; size >= 1024 && unit < 3; unit++) size /= 1024;
    char text[64];
    snprintf(text, sizeof text, "%s %.4g %s", fields[i][1], size, units[unit]);
    lua_pop(lua, 1);
    lua_pushstring(lua, text);
  }
  return lua_concat(lua, 4), 1;
}

TIDE_NATIVE(memory) {
  tide_memory use = tide_memory_use(device_at(lua, 1, "memory"));
  lua_newtable(lua);
  tide_set_number(lua, "live", (double)use.live);
  tide_set_number(lua, "cached", (double)(use.reserved - use.live));
  tide_set_number(lua, "peak", (double)use.peak_live);
  tide_set_number(lua, "peak_reserved", (double)use.peak_reserved);
  tide_set_number(lua, "collections", (double)use.collections);
  luaL_setmetatable(lua, MEMORY_USE);
  return 1;
}

static void release_and_reset(void *device) {
  collect(true);
  tide_release_cache(*(tide_device *)device);
  tide_reset_peak_memory(*(tide_device *)device);
}

TIDE_NATIVE(trim_memory) {
  return tide_run(lua, "trim_memory", release_and_reset, &(tide_device){device_at(lua, 1, "trim_memory")}), 0;
}

int luaopen_tide_native(lua_State *lua) {
  // A userdata starts with the environment of the function that made it, and that is where autograd keeps a tensor's
  // record. This empty table is the one that stands for none.
  lua_newtable(lua);
  lua_replace(lua, LUA_ENVIRONINDEX);
  lua_newtable(lua);
  lua_pushvalue(lua, LUA_ENVIRONINDEX);
  lua_setfield(lua, -2, "no_record");
  lua_newtable(lua);
  lua_newtable(lua);
  tide_set_text(lua, "__mode", "k");
  lua_setmetatable(lua, -2);
  lua_pushvalue(lua, -1);
  lua_setfield(lua, LUA_REGISTRYINDEX, SPARE);
  lua_setfield(lua, -2, "spare");
  lua_pushliteral(lua, TIDE_VERSION);
  lua_setfield(lua, -2, "version");
  tide_set_metamethod(lua, MEMORY_USE, "__tostring", memory_text);
  for (const tide_binding *binding = tide_bindings; binding; binding = binding->next) binding->open(lua);
  tide_collector = collect;
  return 1;
}
