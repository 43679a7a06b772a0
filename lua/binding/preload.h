// The Lua modules that are built in, for the program and for the module that a stock LuaJIT loads.
#pragma once

#include <stdbool.h>
#include <string.h>

#include "lua/binding/binding.h"

// Fills package.preload from the files whose paths start with `prefix`, and adds tide.native and the files' texts.
void tide_preload(lua_State *lua, const char *prefix, lua_CFunction open_terminal);

// Whether a chunk of this name is one of those files, and not the user's.
static inline bool tide_is_library(const char *chunk) {
  return strncmp(chunk, "@lua/tide/", strlen("@lua/tide/")) == 0;
}
