// The Lua module tide.native. No Lua error may pass through tide_protect, and no failure may pass through Lua.
#pragma once
#include <lauxlib.h>
#include <lua.h>

#include "runtime/tide.h"

int luaopen_tide_native(lua_State *lua);

// Raises a Lua error that points at the user's line, above any of tide's own Lua code.
_Noreturn void tide_raise(lua_State *lua, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Names a value for an error message, in a string that is left on the stack.
const char *tide_describe(lua_State *lua, int index);
// Raises that `key` is none of `names`, with the nearest of them or else all.
_Noreturn void tide_raise_unknown(lua_State *lua, const char *function, const char *what, const char *key,
                                  const char *const *names);
int tide_check_choice(lua_State *lua, int index, const char *function, const char *argument, const char *const *names);
bool tide_to_integer(lua_State *lua, int index, int64_t *value);

// The coroutine that is calling into the runtime, which the allocator collects through.
extern lua_State *tide_caller;
// Runs body under tide_protect, and raises its failure.
void tide_run(lua_State *lua, const char *function, void (*body)(void *), void *data);

tide_tensor *tide_to_tensor(lua_State *lua, int index); // NULL if the value is none
tide_tensor *tide_check_tensor(lua_State *lua, int index, const char *function);
void tide_push_tensor(lua_State *lua, const tide_tensor *x); // takes over a reference to its storage
// Pushes x, contiguous and on the host.
const tide_tensor *tide_push_on_host(lua_State *lua, const tide_tensor *x, const char *function);

// These two set a field of the table on top of the stack.
void tide_set_number(lua_State *lua, const char *name, double value);
void tide_set_text(lua_State *lua, const char *name, const char *text);
void tide_set_metamethod(lua_State *lua, const char *metatable, const char *name, lua_CFunction method);

// A Lua function stands between ops and their callers, for tide.profile and tide.anomaly.
extern bool tide_observed;
// Hands the running C function and its arguments to the observer, and returns as that function should. With no
// name, the first two arguments are the name and the function.
int tide_call_observer(lua_State *lua, const char *name);

// Starts a function of `lua` that adds to tide.native, which is the table on top of the stack.
#define TIDE_BINDING(name)                                                                                             \
  static void open_##name(lua_State *lua);                                                                             \
  __attribute__((constructor)) static void register_##name(void) {                                                     \
    static tide_binding binding = {open_##name};                                                                       \
    binding.next = tide_bindings, tide_bindings = &binding;                                                            \
  }                                                                                                                    \
  static void open_##name(lua_State *lua)

// Starts the function of `lua` that Lua calls as tide.native.NAME.
#define TIDE_NATIVE(name)                                                                                              \
  static int native_##name(lua_State *lua);                                                                            \
  TIDE_BINDING(native_##name) { lua_pushcfunction(lua, native_##name), lua_setfield(lua, -2, #name); }                 \
  static int native_##name(lua_State *lua)

typedef struct tide_binding {
  void (*open)(lua_State *lua);
  const struct tide_binding *next;
} tide_binding;
extern const tide_binding *tide_bindings;
